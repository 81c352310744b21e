//! The specs that need only Cluster API's Dev provider, with its in-memory backend.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::suite::{Suite, closed_docker_host};
use super::templates;
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{given, test_extension, text};
use crate::providers::controller::{self, Release};
use crate::providers::start_capstan_with;
use crate::support::{CAPSTAN, output};

const NAMESPACE: &str = "capd-system";
const TEMPLATES: [&str; 9] = [
    "cluster-template",
    "cluster-template-ignition",
    "cluster-template-ipv6",
    "cluster-template-kcp-md-taints",
    "cluster-template-kcp-scale-in",
    "cluster-template-topology",
    "cluster-template-topology-kcp-only",
    "clusterclass-quick-start",
    "clusterclass-quick-start-kcp-only",
];

/// These need no change.
const IN_MEMORY_TEMPLATES: [&str; 3] = [
    "cluster-template-in-memory-topology.yaml",
    "cluster-template-in-memory-scale.yaml",
    "clusterclass-in-memory.yaml",
];

struct Shared {
    suite: Suite,
    /// For clusterctl: it has the provider's own templates in place of the suite's.
    own_configuration: PathBuf,
    capstan: Pod,
    _provider: Pod,
    _extension: Pod,
}

static SHARED: LazyLock<Shared> = LazyLock::new(start);

fn source() -> PathBuf {
    given("UPSTREAM_SOURCE").join("test/infrastructure/docker")
}

/// Installs it with clusterctl, and runs its manager.
pub fn start_provider(site: &Site) -> (Release, Pod) {
    let release = Release::build(site, "infrastructure-docker", &source().join("config/default"));
    release.install(site, &[]);
    let provider = controller::run(site, NAMESPACE, &given("DEV_MANAGER"), |command, ports, certificates| {
        command.arg(format!("--health-addr=127.0.0.1:{}", ports.health));
        command.arg(format!("--webhook-port={}", ports.webhook)).arg("--webhook-cert-dir").arg(certificates);
        command.args(["--leader-elect=false", "--diagnostics-address=0"]);
        command.env("POD_IP", "127.0.0.1").env("DOCKER_HOST", closed_docker_host());
    });
    (release, provider)
}

fn start() -> Shared {
    let site = Site::start();
    // Some specs require that no object appears once a Cluster is at rest, and the history's ConfigMap would in a slow run.
    let capstan = start_capstan_with(&site, &["--history-interval=24h"]);
    let (release, provider) = start_provider(&site);
    publish_templates(&site, &release.folder);
    for name in IN_MEMORY_TEMPLATES {
        let original = templates::upstream_file("data/infrastructure-docker/main").join(name);
        fs::copy(original, release.folder.join(name)).unwrap();
    }
    let own_configuration = publish_own_templates(&site, &release.folder, &source().join("templates"));
    let extension = test_extension::run(&site);
    // The backend runs neither image, so a wait for them would never end. The Local provider's upgrades have both.
    let variables = json!({"ETCD_VERSION_UPGRADE_TO": null, "COREDNS_VERSION_UPGRADE_TO": null});
    let suite = Suite::prepare(site, "docker", variables);
    // The suite reaches an in-memory cluster by a port-forward to the provider's Pod.
    suite
        .site
        .namespace(NAMESPACE)
        .add_loopback_pod(&suite.runtime, &json!({"control-plane": "controller-manager"}));
    Shared { suite, own_configuration, capstan, _provider: provider, _extension: extension }
}

/// The provider and the suite each have a class named `in-memory`, so the provider's goes into a copy of its release.
/// Returns a clusterctl configuration for that copy.
fn publish_own_templates(site: &Site, release: &Path, templates: &Path) -> PathBuf {
    let root = site.cluster.scratch.join("own-templates");
    let copy = root.join("infrastructure-docker").join(release.file_name().unwrap());
    fs::create_dir_all(&copy).unwrap();
    let own =
        ["cluster-template-in-memory.yaml", "clusterclass-in-memory.yaml"].map(|name| templates.join(name));
    for file in own.into_iter().chain(["components.yaml", "metadata.yaml"].map(|name| release.join(name))) {
        fs::copy(&file, copy.join(file.file_name().unwrap())).unwrap();
    }
    let settings = fs::read_to_string(&site.configuration).unwrap();
    let configuration = root.join("clusterctl.yaml");
    fs::write(&configuration, settings.replace(release.to_str().unwrap(), copy.to_str().unwrap())).unwrap();
    configuration
}

