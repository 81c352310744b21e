//! The ControlPlane controller, beside the controllers that it works with.

use capstan_api::names::{annotation, finalizer, label};
use capstan_api::pki::{self, Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::fixtures::boot;
use crate::support::provider::{GROUP, reference};
use crate::support::{Test, condition, eventually};

const CONTROL_PLANE: &str = "ControlPlane/demo";
const TEMPLATE: &str = "InfraMachineTemplate/small";

pub fn declare_control_plane(test: &Test, replicas: u32, bootstrap: Value) {
    test.apply(json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1alpha1",
        "kind": "ControlPlane",
        "metadata": {"name": "demo"},
        "spec": {
            "replicas": replicas,
            "version": "v1.34.3",
            "machineTemplate": {"spec": {"infrastructureRef": reference(TEMPLATE)}},
            "bootstrap": bootstrap,
        },
    }));
}

pub fn declare(test: &Test, replicas: u32, bootstrap: Value) {
    // Nothing listens on this port.
    test.provide("InfraCluster/demo", json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}}));
    declare_control_plane(test, replicas, bootstrap);
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Cluster",
        "metadata": {"name": "demo"},
        "spec": {
            "infrastructureRef": reference("InfraCluster/demo"),
            "controlPlaneRef": {"apiGroup": "controlplane.cluster.x-k8s.io", "kind": "ControlPlane", "name": "demo"},
        },
    }));
}

pub fn provide_template(test: &Test) {
    test.provide(TEMPLATE, json!({"template": {"spec": {"cpus": 2}}}));
}

#[track_caller]
fn wait_for_message(test: &Test, r#type: &str, words: &str) {
    test.wait(CONTROL_PLANE, |found| {
        condition(found, r#type)["message"].as_str().is_some_and(|text| text.contains(words))
    });
}

/// The name of the one Machine that has no host yet, once it has its parts.
pub fn next_machine(test: &Test) -> String {
    let name = eventually(|| {
        let new = test.list("Machine").into_iter().find(|machine| machine["spec"]["providerID"].is_null());
        Ok(new.ok_or("a new Machine")?["metadata"]["name"].as_str().unwrap().to_owned())
    });
    test.wait(&format!("InfraMachine/{name}"), |_| true);
    name
}

fn supply_ca(test: &Test, certificate: &str, key: &str) {
    let data = json!({"tls.crt": certificate, "tls.key": key});
    test.apply(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "demo-ca"}, "stringData": data}),
    );
}

