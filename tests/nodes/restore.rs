//! All three control-plane hosts are lost, and one command brings the cluster back from a real S3 server.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use super::{BRIDGE, Demo, NEW, OLD};
use crate::support::s3::S3;
use crate::support::{Client, Process, Written, condition, eventually, output};

const WORKERS: &str = "MachineDeployment/workers";

struct Disaster {
    demo: Demo,
    snapshot: String,
    written: Written,
    /// The worker that is in the snapshot and still there, with the state of its Pod's container.
    kept: (String, String),
    /// The worker that joined after the snapshot.
    younger: String,
    _store: S3,
}

fn names(demo: &Demo, role: &str) -> Vec<String> {
    let machines =
        demo.test.list("Machine").into_iter().filter(|it| it["metadata"]["labels"][role].is_string());
    machines.map(|it| it["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

fn container(demo: &Demo) -> String {
    demo.kubectl("get pod app -o=jsonpath={..containerID},{..restartCount},{..running.startedAt}")
}

fn take_snapshot(demo: &Demo, store: &mut S3) -> String {
    store.start();
    store.apply_policy(&demo.test);
    demo.test.wait_condition("Cluster/demo", "EtcdSnapshotReady", "Stored");
    let listed: Value =
        serde_json::from_str(&output(&mut demo.capstan("etcd snapshots demo -o json"))).unwrap();
    listed["snapshots"][0]["name"].as_str().unwrap().to_owned()
}

fn strike(kind: &str, mut store: S3) -> Disaster {
    let demo = Demo::found(kind, OLD);
    let kept = names(&demo, label::DEPLOYMENT_NAME).remove(0);
    let on_worker = json!({"spec": {"nodeName": kept}});
    demo.kubectl(&format!("run app --image=registry.k8s.io/pause:3.10 --overrides={on_worker}"));
    demo.scale(&demo.control_plane, 3);
    demo.scale(WORKERS, 2);
    demo.converge("three members and two workers", |_| {});
    demo.kubectl("wait pod app --for=condition=Ready --timeout=2m");
    let unhealthy =
        ["False", "Unknown"].map(|status| json!({"type": "Ready", "status": status, "timeoutSeconds": 45}));
    demo.test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "all"},
        "spec": {
            "clusterName": "demo", "selector": {"matchLabels": {label::CLUSTER_NAME: "demo"}},
            "checks": {"unhealthyNodeConditions": unhealthy},
        },
    }));

    let client = Client::start(&demo.kubeconfig());
    std::thread::sleep(Duration::from_secs(15));
    let written = client.finish();
    let snapshot = take_snapshot(&demo, &mut store);

    demo.kubectl("create configmap after-the-snapshot");
    let other = || names(&demo, label::DEPLOYMENT_NAME).into_iter().find(|name| *name != kept).unwrap();
    let gone = format!("Machine/{}", other());
    demo.test.delete(&gone);
    demo.wait("a worker deleted", || demo.test.try_get(&gone).is_none());
    let younger = eventually(|| {
        names(&demo, label::DEPLOYMENT_NAME)
            .into_iter()
            .find(|name| *name != kept)
            .ok_or("a worker".to_owned())
    });
    demo.wait("its replacement", || {
        demo.test.get(&format!("Machine/{younger}"))["status"]["nodeRef"].is_object()
    });

    let kept = (kept, container(&demo));
    names(&demo, label::CONTROL_PLANE).iter().for_each(|name| demo.provider.lose(name));
    demo.wait("the loss noticed", || {
        condition(&demo.test.get("Cluster/demo"), "RemoteConnectionProbe")["status"] != "True"
    });
    Disaster { demo, snapshot, written, kept, younger, _store: store }
}

impl Disaster {
    /// With `kills`, the manager is killed whenever the request or the Machines have changed.
    fn restore(&mut self, kills: bool) {
        let (start, mut last, mut count) = (Instant::now(), Value::Null, 0);
        let mut command = self.demo.capstan(&format!("etcd restore demo --snapshot {} --yes", self.snapshot));
        let mut command = Process::spawn(&mut command);
        loop {
            let request = self.demo.test.list("EtcdRestore").pop().unwrap_or_default();
            let stage = &request["status"]["stage"];
            if ["Completed", "Failed"].iter().any(|it| stage == it) {
                break;
            }
            let now = json!([stage, self.demo.test.names("Machine")]);
            if std::mem::replace(&mut last, now) != last && kills {
                self.demo.test.manager.restart();
                count += 1;
            }
            self.demo.provider.assert_well();
            assert!(start.elapsed() < super::PATIENCE, "{request:#}");
            std::thread::sleep(Duration::from_millis(50));
        }
        assert!(command.wait_for_exit().success());
        println!("{}: restored after {:.0?}, with {count} kills", self.demo.control_plane, start.elapsed());
    }

