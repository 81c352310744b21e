//! Renders a KubeadmConfig's spec as bootstrap data, for cloud-init or Ignition.
//!
//! This crate does no I/O, and the same input always gives the same bytes.

mod cloud_init;
mod commands;
mod files;
pub mod ignition;
mod kubeadm;
pub mod restore;
pub mod signer;
mod users;
pub mod yaml;

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::Cluster;
use capstan_api::bootstrap::{Format, KubeadmConfigSpec, SecretSource};
use capstan_api::pki::{KeyPair, SecretPurpose};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use self::kubeadm::KubeadmApi;

/// Where cloud-init writes the configuration for `kubeadm init`.
pub const INIT_PATH: &str = "/run/kubeadm/kubeadm.yaml";
/// Where cloud-init writes the configuration for `kubeadm join`.
pub const JOIN_PATH: &str = "/run/kubeadm/kubeadm-join-config.yaml";
/// The sentinel file of the bootstrap contract. It tells the infrastructure provider that kubeadm succeeded.
const SUCCESS_PATH: &str = "/run/cluster-api/bootstrap-success.complete";
/// The size limit of a Secret, in which the data is stored.
const MAX_DATA_BYTES: usize = 1 << 20;
/// The limit on the total size of the content that is read from Secrets. It is higher than [`MAX_DATA_BYTES`] because a
/// source can shrink: a template when it is rendered, and base64 when it is decoded for Ignition.
const MAX_SOURCE_BYTES: usize = 4 << 20;
/// The memory to reserve, in multiples of the content from Secrets. Rendering copies the text several times, and
/// escaping makes it longer.
const COPIES: usize = 8;

/// What kubeadm does on the host: initialize the cluster, or join it as a control-plane or worker Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BootstrapRole {
    Init,
    JoinControlPlane,
    JoinWorker,
}

/// Everything that the bootstrap data of one host depends on.
pub struct Input<'a> {
    /// For a join, the caller must have filled in `joinConfiguration.discovery`.
    pub spec: &'a KubeadmConfigSpec,
    pub role: BootstrapRole,
    pub cluster: &'a Cluster,
    /// The Kubernetes version of the Machine or MachinePool.
    pub version: Option<&'a str>,
    /// What a file's template sees as `.controlPlane.version`.
    pub control_plane_version: Option<&'a str>,
    /// The Secrets of [`secret_names`] that exist, by name.
    pub secrets: &'a BTreeMap<String, Arc<Secret>>,
    /// The cluster's certificates and keys, to be written on a control-plane host. Empty for a worker.
    pub certificates: &'a [(SecretPurpose, &'a KeyPair)],
    /// Whether the certificates are those of a stage of a CertificateRotation.
    pub is_rotating: bool,
    /// Only for [`BootstrapRole::Init`].
    pub restore: Option<&'a restore::Restore>,
}

/// These messages are shown in conditions, so they never quote a Secret's content or a token.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("Secret {0} does not exist")]
    NoSecret(String),
    #[error("Secret {name} has no key {key}")]
    NoEntry { name: String, key: String },
}

/// The Secrets that the spec takes files and passwords from.
pub fn secret_names(spec: &KubeadmConfigSpec) -> impl Iterator<Item = &str> {
    secret_sources(spec).map(|source| source.secret.name.as_str())
}

fn secret_sources(spec: &KubeadmConfigSpec) -> impl Iterator<Item = &SecretSource> {
    let files = spec.files.iter().map(|file| &file.content_from);
    let users = spec.users.iter().map(|user| &user.passwd_from);
    files.chain(users).flatten()
}

/// Fails if the spec has a setting that its format cannot express.
pub fn check_format(spec: &KubeadmConfigSpec) -> Result<(), Error> {
    let fault = ignition::faults(spec).into_iter().find(|fault| !fault.is_warning);
    fault.map_or(Ok(()), |fault| Err(Error::Invalid(fault.to_string())))
}

pub fn format(spec: &KubeadmConfigSpec) -> Format {
    spec.format.clone().unwrap_or(Format::CloudConfig)
}

