//! Runs one controller on kube's `applier`.
//!
//! The applier merges requests for one object, runs at most one reconcile of it at a time, and keeps the requeue timers.
//! This module gives it the requests, and decides when an object is due again.

mod conflicts;
mod metrics;
mod report;
mod requests;
mod requeue;

use std::collections::HashMap;
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use capstan_limits::{Budget, Exceeded};
use capstan_meta::{Key, MetaExt, Resource};
use futures::future::{Either, ready};
use futures::{FutureExt, StreamExt};
use kube::runtime::controller::{Action, Config, applier};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::metrics::{ControllerMetrics, Unfinished};
use self::requests::{Placeholder, Requests};
use self::requeue::{Requeue, RequeueCause, earliest_requeue};
use super::error::Outcome;
use super::execute::{Reconcile, ReconcileResult, UnconfirmedWrite};
use super::reconciler::{ReconcileOptions, Reconciler};
use super::view::{Retained, View};
use crate::cache::{Cache, Change, EntryFormat, Store};
use crate::conflict::{ConflictTracker, Registration};
use crate::fence::LeaseFence;
use crate::memos::Memos;
use crate::permits::{self, ConcurrencyLimits, Priority};
use crate::telemetry::{METRICS, critical};
use crate::wait::{Wait, WaitingFor};

/// A request whose connection keeps breaking counts as a failure after this many retries.
const MAX_QUIET_RECONNECTS: u32 = 3;

/// What the controllers of one manager have in common.
#[derive(Clone)]
pub(super) struct Shared {
    pub cache: Cache,
    pub options: ReconcileOptions,
    pub fence: LeaseFence,
    pub limits: ConcurrencyLimits,
    pub reconciles: TaskTracker,
}

/// What one reconcile of an object leaves for the next. Losing it in a restart is harmless.
#[derive(Default)]
struct ObjectState {
    retained: Retained,
    memos: Memos,
    unconfirmed_write: UnconfirmedWrite,
    conflicts: Mutex<ConflictTracker>,
    registration: Option<Box<Registration>>,
    consecutive_retries: u32,
    debounce: Option<Debounce>,
    /// When a status that has been postponed, or whose reconcile is retried, must be written.
    status_due: Option<Instant>,
    /// The last wait or failure that was logged.
    reported: Option<Outcome>,
}

/// No reconcile starts before `until`, unless the object leaves this generation.
#[derive(Clone, Copy)]
struct Debounce {
    until: Instant,
    generation: Option<i64>,
}

struct Runner<R> {
    reconciler: R,
    shared: Shared,
    store: Arc<Store>,
    requests: Arc<Requests>,
    /// An object's state is taken out while it is reconciled. It is boxed, because the table may be mostly empty.
    states: Mutex<HashMap<Key, Box<ObjectState>>>,
    /// The objects whose last reconcile did not end as done, for the metrics.
    unfinished: Mutex<HashMap<Key, Unfinished>>,
}

/// Starts reconciles until this future is dropped.
pub(super) async fn run<R: Reconciler>(reconciler: R, shared: Shared, concurrency: usize) {
    let (requests, placeholders, stream) =
        Requests::new(R::NAME, &shared.limits, concurrency, R::HAS_OBJECT_PER_MACHINE);
    let store = shared.cache.store(&R::Object::KIND, EntryFormat::of::<R::Object>());
    let runner = Arc::new(Runner {
        reconciler,
        shared,
        store,
        requests: requests.clone(),
        states: Mutex::default(),
        unfinished: Mutex::default(),
    });
    let metrics = Arc::new(ControllerMetrics { runner: runner.clone(), concurrency });
    METRICS.add_controller(R::NAME);
    METRICS.add_source(&metrics);
    runner.shared.cache.conflict_registry().start_measuring();
    runner.store.listen(Box::new(move |key, change: Change| {
        if change.has_new_topology || !R::READS_TOPOLOGY_ONLY {
            requests.request(key, if change.is_edited { Priority::Edit } else { Priority::Routine });
        }
    }));

    let reconciles = applier(
        |object: Arc<Placeholder>, runner: Arc<Runner<R>>| runner.start(object.metadata.key()),
        |_, never: &Infallible, _| match *never {},
        runner.clone(),
        placeholders,
        stream.map(Ok::<_, Infallible>),
        Config::default(),
    );
    // The only error is a timer that fires for an object which is no longer due, and that needs no action.
    tokio::join!(reconciles.for_each(|_| ready(())), runner.forget_expired_conflicts());
}

