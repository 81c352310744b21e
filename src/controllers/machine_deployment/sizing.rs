//! How many replicas each of a deployment's sets should have. This is the arithmetic of a rollout.
//!
//! Two bounds hold after every single change to a set:
//!
//! - **Surge.** A set takes up room for its replicas or for its Machines, whichever is more, so a Machine that is
//!   still draining counts. No set is raised past `desired + surge` in all.
//! - **Availability.** A set that is lowered gives up Machines in a known order. None is lowered past an available
//!   Machine unless `desired - unavailable` others remain.

use std::cmp::Ordering;

use capstan_api::RollingUpdateBounds;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Member {
    pub is_deleting: bool,
    pub is_marked: bool,
    pub is_available: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Group {
    pub replicas: usize,
    /// In the order in which the set gives them up.
    pub members: Vec<Member>,
    /// The deployment's count when the set was last sized.
    pub sized_for: Option<usize>,
    /// Whether its replicas may be raised.
    pub can_grow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Course {
    /// Replicas move to the group with this index.
    Roll(usize),
    /// They do so only as Machines are deleted.
    OnDelete(usize),
    /// They stay where they are. With none anywhere, new ones go to this group.
    Wait(usize),
}

/// `groups` has the oldest first.
pub(super) fn sizes(
    groups: &[Group],
    course: Course,
    desired: usize,
    bounds: RollingUpdateBounds,
) -> Vec<usize> {
    let mut sizer = Sizer::new(groups, desired, bounds);
    let before = groups.iter().filter_map(|group| group.sized_for).max().unwrap_or(desired);
    sizer.remove_marked(before.saturating_sub(desired));
    let added = desired.saturating_sub(before);
    match course {
        Course::Roll(current) => {
            sizer.cap(current);
            sizer.shed(desired + bounds.surge, None);
            // Until the new set has any replicas, more of the old kind would only be replaced again.
            if sizer.sizes[current] > 0 {
                sizer.spread(added, desired + bounds.surge);
            }
            sizer.retire_all_but(current);
            sizer.fill(current);
        }
        Course::OnDelete(current) => {
            for old in sizer.all_but(current) {
                while sizer.sizes[old] > 0 && sizer.next_to_go(old).is_none_or(|next| next.is_deleting) {
                    sizer.lower(old);
                }
            }
            sizer.cap(current);
            sizer.shed(desired, Some(current));
            sizer.fill(current);
        }
        Course::Wait(fallback) => {
            let is_mixed = sizer.sizes.iter().filter(|size| **size > 0).count() > 1;
            let ceiling = if is_mixed { desired + bounds.surge } else { desired };
            sizer.shed(ceiling, None);
            if groups.iter().all(|group| group.replicas == 0) {
                sizer.fill(fallback);
            }
            sizer.spread(added.max(desired.saturating_sub(sizer.total())), ceiling);
        }
    }
    sizer.sizes
}

struct Sizer<'a> {
    groups: &'a [Group],
    sizes: Vec<usize>,
    desired: usize,
    bounds: RollingUpdateBounds,
    /// For each group, the available Machines that it keeps at its size.
    available: Vec<usize>,
}

impl<'a> Sizer<'a> {
    fn new(groups: &'a [Group], desired: usize, bounds: RollingUpdateBounds) -> Self {
        let kept = |group: &Group| {
            group.members.iter().rev().take(group.replicas).filter(|member| member.is_available).count()
        };
        let sizes = groups.iter().map(|group| group.replicas).collect();
        Self { groups, sizes, desired, bounds, available: groups.iter().map(kept).collect() }
    }

    fn total(&self) -> usize {
        self.sizes.iter().sum()
    }

    fn floor(&self) -> usize {
        self.desired.saturating_sub(self.bounds.unavailable)
    }

    fn all_but(&self, current: usize) -> Vec<usize> {
        (0..self.groups.len()).filter(|index| *index != current).collect()
    }

    /// The Machine that lowering the group by one would cost. `None` for a replica that has no Machine yet.
    fn next_to_go(&self, index: usize) -> Option<&'a Member> {
        let members = &self.groups[index].members;
        members.get(members.len().checked_sub(self.sizes[index])?)
    }

    fn is_free_to_lower(&self, index: usize) -> bool {
        self.sizes[index] > 0 && self.next_to_go(index).is_none_or(|next| !next.is_available)
    }

    fn may_lower(&self, index: usize) -> bool {
        self.is_free_to_lower(index)
            || (self.sizes[index] > 0 && self.available.iter().sum::<usize>() > self.floor())
    }

    fn lower(&mut self, index: usize) {
        self.available[index] -= usize::from(self.next_to_go(index).is_some_and(|next| next.is_available));
        self.sizes[index] -= 1;
    }

    fn may_raise(&self, index: usize) -> bool {
        let (group, size) = (&self.groups[index], self.sizes[index]);
        // The set may be deleting that Machine at this moment, so it cannot be counted on again.
        let has_yet_to_shrink = group.members.iter().rev().nth(size).is_some_and(|last| !last.is_deleting);
        // Until a set has seen that it is lowered, it may still make a Machine for the replica that it has lost.
        let room = |(group, size): (&Group, &usize)| group.members.len().max(group.replicas).max(*size);
        let room_taken: usize = self.groups.iter().zip(&self.sizes).map(room).sum();
        let needs_room = size >= group.members.len().max(group.replicas);
        group.can_grow
            && size < self.desired
            && !has_yet_to_shrink
            && room_taken + usize::from(needs_room) <= self.desired + self.bounds.surge
    }

    /// The autoscaler marks a Machine and then lowers the count by one. That decrement belongs to the Machine's set.
    fn remove_marked(&mut self, mut decrement: usize) {
        // Some sets have the new count already, so part of the decrement may have been spent before a crash.
        let mut counts = self.groups.iter().filter_map(|group| group.sized_for);
        let is_resumed = counts.next().is_some_and(|first| counts.any(|count| count != first));
        let is_due = |member: &Member| member.is_marked && !member.is_deleting;
        for (index, group) in self.groups.iter().enumerate() {
            let mut marked =
                group.members.iter().rev().take(group.replicas).filter(|member| is_due(member)).count();
            while marked > 0 && decrement > 0 && (!is_resumed || self.may_lower(index)) {
                if self.next_to_go(index).is_some_and(is_due) {
                    (marked, decrement) = (marked - 1, decrement - 1);
                }
                self.lower(index);
            }
        }
    }

    fn cap(&mut self, current: usize) {
        while self.sizes[current] > self.desired {
            self.lower(current);
        }
    }

    /// Orders two groups by how their sizes, plus `step`, compare with what they started from.
    fn by_proportion(&self, step: usize) -> impl Fn(&usize, &usize) -> Ordering {
        move |&a, &b| {
            ((self.sizes[a] + step) * self.groups[b].replicas)
                .cmp(&((self.sizes[b] + step) * self.groups[a].replicas))
        }
    }

    /// Lowers the groups in proportion, with `spared` as the last resort.
    fn shed(&mut self, ceiling: usize, spared: Option<usize>) {
        while self.total() > ceiling {
            let others =
                (0..self.groups.len()).rev().filter(|&index| Some(index) != spared && self.may_lower(index));
            match others.max_by(self.by_proportion(0)).or(spared.filter(|&index| self.may_lower(index))) {
                Some(index) => self.lower(index),
                None => return,
            }
        }
    }

    /// Raises the groups in proportion.
    fn spread(&mut self, count: usize, ceiling: usize) {
        for _ in 0..count.min(ceiling.saturating_sub(self.total())) {
            let active = (0..self.groups.len()).rev().filter(|&index| self.groups[index].replicas > 0);
            match active.filter(|&index| self.may_raise(index)).min_by(self.by_proportion(1)) {
                Some(index) => self.sizes[index] += 1,
                None => return,
            }
        }
    }

    /// An old replica is given up only for a new Machine that is available, or within maxUnavailable. That goes for
    /// one that is itself unavailable too: it may be booting, while the new template is broken.
    fn retire_all_but(&mut self, current: usize) {
        let old = self.all_but(current);
        let has_spare =
            |sizer: &Self| sizer.total() - sizer.sizes[current] + sizer.available[current] > sizer.floor();
        for &index in old.iter().rev() {
            while has_spare(self) && self.is_free_to_lower(index) {
                self.lower(index);
            }
        }
        for &index in &old {
            while has_spare(self) && self.may_lower(index) {
                self.lower(index);
            }
        }
    }

    fn fill(&mut self, index: usize) {
        while self.may_raise(index) {
            self.sizes[index] += 1;
        }
    }
}
