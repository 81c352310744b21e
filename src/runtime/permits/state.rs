//! Who waits for a permit, what is free, and who gets it. This has no locks and no timers.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use capstan_meta::Key;
use tokio::sync::oneshot;

use super::Priority;
use super::fair_order::{FairOrder, Position};

/// These are on top of a controller's concurrency. They are only for namespaces that have no worker while others hold
/// them all. Reserving some of the regular workers instead would slow a fleet that lives in one namespace.
const SPARE_WORKERS: usize = 4;
/// Reconciles that have begun go first. After this many, one that has not begun gets a slot, so that it cannot starve.
const MAX_RESUMED_IN_A_ROW: usize = 16;

pub(super) type OnGrant = Arc<dyn Fn(&Key) + Send + Sync>;

/// Each pool has slots of its own, so a backlog in one does not hold up the others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pool {
    /// Objects of any kind with [`Priority::Edit`].
    Edits,
    /// Kinds that have an object for each Machine.
    Machines,
    /// All other kinds.
    Parents,
}

impl Pool {
    const ALL: [Self; 3] = [Self::Edits, Self::Machines, Self::Parents];

    fn slots(self) -> usize {
        match self {
            Self::Edits | Self::Machines => 16,
            Self::Parents => 4,
        }
    }
}

/// `Slot` is what a resuming reconcile is sent.
pub(super) struct State<Slot> {
    pools: [PoolState<Slot>; 3],
    controllers: Vec<ControllerState>,
    /// How many slots have been granted so far.
    grants: u64,
}

struct PoolState<Slot> {
    free_slots: usize,
    /// The controllers share this, so that their objects' positions can be compared.
    order: FairOrder,
    resuming: VecDeque<oneshot::Sender<Slot>>,
    resumed_in_a_row: usize,
    /// The value of `State::grants` when this pool was last served.
    last_served: u64,
}

struct ControllerState {
    free_workers: usize,
    free_spare_workers: usize,
    /// How many workers each namespace holds, if any.
    busy_namespaces: HashMap<String, usize>,
    routine_pool: Pool,
    edits: Line,
    routine: Line,
    waiting: HashMap<Key, (Pool, Position)>,
    /// Permits that are ready, and that their reconciles have yet to take.
    granted: HashMap<Key, Grant>,
    on_grant: OnGrant,
}

/// One controller's objects that wait for a slot of one pool.
#[derive(Default)]
struct Line {
    /// Only namespaces that have an object waiting are listed. Positions grow within each.
    by_namespace: HashMap<String, BTreeSet<(Position, String)>>,
    /// The first position of each namespace.
    heads: BTreeSet<(Position, String)>,
}

#[derive(Clone, Copy)]
pub(super) struct Grant {
    pub pool: Pool,
    pub is_spare: bool,
}

/// Who has to be told of a grant.
pub(super) enum Granted<Slot> {
    Waiting { controller: usize, key: Key, on_grant: OnGrant },
    Resuming { pool: Pool, sender: oneshot::Sender<Slot> },
}

impl<Slot> Granted<Slot> {
    pub(super) fn is_for(&self, wanted_controller: usize, wanted_key: &Key) -> bool {
        matches!(self, Self::Waiting { controller, key, .. } if *controller == wanted_controller && key == wanted_key)
    }
}

impl<Slot> Default for State<Slot> {
    fn default() -> Self {
        let pools = Pool::ALL.map(|pool| PoolState {
            free_slots: pool.slots(),
            order: FairOrder::default(),
            resuming: VecDeque::new(),
            resumed_in_a_row: 0,
            last_served: 0,
        });
        Self { pools, controllers: Vec::new(), grants: 0 }
    }
}

impl<Slot> State<Slot> {
    /// Returns the number by which the other methods know the controller.
    pub(super) fn add_controller(&mut self, workers: usize, routine_pool: Pool, on_grant: OnGrant) -> usize {
        self.controllers.push(ControllerState {
            free_workers: workers,
            free_spare_workers: SPARE_WORKERS,
            busy_namespaces: HashMap::new(),
            routine_pool,
            edits: Line::default(),
            routine: Line::default(),
            waiting: HashMap::new(),
            granted: HashMap::new(),
            on_grant,
        });
        self.controllers.len() - 1
    }

    /// Does nothing if the object is waiting already, or if its permit is ready.
    pub(super) fn add_waiting(&mut self, controller: usize, key: &Key, priority: Priority) {
        let controller = &mut self.controllers[controller];
        if controller.waiting.contains_key(key) || controller.granted.contains_key(key) {
            return;
        }
        let pool = if priority == Priority::Edit { Pool::Edits } else { controller.routine_pool };
        let position = self.pools[pool as usize].order.join(&key.namespace);
        controller.waiting.insert(key.clone(), (pool, position));
        controller.line_mut(pool).insert(key, position);
    }

    /// Returns whether the object was waiting.
    pub(super) fn remove_waiting(&mut self, controller: usize, key: &Key) -> bool {
        let controller = &mut self.controllers[controller];
        let Some((pool, position)) = controller.waiting.remove(key) else { return false };
        controller.line_mut(pool).remove(key, position);
        self.pools[pool as usize].order.leave(&key.namespace, position);
        true
    }

    /// Forgets every object whose reconcile has not started, and takes back the slots that were granted to them.
    pub(super) fn drop_waiting(&mut self) {
        for controller in &mut self.controllers {
            controller.waiting.clear();
            (controller.edits, controller.routine) = Default::default();
            for (_, grant) in controller.granted.drain() {
                self.pools[grant.pool as usize].free_slots += 1;
            }
        }
    }

