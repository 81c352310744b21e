//! kubeadm's own configuration files.
//!
//! The spec's JSON is nearly kubeadm v1beta4, so each document starts as that JSON and only the differences are
//! written out here.

use capstan_api::bootstrap::{DiscoveryKubeconfig, KubeadmConfigSpec, NodeTaint};
use capstan_api::names::taint;
use capstan_api::{Cluster, MetaExt, NetworkRanges};
use serde_json::{Map, Value, json};

use crate::{BootstrapRole, Error, Input, without_empty_fields};

/// The version of kubeadm's configuration API.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KubeadmApi {
    V1beta3,
    V1beta4,
}

impl KubeadmApi {
    /// Takes a Kubernetes version.
    pub fn for_version(version: Option<&str>) -> Result<Self, Error> {
        let invalid = |problem: String| Err(Error::Invalid(problem));
        let Some(version) = version else {
            return invalid(
                "The Machine or MachinePool has no version, which kubeadm's format depends on".into(),
            );
        };
        let mut numbers = version.trim_start_matches('v').split('.').map(|number| number.parse::<u32>().ok());
        match numbers.next().flatten().zip(numbers.next().flatten()) {
            None => invalid(format!("Version {version:?} is not a Kubernetes version")),
            Some(release) if release >= (1, 31) => Ok(Self::V1beta4),
            Some(release) if release >= (1, 22) => Ok(Self::V1beta3),
            Some(_) => invalid(format!("Version {version} is too old: the oldest supported is v1.22")),
        }
    }

    fn document(self, kind: &str, mut fields: Value) -> Value {
        let version = if self == Self::V1beta3 { "v1beta3" } else { "v1beta4" };
        fields["apiVersion"] = json!(format!("kubeadm.k8s.io/{version}"));
        fields["kind"] = json!(kind);
        without_empty_fields(fields)
    }
}

pub fn cluster(
    config: &KubeadmConfigSpec,
    cluster: &Cluster,
    version: Option<&str>,
    api: KubeadmApi,
) -> Value {
    let (spec, network) = (&config.cluster_configuration, &cluster.spec.cluster_network);
    let subnet = |ranges: &NetworkRanges| Some(ranges.cidr_blocks.join(",")).filter(|list| !list.is_empty());
    let mut out = json!(spec);
    out["clusterName"] = json!(cluster.metadata.name());
    out["kubernetesVersion"] = json!(version);
    out["controlPlaneEndpoint"] =
        json!(spec.control_plane_endpoint.clone().or_else(|| cluster.spec.control_plane_endpoint.address()));
    out["networking"] = without_empty_fields(json!({
        "dnsDomain": network.service_domain,
        "serviceSubnet": subnet(&network.services),
        "podSubnet": subnet(&network.pods),
    }));
    for period in ["certificateValidityPeriod", "caCertificateValidityPeriod"] {
        let days = remove_field(&mut out, &format!("{period}Days")).and_then(|days| days.as_i64());
        if api == KubeadmApi::V1beta4 {
            out[period] = json!(days.map(|days| format!("{}h", days * 24)));
        }
    }
    if api == KubeadmApi::V1beta3 {
        remove_field(&mut out, "encryptionAlgorithm");
        for process in ["/apiServer", "/controllerManager", "/scheduler", "/etcd/local"] {
            if let Some(process) = out.pointer_mut(process) {
                flags_as_map(process, "extraArgs");
                remove_field(process, "extraEnvs");
            }
        }
        let timeouts = &config.init_configuration.run.timeouts;
        if let Some(seconds) = timeouts.control_plane_component_health_check_seconds {
            out["apiServer"]["timeoutForControlPlane"] = duration(&json!(seconds));
        }
    }
    api.document("ClusterConfiguration", out)
}

pub fn init(input: &Input, api: KubeadmApi) -> Value {
    let mut out = json!(input.spec.init_configuration);
    convert_shared_fields(&mut out, api);
    for token in out.get_mut("bootstrapTokens").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(seconds) = remove_field(token, "ttlSeconds") {
            token["ttl"] = duration(&seconds);
        }
    }
    api.document("InitConfiguration", out)
}

