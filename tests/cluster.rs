use capstan_api::Timestamp;
use capstan_api::pki::{CertificateSettings, Certificates};
use serde_json::json;

use crate::support::fixtures::apply_cluster;
use crate::support::provider::{crd, reference, reported};
use crate::support::{Test, management};

#[test]
fn a_cluster_comes_up_and_goes_down_in_order_under_either_contract() {
    let test = Test::start("cluster");
    for (name, contract) in [("new", ""), ("old", "Old")] {
        let [cluster, infrastructure, control_plane] = [
            "Cluster".to_owned(),
            format!("{contract}InfraCluster"),
            format!("{contract}HostedControlPlane"),
        ]
        .map(|kind| format!("{kind}/{name}"));
        let refs = json!({"infrastructureRef": reference(&infrastructure), "controlPlaneRef": reference(&control_plane)});
        apply_cluster(&test, name, refs);
        test.wait_condition(&cluster, "InfrastructureReady", "ObjectDoesNotExist");

        let endpoint = json!({"host": "127.0.0.1", "port": 6443});
        test.provide(&infrastructure, json!({"controlPlaneEndpoint": endpoint}));
        test.provide(&control_plane, json!({}));
        for provided in [&infrastructure, &control_plane] {
            test.wait_field(
                provided,
                "/metadata/ownerReferences/0/uid",
                test.get(&cluster)["metadata"]["uid"].clone(),
            );
            test.patch(provided, json!({"metadata": {"finalizers": ["example.com/provider"]}}));
            test.provision(provided);
        }
        test.connect_workload(name);
        test.wait_condition(&cluster, "Available", "True");
        let available = test.wait_field(&cluster, "/status/phase", "Provisioned");
        assert_eq!(available["spec"]["controlPlaneEndpoint"], endpoint);

        test.delete(&cluster);
        test.wait_condition(&cluster, "Deleting", "WaitingForControlPlaneDeletion");
        assert!(test.get(&infrastructure)["metadata"]["deletionTimestamp"].is_null());
        test.patch(&control_plane, json!({"metadata": {"finalizers": null}}));
        test.wait_condition(&cluster, "Deleting", "WaitingForInfrastructureDeletion");
        test.patch(&infrastructure, json!({"metadata": {"finalizers": null}}));
        test.wait_gone(&cluster);
    }
    test.finish();
}

#[test]
fn infrastructure_that_takes_its_time_is_waited_for_without_errors_or_polling() {
    // With these, anything that retried or polled would make many passes a second.
    let test = Test::start_with("cluster", &["--reconcile-max-backoff=50ms", "--remote-probe-interval=50ms"]);
    test.provide("InfraCluster/demo", json!({}));
    let booting = reported("Ready", "False", "BastionBooting", "the bastion is booting");
    test.patch_status("InfraCluster/demo", json!({"conditions": [booting]}));
    apply_cluster(&test, "demo", json!({"infrastructureRef": reference("InfraCluster/demo")}));

    let waiting = test.wait_condition("Cluster/demo", "InfrastructureReady", "BastionBooting");
    assert_eq!(waiting["message"], "the bastion is booting");
    let available = test.wait_condition("Cluster/demo", "Available", "False");
    assert!(available["message"].as_str().unwrap().contains("the bastion is booting"));
    test.settle();
    let metrics = test.manager.get("/metrics").unwrap();
    assert!(
        metrics.contains(r#"capstan_waits_total{controller="cluster",reason="Infrastructure"}"#),
        "{metrics}"
    );
    test.finish();
}

#[test]
fn a_provider_installed_late_just_works_and_its_absence_is_not_deletion() {
    let test = Test::start("cluster");
    apply_cluster(&test, "demo", json!({"infrastructureRef": reference("LateCluster/demo")}));
    apply_cluster(&test, "doomed", json!({"infrastructureRef": reference("LateCluster/doomed")}));
    test.wait_condition("Cluster/doomed", "InfrastructureReady", "ProviderNotInstalled");
    test.delete("Cluster/doomed");
    let held = test.wait_condition("Cluster/doomed", "Deleting", "WaitingForInfrastructureDeletion");
    assert!(held["message"].as_str().unwrap().contains("No CRD defines LateCluster"));

    management().install(&[crd("LateCluster")]);
    test.provide("LateCluster/demo", json!({}));
    test.provision("LateCluster/demo");
    test.wait_condition("Cluster/demo", "InfrastructureReady", "True");
    test.wait_gone("Cluster/doomed");
    test.finish();
}

#[test]
fn a_cluster_neither_uses_nor_deletes_anothers_infrastructure() {
    let test = Test::start("cluster");
    test.provide("InfraCluster/shared", json!({}));
    for (name, reason) in [("first", "NotReady"), ("copy", "OwnedByAnother")] {
        apply_cluster(&test, name, json!({"infrastructureRef": reference("InfraCluster/shared")}));
        test.wait_condition(&format!("Cluster/{name}"), "InfrastructureReady", reason);
    }
    test.delete("Cluster/copy");
    test.wait_gone("Cluster/copy");
    assert!(test.try_get("InfraCluster/shared").is_some());
    test.finish();
}

#[test]
fn without_a_control_plane_provider_the_kubeconfig_is_made_from_the_ca() {
    let test = Test::start("cluster");
    apply_cluster(&test, "demo", json!({"controlPlaneEndpoint": {"host": "::1", "port": 1}}));
    let cluster = capstan_api::Key::new(&test.namespace, "demo");
    let secrets = Certificates::read(&cluster, CertificateSettings::default(), [])
        .unwrap()
        .generate_missing(Timestamp::now());
    test.apply(json!(secrets.unwrap()[0]));
    test.wait_field("Secret/demo-kubeconfig", "/metadata/ownerReferences/0/kind", "Cluster");

    let print = |cluster: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_capstan"));
        command.args(["kubeconfig", cluster]).env("KUBECONFIG", &test.manager.kubeconfig).output().unwrap()
    };
    assert!(String::from_utf8(print("demo").stdout).unwrap().contains("https://[::1]:1"));
    let refusal = String::from_utf8(print("dmeo").stderr).unwrap();
    // Other tests' Clusters may be suggested after this namespace's own.
    assert_eq!(
        refusal.split([',', '?']).next().unwrap(),
        format!("error: there is no Cluster dmeo in namespace {}. Did you mean demo", test.namespace)
    );
    test.wait("Cluster/demo", |cluster| {
        crate::support::condition(cluster, "RemoteConnectionProbe")["message"]
            .to_string()
            .contains("not answer")
    });
    test.finish();
}

#[test]
fn a_broken_management_kubeconfig_is_not_quoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "users: [{name: a, user: {token: hunter2").unwrap();
    let path = format!("--kubeconfig={}", file.path().display());
    for flags in [&[][..], &["--context=a"], &[&path]] {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_capstan"));
        command.args(["kubeconfig", "demo"]).args(flags).env("KUBECONFIG", file.path());
        let complaint =
            String::from_utf8(command.env_remove("KUBERNETES_SERVICE_HOST").output().unwrap().stderr);
        let complaint = complaint.unwrap();
        assert!(complaint.contains("kubeconfig") && !complaint.contains("hunter2"), "{complaint}");
    }
}
