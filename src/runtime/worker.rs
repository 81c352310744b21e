//! The worker slot and the turn that a pass holds. It gives them up before it waits for a workload cluster, so that one slow
//! cluster with many objects cannot take them all.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::turns::Turn;

struct Place {
    /// Dropping it frees the worker.
    slot: Option<Box<dyn Send>>,
    turn: Turn,
    /// How many waits for the workload cluster are under way, and since when there has been one.
    waits: Option<(usize, Instant)>,
    /// The length of those that have ended.
    waited: Duration,
}

tokio::task_local! {
    static PLACE: Mutex<Place>;
}

pub(super) fn occupy<F: Future>(slot: Box<dyn Send>, turn: Turn, pass: F) -> impl Future<Output = F::Output> {
    PLACE.scope(Mutex::new(Place { slot: Some(slot), turn, waits: None, waited: Duration::ZERO }), pass)
}

/// The time until this is dropped counts as spent waiting for the workload cluster.
pub(super) struct WorkloadWait(());

/// The pass runs to its end without a slot: from here on, that cluster's own limits pace it. Does nothing outside a
/// pass.
#[must_use]
pub(super) fn wait_for_workload() -> WorkloadWait {
    crate::limits::pause();
    _ = PLACE.try_with(|place| {
        let mut place = place.lock();
        place.slot = None;
        place.turn.give_up();
        place.waits.get_or_insert((0, Instant::now())).0 += 1;
    });
    WorkloadWait(())
}

impl Drop for WorkloadWait {
    fn drop(&mut self) {
        _ = PLACE.try_with(|place| {
            let mut place = place.lock();
            match place.waits.take() {
                Some((1, since)) => place.waited += since.elapsed(),
                Some((count, since)) => place.waits = Some((count - 1, since)),
                None => {}
            }
        });
    }
}

/// Without it, the thousands of passes that can step aside would all write their status at once.
pub(super) async fn step_back_in() {
    if let Ok(Some(turn)) = PLACE.try_with(|place| place.lock().turn.regain()) {
        let turn = turn.await;
        PLACE.with(|place| place.lock().turn = turn);
    }
}

/// How long the pass has waited for its workload cluster so far.
pub(super) fn time_in_workload() -> Duration {
    let total =
        |place: &Place| place.waited + place.waits.map_or(Duration::ZERO, |(_, since)| since.elapsed());
    PLACE.try_with(|place| total(&place.lock())).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tokio::sync::Semaphore;
    use tokio::time::sleep;

    use super::*;
    use crate::runtime::turns::Pool;

    #[tokio::test(start_paused = true)]
    async fn passes_wait_for_a_workload_cluster_together_and_then_write_in_turn() {
        let (pool, slots, start) = (Pool::new(2), Arc::new(Semaphore::new(1)), Instant::now());
        let mut passes = Vec::new();
        for _ in 0..6 {
            let slot = slots.clone().acquire_owned().await.unwrap();
            passes.push(tokio::spawn(occupy(
                Box::new(slot),
                pool.turn(pool.rounds.join("a").position).await,
                async move {
                    let waiting = wait_for_workload();
                    sleep(Duration::from_secs(10)).await;
                    drop(waiting);
                    for _write in 0..2 {
                        step_back_in().await;
                        sleep(Duration::from_millis(50)).await;
                    }
                    assert_eq!(time_in_workload(), Duration::from_secs(10));
                    start.elapsed().as_millis()
                },
            )));
        }
        let mut ends = futures::future::try_join_all(passes).await.unwrap();
        ends.sort_unstable();
        assert_eq!(ends, [10_100, 10_100, 10_200, 10_200, 10_300, 10_300]);
    }
}
