//! Runs controllers over one shared cache, and stops them cleanly.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::task::TaskTracker;

use super::cache::Cache;
use super::controller::{Controller, Loop, Pacing};
use super::store::Store;
use super::view::shape_of;
use crate::api::Resource;

/// Within a Pod's default grace period. Stopping in mid-pass is safe too: all state is in the API server.
const TIME_TO_FINISH: Duration = Duration::from_secs(10);

pub struct Manager {
    cache: Cache,
    pacing: Pacing,
    stores: Vec<Arc<Store>>,
    loops: Vec<BoxFuture<'static, ()>>,
    passes: TaskTracker,
}

impl Manager {
    pub fn new(cache: &Cache, pacing: Pacing) -> Self {
        Self {
            cache: cache.clone(),
            pacing,
            stores: Vec::new(),
            loops: Vec::new(),
            passes: TaskTracker::new(),
        }
    }

    /// `concurrency` is the most passes that the controller runs at a time.
    pub fn add<C: Controller>(&mut self, controller: C, concurrency: std::num::NonZeroU16) {
        let store = self.cache.store(&C::Object::KIND, shape_of::<C::Object>());
        self.stores.push(store.clone());
        let reconcile = Arc::new(Loop::new(controller, self.cache.clone(), store, self.pacing));
        self.loops.push(reconcile.run(concurrency.get().into(), self.passes.clone()).boxed());
    }

    /// Tells whether every controller added so far can see its objects.
    pub fn readiness(&self) -> impl Fn() -> bool + Clone + Send + Sync + use<> {
        let stores = self.stores.clone();
        move || stores.iter().all(|store| store.is_synced())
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
