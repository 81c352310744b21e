//! Updates the ConfigMaps that `kubeadm join` reads to set up a host.

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::version::Version;
use capstan_api::{Cluster, Key, Kind, Resource};
use capstan_bootstrap::{self, signer};
use capstan_runtime::{Wait, WaitingFor, Write};
use capstan_workload::SYSTEM_NAMESPACE;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::{KUBEADM_CONFIG, UpgradeTarget, edit, find};
use crate::control_plane::bootstrap::kubeadm_config::{LOCAL_KUBELET_GATE, has_local_kubelet_gate};
use crate::control_plane::observed::FetchedObjects;

const ENTRY: &str = "ClusterConfiguration";
/// The fields of ClusterConfiguration that follow the spec: one that the spec leaves out is removed. The other fields
/// were fixed when the cluster was created.
const DECLARED: [&str; 10] = [
    "apiVersion",
    "kubernetesVersion",
    "apiServer",
    "controllerManager",
    "scheduler",
    "etcd",
    "dns",
    "featureGates",
    "encryptionAlgorithm",
    "certificateValidityPeriod",
];
/// Some host images set their own repository, so the cluster's value is kept unless the spec has one.
const IMAGE_REPOSITORY: &str = "imageRepository";

/// The fields of ClusterConfiguration that Capstan manages, as the spec would have them.
pub(super) fn configuration(
    spec: &KubeadmConfigSpec,
    cluster: &Cluster,
    version_text: &str,
    version: &Version,
    has_ca_bundle: bool,
) -> Result<Value, Wait> {
    let mut rendered = capstan_bootstrap::cluster_configuration(spec, cluster, version_text)
        .map_err(|error| Wait::new(WaitingFor::ValidSpec, error.to_string()))?;
    if has_local_kubelet_gate(version) {
        let gate = &mut rendered["featureGates"][LOCAL_KUBELET_GATE];
        *gate = json!(gate.as_bool().unwrap_or(true));
    }
    signer::set_flag(&mut rendered, has_ca_bundle);
    let managed = DECLARED.into_iter().chain([IMAGE_REPOSITORY]);
    Ok(managed.filter_map(|name| Some((name, rendered.get(name)?.clone()))).collect())
}

/// The name of the kubelet's ConfigMap. Before Kubernetes 1.24, each minor version had its own.
pub(super) fn kubelet_config(minor: u64) -> String {
    if minor < 24 { format!("kubelet-config-1.{minor}") } else { "kubelet-config".to_owned() }
}

/// The names for this minor version and for the one before it.
fn kubelet_configs(version: &Version) -> [String; 2] {
    [version.minor, version.minor.saturating_sub(1)].map(kubelet_config)
}

pub(super) fn reads(version: &Version) -> Vec<(Kind, Key)> {
    let mut names = [&[KUBEADM_CONFIG.to_owned()][..], &kubelet_configs(version)].concat();
    names.dedup();
    names.into_iter().map(|name| (ConfigMap::KIND, Key::new(SYSTEM_NAMESPACE, name))).collect()
}

pub(super) fn writes(target: &UpgradeTarget, fetched: &FetchedObjects) -> Result<Vec<Write>, Wait> {
    let refuse = |name: &str, problem: &str| {
        Wait::new(WaitingFor::WorkloadCluster, format!("ConfigMap {SYSTEM_NAMESPACE}/{name} {problem}"))
    };
    let get =
        |name: &str| find(fetched, &ConfigMap::KIND, name).ok_or_else(|| refuse(name, "does not exist"));
    let mut writes = Vec::new();

    let live = get(KUBEADM_CONFIG)?;
    let before: Option<Value> = match live["data"][ENTRY].as_str() {
        Some("") => Some(json!({})),
        text => text.and_then(|text| serde_saphyr::from_str(text).ok()),
    };
    let before = before
        .filter(Value::is_object)
        .ok_or_else(|| refuse(KUBEADM_CONFIG, "has no readable ClusterConfiguration"))?;

    // kubeadm always stores these two fields, and Capstan never does. Providers that only imitate kubeadm leave the
    // entry empty, and have no kubelet ConfigMap to copy either.
    let is_from_kubeadm = ["clusterName", "networking"].iter().any(|field| before.get(field).is_some());
    let [current, previous] = kubelet_configs(&target.version);
    if is_from_kubeadm && get(&current).is_err() {
        let metadata = json!({"namespace": SYSTEM_NAMESPACE, "name": current});
        let copy = json!({"metadata": metadata, "data": get(&previous)?["data"]});
        writes.push(Write::create_untyped(&ConfigMap::KIND, copy));
    }

    let after = updated(&before, target);
    if after != before {
        let mut desired = live.clone();
        desired["data"][ENTRY] = capstan_bootstrap::yaml::literal(&after).into();
        writes.extend(edit(&ConfigMap::KIND, live, &desired));
    }
    Ok(writes)
}

fn updated(before: &Value, target: &UpgradeTarget) -> Value {
    let desired = &target.configuration;
    if target.is_version_only {
        let mut after = converted(before.clone(), &desired["apiVersion"]);
        signer::set_flag(&mut after, target.has_ca_bundle);
        let gate = has_local_kubelet_gate(&target.version).then_some(true);
        json_patch::merge(&mut after, &json!({"kubernetesVersion": desired["kubernetesVersion"]}));
        if gate.is_some() || before["featureGates"].get(LOCAL_KUBELET_GATE).is_some() {
            json_patch::merge(&mut after, &json!({"featureGates": {LOCAL_KUBELET_GATE: gate}}));
        }
        return after;
    }
    let kept =
        before.as_object().into_iter().flatten().filter(|(name, _)| !DECLARED.contains(&name.as_str()));
    let fields = kept.chain(desired.as_object().into_iter().flatten());
    let mut after: Value = fields.map(|(name, value)| (name.as_str(), value.clone())).collect();
    // This is kubeadm's record that `init` skipped CoreDNS. The spec has no such field, and without it every join pulls
    // the image.
    if let Some(disabled) = before.pointer("/dns/disabled") {
        after["dns"]["disabled"] = disabled.clone();
    }
    after
}

/// Converts a ClusterConfiguration to `api_version`, because each release of kubeadm reads only certain versions of it.
/// Converting to an older one is needed when an upgrade is reverted before any Machine has joined.
fn converted(mut configuration: Value, api_version: &Value) -> Value {
    if configuration["apiVersion"] == *api_version {
        return configuration;
    }
    configuration["apiVersion"] = api_version.clone();
    let wants_list = api_version != "kubeadm.k8s.io/v1beta3";
    // v1beta3 dropped the first two, and v1beta4 the third.
    for (parent, field) in
        [("", "useHyperKubeImage"), ("/dns", "type"), ("/apiServer", "timeoutForControlPlane")]
    {
        if let Some(Value::Object(fields)) = configuration.pointer_mut(parent) {
            fields.remove(field);
        }
    }
    for component in ["apiServer", "controllerManager", "scheduler", "etcd/local"] {
        let Some(flags) = configuration.pointer_mut(&format!("/{component}/extraArgs")) else { continue };
        flags.sort_all_objects();
        *flags = match flags.take() {
            Value::Object(map) if wants_list => {
                map.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
            }
            Value::Array(list) if !wants_list => {
                list.iter().filter_map(|flag| Some((flag["name"].as_str()?, flag["value"].clone()))).collect()
            }
            unchanged => unchanged,
        };
    }
    configuration
}