/// The suite's templates are for the Docker backend. The in-memory one has no pools.
fn publish_templates(site: &Site, folder: &Path) {
    for name in TEMPLATES {
        let mut objects = templates::read(site, name);
        objects.retain(|object| {
            object["kind"] != "DevMachinePoolTemplate" && !text(&object["metadata"]["name"]).contains("-mp-")
        });
        for object in &mut objects {
            for workers in ["/spec/workers", "/spec/topology/workers"] {
                object
                    .pointer_mut(workers)
                    .and_then(Value::as_object_mut)
                    .map(|it| it.remove("machinePools"));
            }
            for backend in ["/spec/backend", "/spec/template/spec/backend"] {
                object.pointer_mut(backend).into_iter().for_each(|it| *it = json!({"inMemory": {}}));
            }
            if object["kind"] == "DevCluster" {
                // The provider panics if there is no annotation.
                object["metadata"]["annotations"] = json!({"example.com/any": ""});
            } else if object["kind"] == "ClusterClass" {
                templates::remove_from_patches(object, |selector, operation| {
                    selector["matchResources"]["machinePoolClass"].is_object()
                        || operation["path"].as_str().unwrap().contains("/backend/docker")
                });
            }
        }
        templates::write(folder, name, &objects);
    }
}

fn run(title: &str) {
    SHARED.suite.run(title, || SHARED.capstan.log());
}

#[test]
#[ignore = "run by `make e2e`"]
fn quick_start() {
    run("quick-start Should");
}

#[test]
#[ignore = "run by `make e2e`"]
fn quick_start_with_a_class() {
    run("quick-start with ClusterClass [PR-Blocking]");
}

#[test]
#[ignore = "run by `make e2e`"]
fn quick_start_with_a_class_that_has_no_workers() {
    run("quick-start with ClusterClass without any worker definitions");
}

#[test]
#[ignore = "run by `make e2e`"]
fn quick_start_with_ignition() {
    run("quick-start with Ignition");
}

#[test]
#[ignore = "run by `make e2e`"]
fn quick_start_with_ipv6() {
    run("quick-start with IPv6");
}

#[test]
#[ignore = "run by `make e2e`"]
fn cluster_deletion() {
    run("When performing cluster deletion");
}

#[test]
#[ignore = "run by `make e2e`"]
fn machine_deployment_scale() {
    run("MachineDeployment scale out/in");
}

#[test]
#[ignore = "run by `make e2e`"]
fn rollout_with_taints() {
    run("rolling upgrades and in-place taint propagation");
}

#[test]
#[ignore = "run by `make e2e`"]
fn upgrade_with_a_class() {
    run("When upgrading a workload cluster using ClusterClass [ClusterClass]");
}

#[test]
#[ignore = "run by `make e2e`"]
fn upgrade_of_three_control_plane_machines_without_surge() {
    run("HA control plane using scale-in rollout");
}

#[test]
#[ignore = "run by `make e2e`"]
fn extension_class_changes() {
    run("When testing ClusterClass changes");
}

#[test]
#[ignore = "run by `make e2e`"]
fn extension_upgrade() {
    run("When upgrading a workload cluster using ClusterClass with RuntimeSDK");
}

#[test]
#[ignore = "run by `make e2e`"]
fn extension_upgrade_with_the_class_in_another_namespace() {
    run("When upgrading a workload cluster using ClusterClass in a different NS with RuntimeSDK");
}

#[test]
#[ignore = "run by `make e2e`"]
fn extension_update_in_place() {
    run("When in-place updating");
}

#[test]
#[ignore = "run by `make e2e`"]
fn extension_scale() {
    run("scale testing using in-memory");
}

#[test]
#[ignore = "run by `make e2e`"]
fn the_example_in_the_manual() {
    let site = &SHARED.suite.site;
    let (_, steps) = include_str!("../../docs/guides/providers.md").split_once("\n4. ").unwrap();
    let blocks = steps.split("```sh").skip(1).take(2).map(|block| block.split_once("```").unwrap().0);
    let programs = r#"
        set -o errexit -o pipefail
        clusterctl() { "$CLUSTERCTL" --config "$CLUSTERCTL_CONFIG" "$@"; }
        capstan() { "$CAPSTAN" "$@"; }
    "#;
    let mut shell = site.command("/bin/bash".into(), "-c");
    shell.arg(String::from_iter([programs].into_iter().chain(blocks))).env("PATH", &site.cluster.bin_dir);
    shell
        .env("CLUSTERCTL", given("CLUSTERCTL"))
        .env("CLUSTERCTL_CONFIG", &SHARED.own_configuration)
        .env("CAPSTAN", CAPSTAN);
    let said = output(&mut shell);
    let upgraded = said.lines().filter(|line| line.starts_with("first-") && line.ends_with("v1.35.0"));
    assert_eq!(upgraded.count(), 5, "{said}");
    assert_eq!(site.namespace("default").names("Machine"), Vec::<String>::new());
    assert_eq!(SHARED.capstan.errors(), Vec::<String>::new());
}
