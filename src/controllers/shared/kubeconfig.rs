//! Creates and renews the Secret that has a workload cluster's administrator kubeconfig.

use anyhow::Context;
use capstan_api::names::secret;
use capstan_api::pki::{self, Algorithm, Authority, KeyPair, SecretPurpose, Validity};
use capstan_api::{Cluster, MetaExt, Owner, Resource, Timestamp};
use capstan_runtime::{Plan, Write};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use super::metadata;

/// Builds a new kubeconfig Secret. Returns `None` while the Cluster has no control plane endpoint.
pub fn secret(
    cluster: &Cluster,
    ca_secret: &Secret,
    algorithm: Algorithm,
    owner: &Owner,
    now: Timestamp,
) -> anyhow::Result<Option<Secret>> {
    let Some(address) = cluster.spec.control_plane_endpoint.address() else { return Ok(None) };
    let name = cluster.metadata.name();
    let authority = Authority::load(&SecretPurpose::ClusterCa.read(ca_secret)?)?;
    let kubeconfig = pki::admin_kubeconfig(name, &format!("https://{address}"), &authority, algorithm, now)?;
    Ok(Some(Secret {
        metadata: metadata::in_cluster(cluster, &secret::kubeconfig(name), owner),
        type_: Some(secret::TYPE.to_owned()),
        data: Some([(secret::VALUE.to_owned(), ByteString(kubeconfig.into_bytes()))].into()),
        ..Secret::default()
    }))
}

/// Whether the Secret is a kubeconfig that Capstan or Cluster API generated, and the Cluster is its only owner.
pub fn is_made_for(cluster: &Cluster, live: &Secret) -> bool {
    let (metadata, owner) = (&live.metadata, Owner::of(cluster));
    metadata.name() == secret::kubeconfig(cluster.metadata.name())
        && live.type_.as_deref() == Some(secret::TYPE)
        && !metadata.owners().is_empty()
        && metadata.owners().iter().all(|reference| owner.is_named_by(reference))
}

fn contents(live: &Secret) -> Option<&[u8]> {
    Some(&live.data.as_ref()?.get(secret::VALUE)?.0)
}

/// The validity period of the kubeconfig's client certificate, if that can be read.
pub fn validity(live: &Secret) -> Option<Validity> {
    pki::kubeconfig_validity(contents(live)?)
}

/// Returns the expiry of the client certificate, if half of its validity period has passed. Before that, this returns
/// `None` and requeues the plan for the halfway point.
pub fn past_half_life<K: Clone>(live: &Secret, now: Timestamp, plan: &mut Plan<K>) -> Option<Timestamp> {
    let validity = validity(live)?;
    if now < validity.half_life() {
        plan.requeue_at(validity.half_life());
        return None;
    }
    Some(validity.not_after)
}

/// Renews the kubeconfig once half of its validity period has passed.
pub fn renew<K: Clone>(
    live: &Secret,
    cluster: &Cluster,
    ca_secret: &Secret,
    algorithm: Algorithm,
    now: Timestamp,
    plan: &mut Plan<K>,
) -> anyhow::Result<()> {
    if past_half_life(live, now, plan).is_none() {
        return Ok(());
    }
    plan.write(reissue(live, cluster, &SecretPurpose::ClusterCa.read(ca_secret)?, algorithm, now)?);
    plan.normal_event("KubeconfigRenewed", format!("Renewed {} {}", Secret::KIND.name, live.metadata.name()));
    Ok(())
}

/// The server address is kept, because a user may have changed it to one that the manager can reach.
pub fn reissue(
    live: &Secret,
    cluster: &Cluster,
    ca: &KeyPair,
    algorithm: Algorithm,
    now: Timestamp,
) -> anyhow::Result<Option<Write>> {
    let server =
        contents(live).and_then(pki::kubeconfig_server).context("the kubeconfig to renew names no server")?;
    let renewed =
        pki::admin_kubeconfig(cluster.metadata.name(), &server, &Authority::load(ca)?, algorithm, now)?;
    let mut desired = live.clone();
    desired.data.get_or_insert_default().insert(secret::VALUE.to_owned(), ByteString(renewed.into_bytes()));
    Ok(Write::edit(live, &desired))
}

/// The PEM of the CAs that the kubeconfig trusts.
pub fn authorities(live: &Secret) -> Option<String> {
    pki::kubeconfig_authorities(contents(live)?)
}
