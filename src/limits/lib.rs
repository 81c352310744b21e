//! Limits the work and the memory of one operation, which is a reconcile or a webhook request. `docs/reference/limits.md`
//! has the figures for users.
//!
//! An operation runs in the scope of a [`Budget`]. Code that works on users' input reports its work and its memory
//! through the functions here, which do nothing outside a scope. A small operation never waits. An operation that grows
//! large must wait for one of a few [`Slots`], so the memory of all operations together has a limit too.
//!
//! Work is counted in steps and memory is estimated, so every manager accepts or refuses the same input.

mod slots;
#[cfg(test)]
mod tests;
pub mod weight;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::{Instant, timeout_at};

pub use self::slots::{Slot, Slots};

pub const MAX_STEPS: usize = 20_000_000;
pub const MAX_BYTES: usize = 48 << 20;
/// An operation that exceeds either of these two is large, and needs a slot.
const SMALL_STEPS: usize = 250_000;
const SMALL_BYTES: usize = 2 << 20;
/// Most objects take less memory than this. Those are not counted, because the number of them that a reconcile reads
/// depends on the size of the fleet.
pub const ORDINARY_OBJECT_BYTES: usize = 64 << 10;
/// The delay of the next reconcile for each step. It is many times what a step takes, so that an expensive object which
/// is reconciled again and again cannot keep a core busy.
const PAUSE_PER_STEP: Duration = Duration::from_nanos(500);

static LARGE_RECONCILES: LazyLock<Slots> = LazyLock::new(|| Slots::new(2, 1));

/// Limits the bytes of the large operations that have given up their slot to wait for something else. See [`pause`].
static WAITING: LazyLock<Slots> = LazyLock::new(|| Slots::new(64 << 20, 32 << 20));

tokio::task_local! {
    static CURRENT: Budget;
}

/// A limit that was exceeded. Every later report of the same operation fails with the same error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exceeded {
    #[error("the work exceeds the limit of {MAX_STEPS} steps for one reconcile or request")]
    Steps,
    #[error("the data exceeds the limit of {} MiB in memory for one reconcile or request", MAX_BYTES >> 20)]
    Memory,
    /// Unlike the other two, this error may not recur for the same input.
    #[error("the work was cancelled at the time limit for one reconcile or request")]
    Time,
}

impl From<Exceeded> for String {
    fn from(exceeded: Exceeded) -> Self {
        exceeded.to_string()
    }
}

/// Counts what one operation has used. Clones share the counts.
#[derive(Clone)]
pub struct Budget(Arc<State>);

struct State {
    slots: &'static Slots,
    namespace: String,
    deadline: Instant,
    runtime: Handle,
    used: Mutex<Used>,
    /// The slot that the operation has taken, if it is large.
    slot: tokio::sync::Mutex<Option<Slot>>,
    /// The operation's share of [`WAITING`], while it is paused.
    waiting: Mutex<Option<Slot>>,
}

#[derive(Clone, Copy, Default)]
struct Used {
    steps: usize,
    bytes: usize,
    exceeded: Option<Exceeded>,
}

/// The work and the memory of one report.
#[derive(Clone, Copy, Default)]
struct Cost {
    steps: usize,
    /// Memory that stays in use until the operation ends.
    reserved_bytes: usize,
    /// Memory that counts for this report only.
    temporary_bytes: usize,
}

impl Budget {
    /// A large operation keeps its slot until the last clone of its budget is dropped.
    pub fn new(slots: &'static Slots, namespace: &str, deadline: Instant) -> Self {
        Self(Arc::new(State {
            slots,
            namespace: namespace.to_owned(),
            deadline,
            runtime: Handle::current(),
            used: Mutex::default(),
            slot: tokio::sync::Mutex::default(),
            waiting: Mutex::default(),
        }))
    }

    /// The work is cancelled before `time_limit`, which leaves the reconcile time to say so in a condition.
    pub fn for_reconcile(namespace: &str, time_limit: Duration) -> Self {
        const LONGEST: Duration = Duration::from_secs(3600);
        Self::new(&LARGE_RECONCILES, namespace, Instant::now() + time_limit.min(LONGEST) * 3 / 4)
    }

    pub fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub fn scope<F: Future>(&self, operation: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(self.clone(), operation)
    }

    /// [`Self::scope`] for synchronous work, as on another thread.
    pub fn sync_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }

    pub fn exceeded(&self) -> Option<Exceeded> {
        self.0.used.lock().exceeded
    }

    /// Returns the steps so far, and the bytes that are reserved.
    pub fn used(&self) -> (usize, usize) {
        let used = self.0.used.lock();
        (used.steps, used.bytes)
    }

    /// The least time until an object whose spec has not changed is reconciled again.
    pub fn requeue_delay(&self) -> Duration {
        let steps = self.0.used.lock().steps.min(MAX_STEPS);
        PAUSE_PER_STEP * u32::try_from(steps.saturating_sub(SMALL_STEPS)).unwrap_or_default()
    }

    /// Returns whether the operation has to take a slot before it goes on.
    fn add(&self, cost: Cost) -> Result<bool, Exceeded> {
        let mut used = self.0.used.lock();
        if let Some(exceeded) = used.exceeded {
            return Err(exceeded);
        }
        used.steps = used.steps.saturating_add(cost.steps);
        used.bytes = used.bytes.saturating_add(cost.reserved_bytes);
        let bytes = used.bytes.saturating_add(cost.temporary_bytes);
        let exceeded = if used.steps > MAX_STEPS {
            Exceeded::Steps
        } else if bytes > MAX_BYTES {
            Exceeded::Memory
        } else if cost.steps > 0 && Instant::now() >= self.0.deadline {
            Exceeded::Time
        } else {
            return Ok((used.steps > SMALL_STEPS || bytes > SMALL_BYTES) && !self.has_slot());
        };
        used.exceeded = Some(exceeded);
        Err(exceeded)
    }

    fn has_slot(&self) -> bool {
        self.0.slot.try_lock().is_ok_and(|slot| slot.is_some())
    }

    async fn take_slot(&self) -> Result<(), Exceeded> {
        let take = async {
            let mut slot = self.0.slot.lock().await;
            if slot.is_none() {
                *slot = Some(self.0.slots.take(&self.0.namespace, 1).await);
                *self.0.waiting.lock() = None;
            }
        };
        if timeout_at(self.0.deadline, take).await.is_err() {
            self.0.used.lock().exceeded = Some(Exceeded::Time);
            return Err(Exceeded::Time);
        }
        Ok(())
    }
}

