//! Random histories of failures, edits and crashes. The safety rules are checked at every write. Odd seeds are
//! of a KubeadmControlPlane.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::super::ApiServer;
use super::lifecycle::MISTYPED;
use super::name;
use super::world::{CLUSTER, CONTROL_PLANE, TEMPLATE, World};
use crate::api::names::annotation;
use crate::api::{ControlPlane, KubeadmControlPlane, Machine, MetaExt, Resource, SignedDuration};
use crate::runtime::{Verb, Write};
use crate::workload::{Cause, Component, Outage};

struct History {
    world: World,
    random: StdRng,
    rules: Rules,
}

#[derive(Default)]
struct Rules {
    /// Every Secret and part that has been made, as `Kind/name`.
    made: BTreeSet<String>,
    /// Released from their hook, with no host having died since.
    released: BTreeSet<String>,
    /// How often each kind of write was seen, to show that the histories reach them.
    seen: BTreeMap<String, usize>,
}

fn spec(world: &World) -> (usize, usize, String) {
    let control_plane = world.get::<ControlPlane>(CONTROL_PLANE);
    let surge = &world.objects[CONTROL_PLANE]["spec"]["rollout"]["strategy"]["rollingUpdate"]["maxSurge"];
    (control_plane.desired_replicas() as usize, usize::from(surge != 0), control_plane.spec.version)
}

impl Rules {
    fn check(&mut self, world: &World, write: &Write) {
        let (id, site) = (format!("{}/{}", write.kind.name, write.key.name), &world.site);
        let is_founded = !site.objects.is_empty();
        let survives_without = |host: &str| {
            let mut after = site.clone();
            after.members.retain(|seat| seat.host != host);
            after.has_quorum()
        };
        *self.seen.entry(write.disruption.unwrap_or(write.verb_name()).to_owned()).or_default() += 1;
        match &write.verb {
            _ if write.is_for_workload || write.disruption == Some("OwnerDeleted") => {}
            Verb::Apply { uid: None, .. } | Verb::Create { .. } => {
                if write.kind.name == "Machine" {
                    Self::check_birth(world);
                    // If every pass in a Machine's life was cut short, its name comes round again.
                    assert!(
                        !site.hosts.contains_key(&write.key.name) && site.seat(&write.key.name).is_none()
                    );
                    self.made.retain(|part| !World::parts(&id).contains(part));
                } else {
                    assert!(self.made.insert(id), "made twice: {write}");
                }
            }
            Verb::Delete { .. } if write.kind.name == "Machine" && is_founded => {
                assert!(survives_without(&write.key.name), "{write} leaves no quorum");
                assert!(site.leader().unwrap().host != write.key.name, "{write} is of the leader");
            }
            Verb::Delete { .. } if write.kind.name == "Secret" => assert!(world.ids("Machine").is_empty()),
            Verb::Call { action: "remove", body } => {
                let seat = site.members.iter().find(|seat| *body == seat.id).unwrap();
                assert!(survives_without(&seat.host), "{write} costs quorum");
                assert!(site.leader().unwrap().id != seat.id, "{write} is of the leader");
                let machine = world.objects.get(&format!("Machine/{}", seat.host));
                let is_in_use = machine.is_some_and(|it| it["metadata"]["deletionTimestamp"].is_null());
                assert!(!is_in_use, "{write} is of a Machine that stays");
            }
            Verb::Patch { body, .. } if body["metadata"]["annotations"].get(world.hook()).is_some() => {
                self.released.insert(id);
            }
            Verb::Patch { is_status: true, body, .. } if id == CONTROL_PLANE => {
                let mut conditions = body["status"]["conditions"].as_array().into_iter().flatten();
                if conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") {
                    let ((desired, _, version), machines) = (spec(world), world.all::<Machine>());
                    assert_eq!(machines.len(), desired, "Ready too soon");
                    assert!(
                        machines
                            .iter()
                            .all(|it| !it.metadata.is_deleting() && it.spec.version == Some(version.clone()))
                    );
                }
            }
            _ => {}
        }
    }

    fn check_birth(world: &World) {
        let ((desired, surge, version), site) = (spec(world), &world.site);
        assert!(world.ids("Machine").len() < desired + surge, "more Machines than maxSurge allows");
        assert_eq!(world.ids("Secret").len(), 5, "a Machine before its certificates");
        if !site.objects.is_empty() {
            assert!(
                site.members.iter().all(|seat| site.is_up(seat) && !seat.is_learner),
                "etcd is not whole"
            );
            assert_eq!(site.members.len(), world.ids("Machine").len(), "two Machines are joining");
            assert_eq!(site.configuration()["kubernetesVersion"], version, "the cluster is not prepared");
        }
    }
}

