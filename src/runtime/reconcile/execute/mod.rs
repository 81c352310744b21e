//! One reconcile of one object: gets the controller's plan, and carries it out.

mod send;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use capstan_meta::conditions::ObservedAt;
use capstan_meta::names::annotation;
use capstan_meta::{Key, Kind, MetaExt, Resource, Timestamp};
use kube::Resource as _;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::error::{Outcome, ReconcileError};
use super::events::{self, Subject};
use super::plan::{Event, Plan};
use super::reconciler::Reconciler;
use super::repair;
use super::view::View;
use crate::backoff::Backoff;
use crate::cache::Cache;
use crate::conflict::ConflictTracker;
use crate::fence::LeaseFence;
use crate::permits;
use crate::telemetry::METRICS;
use crate::wait::{Wait, WaitingFor};
use crate::write::Write;
use crate::write::writer::Written;

/// The target of a write that may or may not be stored, because its reply was lost or its reconcile was cancelled.
pub(super) type UnconfirmedWrite = Mutex<Option<Box<(Kind, Key)>>>;

pub(super) struct ReconcileResult {
    pub outcome: Outcome,
    pub requeue_at: Option<Timestamp>,
    pub debounce: Duration,
    /// True if the status differs from the stored one, and was left to a later reconcile.
    pub has_postponed_status: bool,
    /// True if something did not go as planned, so that no change can be counted on to trigger the next reconcile.
    pub needs_retry: bool,
    /// True if the connection to the management cluster broke during a request.
    pub has_lost_connection: bool,
}

impl ReconcileResult {
    pub(super) fn of(outcome: Outcome) -> Self {
        Self {
            outcome,
            requeue_at: None,
            debounce: Duration::ZERO,
            has_postponed_status: false,
            needs_retry: false,
            has_lost_connection: false,
        }
    }

    pub(super) fn retry(outcome: Outcome) -> Self {
        Self { needs_retry: true, ..Self::of(outcome) }
    }
}

pub(super) struct Reconcile<'a, R> {
    reconciler: &'a R,
    cache: &'a Cache,
    fence: &'a LeaseFence,
    view: &'a View,
    unconfirmed_write: &'a UnconfirmedWrite,
    conflicts: &'a Mutex<ConflictTracker>,
    field_backoff: Backoff,
    has_written: bool,
    /// The longest delay that a server has asked for. It applies to the next reconcile, because sleeping in this one
    /// would separate a write from the check that makes it safe.
    retry_after: Duration,
}

/// The reconciled object during a reconcile: its metadata as last written, and the rest as it was read.
struct Stored<K> {
    object: K,
    /// False once the object is gone or has a new generation.
    takes_status: bool,
}

impl<'a, R: Reconciler> Reconcile<'a, R> {
    pub(super) fn new(
        reconciler: &'a R,
        cache: &'a Cache,
        fence: &'a LeaseFence,
        view: &'a View,
        unconfirmed_write: &'a UnconfirmedWrite,
        conflicts: &'a Mutex<ConflictTracker>,
        field_backoff: Backoff,
    ) -> Self {
        let (has_written, retry_after) = (false, Duration::ZERO);
        Self {
            reconciler,
            cache,
            fence,
            view,
            unconfirmed_write,
            conflicts,
            field_backoff,
            has_written,
            retry_after,
        }
    }

    /// From `status_due` on, the status is written even if the plan would let it wait.
    pub(super) async fn run(mut self, key: &Key, status_due: Instant) -> ReconcileResult {
        let planned = self.plan(key).await;
        if !matches!(planned, Ok(None))
            && let Some(result) = self.repair_managed_fields().await
        {
            return result;
        }
        let result = match planned {
            _ if self.view.has_read_interrupted_watch() => ReconcileResult::of(Outcome::Waiting(Wait::new(
                WaitingFor::ApiServer,
                "A watch is interrupted",
            ))),
            Ok(Some((live, plan))) => self.apply(&live, plan, status_due).await,
            Ok(None) => ReconcileResult::of(Outcome::Done),
            Err(error) => {
                self.retry_after = error.retry_after();
                ReconcileResult {
                    has_lost_connection: error.is_lost_connection(),
                    ..ReconcileResult::retry(error.into())
                }
            }
        };
        ReconcileResult { debounce: result.debounce.max(self.retry_after), ..result }
    }

