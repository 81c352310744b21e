//! Providers' release files in local folders, and the clusterctl configuration that names them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::site::{BOOTSTRAP, IMAGE};
use super::{cert_manager, given, items, output};
use crate::support::{Management, provider, tool};

pub const VERSION: &str = "v1.14.0";

/// Upstream's release files. Returns the configuration file.
pub fn upstream(cluster: &Management) -> PathBuf {
    let (root, source) = (cluster.scratch.join("upstream-releases"), given("UPSTREAM_SOURCE"));
    let metadata = fs::read_to_string(source.join("metadata.yaml")).unwrap();
    let release = |folder: &str, label| {
        let manifests = source.join(folder).join("config/default");
        let components =
            output(Command::new(cluster.bin_dir.join("kubectl")).arg("kustomize").arg(manifests));
        publish(&root, label, &components, &metadata)
    };
    let providers = [
        json!({"name": "cluster-api", "type": "CoreProvider", "url": release("core", "cluster-api")}),
        json!({"name": "kubeadm", "type": "BootstrapProvider", "url": release("bootstrap/kubeadm", "bootstrap-kubeadm")}),
        json!({"name": "kubeadm", "type": "ControlPlaneProvider", "url": release("controlplane/kubeadm", "control-plane-kubeadm")}),
    ];
    configure(&root, &providers)
}

/// The same with Capstan's.
pub fn capstan(cluster: &Management) -> PathBuf {
    let root = cluster.scratch.join("capstan-releases");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/config/clusterctl/assemble.sh");
    output(Command::new(script).arg(&root).arg(IMAGE).env("HELM", tool("helm")));
    let own: Value =
        serde_saphyr::from_str(&fs::read_to_string(root.join("clusterctl.yaml")).unwrap()).unwrap();
    configure(&root, items(&own["providers"]))
}

/// Adds a provider to a configuration, as the release [`VERSION`]. `label` is its name in clusterctl's inventory, such
/// as `infrastructure-docker`. Returns the release's folder, where clusterctl also looks for templates.
pub fn add(configuration: &Path, label: &str, components: &str, contract: &str) -> PathBuf {
    let types = [
        ("infrastructure-", "InfrastructureProvider"),
        ("bootstrap-", "BootstrapProvider"),
        ("control-plane-", "ControlPlaneProvider"),
        ("ipam-", "IPAMProvider"),
        ("runtime-extension-", "RuntimeExtensionProvider"),
    ];
    let (name, r#type) =
        types.iter().find_map(|(prefix, it)| Some((label.strip_prefix(prefix)?, it))).unwrap();
    let url = publish(configuration.parent().unwrap(), label, components, &metadata(contract));
    let mut settings: Value = serde_json::from_slice(&fs::read(configuration).unwrap()).unwrap();
    settings["providers"].as_array_mut().unwrap().push(json!({"name": name, "type": r#type, "url": url}));
    fs::write(configuration, settings.to_string()).unwrap();
    url.parent().unwrap().to_owned()
}

fn metadata(contract: &str) -> String {
    let metadata = json!({
        "apiVersion": "clusterctl.cluster.x-k8s.io/v1alpha3",
        "kind": "Metadata",
        "releaseSeries": [{"major": 1, "minor": 14, "contract": contract}],
    });
    metadata.to_string()
}

/// Returns the path of the components.
fn publish(root: &Path, label: &str, components: &str, metadata: &str) -> PathBuf {
    let path = root.join(label).join(VERSION).join("components.yaml");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, components).unwrap();
    fs::write(path.with_file_name("metadata.yaml"), metadata).unwrap();
    path
}

/// Adds the scripted provider, and a local path for all that clusterctl would otherwise fetch from GitHub.
fn configure(root: &Path, providers: &[Value]) -> PathBuf {
    let release = |label, objects: Vec<Value>| {
        let components = String::from_iter(objects.iter().map(|it| format!("---\n{it}\n")));
        publish(root, label, &components, &metadata("v1beta2"))
    };
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "scripted-system"}});
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "scripted", "labels": {
            "cluster.x-k8s.io/aggregate-to-manager": "true",
            "kubeadm.controlplane.cluster.x-k8s.io/aggregate-to-manager": "true",
        }},
        "rules": [{"apiGroups": [provider::GROUP], "resources": ["*"], "verbs": ["*"]}],
    });
    // Upstream's bootstrap manager reads the control plane, and has no aggregated role.
    let binding = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "scripted"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "scripted"},
        "subjects": [{"kind": "Group", "name": format!("system:serviceaccounts:{BOOTSTRAP}-system")}],
    });
    let scripted =
        release("infrastructure-scripted", [vec![namespace, role, binding], provider::crds()].concat());
    let providers =
        [providers, &[json!({"name": "scripted", "type": "InfrastructureProvider", "url": scripted})]]
            .concat();
    let configuration = json!({
        "providers": providers,
        "cert-manager": {"url": release("cert-manager", cert_manager::crds()), "version": VERSION},
        "CLUSTERCTL_DISABLE_VERSIONCHECK": "true",
        "CLUSTER_TOPOLOGY": "true",
        "EXP_MACHINE_TAINT_PROPAGATION": "true",
        "EXP_KUBEADM_BOOTSTRAP_FORMAT_IGNITION": "true",
    });
    let path = root.join("interop.yaml");
    fs::write(&path, configuration.to_string()).unwrap();
    path
}
