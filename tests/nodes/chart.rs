//! The chart with its default values, on real nodes.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::machine::EXTRA_IMAGE;
use super::{Demo, NEW, SCRIPTS};
use crate::support::{CAPSTAN, management, output, tool};

pub const REPOSITORY: &str = "example.com/capstan";

/// What the Dockerfile makes of this build's binary.
pub fn add_image() {
    let dockerfile = include_str!("../../Dockerfile").replace("\\\n", "");
    let last = |word: &str| dockerfile.lines().rev().find_map(|line| line.strip_prefix(word)).unwrap();
    let context = tempfile::tempdir().unwrap();
    fs::create_dir_all(context.path().join("target/release")).unwrap();
    fs::copy(CAPSTAN, context.path().join("target/release/capstan")).unwrap();
    output(Command::new("sh").args(["-c", last("RUN ")]).current_dir(&context));
    let list = |word: &str| serde_json::from_str::<Value>(last(word)).unwrap();
    let config = json!({"User": last("USER "), "Entrypoint": list("ENTRYPOINT "), "Cmd": list("CMD ")});
    let mut pack = Command::new(format!("{SCRIPTS}/pack.sh"));
    pack.arg(format!("{REPOSITORY}:{}", env!("CARGO_PKG_VERSION")))
        .arg(Path::new(EXTRA_IMAGE).parent().unwrap())
        .arg(config.to_string());
    output(pack.arg(context.path().join("root")));
}

fn create_cluster(demo: &Demo, pod_range: &str) -> Result<(), String> {
    let cluster = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": "inner"},
        "spec": {
            "clusterNetwork": {"pods": {"cidrBlocks": [pod_range]}},
            "controlPlaneRef": {"apiGroup": "controlplane.cluster.x-k8s.io", "kind": "KubeadmControlPlane", "name": "a"},
        },
    });
    let file = management().scratch.join("inner.json");
    fs::write(&file, cluster.to_string()).unwrap();
    let reply = demo.command(management().bin_dir.join("kubectl"), "create -f").arg(file).output().unwrap();
    reply.status.success().then_some(()).ok_or_else(|| String::from_utf8(reply.stderr).unwrap())
}

#[test]
#[ignore = "needs root and Debian's packages"]
fn the_managers_pods_serve_their_webhooks_and_metrics_and_reconcile_a_cluster() {
    add_image();
    let demo = Demo::found("KubeadmControlPlane", NEW);
    fs::remove_file(EXTRA_IMAGE).unwrap();
    demo.kubectl("create namespace capi-system");
    demo.kubectl("label namespace capi-system pod-security.kubernetes.io/enforce=restricted");
    let install =
        format!("install capstan charts/capstan -n capi-system --set=image.repository={REPOSITORY} --wait");
    output(&mut demo.command(tool("helm"), &install));
    assert_eq!(demo.kubectl("-n capi-system get pods -o=jsonpath={..ready}"), "true true");

    demo.wait("a refusal", || create_cluster(&demo, "not a range").unwrap_err().contains("cidrBlocks"));
    create_cluster(&demo, "10.1.0.0/16").unwrap();
    demo.kubectl("wait cluster/inner --for=condition=ControlPlaneInitialized=false --timeout=2m");
    let old = demo
        .kubectl("get clusters.v1beta1.cluster.x-k8s.io inner -o=jsonpath={.spec.controlPlaneRef.namespace}");
    assert_eq!(old, "default");

    demo.kubectl("create clusterrole scraper --verb=get --non-resource-url=/metrics");
    demo.kubectl("create clusterrolebinding scraper --clusterrole=scraper --serviceaccount=default:default");
    let token = demo.kubectl("create token default");
    let scrape = |address: &str| {
        let flags =
            format!("--kubeconfig=/dev/null --server=https://{address}:8443 --insecure-skip-tls-verify");
        demo.kubectl(&format!("{flags} --token={} get --raw /metrics", token.trim()))
    };
    let addresses = demo.kubectl("-n capi-system get pods -o=jsonpath={.items[*].status.podIP}");
    let metrics: String = addresses.split(' ').map(scrape).collect();
    assert!(metrics.contains(r#"controller_runtime_reconcile_total{controller="cluster""#), "{metrics}");

    // A rolling restart must leave the webhooks served at every moment.
    demo.kubectl("-n capi-system rollout restart deployment/capi-controller-manager");
    demo.wait("restarted", || {
        let refusal = create_cluster(&demo, "not a range").unwrap_err();
        assert!(refusal.contains("cidrBlocks"), "{refusal}");
        let now = demo.kubectl("-n capi-system get pods -o=jsonpath={.items[*].status.podIP}");
        addresses.split(' ').all(|old| !now.split(' ').any(|it| it == old))
    });
    demo.kubectl("delete cluster/inner --timeout=2m");
    let log = demo.kubectl("-n capi-system logs --selector=control-plane=controller-manager --tail=-1");
    assert!(log.contains("started") && !log.contains("ERROR"), "{log}");
    assert_eq!(demo.kubectl("-n capi-system get pods -o=jsonpath={..restartCount}"), "0 0");
    demo.finish();
}
