//! Holds each change to a MachineDeployment's Machines against what its user has asked for.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::{annotation, label};
use serde_json::Value;

use crate::support::condition;

#[derive(Debug, Default)]
pub struct DeploymentJudge {
    surge: usize,
    unavailable: usize,
    replicas: usize,
    machines: BTreeMap<String, Known>,
    /// All that have ever made a Machine.
    sets: BTreeSet<String>,
    leave: Leave,
    pub breaches: Vec<String>,
}

#[derive(Debug)]
struct Known {
    set: String,
    is_deleting: bool,
    /// It has been Available. Its status may lose sight of it later, while it still does its work.
    has_served: bool,
    is_updating: bool,
}

/// What the user's edits allow, from one state of rest to the next.
#[derive(Debug, Default)]
struct Leave {
    /// The least and the most replicas that have been asked for.
    replicas: (usize, usize),
    additions: usize,
    removals: usize,
    outdated_sets: BTreeSet<String>,
    is_in_place: bool,
    broken: BTreeSet<String>,
    is_cluster_deleted: bool,
    created: usize,
    /// Those that have made one of them.
    sets: BTreeSet<String>,
}

impl DeploymentJudge {
    pub fn new(surge: usize, unavailable: usize) -> Self {
        Self { surge, unavailable, ..Self::default() }
    }

    pub fn replicas(&self) -> usize {
        self.replicas
    }

    pub fn machines(&self) -> Vec<String> {
        self.machines.keys().cloned().collect()
    }

    /// Like the next three, this is called before the edit is made.
    pub fn allow_scaling(&mut self, replicas: usize) {
        let leave = &mut self.leave;
        leave.additions += replicas.saturating_sub(self.replicas);
        leave.removals += self.replicas.saturating_sub(replicas);
        leave.replicas = (leave.replicas.0.min(replicas), leave.replicas.1.max(replicas));
        self.replicas = replicas;
    }

    pub fn allow_rollout(&mut self, is_in_place: bool) {
        self.leave.is_in_place = is_in_place;
        self.leave.outdated_sets.clone_from(&self.sets);
    }

    pub fn allow_repair(&mut self, machine: &str) {
        self.leave.broken.insert(machine.to_owned());
    }

    pub fn allow_deletion(&mut self) {
        self.leave.is_cluster_deleted = true;
    }

    /// Whether all that was asked for is done.
    pub fn is_done(&self) -> bool {
        let is_final = |(name, known): (&String, &Known)| {
            self.serves(name, known) && !self.leave.outdated_sets.contains(&known.set)
        };
        self.machines.len() == self.replicas && self.machines.iter().all(is_final)
    }

    pub fn has_outdated_machines(&self) -> bool {
        self.machines
            .values()
            .any(|known| !known.is_deleting && self.leave.outdated_sets.contains(&known.set))
    }

    /// Withdraws all leave.
    pub fn rest(&mut self) {
        self.leave = Leave { replicas: (self.replicas, self.replicas), ..Leave::default() };
    }

    pub fn stored(&mut self, machine: &Value, has_booted: bool) {
        let metadata = &machine["metadata"];
        let name = metadata["name"].as_str().unwrap();
        // The label follows a move to another set only later.
        let owner = metadata["ownerReferences"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|it| it["kind"] == "MachineSet");
        let set =
            owner.map_or(&metadata["labels"][label::SET_NAME], |owner| &owner["name"]).as_str().unwrap();
        if !self.machines.contains_key(name) {
            self.created(name, set);
        }
        let is_updating = metadata["annotations"][annotation::UPDATE_IN_PROGRESS].is_string();
        let was_updating =
            std::mem::replace(&mut self.machines.get_mut(name).unwrap().is_updating, is_updating);
        if is_updating && !was_updating {
            self.update_started(name);
        }
        self.machines.get_mut(name).unwrap().set = set.to_owned();
        self.sets.insert(set.to_owned());
        if metadata["deletionTimestamp"].is_string() {
            self.condemned(name);
        }
        let is_available = condition(machine, "Available")["status"] == "True";
        if is_available && !has_booted {
            self.breaches.push(format!("{name} is Available, and its host has not booted"));
        }
        self.machines.get_mut(name).unwrap().has_served |= is_available;
    }

    pub fn deleted(&mut self, name: &str) {
        self.condemned(name);
        self.machines.remove(name);
    }

    fn serves(&self, name: &str, known: &Known) -> bool {
        known.has_served && !known.is_deleting && !known.is_updating && !self.leave.broken.contains(name)
    }

