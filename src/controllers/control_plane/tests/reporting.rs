//! What the status says.

use serde_json::json;

use super::super::ApiServer;
use super::world::{CONTROL_PLANE, TEMPLATE, World};
use super::{Change, assert_says, first_machine};
use crate::api::conditions::{Truth, Verdict};
use crate::api::{Machine, SignedDuration};
use crate::runtime::Outcome;

const HOUR: SignedDuration = SignedDuration::from_hours(1);

#[test]
fn a_finished_control_plane_says_so() {
    let mut world = World::running(3);
    assert_eq!(world.plan().outcome, Outcome::Done);
    let mut status = world.objects[CONTROL_PLANE]["status"].clone();
    let fields = status.as_object_mut().unwrap();
    fields.remove("deprecated");
    let conditions = fields.remove("conditions").unwrap();
    let expected = json!({
        "initialization": {"controlPlaneInitialized": true},
        "selector": "cluster.x-k8s.io/cluster-name=demo,cluster.x-k8s.io/control-plane-name=cp",
        "replicas": 3, "readyReplicas": 3, "availableReplicas": 3, "upToDateReplicas": 3,
        "version": "v1.34.3", "versions": [{"version": "v1.34.3", "replicas": 3}],
        "observedGeneration": 1,
    });
    assert_eq!(status, expected);
    let types = |status: &str| {
        let matching =
            conditions.as_array().unwrap().iter().filter(|condition| condition["status"] == status);
        matching.map(|condition| condition["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(types("True"), "Available Initialized CertificatesAvailable MachinesReady MachinesUpToDate");
    assert_eq!(types("False"), "RollingOut ScalingUp ScalingDown Remediating Deleting");
}

#[test]
fn initialized_needs_a_serving_api_server_but_no_node_and_then_latches() {
    let mut world = World::new(1);
    world.settle();
    world.api_server = ApiServer::Starting;
    world.settle();
    assert_says(&world, "Initialized", Truth::False, "first Machine's API server");
    assert!(world.plan().wake_at < Some(world.now + HOUR));

    world.api_server = ApiServer::Serving;
    let mut abandoned = world.clone();
    abandoned.delete(&first_machine(&world));
    abandoned.settle();
    assert_says(&abandoned, "Initialized", Truth::False, "");

    world.settle();
    assert_says(&world, "Initialized", Truth::True, "");
    world.api_server = ApiServer::Silent;
    world.remove(&first_machine(&world));
    world.settle();
    assert_says(&world, "Initialized", Truth::True, "");
    assert_says(&world, "Available", Truth::False, "None has a Node");
}

#[test]
fn available_needs_most_kubelets_to_be_reporting() {
    let (silent, cut_off) = (Verdict::unknown("NodeReadyUnknown"), Verdict::unknown("ConnectionDown"));
    for (node, count, status, words) in [
        (Verdict::no("NodeNotReady"), 3, Truth::True, ""),
        (silent.clone(), 1, Truth::True, ""),
        (silent, 2, Truth::False, "1 of 3 Nodes are reporting, so quorum may be lost"),
        (Verdict::no("NodeDeleted"), 2, Truth::False, "quorum"),
        (cut_off, 3, Truth::Unknown, "cannot be reached"),
    ] {
        let mut world = World::running(3);
        world.ids("Machine")[..count].iter().for_each(|id| world.set_node(id, node.clone()));
        world.settle();
        assert_says(&world, "Available", status, words);
        assert_eq!(world.objects[CONTROL_PLANE]["status"]["readyReplicas"], 3 - count);
    }
}

#[test]
fn a_machine_that_is_being_deleted_is_counted_but_never_ready() {
    let mut world = World::running(3);
    world.delete(&first_machine(&world));
    world.settle();
    let status = &world.objects[CONTROL_PLANE]["status"];
    let counters = ["replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"];
    assert_eq!(counters.map(|name| &status[name]), [3, 2, 2, 2]);
    assert_says(&world, "MachinesReady", Truth::False, "being deleted");
}

#[test]
fn an_outdated_machine_is_reported_and_left_as_it_is() {
    let cases: [(Change, &str); 10] = [
        (|w| w.edit_spec(json!({"version": "v1.35.0"})), "has v1.34.3, not v1.35.0"),
        (
            |w| w.edit_spec(json!({"machineTemplate": {"spec": {"infrastructureRef": {"name": "big"}}}})),
            "another template",
        ),
        (
            |w| {
                w.edit_spec(
                    json!({"machineTemplate": {"spec": {"infrastructureRef": {"kind": "VmTemplate"}}}}),
                )
            },
            "has a Host.example.com",
        ),
        (|w| w.edit_spec(json!({"bootstrap": {"spec": {"verbosity": 4}}})), "another spec"),
        (|w| w.edit_spec(json!({"bootstrap": {"kind": "TalosConfig"}})), "another kind"),
        (|w| w.edit_spec(json!({"machineTemplate": {"metadata": {"labels": {"a": "b"}}}})), "other labels"),
        (
            |w| {
                w.edit_spec(
                    json!({"machineTemplate": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 1}}}}),
                )
            },
            "other deletion timeouts",
        ),
        (
            |w| {
                w.edit_spec(
                    json!({"machineTemplate": {"spec": {"readinessGates": [{"conditionType": "A"}]}}}),
                )
            },
            "other readiness gates",
        ),
        (
            |w| {
                w.edit_spec(json!({"rollout": {"after": (w.now + HOUR).to_string()}}));
                assert_eq!((w.writes(), w.plan().wake_at), (vec![], Some(w.now + HOUR)));
                w.now += HOUR;
            },
            "spec.rollout.after",
        ),
        (
            |w| {
                w.edit_spec(json!({"rollout": {"before": {"certificatesExpiryDays": i32::MAX}}}));
                w.patch(
                    &first_machine(w),
                    json!({"status": {"certificatesExpiryDate": "2030-01-01T00:00:00Z"}}),
                );
            },
            "certificates expire soon",
        ),
    ];
    for (change, words) in cases {
        let mut world = World::running(1);
        change(&mut world);
        assert_eq!(world.settle(), [""; 0], "{words}");
        let conditions = world.get::<Machine>(&first_machine(&world)).status.conditions;
        assert!(
            conditions.verdict("UpToDate").message.contains(words) && conditions.is_true("Ready"),
            "{words}"
        );
        assert_says(&world, "MachinesUpToDate", Truth::False, words);
        assert_says(
            &world,
            "RollingOut",
            Truth::True,
            "does not update or replace control-plane Machines yet",
        );
        assert_eq!(world.objects[CONTROL_PLANE]["status"]["upToDateReplicas"], 0);
    }
}

