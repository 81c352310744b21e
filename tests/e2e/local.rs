//! The specs that need a real workload cluster, on the sandbox's Local provider.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use capstan_api::names::annotation::PAUSED;
use serde_json::{Value, json};

use super::suite::Suite;
use super::templates;
use crate::interop::site::Site;
use crate::interop::{given, items, repository, text};
use crate::support::{CAPSTAN, Management, output};

const API_VERSION: &str = "infrastructure.cluster.x-k8s.io/v1alpha1";
const TEMPLATES: [&str; 7] = [
    "cluster-template-kcp-adoption",
    "cluster-template-kcp-pre-drain",
    "cluster-template-kcp-remediation",
    "cluster-template-machine-pool",
    "cluster-template-md-remediation",
    "cluster-template-topology",
    "clusterclass-quick-start",
];

static SUITE: LazyLock<Suite> = LazyLock::new(|| {
    let cluster = Arc::new(Management::bare());
    let site = Site { configuration: repository::upstream(&cluster), token_flags: Vec::new(), cluster };
    let up = ["sandbox", "up", "--no-example", "--dir"];
    output(std::process::Command::new(CAPSTAN).args(up).arg(site.cluster.scratch.join("sandbox")));
    publish_templates(&site, &repository::add(&site.configuration, "infrastructure-local", "", "v1beta2"));
    describe_installation(&site);
    // The versions that the sandbox has.
    let variables = json!({
        "KUBERNETES_VERSION": "v1.34.3",
        "KUBERNETES_VERSION_UPGRADE_FROM": "v1.33.4",
        "KUBERNETES_VERSION_UPGRADE_TO": "v1.34.3",
    });
    Suite::prepare(site, "local", variables)
});

/// Each of the Dev provider's kinds becomes the Local provider's, with only its failure domains.
fn publish_templates(site: &Site, folder: &Path) {
    for name in TEMPLATES {
        let mut objects = templates::read(site, name);
        for object in &mut objects {
            if object["kind"] == "ClusterClass" {
                templates::remove_from_patches(object, |selector, _| {
                    text(&selector["kind"]).starts_with("Dev")
                });
            } else if text(&object["kind"]).starts_with("Dev") {
                let is_template = text(&object["kind"]).ends_with("Template");
                let spec =
                    if is_template { &mut object["spec"]["template"]["spec"] } else { &mut object["spec"] };
                let domains = spec["backend"]["docker"]["failureDomains"].take();
                *spec = if domains.is_null() { json!({}) } else { json!({"failureDomains": domains}) };
            }
            if name.ends_with("kcp-remediation") && object["kind"] == "DevMachineTemplate" {
                object["spec"]["template"]["metadata"] = json!({"annotations": {PAUSED: ""}});
            }
            rename_kinds(object);
        }
        templates::write(folder, name, &objects);
    }
}

fn rename_kinds(value: &mut Value) {
    if let Some(kind) = value["kind"].as_str().and_then(|kind| kind.strip_prefix("Dev")) {
        value["kind"] = format!("Local{kind}").into();
        value.get_mut("apiVersion").into_iter().for_each(|version| *version = API_VERSION.into());
    }
    match value {
        Value::Object(fields) => fields.values_mut().for_each(rename_kinds),
        Value::Array(list) => list.iter_mut().for_each(rename_kinds),
        _ => {}
    }
}

/// The suite looks for what clusterctl and kubeadm leave in a management cluster, and the sandbox uses neither.
fn describe_installation(site: &Site) {
    let inventory = given("UPSTREAM_SOURCE").join("cmd/clusterctl/config/manifest/clusterctl-api.yaml");
    site.cluster
        .install(&serde_saphyr::from_multiple::<Value>(&fs::read_to_string(inventory).unwrap()).unwrap());
    site.kubectl("label crd --all --overwrite clusterctl.cluster.x-k8s.io=");
    let home = site.namespace("capi-system");
    for (name, provider, r#type) in [
        ("cluster-api", "cluster-api", "CoreProvider"),
        ("infrastructure-local", "local", "InfrastructureProvider"),
    ] {
        home.apply(json!({
            "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3", "kind": "Provider", "metadata": {"name": name},
            "providerName": provider, "type": r#type, "version": repository::VERSION,
        }));
    }
    site.kubectl("-n capi-system create deployment manager --image=none");
    site.kubectl("-n capi-system label deployment manager cluster.x-k8s.io/provider=cluster-api");
    let kubeconfig =
        json!({"clusters": [{"name": "", "cluster": {"server": "https://127.0.0.1:1"}}]}).to_string();
    site.namespace("kube-public").apply(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cluster-info"}, "data": {"kubeconfig": kubeconfig},
    }));
}

/// In the remediation spec, a command keeps each host from booting until the spec gives a signal. The Local provider
/// runs no commands, so its machines start paused, and this answers the signal by unpausing the one that waits.
fn answer_signal(cluster: &Management) {
    let list = |path: &str| cluster.get(path).unwrap()["items"].take();
    let patch =
        |path: String, body: Value| cluster.request("PATCH", &path, "application/merge-patch+json", &body);
    for machine in items(&list(&format!("/apis/{API_VERSION}/localmachines"))) {
        if machine["metadata"]["annotations"][PAUSED].is_null() {
            continue;
        }
        let [namespace, name] = ["namespace", "name"].map(|field| text(&machine["metadata"][field]));
        let signal = format!("/api/v1/namespaces/{namespace}/configmaps/mhc-test");
        let is_deleting = machine["metadata"]["deletionTimestamp"].is_string();
        let may_boot = !is_deleting && cluster.get(&signal).is_ok_and(|it| it["data"]["signal"] == "pass");
        if may_boot {
            patch(signal, json!({"data": {"signal": "ack-pass"}})).unwrap();
        }
        if may_boot || is_deleting {
            let path = format!("/apis/{API_VERSION}/namespaces/{namespace}/localmachines/{name}");
            patch(path, json!({"metadata": {"annotations": {PAUSED: null}}})).ok();
        }
    }
}

fn run(title: &str) {
    let log = SUITE.site.cluster.scratch.join("sandbox/management/manager.log");
    SUITE.run(title, || String::from_utf8_lossy(&fs::read(&log).unwrap()).into_owned());
}

#[test]
#[ignore = "run by `make e2e`"]
fn node_drain() {
    run("When testing Node drain");
}

#[test]
#[ignore = "run by `make e2e`"]
fn machine_deployment_remediation() {
    run("When testing MachineDeployment remediation");
}

#[test]
#[ignore = "run by `make e2e`"]
fn machine_pool() {
    run("When testing MachinePools");
}

#[test]
#[ignore = "run by `make e2e`"]
fn control_plane_adoption() {
    run("When testing KCP adoption");
}

#[test]
#[ignore = "run by `make e2e`"]
fn control_plane_remediation() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let hosts = std::thread::spawn(|| {
        while !IS_OVER.load(Ordering::Relaxed) {
            answer_signal(&SUITE.site.cluster);
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    run("When testing KCP remediation");
    IS_OVER.store(true, Ordering::Relaxed);
    hosts.join().unwrap();
}

#[test]
#[ignore = "run by `make e2e`"]
fn upgrade_of_three_control_plane_machines_with_a_pre_drain_hook() {
    run("with a HA control plane [ClusterClass] Should create and upgrade");
}

/// Unlike the Dev provider's run of this spec, it has a pool.
#[test]
#[ignore = "run by `make e2e`"]
fn upgrade_with_a_class() {
    run("When upgrading a workload cluster using ClusterClass [ClusterClass]");
}
