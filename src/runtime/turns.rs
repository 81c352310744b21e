//! Shares the API server among controllers, when they have more to write than it can take.
//!
//! Left to themselves, hundreds of passes would wait inside the server, each with a plan that grows stale, and every
//! step of a Machine would cost four parents a status. Waiting here, before the pass reads anything, an object takes in
//! all that happens meanwhile. Nothing waits while there is room.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, watch};
use tokio_util::task::AbortOnDropHandle;

use super::queue::Line;
use super::rounds::{Position, Rounds};

/// A pass that takes longer goes on without one, so a provider's hanging webhook cannot stop the rest of the fleet.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// How many passes that have begun can be ahead of one that has not. The rest of them wait further back.
const MAX_RETURNING: usize = 16;

struct Permits {
    turns: Arc<Semaphore>,
    returning: Semaphore,
}

/// Ends when it is dropped.
pub(super) struct Turn {
    pool: Arc<Permits>,
    permit: Option<AbortOnDropHandle<()>>,
}

impl Turn {
    async fn take(pool: Arc<Permits>) -> Self {
        let permit = pool.turns.clone().acquire_owned().await;
        // A task of its own, since the pass may block its thread.
        let lapse = tokio::spawn(async move {
            tokio::time::sleep(LONGEST_TURN).await;
            drop(permit);
        });
        Self { pool, permit: Some(AbortOnDropHandle::new(lapse)) }
    }

    pub(super) fn give_up(&mut self) {
        self.permit = None;
    }

    /// Another from the same pool, if this one was given up. It needs no bid, so passes that have begun go ahead of
    /// most that have not.
    pub(super) fn regain(&self) -> Option<impl Future<Output = Self> + use<>> {
        let pool = self.permit.is_none().then(|| self.pool.clone())?;
        Some(async move {
            let _returning = pool.returning.acquire().await;
            Self::take(pool.clone()).await
        })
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
    /// Shared by the queues of the pool's controllers, so that their positions can be compared.
    pub rounds: Rounds,
    permits: Arc<Permits>,
    bids: watch::Sender<BTreeSet<Position>>,
}

/// Withdrawn when it is dropped.
struct Bid<'a>(&'a Pool, Position);

impl Drop for Bid<'_> {
    fn drop(&mut self) {
        self.0.bids.send_modify(|bids| _ = bids.remove(&self.1));
    }
}

impl Pool {
    pub(super) fn new(turns: usize) -> Self {
        let permits =
            Permits { turns: Arc::new(Semaphore::new(turns)), returning: Semaphore::new(MAX_RETURNING) };
        Self { rounds: Rounds::default(), permits: Arc::new(permits), bids: watch::Sender::default() }
    }

    /// The controller whose object has the least position goes first.
    pub(super) async fn turn(&self, position: Position) -> Turn {
        let is_first = |bids: &BTreeSet<Position>| bids.first() == Some(&position);
        self.bids.send_modify(|bids| _ = bids.insert(position));
        let _bid = Bid(self, position);
        loop {
            _ = self.bids.subscribe().wait_for(is_first).await;
            let turn = Turn::take(self.permits.clone()).await;
            if is_first(&self.bids.borrow()) {
                return turn;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_longest_wait_ends_first_and_no_pass_keeps_its_turn() {
        let (pool, start) = (Pool::new(1), Instant::now());
        let [first, withdrawn, early, late] = ["a"; 4].map(|namespace| pool.rounds.join(namespace));
        let wait = async |position| (pool.turn(position).await, start.elapsed());
        let _hanging = wait(first.position).await;
        assert!(pool.turn(withdrawn.position).now_or_never().is_none());
        let (late, early) = tokio::join!(wait(late.position), wait(early.position));
        assert_eq!([early.1, late.1], [LONGEST_TURN, LONGEST_TURN * 2]);
        drop(late);
        assert_eq!(wait(pool.rounds.join("a").position).await.1, LONGEST_TURN * 2);
    }
}