impl History {
    fn pass(&mut self, crash_chance: f64) {
        let Self { world, random, rules } = self;
        let has_served = !world.site.objects.is_empty() && world.site.outage.is_none();
        world.api_server = if has_served { ApiServer::Serving } else { ApiServer::Silent };
        world.pass(|world, write| {
            let goes_on = !random.random_bool(crash_chance);
            if goes_on {
                rules.check(world, write);
            }
            goes_on
        });
    }

    /// The host of a released Machine is destroyed on Capstan's word, so that must not cost quorum either.
    fn step(&mut self, id: &str) {
        self.world.step_host(id);
        let had_quorum = self.world.site.has_quorum();
        self.world.step_machine(id);
        assert!(
            !had_quorum || self.world.site.has_quorum() || !self.rules.released.contains(id),
            "{id} was needed"
        );
    }

    fn edit(&mut self) {
        let (world, random) = (&mut self.world, &mut self.random);
        let (desired, ..) = spec(world);
        let strategy =
            |surge: u8| json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge}}});
        world.edit_spec(match random.random_range(0..6) {
            0 => json!({"replicas": 1, "rollout": strategy(1)}),
            1 => json!({"replicas": if random.random() { 3 } else { 5 }}),
            2 => json!({"rollout": strategy(u8::from(desired < 3 || random.random()))}),
            3 => json!({"version": (["v1.35.0", "v1.35.1", MISTYPED][random.random_range(0..3)])}),
            4 => json!({"bootstrap": {"spec": {"verbosity": random.random_range(0..3)}}}),
            _ => json!({"machineTemplate": {"metadata": {"labels": {"round": random.random::<u8>().to_string()}}}}),
        });
    }

    fn disturb(&mut self) {
        let machines = self.world.ids("Machine");
        let picked = machines.get(self.random.random_range(0..machines.len().max(1)));
        let world = &mut self.world;
        let has_host = picked.is_some_and(|id| world.site.hosts.contains_key(name(id)));
        let is_initialized = world.objects[CONTROL_PLANE]["status"]["initialization"].is_object();
        // What takes a founder away before its cluster is known to be running starts another cluster.
        let is_settled = is_initialized || world.site.hosts.is_empty();
        let has_served = world.ids("KubeadmConfig").iter().any(|id| {
            world.objects[id]["metadata"]["annotations"][annotation::CERTIFICATES_EXPIRY].is_string()
        });
        if self.random.random_bool(0.2) {
            world.site.stale_report = world.site.report();
        }
        match (self.random.random_range(0..24), picked) {
            (0..4, _) => self.edit(),
            (4, _) if has_served => {
                world.restore(self.random.random());
                // All is back, so one that was short of Machines has none to wait for.
                world.patch(
                    CONTROL_PLANE,
                    json!({"metadata": {"annotations": {annotation::RELEASE_HOLD: "true"}}}),
                );
            }
            (5..8, Some(id)) if has_host && is_initialized => {
                world.host(id).is_dead = true;
                self.rules.released.clear();
            }
            (8..10, _) => world.site.hosts.values_mut().for_each(|host| host.is_dead = false),
            (10, Some(id)) if has_host => world.host(id).broken = Some(Component::Scheduler),
            (11..14, Some(id)) if is_initialized => world.mark(id),
            (14..16, Some(id)) if is_settled && is_initialized => world.delete(id),
            // A user takes the hook off a Machine, and so takes the blame.
            (16, Some(id))
                if world.site.members.len() > 2
                    && world.site.members.iter().all(|seat| world.site.is_up(seat)) =>
            {
                let is_only = world.all::<Machine>().iter().all(|it| !it.metadata.is_deleting());
                if is_only
                    && world.site.members.len() == machines.len()
                    && world.site.members.iter().all(|it| !it.is_learner)
                {
                    world.delete(id);
                    world.patch(id, json!({"metadata": {"annotations": {world.hook(): null}}}));
                    self.pass(0.0);
                    self.pass(0.0);
                    self.pass(0.0);
                }
            }
            (17, _) if is_initialized => {
                world.site.outage =
                    Some(Outage { cause: Cause::Unreachable, message: "down".into(), since: world.now });
                self.pass(0.0);
                self.world.site.outage = None;
            }
            // A certificate goes missing for a while.
            (18, Some(_)) => {
                let id = format!("Secret/demo-{}", ["ca", "proxy", "sa"][self.random.random_range(0..3)]);
                let secret = world.objects.remove(&id).unwrap();
                self.pass(0.0);
                self.world.objects.insert(id, secret);
            }
            (19..21, _) => world.now += SignedDuration::from_secs(61),
            _ => {}
        }
    }

    /// No host fails from here on. A health check marks those that have, and an operator restores lost quorum.
    fn converge(&mut self, is_done: impl Fn(&World) -> bool) {
        for _ in 0..400 {
            let world = &mut self.world;
            world.site.stale_report = None;
            if !world.site.has_quorum() {
                world.site.hosts.values_mut().for_each(|host| host.is_dead = false);
            }
            for (name, host) in world.site.hosts.clone() {
                let is_cast_out = host.has_asked_to_join && world.site.seat(&name).is_none();
                if host.is_dead || host.broken.is_some() || is_cast_out {
                    world.mark(&format!("Machine/{name}"));
                }
            }
            // A sole Machine is never remediated, so its operator mends it.
            if let [id] = &world.ids("Machine")[..]
                && spec(world).0 == 1
                && world.site.hosts.contains_key(name(id))
            {
                world.host(id).broken = None;
                let mut status = world.get::<Machine>(id).status;
                ["HealthCheckSucceeded", "OwnerRemediated"]
                    .iter()
                    .for_each(|it| status.conditions.remove(it));
                world.patch(id, json!({"status": status}));
            }
            world.now += SignedDuration::from_secs(30);
            self.pass(0.1);
            self.world.ids("Machine").iter().for_each(|id| self.step(id));
            if is_done(&self.world) && self.world.writes().is_empty() {
                return;
            }
        }
        let said = ["Ready", "RollingOut", "ScalingUp", "ScalingDown", "Remediating"]
            .map(|it| self.world.condition(it).message);
        panic!(
            "there is no fixed point: {said:#?}\n{:?}\n{:?}",
            self.world.site.hosts, self.world.site.members
        );
    }
}

