//! Turns a KubeadmConfig's spec into cloud-init or Ignition data. Pure, and the same input always gives the same bytes.

mod files;
mod host;
pub mod ignition;
mod kubeadm;
pub mod signer;
pub mod yaml;

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::Cluster;
use capstan_api::bootstrap::{Format, KubeadmConfigSpec, SecretSource};
use capstan_api::pki::{KeyPair, Purpose};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use self::kubeadm::Api;

pub const INIT_PATH: &str = "/run/kubeadm/kubeadm.yaml";
pub const JOIN_PATH: &str = "/run/kubeadm/kubeadm-join-config.yaml";
const SUCCESS_PATH: &str = "/run/cluster-api/bootstrap-success.complete";
/// The data is stored in a Secret, which holds no more.
const MAX_DATA_BYTES: usize = 1 << 20;
/// For all that is taken from Secrets. A template, or base 64 for Ignition, can be longer than what it gives.
const MAX_SOURCE_BYTES: usize = 4 << 20;
/// Text is copied several times on its way into the data, and escapes make it longer.
const COPIES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    JoinControlPlane,
    JoinWorker,
}

pub struct Input<'a> {
    /// For a join, with its discovery filled in.
    pub spec: &'a KubeadmConfigSpec,
    pub role: Role,
    pub cluster: &'a Cluster,
    /// The Kubernetes version of the Machine or MachinePool.
    pub version: Option<&'a str>,
    pub control_plane_version: Option<&'a str>,
    /// Those of [`secret_names`] that exist, by name.
    pub secrets: &'a BTreeMap<String, Arc<Secret>>,
    /// Empty for a worker.
    pub certificates: &'a [(Purpose, &'a KeyPair)],
}

/// Shown in conditions, so none quotes a Secret or a token.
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

/// Refuses what the spec's format cannot express.
pub fn check_format(spec: &KubeadmConfigSpec) -> Result<(), Error> {
    let fault = ignition::faults(spec).into_iter().find(|fault| !fault.is_warning);
    fault.map_or(Ok(()), |fault| Err(Error::Invalid(fault.to_string())))
}

pub fn format(spec: &KubeadmConfigSpec) -> Format {
    spec.format.clone().unwrap_or(Format::CloudConfig)
}

/// In the spec's format.
pub fn data(input: &Input) -> Result<String, Error> {
    check_format(input.spec)?;
    let sources = secret_sources(input.spec).filter_map(|source| input.read(source).ok());
    let source_bytes: usize = sources.map(<[u8]>::len).sum();
    if source_bytes > MAX_SOURCE_BYTES {
        let limit = MAX_SOURCE_BYTES >> 20;
        return Err(Error::Invalid(format!(
            "The files and passwords from Secrets exceed the limit of {limit} MiB"
        )));
    }
    capstan_limits::require(source_bytes * COPIES).map_err(|exceeded| Error::Invalid(exceeded.into()))?;
    let text = match format(input.spec) {
        Format::CloudConfig => cloud_config(input)?,
        Format::Ignition => ignition::config(input)?,
        Format::Other(_) => {
            return Err(Error::Invalid("spec.format: must be cloud-config or ignition".to_owned()));
        }
    };
    check_size(text.len(), MAX_DATA_BYTES)?;
    Ok(text)
}

fn check_size(bytes: usize, limit: usize) -> Result<(), Error> {
    if bytes > limit {
        let limit = MAX_DATA_BYTES >> 20;
        return Err(Error::Invalid(format!(
            "The bootstrap data exceeds the limit of {limit} MiB for a Secret"
        )));
    }
    Ok(())
}

fn cloud_config(input: &Input) -> Result<String, Error> {
    let spec = input.spec;
    let path = if input.role == Role::Init { INIT_PATH } else { JOIN_PATH };
    let kubeadm_file = input.kubeadm_file(yaml::document)?;
    let mut files = files::all(input, yaml::document)?;
    files.push(files::owned_by_root(path, "0640", &kubeadm_file));
    // Writing a file is the one way to make the sentinel's folder that works on both Linux and Windows.
    files.push(files::owned_by_root("/run/cluster-api/placeholder", "0640", "Keeps this folder in place.\n"));

    let kubeadm = format!("{} && echo success > {SUCCESS_PATH}", input.kubeadm_command(path));
    let commands = [&spec.pre_kubeadm_commands[..], &[kubeadm], &spec.post_kubeadm_commands].concat();

    let modules = present(json!({
        "bootcmd": spec.boot_commands,
        "write_files": files,
        "runcmd": commands,
        "users": host::users(input)?,
        "ntp": spec.ntp,
        "disk_setup": host::disks(&spec.disk_setup)?,
        "fs_setup": host::filesystems(&spec.disk_setup),
        "mounts": spec.mounts,
    }));
    Ok(format!("## template: jinja\n#cloud-config\n{}", yaml::cloud_config(&modules)))
}

/// kubeadm's ClusterConfiguration, in the format of that version.
pub fn cluster_configuration(
    spec: &KubeadmConfigSpec,
    cluster: &Cluster,
    version: &str,
) -> Result<Value, Error> {
    Ok(kubeadm::cluster(spec, cluster, Some(version), Api::for_version(Some(version))?))
}

impl Input<'_> {
    fn kubeadm_file(&self, write: yaml::Writer) -> Result<String, Error> {
        let api = Api::for_version(self.version)?;
        let documents = match self.role {
            Role::Init => {
                let mut cluster = kubeadm::cluster(self.spec, self.cluster, self.version, api);
                signer::set_flag(&mut cluster, self.signer().is_some());
                vec![cluster, kubeadm::init(self, api)]
            }
            Role::JoinControlPlane | Role::JoinWorker => vec![kubeadm::join(self, api)?],
        };
        Ok(documents.iter().map(|root| format!("---\n{}", write(root))).collect())
    }

    /// The certificate of the cluster's CA alone, if the host is given it in a bundle.
    fn signer(&self) -> Option<String> {
        let (_, authority) = self.certificates.iter().find(|(purpose, _)| *purpose == Purpose::ClusterCa)?;
        authority.first_of_bundle()
    }

    fn kubeadm_command(&self, path: &str) -> String {
        let verb = if self.role == Role::Init { "init" } else { "join" };
        let verbosity = self.spec.verbosity.map(|level| format!(" --v {level}")).unwrap_or_default();
        format!("kubeadm {verb} --config {path}{verbosity}")
    }

    fn read(&self, source: &SecretSource) -> Result<&[u8], Error> {
        let (name, key) = (&source.secret.name, &source.secret.key);
        let secret = self.secrets.get(name).ok_or_else(|| Error::NoSecret(name.clone()))?;
        let entry = secret.data.as_ref().and_then(|data| data.get(key));
        Ok(&entry.ok_or_else(|| Error::NoEntry { name: name.clone(), key: key.clone() })?.0)
    }
}

/// Drops the fields of a mapping that are null or have no members.
fn present(mut mapping: Value) -> Value {
    if let Some(fields) = mapping.as_object_mut() {
        fields.retain(|_, value| ![json!(null), json!([]), json!({})].contains(value));
    }
    mapping
}

#[cfg(test)]
mod tests;
