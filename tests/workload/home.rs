//! The Cluster in which the manager runs, when its endpoint cannot be reached from there.

use std::thread::sleep;
use std::time::Duration;

use capstan_api::names::label;
use capstan_workload::Cause;
use serde_json::{Value, json};

use super::reader::Reader;
use crate::support::provider::reference;
use crate::support::{Test, eventually};

/// For the management cluster's host, at a port where nothing listens.
fn kubeconfig(test: &Test, account: &str, cluster: Value) -> Value {
    let mut kubeconfig: Value = serde_json::from_str(&test.kubeconfig(account)).unwrap();
    let server = &mut kubeconfig["clusters"][0]["cluster"]["server"];
    *server = format!("{}:1", server.as_str().unwrap().rsplit_once(':').unwrap().0).into();
    json_patch::merge(&mut kubeconfig["clusters"][0]["cluster"], &cluster);
    kubeconfig
}

fn add_machine(test: &Test, host: &str) {
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine",
        "metadata": {"name": host, "labels": {label::CLUSTER_NAME: "demo"}},
        "spec": {
            "clusterName": "demo", "providerID": test.provider_id(host), "bootstrap": {"dataSecretName": "data"},
            "infrastructureRef": reference("InfraMachine/any"),
        },
    }));
}

#[track_caller]
fn assert_stays_unreachable(reader: &Reader) {
    let is_unreachable = || reader.connect().err().is_some_and(|outage| outage.cause == Cause::Unreachable);
    eventually(|| is_unreachable().then_some(()).ok_or("an outage".to_owned()));
    // Five probe intervals, in each of which it looks again.
    sleep(Duration::from_secs(1));
    assert!(is_unreachable());
}

#[test]
fn it_is_reached_at_the_in_cluster_address_once_a_machine_shows_which_it_is() {
    let test = Test::prepare("cluster", &[]);
    let node = test.add_node("a");
    add_machine(&test, "elsewhere");
    let reader = Reader::start(&test, &kubeconfig(&test, "first", json!({})).to_string()).at_home(&test);
    assert_stays_unreachable(&reader);

    add_machine(&test, "a");
    let connection = reader.await_connection();
    assert!(reader.runtime.block_on(connection.node(&test.node_name("a"))).unwrap().is_some());

    // New credentials go the same way, and are the only ones that are used there.
    let mut refused = kubeconfig(&test, "first", json!({}));
    refused["users"][0]["user"]["token"] = "expired".into();
    test.write_kubeconfig("demo", &refused.to_string());
    eventually(|| match reader.connect() {
        Err(outage) if outage.message.contains("refuses the kubeconfig's credentials") => Ok(()),
        _ => Err("the token to be refused".to_owned()),
    });
    test.write_kubeconfig("demo", &kubeconfig(&test, "second", json!({})).to_string());
    reader.await_connection();
    test.delete(&node);
    test.finish();
}

#[test]
fn a_kubeconfig_that_only_resembles_it_is_not_sent_there() {
    let test = Test::prepare("cluster", &[]);
    let node = test.add_node("a");
    add_machine(&test, "a");
    let mut without_credentials = kubeconfig(&test, "workload", json!({}));
    without_credentials["users"][0]["user"] = json!({});
    for kubeconfig in [
        without_credentials,
        kubeconfig(&test, "workload", json!({"server": "https://127.0.0.99:1"})),
        kubeconfig(&test, "workload", json!({"insecure-skip-tls-verify": true})),
    ] {
        assert_stays_unreachable(&Reader::start(&test, &kubeconfig.to_string()).at_home(&test));
    }
    test.delete(&node);
    test.finish();
}
