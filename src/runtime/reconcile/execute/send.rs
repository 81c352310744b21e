//! Sends one write or checks one precondition: in the management cluster, in a workload cluster, or through an executor.

use super::Reconcile;
use crate::cache::Cache;
use crate::permits;
use crate::reconcile::{ReconcileError, Reconciler};
use crate::telemetry::METRICS;
use crate::wait::Wait;
use crate::write::writer::{self, WriteError, Written};
use crate::write::{AnyAction, Precondition, Verb, Write};

impl<R: Reconciler> Reconcile<'_, R> {
    pub(super) async fn check(&mut self, preconditions: &[Precondition]) -> Result<(), ReconcileError> {
        for precondition in preconditions {
            if let Precondition::External(action) = precondition {
                self.run_action(action, precondition.to_string()).await?;
                continue;
            }
            let is_for_workload = precondition.is_for_workload();
            let cache = if is_for_workload { self.workload()? } else { self.cache.clone() };
            if let Err(error) = precondition.check(&cache).await {
                return Err(self.stopped_by(precondition.to_string(), is_for_workload, error));
            }
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, write: &Write) -> Result<Written, ReconcileError> {
        if let Verb::External(action) = &write.verb {
            let result = self.run_action(action, write.to_string()).await;
            METRICS.count_write(
                action.verb(),
                &write.kind.name,
                if result.is_ok() { "sent" } else { "failed" },
            );
            result?;
            if action.is_routine() {
                tracing::debug!(%write, "wrote");
            } else {
                tracing::info!(%write, "wrote");
            }
            self.has_written = true;
            return Ok(Written::Skipped);
        }
        let result = if write.is_for_workload {
            writer::send_with_backoff(
                &self.workload()?,
                self.fence,
                write,
                self.conflicts,
                self.field_backoff,
            )
            .await
        } else {
            *self.unconfirmed_write.lock() = Some(Box::new((write.kind.clone(), write.key.clone())));
            let result =
                writer::send_with_backoff(self.cache, self.fence, write, self.conflicts, self.field_backoff)
                    .await;
            if !matches!(&result, Err(WriteError::Api(error)) if error.is_inconclusive()) {
                *self.unconfirmed_write.lock() = None;
            }
            result
        };
        let written =
            result.map_err(|error| self.stopped_by(write.to_string(), write.is_for_workload, error))?;
        if matches!(write.verb, Verb::Apply { .. }) {
            METRICS.count_apply(R::NAME, &write.kind.name, written == Written::Skipped);
        }
        self.has_written |= !matches!(written, Written::Skipped | Written::Refused);
        Ok(written)
    }

    async fn run_action(&self, action: &AnyAction, request: String) -> Result<(), ReconcileError> {
        let Some(running) = action.start(self.view.executors(), self.view.memos(), self.fence) else {
            return Err(ReconcileError::Failed(format!(
                "{request}: the controller has set no executor for it"
            )));
        };
        let _waiting = permits::wait_for_workload();
        Ok(running.await.map_err(|wait| Wait::new(wait.reason, format!("{request}: {wait}")))?)
    }

    fn workload(&self) -> Result<Cache, ReconcileError> {
        let missing = || ReconcileError::Failed("the reconcile has no workload connection".to_owned());
        self.view.workload().ok_or_else(missing)
    }

    fn stopped_by(&mut self, request: String, is_for_workload: bool, error: WriteError) -> ReconcileError {
        if let WriteError::Api(error) = &error {
            self.retry_after = self.retry_after.max(error.retry_after().unwrap_or_default());
        }
        ReconcileError::of_write(request, is_for_workload, error)
    }
}
