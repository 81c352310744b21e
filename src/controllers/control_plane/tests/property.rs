//! Runs random histories of failures, edits and crashes, and checks the safety rules at every write. Odd seeds use a
//! KubeadmControlPlane.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::annotation;
use capstan_api::{ControlPlane, KubeadmControlPlane, Machine, MetaExt, Resource, SignedDuration};
use capstan_runtime::{Verb, Write};
use capstan_workload::etcd::EtcdChange;
use capstan_workload::{Cause, Component, Outage};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::lifecycle::MISTYPED;
use super::world::{CLUSTER, CONTROL_PLANE, World};
use super::{name, supply_external_etcd, turn_learners_off};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::observed::ApiServer;

struct History {
    world: World,
    random: StdRng,
    rules: Rules,
}

#[derive(Default)]
struct Rules {
    /// Every Secret, infrastructure object and bootstrap object that has been created, as `Kind/name`.
    made: BTreeSet<String>,
    /// The Machines whose hook has been removed since a host last died.
    released: BTreeSet<String>,
    /// How often each kind of write was seen, to show that the histories reach them.
    seen: BTreeMap<String, usize>,
}

fn spec(world: &World) -> (usize, usize, String) {
    let control_plane = world.get::<ControlPlane>(CONTROL_PLANE);
    let surge = &world.objects[CONTROL_PLANE]["spec"]["rollout"]["strategy"]["rollingUpdate"]["maxSurge"];
    (control_plane.desired_replicas() as usize, usize::from(surge != 0), control_plane.spec.version)
}

fn revive(world: &mut World) {
    for host in world.workload.hosts.values_mut() {
        (host.is_dead, host.is_kubelet_down) = (false, false);
    }
}

/// Whether so much is down that the manager must not act: it cannot reach most voters, or see any API server.
fn needs_operator(world: &World) -> bool {
    let workload = &world.workload;
    if workload.has_external_etcd {
        return !workload.hosts.values().any(|host| host.has_node && !host.is_dead && !host.is_kubelet_down);
    }
    let voters = || workload.members.iter().filter(|member| !member.is_learner);
    2 * voters().filter(|member| workload.is_reachable(member)).count() <= voters().count()
}

