//! Tests of the Machine planner, on snapshots of what a reconcile reads.

mod old_status;

use capstan_api::conditions::ConditionStatus;
use capstan_api::contract::Contract;
use capstan_api::names::label;
use capstan_api::{Key, Kind, MachinePhase, SignedDuration, Time};
use capstan_runtime::WaitingFor;
use capstan_workload::Cause;
use clap::{Args, FromArgMatches};
use serde_json::{Value, json};

use super::*;

const PRE_DRAIN: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/a";
const PRE_TERMINATE: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/a";

pub(super) fn now() -> Timestamp {
    "2026-01-01T00:00:00Z".parse().unwrap()
}

pub(super) fn object<K: serde::de::DeserializeOwned>(name: &str, mut object: Value) -> Arc<K> {
    for (field, value) in [("name", name), ("uid", name), ("resourceVersion", "1")] {
        object["metadata"][field] = value.into();
    }
    Arc::new(serde_json::from_value(object).unwrap())
}

/// A Node that is healthy except for the condition named `bad_condition`.
fn node(name: &str, bad_condition: &str) -> Arc<Node> {
    let conditions = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"].map(|r#type| {
        let is_true = (r#type == "Ready") != (r#type == bad_condition);
        json!({"type": r#type, "status": if is_true { "True" } else { "False" }, "message": "says the kubelet"})
    });
    object(name, json!({"spec": {"providerID": "id"}, "status": {"conditions": conditions}}))
}

pub(super) fn absent<R>(kind: &'static str) -> Option<ExternalLookup<R>> {
    Some(ExternalLookup::Absent(Kind::new("example.com", "v1", kind, "examples"), Key::new("default", "a")))
}

pub(super) fn outage(cause: Cause) -> Result<Vec<Arc<Node>>, Outage> {
    Err(Outage { cause, message: "why".to_owned(), since: now() })
}

/// A Machine whose bootstrap and infrastructure objects are ready and owned, whose Node has joined, and whose status is
/// written.
fn running() -> Observed {
    let owner = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "name": "m", "uid": "m",
        "controller": true, "blockOwnerDeletion": true,
    });
    let metadata = json!({"labels": {label::CLUSTER_NAME: "demo"}, "ownerReferences": [owner]});
    let bootstrap = json!({"metadata": metadata, "status": {"ready": true, "dataSecretName": "data"}});
    let host = json!({"metadata": metadata, "spec": {"providerID": "id"}, "status": {"ready": true}});
    let reference = |kind: &str| json!({"apiGroup": "example.com", "kind": kind, "name": "a"});
    let spec = json!({
        "clusterName": "demo", "providerID": "id",
        "bootstrap": {"configRef": reference("Config")}, "infrastructureRef": reference("Host"),
    });
    let flags = ["run", "--additional-sync-machine-labels=^team$", "--additional-sync-machine-annotations="];
    let flags = Options::augment_args(clap::Command::new("run")).get_matches_from(flags);
    let mut observed = Observed {
        machine: object("m", json!({"metadata": {"namespace": "default"}, "spec": spec})),
        cluster: Some(object("demo", json!({"spec": {}}))),
        parents: Parents::NotInMachineSet,
        bootstrap: Some(ExternalLookup::example("Config", Contract::V1Beta1, bootstrap)),
        infrastructure: Some(ExternalLookup::example("Host", Contract::V1Beta1, host)),
        nodes: Ok(vec![node("n", "")]),
        update: None,
        node_ref_ambiguity: None,
        same_provider_id: Vec::new(),
        control_plane: None,
        has_control_plane_machine: true,
        is_control_plane_finished: false,
        node_contents: deletion::NodeContents::of_empty_node(),
        options: Arc::new(Options::from_arg_matches(&flags).unwrap()),
        now: now(),
    };
    step(&mut observed);
    observed
}

/// A Machine that is being deleted, and whose Node is cordoned and empty.
pub(super) fn deleting() -> Observed {
    let mut observed = running();
    edit_node(&mut observed).spec.unschedulable = true;
    edit(&mut observed).metadata.deletion_timestamp = Some(Time(now()));
    observed
}

/// Carries out the plan's changes to the Machine and its Node, and names all its writes.
pub(super) fn step(observed: &mut Observed) -> Vec<String> {
    let plan = plan::plan(observed);
    if let Some(synced) = observed.node().map(|node| node_sync::synced(observed, node)) {
        observed.nodes = Ok(vec![Arc::new(synced)]);
    }
    let described = crate::fixtures::described(&plan);
    observed.machine = Arc::new(plan.object);
    described
}