#[test]
fn what_others_write_to_a_machine_or_its_parts_does_not_outdate_it() {
    let mut world = World::running(1);
    let id = first_machine(&world);
    let [host, config] = World::parts(&id);
    world.patch(
        &id,
        json!({"metadata": {"labels": {"a": "b"}}, "spec": {"deletion": {"nodeDeletionTimeoutSeconds": 10}}}),
    );
    world.patch(&host, json!({"metadata": {"annotations": null}, "spec": {"providerID": "a"}}));
    world.patch(
        &config,
        json!({"spec": {"joinConfiguration": {"discovery": {"bootstrapToken": {"token": "a"}}}}}),
    );
    assert_eq!(world.writes(), []);

    world.uninstalled.push("Host");
    world.settle();
    assert_says(&world, "MachinesUpToDate", Truth::Unknown, "No CRD defines Host");
}

#[test]
fn work_that_will_not_be_done_is_never_passed_over_in_silence() {
    let cases: [(Change, &str, Truth, &str); 4] = [
        (
            |w| w.edit_spec(json!({"replicas": 1})),
            "ScalingDown",
            Truth::True,
            "does not scale a control plane down",
        ),
        (
            |w| {
                for r#type in ["HealthCheckSucceeded", "OwnerRemediated"] {
                    w.set_condition(&first_machine(w), r#type, Verdict::no("Marked"));
                }
            },
            "Remediating",
            Truth::True,
            "does not remediate",
        ),
        (
            |w| w.now = w.plan().wake_at.unwrap(),
            "CertificatesAvailable",
            Truth::True,
            "does not renew it yet",
        ),
        (|w| w.remove(TEMPLATE), "ScalingUp", Truth::False, "No Machine could be added. HostTemplate small"),
    ];
    for (change, r#type, status, words) in cases {
        let mut world = World::running(3);
        change(&mut world);
        assert_eq!(world.settle(), [""; 0]);
        assert_says(&world, r#type, status, words);
        assert_says(&world, "Available", Truth::True, "");
    }
}