/// Renders the bootstrap data, in the spec's format.
pub fn data(input: &Input) -> Result<String, Error> {
    check_format(input.spec)?;
    let sources = secret_sources(input.spec).filter_map(|source| input.read_secret(source).ok());
    let source_bytes: usize = sources.map(<[u8]>::len).sum();
    if source_bytes > MAX_SOURCE_BYTES {
        let limit = MAX_SOURCE_BYTES >> 20;
        return Err(Error::Invalid(format!(
            "The files and passwords from Secrets exceed the limit of {limit} MiB"
        )));
    }
    capstan_limits::require(source_bytes * COPIES).map_err(|exceeded| Error::Invalid(exceeded.into()))?;
    let text = match format(input.spec) {
        Format::CloudConfig => cloud_init::config(input)?,
        Format::Ignition => ignition::config(input)?,
        Format::Other(_) => {
            return Err(Error::Invalid("spec.format: must be cloud-config or ignition".to_owned()));
        }
    };
    check_size(text.len(), MAX_DATA_BYTES)?;
    Ok(text)
}

/// Whichever `limit` is exceeded, the error names the limit of a Secret, as that is the one the user must meet.
fn check_size(bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes > limit {
        let limit = MAX_DATA_BYTES >> 20;
        return Err(Error::Invalid(format!(
            "The bootstrap data exceeds the limit of {limit} MiB for a Secret"
        )));
    }
    Ok(())
}

/// kubeadm's ClusterConfiguration, in the kubeadm API version that goes with the Kubernetes `version`.
pub fn cluster_configuration(
    spec: &KubeadmConfigSpec,
    cluster: &Cluster,
    version: &str,
) -> Result<Value, Error> {
    Ok(kubeadm::cluster(spec, cluster, Some(version), KubeadmApi::for_version(Some(version))?))
}

impl Input<'_> {
    /// The content of the file that kubeadm gets with `--config`.
    fn kubeadm_file(&self, write: yaml::Writer) -> Result<String, Error> {
        let api = KubeadmApi::for_version(self.version)?;
        let documents = match self.role {
            BootstrapRole::Init => {
                let mut cluster = kubeadm::cluster(self.spec, self.cluster, self.version, api);
                signer::set_flag(&mut cluster, self.signer_certificate().is_some());
                let mut init = kubeadm::init(self, api);
                if let Some(restore) = self.restore {
                    restore::adapt_init(&mut init, self.spec, &restore.source);
                }
                vec![cluster, init]
            }
            BootstrapRole::JoinControlPlane | BootstrapRole::JoinWorker => {
                let mut join = kubeadm::join(self, api)?;
                if commands::edits_admin_kubeconfig(self) {
                    commands::add_to_list(&mut join["skipPhases"], commands::KUBECONFIG_PHASE);
                }
                vec![join]
            }
        };
        Ok(documents.iter().map(|root| format!("---\n{}", write(root))).collect())
    }

    /// If the cluster's CA is a bundle, the one certificate that matches its key. See [`signer`].
    fn signer_certificate(&self) -> Option<String> {
        let (_, authority) =
            self.certificates.iter().find(|(purpose, _)| *purpose == SecretPurpose::ClusterCa)?;
        authority.first_of_bundle()
    }

    fn read_secret(&self, source: &SecretSource) -> Result<&[u8], Error> {
        let (name, key) = (&source.secret.name, &source.secret.key);
        let secret = self.secrets.get(name).ok_or_else(|| Error::NoSecret(name.clone()))?;
        let entry = secret.data.as_ref().and_then(|data| data.get(key));
        Ok(&entry.ok_or_else(|| Error::NoEntry { name: name.clone(), key: key.clone() })?.0)
    }
}

/// Drops the top-level fields that are null, an empty list or an empty mapping.
fn without_empty_fields(mut mapping: Value) -> Value {
    if let Some(fields) = mapping.as_object_mut() {
        fields.retain(|_, value| ![json!(null), json!([]), json!({})].contains(value));
    }
    mapping
}

#[cfg(test)]
mod tests;
