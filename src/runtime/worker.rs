//! The worker slot that a pass holds. It gives the slot up before it waits for a workload cluster, so that one slow
//! cluster with many objects cannot take them all.

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

tokio::task_local! {
    static SLOT: Mutex<Option<OwnedSemaphorePermit>>;
}

pub(super) fn occupy<F: Future>(slot: OwnedSemaphorePermit, pass: F) -> impl Future<Output = F::Output> {
    SLOT.scope(Mutex::new(Some(slot)), pass)
}

/// The pass runs to its end without a slot: from here on, that cluster's own limits pace it. Does nothing outside a
/// pass.
pub(super) fn step_aside() {
    _ = SLOT.try_with(|slot| slot.lock().take());
}

pub(super) fn has_stepped_aside() -> bool {
    SLOT.try_with(|slot| slot.lock().is_none()).unwrap_or(false)
}