    /// Returns the object with its plan, or `None` if it is gone or is not this manager's.
    async fn plan(&self, key: &Key) -> Result<Option<(Arc<R::Object>, Plan<R::Object>)>, ReconcileError> {
        self.confirm_last_write().await?;
        let Some(live) = self.view.reconciled::<R::Object>(key).await? else { return Ok(None) };
        let plan = self.reconciler.plan(self.view, &live).await?;
        Ok(plan.map(|plan| (live, plan)))
    }

    /// Without this, a create that did succeed could be planned again under another name.
    async fn confirm_last_write(&self) -> Result<(), ReconcileError> {
        let Some((kind, key)) = self.unconfirmed_write.lock().as_deref().cloned() else { return Ok(()) };
        if let Err(error) = self.cache.refresh(&kind, &key).await
            && error.code() != Some(404)
        {
            let request = format!("checking the last write to {} {key}", kind.name);
            return Err(ReconcileError::Api { request, error });
        }
        *self.unconfirmed_write.lock() = None;
        Ok(())
    }

    /// Returns `Some` if the plan has to be dropped: its dry runs may have failed, and its writes would now conflict.
    async fn repair_managed_fields(&self) -> Option<ReconcileResult> {
        let repairing = || Outcome::Waiting(Wait::new(WaitingFor::FreshCache, "Repairing managedFields"));
        // This future is large and seldom needed, so it is boxed.
        match Box::pin(repair::repair_what_was_read(self.view, self.cache, self.fence, R::converts)).await {
            Ok(false) => None,
            Ok(true) => Some(ReconcileResult {
                requeue_at: Some(self.view.now()),
                ..ReconcileResult::of(repairing())
            }),
            Err(_) => Some(ReconcileResult::retry(repairing())),
        }
    }

    async fn apply(
        &mut self,
        live: &R::Object,
        plan: Plan<R::Object>,
        status_due: Instant,
    ) -> ReconcileResult {
        let mut stored = Stored { object: live.clone(), takes_status: true };
        let mut with_reason: Vec<&Write> = Vec::new();
        let writes = self.write_all_but_status(&mut stored, &plan, &mut with_reason).await;
        self.publish(live, &self.reconciler.events_for(self.cache, live, &with_reason)).await;
        let status = self.status_patch(&stored, &plan, writes.as_ref().err());
        // An event may announce the status, and would be published again by the reconcile that writes it.
        let may_postpone = plan.may_postpone_status && writes.is_ok() && plan.events.is_empty();
        let has_postponed_status = status.is_some() && may_postpone && Instant::now() < status_due;
        let status = if has_postponed_status { Ok(()) } else { self.write_status(status).await };

        let has_planned_status = stored.takes_status && status.is_ok() && !plan.status_depends_on_writes;
        let errors = Vec::from_iter([writes.err(), status.err()].into_iter().flatten());
        let mut events = plan.events.clone();
        events.retain(|event| errors.is_empty() || (event.is_about_status && has_planned_status));
        self.publish(live, &events).await;
        ReconcileResult {
            has_lost_connection: errors.iter().any(ReconcileError::is_lost_connection),
            needs_retry: !errors.is_empty() || matches!(plan.outcome, Outcome::Failed(_)),
            outcome: errors.into_iter().map(Outcome::from).fold(plan.outcome, Outcome::followed_by),
            requeue_at: plan.requeue_at,
            debounce: plan.debounce,
            has_postponed_status,
        }
    }

