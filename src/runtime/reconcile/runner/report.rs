//! Logs how a reconcile ended, without repeating the same line for every retry.

use capstan_meta::{Key, Resource};

use super::{ObjectState, Runner};
use crate::reconcile::events::{self, Subject};
use crate::reconcile::{Event, Outcome, Reconciler, View};
use crate::telemetry::error_signature;
use crate::wait::WaitingFor;

/// Losing a race with another writer is routine. Losing it this often in a row is worth a line.
const MAX_SILENT_RACES: u32 = 8;
/// A failed request is often the first sign of a workload cluster's outage, which is logged once for that cluster.
const MAX_SILENT_WORKLOAD_RETRIES: u32 = 3;

impl<R: Reconciler> Runner<R> {
    /// Each wait or failure is logged once. A failure that repeats is logged again each time its count doubles.
    pub(super) async fn report(
        &self,
        key: &Key,
        uid: &str,
        view: &View,
        outcome: &Outcome,
        state: &mut ObjectState,
    ) {
        let retries = state.consecutive_retries;
        let is_new = match (&state.reported, outcome) {
            (Some(Outcome::Failed(before)), Outcome::Failed(now)) => {
                error_signature(before) != error_signature(now)
            }
            (before, now) => before.as_ref() != Some(now),
        };
        // The arms that return early are not recorded, so the wait that they interrupt is not logged a second time.
        match outcome {
            Outcome::Done => tracing::debug!("done"),
            Outcome::Waiting(wait) if wait.reason.is_inside_workload() && view.has_met_outage() => {
                return tracing::debug!(cause = wait.message, "waiting for the connection");
            }
            Outcome::Waiting(_) if view.has_read_interrupted_watch() => {
                return tracing::debug!("waiting for a watch");
            }
            Outcome::Waiting(wait) if wait.reason == WaitingFor::FreshCache && retries < MAX_SILENT_RACES => {
                return tracing::debug!(cause = wait.message, "planning again");
            }
            Outcome::Waiting(wait)
                if wait.reason == WaitingFor::WorkloadCluster
                    && (1..=MAX_SILENT_WORKLOAD_RETRIES).contains(&retries) =>
            {
                return tracing::debug!(cause = wait.message, "trying again");
            }
            Outcome::Waiting(wait) if is_new => {
                tracing::info!(reason = ?wait.reason, cause = wait.message, "waiting")
            }
            Outcome::Failed(error) if is_new || retries.is_power_of_two() => {
                self.report_failure(key, uid, error, retries).await
            }
            Outcome::Waiting(_) | Outcome::Failed(_) => {}
        }
        state.reported = Some(outcome.clone());
    }

    /// The event goes first, because the API server's refusal of it shows that the namespace is being deleted. What the
    /// object needs then disappears in any order, and the object is about to follow, so the failure is no error.
    async fn report_failure(&self, key: &Key, uid: &str, error: &str, retries: u32) {
        let subject = Subject { controller: R::NAME, kind: &R::Object::KIND, key, uid };
        let event = Event::warning("ReconcileFailed", error);
        events::publish(&self.shared.cache, &self.shared.fence, &subject, &event).await;
        if self.shared.cache.terminating().contains(&key.namespace) {
            tracing::info!(cause = error, "waiting for the namespace to be deleted");
        } else {
            tracing::error!(error, attempt = retries.max(1), "failed");
        }
    }
}
