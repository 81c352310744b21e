//! When a Machine counts as unhealthy.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::{annotation, label};
use capstan_api::{MetaExt, SignedDuration};
use serde_json::{Value, json};

use super::NONE;
use super::world::{CHECK, CLUSTER, SETTLE, STARTUP, TIMEOUT, World};
use crate::fixtures::{describe_legacy_conditions, inherit};

#[test]
fn a_healthy_cluster_is_counted_and_sets_no_timer() {
    let mut world = World::new(2);
    let check = world.check();
    assert_eq!(check.metadata.label(label::CLUSTER_NAME), Some("demo"));
    assert_eq!(check.metadata.owners()[0].uid, CLUSTER);
    let status = &check.status;
    assert_eq!(status.targets, ["a1", "a2"]);
    assert_eq!([status.expected_machines, status.current_healthy, status.remediations_allowed], [Some(2); 3]);
    assert!(world.allowed().is_true() && world.health("a1").is_true());
    assert!(world.machine("a1").status.deprecated.v1beta1.conditions.is_true("HealthCheckSucceeded"));
    assert_eq!((world.requeue_at, world.restart()), (None, 0));
}

#[test]
fn a_node_condition_fails_at_its_deadline_and_not_before() {
    let mut world = World::new(2);
    world.set_node_ready("a1", "Unknown");
    assert_eq!(world.advance(TIMEOUT - 1), NONE);
    assert_eq!(world.requeue_at, Some(world.now + SignedDuration::from_secs(1)));
    assert!(world.health("a1").is_true());
    assert_eq!(world.check().status.current_healthy, Some(1));
    assert_eq!(world.advance(1), ["a1"]);
    let health = world.health("a1");
    assert_eq!(
        (&*health.reason, &*health.message),
        ("UnhealthyNode", "Node condition Ready has been Unknown for 5m")
    );
    assert_eq!(world.events, ["MachineMarkedUnhealthy: Requested remediation of Machine a1"]);
    assert_eq!(world.restart(), 0);
}

#[test]
fn a_machine_condition_fails_even_with_no_node() {
    let mut world = World::new(1);
    let rule = json!({"type": "InfrastructureReady", "status": "False", "timeoutSeconds": 20});
    world.edit(CHECK, json!({"spec": {"checks": {"unhealthyMachineConditions": [rule]}}}));
    let name = world.add_machine("a");
    world.set_condition("Machine/a2", "InfrastructureReady", "False");
    assert_eq!(world.advance(19), NONE);
    assert_eq!(world.advance(1), [&*name]);
    assert_eq!(world.health(&name).reason, "UnhealthyMachine");
}

#[test]
fn a_restored_machine_is_checked_by_its_node_alone_until_its_infrastructure_is_back() {
    let mut world = World::new(2);
    let rule = json!({"type": "InfrastructureReady", "status": "False", "timeoutSeconds": 20});
    world.edit(CHECK, json!({"spec": {"checks": {"unhealthyMachineConditions": [rule]}}}));
    world.edit_machine("a1", json!({"status": null}));
    world.set_condition("Machine/a1", "InfrastructureReady", "False");
    assert_eq!(world.advance(3600), NONE);
    world.edit_machine("a1", json!({"status": {"initialization": {"infrastructureProvisioned": true}}}));
    assert_eq!(world.advance(0), ["a1"]);
}

#[test]
fn a_vanished_node_fails_at_once_after_a_live_read() {
    let mut world = World::new(2);
    world.objects.remove("Node/a1");
    let plan = world.clone().reconcile("check");
    assert_eq!(crate::fixtures::described(&plan), ["confirm-absent Node a1", "patch-status Machine a1"]);
    assert!(matches!(
        plan.chains[0][0].preconditions[..],
        [capstan_runtime::Precondition::Absent { is_for_workload: true, .. }]
    ));
    assert_eq!(world.advance(0), ["a1"]);
    let legacy = world.machine("a1").status.deprecated.v1beta1.conditions;
    assert_eq!(legacy.get("HealthCheckSucceeded").unwrap().reason.as_deref(), Some("NodeNotFound"));
}

#[test]
fn the_node_of_the_recorded_name_is_the_machines_unless_it_is_known_to_be_another_hosts() {
    let of_a_pool = json!({annotation::OWNER_KIND: "MachinePool"});
    for (id, annotations, marked) in [
        (Value::Null, Value::Null, &[][..]),
        (json!("A1"), Value::Null, &[]),
        (json!("a2"), Value::Null, &["a1"]),
        (json!("pool-host"), of_a_pool, &["a1"]),
    ] {
        let mut world = World::new(2);
        world.edit("Node/a1", json!({"metadata": {"annotations": annotations}, "spec": {"providerID": id}}));
        assert_eq!(world.advance(0), marked, "{id}");
    }
}

#[test]
fn a_node_is_known_by_its_provider_id() {
    let mut world = World::new(2);
    world.set_node_ready("a1", "Unknown");
    world.put("Node/renamed", json!({"spec": {"providerID": "a1"}}));
    world.set_node_ready("renamed", "True");
    assert_eq!(world.advance(TIMEOUT), NONE);
}

