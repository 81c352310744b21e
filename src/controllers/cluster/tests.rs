//! Tests of the Cluster planner.

mod old_status;
mod progress;

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Severity};
use capstan_api::contract::{Contract, ExternalLookup, LookupError};
use capstan_api::names::label;
use capstan_api::{ClusterClass, ClusterPhase, Key, Kind, MachinePool, SignedDuration, Time};
use capstan_runtime::{FieldConflict, Outcome, WaitingFor};
use capstan_workload::{Cause, Outage};
use serde_json::{Value, json};

use super::*;

fn now() -> Timestamp {
    "2026-01-01T00:00:00Z".parse().unwrap()
}

fn object<K: serde::de::DeserializeOwned>(name: &str, mut object: Value) -> Arc<K> {
    for (field, value) in [("name", name), ("namespace", "default"), ("uid", name), ("resourceVersion", "1")]
    {
        object["metadata"][field] = value.into();
    }
    object["metadata"]["generation"] = 1.into();
    Arc::new(serde_json::from_value(object).unwrap())
}

fn reference(kind: &str) -> Value {
    json!({"apiGroup": "example.com", "kind": kind, "name": "a"})
}

fn machine(name: &str, labels: Value) -> Arc<Machine> {
    let spec = json!({"clusterName": "demo", "bootstrap": {}, "infrastructureRef": reference("Host")});
    object(
        name,
        json!({"metadata": {"labels": labels, "finalizers": ["machine.cluster.x-k8s.io"]}, "spec": spec}),
    )
}

fn pool(status: Value) -> Arc<MachinePool> {
    let template = json!({"spec": machine("m", json!({})).spec});
    object(
        "pool",
        json!({"spec": {"clusterName": "demo", "replicas": 2, "template": template}, "status": status}),
    )
}

/// A MachineDeployment or MachineSet of three.
fn group<K: serde::de::DeserializeOwned>(name: &str, metadata: Value, status: Value) -> Arc<K> {
    let template = json!({"spec": machine("m", json!({})).spec});
    let spec = json!({"clusterName": "demo", "replicas": 3, "selector": {}, "template": template});
    object(name, json!({"metadata": metadata, "spec": spec, "status": status}))
}

fn controlled_by(kind: &str, name: &str) -> Value {
    let owner = json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": kind, "name": name, "uid": name, "controller": true});
    json!({"ownerReferences": [owner]})
}

fn reported(r#type: &str, status: &str) -> Value {
    json!({"type": r#type, "status": status, "reason": "R", "message": "", "lastTransitionTime": now()})
}

fn absent<R>(kind: &'static str) -> Option<ExternalLookup<R>> {
    Some(ExternalLookup::Absent(Kind::new("example.com", "v1", kind, "examples"), Key::new("default", "a")))
}

/// A Cluster whose providers are up and owned, and whose status is written.
fn running() -> Observed {
    let owner =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "demo", "uid": "demo"});
    let metadata = json!({"labels": {label::CLUSTER_NAME: "demo"}, "ownerReferences": [owner]});
    let infrastructure = json!({
        "metadata": metadata,
        "spec": {"controlPlaneEndpoint": {"host": "192.0.2.1", "port": 443}},
        "status": {"ready": true},
    });
    let control_plane = json!({"metadata": metadata, "status": {"initialized": true}});
    let spec = json!({"infrastructureRef": reference("Infra"), "controlPlaneRef": reference("Plane")});
    let mut observed = Observed {
        restrictions: Default::default(),
        node_creations: None,
        cluster: object("demo", json!({"spec": spec})),
        class: Ok(None),
        infrastructure: Some(ExternalLookup::example("Infra", Contract::V1Beta1, infrastructure)),
        control_plane: Some(ExternalLookup::example("Plane", Contract::V1Beta1, control_plane)),
        machines: Vec::new(),
        deployments: Vec::new(),
        sets: Vec::new(),
        pools: Vec::new(),
        kubeconfig: None,
        kubeconfig_signer: None,
        keys_at_risk: Vec::new(),
        outage: None,
        grace_period: Duration::from_secs(50),
        stall_timeout: Duration::from_mins(30),
        certificate_expiries: None,
        conflicts: Vec::new(),
        deletion_hook: None,
        first_reconcile_at: now(),
        now: now(),
    };
    observed.cluster = Arc::new(plan::plan(&observed).object);
    observed
}

fn edit(observed: &mut Observed) -> &mut Cluster {
    Arc::make_mut(&mut observed.cluster)
}

