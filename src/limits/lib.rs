//! What one operation may cost: a reconcile, or a webhook request. `docs/reliability.md` has the figures for users.
//!
//! An operation runs in the scope of a [`Budget`]. Code that works on users' input reports its work and its memory
//! through the functions here, which do nothing outside a scope. A small operation never waits. One that outgrows that
//! size waits for one of a few [`Slots`], so the memory of all operations together has a limit too.
//!
//! Work is counted in steps and memory is estimated, so every manager gives the same verdict on the same input.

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
/// An operation that passes either of these is large.
const SMALL_STEPS: usize = 250_000;
const SMALL_BYTES: usize = 2 << 20;
/// Most objects weigh less. They are not counted, since it is the size of the fleet that decides how many are read.
pub const ORDINARY_OBJECT_BYTES: usize = 64 << 10;
/// Many times what a step takes, so that an object which is reconciled again and again keeps no core busy.
const PAUSE_PER_STEP: Duration = Duration::from_nanos(500);

static LARGE_RECONCILES: LazyLock<Slots> = LazyLock::new(|| Slots::new(2, 1));

/// In bytes, for large operations that have given up their slot to wait for something else.
static WAITING: LazyLock<Slots> = LazyLock::new(|| Slots::new(64 << 20, 32 << 20));

tokio::task_local! {
    static CURRENT: Budget;
}

/// Once an operation has met one, every later report gets it too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Exceeded {
    #[error("the work exceeds the limit of {MAX_STEPS} steps for one reconcile or request")]
    Steps,
    #[error("the data exceeds the limit of {} MiB in memory for one reconcile or request", MAX_BYTES >> 20)]
    Memory,
    /// Unlike the others, this one may not come again.
    #[error("the work was cancelled at the time limit for one reconcile or request")]
    Time,
}

impl From<Exceeded> for String {
    fn from(exceeded: Exceeded) -> Self {
        exceeded.to_string()
    }
}

#[derive(Clone)]
pub struct Budget(Arc<State>);

struct State {
    slots: &'static Slots,
    namespace: String,
    deadline: Instant,
    runtime: Handle,
    used: Mutex<Used>,
    slot: tokio::sync::Mutex<Option<Slot>>,
    waiting: Mutex<Option<Slot>>,
}

#[derive(Clone, Copy, Default)]
struct Used {
    steps: usize,
    bytes: usize,
    exceeded: Option<Exceeded>,
}

/// What is reported at one time.
#[derive(Clone, Copy, Default)]
struct Cost {
    steps: usize,
    /// Until the operation ends.
    held_bytes: usize,
    /// Only for now.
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

    /// For work on another thread.
    pub fn sync_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(self.clone(), work)
    }

    pub fn exceeded(&self) -> Option<Exceeded> {
        self.0.used.lock().exceeded
    }

    /// The steps so far, and the bytes that are held.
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
        used.bytes = used.bytes.saturating_add(cost.held_bytes);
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

/// A step is about as much work as copying one small value.
pub fn spend(steps: usize) -> Result<(), Exceeded> {
    report(Cost { steps, ..Cost::default() })
}

/// For an interpreter that counts its own steps, and has gone from `before` to `after` of them. Each step so far may
/// have left `bytes_per_step` in memory. Most calls report nothing, so this is cheap enough for an inner loop.
pub fn advance(before: usize, after: usize, bytes_per_step: usize) -> Result<(), Exceeded> {
    const BATCH: usize = 64;
    let steps = (after / BATCH - before / BATCH) * BATCH;
    if steps == 0 {
        return Ok(());
    }
    report(Cost { steps, held_bytes: 0, temporary_bytes: after.saturating_mul(bytes_per_step) })
}

/// For a temporary copy of a value of this [`weight`].
pub fn spend_on_copy(weight: usize) -> Result<(), Exceeded> {
    const BYTES_PER_STEP: usize = 128;
    report(Cost { steps: 1 + weight / BYTES_PER_STEP, held_bytes: 0, temporary_bytes: weight })
}

/// For memory that is freed again before the operation's next piece of work.
pub fn require(bytes: usize) -> Result<(), Exceeded> {
    report(Cost { temporary_bytes: bytes, ..Cost::default() })
}

/// For memory that is kept until the operation ends.
pub async fn reserve(bytes: usize) -> Result<(), Exceeded> {
    let Some(budget) = Budget::current() else { return Ok(()) };
    if budget.add(Cost { held_bytes: bytes, ..Cost::default() })? {
        budget.take_slot().await?;
    }
    Ok(())
}

/// To be called before an object of this [`weight`] is decoded from the cache. An ordinary one is never refused, so a
/// reconcile that has met a limit can still read what it needs to say so.
pub async fn reserve_object(weight: usize) -> Result<(), Exceeded> {
    if weight <= ORDINARY_OBJECT_BYTES {
        return Ok(());
    }
    reserve(weight - ORDINARY_OBJECT_BYTES).await
}

/// [`reserve_object`], for one that is dropped again before the next is decoded.
pub fn visit_object(weight: usize) -> Result<(), Exceeded> {
    if weight <= ORDINARY_OBJECT_BYTES { Ok(()) } else { require(weight) }
}

/// For an operation that is about to wait, as for a workload cluster. It lets another have its slot meanwhile, if there
/// is room to count the memory that it holds.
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

/// Whether the operation has met a limit.
pub fn check() -> Result<(), Exceeded> {
    Budget::current().and_then(|budget| budget.exceeded()).map_or(Ok(()), Err)
}

/// Gives `work` limits of its own, so that its verdict does not depend on what the operation has done before. It must
/// keep little memory, since a slot that it takes is given back. Meeting those limits is part of its result, but
/// running out of time is an error.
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