/// Blocks the thread while the operation waits for a slot.
fn report(cost: Cost) -> Result<(), Exceeded> {
    let Some(budget) = Budget::current() else { return Ok(()) };
    if budget.add(cost)? {
        blocking(|| budget.0.runtime.block_on(budget.take_slot()))?;
    }
    Ok(())
}

/// Reports work. A step is about as much work as copying one small value.
pub fn spend(steps: usize) -> Result<(), Exceeded> {
    report(Cost { steps, ..Cost::default() })
}

/// Reports the progress of an interpreter that counts its own steps, and whose count has gone from `before` to `after`.
/// Each step so far may have left `bytes_per_step` in memory. Steps are reported in batches, so this is cheap enough
/// for an inner loop.
pub fn advance(before: usize, after: usize, bytes_per_step: usize) -> Result<(), Exceeded> {
    const BATCH: usize = 64;
    let steps = (after / BATCH - before / BATCH) * BATCH;
    if steps == 0 {
        return Ok(());
    }
    report(Cost { steps, reserved_bytes: 0, temporary_bytes: after.saturating_mul(bytes_per_step) })
}

/// Reports the work and the memory of a temporary copy of a value of this [`weight`].
pub fn spend_on_copy(weight: usize) -> Result<(), Exceeded> {
    const BYTES_PER_STEP: usize = 128;
    report(Cost { steps: 1 + weight / BYTES_PER_STEP, reserved_bytes: 0, temporary_bytes: weight })
}

/// Reports memory that is freed again before the operation's next piece of work.
pub fn require(bytes: usize) -> Result<(), Exceeded> {
    report(Cost { temporary_bytes: bytes, ..Cost::default() })
}

/// Reports memory that is kept until the operation ends.
pub async fn reserve(bytes: usize) -> Result<(), Exceeded> {
    let Some(budget) = Budget::current() else { return Ok(()) };
    if budget.add(Cost { reserved_bytes: bytes, ..Cost::default() })? {
        budget.take_slot().await?;
    }
    Ok(())
}

/// Call this before an object of this [`weight`] is decoded from the cache. An object of ordinary size is never
/// refused, so a reconcile that has exceeded a limit can still read what it needs to report that.
pub async fn reserve_object(weight: usize) -> Result<(), Exceeded> {
    if weight <= ORDINARY_OBJECT_BYTES {
        return Ok(());
    }
    reserve(weight - ORDINARY_OBJECT_BYTES).await
}

/// [`reserve_object`], for an object that is dropped again before the next is decoded.
pub fn require_object(weight: usize) -> Result<(), Exceeded> {
    if weight <= ORDINARY_OBJECT_BYTES { Ok(()) } else { require(weight) }
}

/// Call this before a long wait, as for a workload cluster. It frees the operation's slot for another operation, but
/// only if [`WAITING`] has room for the memory that this operation has reserved.
pub fn pause() {
    let Some(budget) = Budget::current() else { return };
    if let Ok(mut slot) = budget.0.slot.try_lock()
        && slot.is_some()
        && let Some(room) = WAITING.try_take(&budget.0.namespace, budget.used().1)
    {
        *budget.0.waiting.lock() = Some(room);
        *slot = None;
    }
}

/// Fails if the operation has exceeded a limit.
pub fn check() -> Result<(), Exceeded> {
    Budget::current().and_then(|budget| budget.exceeded()).map_or(Ok(()), Err)
}

/// Gives `work` limits of its own, so that its result does not depend on what the operation has done before. `work`
/// must keep little memory, because a slot that it takes is freed afterwards. If `work` exceeds the limit on steps or
/// memory, only its own result shows that. If it runs out of time, this function fails.
pub fn separately<T>(work: impl FnOnce() -> T) -> Result<T, Exceeded> {
    let Some(budget) = Budget::current() else { return Ok(work()) };
    check()?;
    let (had_slot, before) = (budget.has_slot(), std::mem::take(&mut *budget.0.used.lock()));
    let result = blocking(work);
    let exceeded = budget.exceeded().filter(|exceeded| *exceeded == Exceeded::Time);
    *budget.0.used.lock() = Used { exceeded, ..before };
    if !had_slot && let Ok(mut slot) = budget.0.slot.try_lock() {
        *slot = None;
    }
    exceeded.map_or(Ok(result), Err)
}

/// Runs work that may take long. The thread's other tasks move to another thread meanwhile.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(work),
        _ => work(),
    }
}
