//! Keeps the Secrets with a cluster's keys until the Cluster is deleted, whichever provider created them.
//!
//! The garbage collector deletes a Secret once all its owners are gone. So if the control plane that owns the keys may
//! be deleted first, the Cluster becomes an owner too. A Secret with no owner belongs to the user, and is given no
//! owner.

use capstan_api::contract::{ControlPlane, ExternalLookup};
use capstan_api::pki::key_secrets;
use capstan_api::{Cluster, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::{View, Wait, Write};
use k8s_openapi::api::core::v1::Secret;

/// The Secrets whose owners could be deleted before the Cluster. There are none while the control plane exists and is
/// not being deleted, so it remains their only owner, as other tools expect.
pub(super) async fn at_risk(
    view: &View,
    cluster: &Cluster,
    control_plane: Option<&ExternalLookup<ControlPlane>>,
) -> Result<Vec<ObjectMeta>, Wait> {
    let may_lose_owner = match control_plane {
        Some(ExternalLookup::Found(found)) => found.metadata.is_deleting(),
        Some(ExternalLookup::Absent(..)) => {
            cluster.metadata.is_deleting()
                || cluster.status.initialization.control_plane_initialized == Some(true)
        }
        Some(ExternalLookup::Unusable(_)) => false,
        // With no control plane provider, Cluster API makes the first Machine's KubeadmConfig the owner of the keys.
        None => cluster.spec.topology.is_none(),
    };
    let (key, mut keys) = (cluster.metadata.key(), Vec::new());
    if may_lose_owner {
        for name in key_secrets(&key.name) {
            keys.extend(view.metadata::<Secret>(&key.sibling(name)).await?);
        }
    }
    Ok(keys)
}

pub(super) fn adopt(cluster: &Cluster, key: &ObjectMeta) -> Option<Write> {
    if key.owners().is_empty() || key.is_deleting() {
        return None;
    }
    let mut desired = key.clone();
    Owner::of(cluster).add_to(&mut desired);
    Write::edit_metadata(&Secret::KIND, key, &desired)
}
