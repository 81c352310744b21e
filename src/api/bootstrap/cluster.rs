//! kubeadm's settings for the control plane as a whole.

use std::collections::BTreeMap;

use crate::api::IntOrString;
use crate::api::schema::{choice, object};

const NUMBER: &str = r"(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))";

fn quantity() -> String {
    format!(r"^(\+|-)?{NUMBER}(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?{NUMBER}))?$")
}

object! {
    /// The control plane's settings, for `kubeadm init`. The name, networks and version come from the Cluster and
    /// the Machine.
    pub struct ClusterConfiguration [non_empty] {
        etcd: Etcd,
        /// The stable host and port of the API server. The default is the Cluster's endpoint.
        control_plane_endpoint: Option<String> [len(1, 512)],
        api_server: ApiServer,
        /// Settings for kube-controller-manager.
        controller_manager: Component,
        /// Settings for kube-scheduler.
        scheduler: Component,
        /// The image of CoreDNS.
        dns: Image,
        /// Where the host keeps certificates. The default is /etc/kubernetes/pki.
        certificates_dir: Option<String> [len(1, 512)],
        /// The registry that the control plane's images are pulled from.
        image_repository: Option<String> [len(1, 512)],
        /// The feature gates of kubeadm itself.
        feature_gates: BTreeMap<String, bool>,
        /// How long the certificates that kubeadm issues last. The default is 365. From Kubernetes 1.31.
        certificate_validity_period_days: Option<i32> [range(1, 1095)],
        /// How long generated certificate authorities last. The default is 3650.
        ca_certificate_validity_period_days: Option<i32> [range(1, 36_500)],
        encryption_algorithm: Option<EncryptionAlgorithm>,
    }

    /// Where the cluster's state is kept. Give local or external, not both.
    pub struct Etcd [non_empty] {
        local: LocalEtcd,
        external: Option<ExternalEtcd>,
    }

    /// An etcd member on each control-plane host. This is the default.
    pub struct LocalEtcd [non_empty] {
        ..image: Image,
        ..process: Process,
        /// Where etcd keeps its data. The default is /var/lib/etcd.
        data_dir: Option<String> [len(1, 512)],
        /// More names and addresses for the certificate that clients see.
        server_cert_sans as "serverCertSANs": Vec<String> [strings(100, 253)],
        /// More names and addresses for the certificate that other members see.
        peer_cert_sans as "peerCertSANs": Vec<String> [strings(100, 253)],
    }

    /// An etcd that you run yourself.
    pub struct ExternalEtcd {
        /// The URLs of its members.
        required endpoints: Vec<String> [strings(50, 512)],
        /// Where to write the certificate from the Secret CLUSTER-etcd.
        required ca_file: String [len(1, 512)],
        /// Where to write the certificate from the Secret CLUSTER-apiserver-etcd-client.
        required cert_file: String [len(1, 512)],
        /// Where to write the key from that Secret.
        required key_file: String [len(1, 512)],
    }

    pub struct Image [non_empty] {
        /// The registry to pull this image from, if not the control plane's.
        image_repository: Option<String> [len(1, 512)],
        /// The tag to use in place of kubeadm's choice.
        image_tag: Option<String> [len(1, 256)],
    }

    /// Settings for kube-apiserver.
    pub struct ApiServer [non_empty] {
        ..component: Component,
        /// More names and addresses for the serving certificate.
        cert_sans as "certSANs": Vec<String> [strings(100, 253)],
    }

    pub struct Component [non_empty] {
        ..process: Process,
        /// Host paths to mount in its Pod.
        extra_volumes: Vec<HostPathMount> [items(1, 100)],
    }

    pub struct Process {
        /// Flags to add, or to use in place of kubeadm's.
        extra_args: Vec<Arg> [flags("extraArgs")],
        /// Environment variables to set. From Kubernetes 1.31.
        extra_envs: Vec<EnvVar> [items(1, 100)],
    }

    pub struct Arg {
        /// The flag, without its leading dashes.
        required name: String [len(1, 256)],
        /// The flag's value.
        required value: String [len(0, 1024)],
    }

    pub struct HostPathMount {
        /// The volume's name.
        required name: String [len(1, 512)],
        /// The path on the host.
        required host_path: String [len(1, 512)],
        /// The path in the container.
        required mount_path: String [len(1, 512)],
        /// Whether the container is kept from writing to it.
        read_only: Option<bool>,
        /// What must be at the host path, such as File or DirectoryOrCreate.
        path_type: Option<String>,
    }

    pub struct EnvVar {
        /// The variable's name.
        required name: String,
        /// The variable's value.
        value: Option<String>,
        value_from: Option<EnvSource>,
    }

    /// Where the value comes from, as in a Pod's container.
    pub struct EnvSource {
        /// An entry of a ConfigMap.
        config_map_key_ref: Option<EnvEntry>,
        /// An entry of a Secret.
        secret_key_ref: Option<EnvEntry>,
        field_ref: Option<EnvField>,
        file_key_ref: Option<EnvFile>,
        resource_field_ref: Option<EnvResource>,
    }

    pub struct EnvEntry [atomic] {
        /// The object's name.
        name: String [defaults_to("")],
        /// The entry's key.
        required key: String,
        /// Whether the object or the entry may be missing.
        optional: Option<bool>,
    }

    /// A field of the Pod.
    pub struct EnvField [atomic] {
        /// The API version that the path is written for. The default is v1.
        api_version: Option<String>,
        /// The field's path, such as status.hostIP.
        required field_path: String,
    }

    /// An entry of an environment file in one of the Pod's volumes.
    pub struct EnvFile [atomic] {
        /// The volume that holds the file.
        required volume_name: String,
        /// The file's path in the volume.
        required path: String,
        /// The entry's key.
        required key: String,
        /// Whether the file or the entry may be missing.
        optional: Option<bool> [defaults_to(false)],
    }

    /// A container's request or limit.
    pub struct EnvResource [atomic] {
        /// The container, if not this one.
        container_name: Option<String>,
        /// Which amount, such as limits.cpu.
        required resource: String,
        /// The unit to give it in. The default is 1.
        divisor: Option<IntOrString> [pattern(&quantity())],
    }
}

choice! {
    /// The kind of generated keys. The default is RSA-2048. kubeadm follows it from Kubernetes 1.31.
    pub enum EncryptionAlgorithm {
        EcdsaP256 = "ECDSA-P256",
        EcdsaP384 = "ECDSA-P384",
        Rsa2048 = "RSA-2048",
        Rsa3072 = "RSA-3072",
        Rsa4096 = "RSA-4096",
    }
}
