//! KubeadmControlPlane, with its webhooks, on scripted hosts.

mod real_etcd;

use capstan_api::names::{annotation, finalizer};
use serde_json::{Value, json};

use crate::control_plane::{next_machine, provide_template};
use crate::plan::text_plan;
use crate::support::provider::reference;
use crate::support::webhooks::{enforce, prepare};
use crate::support::{Kubelets, Test, management};
use crate::take_over::{findings, hand_back, preflight};

const CONTROL_PLANE: &str = "KubeadmControlPlane/demo";

fn manifest(replicas: u32, verbosity: u32) -> Value {
    json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1beta2",
        "kind": "KubeadmControlPlane",
        "metadata": {"name": "demo"},
        "spec": {
            "replicas": replicas,
            "version": "v1.34.3",
            "machineTemplate": {"spec": {"infrastructureRef": reference("InfraMachineTemplate/small")}},
            "kubeadmConfigSpec": {"verbosity": verbosity, "clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}},
        },
    })
}

pub fn boot(test: &Test, kubelets: &Kubelets, name: &str) {
    test.wait(&format!("Machine/{name}"), |machine| {
        machine["spec"]["bootstrap"]["dataSecretName"].is_string()
    });
    let host = format!("InfraMachine/{name}");
    test.patch(&host, json!({"spec": {"providerID": kubelets.join(test, name, "v1.34.3")}}));
    test.provision(&host);
    test.wait_field(&format!("Machine/{name}"), "/spec/providerID", test.provider_id(name));
}

fn declare(test: &Test, replicas: u32) {
    provide_template(test);
    // Nothing listens on this port.
    test.provide("InfraCluster/demo", json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}}));
    test.provision("InfraCluster/demo");
    test.apply(manifest(replicas, 1));
    let control_plane =
        json!({"apiGroup": "controlplane.cluster.x-k8s.io", "kind": "KubeadmControlPlane", "name": "demo"});
    let spec = json!({"infrastructureRef": reference("InfraCluster/demo"), "controlPlaneRef": control_plane});
    test.apply(json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": "demo"}, "spec": spec}));
}

pub fn bring_up(test: &Test, replicas: u32) -> Kubelets {
    bring_up_with(test, replicas, |_| {})
}

fn bring_up_with(test: &Test, replicas: u32, configure: fn(&Kubelets)) -> Kubelets {
    declare(test, replicas);
    let founder = next_machine(test);
    let kubelets = Kubelets::start(test, "demo");
    configure(&kubelets);
    boot(test, &kubelets, &founder);
    test.connect_workload("demo");
    (1..replicas).for_each(|_| boot(test, &kubelets, &next_machine(test)));
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    kubelets
}