pub fn join(input: &Input, api: KubeadmApi) -> Result<Value, Error> {
    let mut spec = input.spec.join_configuration.clone();
    if input.role == BootstrapRole::JoinControlPlane {
        spec.control_plane.get_or_insert_default();
    } else if spec.control_plane.is_some() {
        return Err(Error::Invalid(
            "joinConfiguration.controlPlane is set, but the owner is a worker".into(),
        ));
    } else {
        let taints = spec.run.node_registration.taints.get_or_insert_default();
        if !taints.iter().any(|given| given.key == taint::UNINITIALIZED && given.effect == "NoSchedule") {
            let (key, effect) = (taint::UNINITIALIZED.into(), "NoSchedule".into());
            taints.push(NodeTaint { key, effect, ..Default::default() });
        }
    }
    if let Some(file) = &mut spec.discovery.file {
        file.kube_config = None;
    }

    let mut out = json!(spec);
    convert_shared_fields(&mut out, api);
    if let (KubeadmApi::V1beta3, Some(seconds)) = (api, spec.run.timeouts.tls_bootstrap_seconds) {
        out["discovery"]["timeout"] = duration(&json!(seconds));
    }
    let mut out = api.document("JoinConfiguration", out);
    // `document` drops empty mappings, but `controlPlane: {}` is what makes kubeadm join the control plane.
    if let Some(control_plane) = &spec.control_plane {
        out["controlPlane"] = json!(control_plane);
    }
    Ok(out)
}

pub fn discovery_kubeconfig(spec: &DiscoveryKubeconfig) -> Result<Value, Error> {
    let user = match (&spec.user.auth_provider, &spec.user.exec) {
        (Some(_), Some(_)) => {
            return Err(Error::Invalid("The discovery kubeconfig has both authProvider and exec".into()));
        }
        (None, Some(plugin)) => {
            let mut exec = json!(plugin);
            exec["apiVersion"] =
                json!(plugin.api_version.as_deref().unwrap_or("client.authentication.k8s.io/v1"));
            exec["interactiveMode"] = json!("Never");
            json!({"exec": exec})
        }
        (provider, None) => without_empty_fields(json!({"auth-provider": provider})),
    };
    let cluster = without_empty_fields(json!({
        "server": spec.cluster.server,
        "tls-server-name": spec.cluster.tls_server_name,
        "insecure-skip-tls-verify": spec.cluster.insecure_skip_tls_verify,
        "certificate-authority-data": spec.cluster.certificate_authority_data,
        "proxy-url": spec.cluster.proxy_url,
    }));
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "default", "cluster": cluster}],
        "users": [{"name": "default", "user": user}],
        "contexts": [{"name": "default", "context": {"cluster": "default", "user": "default"}}],
        "current-context": "default",
    }))
}

/// Converts the fields that `init` and `join` share.
fn convert_shared_fields(run: &mut Value, api: KubeadmApi) {
    if let (KubeadmApi::V1beta4, Some(Value::Object(timeouts))) = (api, remove_field(run, "timeouts")) {
        let converted =
            timeouts.iter().map(|(name, seconds)| (name.trim_end_matches("Seconds"), duration(seconds)));
        run["timeouts"] = converted.collect();
    }
    if let (KubeadmApi::V1beta3, Some(registration)) = (api, run.get_mut("nodeRegistration")) {
        flags_as_map(registration, "kubeletExtraArgs");
        remove_field(registration, "imagePullSerial");
    }
}

/// Turns a list of `name` and `value` pairs into the map that v1beta3 has.
fn flags_as_map(parent: &mut Value, field: &str) {
    if let Some(Value::Array(flags)) = remove_field(parent, field) {
        let pair = |flag: &Value| Some((flag["name"].as_str()?.to_owned(), flag["value"].clone()));
        parent[field] = flags.iter().filter_map(pair).collect::<Map<_, _>>().into();
    }
}

fn duration(seconds: &Value) -> Value {
    json!(format!("{seconds}s"))
}

fn remove_field(parent: &mut Value, field: &str) -> Option<Value> {
    parent.as_object_mut()?.remove(field)
}
