//! Holds the Machines of a control plane or a pool against what the user has asked for.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::support::condition;

#[derive(Debug, Default)]
pub struct GroupJudge {
    pub replicas: usize,
    /// How many Machines may exist at once.
    most: usize,
    /// How many healthy ones may still be deleted.
    removals: usize,
    broken: BTreeSet<String>,
    /// Whether each is Available. It is `None` once the Machine is being deleted.
    machines: BTreeMap<String, Option<bool>>,
    pub breaches: Vec<String>,
}

impl GroupJudge {
    pub fn machines(&self) -> Vec<String> {
        self.machines.keys().cloned().collect()
    }

    /// Like the next three, this is called before the edit is made.
    pub fn allow_scaling(&mut self, replicas: usize) {
        self.removals += if replicas == 0 { self.most } else { self.replicas.saturating_sub(replicas) };
        (self.replicas, self.most) = (replicas, self.most.max(replicas));
    }

    /// One Machine may be added, and this many may be deleted.
    pub fn allow_rollout(&mut self, removals: usize) {
        self.removals = self.removals.saturating_add(removals);
        self.most = self.replicas + 1;
    }

    /// A pool's provider may replace the host before the Machine is gone.
    pub fn allow_repair(&mut self, machine: &str, surge: usize) {
        self.broken.insert(machine.to_owned());
        self.most += surge;
    }

    pub fn allow_deletion(&mut self) {
        self.removals = usize::MAX;
    }

    pub fn is_done(&self) -> bool {
        let serves =
            |(name, state): (&String, &Option<bool>)| *state == Some(true) && !self.broken.contains(name);
        self.machines.len() == self.replicas && self.machines.iter().all(serves)
    }

    /// Withdraws all that has been allowed.
    pub fn rest(&mut self) {
        (self.most, self.removals) = (self.replicas, 0);
    }

    pub fn stored(&mut self, name: &str, machine: &Value) {
        if !self.machines.contains_key(name) && self.machines.len() >= self.most {
            self.breaches.push(format!("with {name}, more than {} Machines exist", self.most));
        }
        let state = self.machines.entry(name.to_owned()).or_insert(Some(false));
        if machine["metadata"]["deletionTimestamp"].is_string() {
            self.condemned(name);
        } else {
            *state = Some(condition(machine, "Available")["status"] == "True");
        }
    }

    pub fn deleted(&mut self, name: &str) {
        self.condemned(name);
        self.machines.remove(name);
    }

    fn condemned(&mut self, name: &str) {
        if self.machines.get_mut(name).unwrap().take().is_some() && !self.broken.contains(name) {
            match self.removals.checked_sub(1) {
                Some(left) => self.removals = left,
                None => self.breaches.push(format!("{name} was deleted without a cause")),
            }
        }
    }
}

#[test]
fn a_group_may_neither_grow_nor_lose_a_machine_without_a_cause() {
    for (is_rolling, history, breach) in [
        (true, "+b -a", None),
        (false, "+b", Some("more than 1 Machines exist")),
        (false, "-a", Some("a was deleted without a cause")),
        (true, "+b +c", Some("more than 2 Machines exist")),
        (true, "+b -a +c -b", Some("b was deleted without a cause")),
    ] {
        let mut judge = GroupJudge::default();
        judge.allow_scaling(1);
        judge.stored("a", &Value::Null);
        if is_rolling {
            judge.allow_rollout(1);
        }
        for step in history.split(' ') {
            match step.split_at(1) {
                ("+", name) => judge.stored(name, &Value::Null),
                (_, name) => judge.deleted(name),
            }
        }
        assert_eq!(judge.breaches.len(), usize::from(breach.is_some()), "{history}");
        assert!(breach.is_none_or(|words| judge.breaches[0].contains(words)), "{:?}", judge.breaches);
    }
}
