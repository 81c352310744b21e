//! Metrics, alerts and the dashboard under a real Prometheus, and the logs of a manager in trouble.

use std::collections::BTreeSet;
use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use capstan_api::pki::{self, Algorithm, Authority, Subject};
use capstan_api::{SignedDuration, Timestamp};
use regex::Regex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::extensions::Extension;
use crate::fights::rival::{RIVAL, Rival};
use crate::health_check::health_check;
use crate::machine_pool::{apply_pool, list, wait_for_size};
use crate::support::fixtures::{apply_cluster, hosted_cluster, workers};
use crate::support::provider::{reference, reported};
use crate::support::{METRICS_PORT, Process, Test, eventually, http_get, management, tool};

const ALERTS: &str = include_str!("../config/alerts.yaml");
const DASHBOARD: &str = include_str!("../config/dashboard.json");
const PROMETHEUS_PORT: u16 = 9090;
const DAY: SignedDuration = SignedDuration::from_hours(24);

/// Only a Cluster under a FleetPolicy or a RolloutPlan has these, so `tests/fleet/` checks them.
const OF_POLICIES: [&str; 5] = [
    "capstan_cluster_rollout_waiting",
    "capstan_cluster_expired_machines",
    "capstan_cluster_deletion_protected",
    "capstan_rollout_plan_halted",
    "capstan_rollout_plan_clusters",
];

struct Prometheus {
    address: Ipv4Addr,
    _process: Process,
    _dir: TempDir,
}

impl Prometheus {
    /// Loads the rules as they are, and a copy named `Hasty…` that fires without waiting.
    fn start(address: Ipv4Addr) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let hasty = ALERTS.replace("alert: Capstan", "alert: Hasty");
        let target =
            json!({"targets": [format!("{address}:{METRICS_PORT}")], "labels": {"namespace": "capi-system"}});
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["alerts.yaml", "hasty.yaml"],
            "scrape_configs": [{"job_name": "capstan", "honor_labels": true, "static_configs": [target]}],
        });
        fs::write(dir.path().join("prometheus.yml"), config.to_string()).unwrap();
        fs::write(dir.path().join("alerts.yaml"), ALERTS).unwrap();
        fs::write(
            dir.path().join("hasty.yaml"),
            &*Regex::new(" for: .*").unwrap().replace_all(&hasty, " for: 0s"),
        )
        .unwrap();
        let process = Process::spawn(
            Command::new(tool("prometheus"))
                .args(["--log.level=error", &format!("--web.listen-address={address}:{PROMETHEUS_PORT}")])
                .current_dir(&dir),
        );
        Self { address, _process: process, _dir: dir }
    }

    fn get(&self, path: &str) -> Value {
        let reply = eventually(|| {
            http_get((self.address, PROMETHEUS_PORT), &format!("/api/v1/{path}"))
                .ok_or(format!("an answer to {path}"))
        });
        serde_json::from_str::<Value>(&reply).unwrap()["data"].take()
    }

    /// Until the query selects something.
    fn wait(&self, query: &str) {
        let path =
            format!("query?query={}", form_urlencoded::byte_serialize(query.as_bytes()).collect::<String>());
        eventually(|| self.get(&path)["result"].get(0).map(drop).ok_or(query.to_owned()));
    }

    fn wait_for_alerts(&self, expected: &[&str]) {
        eventually(|| {
            let reply = self.get("alerts");
            let firing =
                reply["alerts"].as_array().unwrap().iter().filter(|alert| alert["state"] == "firing");
            let names =
                firing.map(|alert| alert["labels"]["alertname"].as_str().unwrap().replace("Hasty", ""));
            let names: BTreeSet<String> = names.collect();
            names.iter().eq(expected).then_some(()).ok_or(format!("alerts {expected:?}, not {names:?}"))
        });
    }
}

fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

fn authority(lifetime: SignedDuration) -> pki::KeyPair {
    Authority::generate("test", Algorithm::EcdsaP256, lifetime, Timestamp::now()).unwrap()
}

fn write_ca(test: &Test, lifetime: SignedDuration) {
    let data = json!({"tls.crt": authority(lifetime).certificate});
    test.apply(
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "demo-ca"}, "stringData": data}),
    );
}

