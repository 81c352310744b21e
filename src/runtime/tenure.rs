//! The time until which a group of controllers may write.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

tokio::task_local! {
    static CURRENT: Tenure;
}

/// Has no end until one is set. The clock is monotonic, and runs on while the process is stopped.
#[derive(Clone, Default)]
pub(super) struct Tenure(Arc<Mutex<Option<Instant>>>);

impl Tenure {
    pub(super) fn end(&self) -> Option<Instant> {
        *self.0.lock()
    }

    pub(super) fn set_end(&self, end: Instant) {
        *self.0.lock() = Some(end);
    }

    pub(super) fn is_over(&self) -> bool {
        self.end().is_some_and(|end| end <= Instant::now())
    }

    /// Every write that `task` makes, to any cluster, is checked against this tenure just before it is sent.
    pub(super) fn guard<F: Future>(&self, task: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), task)
    }

    pub(super) fn forbids_writes() -> bool {
        CURRENT.try_with(Self::is_over).unwrap_or(false)
    }
}
