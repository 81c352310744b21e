//! Decides when a webhook request may be read and answered, so that all of them together take limited memory and no
//! namespace crowds out another.

use std::sync::LazyLock;
use std::time::Duration;

use capstan_limits::{Budget, Slot, Slots};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::Instant;

/// The API server gives up after 10 s. Before that, a refusal can still say why.
const TIME_LIMIT: Duration = Duration::from_secs(9);
/// A body up to this size is read at once. The limit on connections bounds how many there are.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// For all larger bodies together.
const MAX_BODY_BYTES: usize = 40 << 20;
pub(super) const MAX_BODY_BYTES_PER_NAMESPACE: usize = 16 << 20;

static BODIES: Semaphore = Semaphore::const_new(MAX_BODY_BYTES);
static BODIES_BY_NAMESPACE: LazyLock<Slots> =
    LazyLock::new(|| Slots::new(Semaphore::MAX_PERMITS, MAX_BODY_BYTES_PER_NAMESPACE));

pub(super) static ADMISSIONS: LazyLock<Queue> =
    LazyLock::new(|| Queue { running: Slots::new(24, 6), large: Slots::new(2, 1) });
/// Apart from admission, since a rule's read can need a conversion.
pub(super) static CONVERSIONS: LazyLock<Queue> =
    LazyLock::new(|| Queue { running: Slots::new(8, 4), large: Slots::new(1, 1) });

pub(super) struct Queue {
    running: Slots,
    large: Slots,
}

impl Queue {
    /// The request may run while it holds the slot.
    pub(super) async fn enter(&'static self, namespace: &str, arrival: Instant) -> (Slot, Budget) {
        let slot = self.running.take(namespace, 1).await;
        (slot, Budget::new(&self.large, namespace, arrival + TIME_LIMIT))
    }
}

/// Waits until a body of this length may be read.
pub(super) async fn room_for_body(length: usize) -> Option<SemaphorePermit<'static>> {
    if length <= SMALL_BODY_BYTES {
        return None;
    }
    BODIES.acquire_many(u32::try_from(length).ok()?).await.ok()
}

/// Only the body tells whose it is. A namespace that has more waiting than its share must be refused at once, or it
/// would keep the room that others' bodies need.
pub(super) fn share_of(namespace: &str, length: usize) -> Option<Slot> {
    BODIES_BY_NAMESPACE.try_take(namespace, length.max(SMALL_BODY_BYTES))
}