/// Starts the manager with webhooks, and has one answer a request.
fn start_with_webhooks(test: &mut Test, dir: &TempDir) {
    let ca = authority(DAY * 365);
    let host = test.manager.address.to_string();
    let subject = Subject::Server { name: "hooks", hosts: &[&host] };
    let pair = Authority::load(&ca)
        .unwrap()
        .issue(subject, Algorithm::EcdsaP256, DAY * 90, Timestamp::now())
        .unwrap();
    let server = format!("https://{}:9443", test.manager.address);
    let kubeconfig = pki::kubeconfig("hooks", &server, &ca.certificate, "test", &pair);
    for (name, text) in
        [("tls.crt", &*pair.certificate), ("tls.key", &pair.key), ("config", &kubeconfig), ("review", "{}")]
    {
        fs::write(dir.path().join(name), text).unwrap();
    }
    test.manager.flags.retain(|flag| !flag.starts_with("--webhook-port"));
    test.manager.flags.push(format!("--webhook-host={}", test.manager.address));
    test.manager.flags.push(format!("--webhook-cert-dir={}", dir.path().display()));
    test.manager.start();
    let output = Command::new(management().bin_dir.join("kubectl"))
        .args([
            "--kubeconfig=config",
            "create",
            "--raw=/validate-cluster-x-k8s-io-v1beta2-cluster",
            "--filename=review",
        ])
        .current_dir(dir)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn run_cluster_with_workers(test: &Test) {
    let (config, group, host) = ("BootstrapConfig/config", "InfraMachinePool/group", "InfraMachine/a");
    hosted_cluster(test);
    test.patch("Cluster/demo", json!({"spec": {"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}}}));
    write_ca(test, DAY * 365);
    test.provide(config, json!({}));
    test.provision(config);
    test.provide(group, json!({}));
    test.patch_status(group, json!({"infrastructureMachineKind": "InfraMachine"}));
    apply_pool(test, "pool", 1, reference(config), reference(group));
    test.provide(host, json!({"providerID": test.provider_id("a")}));
    let labels = json!({"cluster.x-k8s.io/cluster-name": "demo", "cluster.x-k8s.io/pool-name": "pool"});
    test.patch(host, json!({"metadata": {"labels": labels}}));
    test.provision(host);
    test.add_node("a");
    list(test, group, true, &["a"]);
    wait_for_size(test, "MachinePool/pool", 1);
    test.apply(workers("MachineDeployment", 0, &test.worker_template("demo", "small")));
    test.wait_condition("MachineDeployment/workers", "Available", "True");
    test.apply(health_check(json!({"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": 0}}})));
    test.wait_field("MachineHealthCheck/check", "/status/currentHealthy", 1);
    test.wait_condition("Cluster/demo", "Available", "True");
}

fn assert_documented(exposition: &str) {
    let types = captures("# TYPE (.*)", exposition);
    let served: BTreeSet<String> =
        types.iter().map(|line| line.replace(" counter", "_total counter")).collect();
    let rows = include_str!("../docs/reference/metrics.md").lines().filter(|line| line.starts_with("| `"));
    let documented = rows.flat_map(|row| {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        captures("`(\\w+)`", cells[1]).into_iter().map(move |name| format!("{name} {}", cells[2]))
    });
    let documented: BTreeSet<String> = documented.filter(|it| !is_checked_elsewhere(it)).collect();
    assert_eq!(served.symmetric_difference(&documented).collect::<Vec<_>>(), [""; 0]);
}

fn is_checked_elsewhere(text: &str) -> bool {
    // `tests/sandbox/snapshots.rs` has the metrics of etcd snapshots, and `tests/chart/shards.rs` that of shards.
    text.contains("capstan_cluster_etcd_snapshot_") || text.contains("capstan_shard_") || is_of_policies(text)
}

fn is_of_policies(text: &str) -> bool {
    OF_POLICIES.iter().any(|name| text.contains(name))
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    let queries =
        panels.flat_map(|panel| panel["targets"].as_array().unwrap()).map(|it| it["expr"].as_str().unwrap());
    queries.map(|it| it.replace("$job", "capstan").replace("$__rate_interval", "1m")).collect()
}

/// The manager must have a RolloutPlan that is halted.
pub fn assert_panels_and_metrics_of_policies(test: &Test) {
    let prometheus = Prometheus::start(test.manager.address);
    dashboard_queries().iter().filter(|it| is_of_policies(it)).for_each(|query| prometheus.wait(query));
    for name in OF_POLICIES {
        prometheus.wait(name);
        assert!(include_str!("../docs/reference/metrics.md").contains(&format!("| `{name}` | gauge |")));
    }
    prometheus.wait(r#"ALERTS{alertname="HastyRolloutHalted",alertstate="firing"}"#);
}

#[test]
fn prometheus_follows_a_cluster_from_health_through_faults_to_deletion() {
    let mut test =
        Test::prepare("*,-controlplane,-kubeadmconfig", &["--leader-elect", "--remote-probe-interval=200ms"]);
    test.manager.flags.push(format!("--core-lease={}/core", test.namespace));
    let prometheus = Prometheus::start(test.manager.address);
    let certificates = tempfile::tempdir().unwrap();
    start_with_webhooks(&mut test, &certificates);
    run_cluster_with_workers(&test);
    for query in [
        &format!(
            r#"capi_cluster_status_phase{{namespace="{}",name="demo",phase="Provisioned"}} == 1"#,
            test.namespace
        ),
        r#"capstan_cluster_replicas{cluster_name="demo",role="worker",state="available"} == 1"#,
        r#"capstan_cluster_machines{cluster_name="demo",phase="Running"} == 1"#,
        r#"capstan_writes_total{kind="Cluster",result="skipped"} > 0"#,
        r#"rest_client_requests_total{method="PATCH",code="200"} > 0"#,
        r#"round((capstan_cluster_certificate_expiration_timestamp_seconds - time()) / 86400) == 365"#,
        "0 < time() - process_start_time_seconds < 600",
        "1e6 < process_resident_memory_bytes < 1e9",
    ] {
        prometheus.wait(query);
    }
    prometheus.wait_for_alerts(&[]);

    test.set_node_ready(&format!("Node/{}", test.node_name("a")), false);
    prometheus.wait_for_alerts(&["ClusterUnavailable", "RemediationHeld"]);
    test.set_node_ready(&format!("Node/{}", test.node_name("a")), true);
    prometheus.wait_for_alerts(&[]);

    // The server starts to keep managedFields once an apply has declared a field.
    let metadata = json!({"name": test.node_name("a"), "labels": {"tracked": "yes"}});
    test.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
    let rival = Rival::rewriting(&test, &format!("Node/{}", test.node_name("a")), |node| {
        node["metadata"]["annotations"]["cluster.x-k8s.io/cluster-name"] = "another".into();
    });
    prometheus
        .wait(&format!(r#"capstan_field_conflict{{cluster_name="demo",kind="Node",manager="{RIVAL}"}}"#));
    prometheus.wait_for_alerts(&["FieldConflict"]);

    // A kubeconfig that is about to expire, for a server that is not there.
    let signer = Authority::load(&authority(DAY * 365)).unwrap();
    let long_ago = Timestamp::now() - DAY * 360;
    let kubeconfig =
        pki::admin_kubeconfig("demo", "https://127.0.0.1:1", &signer, Algorithm::EcdsaP256, long_ago);
    test.write_kubeconfig("demo", &kubeconfig.unwrap());
    test.patch_status(
        "HostedControlPlane/demo",
        json!({"conditions": [reported("Available", "False", "Down", "")]}),
    );
    prometheus.wait_for_alerts(&[
        "ClusterCertificateExpiring",
        "ClusterUnavailable",
        "ClusterUnreachable",
        "FieldConflict",
    ]);
    prometheus
        .wait(r#"ALERTS{alertname="CapstanClusterUnreachable",alertstate="pending",cluster_name="demo"}"#);
    prometheus.wait(r#"capstan_waiting_objects{reason="WorkloadCluster"}"#);

    dashboard_queries()
        .iter()
        .filter(|it| !is_checked_elsewhere(it))
        .for_each(|query| prometheus.wait(query));
    let named = r"\b((?:capi|capstan|controller_runtime|workqueue|rest_client|process|leader_election)_\w+)";
    captures(named, &format!("{ALERTS}{DASHBOARD}"))
        .iter()
        .filter(|it| !is_checked_elsewhere(it))
        .for_each(|name| prometheus.wait(name));
    let groups = prometheus.get("rules")["groups"].take();
    let rules: Vec<&Value> =
        groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap()).collect();
    assert_eq!(rules.len(), 2 * ALERTS.matches("- alert:").count());
    assert!(rules.iter().all(|rule| rule["health"] == "ok"), "{rules:#?}");
    // Only a manager that has called an extension has the metrics of those calls.
    let of_calls = Extension::start(&test).discoverer.manager.get("/metrics").unwrap();
    assert_documented(&(of_calls + &test.manager.get("/metrics").unwrap()));

    drop(rival);
    test.connect_workload("demo");
    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    test.wait_gone("MachineHealthCheck/check");
    prometheus.wait(
        r#"absent({job="capstan",name="demo"} or {job="capstan",cluster_name="demo"}) and on () up == 1"#,
    );
    prometheus.wait_for_alerts(&[]);
    test.manager.terminate();
    prometheus.wait_for_alerts(&["Down"]);
    // Renewing a Lease is a write, so a leader never comes to rest.
    test.manager.flags.retain(|flag| flag != "--leader-elect");
    test.manager.start();
    test.finish();
}

#[test]
fn a_standby_publishes_no_clusters() {
    let mut test = Test::prepare("cluster", &["--leader-elect"]);
    test.manager.flags.push(format!("--core-lease={}/core", test.namespace));
    let held = json!({"holderIdentity": "another", "leaseDurationSeconds": 3600});
    test.apply(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "core"}, "spec": held}));
    apply_cluster(&test, "demo", json!({"paused": false}));
    test.manager.start();
    test.settle();
    let metrics = test.manager.get("/metrics").unwrap();
    assert!(metrics.contains(r#"leader_election_master_status{name="core"} 0"#), "{metrics}");
    assert!(!metrics.contains("demo") && !metrics.contains("capstan_cache_synced"), "{metrics}");
    test.finish();
}

#[test]
fn a_manager_publishes_only_the_clusters_that_its_filter_selects() {
    let test = Test::start_with("cluster", &["--watch-filter=blue"]);
    for name in ["theirs", "ours"] {
        apply_cluster(&test, name, json!({"paused": false}));
    }
    test.patch("Cluster/ours", json!({"metadata": {"labels": {"cluster.x-k8s.io/watch-filter": "blue"}}}));
    test.wait_condition("Cluster/ours", "Paused", "False");
    let metrics = test.manager.get("/metrics").unwrap();
    assert!(metrics.contains(r#"name="ours""#) && !metrics.contains("theirs"), "{metrics}");
    test.finish();
}

#[test]
fn many_objects_that_fail_alike_are_all_counted_and_few_are_logged() {
    let mut test = Test::prepare("machine", &[]);
    test.manager.flags.retain(|flag| flag != "--v=4");
    for number in 0..30 {
        let name = format!("m-{number}");
        let spec = json!({"clusterName": "demo", "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": reference("InfraMachine/a")});
        test.apply(json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": name}, "spec": spec}));
        // The API server accepts this time, but it is past the end of ours.
        test.patch_status(&format!("Machine/{name}"), json!({"lastUpdated": "9999-12-31T23:59:59Z"}));
    }
    test.manager.start();
    let wait_for_failing = |count: u32| {
        let series = format!("capstan_failing_objects{{controller=\"machine\"}} {count}\n");
        eventually(|| {
            test.manager.get("/metrics").unwrap().contains(&series).then_some(()).ok_or(series.clone())
        });
    };
    wait_for_failing(30);
    test.wait_count("Event", 30);
    let errors: Vec<Value> = test.manager.log().into_iter().filter(|line| line["level"] == "ERROR").collect();
    assert_eq!(errors.len(), 5, "{errors:#?}");
    for pass in errors.iter().map(|line| &line["span"]) {
        assert!(
            pass["controller"] == "machine" && pass["object"].is_string() && pass["reconcileID"].is_string()
        );
    }
    test.names("Machine").iter().for_each(|name| test.delete(&format!("Machine/{name}")));
    wait_for_failing(0);
    test.expect_error("does not decode");
    test.finish();
}

#[test]
fn every_alert_is_explained_and_is_seen_to_fire() {
    let fired = captures(r"- alertname: (.*)\n.*\n +exp_alerts:", include_str!("alerts.yaml"));
    assert_eq!(captures("- alert: (.*)", ALERTS), fired);
    assert_eq!(
        captures("- alert: (.*)", ALERTS),
        captures("\n## (.*)", include_str!("../docs/reference/alerts.md"))
    );
}