#[test]
fn a_control_plane_grows_one_machine_at_a_time_survives_a_restore_and_leaves_nothing() {
    let mut test = Test::start("cluster,machine,controlplane");
    declare(&test, 3, json!({"apiGroup": GROUP, "kind": "BootstrapConfig", "spec": {"role": "server"}}));
    wait_for_message(&test, "ScalingUp", "Waiting for the Cluster's infrastructure");
    assert_eq!(test.names("Secret"), [""; 0]);
    let domains = ["a", "b", "c"].map(|name| json!({"name": name, "controlPlane": true}));
    test.patch_status("InfraCluster/demo", json!({"failureDomains": domains}));
    test.provision("InfraCluster/demo");
    wait_for_message(&test, "ScalingUp", "InfraMachineTemplate small does not exist");
    assert_eq!(test.names("Secret"), ["demo-ca", "demo-etcd", "demo-kubeconfig", "demo-proxy", "demo-sa"]);
    assert_eq!(test.names("Machine"), [""; 0]);

    provide_template(&test);
    for (count, domain) in (1..).zip(["a", "b", "c"]) {
        let name = next_machine(&test);
        boot(&test, &name);
        test.connect_workload("demo");
        test.wait_condition("Cluster/demo", "ControlPlaneInitialized", "True");
        assert_eq!(test.get(&format!("Machine/{name}"))["spec"]["failureDomain"], domain);
        assert_eq!(test.get(&format!("BootstrapConfig/{name}"))["spec"], json!({"role": "server"}));
        assert_eq!(test.names("Machine").len(), count);
        test.add_node(&name);
    }
    test.wait_field("Cluster/demo", "/status/controlPlane/availableReplicas", 3);
    test.wait_condition("Cluster/demo", "Available", "True");
    test.wait_condition("Cluster/demo", "ControlPlaneMachinesUpToDate", "True");

    // A kubelet that reports trouble is still reporting.
    for name in test.names("Machine") {
        test.set_node_ready(&format!("Node/{}", test.node_name(&name)), false);
    }
    let not_ready = test.wait_field(CONTROL_PLANE, "/status/readyReplicas", 0);
    assert_eq!(condition(&not_ready, "Available")["status"], "True");

    // What a restore loses: owners and every status that says the cluster is running.
    let (machines, ca) = (test.names("Machine"), test.get("Secret/demo-ca"));
    test.manager.kill();
    for object in machines.iter().map(|name| format!("Machine/{name}")).chain(["Secret/demo-sa".to_owned()]) {
        test.patch(&object, json!({"metadata": {"ownerReferences": null}}));
    }
    for object in machines
        .iter()
        .map(|name| format!("Machine/{name}"))
        .chain([CONTROL_PLANE, "Cluster/demo"].map(String::from))
    {
        test.patch_status(&object, Value::Null);
    }
    test.delete("Secret/demo-ca");
    test.manager.start();
    wait_for_message(&test, "CertificatesAvailable", "Secret demo-ca does not exist");
    test.wait_condition(CONTROL_PLANE, "Initialized", "True");
    let metadata = json!({"name": "demo-ca", "annotations": ca["metadata"]["annotations"]});
    test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": ca["data"]}));
    let uid = test.get(CONTROL_PLANE)["metadata"]["uid"].clone();
    for object in ["Secret/demo-ca", "Secret/demo-sa", &format!("Machine/{}", machines[2])] {
        test.wait_field(object, "/metadata/ownerReferences/0/uid", uid.clone());
    }
    test.wait_condition(CONTROL_PLANE, "Available", "True");

    let template =
        json!({"metadata": {"labels": {"team": "a"}}, "spec": {"deletion": {"nodeDrainTimeoutSeconds": 7}}});
    test.patch(CONTROL_PLANE, json!({"spec": {"machineTemplate": template}}));
    for name in &machines {
        test.wait_field(&format!("Machine/{name}"), "/spec/deletion/nodeDrainTimeoutSeconds", 7);
        test.wait_field(&format!("InfraMachine/{name}"), "/metadata/labels/team", "a");
        test.set_node_ready(&format!("Node/{}", test.node_name(name)), true);
    }
    test.wait_condition(CONTROL_PLANE, "Ready", "True");

    // Nothing says how this provider's hosts leave etcd, until the user does.
    test.patch(CONTROL_PLANE, json!({"spec": {"version": "v1.35.0", "replicas": 1}}));
    test.wait_condition(&format!("Machine/{}", machines[0]), "UpToDate", "False");
    wait_for_message(&test, "ScalingDown", annotation::UNMANAGED_ETCD);
    test.assert_quiet();
    assert_eq!(test.names("Machine"), machines);
    test.patch(CONTROL_PLANE, json!({"metadata": {"annotations": {annotation::UNMANAGED_ETCD: ""}}}));
    let successor = next_machine(&test);
    assert_eq!(test.names("Machine").len(), 2);
    boot(&test, &successor);
    test.add_node(&successor);
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    assert_eq!(test.names("Machine"), [successor]);

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    for kind in ["ControlPlane", "Machine", "InfraMachine", "BootstrapConfig", "Secret"] {
        assert_eq!(test.names(kind), [""; 0], "{kind}");
    }
    test.wait_gone(TEMPLATE);
    test.finish();
}

#[test]
fn a_users_unlabelled_ca_is_used_once_it_is_sound_and_is_never_touched() {
    let test = Test::start("cluster,machine,controlplane,kubeadmconfig");
    let ca =
        Authority::generate("own", Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now())
            .unwrap();
    supply_ca(&test, &ca.certificate, "junk");
    provide_template(&test);
    declare(&test, 1, json!({}));
    test.provision("InfraCluster/demo");
    wait_for_message(&test, "ScalingUp", "Secret demo-ca cannot be used: it holds no private key");
    assert_eq!(test.names("Secret"), ["demo-ca"]);

    supply_ca(&test, &ca.certificate, &ca.key);
    let supplied = test.get("Secret/demo-ca");
    let name = next_machine(&test);
    let machine = test.get(&format!("Machine/{name}"));
    let managers = machine["metadata"]["managedFields"].as_array().unwrap();
    let ours = managers.iter().find(|entry| entry["manager"] == "capstan-controlplane").unwrap();
    assert_eq!(ours["operation"], "Apply");
    assert!(ours["fieldsV1"]["f:metadata"]["f:finalizers"].to_string().contains(finalizer::MACHINE));
    let config = test.wait(&format!("KubeadmConfig/{name}"), |_| true);
    assert_eq!(config["metadata"]["ownerReferences"][0]["uid"], machine["metadata"]["uid"]);
    assert_eq!(config["metadata"]["labels"][label::CONTROL_PLANE_NAME], "demo");
    let kubeconfig = test.get("Secret/demo-kubeconfig")["data"]["value"].clone();
    let kubeconfig: k8s_openapi::ByteString = serde_json::from_value(kubeconfig).unwrap();
    let trusted = supplied["data"]["tls.crt"].as_str().unwrap();
    assert!(String::from_utf8(kubeconfig.0).unwrap().contains(trusted));

    // The Machine is left as a crash after its own write would leave it.
    let host = format!("InfraMachine/{name}");
    let first = test.get(&host)["metadata"]["uid"].clone();
    test.delete(&host);
    test.wait(&host, |found| found["metadata"]["uid"] != first);
    assert_eq!(test.names("Machine"), [name]);

    test.delete(CONTROL_PLANE);
    test.wait_gone(CONTROL_PLANE);
    test.delete("Cluster/demo");
    test.wait_count("Secret", 1);
    assert_eq!(test.get("Secret/demo-ca"), supplied);
    test.finish();
}

