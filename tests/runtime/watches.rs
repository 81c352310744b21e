//! Watches and lists of the management cluster, behind a proxy that ends or throttles them.
//!
//! The tests' etcd is too old for streaming lists, so most kinds are read in pages.

use std::time::{Duration, Instant};

use capstan_api::{CustomResourceDefinition, MetaExt, ObjectMeta, Resource};
use capstan_runtime::Precondition;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{InfraMachine, Reader};
use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};
use crate::workload::proxy::{Fault, Proxy};

const WATCH: &str = "/inframachines?watch=true&timeoutSeconds=55";
const STREAMING_LIST: &str = "sendInitialEvents=true";
const LIST: &str = "/inframachines?limit=";

/// The API server keeps no cache of Events, so it can stream them with any version of etcd.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Event {
    metadata: ObjectMeta,
}

capstan_api::resource!(Event, "", "v1", "events");

fn start() -> (Test, Proxy, Reader) {
    let test = Test::prepare("", &[]);
    let proxy = Proxy::for_manager(&test);
    let reader = Reader::of(&test);
    (test, proxy, reader)
}

/// Creates an Event that has its name as a label too, and lets the manager read it.
fn publish(test: &Test, name: &str) {
    test.apply(format!(
        "
        apiVersion: rbac.authorization.k8s.io/v1
        kind: Role
        metadata: {{name: events}}
        rules: [{{apiGroups: [''], resources: [events], verbs: [list, watch]}}]
        ---
        apiVersion: rbac.authorization.k8s.io/v1
        kind: RoleBinding
        metadata: {{name: events}}
        roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: Role, name: events}}
        subjects: [{{kind: ServiceAccount, name: capi-manager, namespace: $NAMESPACE}}]
        ---
        apiVersion: v1
        kind: Event
        metadata: {{name: {name}, labels: {{name: {name}}}}}
        involvedObject: {{namespace: $NAMESPACE}}
        "
    ));
    test.wait_until_allowed("capi-manager", "watch", "", "events");
}

#[test]
fn the_check_for_remaining_objects_is_streamed_and_waits_while_the_servers_cache_is_behind() {
    const BEHIND: &str = r#"{"type": "ERROR", "object": {"kind": "Status", "code": 504, "reason": "Timeout",
        "details": {"causes": [{"reason": "ResourceVersionTooLarge"}], "retryAfterSeconds": 1}}}"#;
    let (test, proxy, reader) = start();
    publish(&test, "left");
    let check = |value: &str| {
        let none = Precondition::none_labelled(&Event::KIND, &test.namespace, "name", value);
        reader.runtime.block_on(none.check(&reader.cache)).map_err(|error| error.to_string())
    };
    assert_eq!((check("left"), check("gone")), (Err("1 exist".to_owned()), Ok(())));
    proxy.fail_requests(Fault::Pretend(BEHIND), &[STREAMING_LIST]);
    assert_eq!(check("gone"), Err("the API server's cache is behind".to_owned()));
    proxy.fail_requests(Fault::Throttle(1), &[STREAMING_LIST]);
    assert!(check("gone").is_err());
    assert_eq!(proxy.requests(&["/events?", "limit="]), 0);

    proxy.fail_requests(Fault::Answer(422), &[STREAMING_LIST]);
    assert_eq!((check("left"), check("gone")), (Err("1 exist".to_owned()), Ok(())));
    test.finish();
}

#[test]
fn a_streaming_list_fills_a_cache_and_pages_do_if_it_is_refused_or_incomplete() {
    const UNCONFIRMED: &str = r#"{"type": "ADDED", "object": {"metadata": {"name": "part", "resourceVersion": "1"}}}
        {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "1"}}}"#;
    let cut_short = UNCONFIRMED.lines().next().unwrap();
    for fault in
        [None, Some(Fault::Answer(422)), Some(Fault::Pretend(UNCONFIRMED)), Some(Fault::Pretend(cut_short))]
    {
        let (test, proxy, reader) = start();
        let publish = |name| publish(&test, name);
        let cached = || {
            let events = reader.runtime.block_on(reader.view().all::<Event>()).unwrap();
            Vec::from_iter(events.iter().map(|event| event.metadata.name().to_owned())).join(" ")
        };
        publish("a");
        publish("b");
        let lists = usize::from(fault.is_some());
        if let Some(fault) = fault {
            proxy.fail_requests(fault, &[STREAMING_LIST]);
        }
        assert_eq!(cached(), "a b");
        publish("c");
        eventually(|| (cached() == "a b c").then_some(()).ok_or("the watch".to_owned()));
        assert_eq!((proxy.requests(&[STREAMING_LIST]), proxy.requests(&["/events?limit="])), (1, lists));
        test.finish();
    }
}