    pub(super) fn add_resuming(&mut self, pool: Pool, sender: oneshot::Sender<Slot>) {
        self.pools[pool as usize].resuming.push_back(sender);
    }

    pub(super) fn take_grant(&mut self, controller: usize, key: &Key) -> Option<Grant> {
        self.controllers[controller].granted.remove(key)
    }

    pub(super) fn release_slot(&mut self, pool: Pool) {
        self.pools[pool as usize].free_slots += 1;
    }

    pub(super) fn release_worker(&mut self, controller: usize, namespace: &str, is_spare: bool) {
        let controller = &mut self.controllers[controller];
        *controller.free_workers_mut(is_spare) += 1;
        match controller.busy_namespaces.get_mut(namespace) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = controller.busy_namespaces.remove(namespace),
        }
    }

    /// Hands out everything that is free and wanted.
    pub(super) fn grant(&mut self) -> Vec<Granted<Slot>> {
        let mut granted: Vec<Granted<Slot>> = Vec::new();
        loop {
            // Two pools can want the same controller's last worker, so the one that was served longest ago goes first.
            let mut pools = Pool::ALL;
            pools.sort_by_key(|pool| self.pools[*pool as usize].last_served);
            match pools.into_iter().find_map(|pool| self.grant_slot(pool)) {
                Some(receiver) => granted.push(receiver),
                None => return granted,
            }
        }
    }

    fn grant_slot(&mut self, pool: Pool) -> Option<Granted<Slot>> {
        if self.pools[pool as usize].free_slots == 0 {
            return None;
        }
        let first_waiting = self.first_waiting(pool);
        let state = &mut self.pools[pool as usize];
        // A reconcile that was cancelled needs no slot.
        while state.resuming.front().is_some_and(oneshot::Sender::is_closed) {
            state.resuming.pop_front();
        }
        let may_resume = state.resumed_in_a_row < MAX_RESUMED_IN_A_ROW || first_waiting.is_none();
        let granted = if may_resume && let Some(sender) = state.resuming.pop_front() {
            state.resumed_in_a_row += 1;
            Granted::Resuming { pool, sender }
        } else {
            let (controller, key) = first_waiting?;
            state.resumed_in_a_row = 0;
            self.remove_waiting(controller, &key);
            let on_grant = self.controllers[controller].grant_worker(&key, pool);
            Granted::Waiting { controller, key, on_grant }
        };
        self.grants += 1;
        let state = &mut self.pools[pool as usize];
        (state.free_slots, state.last_served) = (state.free_slots - 1, self.grants);
        Some(granted)
    }

    /// The first object in the pool's order for which its controller has a worker.
    fn first_waiting(&self, pool: Pool) -> Option<(usize, Key)> {
        let heads = self
            .controllers
            .iter()
            .enumerate()
            .filter_map(|(number, it)| Some((it.first_with_worker(pool)?, number)));
        let ((_, key), controller) = heads.min()?;
        Some((controller, key))
    }
}

impl ControllerState {
    fn line_mut(&mut self, pool: Pool) -> &mut Line {
        if pool == Pool::Edits { &mut self.edits } else { &mut self.routine }
    }

    fn free_workers_mut(&mut self, is_spare: bool) -> &mut usize {
        if is_spare { &mut self.free_spare_workers } else { &mut self.free_workers }
    }

    fn first_with_worker(&self, pool: Pool) -> Option<(Position, Key)> {
        let line = match pool {
            Pool::Edits => &self.edits,
            _ if pool == self.routine_pool => &self.routine,
            _ => return None,
        };
        if self.free_workers > 0 {
            line.first(|_| true)
        } else if self.free_spare_workers > 0 {
            line.first(|namespace| !self.busy_namespaces.contains_key(namespace))
        } else {
            None
        }
    }

    fn grant_worker(&mut self, key: &Key, pool: Pool) -> OnGrant {
        let is_spare = self.free_workers == 0;
        *self.free_workers_mut(is_spare) -= 1;
        *self.busy_namespaces.entry(key.namespace.clone()).or_default() += 1;
        self.granted.insert(key.clone(), Grant { pool, is_spare });
        self.on_grant.clone()
    }
}

impl Line {
    fn insert(&mut self, key: &Key, position: Position) {
        let objects = self.by_namespace.entry(key.namespace.clone()).or_default();
        if objects.is_empty() {
            self.heads.insert((position, key.namespace.clone()));
        }
        objects.insert((position, key.name.clone()));
    }

    fn remove(&mut self, key: &Key, position: Position) {
        let Some(objects) = self.by_namespace.get_mut(&key.namespace) else { return };
        objects.remove(&(position, key.name.clone()));
        self.heads.remove(&(position, key.namespace.clone()));
        match objects.first() {
            Some((next, _)) => _ = self.heads.insert((*next, key.namespace.clone())),
            None => _ = self.by_namespace.remove(&key.namespace),
        }
    }

    fn first(&self, is_eligible: impl Fn(&str) -> bool) -> Option<(Position, Key)> {
        let (_, namespace) = self.heads.iter().find(|(_, namespace)| is_eligible(namespace))?;
        let (position, name) = self.by_namespace.get(namespace)?.first()?;
        Some((*position, Key::new(namespace, name)))
    }
}
