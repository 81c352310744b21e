//! The reasons for which a request fails before it has touched anything. Each is final: a request that began by itself once its
//! cause had passed could destroy a cluster that has recovered meanwhile.

use capstan_api::MetaExt;
use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::pki::{CertificateSettings, SecretPurpose};
use capstan_api::version::{self, Version};
use capstan_snapshots::SnapshotName;
use k8s_openapi::api::core::v1::Secret;

use super::Observed;
use super::verify::Verified;
use crate::control_plane::KubeadmCluster;

/// The first release that can raise the revision as it restores.
const OLDEST_ETCD: Version = Version::new(3, 5, 10);
/// The first Kubernetes whose kubeadm has all the phases and flags that the host's script uses.
const OLDEST_MINOR: u64 = 27;
pub(super) const NOT_SUPPORTED: &str = "NotSupported";

fn refuse(reason: &str, message: impl Into<String>) -> Result<(), ConditionState> {
    Err(ConditionState::no(reason).with_message(message))
}

/// What can be checked without the snapshot.
pub(super) fn of_request(observed: &Observed, control_plane: &KubeadmCluster) -> Result<(), ConditionState> {
    let etcd = &control_plane.spec.cluster_configuration.etcd;
    if etcd.external.is_some() {
        return refuse(
            NOT_SUPPORTED,
            "The cluster has an external etcd: restore it with that etcd's own tools",
        );
    }
    if let Some(tag) = &etcd.local.image.image_tag {
        check_etcd_version(tag)?;
    }
    if version::parse(&control_plane.control_plane.spec.version).is_some_and(|it| it.minor < OLDEST_MINOR) {
        return refuse(NOT_SUPPORTED, format!("A restore needs Kubernetes 1.{OLDEST_MINOR} or later"));
    }
    match &observed.missing_secret {
        Some(name) => refuse(
            "SecretMissing",
            format!("The new host's bootstrap data needs Secret {name}, which does not exist"),
        ),
        None => Ok(()),
    }
}

pub(super) fn of_machines(observed: &Observed) -> Result<(), ConditionState> {
    let machines = observed.control_plane.iter().flat_map(|it| &it.machines);
    let mut unlisted = Vec::from_iter(machines.map(|machine| machine.metadata.name()));
    unlisted.retain(|name| !observed.request.spec.machines.iter().any(|listed| listed == name));
    if !unlisted.is_empty() {
        let machines = name_some("Machine", &unlisted);
        return refuse(
            "MachinesChanged",
            format!("The control plane has {machines}, which spec.machines does not list"),
        );
    }
    Ok(())
}

pub(super) fn of_snapshot(
    observed: &Observed,
    control_plane: &KubeadmCluster,
    snapshot: &Verified,
) -> Result<(), ConditionState> {
    let (details, desired) = (&snapshot.details, &control_plane.control_plane.spec.version);
    check_owner(observed, snapshot)?;
    check_etcd_version(&details.etcd_version)?;
    if details.is_full {
        let message = "etcd had the alarm NOSPACE when the snapshot was taken, so the restored cluster would refuse every write";
        return refuse("NoSpaceAlarm", message);
    }
    // The new host has the control plane's version, because its image does. It may read the data as an upgrade would.
    let minor = |text: &str| version::parse(text).map(|it| it.minor);
    if !minor(&details.kubernetes_version)
        .zip(minor(desired))
        .is_some_and(|(old, new)| (old..=old + 1).contains(&new))
    {
        let message = format!(
            "The snapshot is of Kubernetes {}, which {desired} cannot start from",
            details.kubernetes_version
        );
        return refuse("VersionSkew", message);
    }
    Ok(())
}

fn check_etcd_version(text: &str) -> Result<(), ConditionState> {
    // An image's tag has a suffix, as in 3.5.10-0.
    match version::parse(text.split('-').next().unwrap_or_default()) {
        Some(found) if found < OLDEST_ETCD => refuse(
            "EtcdTooOld",
            format!("The cluster has etcd {text}, and a restore needs {OLDEST_ETCD} or later"),
        ),
        _ => Ok(()),
    }
}

/// An earlier cluster of the same name has its snapshots in the same folder. The keys tell the two apart, unless they have been
/// rotated since.
fn check_owner(observed: &Observed, snapshot: &Verified) -> Result<(), ConditionState> {
    let name = snapshot.details.name.parse::<SnapshotName>().ok();
    let is_known_own =
        name.zip(observed.newest_snapshot).is_some_and(|(name, newest)| name.is_of_same_cluster(newest));
    for purpose in CertificateSettings::default().purposes() {
        let name = purpose.secret_name(&observed.request.spec.cluster_name);
        let live = fingerprints(purpose, &name, observed.keys.iter().map(AsRef::as_ref));
        match (live, fingerprints(purpose, &name, snapshot.keys.iter())) {
            (None, None) => {
                return refuse(
                    "SecretMissing",
                    format!("Secret {name} does not exist, and the snapshot has no copy"),
                );
            }
            (Some(live), Some(saved)) if !is_known_own && !live.iter().any(|key| saved.contains(key)) => {
                let message = format!(
                    "The snapshot is of another cluster of this name: it has other keys than Secret {name}"
                );
                return refuse("ForeignSnapshot", message);
            }
            _ => {}
        }
    }
    Ok(())
}

/// `None` if there is no such Secret. A damaged one has no fingerprint.
fn fingerprints<'a>(
    purpose: SecretPurpose,
    name: &str,
    mut secrets: impl Iterator<Item = &'a Secret>,
) -> Option<Vec<String>> {
    let secret = secrets.find(|it| it.metadata.name() == name)?;
    Some(purpose.read(secret).map(|pair| pair.public_fingerprints()).unwrap_or_default())
}
