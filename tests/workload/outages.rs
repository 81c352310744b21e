//! Clusters that stop answering, for a moment or for long.

use serde_json::{Value, json};

use super::proxy::{Fault, Proxy};
use super::{
    FAST_PROBES, NODE_WATCH, PROBE, await_log, connect_demo, count_in_log, edited_kubeconfig,
    finish_with_default_timers, metric, node_lists,
};
use crate::machine::running_machine;
use crate::support::fixtures::apply_cluster;
use crate::support::{Test, condition, eventually};

/// Cluster `demo` behind a proxy, and the Node of its Machine `a`.
fn start(flags: &[&str]) -> (Test, Proxy, String) {
    let test = Test::start_with("cluster,machine", flags);
    let proxy = Proxy::start(&test);
    connect_demo(&test, &proxy.route(&test.kubeconfig("workload")));
    let node = running_machine(&test, "a");
    (test, proxy, node)
}

/// What an operator sees at the default verbosity.
fn visible_log(test: &Test) -> Vec<Value> {
    test.manager.log().into_iter().filter(|line| line["level"] != "DEBUG").collect()
}

fn connection_events(test: &Test, cluster: &str) -> Vec<Value> {
    let events = test.list("Event").into_iter().filter(|event| event["involvedObject"]["name"] == cluster);
    let reasons = events.map(|mut event| event["reason"].take());
    reasons.filter(|reason| reason.as_str().unwrap().starts_with("Connection")).collect()
}

#[test]
fn every_fault_gives_one_condition_one_event_and_one_line_each_way() {
    let test = Test::start_with(
        "cluster",
        &["--remote-probe-interval=500ms", "--remote-connection-grace-period=3s"],
    );
    let faults = [
        ("refusing", Fault::Refuse),
        ("hanging", Fault::HangInHandshake),
        ("dropping", Fault::Drop),
        ("throttling", Fault::Answer(429)),
        ("failing", Fault::Answer(500)),
    ];
    let (proxies, kubeconfig) = (faults.map(|_| Proxy::start(&test)), test.kubeconfig("workload"));
    let all_reach = |state: &str| {
        for (name, _) in faults {
            test.wait_condition(&format!("Cluster/{name}"), "RemoteConnectionProbe", state);
        }
    };
    for ((name, _), proxy) in faults.iter().zip(&proxies) {
        test.write_kubeconfig(name, &proxy.route(&kubeconfig));
        apply_cluster(&test, name, json!({"paused": false}));
    }
    all_reach("True");

    faults.iter().zip(&proxies).for_each(|((_, fault), proxy)| proxy.fail(*fault));
    all_reach("ProbeFailed");
    await_log(&test, "disconnected", faults.len());
    proxies.iter().for_each(Proxy::heal);
    all_reach("True");
    test.settle();
    for (name, _) in faults {
        let of_cluster = |line: &Value| line["span"]["cluster"] == format!("{}/{name}", test.namespace);
        let lines = visible_log(&test).into_iter().filter(of_cluster).map(|mut line| line["message"].take());
        assert_eq!(lines.collect::<Vec<_>>(), ["connected", "disconnected", "connected"], "{name}");
        assert_eq!(connection_events(&test, name), ["ConnectionLost", "ConnectionRestored"], "{name}");
    }
    finish_with_default_timers(test);
}

#[test]
fn status_stands_through_an_outage_and_a_restart_until_the_grace_period_ends() {
    let (mut test, proxy, node) = start(&[FAST_PROBES]);
    running_machine(&test, "b");
    test.settle();
    let (lines, writes) = (visible_log(&test).len(), test.writes());

    proxy.fail(Fault::Refuse);
    await_log(&test, "disconnected", 1);
    test.settle();
    assert_eq!(visible_log(&test).len(), lines + 1, "each Machine logs the outage");
    test.manager.restart();
    await_log(&test, "cannot connect", 1);
    test.settle();
    assert_eq!(test.writes(), writes);

    test.manager.flags.push("--remote-conditions-grace-period=1s".to_owned());
    test.manager.restart();
    for machine in ["Machine/a", "Machine/b"] {
        assert_eq!(test.wait_condition(machine, "NodeReady", "ConnectionDown")["status"], "Unknown");
    }
    test.set_node_ready(&node, false);
    proxy.heal();
    test.wait_condition("Machine/a", "NodeReady", "False");
    test.wait_condition("Machine/b", "NodeReady", "True");
    finish_with_default_timers(test);
}

