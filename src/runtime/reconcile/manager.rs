//! Runs a group of controllers and background jobs over one cache, and stops them cleanly.

use std::num::NonZeroU16;
use std::time::Duration;

use capstan_meta::{Kind, Resource};
use futures::future::BoxFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use super::reconciler::{ReconcileOptions, Reconciler};
use super::runner::{self, Shared};
use crate::cache::{Cache, EntryFormat};
use crate::fence::LeaseFence;
use crate::permits::ConcurrencyLimits;
use crate::telemetry::critical;

/// This fits in a Pod's default grace period. Stopping in mid-reconcile is safe too, since all state is in the API
/// server.
const TIME_TO_FINISH: Duration = Duration::from_secs(10);

pub struct Manager {
    shared: Shared,
    kinds: Vec<Kind>,
    tasks: Vec<BoxFuture<'static, ()>>,
}

impl Manager {
    pub fn new(cache: &Cache, options: ReconcileOptions) -> Self {
        let shared = Shared {
            cache: cache.clone(),
            options,
            fence: LeaseFence::default(),
            limits: ConcurrencyLimits::default(),
            reconciles: TaskTracker::new(),
        };
        Self { shared, kinds: Vec::new(), tasks: Vec::new() }
    }

    /// `concurrency` is the number of the controller's workers. Nothing is watched until the manager runs.
    pub fn add<R: Reconciler>(&mut self, reconciler: R, concurrency: NonZeroU16) {
        self.shared.cache.declare(R::Object::KIND, EntryFormat::of::<R::Object>());
        self.kinds.push(R::Object::KIND);
        let run = runner::run(reconciler, self.shared.clone(), concurrency.get().into());
        self.tasks.push(Box::pin(critical(R::NAME, run)));
    }

    /// Adds background work that only the leader may do. The job starts when the controllers do, and is given the fence
    /// for its writes. It is cancelled when the manager stops, and a panic in it ends the process.
    pub fn add_job<Job: Future<Output = ()> + Send + 'static>(
        &mut self,
        name: &'static str,
        job: impl FnOnce(LeaseFence) -> Job,
    ) {
        self.tasks.push(Box::pin(critical(name, job(self.shared.fence.clone()))));
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Returns a function that tells whether every controller added so far is running and can see its objects.
    pub fn readiness(&self) -> impl Fn() -> bool + Clone + Send + Sync + use<> {
        let (cache, kinds) = (self.shared.cache.clone(), self.kinds.clone());
        move || kinds.iter().all(|kind| cache.is_synced(kind))
    }

    /// Runs without leader election until `stop` completes. Reconciles that are under way then get time to finish.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        self.shared.fence.open_for_good();
        self.run_behind_fence(stop).await;
    }

    /// [`Self::run`], for a caller that opens the fence while it holds the Lease.
    pub(crate) async fn run_behind_fence(self, stop: impl Future<Output = ()>) {
        let mut tasks = JoinSet::from_iter(self.tasks);
        stop.await;
        tasks.shutdown().await;
        self.shared.limits.close();
        let reconciles = self.shared.reconciles;
        reconciles.close();
        if tokio::time::timeout(TIME_TO_FINISH, reconciles.wait()).await.is_err() {
            tracing::warn!(reconciles = reconciles.len(), "stopping while reconciles are under way");
        }
    }

    pub(crate) fn fence(&self) -> &LeaseFence {
        &self.shared.fence
    }

    pub fn cache(&self) -> &Cache {
        &self.shared.cache
    }
}

/// Completes on SIGTERM or SIGINT.
pub fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