fn condition(observed: &Observed, r#type: &str) -> (ConditionStatus, String) {
    let state = plan::plan(observed).object.status.conditions.state(r#type);
    (state.status, state.reason)
}

fn writes(observed: &Observed) -> Vec<String> {
    crate::fixtures::described(&plan::plan(observed))
}

#[test]
fn a_running_cluster_plans_nothing_however_late() {
    let mut observed = running();
    observed.now += SignedDuration::from_hours(1000);
    assert_eq!(plan::plan(&observed), Plan::new(&*observed.cluster));
    assert_eq!(observed.cluster.status.phase, Some(ClusterPhase::Provisioned));
    assert!(observed.cluster.status.conditions.is_true("Available"));
    assert!(observed.cluster.status.deprecated.v1beta1.conditions.is_true("ControlPlaneInitialized"));
}

#[test]
fn an_endpoint_that_the_user_set_stays() {
    let mut observed = running();
    edit(&mut observed).spec.control_plane_endpoint.host = Some("api.example.com".to_owned());
    assert_eq!(plan::plan(&observed).object.spec, observed.cluster.spec);
}

#[test]
fn initialization_outlasts_the_providers_objects() {
    let observed = Observed { infrastructure: absent("Infra"), control_plane: absent("Plane"), ..running() };
    assert_eq!(plan::plan(&observed).object.status.initialization, observed.cluster.status.initialization);
    assert_eq!(condition(&observed, "ControlPlaneInitialized").0, ConditionStatus::True);
    assert_eq!(
        condition(&observed, "InfrastructureReady"),
        (ConditionStatus::False, "ObjectDeleted".to_owned())
    );
    assert_eq!(condition(&observed, "Available").0, ConditionStatus::False);
}

#[test]
fn the_probe_keeps_its_state_through_the_grace_period() {
    for (cause, seconds, expected) in [
        (Cause::Connecting, 0, "ProbeSucceeded"),
        (Cause::Unreachable, 49, "ProbeSucceeded"),
        (Cause::Unreachable, 50, "ProbeFailed"),
        (Cause::KubeconfigRefused, 0, "KubeconfigRefused"),
    ] {
        let mut observed = running();
        observed.outage = Some(Outage { cause, message: "why".to_owned(), since: now() });
        observed.now += SignedDuration::from_secs(seconds);
        assert_eq!(condition(&observed, "RemoteConnectionProbe").1, expected);
        let deadline = (expected == "ProbeSucceeded").then(|| now() + SignedDuration::from_secs(50));
        assert_eq!(plan::plan(&observed).requeue_at, deadline);
    }
}

#[test]
fn an_outage_has_one_event_each_way_and_a_first_connection_has_none() {
    let mut observed = running();
    let step = |observed: &mut Observed, cause: Option<Cause>| -> Vec<&str> {
        let since = now() - SignedDuration::from_hours(1);
        observed.outage = cause.map(|cause| Outage { cause, message: format!("{cause:?}"), since });
        let plan = plan::plan(observed);
        observed.cluster = Arc::new(plan.object);
        plan.events.iter().map(|event| event.reason).collect()
    };
    let outage = [Some(Cause::Unreachable), Some(Cause::Connecting), Some(Cause::NoKubeconfig), None, None];
    assert_eq!(
        outage.map(|cause| step(&mut observed, cause)),
        [vec!["ConnectionLost"], vec![], vec![], vec!["ConnectionRestored"], vec![]]
    );
    edit(&mut observed).status.conditions.remove("RemoteConnectionProbe");
    assert!(outage.iter().all(|cause| step(&mut observed, *cause).is_empty()));
}

#[test]
fn a_conflict_leaves_a_cluster_available_and_outlasts_a_restart_for_a_while() {
    let conflicts = vec![FieldConflict::new("Infra", "a", "spec.key", Some("rival"), true)];
    let mut observed = Observed { conflicts, ..running() };
    observed.cluster = Arc::new(plan::plan(&observed).object);
    let conditions = &observed.cluster.status.conditions;
    assert!(conditions.is_true("FieldConflict") && conditions.is_true("Available"));
    observed.conflicts.clear();
    assert_eq!(condition(&observed, "FieldConflict").0, ConditionStatus::False);

    observed.now += SignedDuration::from_hours(1);
    observed.first_reconcile_at = observed.now;
    let plan = plan::plan(&observed);
    assert_eq!(plan.object, *observed.cluster);
    observed.now = plan.requeue_at.unwrap();
    assert_eq!(condition(&observed, "FieldConflict").0, ConditionStatus::False);
}

#[test]
fn gates_decide_availability_and_a_gate_on_available_is_ignored() {
    for (gate, status, expected) in [
        (json!({"conditionType": "Extra"}), "False", ConditionStatus::False),
        (json!({"conditionType": "Extra", "polarity": "Negative"}), "False", ConditionStatus::True),
        (json!({"conditionType": "Missing"}), "True", ConditionStatus::Unknown),
        (json!({"conditionType": "Available", "polarity": "Negative"}), "True", ConditionStatus::True),
    ] {
        let mut observed = running();
        edit(&mut observed).spec.availability_gates = vec![serde_json::from_value(gate).unwrap()];
        edit(&mut observed)
            .status
            .conditions
            .0
            .push(serde_json::from_value(reported("Extra", status)).unwrap());
        assert_eq!(condition(&observed, "Available").0, expected);
    }
}

#[test]
fn a_pool_with_a_stale_status_makes_scaling_unknown() {
    for (status, generation, expected) in [
        ("False", 1, ConditionStatus::False),
        ("False", 0, ConditionStatus::Unknown),
        ("True", 0, ConditionStatus::True),
    ] {
        let status = json!({"observedGeneration": generation, "conditions": [reported("ScalingUp", status)]});
        assert_eq!(condition(&Observed { pools: vec![pool(status)], ..running() }, "ScalingUp").0, expected);
    }
}

#[test]
fn a_control_plane_with_a_stale_status_makes_rolling_out_unknown() {
    for (observed_generation, expected) in [(2, ConditionStatus::False), (1, ConditionStatus::Unknown)] {
        let plane =
            json!({"metadata": {"generation": 2}, "status": {"observedGeneration": observed_generation}});
        let control_plane = Some(ExternalLookup::example("Plane", Contract::V1Beta2, plane));
        assert_eq!(condition(&Observed { control_plane, ..running() }, "RollingOut").0, expected);
    }
}

#[test]
fn a_groups_counters_are_not_believed_over_its_machines() {
    let counted = json!({"replicas": 3, "readyReplicas": 3, "availableReplicas": 3, "upToDateReplicas": 3});
    for (is_deleting, conditions, expected) in [
        (false, json!([]), [3, 3, 3, 3]),
        (true, json!([]), [3, 2, 2, 2]),
        (true, json!([reported("Ready", "True")]), [3, 2, 2, 2]),
        (false, json!([reported("UpToDate", "False")]), [3, 3, 3, 2]),
        (false, json!([reported("Ready", "Unknown"), reported("Available", "False")]), [3, 3, 2, 3]),
    ] {
        let mut machines =
            vec![machine("plane", json!({label::CONTROL_PLANE: ""})), machine("worker", json!({}))];
        for machine in machines.iter_mut().map(Arc::make_mut) {
            machine.metadata.deletion_timestamp = is_deleting.then(|| Time(now()));
            machine.status.conditions = serde_json::from_value(conditions.clone()).unwrap();
        }
        Arc::make_mut(&mut machines[1]).metadata.owner_references =
            serde_json::from_value(controlled_by("MachineSet", "web-1")["ownerReferences"].take()).unwrap();
        let observed = Observed {
            control_plane: Some(ExternalLookup::example(
                "Plane",
                Contract::V1Beta2,
                json!({"status": counted}),
            )),
            deployments: vec![group("web", json!({}), counted.clone())],
            machines,
            ..running()
        };
        let status = plan::plan(&observed).object.status;
        for it in [status.control_plane, status.workers] {
            let counters = [it.replicas, it.ready_replicas, it.available_replicas, it.up_to_date_replicas];
            assert_eq!(counters, expected.map(Some), "{is_deleting} {conditions}");
        }
    }
}

#[test]
fn a_pools_machines_are_counted_once() {
    let observed = Observed {
        pools: vec![pool(json!({"replicas": 2}))],
        machines: vec![machine("pooled", json!({label::POOL_NAME: "pool"})), machine("alone", json!({}))],
        ..running()
    };
    let workers = plan::plan(&observed).object.status.workers;
    assert_eq!((workers.desired_replicas, workers.replicas), (Some(3), Some(3)));
}

#[test]
fn deployments_and_lone_sets_are_counted_once_and_deployments_decide_availability() {
    let status = |available: &str| {
        let conditions = [reported("Available", available), reported("RollingOut", "True")];
        json!({"observedGeneration": 1, "replicas": 4, "conditions": conditions})
    };
    let mut owned = machine("owned", json!({}));
    Arc::make_mut(&mut owned).metadata.owner_references =
        serde_json::from_value(controlled_by("MachineSet", "lone")["ownerReferences"].take()).unwrap();
    let mut observed = Observed {
        deployments: vec![group("web", json!({}), status("True"))],
        sets: vec![
            group("web-1", controlled_by("MachineDeployment", "web"), json!({"replicas": 4})),
            group("lone", json!({}), json!({"replicas": 1})),
        ],
        machines: vec![owned],
        ..running()
    };
    let workers = plan::plan(&observed).object.status.workers;
    assert_eq!((workers.desired_replicas, workers.replicas), (Some(6), Some(5)));
    assert_eq!(
        [condition(&observed, "Available").0, condition(&observed, "RollingOut").0],
        [ConditionStatus::True; 2]
    );
    // The lone set has not reported yet.
    assert_eq!(condition(&observed, "ScalingUp").0, ConditionStatus::Unknown);

    observed.deployments = vec![group("web", json!({}), status("False"))];
    observed.pools = vec![pool(json!({}))];
    let available = plan::plan(&observed).object.status.conditions.state("WorkersAvailable");
    assert_eq!(available.status, ConditionStatus::False);
    assert!(
        available.message.starts_with("* MachineDeployment web: R\n* MachinePool pool: "),
        "{available:?}"
    );
}

/// [`running`], with a topology whose controller has given this reason.
fn managed(reason: &str) -> Observed {
    let mut observed = running();
    let topology = json!({"classRef": {"name": "class"}, "version": "v1.34.3"});
    let cluster = edit(&mut observed);
    cluster.spec.topology = Some(serde_json::from_value(topology).unwrap());
    let observed_at = ObservedAt::new(&cluster.metadata, now());
    cluster.status.conditions.set("TopologyReconciled", ConditionState::no(reason), observed_at);
    cluster.status.deprecated.v1beta1.conditions.set(
        "TopologyReconciled",
        ConditionState::no(reason),
        Severity::Info,
        observed_at,
    );
    observed
}

#[test]
fn a_topology_without_references_yet_is_neither_provisioned_nor_reported_on() {
    let spec = json!({"topology": {"classRef": {"name": "class"}, "version": "v1.34.3"}});
    let cluster = object("demo", json!({"spec": spec}));
    let plan = plan::plan(&Observed { cluster, infrastructure: None, control_plane: None, ..running() });
    assert_eq!(plan.object.status.conditions.get("TopologyReconciled"), None);
    assert_eq!(plan.waiting_for(), Some(WaitingFor::Infrastructure));
    assert_eq!(plan.object.status.initialization.infrastructure_provisioned, None);
}

#[test]
fn only_a_failed_or_unreported_topology_counts_against_availability() {
    for (reason, expected) in [
        ("ReconcileFailed", ConditionStatus::False),
        ("ClusterClassNotReconciled", ConditionStatus::False),
        ("ClusterUpgrading", ConditionStatus::True),
    ] {
        assert_eq!(condition(&managed(reason), "Available").0, expected, "{reason}");
    }
    let mut observed = managed("ClusterUpgrading");
    edit(&mut observed).status.conditions.remove("TopologyReconciled");
    assert_eq!(condition(&observed, "Available").0, ConditionStatus::Unknown);
}

#[test]
fn what_the_topology_reports_stays_until_there_is_no_topology() {
    let mut observed = managed("ClusterUpgrading");
    observed.cluster = Arc::new(plan::plan(&observed).object);
    assert_eq!(condition(&observed, "RollingOut").0, ConditionStatus::True);
    assert_eq!(observed.cluster.status.conditions.state("TopologyReconciled").reason, "ClusterUpgrading");
    let status = &mut edit(&mut observed).status;
    status.workers.upgrade_plan = serde_json::from_value(json!([{"version": "v1.35.0"}])).unwrap();
    status.control_plane.upgrade_plan.clone_from(&status.workers.upgrade_plan);
    assert_eq!(plan::plan(&observed).object, *observed.cluster);

    edit(&mut observed).spec.topology = None;
    let status = plan::plan(&observed).object.status;
    assert_eq!(status.conditions.get("TopologyReconciled"), None);
    assert_eq!(status.deprecated.v1beta1.conditions.get("TopologyReconciled"), None);
}

#[test]
fn the_gates_of_a_class_serve_a_cluster_that_has_none() {
    let gates = |r#type: &str| serde_json::from_value(json!([{"conditionType": r#type}])).unwrap();
    let mut class = ClusterClass::default();
    class.spec.availability_gates = gates("ScalingUp");
    let mut observed = Observed { class: Ok(Some(Arc::new(class))), ..managed("ClusterUpgrading") };
    assert_eq!(condition(&observed, "Available").0, ConditionStatus::False);
    edit(&mut observed).spec.availability_gates = gates("InfrastructureReady");
    assert_eq!(condition(&observed, "Available").0, ConditionStatus::True);

    for (is_paused, expected) in [(false, ConditionStatus::Unknown), (true, ConditionStatus::True)] {
        let mut class = ClusterClass::default();
        class.spec.availability_gates = gates("AddOnsReady");
        if is_paused {
            class.metadata.set_annotation("cluster.x-k8s.io/paused", "");
        }
        let observed = Observed { class: Ok(Some(Arc::new(class))), ..managed("ClusterUpgrading") };
        assert_eq!(condition(&observed, "Available").0, expected);
    }

    let class = Err(Wait::new(WaitingFor::ReadableObject, "it does not decode"));
    assert_eq!(
        condition(&Observed { class, ..managed("ClusterUpgrading") }, "Available").0,
        ConditionStatus::Unknown
    );
}

#[test]
fn deletion_goes_in_order_and_confirms_each_stage_before_the_next() {
    let mut observed = running();
    edit(&mut observed).metadata.deletion_timestamp = Some(Time(now()));
    observed.pools = vec![pool(json!({}))];
    observed.machines =
        vec![machine("plane", json!({label::CONTROL_PLANE: ""})), machine("worker", json!({}))];
    let guarded = |finalizer: &str| json!({"finalizers": [format!("cluster.x-k8s.io/{finalizer}")]});
    observed.deployments = vec![group("web", guarded("machinedeployment"), json!({}))];
    observed.sets = vec![
        group("lone", guarded("machineset"), json!({})),
        group("web-1", controlled_by("MachineDeployment", "web"), json!({})),
    ];
    // The pool has no finalizer yet.
    assert_eq!(
        writes(&observed),
        [
            "delete MachineDeployment web",
            "delete MachineSet lone",
            "patch MachinePool pool",
            "delete Machine worker"
        ]
    );

    (observed.deployments, observed.sets, observed.pools) = Default::default();
    observed.machines.pop();
    assert_eq!(
        writes(&observed),
        [
            "confirm-none MachineDeployment",
            "confirm-none MachineSet",
            "confirm-none MachinePool",
            "delete Plane a"
        ]
    );

    observed.control_plane = absent("Plane");
    assert_eq!(writes(&observed)[3..], ["confirm-absent Plane a", "delete Machine plane"]);

    observed.machines.clear();
    assert_eq!(writes(&observed)[4..], ["confirm-none Machine", "delete Infra a"]);
    assert_eq!(plan::plan(&observed).object.metadata, observed.cluster.metadata);

    observed.infrastructure = absent("Infra");
    assert_eq!(writes(&observed)[5..], ["confirm-absent Infra a"]);
    let plan = plan::plan(&observed);
    assert_eq!((plan.object.metadata.finalizers, plan.outcome), (Some(Vec::new()), Outcome::Done));
}

#[test]
fn an_unreadable_control_plane_blocks_the_deletion_of_the_infrastructure() {
    let mut observed = running();
    edit(&mut observed).metadata.deletion_timestamp = Some(Time(now()));
    observed.control_plane = Some(ExternalLookup::Unusable(LookupError::unreadable("no CRD".to_owned())));
    assert_eq!(writes(&observed), [""; 0]);
    assert_eq!(condition(&observed, "Deleting").1, "WaitingForControlPlaneDeletion");
}

#[test]
fn an_external_object_with_a_finalizer_and_no_owner_is_adopted_before_it_is_deleted() {
    let restored = json!({"metadata": {"finalizers": ["example.com/teardown"]}});
    let control_plane = Some(ExternalLookup::example("Plane", Contract::V1Beta2, restored));
    let mut observed = Observed { control_plane, ..running() };
    edit(&mut observed).metadata.deletion_timestamp = Some(Time(now()));
    let mut writes = writes(&observed);
    writes.retain(|write| !write.starts_with("confirm"));
    assert_eq!(writes, ["patch Plane a", "delete Plane a"]);
}
