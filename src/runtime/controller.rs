//! The reconcile loop: schedules passes, contains their failures, and reports how each ended.

mod conflicts;
mod meter;

use std::collections::{BTreeMap, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::meter::{Meter, Standing};
use super::backoff::Backoff;
use super::cache::Cache;
use super::conflict::{Disputes, Posting};
use super::dispatch::Dispatcher;
use super::events::{self, Subject};
use super::filtered::Filtered;
use super::pass::{Ending, Pass, Unsettled};
use super::plan::{Event, Hold, Outcome, Plan, WaitingFor};
use super::queue::{Line, Queue};
use super::store::{Change, Store};
use super::tenure::Tenure;
use super::turns::{Pool, Pools};
use super::view::View;
use super::wake::Reads;
use super::worker;
use crate::api::conditions::{Conditions, Stamp};
use crate::api::names::label;
use crate::api::{Key, MetaExt, Resource, Timestamp};
use crate::limits::{Budget, Exceeded};
use crate::telemetry::{METRICS, Scrape, critical, gist};

pub trait Controller: Send + Sync + 'static {
    type Object: Resource;
    /// In logs, metrics and `--controllers`.
    const NAME: &'static str;

    /// False for a kind's second controller, which leaves `Paused` and `ReconcileBlocked` to the first.
    const IS_PRIMARY: bool = true;

    /// True for a kind with an object for each Machine. Its passes do not wait behind those of parents.
    const IS_NUMEROUS: bool = false;

    /// True if its passes read no more of Cluster API's kinds than their gist, which is then all that wakes them: see
    /// `digests::gist`.
    const READS_GIST: bool = false;

    /// Observes through `view`, then calls a pure planner. Not called while the object or its Cluster is paused.
    fn reconcile(
        &self,
        view: &View,
        object: &Arc<Self::Object>,
    ) -> impl Future<Output = anyhow::Result<Plan<Self::Object>>> + Send;

    /// Where the runtime keeps the Paused condition.
    fn conditions(object: &mut Self::Object) -> &mut Conditions;

    /// The Cluster whose `spec.paused` pauses the object.
    fn cluster_name(object: &Self::Object) -> Option<&str> {
        object.meta().label(label::CLUSTER_NAME)
    }

    /// Corrects what the object alone shows to be false, when `reconcile` cannot read what it needs.
    fn while_blocked(_object: &mut Self::Object, _stamp: Stamp) {}

    /// Says in the object, as it was read, that a write has failed. Only for a plan whose status presumes its writes.
    fn after_failure(_object: &mut Self::Object, _error: &str, _stamp: Stamp) {}

    /// Adds the state of the controller's objects to a scrape. Each is decoded as it is taken, so keep none.
    fn measure(&self, _objects: impl Iterator<Item = Arc<Self::Object>>, _scrape: &mut Scrape) {}
}

#[derive(Clone, Copy, Debug)]
pub struct Pacing {
    /// A pass that takes longer is cut short, and fails.
    pub time_limit: Duration,
    pub backoff: Backoff,
}

impl Default for Pacing {
    fn default() -> Self {
        Self {
            time_limit: Duration::from_secs(60),
            backoff: Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(120) },
        }
    }
}

/// What one pass over an object leaves for the next. Losing it in a restart is harmless.
#[derive(Default)]
struct Memory {
    reads: [Option<Arc<Reads>>; 2],
    /// Held through the next pass, so that those which it reads again stay open.
    watches: Vec<Arc<Filtered>>,
    unsettled: Unsettled,
    disputes: Mutex<Disputes>,
    posting: Option<Box<Posting>>,
    setbacks: u32,
    /// No pass starts before this time, unless the object leaves this generation.
    rest: Option<(Instant, Option<i64>)>,
    /// The last wait or failure that was logged.
    reported: Option<Outcome>,
}

pub(super) struct Loop<C> {
    controller: C,
    cache: Cache,
    store: Arc<Store>,
    pacing: Pacing,
    field_backoff: Backoff,
    watch_filter: Option<String>,
    queue: Arc<Queue>,
    /// Boxed, since a table that is taken from and added to all the time may be mostly empty.
    memories: Mutex<HashMap<Key, Box<Memory>>>,
    /// Apart from the memories, which are taken out during a pass.
    standings: Mutex<HashMap<Key, Standing>>,
}

