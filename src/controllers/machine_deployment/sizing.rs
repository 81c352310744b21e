//! Computes how many replicas each of a MachineDeployment's sets should have. This is the arithmetic of a rollout.
//!
//! Two bounds are kept after every single change to a set:
//!
//! - **`maxSurge`.** A set counts for its replicas or for its Machines, whichever is more, so a Machine that is still
//!   draining counts. No set is raised if that would take the total above `desired + surge`.
//! - **`maxUnavailable`.** A set that is lowered deletes its Machines in a known order. No set is lowered so far that
//!   it deletes an available Machine, unless `desired - unavailable` other available Machines remain.
//!
//! Sets are identified by their index. A set's "size" is the number of replicas that is being computed for it.

use std::cmp::Ordering;

use capstan_api::RollingUpdateBounds;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct MachineState {
    pub is_deleting: bool,
    /// Whether the Machine has the `delete-machine` annotation.
    pub has_delete_annotation: bool,
    pub is_available: bool,
    /// Whether an earlier in-place update has to end before the Machine can be moved to another set.
    pub is_updating: bool,
    /// Whether the rollout must leave the Machine alone, because it serves and has no grant from the Cluster's budget.
    pub lacks_grant: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct SetState {
    /// The set's `spec.replicas` before this reconcile.
    pub replicas: usize,
    /// In the order in which the set deletes them.
    pub machines: Vec<MachineState>,
    /// The deployment's `spec.replicas` when it last wrote to this set.
    pub last_desired: Option<usize>,
    /// Whether the set's replicas may be raised.
    pub can_grow: bool,
    /// Whether this is an old set whose Machines can be updated in place. [`sizes`] then leaves them to [`moves`].
    pub is_movable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Strategy {
    /// Replicas move to the current set as fast as the bounds allow.
    RollingUpdate { current: usize },
    /// A replica moves to the current set only when someone deletes its Machine.
    OnDelete { current: usize },
    /// No replica moves. If no set has any replicas, new ones go to `newest`.
    Paused { newest: usize },
    /// Like `Paused`, until an extension says how the old Machines are to be updated. Whatever it says, a replica that the
    /// rollout has already taken from an old set goes to the current set.
    Undecided { current: usize },
    /// The rollout waits for a window, a budget or a wave. New Machines that exist still displace old ones, and the replicas
    /// that scaling and remediation need go to `growing`. There may be no current set yet.
    Waiting { current: Option<usize>, growing: usize },
}

/// Returns the new number of replicas for each of `sets`, which has the oldest set first.
pub(super) fn sizes(
    sets: &[SetState],
    strategy: Strategy,
    desired: usize,
    bounds: RollingUpdateBounds,
) -> Vec<usize> {
    let mut sizer = Sizer::new(sets, desired, bounds);
    let last_desired = sets.iter().filter_map(|set| set.last_desired).max().unwrap_or(desired);
    sizer.remove_annotated(last_desired.saturating_sub(desired));
    let added = desired.saturating_sub(last_desired);
    match strategy {
        Strategy::RollingUpdate { current } => {
            sizer.limit_to_desired(current);
            sizer.lower_proportionally(desired + bounds.surge, None);
            // While the current set has no replicas, a scale-up would all go to old sets, only to be replaced again.
            if sizer.sizes[current] > 0 {
                sizer.raise_proportionally(added, desired + bounds.surge);
            }
            // Once the current set is full, no more Machines can move to it, and the rest are deleted.
            let is_full = sizer.sizes[current] >= desired;
            let (movable, to_delete): (Vec<usize>, Vec<usize>) =
                sizer.old_sets(current).into_iter().partition(|&index| sets[index].is_movable && !is_full);
            sizer.lower_old_sets(current, &to_delete, None);
            // No Machine is added for those that will move, or that may not be removed yet.
            let to_move: usize = movable.iter().map(|&index| sizer.sizes[index]).sum();
            let to_keep: usize = to_delete.iter().map(|&index| sizer.without_grant(index)).sum();
            while sizer.sizes[current] + to_move + to_keep < desired && sizer.may_raise(current) {
                sizer.sizes[current] += 1;
            }
        }
        Strategy::OnDelete { current } => {
            sizer.give_up_lost_replicas(current);
            sizer.limit_to_desired(current);
            sizer.lower_proportionally(desired, Some(current));
            sizer.raise_to_limit(current);
        }
        Strategy::Paused { newest } => sizer.pause(newest, added, desired),
        Strategy::Undecided { current } => {
            sizer.pause(current, added, 0);
            while sizer.total() < desired && sizer.may_raise(current) {
                sizer.sizes[current] += 1;
            }
        }
        Strategy::Waiting { current, growing } => sizer.wait(current, growing, last_desired > desired),
    }
    sizer.sizes
}

/// The next step of an in-place rollout, for when [`sizes`] changes nothing. A movable set that is lowered here moves its
/// surplus to the current set, whose size stays until the Machines have arrived.
///
/// A Machine is unavailable while it is updated, so `maxUnavailable` limits the moves. If it allows none, the current set
/// gets one new Machine, within `maxSurge`.
pub(super) fn moves(
    sets: &[SetState],
    current: usize,
    desired: usize,
    bounds: RollingUpdateBounds,
) -> Vec<usize> {
    let mut sizer = Sizer::new(sets, desired, bounds);
    let movable: Vec<usize> =
        sizer.old_sets(current).into_iter().filter(|&index| sets[index].is_movable).collect();
    let before = sizer.total();
    // A set that is still deleting Machines would take some of them for its surplus, and move fewer.
    let is_settled = |index: &usize| sets[*index].machines.len() <= sets[*index].replicas;
    let settled: Vec<usize> = movable.iter().copied().filter(is_settled).collect();
    sizer.lower_old_sets(current, &settled, Some(desired.saturating_sub(sets[current].replicas)));
    let is_stalled =
        sizer.total() == before && before <= desired && sizer.available[current] == sets[current].replicas;
    let has_machines_to_move = movable.iter().any(|&index| sets[index].replicas > sizer.without_grant(index));
    if is_stalled && has_machines_to_move && bounds.unavailable == 0 && sizer.may_raise(current) {
        sizer.sizes[current] += 1;
    }
    sizer.sizes
}

/// Changes the sizes by one replica at a time, so that the bounds can be checked before each change.
struct Sizer<'a> {
    sets: &'a [SetState],
    sizes: Vec<usize>,
    desired: usize,
    bounds: RollingUpdateBounds,
    /// For each set, how many available Machines it keeps at its size.
    available: Vec<usize>,
}

impl<'a> Sizer<'a> {
    fn new(sets: &'a [SetState], desired: usize, bounds: RollingUpdateBounds) -> Self {
        let available = |set: &SetState| {
            set.machines.iter().rev().take(set.replicas).filter(|machine| machine.is_available).count()
        };
        let sizes = sets.iter().map(|set| set.replicas).collect();
        Self { sets, sizes, desired, bounds, available: sets.iter().map(available).collect() }
    }

    fn total(&self) -> usize {
        self.sizes.iter().sum()
    }

    fn min_available(&self) -> usize {
        self.desired.saturating_sub(self.bounds.unavailable)
    }

    fn old_sets(&self, current: usize) -> Vec<usize> {
        (0..self.sets.len()).filter(|index| *index != current).collect()
    }

    /// The Machine that the set would delete if it were lowered by one. `None` if that replica has no Machine yet.
    fn next_to_delete(&self, index: usize) -> Option<&'a MachineState> {
        let machines = &self.sets[index].machines;
        machines.get(machines.len().checked_sub(self.sizes[index])?)
    }

    /// Whether the set can be lowered by one without deleting an available Machine.
    fn can_lower_without_loss(&self, index: usize) -> bool {
        self.sizes[index] > 0 && self.next_to_delete(index).is_none_or(|next| !next.is_available)
    }

    fn may_lower(&self, index: usize) -> bool {
        self.can_lower_without_loss(index)
            || (self.sizes[index] > 0 && self.available.iter().sum::<usize>() > self.min_available())
    }

    fn lower(&mut self, index: usize) {
        if self.next_to_delete(index).is_some_and(|next| next.is_available) {
            self.available[index] -= 1;
        }
        self.sizes[index] -= 1;
    }

    fn may_raise(&self, index: usize) -> bool {
        let (set, size) = (&self.sets[index], self.sizes[index]);
        // The set may be deleting its surplus Machine at this very moment, so raising the set cannot be relied on to
        // keep that Machine.
        let has_yet_to_shrink =
            set.machines.iter().rev().nth(size).is_some_and(|surplus| !surplus.is_deleting);
        // A lowered set still counts for its former replicas: until it sees the change, it may create Machines for
        // them.
        let room = |(set, size): (&SetState, &usize)| set.machines.len().max(set.replicas).max(*size);
        let room_taken: usize = self.sets.iter().zip(&self.sizes).map(room).sum();
        let needs_room = size >= set.machines.len().max(set.replicas);
        set.can_grow
            && size < self.desired
            && !has_yet_to_shrink
            && room_taken + usize::from(needs_room) <= self.desired + self.bounds.surge
    }

    /// The cluster autoscaler annotates a Machine and then lowers the deployment's replicas by one. That decrement has
    /// to go to the set that has the Machine.
    fn remove_annotated(&mut self, mut decrement: usize) {
        // If the sets disagree on the deployment's replicas, an earlier reconcile was interrupted, and may have applied
        // part of the decrement already. `maxUnavailable` then limits the rest.
        let mut recorded = self.sets.iter().filter_map(|set| set.last_desired);
        let was_interrupted = recorded.next().is_some_and(|first| recorded.any(|other| other != first));
        let is_to_delete = |machine: &MachineState| machine.has_delete_annotation && !machine.is_deleting;
        for (index, set) in self.sets.iter().enumerate() {
            let mut annotated =
                set.machines.iter().rev().take(set.replicas).filter(|machine| is_to_delete(machine)).count();
            while annotated > 0 && decrement > 0 && (!was_interrupted || self.may_lower(index)) {
                if self.next_to_delete(index).is_some_and(is_to_delete) {
                    annotated -= 1;
                    decrement -= 1;
                }
                self.lower(index);
            }
        }
    }

    fn limit_to_desired(&mut self, current: usize) {
        while self.sizes[current] > self.desired {
            self.lower(current);
        }
    }

    /// Compares two sets by the ratio of `size + extra` to the replicas that they started with.
    fn by_proportion(&self, extra: usize) -> impl Fn(&usize, &usize) -> Ordering {
        move |&a, &b| {
            ((self.sizes[a] + extra) * self.sets[b].replicas)
                .cmp(&((self.sizes[b] + extra) * self.sets[a].replicas))
        }
    }

    /// Lowers the sets in proportion to their replicas, until the total is `max_total` or no set may be lowered. The
    /// set `last_resort` is lowered only when no other set can be.
    fn lower_proportionally(&mut self, max_total: usize, last_resort: Option<usize>) {
        while self.total() > max_total {
            let others = (0..self.sets.len())
                .rev()
                .filter(|&index| Some(index) != last_resort && self.may_lower(index));
            match others.max_by(self.by_proportion(0)).or(last_resort.filter(|&index| self.may_lower(index)))
            {
                Some(index) => self.lower(index),
                None => return,
            }
        }
    }

    /// Shares up to `count` more replicas among the sets in proportion to their replicas, without exceeding
    /// `max_total`.
    fn raise_proportionally(&mut self, count: usize, max_total: usize) {
        for _ in 0..count.min(max_total.saturating_sub(self.total())) {
            let active = (0..self.sets.len()).rev().filter(|&index| self.sets[index].replicas > 0);
            match active.filter(|&index| self.may_raise(index)).min_by(self.by_proportion(1)) {
                Some(index) => self.sizes[index] += 1,
                None => return,
            }
        }
    }

    /// An old replica is removed only in exchange for an available new Machine, or within `maxUnavailable`. This also
    /// applies to an old Machine that is unavailable, because it may just be booting while the new template is broken.
    ///
    /// `max_moves` is set if the sets are to move their surplus, and not delete it.
    fn lower_old_sets(&mut self, current: usize, old_sets: &[usize], max_moves: Option<usize>) {
        let min_total = max_moves.map_or(0, |count| self.total().saturating_sub(count));
        let has_spare = |sizer: &Self, index: usize| {
            let old_replicas = sizer.total() - sizer.sizes[current];
            old_replicas + sizer.available[current] > sizer.min_available()
                && sizer.total() > min_total
                && !sizer.next_to_delete(index).is_some_and(|next| next.lacks_grant)
                && !(max_moves.is_some() && sizer.next_to_delete(index).is_some_and(|next| next.is_updating))
        };
        // Replicas that cost no available Machine go first, from the newest old set.
        for &index in old_sets.iter().rev() {
            while has_spare(self, index) && self.can_lower_without_loss(index) {
                self.lower(index);
            }
        }
        for &index in old_sets {
            while has_spare(self, index) && self.may_lower(index) {
                self.lower(index);
            }
        }
    }

    /// How many of the Machines that the set keeps at its size lack a grant.
    fn without_grant(&self, index: usize) -> usize {
        self.sets[index].machines.iter().rev().take(self.sizes[index]).filter(|it| it.lacks_grant).count()
    }

    /// Lowers each old set by its Machines that are gone or being deleted, so that the current set replaces them.
    fn give_up_lost_replicas(&mut self, current: usize) {
        for old in self.old_sets(current) {
            while self.sizes[old] > 0 && self.next_to_delete(old).is_none_or(|next| next.is_deleting) {
                self.lower(old);
            }
        }
    }

    /// Scales the sets in proportion, by the `added` replicas or as far as `min_total` needs. See [`Strategy::Paused`].
    fn pause(&mut self, newest: usize, added: usize, min_total: usize) {
        let is_mid_rollout = self.sizes.iter().filter(|size| **size > 0).count() > 1;
        let max_total = if is_mid_rollout { self.desired + self.bounds.surge } else { self.desired };
        self.lower_proportionally(max_total, None);
        if self.sets.iter().all(|set| set.replicas == 0) {
            self.raise_to_limit(newest);
        }
        self.raise_proportionally(added.max(min_total.saturating_sub(self.total())), max_total);
    }

    /// See [`Strategy::Waiting`].
    fn wait(&mut self, current: Option<usize>, growing: usize, is_scaling_down: bool) {
        let old_sets: Vec<usize> = (0..self.sets.len()).filter(|&index| Some(index) != current).collect();
        // A rollout in place adds one Machine at its start and needs it to its end. To displace an old Machine at each wait
        // would replace one that could have been updated.
        let needs_spare = self.bounds.unavailable == 0
            && !is_scaling_down
            && old_sets.iter().any(|&index| self.sets[index].is_movable)
            && current.is_some_and(|index| self.sets[index].replicas > 0);
        self.bounds.unavailable = 0;
        if let Some(current) = current {
            if growing == current {
                self.give_up_lost_replicas(current);
            }
            self.limit_to_desired(current);
        }
        self.lower_proportionally(self.desired + self.bounds.surge, None);

        // A new Machine that is not Available displaces nothing, since it may never be.
        let serving = |sizer: &Self| {
            old_sets.iter().map(|&index| sizer.sizes[index]).sum::<usize>()
                + current.map_or(0, |index| sizer.available[index])
        };
        // To displace a Machine takes a grant. To scale down does not.
        let needs_grant = |sizer: &Self, index: usize| {
            !is_scaling_down
                && sizer.sizes[index] <= sizer.desired
                && sizer.next_to_delete(index).is_some_and(|next| next.lacks_grant)
        };
        for may_lower in [Self::can_lower_without_loss, Self::may_lower] {
            for &index in &old_sets {
                while serving(self) > self.desired + usize::from(needs_spare)
                    && may_lower(self, index)
                    && !needs_grant(self, index)
                {
                    self.lower(index);
                }
            }
        }
        let filled = |sizer: &Self| if Some(growing) == current { sizer.total() } else { serving(sizer) };
        while filled(self) < self.desired && self.may_raise(growing) {
            self.sizes[growing] += 1;
        }
    }

    fn raise_to_limit(&mut self, index: usize) {
        while self.may_raise(index) {
            self.sizes[index] += 1;
        }
    }
}