#[test]
fn a_kubeconfig_that_was_made_for_the_cluster_is_adopted_and_renewed_at_half_life() {
    let mut test = Test::prepare("cluster,controlplane", &[]);
    // Its half-life comes while the manager is running, with nothing else to wake it.
    let made = Timestamp::now() - SignedDuration::from_hours(365 * 12) + SignedDuration::from_secs(160);
    let ca = Authority::generate("own", Algorithm::EcdsaP256, SignedDuration::from_hours(24 * 3650), made)
        .unwrap();
    let server = "https://127.0.0.1:2";
    let old =
        pki::admin_kubeconfig("demo", server, &Authority::load(&ca).unwrap(), Algorithm::EcdsaP256, made)
            .unwrap();
    supply_ca(&test, &ca.certificate, &ca.key);
    test.write_kubeconfig("demo", &old);
    declare(&test, 1, json!({"apiGroup": GROUP, "kind": "BootstrapConfig"}));
    test.provision("InfraCluster/demo");
    let uid = test.get("Cluster/demo")["metadata"]["uid"].clone();
    let owner =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "demo", "uid": uid});
    test.patch("Secret/demo-kubeconfig", json!({"metadata": {"ownerReferences": [owner]}}));
    test.manager.start();

    let in_a_year = Timestamp::now() + SignedDuration::from_hours(364 * 24);
    test.wait(CONTROL_PLANE, |found| {
        let expiry = found["status"]["certificatesExpiry"]["kubeconfig"].as_str();
        expiry.is_some_and(|expiry| expiry.parse::<Timestamp>().unwrap() > in_a_year)
    });
    let secret = test.get("Secret/demo-kubeconfig");
    let renewed: k8s_openapi::ByteString = serde_json::from_value(secret["data"]["value"].clone()).unwrap();
    assert_eq!(pki::kubeconfig_server(&renewed.0).unwrap(), server);
    assert_eq!(secret["metadata"]["ownerReferences"][1]["kind"], "ControlPlane");
    test.finish();
}

#[test]
fn a_deleted_control_plane_waits_for_a_worker_and_its_keys_go_with_the_cluster() {
    let test = Test::start("cluster,machine,controlplane");
    provide_template(&test);
    declare(&test, 1, json!({"apiGroup": GROUP, "kind": "BootstrapConfig"}));
    test.provision("InfraCluster/demo");
    let name = next_machine(&test);
    boot(&test, &name);
    test.connect_workload("demo");
    test.add_node(&name);
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    test.provide("InfraMachine/worker", json!({}));
    let spec = json!({
        "clusterName": "demo",
        "bootstrap": {"dataSecretName": "data"},
        "infrastructureRef": reference("InfraMachine/worker"),
    });
    test.apply(json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": "worker"}, "spec": spec}));
    test.wait("Machine/worker", |worker| worker["metadata"]["finalizers"].is_array());
    let secrets = test.names("Secret");

    test.delete(CONTROL_PLANE);
    wait_for_message(&test, "Deleting", "Machine worker");
    test.settle();
    assert!(test.get(&format!("Machine/{name}"))["metadata"]["deletionTimestamp"].is_null());

    test.delete("Machine/worker");
    test.wait_gone(CONTROL_PLANE);
    test.settle();
    assert_eq!((test.names("Machine").len(), test.names("Secret")), (0, secrets));
    test.delete("Cluster/demo");
    test.wait_count("Secret", 0);
    test.finish();
}
