//! The worker slot and the turn that a pass holds. It gives them up before it waits for a workload cluster, so that one slow
//! cluster with many objects cannot take them all.

use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

use super::turns::Turn;

struct Place {
    slot: Option<OwnedSemaphorePermit>,
    turn: Turn,
}

tokio::task_local! {
    static PLACE: Mutex<Place>;
}

pub(super) fn occupy<F: Future>(
    slot: OwnedSemaphorePermit,
    turn: Turn,
    pass: F,
) -> impl Future<Output = F::Output> {
    PLACE.scope(Mutex::new(Place { slot: Some(slot), turn }), pass)
}

/// The pass runs to its end without a slot: from here on, that cluster's own limits pace it. Does nothing outside a
/// pass.
pub(super) fn step_aside() {
    _ = PLACE.try_with(|place| {
        let mut place = place.lock();
        place.slot = None;
        place.turn.give_up();
    });
}

/// Without it, the thousands of passes that can step aside would all write their status at once.
pub(super) async fn step_back_in() {
    if let Ok(Some(turn)) = PLACE.try_with(|place| place.lock().turn.regain()) {
        let turn = turn.await;
        PLACE.with(|place| place.lock().turn = turn);
    }
}

pub(super) fn has_stepped_aside() -> bool {
    PLACE.try_with(|place| place.lock().slot.is_none()).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use tokio::sync::Semaphore;
    use tokio::time::{Instant, sleep};

    use super::*;
    use crate::runtime::turns::Pool;

    #[tokio::test(start_paused = true)]
    async fn passes_wait_for_a_workload_cluster_together_and_then_write_in_turn() {
        let (pool, slots, start) = (Pool::new(2), Arc::new(Semaphore::new(1)), Instant::now());
        let mut passes = Vec::new();
        for _ in 0..6 {
            let slot = slots.clone().acquire_owned().await.unwrap();
            passes.push(tokio::spawn(occupy(slot, pool.turn("test", start).await, async move {
                step_aside();
                sleep(Duration::from_secs(10)).await;
                for _write in 0..2 {
                    step_back_in().await;
                    sleep(Duration::from_millis(50)).await;
                }
                start.elapsed().as_millis()
            })));
        }
        let mut ends = futures::future::try_join_all(passes).await.unwrap();
        ends.sort_unstable();
        assert_eq!(ends, [10_100, 10_100, 10_200, 10_200, 10_300, 10_300]);
    }
}
