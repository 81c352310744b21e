//! What a control plane's status reports.

use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::{ControlPlane, Machine, SignedDuration};
use capstan_runtime::Outcome;
use capstan_runtime::telemetry::Scrape;
use capstan_workload::{Cause, Component, Outage};
use serde_json::json;

use super::world::{CONTROL_PLANE, TEMPLATE, World};
use super::{Change, assert_says, first_machine};
use crate::control_plane::observed::ApiServer;
use crate::shared::metrics;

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
        "certificatesExpiry": {
            "authorities": "2037-01-12T08:00:00Z", "kubeconfig": "2028-01-15T08:00:00Z", "machines": "2028-01-15T08:00:00Z",
        },
    });
    assert_eq!(status, expected);
    let types = |status: &str| {
        let matching =
            conditions.as_array().unwrap().iter().filter(|condition| condition["status"] == status);
        matching.map(|condition| condition["type"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    let good = "Available Ready Initialized CertificatesAvailable MachinesReady MachinesUpToDate";
    assert_eq!(types("True"), format!("{good} EtcdClusterHealthy ControlPlaneComponentsHealthy"));
    assert_eq!(types("False"), "RollingOut ScalingUp ScalingDown Remediating Deleting");
}

#[test]
fn initialized_needs_a_serving_api_server_but_no_node_and_then_latches() {
    let mut world = World::new(1);
    world.settle();
    world.api_server = ApiServer::Starting;
    world.settle();
    assert_says(&world, "Initialized", ConditionStatus::False, "first Machine's API server");
    assert!(world.plan().requeue_at < Some(world.now + HOUR));

    world.api_server = ApiServer::Serving;
    let mut abandoned = world.clone();
    abandoned.delete(&first_machine(&world));
    abandoned.settle();
    assert_says(&abandoned, "Initialized", ConditionStatus::False, "");

    world.settle();
    assert_says(&world, "Initialized", ConditionStatus::True, "");
    world.api_server = ApiServer::Unreachable;
    world.remove(&first_machine(&world));
    world.settle();
    assert_says(&world, "Initialized", ConditionStatus::True, "");
    assert_says(&world, "Available", ConditionStatus::False, "None has a Node");
}

#[test]
fn available_needs_quorum_and_no_network_plugin() {
    let mut world = World::running(3);
    world.ids("Machine").iter().for_each(|id| world.set_node(id, ConditionState::no("NodeNotReady")));
    let machines = world.ids("Machine");
    world.host(&machines[0]).is_dead = true;
    world.settle();
    assert_says(&world, "Available", ConditionStatus::True, "");
    assert_says(&world, "Ready", ConditionStatus::False, "readyReplicas: 0, not 3");

    world.host(&machines[1]).is_dead = true;
    world.workload.quorum_lost_at = Some(world.now);
    world.settle();
    world.now += SignedDuration::from_secs(15);
    assert_eq!(world.settle(), [""; 0]);
    assert_says(&world, "Available", ConditionStatus::Unknown, "lost quorum is a possible cause");
    assert_says(&world, "EtcdClusterHealthy", ConditionStatus::Unknown, "No etcd member answers");
}

#[test]
fn an_outage_changes_no_status_until_its_grace_is_over() {
    let mut world = World::running(3);
    let since = world.now;
    world.workload.outage =
        Some(Outage { cause: Cause::Unreachable, message: "No answer".to_owned(), since });
    assert_eq!(world.writes(), [""; 0]);

    world.now = world.plan().requeue_at.unwrap();
    world.settle();
    assert_eq!(world.now, since + SignedDuration::from_secs(50));
    assert_says(&world, "Available", ConditionStatus::Unknown, "lost quorum is a possible cause. No answer");
    assert_says(&world, "Ready", ConditionStatus::Unknown, "No answer");
    assert_says(&world, "ControlPlaneComponentsHealthy", ConditionStatus::True, "");

    world.now = world.plan().requeue_at.unwrap();
    world.settle();
    assert_says(&world, "ControlPlaneComponentsHealthy", ConditionStatus::Unknown, "No answer");

    // A restart of the manager does not change the status.
    world.workload.outage =
        Some(Outage { cause: Cause::Connecting, message: String::new(), since: world.now });
    assert_eq!(world.writes(), [""; 0]);
}

#[test]
fn each_machine_says_how_its_components_are() {
    let mut world = World::running(3);
    let [broken, dead, _] = world.ids("Machine").try_into().unwrap();
    world.host(&broken).broken = Some(Component::ControllerManager);
    world.host(&dead).is_dead = true;
    world.settle();
    let reasons = |id: &str| {
        let conditions = world.get::<Machine>(id).status.conditions;
        ["APIServerPod", "ControllerManagerPod", "SchedulerPod", "EtcdPod", "EtcdMember"]
            .map(|part| conditions.state(&format!("{part}Healthy")).reason)
    };
    assert_eq!(reasons(&broken), ["Running", "Failed", "Running", "Running", "Healthy"]);
    assert_eq!(reasons(&dead)[3..], ["InspectionFailed", "NotHealthy"]);
}

#[test]
fn a_machine_that_is_being_deleted_is_counted_but_never_ready() {
    let mut world = World::running(3);
    world.delete(&first_machine(&world));
    world.settle();
    let status = &world.objects[CONTROL_PLANE]["status"];
    let counters = ["replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"];
    assert_eq!(counters.map(|name| &status[name]), [3, 2, 2, 2]);
    assert_says(&world, "MachinesReady", ConditionStatus::False, "being deleted");
    assert_says(&world, "Ready", ConditionStatus::False, "readyReplicas: 2, not 3");
}

#[test]
fn a_machine_of_another_kind_is_outdated() {
    for (spec, words) in [
        (
            json!({"machineTemplate": {"spec": {"infrastructureRef": {"kind": "VmTemplate"}}}}),
            "has a Host.example.com",
        ),
        (json!({"bootstrap": {"kind": "TalosConfig"}}), "another kind"),
    ] {
        let mut world = World::running(1);
        world.edit_spec(spec);
        world.settle();
        assert_says(&world, "MachinesUpToDate", ConditionStatus::False, words);
        assert_eq!(world.objects[CONTROL_PLANE]["status"]["upToDateReplicas"], 0);
    }
}

#[test]
fn what_others_write_to_a_machine_or_its_objects_does_not_outdate_it() {
    let mut world = World::running(1);
    let id = first_machine(&world);
    let [host, config] = World::object_ids(&id);
    world.patch(
        &id,
        json!({"metadata": {"labels": {"a": "b"}}, "spec": {"deletion": {"nodeDeletionTimeoutSeconds": 10}}}),
    );
    world.patch(&host, json!({"metadata": {"annotations": null}, "spec": {"providerID": "a"}}));
    world.patch(
        &config,
        json!({"spec": {"joinConfiguration": {"discovery": {"bootstrapToken": {"token": "a"}}}}}),
    );
    assert_eq!(world.writes(), [""; 0]);

    world.uninstalled.push("Host");
    world.settle();
    assert_says(&world, "MachinesUpToDate", ConditionStatus::Unknown, "No CRD defines Host");
}

#[test]
fn what_would_stop_the_next_machine_is_said_before_one_is_needed() {
    let mut world = World::running(3);
    world.remove(TEMPLATE);
    assert_eq!(world.settle(), [""; 0]);
    assert_says(&world, "ScalingUp", ConditionStatus::False, "No Machine could be added. HostTemplate small");
    assert_says(&world, "Available", ConditionStatus::True, "");
}

#[test]
fn a_generated_kubeconfig_is_renewed_at_half_life_and_a_users_own_is_only_warned_of() {
    const KUBECONFIG: &str = "Secret/demo-kubeconfig";
    let cases: [(Change, bool); 3] = [
        (|_| {}, true),
        (
            |w| {
                let mut owners = w.objects[CONTROL_PLANE]["metadata"]["ownerReferences"].clone();
                owners[0]["controller"] = true.into();
                w.patch(KUBECONFIG, json!({"metadata": {"annotations": null, "ownerReferences": owners}}));
            },
            true,
        ),
        (|w| w.patch(KUBECONFIG, json!({"metadata": {"annotations": null, "ownerReferences": null}})), false),
    ];
    for (change, is_renewed) in cases {
        let mut world = World::running(1);
        change(&mut world);
        world.settle();
        let (before, born) = (world.objects[KUBECONFIG].clone(), world.now);
        world.now = world.plan().requeue_at.unwrap();
        assert_eq!(world.now.duration_since(born).as_hours() / 24, 182);
        assert_eq!(world.settle(), ["patch Secret demo-kubeconfig"][..usize::from(is_renewed)]);

        let expiry = world.get::<ControlPlane>(CONTROL_PLANE).status.certificates_expiry.kubeconfig.unwrap();
        assert_eq!(expiry.0, if is_renewed { world.now } else { born } + HOUR * 24 * 365);
        if is_renewed {
            let owners = &world.objects[KUBECONFIG]["metadata"]["ownerReferences"];
            assert_eq!((&owners[0]["kind"], &owners[1]), (&json!("ControlPlane"), &json!(null)));
        } else {
            assert_eq!(world.objects[KUBECONFIG], before);
            assert_says(&world, "CertificatesAvailable", ConditionStatus::True, "you have to renew it");
        }
    }
}

#[test]
fn an_expiry_that_cannot_be_read_is_reported() {
    let mut world = World::new(1);
    world.workload.hides_certificates = true;
    world.converge();
    assert_eq!(world.condition("CertificatesAvailable").message, "");
    world.now = world.plan().requeue_at.unwrap();
    world.settle();
    assert_says(&world, "CertificatesAvailable", ConditionStatus::True, "expiry is not known");
}

#[test]
fn the_first_of_the_machines_certificates_to_expire_is_a_metric() {
    let mut world = World::running(3);
    world.patch(
        &world.ids("Machine")[1],
        json!({"status": {"certificatesExpiryDate": "2027-06-01T00:00:00Z"}}),
    );
    let mut scrape = Scrape::default();
    metrics::machines(world.all().into_iter(), &mut scrape);
    let text = scrape.into_text();
    let series: Vec<&str> =
        text.lines().filter(|line| line.starts_with("capstan_cluster_certificate_")).collect();
    let labels = r#"cluster_namespace="default",cluster_name="demo",certificate="machines""#;
    assert_eq!(
        series,
        [format!("capstan_cluster_certificate_expiration_timestamp_seconds{{{labels}}} 1811808000")]
    );
}