#[test]
fn a_watch_that_a_proxy_keeps_ending_is_renewed_without_back_off() {
    let (test, proxy, reader) = start();
    reader.sync::<InfraMachine>().unwrap();
    for ended in 1..=6 {
        std::thread::sleep(Duration::from_millis(700));
        proxy.close(|request| request.contains(WATCH));
        let closed_at = Instant::now();
        eventually(|| (proxy.requests(&[WATCH]) > ended).then_some(()).ok_or("a renewal".to_owned()));
        // A back-off would have reached 13 s by the last round.
        assert!(closed_at.elapsed() < Duration::from_secs(10), "round {ended}");
    }
    assert_eq!(proxy.requests(&[LIST]), 1);
    test.finish();
}

#[test]
fn a_cache_whose_watch_cannot_be_renewed_says_so_until_it_can() {
    for (fault, cause) in [(Fault::Pretend(""), "ended at once"), (Fault::Drop, "not been renewed")] {
        let (test, proxy, reader) = start();
        reader.sync::<InfraMachine>().unwrap();
        proxy.fail_requests(fault, &[WATCH]);
        proxy.close(|request| request.contains(WATCH));
        eventually(|| match reader.sync::<InfraMachine>() {
            Err(message) if message.contains(cause) => Ok(()),
            other => Err(format!("{cause:?}, not {other:?}")),
        });
        proxy.heal();
        proxy.close(|request| request.contains(WATCH));
        eventually(|| reader.sync::<InfraMachine>());
        test.finish();
    }
}

#[test]
fn a_throttled_list_waits_as_told_and_goes_on_from_its_page() {
    let (test, proxy, reader) = start();
    // CRDs come ten to a page, and a token is JSON in base64.
    proxy.fail_one_request(Fault::Throttle(2), &["/customresourcedefinitions?", "continue=ey"]);
    let started = Instant::now();
    eventually(|| reader.sync::<CustomResourceDefinition>());
    assert_eq!(proxy.requests(&["/customresourcedefinitions?limit=10 "]), 1);
    assert!(started.elapsed() >= Duration::from_secs(2));
    test.finish();
}

#[test]
fn a_list_that_the_server_cannot_finish_in_time_is_asked_for_in_smaller_pages() {
    let (test, proxy, reader) = start();
    proxy.fail_requests(Fault::Answer(504), &["/inframachines?limit=250 "]);
    eventually(|| reader.sync::<InfraMachine>());
    test.finish();
}

#[test]
fn a_throttled_watch_waits_as_told_and_costs_no_list() {
    let (test, proxy, reader) = start();
    proxy.fail_one_request(Fault::Throttle(2), &[WATCH]);
    let started = Instant::now();
    eventually(|| reader.sync::<InfraMachine>());
    assert_eq!(proxy.requests(&[LIST]), 1);
    assert!(started.elapsed() >= Duration::from_secs(2));
    test.finish();
}

#[test]
fn a_throttled_write_is_not_repeated_sooner_than_the_server_asks() {
    let mut test = Test::prepare("cluster", &[]);
    let proxy = Proxy::for_manager(&test);
    test.manager.start();
    proxy.fail_one_request(Fault::Throttle(3), &["PATCH ", "/clusters/demo/status"]);
    let started = Instant::now();
    apply_cluster(&test, "demo", json!({"paused": true}));
    test.wait_condition("Cluster/demo", "Paused", "True");
    assert!(started.elapsed() >= Duration::from_secs(3));
    test.finish();
}

#[test]
fn a_write_whose_connection_breaks_once_is_retried_and_logs_no_error() {
    const WRITE: &[&str] = &["PATCH ", "/clusters/demo"];
    let mut test = Test::prepare("cluster", &[]);
    let proxy = Proxy::for_manager(&test);
    test.manager.start();
    proxy.fail_one_request(Fault::Drop, WRITE);
    apply_cluster(&test, "demo", json!({"paused": false}));
    proxy.await_requests(1, WRITE);
    proxy.close(|request| request.contains(WRITE[0]));
    test.wait_condition("Cluster/demo", "Paused", "False");
    test.finish();
}