#[test]
fn the_startup_clock_runs_from_the_last_prerequisite() {
    for r#type in ["InfrastructureReady", "ControlPlaneInitialized"] {
        let mut world = World::new(0);
        world.set_condition(CLUSTER, r#type, "False");
        world.add_machine("a");
        assert_eq!(world.advance(10 * STARTUP), NONE, "{type}");
        world.set_condition(CLUSTER, r#type, "True");
        assert_eq!(world.advance(STARTUP - 1), NONE, "{type}");
        assert_eq!(world.advance(1), ["a1"], "{type}");
        assert_eq!(world.health("a1").reason, "NodeStartupTimeout");
    }

    let data = |world: &mut World, is_met: bool| {
        world
            .edit_machine("a1", json!({"spec": {"bootstrap": {"dataSecretName": is_met.then_some("data")}}}));
    };
    let mut world = World::new(0);
    world.add_machine("a");
    data(&mut world, false);
    world.set_condition("Machine/a1", "BootstrapConfigReady", "False");
    assert_eq!(world.advance(10 * STARTUP), NONE);
    data(&mut world, true);
    assert_eq!(world.advance(1), NONE, "the status is a write behind the spec");
    world.set_condition("Machine/a1", "BootstrapConfigReady", "True");
    assert_eq!(world.advance(STARTUP - 1), NONE);
    world.set_condition("Machine/a1", "InfrastructureReady", "True");
    assert_eq!(world.advance(STARTUP - 1), NONE, "a slow host starts the clock again");
    assert_eq!(world.advance(1), ["a1"]);
}

#[test]
fn a_startup_timeout_of_zero_never_runs_out() {
    let mut world = World::new(0);
    world.edit(CHECK, json!({"spec": {"checks": {"nodeStartupTimeoutSeconds": 0}}}));
    world.add_machine("a");
    assert_eq!((world.advance(100 * STARTUP), world.requeue_at), (vec![], None));
}

#[test]
fn a_node_that_joins_just_too_late_takes_the_mark_back() {
    let mut world = World::new(0);
    world.add_machine("a");
    assert_eq!(world.advance(STARTUP), ["a1"]);
    world.join("a1");
    world.set_node_ready("a1", "False");
    assert_eq!(world.advance(1), NONE);
    assert_eq!(world.health("a1").status, ConditionStatus::Unknown);
    world.set_node_ready("a1", "True");
    world.advance(0);
    assert!(world.health("a1").is_true());
    assert!(world.check().metadata.annotation(annotation::REPAIRS).is_none());
}

#[test]
fn before_initialization_only_a_control_plane_machine_can_fail() {
    let mut world = World::new(0);
    world.set_condition(CLUSTER, "ControlPlaneInitialized", "False");
    world.add_machine("a");
    let first = world.add_machine("cp");
    world.edit_machine(&first, json!({"metadata": {"labels": {label::CONTROL_PLANE: ""}}}));
    assert_eq!(world.advance(STARTUP), [first]);
}

#[test]
fn annotations_request_or_forbid_remediation() {
    let mut world = World::new(3);
    world.annotate("Machine/a1", annotation::REMEDIATE_MACHINE, "");
    assert_eq!(world.advance(0), ["a1"]);
    assert_eq!(world.health("a1").reason, "HasRemediateAnnotation");

    for key in [annotation::SKIP_REMEDIATION, annotation::PAUSED] {
        let mut world = world.clone();
        world.annotate("Machine/a1", key, "");
        assert_eq!(world.marked(), NONE, "the owner must not need a health check's reconcile to see it");
        world.advance(0);
        assert_eq!(world.check().status.targets, ["a2", "a3"]);
        assert_eq!(world.machine("a1").status.conditions.is_empty(), key == annotation::SKIP_REMEDIATION);
    }
}

#[test]
fn a_machine_that_is_no_longer_selected_loses_its_conditions() {
    let mut world = World::new(2);
    world.set_node_ready("a1", "False");
    world.advance(TIMEOUT);
    world.edit_machine("a1", json!({"metadata": {"labels": {"role": "pet"}}}));
    assert_eq!(world.advance(0), NONE);
    assert_eq!(world.machine("a1").status.conditions.0, []);
}

#[test]
fn health_checks_that_disagree_converge_on_the_worse_result() {
    for name in ["before", "later"] {
        let mut world = World::new(2);
        world.add_check(name, json!({"matchLabels": {"set": "a"}}));
        world.edit(&format!("MachineHealthCheck/{name}"), json!({"spec": {"checks": null}}));
        world.set_node_ready("a1", "False");
        assert_eq!(world.advance(TIMEOUT), ["a1"]);
        world.set_node_ready("a1", "True");
        assert_eq!(world.advance(0), NONE);
        assert!(world.health("a1").is_true());
    }
}

#[test]
fn whichever_check_is_reconciled_first_takes_the_mark_from_a_machine_that_has_recovered() {
    for first in ["check", "other"] {
        let mut world = World::new(1);
        world.add_check("other", json!({"matchLabels": {"set": "a"}}));
        world.set_node_ready("a1", "False");
        assert_eq!(world.advance(TIMEOUT), ["a1"]);
        world.set_node_ready("a1", "True");
        world.reconcile(first);
        assert_eq!(world.marked(), NONE, "{first}");
    }
}

#[test]
fn a_check_that_resumes_without_a_connection_does_not_vouch_for_old_marks() {
    for interruption in ["Paused", "ReconcileBlocked"] {
        let mut world = World::new(1);
        world.set_node_ready("a1", "False");
        assert_eq!(world.advance(TIMEOUT), ["a1"]);
        world.set_condition(CHECK, interruption, "True");
        world.connected_since = Err(world.now);
        world.reconcile("check");
        // The same write ends the interruption.
        world.set_condition(CHECK, interruption, "False");
        world.advance(1);
        assert!(!world.check().is_checking(&world.machine("a1")), "{interruption}");

        world.connected_since = Ok(world.now);
        assert_eq!(world.advance(0), ["a1"]);
        assert!(world.check().is_checking(&world.machine("a1")), "{interruption}");
    }
}

#[test]
fn an_unreachable_cluster_keeps_its_status_and_then_says_unknown() {
    let mut world = World::new(2);
    world.set_node_ready("a1", "Unknown");
    world.advance(10);
    let before = world.objects.clone();
    world.connected_since = Err(world.now);
    assert_eq!(world.advance(299), NONE);
    assert_eq!(world.objects, before);
    assert_eq!(world.advance(1), NONE);
    for state in [world.allowed(), world.remediation_held(), world.health("a1"), world.health("a2")] {
        assert_eq!((state.status, &*state.reason), (ConditionStatus::Unknown, "ConnectionDown"));
    }
    assert_eq!(world.check().status.current_healthy, None);

    world.advance(3600);
    world.connected_since = Ok(world.now);
    assert_eq!(world.advance(SETTLE - 1), NONE, "its timeout ran out unseen");
    assert!(world.health("a2").is_true());
    assert_eq!(world.advance(1), ["a1"]);
}

#[test]
fn a_check_that_cannot_work_marks_nothing_and_says_why() {
    for (patch, says) in [
        (json!({"selector": {"matchLabels": null}}), "spec.selector must not be empty"),
        (json!({"remediation": {"triggerIf": {"unhealthyInRange": "[5-3]"}}}), "lower number first"),
        (json!({"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": "half"}}}), "percentage"),
    ] {
        let mut world = World::new(1);
        world.edit(CHECK, json!({"spec": patch}));
        world.set_node_ready("a1", "False");
        assert_eq!(world.advance(TIMEOUT), NONE);
        assert!(world.allowed().message.contains(says), "{:?}", world.allowed());
    }
    let mut world = World::new(1);
    world.edit(CLUSTER, json!({"metadata": {"deletionTimestamp": world.now}}));
    world.objects.remove("Node/a1");
    assert_eq!(world.advance(TIMEOUT), NONE);
}