    fn check(self) -> Demo {
        let Self { demo, written, kept: (worker, before), younger, .. } = self;
        demo.converge("whole again", |_| {});
        let stored = demo.kubectl("get configmaps -o=jsonpath={.items[*].metadata.name}");
        written.assert_all_among(&stored);
        assert!(!stored.contains("after-the-snapshot"));
        assert_eq!(container(&demo), before, "the worker's container was restarted");
        let workers = names(&demo, label::DEPLOYMENT_NAME);
        assert!(workers.contains(&worker) && !workers.contains(&younger), "{workers:?}");
        assert_eq!(
            demo.kubectl("get nodes -o=jsonpath={.items[*].metadata.name}"),
            demo.test.names("Machine").join(" ")
        );
        demo.kubectl("wait nodes --all --for=condition=Ready --timeout=1m");
        let addresses = demo.kubectl("get endpointslice kubernetes -o=jsonpath={..addresses[*]}");
        assert_eq!(addresses.split(' ').count(), 3, "{addresses}");
        let revision: u64 =
            demo.kubectl("create configmap new -o=jsonpath={.metadata.resourceVersion}").parse().unwrap();
        assert!(revision > 1_000_000_000);

        // The kubelet that lived through it must still follow the API server.
        demo.kubectl("delete pod app --timeout=1m");
        let history = output(&mut demo.capstan("history demo"));
        assert_eq!(
            (history.matches("EtcdRestore").count(), history.contains("Remediation")),
            (4, false),
            "{history}"
        );
        assert!(demo.test.names("Secret").iter().all(|name| !name.starts_with("etcd-restore")));
        demo.test.delete("EtcdSnapshotPolicy/all");
        demo
    }
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_kubeadm_control_plane_comes_back_with_its_data_and_its_workers() {
    let mut disaster = strike("KubeadmControlPlane", S3::at(BRIDGE));
    disaster.restore(false);
    disaster.check().finish();
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn a_control_plane_comes_back_at_the_next_version_over_tls_with_the_manager_killed_at_each_stage() {
    let mut disaster = strike("ControlPlane", S3::at(BRIDGE).with_tls());
    disaster.demo.test.patch(&disaster.demo.control_plane, json!({"spec": {"version": NEW}}));
    // The younger worker has to be replaced at the old version, which this check would hold back.
    let skip = json!({annotation::SKIP_PREFLIGHT_CHECKS: "KubeadmVersionSkew"});
    disaster.demo.test.patch(WORKERS, json!({"metadata": {"annotations": skip}}));
    disaster.restore(true);
    let demo = disaster.check();
    assert!(demo.kubectl("-n kube-system get daemonset/kube-proxy -o=jsonpath={..image}").ends_with(NEW));
    demo.finish();
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn the_bucket_and_the_key_alone_bring_a_cluster_back_at_a_new_endpoint() {
    let (lost, mut store) = (Demo::found("KubeadmControlPlane", NEW), S3::at(BRIDGE));
    lost.kubectl("create configmap before-the-snapshot");
    let (snapshot, ca) = (take_snapshot(&lost, &mut store), lost.test.get("Secret/demo-ca")["data"].take());
    lost.test.delete("Cluster/demo");
    lost.wait("deleted", || lost.test.try_get("Cluster/demo").is_none());
    eventually(|| match lost.test.names("Secret").iter().find(|name| name.starts_with("demo")) {
        Some(name) => Err(format!("the end of Secret {name}")),
        None => Ok(()),
    });
    lost.test.wait_gone("InfraMachineTemplate/demo");
    lost.test.wait_gone("KubeadmConfigTemplate/workers");
    let Demo { test, provider, .. } = lost;
    drop(provider);

    let demo = Demo::declare(test, "KubeadmControlPlane", NEW, Ipv4Addr::new(10, 77, 0, 254), true);
    println!(
        "{}",
        output(&mut demo.capstan(&format!("etcd restore demo --snapshot {snapshot} --no-wait --yes")))
    );
    demo.test.patch("Cluster/demo", json!({"spec": {"paused": false}}));
    demo.converge("restored, with a new worker", |_| {});
    demo.save_kubeconfig();
    demo.kubectl("get configmap before-the-snapshot");
    assert_eq!(demo.test.get("Secret/demo-ca")["data"], ca);
    demo.wait("completed", || demo.test.list("EtcdRestore")[0]["status"]["stage"] == "Completed");
    assert_eq!(
        demo.kubectl("get nodes -o=jsonpath={.items[*].metadata.name}"),
        demo.test.names("Machine").join(" ")
    );
    for log in demo.kube_proxy_logs() {
        assert!(log.contains("Caches are synced") && !log.contains("10.77.0.1:6443"), "{log}");
    }
    demo.test.delete("EtcdSnapshotPolicy/all");
    demo.finish();
}
