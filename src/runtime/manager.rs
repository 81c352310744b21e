//! Runs controllers over one shared cache, and stops them cleanly.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::TaskTracker;

use super::backoff::Backoff;
use super::cache::Cache;
use super::conflict;
use super::controller::{Controller, Loop, Pacing};
use super::tenure::Tenure;
use super::turns::Pools;
use super::view::shape_of;
use crate::api::{Kind, Resource};

/// Within a Pod's default grace period. Stopping in mid-pass is safe too: all state is in the API server.
const TIME_TO_FINISH: Duration = Duration::from_secs(10);

pub struct Manager {
    pub(super) cache: Cache,
    pub(super) tenure: Tenure,
    pacing: Pacing,
    field_backoff: Backoff,
    watch_filter: Option<String>,
    kinds: Vec<Kind>,
    loops: Vec<BoxFuture<'static, ()>>,
    pools: Arc<Pools>,
    passes: TaskTracker,
}

impl Manager {
    pub fn new(cache: &Cache, pacing: Pacing) -> Self {
        Self {
            cache: cache.clone(),
            tenure: Tenure::default(),
            pacing,
            field_backoff: conflict::BACKOFF,
            watch_filter: None,
            kinds: Vec::new(),
            loops: Vec::new(),
            pools: Arc::default(),
            passes: TaskTracker::new(),
        }
    }

    /// Controllers reconcile only the objects whose watch-filter label, or else their Cluster's, has this value. They
    /// still see all the others.
    pub fn filtered(self, watch_filter: Option<String>) -> Self {
        Self { watch_filter, ..self }
    }

    /// How long the controllers that are added from now on leave a contested field alone.
    pub fn with_field_backoff(self, field_backoff: Backoff) -> Self {
        Self { field_backoff, ..self }
    }

    /// `concurrency` is the most passes that the controller runs at a time. Nothing is watched until [`Self::run`].
    pub fn add<C: Controller>(&mut self, controller: C, concurrency: std::num::NonZeroU16) {
        let (kind, shape) = (C::Object::KIND, shape_of::<C::Object>());
        self.cache.declare(kind.clone(), shape);
        self.kinds.push(kind.clone());
        let (cache, pacing, filter) = (self.cache.clone(), self.pacing, self.watch_filter.clone());
        let (passes, tenure, field_backoff) = (self.passes.clone(), self.tenure.clone(), self.field_backoff);
        let pools = self.pools.clone();
        self.loops.push(Box::pin(async move {
            let store = cache.store(&kind, shape);
            let reconcile =
                Arc::new(Loop::new(controller, cache, store, pacing, field_backoff, filter, &pools));
            reconcile.run(concurrency.get().into(), pools, passes, tenure).await;
        }));
    }

    /// Work that is no controller's, but that only the leader may do. It is dropped when the manager stops.
    pub fn add_task(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        self.loops.push(Box::pin(self.tenure.guard(task)));
    }

    pub fn is_empty(&self) -> bool {
        self.loops.is_empty()
    }

    /// Tells whether every controller added so far is running and can see its objects.
    pub fn readiness(&self) -> impl Fn() -> bool + Clone + Send + Sync + use<> {
        let (cache, kinds) = (self.cache.clone(), self.kinds.clone());
        move || kinds.iter().all(|kind| cache.is_synced(kind))
    }

    /// Once `stop` completes, no pass starts, and those under way get time to finish.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        tokio::select! {
            _ = futures::future::join_all(self.loops) => {}
            () = stop => {}
        }
        self.passes.close();
        if tokio::time::timeout(TIME_TO_FINISH, self.passes.wait()).await.is_err() {
            tracing::warn!(passes = self.passes.len(), "stopping with passes under way");
        }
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