pub(super) fn edit(observed: &mut Observed) -> &mut Machine {
    Arc::make_mut(&mut observed.machine)
}

pub(super) fn edit_node(observed: &mut Observed) -> &mut Node {
    Arc::make_mut(&mut observed.nodes.as_mut().unwrap()[0])
}

/// The status and reason that the next reconcile gives a condition.
pub(super) fn planned_condition(observed: &Observed, r#type: &str) -> (ConditionStatus, String) {
    let state = plan::plan(observed).object.status.conditions.state(r#type);
    (state.status, state.reason)
}

#[test]
fn a_running_machine_plans_nothing_however_late() {
    let mut observed = running();
    observed.now += SignedDuration::from_hours(1000);
    assert_eq!(plan::plan(&observed), Plan::new(&*observed.machine));
    assert_eq!(observed.machine.status.phase, Some(MachinePhase::Running));
    assert!(observed.machine.status.conditions.is_true("Available"));
    assert!(observed.machine.status.deprecated.v1beta1.conditions.is_true("Ready"));
}

#[test]
fn node_conditions_follow_the_node() {
    for (nodes, ready, healthy) in [
        (vec![node("n", "Ready")], "NodeNotReady", "NodeNotHealthy"),
        (vec![node("n", "DiskPressure")], "NodeReady", "NodeNotHealthy"),
        (vec![], "NodeDeleted", "NodeDeleted"),
        (vec![node("a", "Ready"), node("n", "")], "NodeReady", "NodeHealthy"),
        (vec![node("a", ""), node("b", "")], "InspectionFailed", "InspectionFailed"),
    ] {
        let observed = Observed { nodes: Ok(nodes), ..running() };
        assert_eq!(
            [planned_condition(&observed, "NodeReady").1, planned_condition(&observed, "NodeHealthy").1],
            [ready, healthy]
        );
        assert_eq!(
            planned_condition(&observed, "Ready").0 == ConditionStatus::True,
            healthy == "NodeHealthy"
        );
    }
}

#[test]
fn an_outage_changes_nothing_until_the_grace_period_ends() {
    let mut observed = Observed { nodes: outage(Cause::Unreachable), ..running() };
    let plan = plan::plan(&observed);
    assert_eq!(plan.object, *observed.machine);
    observed.now = plan.requeue_at.unwrap();
    assert_eq!(observed.now, now() + SignedDuration::from_mins(5));
    assert_eq!(
        planned_condition(&observed, "NodeHealthy"),
        (ConditionStatus::Unknown, "ConnectionDown".to_owned())
    );
}

#[test]
fn available_waits_for_min_ready_seconds() {
    let mut observed = running();
    edit(&mut observed).spec.min_ready_seconds = Some(30);
    assert_eq!(planned_condition(&observed, "Available").1, "WaitingForMinReadySeconds");
    observed.now = plan::plan(&observed).requeue_at.unwrap();
    assert_eq!(
        (observed.now, planned_condition(&observed, "Available").0),
        (now() + SignedDuration::from_secs(30), ConditionStatus::True)
    );
}

#[test]
fn only_the_labels_that_came_from_the_machine_are_taken_back() {
    let mut observed = running();
    let synced = [
        "a.node.cluster.x-k8s.io/b",
        "node-restriction.kubernetes.io/c",
        "node-role.kubernetes.io/d",
        "team",
    ];
    for key in synced.iter().chain(&["evilnode.cluster.x-k8s.io/e", "a.node-role.kubernetes.io/f", "teams"]) {
        edit(&mut observed).metadata.set_label(key, "");
        edit(&mut observed).metadata.set_annotation(key, "");
    }
    step(&mut observed);
    let node = edit_node(&mut observed);
    assert_eq!(Vec::from_iter(node.metadata.labels.clone().unwrap().into_keys()), synced);
    assert_eq!(node.metadata.annotation(annotation::ANNOTATIONS_FROM_MACHINE), Some(synced[0]));

    node.metadata.set_label("node-role.kubernetes.io/foreign", "");
    edit(&mut observed).metadata.labels = None;
    step(&mut observed);
    assert_eq!(
        json!(edit_node(&mut observed).metadata.labels),
        json!({"node-role.kubernetes.io/foreign": ""})
    );
}

#[test]
fn a_one_time_taint_is_set_once_and_a_lasting_one_for_as_long_as_it_is_declared() {
    let taint = |key: &str, propagation: &str| json!({"key": key, "effect": "NoSchedule", "propagation": propagation});
    let keys = |observed: &mut Observed| {
        step(observed);
        edit_node(observed).spec.taints.iter().map(|taint| taint.key.clone()).collect::<Vec<_>>()
    };
    let mut observed = Observed { nodes: Ok(vec![node("n", "")]), ..running() };
    let declared = json!([taint("once", "OnInitialization"), taint("lasting", "Always")]);
    edit(&mut observed).spec.taints = serde_json::from_value(declared).unwrap();
    let present = json!([taint("foreign", ""), taint("node.cluster.x-k8s.io/uninitialized", "")]);
    edit_node(&mut observed).spec.taints = serde_json::from_value(present).unwrap();
    assert_eq!(keys(&mut observed), ["foreign", "once", "lasting"]);

    edit_node(&mut observed).spec.taints.truncate(1);
    assert_eq!(keys(&mut observed), ["foreign", "lasting"]);

    edit(&mut observed).spec.taints.clear();
    assert_eq!(keys(&mut observed), ["foreign"]);
}

#[test]
fn an_infrastructure_object_passes_from_its_creator_to_the_machine() {
    let creator =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": "MachineSet", "name": "s", "uid": "s"});
    let foreign_owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "c", "uid": "c"});
    let host = json!({"metadata": {"ownerReferences": [creator, foreign_owner]}});
    let observed = Observed {
        infrastructure: Some(ExternalLookup::example("Host", Contract::V1Beta2, host)),
        ..running()
    };
    let plan = plan::plan(&observed);
    let owners = &plan.chains[0][0].body().unwrap()["metadata"]["ownerReferences"];
    assert_eq!(
        (&owners[0], &owners[1]["uid"], &owners[1]["controller"]),
        (&foreign_owner, &json!("m"), &json!(true))
    );
}