#[test]
fn it_is_built_inherited_previewed_scaled_and_deleted() {
    let mut test = prepare("cluster,machine,kubeadmconfig,kubeadmcontrolplane");
    enforce(&mut test);
    let kubelets = bring_up(&test, 3);
    let stored = test.get(CONTROL_PLANE);
    assert_eq!(stored["metadata"]["finalizers"], json!([finalizer::KUBEADM_CONTROL_PLANE]));
    assert_eq!(stored["spec"]["rollout"]["strategy"]["rollingUpdate"]["maxSurge"], 1);
    for machine in test.list("Machine") {
        let managers = machine["metadata"]["managedFields"].as_array().unwrap();
        let applied = managers.iter().find(|it| it["manager"] == "capi-kubeadmcontrolplane").unwrap();
        assert!(applied["fieldsV1"]["f:metadata"]["f:finalizers"].is_null(), "Cluster API would remove it");
        assert_eq!(machine["metadata"]["finalizers"], json!([finalizer::MACHINE]));
    }
    test.assert_quiet();

    // As a mutating webhook might have done. Only Cluster API would replace the Machine for it.
    let machines = test.names("Machine");
    let (config, altered) = (format!("KubeadmConfig/{}", machines[0]), json!({"spec": {"verbosity": 7}}));
    test.patch(&config, altered);
    let (code, said) = preflight(&test, &["--hand-back"]);
    assert!(
        code == 1 && said.contains(&format!("demo would replace Machine {} (spec.kube", machines[0])),
        "{said}"
    );
    assert_eq!(findings(&test), Vec::<Value>::new());
    test.patch(&config, json!({"spec": {"verbosity": 1}}));

    // As Cluster API would have left it.
    for name in &machines {
        let unrecorded = json!({"metadata": {"annotations": {annotation::BOOTSTRAP_DIGEST: null}}});
        test.patch(&format!("KubeadmConfig/{name}"), unrecorded);
    }
    hand_back(&mut test);
    assert_eq!(findings(&test), Vec::<Value>::new());
    let key = test.get("Secret/demo-proxy")["data"].take();
    test.patch("Secret/demo-proxy", json!({"data": {"tls.key": null}}));
    test.manager.start();
    test.wait_condition("Cluster/demo", "TakeOverHeld", "UnusableCertificate");
    test.apply(manifest(3, 2));
    test.wait_condition(CONTROL_PLANE, "RollingOut", "True");
    test.patch("Secret/demo-proxy", json!({"data": key}));
    test.wait_condition("Cluster/demo", "TakeOverHeld", "Rollout");
    test.settle();
    test.apply(manifest(3, 1));
    test.wait_condition("Cluster/demo", "TakeOverHeld", "NothingFound");
    let (code, said) = text_plan(&test, &manifest(3, 2));
    assert!(code == 1 && said.contains("3 Machines") && said.contains("spec.kubeadmConfigSpec"), "{said}");
    assert_eq!(test.names("Machine"), machines);

    let scale = |replicas: u32| {
        let (path, patch) =
            (test.path(&format!("{CONTROL_PLANE}/scale")), json!({"spec": {"replicas": replicas}}));
        management().request("PATCH", &path, "application/merge-patch+json", &patch)
    };
    assert!(scale(2).unwrap_err().1.contains("an even number of etcd members"));
    assert!(scale(0).unwrap_err().1.contains("must be 1 or more"));
    scale(1).unwrap();
    let kept = test.wait_count("Machine", 1).remove(0);
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    assert_eq!(json!(kubelets.members()), json!([kept["status"]["nodeRef"]["name"]]));

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    assert!(test.try_get("Secret/demo-ca").is_none());
    test.remove_nodes();
    test.finish();
}

#[test]
fn it_is_scaled_down_where_kubelets_speak_only_spdy_and_etcd_serves_no_read() {
    let test = Test::start("cluster,machine,kubeadmconfig,kubeadmcontrolplane");
    let kubelets = bring_up_with(&test, 3, Kubelets::imitate_dev_provider);
    test.apply(manifest(1, 1));
    let kept = test.wait_count("Machine", 1).remove(0);
    test.wait_condition(CONTROL_PLANE, "Ready", "True");
    assert_eq!(json!(kubelets.members()), json!([kept["status"]["nodeRef"]["name"]]));

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    test.remove_nodes();
    test.finish();
}

#[test]
fn a_machine_that_is_deleted_before_it_joins_is_kept_out_of_etcd() {
    let test = Test::start("cluster,machine,kubeadmconfig,kubeadmcontrolplane");
    let kubelets = bring_up(&test, 1);
    test.apply(manifest(3, 1));
    let late = format!("Machine/{}", next_machine(&test));
    test.wait(&late, |machine| machine["spec"]["bootstrap"]["dataSecretName"].is_string());
    test.delete(&late);
    test.wait_gone(&late);
    (0..2).for_each(|_| boot(&test, &kubelets, &next_machine(&test)));
    test.wait_field(CONTROL_PLANE, "/status/readyReplicas", 3);

    let log = json!(test.manager.log()).to_string();
    assert!(log.contains("add-placeholder EtcdMember"), "the late host could have joined");
    assert_eq!(kubelets.members().len(), 3);

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    test.remove_nodes();
    test.finish();
}
