//! Decides which waiting object is reconciled next.
//!
//! A reconcile needs two things before it reads anything: one of its controller's workers, and a slot in a pool that the
//! controllers share. The pools exist because the API server is the bottleneck of a busy fleet. Without them, hundreds of
//! reconciles would queue inside the server while their plans grow stale, and every step of a Machine would cost each of
//! its parents a status write. An object that waits here takes in all changes that happen meanwhile with one reconcile.

mod current;
mod fair_order;
mod state;

use std::sync::Arc;
use std::time::Duration;

use capstan_meta::Key;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio_util::task::AbortOnDropHandle;

pub(crate) use self::current::{reacquire, scope, time_in_workload, wait_for_workload};
use self::state::{Grant, Granted, OnGrant, Pool, State};

/// A reconcile that takes longer continues without its slot, so a provider's hanging webhook cannot stop the fleet.
const MAX_SLOT_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    Routine,
    /// The object's spec has changed since its status was written.
    Edit,
}

/// The limits of all controllers under one Lease.
#[derive(Clone, Default)]
pub(crate) struct ConcurrencyLimits(Arc<Mutex<State<PoolSlot>>>);

/// One controller's access to the [`ConcurrencyLimits`].
#[derive(Clone)]
pub(crate) struct ControllerLimits {
    all: ConcurrencyLimits,
    controller: usize,
}

/// Allows one reconcile to run. Dropping a part of it gives that part back.
pub(crate) struct Permit {
    worker: Option<Worker>,
    slot: Option<AbortOnDropHandle<()>>,
    limits: ConcurrencyLimits,
    pool: Pool,
}

struct Worker {
    limits: ControllerLimits,
    namespace: String,
    is_spare: bool,
}

struct PoolSlot {
    limits: ConcurrencyLimits,
    pool: Pool,
}

impl ConcurrencyLimits {
    /// `on_grant` is called when a waiting object's permit is ready. It must lead to another `try_acquire`.
    pub(crate) fn add_controller(
        &self,
        workers: usize,
        has_object_per_machine: bool,
        on_grant: OnGrant,
    ) -> ControllerLimits {
        let routine_pool = if has_object_per_machine { Pool::Machines } else { Pool::Parents };
        ControllerLimits {
            all: self.clone(),
            controller: self.0.lock().add_controller(workers, routine_pool, on_grant),
        }
    }

    /// Call this when no more reconciles start. Slots that were granted to waiting objects would otherwise never come back,
    /// and the reconciles that are under way need slots to write their status.
    pub(crate) fn close(&self) {
        let mut state = self.0.lock();
        state.drop_waiting();
        self.grant(state);
    }

    /// Hands out whatever is free. The receivers are told after the lock is released, since dropping a slot takes it.
    fn grant(&self, mut state: MutexGuard<'_, State<PoolSlot>>) {
        let granted = state.grant();
        drop(state);
        self.announce(granted);
    }

    fn announce(&self, granted: Vec<Granted<PoolSlot>>) {
        for receiver in granted {
            match receiver {
                Granted::Waiting { key, on_grant, .. } => on_grant(&key),
                Granted::Resuming { pool, sender } => {
                    _ = sender.send(PoolSlot { limits: self.clone(), pool })
                }
            }
        }
    }

    /// Waits for a slot for a reconcile that has begun, and has given its slot up.
    async fn resume(&self, pool: Pool) -> Option<AbortOnDropHandle<()>> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.0.lock();
            state.add_resuming(pool, sender);
            self.grant(state);
        }
        receiver.await.ok().map(PoolSlot::with_time_limit)
    }
}

impl ControllerLimits {
    /// Returns the object's permit if it is ready. Otherwise the object waits in line, and keeps its place there.
    pub(crate) fn try_acquire(&self, key: &Key, priority: Priority) -> Option<Permit> {
        let mut state = self.all.0.lock();
        state.add_waiting(self.controller, key, priority);
        let mut others = state.grant();
        others.retain(|granted| !granted.is_for(self.controller, key));
        let own = state.take_grant(self.controller, key);
        drop(state);
        self.all.announce(others);

        let Grant { pool, is_spare } = own?;
        Some(Permit {
            worker: Some(Worker { limits: self.clone(), namespace: key.namespace.clone(), is_spare }),
            slot: Some(PoolSlot { limits: self.all.clone(), pool }.with_time_limit()),
            limits: self.all.clone(),
            pool,
        })
    }

    /// Does nothing unless the object is waiting in line.
    pub(crate) fn raise_priority(&self, key: &Key, priority: Priority) {
        let mut state = self.all.0.lock();
        if state.remove_waiting(self.controller, key) {
            state.add_waiting(self.controller, key, priority);
            self.all.grant(state);
        }
    }
}

impl PoolSlot {
    /// The timer is a task of its own, because the reconcile may block its thread.
    fn with_time_limit(self) -> AbortOnDropHandle<()> {
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(MAX_SLOT_TIME).await;
            drop(self);
        }))
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        let mut state = self.limits.0.lock();
        state.release_slot(self.pool);
        self.limits.grant(state);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut state = self.limits.all.0.lock();
        state.release_worker(self.limits.controller, &self.namespace, self.is_spare);
        self.limits.all.grant(state);
    }
}

#[cfg(test)]
mod tests;