#[test]
fn deletion_goes_in_order_and_never_back() {
    let mut observed = deleting();
    edit(&mut observed).metadata.set_annotation(PRE_DRAIN, "");
    edit(&mut observed).metadata.set_annotation(PRE_TERMINATE, "");
    assert_eq!(plan::plan(&observed).waiting_for(), Some(WaitingFor::Hook));
    assert_eq!(planned_condition(&observed, "Ready").0, ConditionStatus::False);
    assert_eq!(planned_condition(&observed, "Deleting").1, "WaitingForPreDrainHook");

    edit(&mut observed).metadata.annotations.as_mut().unwrap().remove(PRE_DRAIN);
    assert_eq!(step(&mut observed), [""; 0]);
    edit(&mut observed).metadata.set_annotation(PRE_DRAIN, "too late");
    assert_eq!(planned_condition(&observed, "Deleting").1, "WaitingForPreTerminateHook");

    edit(&mut observed).metadata.annotations = None;
    assert_eq!(step(&mut observed), ["delete Host a"]);
    observed.infrastructure = absent("Host");
    assert_eq!(step(&mut observed), ["confirm-absent Host a", "delete Config a"]);
    assert!(observed.machine.metadata.has_finalizer("machine.cluster.x-k8s.io"));
    observed.bootstrap = absent("Config");
    assert_eq!(step(&mut observed)[1..], ["confirm-absent Config a", "delete Node n"]);
    assert_eq!(observed.machine.metadata.finalizers, Some(Vec::new()));
}

#[test]
fn a_foreground_deletion_becomes_a_background_one() {
    let mut observed = deleting();
    edit(&mut observed).metadata.add_finalizer("foregroundDeletion");
    step(&mut observed);
    assert_eq!(json!(observed.machine.metadata.finalizers), json!(["machine.cluster.x-k8s.io"]));
}

#[test]
fn a_pre_drain_hook_that_is_added_during_the_drain_stops_it() {
    let mut observed = deleting();
    edit_node(&mut observed).spec.unschedulable = false;
    assert_eq!(step(&mut observed), ["patch Node n"]);
    edit(&mut observed).metadata.set_annotation(PRE_DRAIN, "");
    for _ in 0..2 {
        assert_eq!(step(&mut observed), [""; 0]);
        assert_eq!(planned_condition(&observed, "Deleting").1, "WaitingForPreDrainHook");
    }
    edit(&mut observed).metadata.remove_annotation(PRE_DRAIN);
    assert_eq!(step(&mut observed), ["patch Node n"]);
}

#[test]
fn an_object_that_has_a_finalizer_and_no_owner_is_adopted_before_it_is_deleted() {
    let restored = json!({"metadata": {"finalizers": ["example.com/teardown"]}});
    let host = Some(ExternalLookup::example("Host", Contract::V1Beta2, restored));
    let mut observed = Observed { infrastructure: host, ..deleting() };
    assert_eq!(step(&mut observed), ["patch Host a", "delete Host a"]);
}

