//! The worker slot and the turn that a pass holds. It gives them up before it waits for a workload cluster, so that one slow
//! cluster with many objects cannot take them all.

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::turns::Turn;

tokio::task_local! {
    static SLOT: Mutex<Option<(OwnedSemaphorePermit, Turn)>>;
}

pub(super) fn occupy<F: Future>(
    slot: OwnedSemaphorePermit,
    turn: Turn,
    pass: F,
) -> impl Future<Output = F::Output> {
    SLOT.scope(Mutex::new(Some((slot, turn))), pass)
}

/// The pass runs to its end without a slot: from here on, that cluster's own limits pace it. Does nothing outside a
/// pass.
pub(super) fn step_aside() {
    _ = SLOT.try_with(|slot| slot.lock().take());
}

pub(super) fn has_stepped_aside() -> bool {
    SLOT.try_with(|slot| slot.lock().is_none()).unwrap_or(false)
}
