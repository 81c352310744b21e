//! kubeadm's settings for one host.

use super::{Arg, Discovery, Sensitive};
use crate::api::Time;
use crate::api::schema::{choice, object};

object! {
    /// Settings for the one host that runs `kubeadm init`.
    pub struct InitConfiguration [non_empty] {
        ..run: KubeadmRun,
        /// Tokens for kubeadm to create. Machines do not need them: each gets its own.
        bootstrap_tokens: Vec<InitialToken> [items(1, 100)],
        local_api_endpoint as "localAPIEndpoint": LocalApiEndpoint,
    }

    /// Settings for a host that runs `kubeadm join`.
    pub struct JoinConfiguration [non_empty] {
        ..run: KubeadmRun,
        /// Where kubeadm writes the cluster's CA certificate. The default is /etc/kubernetes/pki/ca.crt.
        ca_cert_path: Option<String> [len(1, 512)],
        discovery: Discovery,
        control_plane: Option<JoinControlPlane>,
    }

    /// What `init` and `join` share.
    pub struct KubeadmRun {
        node_registration: NodeRegistration,
        /// Phases of kubeadm to leave out, such as addon/kube-proxy.
        skip_phases: Vec<String> [strings(50, 256)],
        patches: Patches,
        timeouts: Timeouts,
    }

    /// Settings for a joining control-plane Machine. Not allowed for a worker.
    pub struct JoinControlPlane {
        local_api_endpoint as "localAPIEndpoint": LocalApiEndpoint,
    }

    /// Where this host's own API server listens.
    pub struct LocalApiEndpoint [non_empty] {
        /// The IP address that it announces. The default is that of the default route's interface.
        advertise_address: Option<String> [len(1, 39)],
        /// The TCP port. The default is 6443.
        bind_port: Option<i32> [min(1)],
    }

    /// How the kubelet runs and registers its Node.
    pub struct NodeRegistration [non_empty] {
        /// The Node's name. The default is the host's name.
        name: Option<String> [len(1, 253)],
        /// The container runtime's socket. By default kubeadm looks for one.
        cri_socket: Option<String> [len(1, 512)],
        /// The Node's first taints. Unset gives a control-plane Node the usual one, and an empty list gives it none.
        taints: Option<Vec<NodeTaint>> [items(0, 100), without("x-kubernetes-list-type")],
        /// Flags for the kubelet.
        kubelet_extra_args: Vec<Arg> [flags("kubeletExtraArgs")],
        /// Preflight checks that may fail, or `all`.
        ignore_preflight_errors: Vec<String> [strings(50, 512)],
        image_pull_policy: Option<ImagePullPolicy>,
        /// Whether kubeadm pulls one image at a time, as it does by default. From Kubernetes 1.31.
        image_pull_serial: Option<bool>,
    }

    pub struct NodeTaint {
        /// The taint's key.
        required key: String,
        /// The taint's value.
        value: Option<String>,
        /// NoSchedule, PreferNoSchedule or NoExecute.
        required effect: String,
        /// When the taint was added.
        time_added: Option<Time>,
    }

    /// Patches for the static Pods and the kubelet's configuration.
    pub struct Patches [non_empty] {
        /// The folder on the host that holds them.
        directory: Option<String> [len(1, 512)],
    }

    /// How long kubeadm waits. Before Kubernetes 1.31 only the control plane's health check and TLS bootstrap apply.
    pub struct Timeouts [non_empty] {
        /// For a control-plane component to become healthy.
        control_plane_component_health_check_seconds: Option<i32> [min(0)],
        /// For the kubelet to become healthy.
        kubelet_health_check_seconds: Option<i32> [min(0)],
        /// For a call to the API server.
        kubernetes_api_call_seconds as "kubernetesAPICallSeconds": Option<i32> [min(0)],
        /// For a call to etcd.
        etcd_api_call_seconds as "etcdAPICallSeconds": Option<i32> [min(0)],
        /// For the kubelet to get its client certificate.
        tls_bootstrap_seconds: Option<i32> [min(0)],
        /// For the API server's identity to be confirmed.
        discovery_seconds: Option<i32> [min(0)],
    }

    pub struct InitialToken {
        /// Six lower-case letters or digits, a dot, and sixteen more.
        required token: Sensitive [len(1, 23)],
        /// What the token is for.
        description: Option<String> [len(1, 512)],
        /// How long it lasts. The default is a day, and 0 means for ever.
        ttl_seconds: Option<i32> [min(0)],
        /// When it expires, in place of ttlSeconds.
        expires: Option<Time>,
        /// Any of signing and authentication. The default is both.
        usages: Vec<String> [strings(100, 256)],
        /// More groups for those who sign in with it.
        groups: Vec<String> [strings(100, 256)],
    }
}

choice! {
    /// When kubeadm pulls images. The default is IfNotPresent.
    pub enum ImagePullPolicy { Always, IfNotPresent, Never }
}
