mod connection;
mod credentials;
mod fleet;
mod forward_proxies;
mod home;
mod multiplexing;
mod outages;
pub mod proxy;
mod reader;

use std::net::TcpListener;
use std::process::Command;

use serde_json::{Value, json};

use crate::machine::running_machine;
use crate::support::fixtures::{apply_cluster, hosted_cluster};
use crate::support::provider::reference;
use crate::support::{Test, condition, eventually, management, sum_of_series};

/// It also shortens a watch's term, to 4 s.
const FAST_PROBES: &str = "--remote-probe-interval=200ms";
// Words by which the proxy knows a request.
const PROBE: &str = "nodes?limit=1&timeout=";
const NODE_WATCH: &str = "/nodes?watch=true";

pub fn edited_kubeconfig(test: &Test, pointer: &str, value: Value) -> String {
    let mut kubeconfig: Value = serde_json::from_str(&test.kubeconfig("workload")).unwrap();
    *kubeconfig.pointer_mut(pointer).unwrap() = value;
    kubeconfig.to_string()
}

fn count_in_log(test: &Test, message: &str) -> usize {
    test.manager.log().iter().filter(|line| line["message"] == message).count()
}

#[track_caller]
fn await_log(test: &Test, message: &str, count: usize) {
    eventually(|| {
        (count_in_log(test, message) >= count).then_some(()).ok_or(format!("{count} of {message:?}"))
    });
}

fn node_lists(test: &Test) -> usize {
    test.manager.log().iter().filter(|line| line["message"] == "listed" && line["kind"] == "Node").count()
}

/// The sum of the series that start with `prefix`. There must be one.
fn metric(test: &Test, prefix: &str) -> f64 {
    sum_of_series(&test.manager.get("/metrics").unwrap(), prefix).expect(prefix)
}

fn token(kubeconfig: &str) -> String {
    let kubeconfig: Value = serde_json::from_str(kubeconfig).unwrap();
    kubeconfig["users"][0]["user"]["token"].as_str().unwrap().to_owned()
}

/// Cluster `demo`, with a hosted control plane, connected by this kubeconfig.
fn connect_demo(test: &Test, kubeconfig: &str) {
    test.provide("HostedControlPlane/demo", json!({}));
    test.provision("HostedControlPlane/demo");
    test.write_kubeconfig("demo", kubeconfig);
    apply_cluster(test, "demo", json!({"controlPlaneRef": reference("HostedControlPlane/demo")}));
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
}

/// Has the manager write to a Machine's Node.
fn label_node(test: &Test, machine: &str, node: &str, value: &str) {
    test.patch(
        &format!("Machine/{machine}"),
        json!({"metadata": {"labels": {"node-role.kubernetes.io/new": value}}}),
    );
    test.wait_field(node, "/metadata/labels/node-role.kubernetes.io~1new", value);
}

/// The API server remembers a good token for ten seconds.
fn await_revocation(test: &Test, kubeconfig: &str) {
    let path = management().scratch.join(format!("{}-revoked", test.namespace));
    std::fs::write(&path, kubeconfig).unwrap();
    eventually(|| {
        let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
        let reply = kubectl.args(["get", "--raw=/version"]).env("KUBECONFIG", &path).output().unwrap();
        (!reply.status.success()).then_some(()).ok_or("the token to be refused".to_owned())
    });
}

/// Reconnecting after the final restart may take longer than a shortened grace period.
fn finish_with_default_timers(mut test: Test) {
    test.manager.flags.retain(|flag| !flag.starts_with("--remote-"));
    test.finish();
}

#[test]
fn a_kubeconfig_that_would_run_a_program_is_refused_until_it_is_corrected() {
    let test = Test::start("cluster");
    let marker = management().scratch.join(format!("{}-ran", test.namespace));
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [marker]});
    let user = json!({"exec": exec, "token": "hunter2"});
    test.write_kubeconfig("demo", &edited_kubeconfig(&test, "/users/0/user", user));
    apply_cluster(&test, "demo", json!({"paused": false}));

    let refused = test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "KubeconfigRefused");
    assert!(refused["message"].as_str().unwrap().contains("exec plugin"));
    assert!(!marker.exists());
    assert!(
        !json!([test.manager.log(), test.list("Event"), test.list("Cluster")])
            .to_string()
            .contains("hunter2")
    );

    test.connect_workload("demo");
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
    test.finish();
}

#[test]
fn controllers_share_one_connection_which_outlives_its_token() {
    let test = Test::start("cluster,machine");
    let first = test.kubeconfig("first");
    test.write_kubeconfig("demo", &first);
    apply_cluster(&test, "demo", json!({"paused": false}));
    let node = running_machine(&test, "a");
    running_machine(&test, "b");

    test.write_kubeconfig("demo", &test.kubeconfig("successor"));
    test.delete("ServiceAccount/first");
    await_revocation(&test, &first);
    label_node(&test, "a", &node, "new");
    assert_eq!([count_in_log(&test, "connected"), count_in_log(&test, "disconnected")], [1, 0]);
    test.finish();
}

#[test]
fn an_outage_is_unknown_after_the_grace_period_and_ends_by_itself() {
    let flags = ["--remote-connection-grace-period=100ms", "--remote-conditions-grace-period=200ms"];
    let test = Test::start_with("cluster,machine", &flags);
    hosted_cluster(&test);
    running_machine(&test, "a");

    let nobody_listens = json!("https://127.0.0.1:1");
    test.write_kubeconfig("demo", &edited_kubeconfig(&test, "/clusters/0/cluster/server", nobody_listens));
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "ProbeFailed");
    test.wait_condition("Machine/a", "NodeHealthy", "ConnectionDown");
    assert_eq!(condition(&test.get("Machine/a"), "Ready")["status"], "Unknown");

    test.connect_workload("demo");
    test.wait_condition("Machine/a", "Ready", "True");
    test.wait_condition("Cluster/demo", "Available", "True");
    finish_with_default_timers(test);
}

#[test]
fn a_cluster_that_hangs_holds_no_worker() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let test = Test::start_with("cluster", &["--cluster-concurrency=1", "--reconcile-timeout=9s"]);
    let server = json!(format!("https://{}", silent.local_addr().unwrap()));
    test.write_kubeconfig("hung", &edited_kubeconfig(&test, "/clusters/0/cluster/server", server));
    apply_cluster(&test, "hung", json!({"paused": false}));
    let _unanswered = silent.accept().unwrap();

    hosted_cluster(&test);
    test.wait_condition("Cluster/demo", "Available", "True");
    test.delete("Cluster/hung");
    test.wait_gone("Cluster/hung");
    test.finish();
}

#[test]
fn a_cluster_that_forbids_its_nodes_is_tried_with_back_off() {
    let test = Test::start("cluster");
    test.write_kubeconfig("demo", &edited_kubeconfig(&test, "/users/0/user", json!({})));
    apply_cluster(&test, "demo", json!({"paused": false}));
    test.wait("Cluster/demo", |cluster| {
        condition(cluster, "RemoteConnectionProbe")["message"].to_string().contains("forbidden")
    });
    // A manager that retried at once would never come to rest.
    test.finish();
}
