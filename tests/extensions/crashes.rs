//! A manager that is killed after every write must still finish what it has begun.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::ensure;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use kube::client::Body;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::in_place::{
    DEPLOYMENT, add_files, assert_updated, files, is_rolled_out, running, running_control_plane,
};
use super::*;
use crate::simulator;
use crate::support::eventually;
use crate::topology::{bring_up, cluster, deployment, referent};

/// Stands between the manager and the API server, and lets one write through.
struct Proxy {
    client: kube::Client,
    is_cut: AtomicBool,
    /// The resource version that the last write left, by the object's UID. Writes take turns on this lock.
    versions: Mutex<HashMap<String, Value>>,
}

impl Proxy {
    /// An error breaks the connection. Statuses and events do not count, because no step depends on their order. Nor
    /// does a write that changes nothing.
    async fn forward(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> anyhow::Result<http::Response<Body>> {
        let (mut head, body) = request.into_parts();
        let (uri, body) = (head.uri.to_string(), body.collect().await?.to_bytes().to_vec());
        head.headers.remove(http::header::HOST);
        let request = http::Request::from_parts(head, body.into());
        if request.method() == http::Method::GET || uri.contains("/events") || uri.contains("dryRun") {
            return Ok(self.client.send(request).await?);
        }
        let mut versions = self.versions.lock().await;
        ensure!(!self.is_cut.load(Ordering::SeqCst));
        let (head, body) = self.client.send(request).await?.into_parts();
        let body = body.collect().await?.to_bytes();
        let metadata = serde_json::from_slice::<Value>(&body)?["metadata"].take();
        let version = metadata["resourceVersion"].clone();
        let is_change = versions.insert(metadata["uid"].to_string(), version.clone()) != Some(version);
        self.is_cut
            .store(head.status.is_success() && is_change && !uri.contains("/status"), Ordering::SeqCst);
        Ok(http::Response::from_parts(head, body.into()))
    }
}

/// Makes `edit` while the manager is down. Then runs the manager until `is_done`, and returns how often it was killed.
fn crash_after_each_write(
    test: &mut Test,
    edit: impl FnOnce(&Test),
    is_done: impl Fn(&Test) -> bool,
) -> usize {
    test.settle();
    test.manager.kill();
    edit(test);
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let client = runtime.block_on(simulator::connect(&test.manager.kubeconfig));
    let proxy = Arc::new(Proxy { client, is_cut: AtomicBool::new(false), versions: Mutex::default() });
    let mut manager = test.manager.replica("crashing");
    manager.connect_to(listener.local_addr().unwrap());
    let serving = proxy.clone();
    runtime.spawn(async move {
        loop {
            let (proxy, (stream, _)) = (serving.clone(), listener.accept().await.unwrap());
            stream.set_nodelay(true).unwrap();
            let service = hyper::service::service_fn(move |request| proxy.clone().forward(request));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service),
            );
        }
    });
    for crashes in 0..100 {
        manager.spawn();
        let is_finished = eventually(|| match proxy.is_cut.load(Ordering::SeqCst) {
            true => Ok(false),
            false => {
                is_done(test).then_some(true).ok_or_else(|| format!("a write after {:#?}", test.writes()))
            }
        });
        manager.kill();
        if is_finished {
            test.manager.start();
            return crashes;
        }
        proxy.is_cut.store(false, Ordering::SeqCst);
    }
    panic!("the manager goes on writing: {:#?}", test.writes());
}

#[test]
fn a_deployments_update_resumes_after_every_write() {
    let mut test = Test::start(in_place::CONTROLLERS);
    let extension = Extension::start(&test);
    let machines = running(&test, 2, 1);
    let crashes = crash_after_each_write(&mut test, add_files, |test| {
        let is_marked =
            |it: &&Value| it["metadata"]["annotations"].to_string().contains("update-in-progress");
        assert!(test.list("Machine").iter().filter(is_marked).count() <= 1, "maxUnavailable is 1");
        is_rolled_out(&test.get(DEPLOYMENT), 2)
    });
    assert!(crashes >= 20 && extension.calls("UpdateMachine").len() >= 2, "{crashes}");
    assert_eq!(test.names("Machine"), machines);
    assert_updated(&test, "BootstrapConfig");
    test.finish();
}

#[test]
fn a_control_planes_update_resumes_after_every_write() {
    let mut test = Test::start("cluster,machine,controlplane");
    running_control_plane(&test);
    let (_extension, machines) = (Extension::start(&test), test.names("Machine"));
    let rollout = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0}}});
    let edit = json!({"spec": {"rollout": rollout, "bootstrap": {"spec": {"files": files()}}}});
    let crashes = crash_after_each_write(
        &mut test,
        |test| _ = test.patch("ControlPlane/demo", edit),
        |test| is_rolled_out(&test.get("ControlPlane/demo"), 3),
    );
    assert!(crashes >= 24, "{crashes}");
    assert_eq!(test.names("Machine"), machines);
    assert_updated(&test, "BootstrapConfig");
    test.finish();
}

#[test]
fn an_upgrade_calls_each_hook_in_order_whichever_write_is_the_last() {
    let mut test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    test.apply(class(&test));
    let mut manifest = cluster(&["a"]);
    manifest["spec"]["topology"]["workers"]["machineDeployments"][0]["replicas"] = 0.into();
    test.apply(manifest);
    bring_up(&test, 0);
    let (control_plane, workers) = (referent(&test, "controlPlaneRef"), deployment(&test, "a"));
    let upgrade = |test: &Test| edit_topology(test, json!({"version": "v1.34.3"}));
    let crashes = crash_after_each_write(&mut test, upgrade, |test| {
        let stored = test.get(&control_plane);
        if stored["status"]["version"] != stored["spec"]["version"] {
            assert_eq!(extension.calls("AfterControlPlaneUpgrade").len(), 0);
            test.patch_status(&control_plane, json!({"version": stored["spec"]["version"]}));
        }
        let annotations = test.get(CLUSTER)["metadata"]["annotations"].to_string();
        !extension.calls("AfterClusterUpgrade").is_empty() && !annotations.contains("pending-hooks")
    });
    assert!(crashes >= 7, "{crashes}");
    assert_eq!(test.get(&workers)["spec"]["template"]["spec"]["version"], "v1.34.3");
    assert_eq!(
        extension.lifecycle_history()[2..],
        [
            "BeforeClusterUpgrade v1.33.0 v1.34.3",
            "BeforeControlPlaneUpgrade v1.33.0 v1.34.3",
            "AfterControlPlaneUpgrade v1.34.3",
            "BeforeWorkersUpgrade v1.33.0 v1.34.3",
            "AfterWorkersUpgrade v1.34.3",
            "AfterClusterUpgrade v1.34.3",
        ]
    );
    test.finish();
}
