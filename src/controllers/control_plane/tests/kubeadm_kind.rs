//! Where a KubeadmControlPlane differs from a ControlPlane.

use capstan_api::names::{annotation, finalizer, label, secret};
use capstan_api::{ControlPlane, KubeadmControlPlane, Machine, MetaExt, Resource};
use serde_json::{Value, json};

use super::workload::KUBEADM_CONFIG;
use super::world::{CONTROL_PLANE, World};
use super::{changes, first_machine, supply_external_etcd};
use crate::fixtures::describe_legacy_conditions;

fn running(replicas: i32) -> World {
    let mut world = World::of_kind(KubeadmControlPlane::KIND, replicas);
    world.converge();
    world
}

/// Removes the record of each KubeadmConfig's origin, which those that Cluster API creates do not have.
fn forget_digests(world: &mut World) {
    for id in world.ids("KubeadmConfig") {
        world.patch(&id, json!({"metadata": {"annotations": {annotation::BOOTSTRAP_DIGEST: null}}}));
    }
}

fn controller(world: &World, id: &str) -> Value {
    let mut owners = world.objects[id]["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    owners.find(|owner| owner["controller"] == true).map_or(Value::Null, |owner| owner["kind"].clone())
}

#[test]
fn its_objects_have_the_names_and_shapes_that_cluster_api_expects() {
    let world = running(3);
    world.assert_finished(3);
    assert!(
        world.get::<ControlPlane>(CONTROL_PLANE).metadata.has_finalizer(finalizer::KUBEADM_CONTROL_PLANE)
    );
    let mut joiners = 0;
    for id in world.ids("Machine") {
        let (machine, config) = (world.get::<Machine>(&id), &world.objects[&World::object_ids(&id)[1]]);
        assert_eq!(Vec::from_iter(machine.metadata.annotations.unwrap().keys()), [annotation::KUBEADM_HOOK]);
        assert_eq!(machine.spec.readiness_gates[0].condition_type, "NodeKubeadmLabelsAndTaintsSet");
        assert!(config["metadata"]["annotations"][annotation::KUBEADM_HOOK].is_null());
        assert!(
            describe_legacy_conditions(&machine.status.deprecated.v1beta1.conditions)
                .starts_with("APIServerPodHealthy Con")
        );
        joiners += usize::from(config["spec"]["joinConfiguration"]["controlPlane"].is_object());
    }
    assert_eq!(joiners, 2);
    for id in world.ids("Secret") {
        assert_eq!(controller(&world, &id), "KubeadmControlPlane");
        assert!(world.objects[&id]["metadata"]["annotations"].is_null());
    }
}

#[test]
fn inherited_machines_are_compared_by_their_configs() {
    let mut world = running(3);
    forget_digests(&mut world);
    assert_eq!(world.converge(), [""; 0]);

    world.edit_spec(json!({"bootstrap": {"spec": {"joinConfiguration": {"skipPhases": ["a"]}}}}));
    let log = world.converge();
    assert_eq!(
        changes(&log).iter().filter(|verb| **verb == "add").count(),
        2,
        "the first Machine never joined"
    );
    world.assert_finished(3);
}

#[test]
fn a_webhook_that_alters_each_new_config_causes_no_rollout() {
    let mut world = running(1);
    world.patch(
        &World::object_ids(&first_machine(&world))[1],
        json!({"spec": {"preKubeadmCommands": ["added"]}}),
    );
    assert_eq!(world.converge(), [""; 0]);
}

#[test]
fn machines_and_secrets_that_were_made_without_it_are_adopted_but_a_users_secret_is_not() {
    let mut world = running(1);
    let machine = first_machine(&world);
    forget_digests(&mut world);
    world.patch(
        &machine,
        json!({"metadata": {"ownerReferences": null, "labels": {label::CONTROL_PLANE_NAME: null}}}),
    );
    let config = json!({
        "apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2", "kind": "KubeadmConfig", "name": "a", "uid": "a", "controller": true,
    });
    world.patch("Secret/demo-ca", json!({"metadata": {"ownerReferences": [config]}, "type": secret::TYPE}));
    world.patch("Secret/demo-sa", json!({"metadata": {"ownerReferences": null}, "type": "Opaque"}));

    assert_eq!(changes(&world.converge()), [""; 0]);
    world.assert_finished(1);
    let controllers = [&machine, "Secret/demo-ca", "Secret/demo-sa"].map(|id| controller(&world, id));
    assert_eq!(json!(controllers), json!(["KubeadmControlPlane", "KubeadmControlPlane", null]));
    assert_eq!(world.objects["Secret/demo-ca"]["metadata"]["ownerReferences"].as_array().unwrap().len(), 1);
}

#[test]
fn with_an_external_etcd_the_hook_is_set_and_released_all_the_same() {
    let mut world = World::of_kind(KubeadmControlPlane::KIND, 2);
    supply_external_etcd(&mut world);
    world.converge();
    assert!(
        world.all::<Machine>().iter().all(|it| it.metadata.annotation(annotation::KUBEADM_HOOK).is_some())
    );
    world.edit_spec(json!({"replicas": 1}));
    world.converge();
    world.assert_finished(1);
}

#[test]
fn a_node_needs_kubeadms_taint_only_if_its_config_asks_for_that() {
    let mut world = running(1);
    let machine = first_machine(&world);
    let state = |world: &mut World| {
        world.converge();
        world.get::<Machine>(&machine).status.conditions.state("NodeKubeadmLabelsAndTaintsSet").reason
    };
    assert_eq!(state(&mut world), "Set");
    world.host(&machine).is_untainted = true;
    assert_eq!(state(&mut world), "NotSet");
    let no_taints = json!({"spec": {"initConfiguration": {"nodeRegistration": {"taints": []}}}});
    world.patch(&World::object_ids(&machine)[1], no_taints);
    assert_eq!(state(&mut world), "Set");
}

#[test]
fn the_old_status_is_ready_before_any_node_is() {
    let mut world = running(1);
    let machine = first_machine(&world);
    let old = |world: &mut World| world.plan().object.status.deprecated.v1beta1;
    assert!(describe_legacy_conditions(&old(&mut world).conditions).contains("Ready:NotReady/Info Resized"));

    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"});
    world.patch(&machine, json!({"status": {"deprecated": {"v1beta1": {"conditions": [ready]}}}}));
    assert_eq!(old(&mut world).ready_replicas, Some(1));
    world.set_node(&machine, capstan_api::conditions::ConditionState::no("NodeNotReady"));
    let status = old(&mut world);
    assert_eq!(
        describe_legacy_conditions(&status.conditions),
        "Available CertificatesAvailable ControlPlaneComponentsHealthy EtcdClusterHealthy MachinesCreated \
         MachinesReady MachinesSpecUpToDate Ready Resized"
    );
    assert_eq!(
        [status.updated_replicas, status.ready_replicas, status.unavailable_replicas],
        [1, 0, 1].map(Some)
    );

    world.edit_spec(json!({"version": "v1.35.0"}));
    assert!(
        describe_legacy_conditions(&old(&mut world).conditions)
            .contains("Ready:RollingUpdateInProgress/Warning")
    );
}

#[test]
fn an_inherited_kubeadm_config_is_left_alone_until_a_rollout_and_then_follows_only_a_spec_that_has_settings()
{
    let mut world = running(1);
    world.patch(CONTROL_PLANE, json!({"metadata": {"annotations": {annotation::PREPARED_FOR: null}}}));
    let stored = &mut world.workload.objects.get_mut(KUBEADM_CONFIG).unwrap()["data"]["ClusterConfiguration"];
    *stored = format!("{}apiServer: {{certSANs: [edited]}}\n", stored.as_str().unwrap()).into();
    let edited = world.workload.configuration();
    world.edit_spec(json!({"replicas": 3}));
    world.converge();
    world.assert_finished(3);
    assert_eq!(world.workload.configuration(), edited);

    world.edit_spec(json!({"version": "v1.35.0", "bootstrap": {"spec": {"clusterConfiguration": null}}}));
    world.converge();
    let mut expected = edited;
    expected["kubernetesVersion"] = "v1.35.0".into();
    expected["featureGates"] = json!({"ControlPlaneKubeletLocalMode": true});
    assert_eq!(world.workload.configuration(), expected);

    world.edit_spec(
        json!({"bootstrap": {"spec": {"clusterConfiguration": {"imageRepository": "a.example"}}}}),
    );
    world.converge();
    assert!(world.workload.configuration().get("apiServer").is_none());
}

#[test]
fn settings_that_the_spec_leaves_to_the_cluster_are_kept_in_the_format_that_each_kubeadm_reads() {
    let mut world = World::of_kind(KubeadmControlPlane::KIND, 1);
    world.edit_spec(json!({"version": "v1.30.9", "bootstrap": {"spec": {"clusterConfiguration": null}}}));
    world.converge();
    let mut old = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta3", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.30.9",
        "apiServer": {"certSANs": ["a"], "extraArgs": {"b": "2", "a": "1"}, "timeoutForControlPlane": "4m0s"},
        "etcd": {"local": {"extraArgs": {"c": "3"}}},
        "scheduler": {},
    });
    world.workload.objects.get_mut(KUBEADM_CONFIG).unwrap()["data"]["ClusterConfiguration"] =
        old.to_string().into();
    world.edit_spec(json!({"version": "v1.31.0"}));
    world.settle();
    let flag = |name: &str, value: &str| json!({"name": name, "value": value});
    let new = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.31.0",
        "apiServer": {"certSANs": ["a"], "extraArgs": [flag("a", "1"), flag("b", "2")]},
        "etcd": {"local": {"extraArgs": [flag("c", "3")]}},
        "featureGates": {"ControlPlaneKubeletLocalMode": true},
        "scheduler": {},
    });
    assert_eq!(world.workload.configuration(), new);

    // No Machine of the new version has joined, so it can still be taken back.
    world.edit_spec(json!({"version": "v1.30.9"}));
    world.converge();
    old["apiServer"].as_object_mut().unwrap().remove("timeoutForControlPlane");
    old["featureGates"] = json!({});
    assert_eq!(world.workload.configuration(), old);
}