    fn created(&mut self, name: &str, set: &str) {
        let known = Known { set: set.to_owned(), is_deleting: false, has_served: false, is_updating: false };
        self.machines.insert(name.to_owned(), known);
        let leave = &mut self.leave;
        leave.created += 1;
        leave.sets.insert(set.to_owned());
        self.sets.insert(set.to_owned());
        // A Machine that has no Node yet cannot be updated in place. Without maxUnavailable, one is added to make room.
        let most_replaced = if leave.is_in_place {
            leave.additions + leave.broken.len() + usize::from(self.unavailable == 0)
        } else {
            leave.replicas.1
        };
        let (replaced, surge) =
            if leave.outdated_sets.is_empty() { (0, 0) } else { (most_replaced, self.surge) };
        for (count, limit, what) in [
            (leave.created, leave.additions + leave.broken.len() + replaced, "Machines were made"),
            (self.machines.len(), leave.replicas.1 + surge, "Machines exist"),
            (leave.sets.difference(&leave.outdated_sets).count(), 1, "sets make Machines of one template"),
        ] {
            if count > limit {
                self.breaches.push(format!("with {name}, {count} {what}, and {limit} may"));
            }
        }
    }

    fn condemned(&mut self, name: &str) {
        let known = self.machines.get_mut(name).unwrap();
        let (was_deleting, leave) = (std::mem::replace(&mut known.is_deleting, true), &mut self.leave);
        if was_deleting || leave.is_cluster_deleted || leave.broken.contains(name) {
            return;
        }
        if !leave.outdated_sets.contains(&known.set) {
            match leave.removals.checked_sub(1) {
                Some(left) => leave.removals = left,
                None => self.breaches.push(format!("{name} was deleted without a cause")),
            }
        }
        if !known.is_updating {
            self.check_availability_without(name);
        }
    }

    fn update_started(&mut self, name: &str) {
        if !self.leave.is_in_place || !self.leave.outdated_sets.contains(&self.machines[name].set) {
            self.breaches.push(format!("{name} was updated without a cause"));
        }
        if !self.leave.broken.contains(name) {
            self.check_availability_without(name);
        }
    }

    fn check_availability_without(&mut self, name: &str) {
        // A host can break just after the decision to take another, so broken ones are not held against that.
        let floor = self.leave.replicas.0.saturating_sub(self.unavailable + self.leave.broken.len());
        let serving = self.machines.iter().filter(|(name, known)| self.serves(name, known)).count();
        if self.machines[name].has_served && serving < floor {
            self.breaches.push(format!("without {name}, {serving} Machines serve, and {floor} must"));
        }
    }
}

#[test]
fn the_judge_finds_each_kind_of_breach() {
    // A Machine's first letter is its set. "+" makes one, "=" boots it and makes it Available, "~" only makes it
    // Available, "^" starts to update it in place, and "-" deletes it.
    for (is_rolling, history, breach) in [
        (true, "+n1 =n1 -o1 +n2 =n2 -o2", None),
        (false, "-o1", Some("o1 was deleted without a cause")),
        (false, "+o3", Some("1 Machines were made, and 0 may")),
        (true, "+n1 ~n1", Some("its host has not booted")),
        (true, "+n1 +n2", Some("4 Machines exist, and 3 may")),
        (true, "+n1 -o1", Some("1 Machines serve, and 2 must")),
        (true, "+n1 =n1 -o1 +m1", Some("2 sets make Machines")),
        (false, "^o1", Some("o1 was updated without a cause")),
        (true, "+n1 =n1 ^o1 ^o2", Some("1 Machines serve, and 2 must")),
    ] {
        let mut judge = DeploymentJudge::new(1, 0);
        let play = |judge: &mut DeploymentJudge, history: &str| {
            for (sign, name) in history.split(' ').map(|step| step.split_at(1)) {
                let conditions = [
                    serde_json::json!({"type": "Available", "status": if sign == "+" { "False" } else { "True" }}),
                ];
                let mut metadata = serde_json::json!({"name": name, "labels": {label::SET_NAME: name[..1]}});
                if sign == "^" {
                    metadata["annotations"][annotation::UPDATE_IN_PROGRESS] = "".into();
                }
                match sign {
                    "-" => judge.deleted(name),
                    _ => judge.stored(
                        &serde_json::json!({"metadata": metadata, "status": {"conditions": conditions}}),
                        sign != "~",
                    ),
                }
            }
        };
        judge.allow_scaling(2);
        play(&mut judge, "=o1 =o2");
        judge.rest();
        if is_rolling {
            judge.allow_rollout(history.contains('^'));
        }
        play(&mut judge, history);
        match breach {
            Some(words) => assert!(judge.breaches[0].contains(words), "{history}: {:?}", judge.breaches),
            None => assert!(judge.breaches.is_empty() && judge.is_done(), "{:?}", judge.breaches),
        }
    }
}

#[test]
fn a_set_that_has_just_grown_may_be_rolled() {
    let mut judge = DeploymentJudge::new(1, 0);
    judge.allow_scaling(1);
    judge.created("o1", "o");
    judge.allow_rollout(false);
    judge.created("n1", "n");
    assert_eq!(judge.breaches, [""; 0]);
}
