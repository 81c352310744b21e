//! The permit of the reconcile that the current task runs.
//!
//! A reconcile gives its permit back before it waits for a workload cluster. Otherwise one slow cluster with many objects
//! could take every worker.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Permit;

struct Current {
    permit: Permit,
    /// How many waits for the workload cluster are under way, and since when there has been at least one.
    waits: Option<(usize, Instant)>,
    /// The total length of the waits that have ended.
    waited: Duration,
}

tokio::task_local! {
    static CURRENT: Mutex<Current>;
}

/// Runs a reconcile with its permit.
pub(crate) fn scope<F: Future>(permit: Permit, reconcile: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(Mutex::new(Current { permit, waits: None, waited: Duration::ZERO }), reconcile)
}

/// The time until this is dropped counts as spent waiting for the workload cluster.
pub(crate) struct WorkloadWait(());

/// Gives the permit back. From here on, the workload cluster's own rate limit paces the reconcile. Outside a reconcile
/// this does nothing.
#[must_use]
pub(crate) fn wait_for_workload() -> WorkloadWait {
    capstan_limits::pause();
    _ = CURRENT.try_with(|current| {
        let mut current = current.lock();
        current.permit.worker = None;
        current.permit.slot = None;
        current.waits.get_or_insert((0, Instant::now())).0 += 1;
    });
    WorkloadWait(())
}

impl Drop for WorkloadWait {
    fn drop(&mut self) {
        _ = CURRENT.try_with(|current| {
            let mut current = current.lock();
            match current.waits.take() {
                Some((1, since)) => current.waited += since.elapsed(),
                Some((count, since)) => current.waits = Some((count - 1, since)),
                None => {}
            }
        });
    }
}

/// Waits for a slot if the reconcile has given its own back. Thousands of reconciles can be waiting for workload clusters,
/// and without this they could all write their status at once.
pub(crate) async fn reacquire() {
    let given_back = CURRENT.try_with(|current| {
        let permit = &current.lock().permit;
        permit.slot.is_none().then(|| (permit.limits.clone(), permit.pool))
    });
    if let Ok(Some((limits, pool))) = given_back {
        let slot = limits.resume(pool).await;
        CURRENT.with(|current| current.lock().permit.slot = slot);
    }
}

/// How long the reconcile has waited for its workload cluster so far.
pub(crate) fn time_in_workload() -> Duration {
    let total = |current: &Current| {
        current.waited + current.waits.map_or(Duration::ZERO, |(_, since)| since.elapsed())
    };
    CURRENT.try_with(|current| total(&current.lock())).unwrap_or_default()
}
