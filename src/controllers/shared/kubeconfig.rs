//! The Secret with a workload cluster's administrator kubeconfig.

use anyhow::Context;
use capstan_api::names::{label, secret};
use capstan_api::pki::{self, Algorithm, Authority, Purpose, Validity};
use capstan_api::{Cluster, MetaExt, ObjectMeta, Owner, Resource, Timestamp};
use capstan_runtime::{Plan, Write};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

/// `signer` is the Secret of the cluster's CA. `None` while the Cluster has no endpoint.
pub fn secret(
    cluster: &Cluster,
    signer: &Secret,
    algorithm: Algorithm,
    owner: &Owner,
    now: Timestamp,
) -> anyhow::Result<Option<Secret>> {
    let Some(address) = cluster.spec.control_plane_endpoint.address() else { return Ok(None) };
    let name = cluster.metadata.name();
    let authority = Authority::load(&Purpose::ClusterCa.read(signer)?)?;
    let kubeconfig = pki::admin_kubeconfig(name, &format!("https://{address}"), &authority, algorithm, now)?;
    let mut metadata = ObjectMeta {
        name: Some(secret::kubeconfig(name)),
        namespace: cluster.metadata.namespace.clone(),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, name);
    owner.add_to(&mut metadata);
    Ok(Some(Secret {
        metadata,
        type_: Some(secret::TYPE.to_owned()),
        data: Some([(secret::VALUE.to_owned(), ByteString(kubeconfig.into_bytes()))].into()),
        ..Secret::default()
    }))
}

/// Whether it is a kubeconfig that a manager made, and that the Cluster owns.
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

pub fn validity(live: &Secret) -> Option<Validity> {
    pki::kubeconfig_validity(contents(live)?)
}

/// When its client certificate runs out, if half of its life is over. Until then, the plan is woken for that moment.
pub fn past_half_life<K: Clone>(live: &Secret, now: Timestamp, plan: &mut Plan<K>) -> Option<Timestamp> {
    let validity = validity(live)?;
    if now < validity.half_life() {
        plan.requeue_at(validity.half_life());
        return None;
    }
    Some(validity.not_after)
}

/// Renews it at half-life. Its server stays, since that may have been edited to an address that the manager can reach.
pub fn renew<K: Clone>(
    live: &Secret,
    cluster: &Cluster,
    signer: &Secret,
    algorithm: Algorithm,
    now: Timestamp,
    plan: &mut Plan<K>,
) -> anyhow::Result<()> {
    if past_half_life(live, now, plan).is_none() {
        return Ok(());
    }
    let server =
        contents(live).and_then(pki::kubeconfig_server).context("the one to renew names no server")?;
    let authority = Authority::load(&Purpose::ClusterCa.read(signer)?)?;
    let fresh = pki::admin_kubeconfig(cluster.metadata.name(), &server, &authority, algorithm, now)?;
    let mut wanted = live.clone();
    wanted.data.get_or_insert_default().insert(secret::VALUE.to_owned(), ByteString(fresh.into_bytes()));
    plan.write(Write::edit(live, &wanted));
    plan.normal_event("KubeconfigRenewed", format!("Renewed {} {}", Secret::KIND.name, live.metadata.name()));
    Ok(())
}