#[test]
fn a_blip_costs_no_list_and_no_word_and_loses_no_change() {
    let (test, proxy, node) = start(&[]);
    test.settle();
    let lines = visible_log(&test).len();

    proxy.fail(Fault::Refuse);
    await_log(&test, "watch interrupted", 2);
    test.patch_status(&node, json!({"nodeInfo": {"osImage": "changed meanwhile"}}));
    proxy.heal();
    test.wait_field("Machine/a", "/status/nodeInfo/osImage", "changed meanwhile");
    test.settle();
    assert_eq!(visible_log(&test).split_off(lines), [] as [Value; 0]);
    assert_eq!((node_lists(&test), connection_events(&test, "demo").len()), (1, 0));
    test.finish();
}

#[test]
fn a_watch_that_dies_in_silence_is_resumed_while_probes_pass() {
    let (test, proxy, node) = start(&[FAST_PROBES]);
    eventually(|| (proxy.silence(&[NODE_WATCH]) > 0).then_some(()).ok_or("a watch".to_owned()));
    await_log(&test, "watch interrupted", 1);
    test.set_node_ready(&node, false);
    test.wait_condition("Machine/a", "NodeReady", "False");
    assert_eq!((node_lists(&test), count_in_log(&test, "disconnected")), (1, 0));
    test.finish();
}

#[test]
fn a_cluster_is_down_until_its_watch_works_and_listed_again_only_if_its_version_has_expired() {
    let (test, proxy, node) = start(&[FAST_PROBES]);
    proxy.fail_requests(Fault::Answer(500), &[NODE_WATCH]);
    proxy.close(|request| request.contains(NODE_WATCH));
    await_log(&test, "disconnected", 1);
    proxy.await_requests(2, &[PROBE]);
    assert_eq!((metric(&test, "capi_cluster_cache_connection_up"), node_lists(&test)), (0.0, 1));

    test.set_node_ready(&node, false);
    proxy.fail_requests(Fault::Answer(410), &[NODE_WATCH]);
    eventually(|| (node_lists(&test) > 1).then_some(()).ok_or("another list".to_owned()));
    assert_eq!(condition(&test.get("Machine/a"), "NodeReady")["status"], "True");
    proxy.heal();
    test.wait_condition("Machine/a", "NodeReady", "False");
    test.finish();
}

