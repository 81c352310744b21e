//! Which Machines are replaced, in what order, and what is changed in place.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use capstan_api::{Machine, SignedDuration};
use capstan_workload::Component;
use serde_json::{Value, json};

use super::lifecycle::MISTYPED;
use super::world::{CLUSTER, CONTROL_PLANE, TEMPLATE, World};
use super::{Change, assert_says, changes, first_machine, name, supply, use_external_etcd};

const HOUR: SignedDuration = SignedDuration::from_hours(1);

pub fn set_surge(world: &mut World, surge: impl Into<Value>) {
    let pace = json!({"maxSurge": surge.into()});
    world.edit_spec(json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": pace}}}));
}

pub fn outdate(world: &mut World) {
    world.edit_spec(json!({"bootstrap": {"spec": {"verbosity": 4}}}));
}

fn without_leadership_transfers(log: &[String]) -> Vec<&str> {
    changes(log).into_iter().filter(|change| *change != "move-leader").collect()
}

#[test]
fn each_cause_replaces_a_machine_once_and_is_named() {
    let cases: [(Change, &str); 5] = [
        (|w| w.edit_spec(json!({"version": "v1.35.0"})), "has v1.34.3, not v1.35.0"),
        (
            |w| {
                w.add("HostTemplate/big", w.objects[TEMPLATE].clone());
                w.edit_spec(json!({"machineTemplate": {"spec": {"infrastructureRef": {"name": "big"}}}}));
            },
            "another template",
        ),
        (outdate, "another spec"),
        (
            |w| {
                w.edit_spec(json!({"rollout": {"after": (w.now + HOUR).to_string()}}));
                assert_eq!((w.writes(), w.plan().requeue_at), (vec![], Some(w.now + HOUR)));
                w.now += HOUR;
            },
            "spec.rollout.after",
        ),
        (
            |w| {
                w.edit_spec(json!({"rollout": {"before": {"certificatesExpiryDays": 300}}}));
                assert_eq!((w.writes(), w.plan().requeue_at), (vec![], Some(w.now + HOUR * 24 * 65)));
                w.now += HOUR * 24 * 65;
            },
            "certificates expire soon",
        ),
    ];
    for (change, words) in cases {
        let mut world = World::running(1);
        let old = first_machine(&world);
        change(&mut world);
        let mut log = world.settle();
        assert_says(&world, "MachinesUpToDate", ConditionStatus::False, words);
        assert_says(
            &world,
            "RollingOut",
            ConditionStatus::True,
            "left to replace: 1. Waiting for a Node on Machine cp-",
        );
        assert_says(&world, "Ready", ConditionStatus::False, "replicas: 2, not 1");
        assert_says(&world, "Available", ConditionStatus::True, "");
        log.extend(world.converge());
        assert_eq!(changes(&log), ["add", "move-leader", "delete", "remove"], "{words}");
        assert_ne!(first_machine(&world), old);
        world.assert_finished(1);
    }
}

#[test]
fn max_surge_says_whether_a_machine_is_added_or_removed_first() {
    for (surge, round) in [
        (json!(1), ["add", "delete", "remove"]),
        (json!(0), ["delete", "remove", "add"]),
        (json!("0"), ["delete", "remove", "add"]),
    ] {
        let mut world = World::running(3);
        set_surge(&mut world, surge);
        outdate(&mut world);
        assert_eq!(without_leadership_transfers(&world.converge()), round.repeat(3));
        world.assert_finished(3);
    }
}

#[test]
fn nothing_is_removed_first_unless_it_could_be_replaced() {
    let cases: [(Change, &str); 4] = [
        (|w| w.remove(TEMPLATE), "HostTemplate small does not exist"),
        (|w| w.edit_spec(json!({"version": "v1.36.0"})), "skips a minor version"),
        (|w| w.remove("Secret/demo-sa"), "demo-sa does not exist"),
        (|w| (*w = World::running(1), set_surge(w, 0), outdate(w)).2, "have 3 replicas or more"),
    ];
    for (change, words) in cases {
        let mut world = World::running(3);
        set_surge(&mut world, 0);
        outdate(&mut world);
        change(&mut world);
        assert_eq!(changes(&world.converge()), [""; 0]);
        assert_says(&world, "RollingOut", ConditionStatus::True, words);
    }
}

#[test]
fn a_version_that_no_host_can_run_is_taken_back() {
    for (replicas, surge) in [(1, 1), (3, 1), (3, 0)] {
        let mut world = World::running(replicas);
        set_surge(&mut world, surge);
        world.edit_spec(json!({"version": MISTYPED}));
        world.converge();
        let (stillborn, count) = (world.without_host().remove(0), replicas - 1 + surge);
        assert_eq!(
            world.objects[CONTROL_PLANE]["status"]["versions"],
            json!([{"version": "v1.34.3", "replicas": count}])
        );

        world.edit_spec(json!({"version": "v1.34.3"}));
        let log = world.converge();
        assert_eq!(changes(&log), ["delete", "add"][..2 - surge as usize]);
        assert!(!world.objects.contains_key(&stillborn));
        assert_eq!(world.workload.configuration()["kubernetesVersion"], "v1.34.3");
        world.assert_finished(replicas as usize);
    }

    let mut world = World::new(1);
    world.edit_spec(json!({"version": MISTYPED}));
    world.converge();
    world.edit_spec(json!({"version": "v1.35.0"}));
    assert_eq!(changes(&world.converge()), ["delete", "add"]);
    world.assert_finished(1);
}

#[test]
fn a_rollout_stops_at_a_new_machine_that_is_worse_than_the_old() {
    type Spoil = fn(&mut World, &str);
    let cases: [(Spoil, &str); 2] = [
        (|w, id| w.host(id).broken = Some(Component::Scheduler), "SchedulerPodHealthy on Machine cp-"),
        (
            |w, _| {
                w.edit_spec(
                    json!({"machineTemplate": {"spec": {"readinessGates": [{"conditionType": "Mine"}]}}}),
                );
                for id in w
                    .ids("Machine")
                    .iter()
                    .filter(|id| w.objects[*id]["status"]["certificatesExpiryDate"].is_string())
                    .cloned()
                    .collect::<Vec<_>>()
                {
                    w.set_condition(&id, "Mine", capstan_api::conditions::ConditionState::yes("Mine"));
                }
            },
            "to be Available",
        ),
    ];
    for (spoil, words) in cases {
        let mut world = World::running(3);
        outdate(&mut world);
        world.settle();
        let new = world.without_host().remove(0);
        world.advance(&new);
        spoil(&mut world, &new);
        assert_eq!(changes(&world.converge()), [""; 0]);
        assert_says(&world, "RollingOut", ConditionStatus::True, words);
    }
}

#[test]
fn a_rollout_can_fix_a_component_that_is_broken_on_every_old_machine() {
    let mut world = World::running(3);
    world.ids("Machine").iter().for_each(|id| world.host(id).broken = Some(Component::Scheduler));
    world.converge();
    assert_says(&world, "Available", ConditionStatus::False, "None has SchedulerPodHealthy");
    assert_says(&world, "ControlPlaneComponentsHealthy", ConditionStatus::False, "CrashLoopBackOff");
    outdate(&mut world);
    world.converge();
    world.assert_finished(3);
}

#[test]
fn an_outdated_machine_that_stays_dead_goes_ahead_of_its_replacement() {
    let mut world = World::running(3);
    let dead = world.following().remove(0);
    world.host(&dead).is_dead = true;
    outdate(&mut world);
    assert_eq!(changes(&world.converge()), [""; 0]);
    world.now = world.plan().requeue_at.unwrap();
    assert!(world.settle().contains(&format!("delete Machine {}", name(&dead))));
    world.converge();
    world.assert_finished(3);
}

#[test]
fn a_machine_that_finds_no_host_is_given_up_when_max_surge_goes_to_zero() {
    let mut world = World::running(3);
    outdate(&mut world);
    world.settle();
    let homeless = world.without_host().remove(0);
    set_surge(&mut world, 0);
    assert!(world.settle().contains(&format!("delete Machine {}", name(&homeless))));
    world.converge();
    world.assert_finished(3);
}

#[test]
fn a_scale_down_takes_the_annotated_then_the_unhealthy_then_from_the_fullest_domain() {
    let mut world = World::running(5);
    let in_domain = |world: &World, domain: &str| -> Vec<String> {
        world
            .ids("Machine")
            .into_iter()
            .filter(|id| world.objects[id]["spec"]["failureDomain"] == domain)
            .collect()
    };
    let mut plain = world.clone();
    plain.edit_spec(json!({"replicas": 4}));
    assert_eq!(without_leadership_transfers(&plain.converge()), ["delete", "remove"]);
    assert_eq!(["a", "c"].map(|domain| in_domain(&plain, domain).len()), [2, 2]);

    let [annotated, unhealthy] = in_domain(&world, "c").try_into().unwrap();
    world.patch(&annotated, json!({"metadata": {"annotations": {annotation::DELETE_MACHINE: ""}}}));
    world.edit_spec(json!({"replicas": 4}));
    world.converge();
    assert_eq!(in_domain(&world, "c"), [unhealthy.as_str()]);
    world.host(&unhealthy).is_dead = true;
    world.edit_spec(json!({"replicas": 3}));
    world.converge();
    assert_eq!(in_domain(&world, "a").len(), 3);
    world.assert_finished(3);
}

#[test]
fn a_rollout_ends_with_a_machine_in_each_domain() {
    for surge in [0, 1] {
        let mut world = World::running(3);
        let domains = ["a", "b", "d"].map(|name| json!({"name": name, "controlPlane": true}));
        world.patch(CLUSTER, json!({"status": {"failureDomains": domains}}));
        set_surge(&mut world, surge);
        outdate(&mut world);
        world.converge();
        let mut used: Vec<_> =
            world.all::<Machine>().iter().map(|it| it.spec.failure_domain.clone()).collect();
        used.sort();
        assert_eq!(json!(used), json!(["a", "b", "d"]));
    }
}

#[test]
fn metadata_and_timeouts_change_in_place() {
    let mut world = World::running(3);
    let machines = world.ids("Machine");
    let settings = json!({"deletion": {"nodeDrainTimeoutSeconds": 7}, "taints": [{"key": "a", "effect": "NoSchedule", "propagation": "Always"}]});
    world.edit_spec(json!({"machineTemplate": {"metadata": {"labels": {"team": "a"}}, "spec": settings}}));
    world.reconcile(|_, _| true);
    assert_says(&world, "Ready", ConditionStatus::False, "Propagating changes");
    world.converge();
    assert_eq!(world.ids("Machine"), machines);
    for id in &machines {
        assert_eq!(world.objects[id]["spec"]["deletion"], settings["deletion"]);
        assert_eq!(world.objects[id]["spec"]["taints"], settings["taints"]);
        for id in World::object_ids(id).iter().chain([id]) {
            let metadata = &world.objects[id]["metadata"];
            assert_eq!(metadata["labels"]["team"], "a");
            assert_eq!(metadata["annotations"][annotation::ETCD_HOOK].is_string(), id.starts_with("Machine"));
        }
    }

    world.edit_spec(json!({"machineTemplate": {"metadata": null}}));
    world.converge();
    assert!(world.objects.values().all(|object| object["metadata"]["labels"]["team"].is_null()));
    world.assert_finished(3);
}

#[test]
fn with_an_external_etcd_no_member_is_touched() {
    let mut world = World::new(2);
    use_external_etcd(&mut world);
    for id in ["Secret/demo-etcd", "Secret/demo-apiserver-etcd-client"] {
        supply(&mut world, id, "Secret/demo-ca");
    }
    world.converge();
    outdate(&mut world);
    let log = world.converge();
    assert_eq!(changes(&log), ["add", "delete", "add", "delete"]);
    assert!(!log.concat().contains("EtcdMember"));
    let machine = &world.objects[&first_machine(&world)];
    assert!(!machine["spec"].to_string().contains("tcd") && !machine["status"].to_string().contains("tcd"));
}

#[test]
fn another_bootstrap_providers_machines_are_removed_only_when_the_user_says_so() {
    let mut world = World::new(3);
    world.edit_spec(json!({"bootstrap": {"kind": "TalosConfig"}}));
    world.converge();
    outdate(&mut world);
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "RollingOut", ConditionStatus::True, annotation::UNMANAGED_ETCD);

    world.patch(CONTROL_PLANE, json!({"metadata": {"annotations": {annotation::UNMANAGED_ETCD: ""}}}));
    let mut crippled = world.clone();
    assert_eq!(changes(&world.converge()), ["add", "delete"].repeat(3));
    world.assert_finished(3);

    for id in &crippled.ids("Machine")[1..] {
        crippled.host(id).is_dead = true;
        crippled.advance(id);
    }
    crippled.now += HOUR;
    assert_eq!(changes(&crippled.converge()), [""; 0]);
    assert_says(&crippled, "RollingOut", ConditionStatus::True, "could cost quorum");
    assert_says(
        &crippled,
        "Available",
        ConditionStatus::False,
        "1 of 3 Nodes are reporting, so quorum may be lost",
    );
}

