//! What a reconcile may rely on, tested on `WorkloadClusters` itself.

use std::time::Duration;

use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{MetaExt, SignedDuration, Timestamp};
use capstan_controllers::shared::ClusterApiView;
use capstan_workload::etcd::{ProbeTargets, Timeouts};
use capstan_workload::{Connection, Outage};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::proxy::{Fault, Proxy};
use super::reader::Reader;
use super::{NODE_WATCH, PROBE};
use crate::support::{Test, eventually};

/// Cluster `demo` behind a proxy.
struct Bench {
    test: Test,
    proxy: Proxy,
    to_management: Proxy,
    reader: Reader,
}

impl Bench {
    fn start() -> Self {
        let test = Test::prepare("cluster", &[]);
        let (to_management, proxy) = (Proxy::for_manager(&test), Proxy::start(&test));
        let reader = Reader::start(&test, &proxy.route(&test.kubeconfig("first")));
        Self { test, proxy, to_management, reader }
    }

    fn is_ready(&self, connection: &Connection, host: &str) -> Result<bool, Outage> {
        Ok(self.reader.runtime.block_on(connection.node(&self.test.node_name(host)))?.unwrap().is_ready())
    }
}

#[test]
fn a_connection_gives_only_nodes_that_were_watched_without_a_gap() {
    let bench = Bench::start();
    let Bench { test, proxy, reader, .. } = &bench;
    let node = test.add_node("a");
    let first = reader.await_connection();

    test.write_kubeconfig("demo", &proxy.route(&test.kubeconfig("successor")));
    proxy.await_requests(1, &[NODE_WATCH]);
    proxy.await_requests(2, &[PROBE]);
    assert_eq!(reader.connect().unwrap().since(), first.since());
    assert_eq!(bench.is_ready(&first, "a"), Ok(true));

    proxy.fail_requests(Fault::Answer(500), &[PROBE]);
    eventually(|| reader.connect().err().ok_or("an outage".to_owned()));
    assert!(bench.is_ready(&first, "a").is_err());
    test.set_node_ready(&node, false);
    let healed_at = Timestamp::now();
    proxy.heal();
    let second = reader.await_connection();
    assert_eq!(bench.is_ready(&second, "a"), Ok(false));
    assert!(second.since() > healed_at);
    assert!(bench.is_ready(&first, "a").is_err());
    bench.test.finish();
}

#[test]
fn one_failed_probe_is_no_outage() {
    let bench = Bench::start();
    let first = bench.reader.await_connection();
    bench.proxy.fail_one_request(Fault::Answer(500), &[PROBE]);
    bench.proxy.await_requests(3, &[PROBE]);
    assert_eq!(bench.reader.await_connection().since(), first.since());
    bench.test.finish();
}

#[test]
fn a_deleted_cluster_takes_its_etcd_monitor_with_it_even_in_mid_dial() {
    let bench = Bench::start();
    let reader = &bench.reader;
    let tasks = || reader.runtime.metrics().num_alive_tasks();
    let close_idle_connections = || bench.to_management.close(|request| !request.contains("watch=true"));
    // These two watches are shared, and outlast any Cluster.
    reader.runtime.block_on(async {
        let (view, key) = (reader.view(), reader.cluster.metadata.key());
        view.cluster(&key).await.unwrap();
        view.metadata::<Secret>(&key).await.unwrap();
    });
    close_idle_connections();
    eventually(|| (bench.to_management.connections(&[]) == 2).then_some(()).ok_or("two watches".to_owned()));
    let tasks_at_start = tasks();

    reader.await_connection();
    let (lifetime, limit) = (SignedDuration::from_hours(1), Duration::from_secs(600));
    let authority = Authority::generate("etcd", Algorithm::EcdsaP256, lifetime, Timestamp::now()).unwrap();
    let inquiry =
        ProbeTargets { authority, nodes: vec!["a".to_owned()], ready: Vec::new(), is_urgent: false };
    bench.proxy.fail_requests(Fault::Drop, &["/portforward"]);
    reader.runtime.block_on(async {
        let timeouts = Timeouts { dial: limit, call: limit };
        reader.workloads.etcd(&reader.view(), &reader.cluster, inquiry, timeouts).unwrap_err();
    });
    eventually(|| (bench.proxy.connections(&["/portforward"]) == 1).then_some(()).ok_or("a dial".to_owned()));

    bench.test.delete("Cluster/demo");
    eventually(|| {
        close_idle_connections();
        match (bench.proxy.connections(&[]), tasks().saturating_sub(tasks_at_start)) {
            (0, 0) => Ok(()),
            left => Err(format!("the end of these connections and tasks: {left:?}")),
        }
    });
    bench.test.finish();
}

#[test]
fn a_port_forward_that_is_refused_is_repeated_with_the_new_token() {
    let bench = Bench::start();
    let Bench { test, proxy, reader, .. } = &bench;
    let connection = reader.await_connection();
    assert_eq!(bench.to_management.silence(&["/secrets?watch=true"]), 1);
    let successor = test.kubeconfig("successor");
    test.write_kubeconfig("demo", &proxy.route(&successor));
    proxy.fail_requests(Fault::Answer(401), &["/portforward"]);

    let pod =
        serde_json::from_value(json!({"metadata": {"namespace": test.namespace, "name": "absent"}})).unwrap();
    reader.runtime.block_on(connection.certificate_expiry(&pod, "")).unwrap_err();
    let with_successor = proxy.requests(&["/portforward", &super::token(&successor)]);
    assert_eq!((proxy.requests(&["/portforward"]), with_successor), (2, 1));
    bench.test.finish();
}