impl Rules {
    fn check(&mut self, world: &World, write: &Write) {
        let (id, workload) = (format!("{}/{}", write.kind.name, write.key.name), &world.workload);
        let is_bootstrapped = !workload.objects.is_empty();
        let survives_without = |host: &str| {
            let mut after = workload.clone();
            after.members.retain(|member| member.host != host);
            after.has_quorum()
        };
        // Leadership can be moved only by a call to the leader.
        let lacks_leadership_transfer = |host: &str| {
            workload.leader().is_some_and(|member| member.host == host && workload.is_reachable(member))
        };
        *self
            .seen
            .entry(write.reason.as_ref().map(|reason| reason.code).unwrap_or(write.verb_name()).to_owned())
            .or_default() += 1;
        match &write.verb {
            _ if write.is_for_workload
                || write.reason.as_ref().map(|reason| reason.code) == Some("OwnerDeleted") => {}
            Verb::Apply { uid: None, .. } | Verb::Create { .. } => {
                if write.kind.name == "Machine" {
                    Self::check_creation(world);
                    // A Machine's name is used again if every reconcile during its life was interrupted.
                    assert!(
                        !workload.hosts.contains_key(&write.key.name)
                            && workload.member_on(&write.key.name).is_none()
                    );
                    self.made.retain(|object| !World::object_ids(&id).contains(object));
                } else {
                    assert!(self.made.insert(id), "made twice: {write}");
                }
            }
            Verb::Delete { .. }
                if write.kind.name == "Machine" && is_bootstrapped && !workload.has_external_etcd =>
            {
                assert!(survives_without(&write.key.name), "{write} leaves no quorum");
                assert!(!lacks_leadership_transfer(&write.key.name), "{write} is of the leader");
            }
            Verb::Delete { .. } if write.kind.name == "Secret" => assert!(world.ids("Machine").is_empty()),
            Verb::External(action) => {
                let Some(&EtcdChange::RemoveMember(member_id)) = action.downcast() else { return };
                if Some(member_id) == workload.placeholder {
                    return;
                }
                let member = workload.members.iter().find(|member| member.id == member_id).unwrap();
                assert!(survives_without(&member.host), "{write} costs quorum");
                assert!(!lacks_leadership_transfer(&member.host), "{write} is of the leader");
                if workload.leader().is_some_and(|leader| leader.id == member.id) {
                    self.seen.entry("remove-leader".to_owned()).or_insert(1);
                }
                let machine = world.objects.get(&format!("Machine/{}", member.host));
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

    fn check_creation(world: &World) {
        let ((desired, surge, version), workload) = (spec(world), &world.workload);
        // With an external etcd, deleted Machines keep their hook until a replacement serves, so they do not count
        // here.
        let machines = world.all::<Machine>();
        let counted = machines.iter().filter(|it| {
            !(workload.has_external_etcd
                && it.metadata.is_deleting()
                && it.metadata.annotation(world.hook()).is_some())
        });
        assert!(counted.count() < desired + surge, "more Machines than maxSurge allows");
        let secrets = if world.datastore() == Datastore::External { 6 } else { 5 };
        assert_eq!(world.ids("Secret").len(), secrets, "a Machine before its certificates");
        if workload.objects.is_empty() {
            return;
        }
        assert_eq!(workload.configuration()["kubernetesVersion"], version, "the cluster is not prepared");
        if !workload.has_external_etcd {
            assert!(workload.admits_member(true), "etcd is not whole");
            assert_eq!(workload.members.len(), world.ids("Machine").len(), "two Machines are joining");
        }
    }
}

impl History {
    fn reconcile(&mut self, crash_chance: f64) {
        let Self { world, random, rules } = self;
        let has_served = !world.workload.objects.is_empty() && world.workload.outage.is_none();
        world.api_server = if has_served { ApiServer::Serving } else { ApiServer::Unreachable };
        world.reconcile(|world, write| {
            let goes_on = !random.random_bool(crash_chance);
            if goes_on {
                rules.check(world, write);
            }
            goes_on
        });
    }

    /// Capstan's removal of a hook lets the host be destroyed, so that must not cost quorum either.
    fn step(&mut self, id: &str) {
        // A host does not wait for the manager, and may complete a whole join between two reconciles.
        self.world.workload.join_delay = self.random.random_range(0..8_u32).saturating_sub(3);
        for _ in 0..[1, 1, 1, 5][self.random.random_range(0..4)] {
            self.world.step_host(id);
        }
        // A cluster that was never reported as initialized has no user yet.
        let was_serving = self.world.workload.is_serving() && self.world.is_initialized();
        self.world.step_machine(id);
        assert!(
            !was_serving || self.world.workload.is_serving() || !self.rules.released.contains(id),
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
        let has_host = picked.is_some_and(|id| world.workload.hosts.contains_key(name(id)));
        let is_initialized = world.is_initialized();
        // Removing the first Machine before its cluster is known to be running would start a second cluster.
        let is_settled = is_initialized || world.workload.hosts.is_empty();
        let has_served = world.ids("KubeadmConfig").iter().any(|id| {
            world.objects[id]["metadata"]["annotations"][annotation::CERTIFICATES_EXPIRY].is_string()
        });
        if self.random.random_bool(0.2) {
            world.workload.stale_report = world.workload.report();
        }
        match (self.random.random_range(0..24), picked) {
            (0..4, _) => self.edit(),
            (4, _) if has_served => {
                world.restore(self.random.random());
                // Everything is restored, so a control plane that was short of Machines must be told not to wait for
                // more.
                world.patch(
                    CONTROL_PLANE,
                    json!({"metadata": {"annotations": {annotation::RELEASE_HOLD: "true"}}}),
                );
            }
            (5..8, Some(id)) if has_host && is_initialized => {
                world.host(id).is_dead = true;
                self.rules.released.clear();
            }
            (8..10, _) => revive(world),
            (10, Some(id)) if has_host => world.host(id).broken = Some(Component::Scheduler),
            (11..14, Some(id)) if is_initialized => world.mark(id),
            (14..16, Some(id)) if is_settled && is_initialized => world.delete(id),
            // A user removes a Machine's hook, which bypasses Capstan's protection.
            (16, Some(id))
                if world.workload.members.len() > 2
                    && world.workload.members.iter().all(|member| world.workload.is_up(member)) =>
            {
                let is_only = world.all::<Machine>().iter().all(|it| !it.metadata.is_deleting());
                if is_only
                    && world.workload.members.len() == machines.len()
                    && world.workload.members.iter().all(|it| !it.is_learner)
                {
                    world.delete(id);
                    world.patch(id, json!({"metadata": {"annotations": {world.hook(): null}}}));
                    self.reconcile(0.0);
                    self.reconcile(0.0);
                    self.reconcile(0.0);
                }
            }
            (17, _) if is_initialized => {
                world.workload.outage =
                    Some(Outage { cause: Cause::Unreachable, message: "down".into(), since: world.now });
                self.reconcile(0.0);
                self.world.workload.outage = None;
            }
            // A certificate goes missing for a while.
            (18, Some(_)) => {
                let id = format!("Secret/demo-{}", ["ca", "proxy", "sa"][self.random.random_range(0..3)]);
                let secret = world.objects.remove(&id).unwrap();
                self.reconcile(0.0);
                self.world.objects.insert(id, secret);
            }
            (19..21, _) => world.now += SignedDuration::from_secs(61),
            (21, _) if is_initialized && !world.workload.has_external_etcd && world.workload.has_quorum() => {
                let leader = world.leading();
                world.host(&leader).is_kubelet_down = true;
            }
            (22, Some(id)) if has_host && is_initialized => world.host(id).is_kubelet_down = true,
            (23, _) if is_initialized && self.random.random_bool(0.3) => {
                machines.iter().for_each(|id| world.delete(id))
            }
            _ => {}
        }
    }

    /// No host fails from here on. A health check marks those that have, and an operator restores lost quorum.
    fn converge(&mut self, is_done: impl Fn(&World) -> bool) {
        for _ in 0..400 {
            let world = &mut self.world;
            world.workload.stale_report = None;
            if needs_operator(world) {
                revive(world);
            }
            for (name, host) in world.workload.hosts.clone() {
                let is_cast_out = host.has_asked_to_join && world.workload.member_on(&name).is_none();
                if host.is_dead || host.is_kubelet_down || host.broken.is_some() || is_cast_out {
                    world.mark(&format!("Machine/{name}"));
                }
            }
            // A sole Machine is never remediated, so its operator mends it.
            if let [id] = &world.ids("Machine")[..]
                && spec(world).0 == 1
                && world.workload.hosts.contains_key(name(id))
            {
                world.host(id).broken = None;
                let mut status = world.get::<Machine>(id).status;
                ["HealthCheckSucceeded", "OwnerRemediated"]
                    .iter()
                    .for_each(|it| status.conditions.remove(it));
                world.patch(id, json!({"status": status}));
            }
            world.now += SignedDuration::from_secs(30);
            self.reconcile(0.1);
            self.world.ids("Machine").iter().for_each(|id| self.step(id));
            if is_done(&self.world) && self.world.writes().is_empty() {
                return;
            }
        }
        let said = ["Ready", "RollingOut", "ScalingUp", "ScalingDown", "Remediating"]
            .map(|it| self.world.condition(it).message);
        panic!(
            "there is no fixed point: {said:#?}\n{:?}\n{:?}",
            self.world.workload.hosts, self.world.workload.members
        );
    }
}

fn live_through(seed: u64) -> BTreeMap<String, usize> {
    println!("seed {seed}");
    let mut random = StdRng::seed_from_u64(seed);
    let replicas = [1, 1, 3, 3, 5][random.random_range(0..5)];
    let kind = if seed.is_multiple_of(2) { ControlPlane::KIND } else { KubeadmControlPlane::KIND };
    let mut world = World::of_kind(kind, replicas);
    match random.random_range(0..5) {
        0 => supply_external_etcd(&mut world),
        1 => turn_learners_off(&mut world),
        _ => {}
    }
    let supplied: Vec<String> = world.objects.keys().filter(|id| *id != CONTROL_PLANE).cloned().collect();
    if random.random_bool(0.8) {
        world.converge();
    }
    (world.workload.has_late_nodes, world.workload.has_late_provider_ids) =
        (random.random(), random.random());
    let mut history = History { world, random, rules: Rules::default() };
    for _ in 0..history.random.random_range(0..80) {
        history.reconcile(0.1);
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
            world.condition("Ready").is_true()
                && (world.workload.has_external_etcd || world.condition("EtcdClusterHealthy").is_true())
        });
        let (world, (desired, _, version)) = (&history.world, spec(&history.world));
        world.assert_finished(desired);
        assert_eq!(["Host", "KubeadmConfig"].map(|kind| world.ids(kind).len()), [desired; 2]);
        assert!(world.workload.image("DaemonSet/kube-proxy").ends_with(&version));
    }
    let (world, seen) = (&mut history.world, std::mem::take(&mut history.rules.seen));
    world.patch(CLUSTER, json!({"metadata": {"deletionTimestamp": world.now.to_string()}}));
    world.delete(CONTROL_PLANE);
    world.converge();
    assert_eq!(world.objects.keys().cloned().collect::<Vec<_>>(), supplied);
    seen
}

fn live_through_all(seeds: std::ops::Range<u64>) {
    let seen: BTreeSet<String> = seeds.flat_map(|seed| live_through(seed).into_keys()).collect();
    for kind in
        ["Rollout", "ScaleDown", "Remediation", "move-leader", "remove", "remove-leader", "add-placeholder"]
    {
        assert!(seen.contains(kind), "no history has {kind}");
    }
}

#[test]
fn no_action_costs_quorum_and_every_history_converges() {
    live_through_all(0..24);
}

mod long {
    /// `HISTORIES` sets how many, and `FIRST_HISTORY` the first seed.
    #[test]
    #[ignore = "slow: part of make test-long"]
    fn no_action_costs_quorum_in_many_more_histories() {
        let setting =
            |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
        let first = setting("FIRST_HISTORY", 24);
        super::live_through_all(first..first + setting("HISTORIES", 3000));
    }
}
