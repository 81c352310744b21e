//! Random histories, with a crash after any write. The safety rules are checked at every write.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::assert_says;
use super::world::{CLUSTER, CONTROL_PLANE, TEMPLATE, World};
use crate::api::conditions::{Truth, Verdict};
use crate::api::{ControlPlane, Machine, MetaExt};
use crate::runtime::{Verb, Write};

struct History {
    world: World,
    random: StdRng,
    /// Everything that has ever been made, as `Kind/name`.
    made: BTreeSet<String>,
}

impl History {
    fn desired(&self) -> usize {
        self.world.get::<ControlPlane>(CONTROL_PLANE).desired_replicas() as usize
    }

    /// Returns whether there was anything to write.
    fn pass(&mut self, crash_chance: f64) -> bool {
        let writes = self.world.writes();
        for write in &writes {
            self.check(write);
            self.world.carry_out(write);
            if self.random.random_bool(crash_chance) {
                break;
            }
        }
        !writes.is_empty()
    }

    fn check(&mut self, write: &Write) {
        let machines = self.world.all::<Machine>();
        let is_leaving = || self.world.get::<ControlPlane>(CONTROL_PLANE).metadata.is_deleting();
        match write.verb {
            Verb::Apply { .. } | Verb::Create { .. } => {
                let id = format!("{}/{}", write.kind.name, write.key.name);
                assert!(self.made.insert(id), "made twice: {write}");
            }
            Verb::Delete { .. } => {
                assert!(is_leaving() && (write.kind.name == "Machine" || machines.is_empty()), "{write}");
            }
            _ => {}
        }
        if write.verb_name() == "apply" && write.kind.name == "Machine" {
            assert!(machines.len() < self.desired(), "more Machines than asked for");
            assert_eq!(self.world.ids("Secret").len(), 5, "a Machine before its certificates");
            for machine in machines {
                let is_sound =
                    machine.status.conditions.is_true("NodeHealthy") && !machine.metadata.is_deleting();
                assert!(is_sound, "a Machine joins beside {}", machine.metadata.name());
            }
        }
    }

    fn disturb(&mut self) {
        let machines = self.world.ids("Machine");
        let picked = machines.get(self.random.random_range(0..machines.len().max(1)));
        let staying =
            self.world.all::<Machine>().iter().filter(|machine| !machine.metadata.is_deleting()).count();
        match (self.random.random_range(0..12), picked) {
            (0, _) => self.world.edit_spec(json!({"replicas": (self.desired() + 1).min(5)})),
            (1, _) => self.world.restore(self.random.random()),
            (2, Some(id)) => self.world.set_node(id, Verdict::unknown("NodeReadyUnknown")),
            (3, Some(id)) if staying > 1 => self.world.delete(id),
            // A certificate goes missing for a while.
            (4, Some(_)) => {
                let id =
                    format!("Secret/demo-{}", ["ca", "etcd", "proxy", "sa"][self.random.random_range(0..4)]);
                let secret = self.world.objects.remove(&id).unwrap();
                self.pass(0.0);
                self.world.objects.insert(id, secret);
            }
            (_, Some(id)) => self.world.advance(id),
            _ => {}
        }
    }

    fn converge(&mut self) {
        for _ in 0..200 {
            let before = self.world.objects.clone();
            self.world.ids("Machine").iter().for_each(|id| self.world.advance(id));
            if !self.pass(0.3) && self.world.objects == before {
                return;
            }
        }
        panic!("there is no fixed point");
    }
}

#[test]
fn any_history_is_safe_at_every_write_and_converges() {
    for seed in 0..24 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let world = World::new(random.random_range(1..=3));
        let mut history = History { world, random, made: BTreeSet::new() };
        for _ in 0..history.random.random_range(0..40) {
            history.pass(0.3);
            history.disturb();
        }

        // Half of the histories are cut short by the deletion.
        if history.random.random() {
            history.converge();
            let (world, desired) = (&history.world, history.desired());
            let counts = ["Machine", "Host", "KubeadmConfig"].map(|kind| world.ids(kind).len());
            assert_eq!(counts, [desired; 3]);
            assert_eq!(world.objects[CONTROL_PLANE]["status"]["upToDateReplicas"], desired);
            assert_says(world, "Available", Truth::True, "");
        }
        let world = &mut history.world;
        world.patch(CLUSTER, json!({"metadata": {"deletionTimestamp": world.now.to_string()}}));
        world.delete(CONTROL_PLANE);
        history.converge();
        assert_eq!(history.world.objects.keys().collect::<Vec<_>>(), [CLUSTER, TEMPLATE]);
    }
}
