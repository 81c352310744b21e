//! kubeadm's settings for the control plane as a whole.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::unique_flags;
use crate::IntOrString;
use crate::schema::{self, is_default};

const NUMBER: &str = r"(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))";

/// The regular expression for a Kubernetes resource quantity, such as `100Mi`.
fn quantity() -> String {
    format!(r"^(\+|-)?{NUMBER}(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?{NUMBER}))?$")
}

/// The control plane's settings, for `kubeadm init`. The name, networks and version come from the Cluster and
/// the Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterConfiguration {
    #[serde(skip_serializing_if = "is_default")]
    pub etcd: Etcd,
    /// The stable host and port of the API server. The default is the Cluster's endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub control_plane_endpoint: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub api_server: ApiServer,
    /// Settings for kube-controller-manager.
    #[serde(skip_serializing_if = "is_default")]
    pub controller_manager: Component,
    /// Settings for kube-scheduler.
    #[serde(skip_serializing_if = "is_default")]
    pub scheduler: Component,
    /// The image of CoreDNS.
    #[serde(skip_serializing_if = "is_default")]
    pub dns: Image,
    /// Where the host keeps certificates. The default is /etc/kubernetes/pki.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub certificates_dir: Option<String>,
    /// The registry that the control plane's images are pulled from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image_repository: Option<String>,
    /// The feature gates of kubeadm itself.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub feature_gates: BTreeMap<String, bool>,
    /// How long the certificates that kubeadm issues last. The default is 365. From Kubernetes 1.31.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1095))]
    pub certificate_validity_period_days: Option<i32>,
    /// How long generated certificate authorities last. The default is 3650.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 36_500))]
    pub ca_certificate_validity_period_days: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption_algorithm: Option<EncryptionAlgorithm>,
}

/// Where the cluster's state is kept. Give local or external, not both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Etcd {
    #[serde(skip_serializing_if = "is_default")]
    pub local: LocalEtcd,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external: Option<ExternalEtcd>,
}

/// An etcd member on each control-plane host. This is the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct LocalEtcd {
    #[serde(flatten)]
    pub image: Image,
    #[serde(flatten)]
    pub process: Process,
    /// Where etcd keeps its data. The default is /var/lib/etcd.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub data_dir: Option<String>,
    /// More names and addresses for the certificate that clients see.
    #[serde(rename = "serverCertSANs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 253)))]
    pub server_cert_sans: Vec<String>,
    /// More names and addresses for the certificate that other members see.
    #[serde(rename = "peerCertSANs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 253)))]
    pub peer_cert_sans: Vec<String>,
}

/// An etcd that you run yourself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExternalEtcd {
    /// The URLs of its members.
    #[schemars(length(min = 1, max = 50), inner(length(min = 1, max = 512)))]
    pub endpoints: Vec<String>,
    /// Where to write the certificate from the Secret CLUSTER-etcd.
    #[schemars(length(min = 1, max = 512))]
    pub ca_file: String,
    /// Where to write the certificate from the Secret CLUSTER-apiserver-etcd-client.
    #[schemars(length(min = 1, max = 512))]
    pub cert_file: String,
    /// Where to write the key from that Secret.
    #[schemars(length(min = 1, max = 512))]
    pub key_file: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Image {
    /// The registry to pull this image from, if not the control plane's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub image_repository: Option<String>,
    /// The tag to use in place of kubeadm's choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub image_tag: Option<String>,
}

/// Settings for kube-apiserver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ApiServer {
    #[serde(flatten)]
    pub component: Component,
    /// More names and addresses for the serving certificate.
    #[serde(rename = "certSANs", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 253)))]
    pub cert_sans: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Component {
    #[serde(flatten)]
    pub process: Process,
    /// Host paths to mount in its Pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub extra_volumes: Vec<HostPathMount>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Process {
    /// Flags to add, or to use in place of kubeadm's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = unique_flags("extraArgs"))]
    pub extra_args: Vec<Arg>,
    /// Environment variables to set. From Kubernetes 1.31.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub extra_envs: Vec<EnvVar>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Arg {
    /// The flag, without its leading dashes.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// The flag's value.
    #[schemars(length(min = 0, max = 1024))]
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct HostPathMount {
    /// The volume's name.
    #[schemars(length(min = 1, max = 512))]
    pub name: String,
    /// The path on the host.
    #[schemars(length(min = 1, max = 512))]
    pub host_path: String,
    /// The path in the container.
    #[schemars(length(min = 1, max = 512))]
    pub mount_path: String,
    /// Whether the container is kept from writing to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// What must be at the host path, such as File or DirectoryOrCreate.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_type: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvVar {
    /// The variable's name.
    pub name: String,
    /// The variable's value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value_from: Option<EnvSource>,
}

/// Where the value comes from, as in a Pod's container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EnvSource {
    /// An entry of a ConfigMap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_map_key_ref: Option<EnvEntry>,
    /// An entry of a Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_key_ref: Option<EnvEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_ref: Option<EnvField>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file_key_ref: Option<EnvFile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_field_ref: Option<EnvResource>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct EnvEntry {
    /// The object's name.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = ""))]
    pub name: String,
    /// The entry's key.
    pub key: String,
    /// Whether the object or the entry may be missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optional: Option<bool>,
}

/// A field of the Pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct EnvField {
    /// The API version that the path is written for. The default is v1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// The field's path, such as status.hostIP.
    pub field_path: String,
}

/// An entry of an environment file in one of the Pod's volumes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct EnvFile {
    /// The volume that holds the file.
    pub volume_name: String,
    /// The file's path in the volume.
    pub path: String,
    /// The entry's key.
    pub key: String,
    /// Whether the file or the entry may be missing.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = false))]
    pub optional: Option<bool>,
}

/// A container's request or limit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct EnvResource {
    /// The container, if not this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container_name: Option<String>,
    /// Which amount, such as limits.cpu.
    pub resource: String,
    /// The unit to give it in. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString", extend("pattern" = quantity()))]
    pub divisor: Option<IntOrString>,
}

/// The algorithm of generated keys. The default is RSA-2048. kubeadm uses this from Kubernetes 1.31.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum EncryptionAlgorithm {
    #[default]
    #[serde(rename = "ECDSA-P256")]
    EcdsaP256,
    #[serde(rename = "ECDSA-P384")]
    EcdsaP384,
    #[serde(rename = "RSA-2048")]
    Rsa2048,
    #[serde(rename = "RSA-3072")]
    Rsa3072,
    #[serde(rename = "RSA-4096")]
    Rsa4096,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}
