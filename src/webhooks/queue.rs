//! Decides when a webhook request may be read and answered. This limits the memory that all requests take together, and
//! keeps one namespace from starving the others.

use std::sync::LazyLock;
use std::time::Duration;

use capstan_limits::{Budget, Slot, Slots};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

/// The API server gives up after 10 s. Stopping earlier leaves time for a refusal that says why.
const TIME_LIMIT: Duration = Duration::from_secs(9);
/// A body up to this size is read at once. The limit on connections bounds how many there are.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// The limit for all larger bodies together.
const MAX_BODY_BYTES: usize = 40 << 20;
pub(super) const MAX_BODY_BYTES_PER_NAMESPACE: usize = 16 << 20;

static BODIES: Semaphore = Semaphore::const_new(MAX_BODY_BYTES);
static BODIES_BY_NAMESPACE: LazyLock<Slots> =
    LazyLock::new(|| Slots::new(Semaphore::MAX_PERMITS, MAX_BODY_BYTES_PER_NAMESPACE));

pub(super) static ADMISSIONS: LazyLock<Queue> =
    LazyLock::new(|| Queue { running: Slots::new(24, 6), large: Slots::new(2, 1) });
/// Conversions have their own queue, because a read for an admission rule can itself need a conversion.
pub(super) static CONVERSIONS: LazyLock<Queue> =
    LazyLock::new(|| Queue { running: Slots::new(8, 4), large: Slots::new(1, 1) });

pub(super) struct Queue {
    /// Limits the requests that run at once, in total and for each namespace.
    running: Slots,
    /// The lower limit for those that turn out to need much memory or work.
    large: Slots,
}

impl Queue {
    /// Waits for a slot. The request may run until it drops the slot, within the limits of the budget.
    pub(super) async fn enter(&'static self, namespace: &str, arrival: Instant) -> (Slot, Budget) {
        let slot = self.running.take(namespace, 1).await;
        (slot, Budget::new(&self.large, namespace, arrival + TIME_LIMIT))
    }
}

/// Waits until a body of this length may be read. A small body needs no permit, and gets `None`.
pub(super) async fn reserve_body_memory(length: usize) -> Option<SemaphorePermit<'static>> {
    if length <= SMALL_BODY_BYTES {
        return None;
    }
    BODIES.acquire_many(u32::try_from(length).ok()?).await.ok()
}

/// Counts a body towards its namespace's limit, or returns `None` if the limit is reached. The namespace is known only
/// after the body is read. So the request must then be refused at once: while waiting, it would keep memory that other
/// namespaces' requests need.
pub(super) fn reserve_for_namespace(namespace: &str, length: usize) -> Option<Slot> {
    BODIES_BY_NAMESPACE.try_take(namespace, length.max(SMALL_BODY_BYTES))
}
