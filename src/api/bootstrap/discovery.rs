//! How a joining host finds and trusts its cluster.

use std::collections::BTreeMap;

use super::Sensitive;
use crate::api::schema::object;

object! {
    /// How the host finds and trusts the API server. What you leave out is filled in.
    pub struct Discovery [non_empty] {
        bootstrap_token: TokenDiscovery,
        file: Option<FileDiscovery>,
        /// The token with which the kubelet asks for its certificate. The default is bootstrapToken's.
        tls_bootstrap_token: Option<Sensitive> [len(1, 512)],
    }

    /// Discovery with a bootstrap token. This is the default.
    pub struct TokenDiscovery [non_empty] {
        /// The token. If unset, a short-lived one is created.
        token: Option<Sensitive> [len(1, 512)],
        /// The API server's host and port. The default is the Cluster's endpoint.
        api_server_endpoint: Option<String> [len(1, 512)],
        /// The public keys to trust, each as sha256:HEX. The default is those of the cluster's CA.
        ca_cert_hashes: Vec<String> [strings(100, 512)],
        /// Lets kubeadm do without caCertHashes, and so trust whichever server answers.
        unsafe_skip_ca_verification as "unsafeSkipCAVerification": Option<bool>,
    }

    /// Discovery with a kubeconfig, in place of a token.
    pub struct FileDiscovery {
        /// The kubeconfig's path on the host, or its URL.
        required kube_config_path: String [len(1, 512)],
        kube_config: Option<DiscoveryKubeconfig>,
    }

    /// A kubeconfig to write at that path.
    pub struct DiscoveryKubeconfig {
        cluster: DiscoveryCluster,
        required user: DiscoveryUser,
    }

    /// How to reach the API server.
    pub struct DiscoveryCluster [non_empty] {
        /// Its URL. The default is the Cluster's endpoint.
        server: Option<String> [len(1, 512)],
        /// The name to expect in its certificate, if not the URL's.
        tls_server_name: Option<String> [len(1, 512)],
        /// Trusts whichever server answers.
        insecure_skip_tls_verify as "insecureSkipTLSVerify": Option<bool>,
        /// The PEM certificates to trust, in base64. The default is the cluster's CA.
        certificate_authority_data: Option<String> [len(1, 51_200), with("format", "byte")],
        /// A proxy to connect through.
        proxy_url as "proxyURL": Option<String> [len(1, 512)],
    }

    /// How to sign in. Give authProvider or exec, not both.
    pub struct DiscoveryUser [non_empty] {
        auth_provider: Option<AuthProvider>,
        exec: Option<ExecPlugin>,
    }

    /// An authentication plugin that is built into the client.
    pub struct AuthProvider {
        /// The plugin's name.
        required name: String [len(1, 256)],
        /// The plugin's settings.
        config: BTreeMap<String, String>,
    }

    /// A program on the host that prints credentials.
    pub struct ExecPlugin {
        /// The program.
        required command: String [len(1, 1024)],
        /// Its arguments.
        args: Vec<String> [strings(100, 512)],
        /// More environment variables for it.
        env: Vec<ExecEnvVar> [items(1, 100)],
        /// The version of ExecCredential that it speaks. The default is client.authentication.k8s.io/v1.
        api_version: Option<String> [len(1, 512)],
        /// Whether it is told about the cluster, in KUBERNETES_EXEC_INFO.
        provide_cluster_info: Option<bool>,
    }

    pub struct ExecEnvVar {
        /// The variable's name.
        required name: String [len(1, 512)],
        /// The variable's value.
        required value: String [len(1, 512)],
    }
}
