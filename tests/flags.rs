//! `capstan run`'s flags, and how it starts.

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::fixtures::apply_cluster;
use crate::support::provider::reference;
use crate::support::{CAPSTAN, Test, eventually, management};

const FILTER: &str = "cluster.x-k8s.io/watch-filter";

fn refusal(flags: &[&str]) -> String {
    let mut command = Command::new(CAPSTAN);
    // With nowhere to connect to, a flag that is wrongly accepted shows as another message.
    command.arg("run").args(flags).env("KUBECONFIG", "/nonexistent").env_remove("KUBERNETES_SERVICE_HOST");
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_bad_flag_or_kubeconfig_gets_one_line_that_names_it() {
    for (flag, words) in [
        ("--leader-elct", "'--leader-elect'"),
        ("--kube-api-qps=0", "--kube-api-qps"),
        ("--machine-concurrency=0", "--machine-concurrency"),
        ("--controllers=machines", "no controller has this name"),
        ("--controllers=-machine", "'*,-name'"),
        ("--feature-gates=Teleport=true", "no feature gate has this name"),
        ("--skip-crd-migration-phases=Cleanup", "--skip-crd-migration-phases"),
        ("--skip-crd-migration-phases=", "found no usable kubeconfig"),
        ("--health-addr=9440", "host:port"),
        ("--core-lease=capi", "NAMESPACE/NAME"),
        ("--leader-elect-renew-deadline=20s", "must rise in that order"),
        ("--kubeconfig=/nonexistent/file", "reading /nonexistent/file: No such file"),
        ("--v=2", "found no usable kubeconfig"),
    ] {
        let said = refusal(&[flag]);
        assert!(said.lines().count() == 1 && said.contains(words), "{flag}: {said}");
    }
}

#[test]
fn a_switch_can_be_turned_off_after_the_chart_has_set_it() {
    for switch in ["--clusterctl-inventory", "--insecure-diagnostics", "--leader-elect"] {
        let said = refusal(&[switch, &format!("{switch}=false")]);
        assert!(said.contains("found no usable kubeconfig"), "{switch}: {said}");
    }
}

#[test]
fn upstreams_arguments_start_it_and_those_without_effect_are_named() {
    let gates = "--feature-gates=MachinePool=false,ClusterTopology=false,RuntimeSDK=true,PriorityQueue=true,";
    let flags = [
        gates,
        "--sync-period",
        "10m",
        "--contention-profiling",
        "--kube-api-qps=20",
        "--v=5",
        "--kube-api-burst=30",
    ];
    let test = Test::start_with("cluster,machinepool", &flags);
    let log = test.manager.log();
    let warnings = log.iter().filter(|line| line["level"] == "WARN");
    let named: Vec<&str> = warnings.filter_map(|line| line["message"].as_str()?.split(' ').next()).collect();
    assert_eq!(named, ["--sync-period", "--contention-profiling", "--feature-gates=PriorityQueue=true"]);
    test.finish();
}

#[test]
fn the_watch_filter_selects_clusters_and_their_unlabelled_parts() {
    let test = Test::start_with("cluster,machine", &["--watch-filter=blue"]);
    for (name, cluster, labels) in
        [("a", "blue", json!({})), ("b", "blue", json!({FILTER: "red"})), ("c", "plain", json!({}))]
    {
        let host = reference(&format!("InfraMachine/{name}"));
        test.apply(json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": name, "labels": labels},
            "spec": {"clusterName": cluster, "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": host},
        }));
    }
    test.provide("InfraCluster/blue", json!({}));
    test.provision("InfraCluster/blue");
    apply_cluster(&test, "blue", json!({"infrastructureRef": reference("InfraCluster/blue")}));
    apply_cluster(&test, "plain", json!({"paused": false}));
    test.patch("Cluster/blue", json!({"metadata": {"labels": {FILTER: "blue"}}}));

    test.wait_condition("Cluster/blue", "InfrastructureReady", "True");
    test.wait_field("Machine/a", "/status/phase", "Provisioning");
    test.settle();
    for ignored in ["Cluster/plain", "Machine/b", "Machine/c"] {
        assert_eq!(test.get(ignored)["status"], Value::Null, "{ignored}");
    }
    test.finish();
}

#[test]
fn an_api_server_that_is_down_at_start_is_waited_for_and_bad_credentials_are_not() {
    let mut test = Test::prepare("cluster", &[]);
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(&test.manager.kubeconfig).unwrap()).unwrap();
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    let real = cluster["server"].as_str().unwrap().trim_start_matches("https://").to_owned();
    // An address of its own, so that the port stays free while nothing listens.
    let free = TcpListener::bind(("127.63.0.1", 0)).unwrap().local_addr().unwrap();
    cluster["tls-server-name"] = real.split(':').next().into();
    cluster["server"] = format!("https://{free}").into();
    std::fs::write(&test.manager.kubeconfig, kubeconfig.to_string()).unwrap();

    test.manager.spawn();
    let is_waiting = || test.manager.log().iter().any(|line| line["message"] == "waiting for the API server");
    eventually(|| is_waiting().then_some(()).ok_or("a warning".to_owned()));
    assert_eq!((test.manager.get("/healthz").is_some(), test.manager.get("/readyz")), (true, None));

    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.spawn(async move {
        let listener = tokio::net::TcpListener::bind(free).await.unwrap();
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = tokio::net::TcpStream::connect(&real).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    apply_cluster(&test, "demo", json!({"paused": true}));
    test.wait_condition("Cluster/demo", "Paused", "True");

    kubeconfig["users"][0]["user"]["token"] = "wrong".into();
    let mut refused = test.manager.replica("refused");
    refused.kubeconfig = management().scratch.join(format!("{}-refused.kubeconfig", test.namespace));
    std::fs::write(&refused.kubeconfig, kubeconfig.to_string()).unwrap();
    refused.spawn();
    assert_eq!(refused.wait_for_exit().code(), Some(1));
    let log = refused.log();
    assert!(log.len() == 1 && log[0]["error"].to_string().contains("credentials"), "{log:?}");
    test.finish();
}
