//! Reads a control plane's `spec.bootstrap`. The spec of any kind other than KubeadmConfig is treated as opaque.

pub(super) mod kubeadm_config;

use capstan_api::bootstrap::{KubeadmConfig, KubeadmConfigSpec};
use capstan_api::pki::CertificateSettings;
use capstan_api::{InlineBootstrap, Resource};
use capstan_runtime::{Wait, WaitingFor};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::shared::digest::digest_of;

/// Where the cluster's state is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Datastore {
    /// In an etcd member that kubeadm runs on each Machine.
    Stacked,
    /// In an external etcd, whose endpoints kubeadm is given.
    External,
    /// Unknown, because the bootstrap provider is not kubeadm.
    Foreign,
}

impl Datastore {
    pub(crate) fn of(bootstrap: &InlineBootstrap) -> Self {
        let reference = bootstrap.reference("");
        if reference.api_group != KubeadmConfig::KIND.group || reference.kind != KubeadmConfig::KIND.name {
            Self::Foreign
        } else if bootstrap
            .spec
            .get("clusterConfiguration")
            .is_some_and(|it| it["etcd"]["external"].is_object())
        {
            Self::External
        } else {
            Self::Stacked
        }
    }

    pub(crate) fn is_kubeadm(self) -> bool {
        self != Self::Foreign
    }
}

pub(crate) fn certificate_settings(bootstrap: &InlineBootstrap) -> Result<CertificateSettings, Wait> {
    Ok(kubeadm_spec(bootstrap)?
        .map(|spec| CertificateSettings::from(&spec.cluster_configuration))
        .unwrap_or_default())
}

/// Parses the inline spec strictly, or returns `None` if it is not a KubeadmConfig's. The API server does not validate
/// an inline spec, and certificates that were generated from a mistyped spec would never be replaced.
pub(crate) fn kubeadm_spec(bootstrap: &InlineBootstrap) -> Result<Option<KubeadmConfigSpec>, Wait> {
    if !Datastore::of(bootstrap).is_kubeadm() {
        return Ok(None);
    }
    let invalid = |problem: &str| Wait::new(WaitingFor::ValidSpec, format!("spec.bootstrap.spec{problem}"));
    let given = json!(bootstrap.spec);
    // serde's message would quote the value, which may be a password.
    let spec = KubeadmConfigSpec::deserialize(&given)
        .map_err(|_| invalid(" has a value of the wrong type for a KubeadmConfig"))?;
    match first_dropped(&given, &json!(spec)) {
        Some(path) => Err(invalid(&format!("{path} is not a field of a KubeadmConfig"))),
        None => Ok(Some(spec)),
    }
}

/// The path of a field that `given` has and `kept` lacks. Empty values do not count, because they are never serialized.
fn first_dropped(given: &Value, kept: &Value) -> Option<String> {
    match given {
        Value::Object(fields) => (fields.iter())
            .find_map(|(name, value)| Some(format!(".{name}{}", first_dropped(value, &kept[name])?))),
        Value::Array(items) => (items.iter().enumerate())
            .find_map(|(index, item)| Some(format!("[{index}]{}", first_dropped(item, &kept[index])?))),
        _ => (kept.is_null() && !given.is_null() && given != "").then(String::new),
    }
}

/// Each bootstrap object records the digest of the spec that it was created from. The specs themselves cannot be
/// compared, because providers default some fields and write others back. Changing how the digest is computed would
/// replace every Machine.
pub(crate) fn spec_digest(bootstrap: &InlineBootstrap) -> String {
    let Ok(Some(mut spec)) = kubeadm_spec(bootstrap) else { return digest_of(json!(bootstrap.spec)) };
    // CoreDNS's settings do not affect the hosts, so a change to them must not replace a Machine.
    spec.cluster_configuration.dns = Default::default();
    digest_of(json!(spec))
}