#[test]
fn a_machine_that_never_had_a_node_waits_for_an_unreachable_cluster_only_through_the_grace_period() {
    let initialized = json!({"spec": {}, "status": {"initialization": {"controlPlaneInitialized": true}}});
    let restored = json!({"metadata": {"finalizers": ["cluster.cluster.x-k8s.io"]}, "spec": {}});
    for (cluster, cause, minutes, is_deleted) in [
        (&json!({"spec": {}}), Cause::Unreachable, 0, true),
        (&initialized, Cause::Unreachable, 4, false),
        (&initialized, Cause::Unreachable, 5, true),
        (&initialized, Cause::Connecting, 60, false),
        // A restore loses the record of the Node.
        (&restored, Cause::Unreachable, 60, false),
    ] {
        let cluster = Some(object("demo", cluster.clone()));
        let mut observed = Observed { cluster, nodes: outage(cause), ..deleting() };
        edit(&mut observed).status.node_ref = None;
        let requeue_at = plan::plan(&observed).requeue_at;
        observed.now += SignedDuration::from_mins(minutes);
        assert_eq!(step(&mut observed) == ["delete Host a"], is_deleted, "{cause:?} after {minutes} min");
        if minutes == 5 {
            assert_eq!(requeue_at, Some(observed.now));
        }
    }
}

#[test]
fn several_nodes_with_the_provider_id_stop_the_deletion() {
    let mut observed = Observed { nodes: Ok(vec![node("a", ""), node("b", "")]), ..deleting() };
    assert_eq!(step(&mut observed), [""; 0]);
    assert!(observed.machine.status.conditions.state("Deleting").message.starts_with("Several Nodes"));
}

#[test]
fn a_worker_is_drained_while_its_deleted_control_plane_still_serves() {
    let deleted = json!({"metadata": {"deletionTimestamp": now()}});
    let control_plane = Some(ExternalLookup::example("Plane", Contract::V1Beta2, deleted));
    let mut observed = Observed { control_plane, ..deleting() };
    edit_node(&mut observed).spec.unschedulable = false;
    assert_eq!(step(&mut observed), ["patch Node n"]);
}

#[test]
fn a_node_is_left_alone_when_its_cluster_goes_or_another_machine_has_its_host() {
    let gone = || Observed { infrastructure: absent("Host"), bootstrap: absent("Config"), ..deleting() };
    let successor = object("successor", json!({"spec": running().machine.spec}));
    for mut observed in [
        Observed { has_control_plane_machine: false, ..gone() },
        Observed { same_provider_id: vec![successor], ..gone() },
    ] {
        assert_eq!(step(&mut observed), ["confirm-absent Host a", "confirm-absent Config a"]);
        assert_eq!(observed.machine.metadata.finalizers, Some(Vec::new()));
    }
}

#[test]
fn an_unreachable_cluster_blocks_deletion_only_until_the_timeout() {
    for (cause, timeout, seconds, has_finalizer) in [
        (Cause::Unreachable, None, 9, true),
        (Cause::Unreachable, None, 10, false),
        (Cause::Unreachable, Some(0), 1000, true),
        (Cause::Connecting, None, 1000, true),
    ] {
        let mut observed = Observed {
            infrastructure: absent("Host"),
            bootstrap: absent("Config"),
            nodes: outage(cause),
            ..deleting()
        };
        edit(&mut observed).spec.deletion.node_deletion_timeout_seconds = timeout;
        // However long the host took to go, the clock starts now.
        observed.now += SignedDuration::from_hours(1);
        step(&mut observed);
        observed.now += SignedDuration::from_secs(seconds);
        step(&mut observed);
        assert_eq!(observed.machine.metadata.has_finalizer("machine.cluster.x-k8s.io"), has_finalizer);
    }
}

#[test]
fn a_control_plane_that_cannot_be_read_does_not_waive_a_hook() {
    let unreadable =
        ExternalLookup::Unusable(capstan_api::contract::LookupError::unreadable("no CRD".to_owned()));
    let mut observed =
        Observed { control_plane: Some(unreadable), has_control_plane_machine: false, ..deleting() };
    edit(&mut observed).metadata.set_annotation(PRE_DRAIN, "");
    assert_eq!(planned_condition(&observed, "Deleting").1, "WaitingForPreDrainHook");

    step(&mut observed);
    observed.control_plane = absent("Plane");
    assert_eq!(step(&mut observed), ["confirm-absent Plane a", "delete Host a"]);
}