#[test]
fn a_version_is_taken_back_after_its_kubelet_has_registered_and_failed_to_join() {
    let mut world = World::running(3);
    set_surge(&mut world, 0);
    world.edit_spec(json!({"version": "v1.35.0"}));
    let failed = world.next_without_host();
    world.step_machine(&failed);
    world.step_host(&failed);
    world.host(&failed).has_asked_to_join = true;
    world.converge();
    assert_eq!(
        world.objects[CONTROL_PLANE]["status"]["versions"],
        json!([{"version": "v1.34.3", "replicas": 2}])
    );
    world.edit_spec(json!({"version": "v1.34.3"}));
    world.now += HOUR;
    world.converge();
    world.now += HOUR;
    world.converge();
    world.assert_finished(3);
}

#[test]
fn an_edit_that_changes_no_host_replaces_no_machine() {
    let mut world = World::running(1);
    let spec = json!({"files": [], "clusterConfiguration": {"dns": {"imageTag": "v2"}}});
    world.edit_spec(json!({"bootstrap": {"spec": spec}}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert!(world.workload.image("Deployment/coredns").ends_with(":v2"));
    // Pinned, since another value would replace the Machines of every cluster.
    let config = &world.objects[&World::object_ids(&first_machine(&world))[1]];
    assert_eq!(
        config["metadata"]["annotations"][annotation::BOOTSTRAP_DIGEST],
        "751005818c1acf66407c1596b80a6364"
    );

    // Here an empty list is not the default.
    world.edit_spec(
        json!({"bootstrap": {"spec": {"joinConfiguration": {"nodeRegistration": {"taints": []}}}}}),
    );
    assert_eq!(changes(&world.settle()), ["add"]);
}

#[test]
fn in_a_held_cluster_only_a_machine_that_its_user_deletes_is_replaced() {
    let mut world = World::running(3);
    world.patch(CLUSTER, crate::fixtures::take_over_hold());
    let disturbances: [Change; 3] =
        [outdate, |world| world.edit_spec(json!({"replicas": 1})), |world| world.mark(&first_machine(world))];
    for disturb in disturbances {
        let mut world = world.clone();
        disturb(&mut world);
        assert_eq!(changes(&world.converge()), [""; 0]);
    }
    let leaving = first_machine(&world);
    world.delete(&leaving);
    world.converge();
    assert!(world.ids("Machine").len() == 3 && !world.ids("Machine").contains(&leaving));
}
