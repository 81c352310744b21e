//! Stops a manager's writes from the moment that another may have taken its Lease.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::wait::{Wait, WaitingFor};

/// Every function that changes anything outside the process takes a fence, and checks it just before it sends. So no
/// task can write without one. Clones share their state.
#[derive(Clone, Default)]
pub struct LeaseFence(Arc<Mutex<State>>);

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Closed,
    /// The clock is monotonic, and it keeps running while the process is suspended.
    OpenUntil(Instant),
    AlwaysOpen,
}

impl LeaseFence {
    /// For writes that are safe from any replica, such as those to a Lease itself.
    pub fn always_open() -> Self {
        Self(Arc::new(Mutex::new(State::AlwaysOpen)))
    }

    pub fn is_open(&self) -> bool {
        match *self.0.lock() {
            State::Closed => false,
            State::OpenUntil(deadline) => Instant::now() < deadline,
            State::AlwaysOpen => true,
        }
    }

    /// For an [`crate::Executor`], which must call this just before it changes anything.
    pub fn check(&self) -> Result<(), Wait> {
        if self.is_open() {
            Ok(())
        } else {
            Err(Wait::new(WaitingFor::FreshCache, "this manager no longer leads"))
        }
    }

    /// When the fence closes unless the Lease is renewed.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        match *self.0.lock() {
            State::OpenUntil(deadline) => Some(deadline),
            State::Closed | State::AlwaysOpen => None,
        }
    }

    pub(crate) fn open_until(&self, deadline: Instant) {
        *self.0.lock() = State::OpenUntil(deadline);
    }

    pub(crate) fn open_for_good(&self) {
        *self.0.lock() = State::AlwaysOpen;
    }

    pub(crate) fn close(&self) {
        *self.0.lock() = State::Closed;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_fence_is_closed_before_the_lease_is_taken_and_after_it_runs_out_also_in_a_spawned_task() {
        let fence = LeaseFence::default();
        let is_open_in_task = || {
            let fence = fence.clone();
            tokio::spawn(async move { fence.is_open() })
        };
        assert!(!is_open_in_task().await.unwrap());
        fence.open_until(Instant::now() + Duration::from_secs(10));
        assert!(is_open_in_task().await.unwrap());
        tokio::time::sleep(Duration::from_secs(10)).await;
        assert!(!is_open_in_task().await.unwrap());
    }
}
