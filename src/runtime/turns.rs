//! Shares the API server among controllers, when they have more to write than it can take.
//!
//! Left to themselves, hundreds of passes would wait inside the server, each with a plan that grows stale, and every
//! step of a Machine would cost four parents a status. Waiting here, before the pass reads anything, an object takes in
//! all that happens meanwhile. Nothing waits while there is room.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::queue::Line;

/// A pass that takes longer goes on without one, so a provider's hanging webhook cannot stop the rest of the fleet.
const LONGEST_TURN: Duration = Duration::from_secs(1);

/// Ends when it is dropped.
pub(super) struct Turn {
    turns: Arc<Semaphore>,
    permit: Option<AbortOnDropHandle<()>>,
}

impl Turn {
    async fn take(turns: Arc<Semaphore>) -> Self {
        let permit = turns.clone().acquire_owned().await;
        // A task of its own, since the pass may block its thread.
        let lapse = tokio::spawn(async move {
            tokio::time::sleep(LONGEST_TURN).await;
            drop(permit);
        });
        Self { turns, permit: Some(AbortOnDropHandle::new(lapse)) }
    }

    pub(super) fn give_up(&mut self) {
        self.permit = None;
    }

    /// Another from the same pool, if this one was given up. It needs no bid, so passes that have begun go ahead of
    /// most that have not.
    pub(super) fn regain(&self) -> Option<impl Future<Output = Self> + use<>> {
        self.permit.is_none().then(|| Self::take(self.turns.clone()))
    }
}

/// Each has turns of its own, so none starves another.
pub(super) struct Pools {
    edits: Pool,
    parts: Pool,
    parents: Pool,
}

impl Default for Pools {
    fn default() -> Self {
        Self { edits: Pool::new(16), parts: Pool::new(16), parents: Pool::new(4) }
    }
}

impl Pools {
    pub(super) fn of(&self, line: Line, is_numerous: bool) -> &Pool {
        match line {
            Line::Urgent => &self.edits,
            Line::Routine if is_numerous => &self.parts,
            Line::Routine => &self.parents,
        }
    }
}

pub(super) struct Pool {
    turns: Arc<Semaphore>,
    bids: watch::Sender<BTreeSet<(Instant, &'static str)>>,
}

impl Pool {
    pub(super) fn new(turns: usize) -> Self {
        Self { turns: Arc::new(Semaphore::new(turns)), bids: watch::Sender::default() }
    }

    /// The controller whose object has waited the longest goes first. To drop this future stops the pool.
    pub(super) async fn turn(&self, controller: &'static str, since: Instant) -> Turn {
        let is_first = |bids: &BTreeSet<_>| bids.first() == Some(&(since, controller));
        self.bids.send_modify(|bids| _ = bids.insert((since, controller)));
        loop {
            _ = self.bids.subscribe().wait_for(is_first).await;
            let turn = Turn::take(self.turns.clone()).await;
            if self.bids.send_if_modified(|bids| is_first(bids) && bids.pop_first().is_some()) {
                return turn;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_longest_wait_ends_first_and_no_pass_keeps_its_turn() {
        let (pool, start) = (Pool::new(1), Instant::now());
        let wait = async |controller, since| (pool.turn(controller, since).await, start.elapsed());
        let _hanging = wait("first", start).await;
        let (late, early) = tokio::join!(wait("late", start + LONGEST_TURN), wait("early", start));
        assert_eq!([early.1, late.1], [LONGEST_TURN, LONGEST_TURN * 2]);
        drop(late);
        assert_eq!(wait("next", start).await.1, LONGEST_TURN * 2);
    }
}