impl<R: Reconciler> Runner<R> {
    /// The applier polls all its unfinished reconciles whenever one of them wakes. So an object that has to wait for a
    /// permit does not do that here: it returns at once, and is requested again when its permit is ready.
    fn start(self: Arc<Self>, key: Key) -> impl Future<Output = Result<Action, Infallible>> + Unpin {
        let Some(permit) = self.requests.try_start(&key) else {
            return Either::Left(ready(Ok(Action::await_change())));
        };
        let span = tracing::info_span!(
            parent: None,
            "reconcile",
            controller = R::NAME,
            object = %key,
            reconcileID = %format_args!("{:016x}", rand::random::<u64>()),
        );
        let reconciles = self.shared.reconciles.clone();
        let reconcile = async move {
            let requeue = self.reconcile(&key).await;
            self.requests.finish(&key, requeue)
        };
        // A panic in the controller fails its object alone. A panic out here is a fault in the runtime.
        let task =
            reconciles.spawn(permits::scope(permit, critical("reconcile loop", reconcile).instrument(span)));
        Either::Right(task.map(|action| Ok(action.unwrap_or_else(|_cancelled| Action::await_change()))))
    }

    async fn reconcile(&self, key: &Key) -> Option<Requeue> {
        let mut state = self.states.lock().remove(key).unwrap_or_default();
        state.retained.unsubscribe();
        // A shard does not give up a namespace while a reconcile has this token.
        let claim_token = self.shared.cache.claimed().map(|claimed| claimed.start_reconcile(&key.namespace));
        let is_of_another_shard = matches!(claim_token, Some(None));
        let Some(entry) = self.store.get(key).filter(|_| !is_of_another_shard) else {
            self.unfinished.lock().remove(key);
            return None;
        };
        if let Some(Debounce { until, generation }) = state.debounce
            && Instant::now() < until
            && generation == entry.generation
        {
            self.states.lock().insert(key.clone(), state);
            return Some(Requeue { at: until, cause: RequeueCause::Change });
        }

        let (requests, triggered) = (self.requests.clone(), key.clone());
        let view =
            View::new(&self.shared.cache, Arc::new(move || requests.request(&triggered, Priority::Routine)))
                .for_reconcile(key, R::READS_TOPOLOGY_ONLY, std::mem::take(&mut state.memos));
        let started = Instant::now();
        let status_due = state.status_due.unwrap_or(started + self.shared.options.status_delay);
        let result = match &entry.stored {
            Ok(_) => self.reconcile_within_limits(key, &view, &state, status_due).await,
            Err(broken) => {
                ReconcileResult::of(Outcome::Failed(format!("the object does not decode: {}", broken.cause)))
            }
        };
        state.consecutive_retries =
            if result.needs_retry { state.consecutive_retries.saturating_add(1) } else { 0 };
        state.debounce =
            Some(Debounce { until: Instant::now() + result.debounce, generation: entry.generation });
        state.status_due = if result.has_postponed_status {
            Some(status_due)
        } else {
            // This reconcile may have failed to write an urgent status, so the retry must not postpone its own.
            result.needs_retry.then_some(started)
        };
        self.record_metrics(key, &result, started.elapsed());
        self.report(key, &entry.uid, &view, &result.outcome, &mut state).await;
        let conflicts_due = self.review_conflicts(key, &entry, &mut state).await;

        let retry_after =
            result.needs_retry.then(|| self.shared.options.backoff.after(state.consecutive_retries));
        (state.retained, state.memos) = view.finish(result.needs_retry);
        self.states.lock().insert(key.clone(), state);
        let status_due = result.has_postponed_status.then_some(status_due);
        earliest_requeue(retry_after, result.requeue_at, conflicts_due, status_due)
    }

    /// Neither a panic, nor a hang, nor a huge input in one object's reconcile affects any other object.
    async fn reconcile_within_limits(
        &self,
        key: &Key,
        view: &View,
        state: &ObjectState,
        status_due: Instant,
    ) -> ReconcileResult {
        let Shared { cache, options, fence, .. } = &self.shared;
        let reconcile = Reconcile::new(
            &self.reconciler,
            cache,
            fence,
            view,
            &state.unconfirmed_write,
            &state.conflicts,
            options.field_backoff,
        );
        let limit = options.time_limit;
        let budget = Budget::for_reconcile(&key.namespace, limit);
        let contained = AssertUnwindSafe(budget.scope(reconcile.run(key, status_due))).catch_unwind();
        let mut result = match tokio::time::timeout(limit, contained).await {
            Ok(Ok(result)) => result,
            Ok(Err(_panic)) => ReconcileResult::retry(Outcome::Failed("the reconcile panicked".to_owned())),
            Err(_elapsed) if permits::time_in_workload() > limit / 2 => {
                let message = format!("The workload cluster kept the reconcile waiting for {limit:?}");
                ReconcileResult::retry(Outcome::Waiting(Wait::new(WaitingFor::WorkloadCluster, message)))
            }
            Err(_elapsed) => {
                ReconcileResult::retry(Outcome::Failed(format!("the reconcile took longer than {limit:?}")))
            }
        };
        // A connection breaks whenever an API server restarts, as in each upgrade of a management cluster.
        if let Outcome::Failed(cause) = &result.outcome
            && result.has_lost_connection
            && state.consecutive_retries < MAX_QUIET_RECONNECTS
        {
            result.outcome = Outcome::Waiting(Wait::new(WaitingFor::ApiServer, cause));
        }
        result.needs_retry |= budget.exceeded() == Some(Exceeded::Time);
        result.debounce = result.debounce.max(budget.requeue_delay());
        result
    }
}