#[test]
fn a_pools_machines_are_marked_unless_that_is_turned_off() {
    for (flags, marked) in [(vec![], &["a1"][..]), (vec!["--remediate-pool-machines=false"], &[])] {
        let mut world = World::new(1);
        world.flags = flags;
        world.objects.get_mut("Machine/a1").unwrap()["metadata"]["ownerReferences"][0]["kind"] =
            "MachinePool".into();
        world.set_node_ready("a1", "False");
        assert_eq!(world.advance(TIMEOUT), marked);
        assert_eq!(world.health("a1").status, ConditionStatus::False);
    }
}

#[test]
fn a_kubelet_whose_clock_is_behind_gets_its_whole_timeout() {
    let mut world = World::new(0);
    world.add_machine("a");
    world.join("a1");
    let condition = json!({"type": "Ready", "status": "False", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    world.edit("Node/a1", json!({"status": {"conditions": [condition]}}));
    assert_eq!(world.advance(TIMEOUT - 1), NONE);
    assert_eq!(world.advance(1), ["a1"]);
}

#[test]
fn remediation_waits_and_says_so_while_the_clusters_infrastructure_is_not_ready() {
    let mut world = World::new(2);
    world.set_condition(CLUSTER, "InfrastructureReady", "False");
    world.set_node_ready("a1", "False");
    assert_eq!(world.advance(TIMEOUT), NONE);
    assert_eq!(world.remediation_held().reason, "InfrastructureNotReady");
    world.set_condition(CLUSTER, "InfrastructureReady", "True");
    assert_eq!(world.advance(0), ["a1"]);
}

#[test]
fn old_conditions_that_another_manager_left_are_corrected_or_removed() {
    let mut world = World::new(2);
    let mut status = world.check().status;
    for r#type in
        ["RemediationAllowed", "ExternalRemediationTemplateAvailable", "ExternalRemediationRequestAvailable"]
    {
        inherit(&mut status.deprecated.v1beta1.conditions, r#type, "Stale");
    }
    world.edit(CHECK, json!({"status": status}));
    world.advance(0);
    assert_eq!(
        describe_legacy_conditions(&world.check().status.deprecated.v1beta1.conditions),
        "RemediationAllowed"
    );
}