impl<C: Controller> Loop<C> {
    pub(super) fn new(
        controller: C,
        cache: Cache,
        store: Arc<Store>,
        pacing: Pacing,
        field_backoff: Backoff,
        watch_filter: Option<String>,
        pools: &Pools,
    ) -> Self {
        let rounds = [Line::Urgent, Line::Routine].map(|line| pools.of(line, C::IS_NUMEROUS).rounds.clone());
        Self {
            controller,
            cache,
            store,
            pacing,
            field_backoff,
            watch_filter,
            queue: Arc::new(Queue::new(C::NAME, rounds)),
            standings: Mutex::default(),
            memories: Mutex::default(),
        }
    }

    /// Starts passes on `passes` until this future is dropped.
    pub(super) async fn run(
        self: Arc<Self>,
        concurrency: usize,
        pools: Arc<Pools>,
        passes: TaskTracker,
        tenure: Tenure,
    ) {
        let meter = Arc::new(Meter { of: self.clone(), concurrency });
        METRICS.add_controller(C::NAME);
        METRICS.add_source(&meter);
        self.cache.board().start_measuring();
        let queue = self.queue.clone();
        self.store.listen(Box::new(move |key, change| match change {
            Change { has_new_gist: false, .. } if C::READS_GIST => {}
            Change { is_edited: true, .. } => queue.wake_urgently(key),
            _ => queue.wake(key),
        }));
        let dispatcher = Dispatcher::new(self.queue.clone(), concurrency);
        let dispatch =
            |line: Line| self.dispatch(line, &dispatcher, pools.of(line, C::IS_NUMEROUS), &passes, &tenure);
        tokio::join!(dispatch(Line::Urgent), dispatch(Line::Routine), self.sweep());
    }

    async fn dispatch(
        self: &Arc<Self>,
        line: Line,
        dispatcher: &Dispatcher,
        pool: &Pool,
        passes: &TaskTracker,
        tenure: &Tenure,
    ) {
        loop {
            let (key, slot, turn) = dispatcher.next(line, pool).await;
            let span = tracing::info_span!(
                parent: None,
                "reconcile",
                controller = C::NAME,
                object = %key,
                reconcileID = %format_args!("{:016x}", rand::random::<u64>()),
            );
            let this = self.clone();
            let pass = async move {
                let wake_at = this.visit(&key).await;
                this.queue.finish(&key, wake_at);
            };
            // A panic in a controller fails its object alone. One out here would leave the object running for ever.
            let pass = critical("reconcile loop", pass).instrument(span);
            passes.spawn(tenure.guard(worker::occupy(Box::new(slot), turn, pass)));
        }
    }

    async fn visit(&self, key: &Key) -> Option<Instant> {
        let mut memory = self.memories.lock().remove(key).unwrap_or_default();
        memory.reads = [None, None];
        let Some(entry) = self.store.get(key) else {
            self.standings.lock().remove(key);
            return None;
        };

        if let Some((until, _)) = memory
            .rest
            .filter(|(until, generation)| Instant::now() < *until && *generation == entry.generation)
        {
            self.memories.lock().insert(key.clone(), memory);
            return Some(until);
        }

        let (queue, woken) = (self.queue.clone(), key.clone());
        let view = View::new(&self.cache, Arc::new(move || queue.wake(&woken))).reading_gist(C::READS_GIST);
        let started = Instant::now();
        let ending = match &entry.held {
            Ok(_) => self.contained_pass(key, &view, &memory).await,
            Err(broken) => {
                Ending::at_once(Outcome::Failed(format!("the object does not decode: {}", broken.cause)))
            }
        };
        memory.setbacks = if ending.needs_retry { memory.setbacks.saturating_add(1) } else { 0 };
        memory.rest = Some((Instant::now() + ending.rest, entry.generation));
        self.count(key, &ending, started.elapsed());
        match &ending.outcome {
            // It is not remembered, so the wait that it interrupts is no news afterwards.
            Outcome::Waiting(hold) if hold.reason.is_inside_workload() && view.has_met_outage() => {
                tracing::debug!(cause = hold.message, "waiting for the connection");
            }
            Outcome::Waiting(_) if view.has_met_gap() => tracing::debug!("waiting for a watch"),
            _ => self.report(key, &entry.uid, ending.outcome, &mut memory).await,
        }

        let conflicts_due = self.review_conflicts(key, &entry, &mut memory).await;

        let retry = ending.needs_retry.then(|| self.pacing.backoff.after(memory.setbacks));
        let deadline =
            ending.wake_at.map(|time| Timestamp::now().duration_until(time).try_into().unwrap_or_default());
        // A write can lose a race to any change, and that change should start the next try.
        memory.reads = [Some(view.reads.clone()), view.whole_reads.clone().filter(|_| ending.needs_retry)];
        memory.watches.clone_from(&view.reads.watches.lock());
        self.memories.lock().insert(key.clone(), memory);
        // A deadline that has passed must not turn a failing pass into a busy loop.
        let deadline = deadline.filter(|delay: &Duration| !delay.is_zero() || retry.is_none());
        let due = retry.into_iter().chain(deadline).min().and_then(|delay| Instant::now().checked_add(delay));
        due.into_iter().chain(conflicts_due).min()
    }