fn live_through(seed: u64) -> BTreeMap<String, usize> {
    println!("seed {seed}");
    let mut random = StdRng::seed_from_u64(seed);
    let replicas = [1, 3, 3, 5][random.random_range(0..4)];
    let kind = if seed.is_multiple_of(2) { ControlPlane::KIND } else { KubeadmControlPlane::KIND };
    let mut world = World::of_kind(kind, replicas);
    if random.random_bool(0.8) {
        world.converge();
    }
    (world.site.has_late_nodes, world.site.skips_learning) = (random.random(), random.random());
    let mut history = History { world, random, rules: Rules::default() };
    for _ in 0..history.random.random_range(0..80) {
        history.pass(0.1);
        for id in history.world.ids("Machine") {
            if history.random.random_bool(0.6) {
                history.step(&id);
            }
        }
        if history.random.random() {
            history.disturb();
        }
    }

    // Some histories are cut short by the deletion.
    if history.random.random_bool(0.8) {
        if spec(&history.world).2 == MISTYPED {
            history.world.edit_spec(json!({"version": "v1.35.1"}));
        }
        history.converge(|world| {
            world.condition("Ready").is_true() && world.condition("EtcdClusterHealthy").is_true()
        });
        let (world, (desired, _, version)) = (&history.world, spec(&history.world));
        world.assert_finished(desired);
        assert_eq!(["Host", "KubeadmConfig"].map(|kind| world.ids(kind).len()), [desired; 2]);
        assert!(world.site.image("DaemonSet/kube-proxy").ends_with(&version));
    }
    let (world, seen) = (&mut history.world, std::mem::take(&mut history.rules.seen));
    world.patch(CLUSTER, json!({"metadata": {"deletionTimestamp": world.now.to_string()}}));
    world.delete(CONTROL_PLANE);
    world.converge();
    assert_eq!(world.objects.keys().collect::<Vec<_>>(), [CLUSTER, TEMPLATE]);
    seen
}

fn live_through_all(seeds: std::ops::Range<u64>) {
    let seen: BTreeSet<String> = seeds.flat_map(|seed| live_through(seed).into_keys()).collect();
    for kind in ["Rollout", "ScaleDown", "Remediation", "move-leader", "remove"] {
        assert!(seen.contains(kind), "no history has {kind}");
    }
}

#[test]
fn no_action_costs_quorum_and_every_history_converges() {
    live_through_all(0..24);
}

mod long {
    #[test]
    #[ignore = "slow: part of make test-long"]
    fn no_action_costs_quorum_in_many_more_histories() {
        super::live_through_all(24..300);
    }
}