#[test]
fn a_cluster_whose_versions_have_gone_backwards_is_listed_again() {
    let (test, proxy, node) = start(&[]);
    let restored = Fault::Pretend(r#"{"metadata": {"resourceVersion": "1"}}"#);
    proxy.fail_requests(restored, &["/nodes?limit=1 "]);
    proxy.close(|request| request.contains(NODE_WATCH));
    await_log(&test, "resumed", 1);
    assert_eq!(node_lists(&test), 2);
    test.set_node_ready(&node, false);
    test.wait_condition("Machine/a", "NodeReady", "False");
    test.finish();
}

#[test]
fn a_list_without_an_end_is_given_up() {
    let test = Test::start_with("cluster", &["--clustercache-client-qps=100000"]);
    let proxy = Proxy::start(&test);
    // Each list that fails is followed by one with smaller pages, so no page size may get through.
    proxy.fail_requests(Fault::Pretend(r#"{"metadata": {"continue": "more"}}"#), &["/nodes?limit="]);
    test.write_kubeconfig("demo", &proxy.route(&test.kubeconfig("workload")));
    apply_cluster(&test, "demo", json!({"paused": false}));
    test.wait("Cluster/demo", |cluster| {
        condition(cluster, "RemoteConnectionProbe")["message"].to_string().contains("too large")
    });
    proxy.heal();
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
    test.finish();
}

#[test]
fn a_pass_that_a_cluster_keeps_past_its_time_limit_waits_and_does_not_fail() {
    let (test, proxy, node) = start(&["--reconcile-timeout=4s"]);
    proxy.fail_requests(Fault::Drop, &["PATCH /api/v1/nodes/"]);
    test.patch("Machine/a", json!({"metadata": {"labels": {"node-role.kubernetes.io/new": ""}}}));
    let is_logged = || json!(test.manager.log()).to_string().contains("kept the reconcile waiting");
    eventually(|| is_logged().then_some(()).ok_or("the pass to be cut short".to_owned()));
    proxy.heal();
    test.wait_field(&node, "/metadata/labels/node-role.kubernetes.io~1new", "");
    test.finish();
}

#[test]
fn a_time_out_in_the_management_cluster_is_not_blamed_on_a_workload_cluster_that_answered() {
    let mut test = Test::prepare("cluster,machine", &["--reconcile-timeout=4s"]);
    let to_management = Proxy::for_manager(&test);
    test.manager.start();
    connect_demo(&test, &test.kubeconfig("workload"));
    running_machine(&test, "a");
    test.settle();

    to_management.fail_one_request(Fault::Drop, &["PATCH ", "/machines/a/status"]);
    let labels = json!({"node-role.kubernetes.io/new": ""});
    test.patch("Machine/a", json!({"metadata": {"labels": labels}, "spec": {"minReadySeconds": 1}}));
    test.wait_field(
        "Machine/a",
        "/status/observedGeneration",
        test.get("Machine/a")["metadata"]["generation"].take(),
    );
    test.expect_error("took longer than");
    test.finish();
}

#[test]
fn a_wrong_certificate_is_reported_although_the_cluster_first_refused_connections() {
    let test = Test::start_with("cluster", &[FAST_PROBES]);
    let proxy = Proxy::start(&test);
    proxy.fail(Fault::Refuse);
    let routed: Value = serde_json::from_str(&proxy.route(&test.kubeconfig("workload"))).unwrap();
    let server = "/clusters/0/cluster/server";
    test.write_kubeconfig("demo", &edited_kubeconfig(&test, server, routed.pointer(server).unwrap().clone()));
    apply_cluster(&test, "demo", json!({"paused": false}));
    await_log(&test, "cannot connect", 1);

    proxy.heal();
    test.wait("Cluster/demo", |cluster| {
        condition(cluster, "RemoteConnectionProbe")["message"]
            .to_string()
            .contains("invalid peer certificate")
    });
    finish_with_default_timers(test);
}

#[test]
fn writes_that_hang_hold_no_worker_and_end_when_the_cluster_is_found_down() {
    const NODE_PATCH: &[&str] = &["PATCH /api/v1/nodes/"];
    let (test, proxy, node) = start(&[FAST_PROBES, "--machine-concurrency=1"]);
    let nodes = [node, running_machine(&test, "b"), running_machine(&test, "c")];
    test.settle();
    proxy.close(|request| request.contains(NODE_PATCH[0]));
    let await_hanging = |count: usize| {
        eventually(|| {
            (proxy.connections(NODE_PATCH) == count).then_some(()).ok_or(format!("{count} writes"))
        });
    };
    await_hanging(0);

    proxy.fail_requests(Fault::Drop, NODE_PATCH);
    for machine in ["Machine/a", "Machine/b", "Machine/c"] {
        test.patch(machine, json!({"metadata": {"labels": {"node-role.kubernetes.io/new": ""}}}));
    }
    await_hanging(nodes.len());
    proxy.fail(Fault::Answer(500));
    await_hanging(0);
    let log = json!(test.manager.log()).to_string();
    assert!(log.contains("the cluster cannot be reached") && !log.contains("no reply within"));

    proxy.heal();
    for node in &nodes {
        test.wait_field(node, "/metadata/labels/node-role.kubernetes.io~1new", "");
    }
    test.finish();
}

mod long {
    use std::time::Instant;

    use super::*;

    #[test]
    #[ignore = "waits for the default timers"]
    fn a_dead_watch_is_noticed_with_the_default_timers() {
        let (test, proxy, node) = start(&[]);
        // The worst case is a connection that dies just after its request was accepted.
        proxy.await_requests(1, &[NODE_WATCH]);
        test.set_node_ready(&node, false);
        test.wait_condition("Machine/a", "NodeReady", "False");
        assert_eq!(proxy.silence(&[NODE_WATCH]), 1);
        let died = Instant::now();
        test.set_node_ready(&node, true);
        test.wait_condition("Machine/a", "NodeReady", "True");
        println!("A change behind a dead watch arrived after {:.1?}", died.elapsed());
        assert_eq!(node_lists(&test), 1);
        test.finish();
    }
}
