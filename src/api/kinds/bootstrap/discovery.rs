//! How a joining host finds and trusts its cluster.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Sensitive;
use crate::schema::is_default;

/// How the host finds and trusts the API server. What you leave out is filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct Discovery {
    #[serde(skip_serializing_if = "is_default")]
    pub bootstrap_token: TokenDiscovery,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<FileDiscovery>,
    /// The token with which the kubelet asks for its certificate. The default is bootstrapToken's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub tls_bootstrap_token: Option<Sensitive>,
}

/// Discovery with a bootstrap token. This is the default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct TokenDiscovery {
    /// The token. If unset, a short-lived one is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub token: Option<Sensitive>,
    /// The API server's host and port. The default is the Cluster's endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub api_server_endpoint: Option<String>,
    /// The public keys to trust, each as sha256:HEX. The default is those of the cluster's CA.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 512)))]
    pub ca_cert_hashes: Vec<String>,
    /// Lets kubeadm do without caCertHashes, and so trust whichever server answers.
    #[serde(rename = "unsafeSkipCAVerification", skip_serializing_if = "Option::is_none")]
    pub unsafe_skip_ca_verification: Option<bool>,
}

/// Discovery with a kubeconfig, in place of a token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FileDiscovery {
    /// The kubeconfig's path on the host, or its URL.
    #[schemars(length(min = 1, max = 512))]
    pub kube_config_path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kube_config: Option<DiscoveryKubeconfig>,
}

/// A kubeconfig to write at that path.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DiscoveryKubeconfig {
    #[serde(skip_serializing_if = "is_default")]
    pub cluster: DiscoveryCluster,
    pub user: DiscoveryUser,
}

/// How to reach the API server.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DiscoveryCluster {
    /// Its URL. The default is the Cluster's endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub server: Option<String>,
    /// The name to expect in its certificate, if not the URL's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub tls_server_name: Option<String>,
    /// Trusts whichever server answers.
    #[serde(rename = "insecureSkipTLSVerify", skip_serializing_if = "Option::is_none")]
    pub insecure_skip_tls_verify: Option<bool>,
    /// The PEM certificates to trust, in base64. The default is the cluster's CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 51_200), extend("format" = "byte"))]
    pub certificate_authority_data: Option<String>,
    /// A proxy to connect through.
    #[serde(rename = "proxyURL", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub proxy_url: Option<String>,
}

/// How to sign in. Give authProvider or exec, not both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DiscoveryUser {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auth_provider: Option<AuthProvider>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exec: Option<ExecPlugin>,
}

/// An authentication plugin that is built into the client.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AuthProvider {
    /// The plugin's name.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// The plugin's settings.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub config: BTreeMap<String, String>,
}

/// A program on the host that prints credentials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecPlugin {
    /// The program.
    #[schemars(length(min = 1, max = 1024))]
    pub command: String,
    /// Its arguments.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 512)))]
    pub args: Vec<String>,
    /// More environment variables for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub env: Vec<ExecEnvVar>,
    /// The version of ExecCredential that it speaks. The default is client.authentication.k8s.io/v1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub api_version: Option<String>,
    /// Whether it is told about the cluster, in KUBERNETES_EXEC_INFO.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provide_cluster_info: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecEnvVar {
    /// The variable's name.
    #[schemars(length(min = 1, max = 512))]
    pub name: String,
    /// The variable's value.
    #[schemars(length(min = 1, max = 512))]
    pub value: String,
}