    /// Adds the writes that succeed and have a reason to `with_reason`.
    async fn write_all_but_status<'p>(
        &mut self,
        stored: &mut Stored<R::Object>,
        plan: &'p Plan<R::Object>,
        with_reason: &mut Vec<&'p Write>,
    ) -> Result<(), ReconcileError> {
        let conflicts_key = annotation::conflicts_of(R::NAME);
        self.conflicts.lock().load(stored.object.meta().annotation(&conflicts_key).unwrap_or_default());
        if plan.has_writes() {
            self.add_finalizers(stored, plan).await?;
        }
        let sent = self.send_chains(plan, with_reason).await;

        let mut wanted = if sent.is_ok() { plan.object.clone() } else { stored.object.clone() };
        match self.conflicts.lock().annotation() {
            Some(conflicts) => wanted.meta_mut().set_annotation(&conflicts_key, &conflicts),
            None => wanted.meta_mut().remove_annotation(&conflicts_key),
        }
        let edited = self.edit_object(stored, wanted).await;
        sent.and(edited)
    }

    /// The rest of the planned metadata goes with the new finalizers, to save a write. No finalizer is removed yet.
    async fn add_finalizers(
        &mut self,
        stored: &mut Stored<R::Object>,
        plan: &Plan<R::Object>,
    ) -> Result<(), ReconcileError> {
        let mut metadata = stored.object.meta().clone();
        for finalizer in plan.object.meta().finalizers.iter().flatten() {
            metadata.add_finalizer(finalizer);
        }
        if metadata.finalizers == stored.object.meta().finalizers {
            return Ok(());
        }
        let mut wanted = stored.object.clone();
        wanted.meta_mut().clone_from(plan.object.meta());
        wanted.meta_mut().finalizers = metadata.finalizers;
        self.edit_object(stored, wanted).await
    }

    async fn send_chains<'p>(
        &mut self,
        plan: &'p Plan<R::Object>,
        with_reason: &mut Vec<&'p Write>,
    ) -> Result<(), ReconcileError> {
        self.check(&plan.preconditions).await?;
        let mut errors: Vec<ReconcileError> = Vec::new();
        for chain in &plan.chains {
            errors.extend(self.send_chain(chain, with_reason).await.err());
            // Only one unconfirmed write is remembered, and the next reconcile has to find out what became of it.
            if !errors.is_empty() && self.unconfirmed_write.lock().is_some() {
                break;
            }
        }
        // A wait, such as for a lost race, must not hide a failure.
        match errors.into_iter().min_by_key(|error| error.waiting_for().is_some()) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    async fn send_chain<'p>(
        &mut self,
        chain: &'p [Write],
        with_reason: &mut Vec<&'p Write>,
    ) -> Result<(), ReconcileError> {
        for write in chain {
            self.check(&write.preconditions).await?;
            match self.send(write).await {
                Ok(_) if write.reason.is_some() => {
                    self.reconciler.after_write(self.cache, write);
                    with_reason.push(write);
                }
                Ok(_) => {}
                Err(error) if !write.is_best_effort => return Err(error),
                Err(error) => match error.waiting_for() {
                    Some(WaitingFor::FreshCache | WaitingFor::FieldConflict) => {
                        tracing::debug!(cause = %error, "skipped a write")
                    }
                    _ => tracing::warn!(%error, "gave up"),
                },
            }
        }
        Ok(())
    }

    async fn edit_object(
        &mut self,
        stored: &mut Stored<R::Object>,
        mut wanted: R::Object,
    ) -> Result<(), ReconcileError> {
        wanted.meta_mut().resource_version.clone_from(&stored.object.meta().resource_version);
        match self.send_own_patch(Write::edit(&stored.object, &wanted)).await? {
            Written::Skipped | Written::Evicted | Written::Refused => {}
            Written::Gone => stored.takes_status = false,
            Written::Stored { version, generation } => {
                stored.takes_status &= generation == stored.object.meta().generation;
                stored.object.meta_mut().clone_from(wanted.meta());
                stored.object.meta_mut().resource_version = Some(version);
            }
        }
        Ok(())
    }

    fn status_patch(
        &self,
        stored: &Stored<R::Object>,
        plan: &Plan<R::Object>,
        failed_write: Option<&ReconcileError>,
    ) -> Option<Write> {
        if !stored.takes_status {
            return None;
        }
        let mut wanted = Cow::Borrowed(&plan.object);
        if let Some(error) = failed_write.filter(|_| plan.status_depends_on_writes) {
            wanted = Cow::Borrowed(&stored.object);
            if error.waiting_for().is_none() {
                let observed_at = ObservedAt::new(stored.object.meta(), self.view.now());
                R::after_failure(wanted.to_mut(), &error.to_string(), observed_at);
            }
        }
        Write::edit_status(&stored.object, &wanted)
    }

    async fn write_status(&mut self, write: Option<Write>) -> Result<(), ReconcileError> {
        // No other write waits for a permit, because the check that makes it safe would grow stale meanwhile.
        if write.is_some() {
            permits::reacquire().await;
        }
        self.send_own_patch(write).await.map(drop)
    }

    async fn send_own_patch(&mut self, patch: Option<Write>) -> Result<Written, ReconcileError> {
        match patch {
            Some(patch) => self.send(&patch).await,
            None => {
                METRICS.count_write("patch", &R::Object::KIND.name, "skipped");
                Ok(Written::Skipped)
            }
        }
    }

    async fn publish(&self, live: &R::Object, events: &[Event]) {
        let key = live.meta().key();
        let subject =
            Subject { controller: R::NAME, kind: &R::Object::KIND, key: &key, uid: live.meta().uid() };
        for event in events.iter().filter(|event| self.has_written || event.is_reminder) {
            events::publish(self.cache, self.fence, &subject, event).await;
        }
    }
}