    async fn contained_pass(&self, key: &Key, view: &View, memory: &Memory) -> Ending {
        let pass = Pass {
            controller: &self.controller,
            cache: &self.cache,
            view,
            unsettled: &memory.unsettled,
            disputes: &memory.disputes,
            field_backoff: self.field_backoff,
            watch_filter: self.watch_filter.as_deref(),
            has_written: false,
            disrupted: BTreeMap::new(),
            retry_after: Duration::ZERO,
        };
        let limit = self.pacing.time_limit;
        let budget = Budget::for_reconcile(&key.namespace, limit);
        let contained = AssertUnwindSafe(budget.scope(pass.run(key))).catch_unwind();
        let mut ending = match tokio::time::timeout(limit, contained).await {
            Ok(Ok(ending)) => ending,
            Ok(Err(_)) => Ending::cut_short(Outcome::Failed("the pass panicked".to_owned())),
            Err(_) if worker::time_in_workload() > limit / 2 => {
                let message = format!("The workload cluster kept the pass waiting for {limit:?}");
                Ending::cut_short(Outcome::Waiting(Hold::new(WaitingFor::WorkloadCluster, message)))
            }
            Err(_) => Ending::cut_short(Outcome::Failed(format!("the pass took longer than {limit:?}"))),
        };
        ending.needs_retry |= budget.exceeded() == Some(Exceeded::Time);
        ending.rest = ending.rest.max(budget.requeue_delay());
        ending
    }

    fn count(&self, key: &Key, ending: &Ending, took: Duration) {
        let mut standings = self.standings.lock();
        let result = match &ending.outcome {
            Outcome::Done => {
                standings.remove(key);
                "success"
            }
            Outcome::Waiting(hold) => {
                METRICS.count_wait(C::NAME, &format!("{:?}", hold.reason));
                // A lost race says nothing of what held the object up before.
                if hold.reason != WaitingFor::FreshCache || !standings.contains_key(key) {
                    standings.insert(key.clone(), Standing::Waiting(hold.reason));
                }
                "requeue"
            }
            Outcome::Failed(_) => {
                standings.insert(key.clone(), Standing::Failing);
                "error"
            }
        };
        if ending.needs_retry {
            METRICS.count_retry(C::NAME);
        }
        METRICS.count_pass(C::NAME, result, took);
    }

    /// Says each wait or failure once. One that repeats is logged again each time its count doubles.
    async fn report(&self, key: &Key, uid: &str, outcome: Outcome, memory: &mut Memory) {
        let is_news = match (&memory.reported, &outcome) {
            (Some(Outcome::Failed(before)), Outcome::Failed(now)) => gist(before) != gist(now),
            (before, now) => before.as_ref() != Some(now),
        };
        match &outcome {
            Outcome::Done => tracing::debug!("done"),
            // Losing a race is routine. Losing it every time is not.
            Outcome::Waiting(hold) if hold.reason == WaitingFor::FreshCache && memory.setbacks < 8 => {
                return tracing::debug!(cause = hold.message, "planning again");
            }
            // A request that fails is often the first sign of an outage, which is logged once for the cluster.
            Outcome::Waiting(hold)
                if hold.reason == WaitingFor::WorkloadCluster && (1..4).contains(&memory.setbacks) =>
            {
                return tracing::debug!(cause = hold.message, "trying again");
            }
            Outcome::Waiting(hold) if is_news => {
                tracing::info!(reason = ?hold.reason, cause = hold.message, "waiting");
            }
            Outcome::Failed(error) if is_news || memory.setbacks.is_power_of_two() => {
                let subject = Subject { controller: C::NAME, kind: &C::Object::KIND, key, uid };
                let event = Event { is_warning: true, reason: "ReconcileFailed", note: error.clone() };
                // The event goes first, because its refusal is what shows that the namespace is being deleted. What
                // the object needs then vanishes in any order, and the object is about to follow.
                events::publish(&self.cache, &subject, &event).await;
                if self.cache.terminating().contains(&key.namespace) {
                    tracing::info!(cause = error, "waiting for the namespace to be deleted");
                } else {
                    tracing::error!(error, attempt = memory.setbacks.max(1), "failed");
                }
            }
            _ => {}
        }
        memory.reported = Some(outcome);
    }
}
