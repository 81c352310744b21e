//! Keeps a cluster's keys until the Cluster is gone, whichever provider made them.
//!
//! The garbage collector deletes a Secret once all its owners are gone. So when the control plane that owns the keys
//! may go first, the Cluster becomes an owner too. A Secret with no owner is the user's, and gets none.

use k8s_openapi::api::core::v1::Secret;

use crate::api::names::secret;
use crate::api::{Cluster, MetaExt, ObjectMeta, Resource};
use crate::contract::{ControlPlane, Referent};
use crate::pki::Settings;
use crate::runtime::{Hold, Owner, View, Write};

/// The names of the Secrets with a cluster's certificate authorities, service-account keys and kubeconfig.
pub fn key_secrets(cluster: &str) -> impl Iterator<Item = String> {
    let purposes = Settings { has_external_etcd: true, ..Settings::default() }.purposes();
    purposes.map(|purpose| purpose.secret_name(cluster)).chain([secret::kubeconfig(cluster)])
}

/// The keys that could lose their owners. Under a control plane that stays there are none, so it remains the only
/// owner, as other tools expect.
pub(super) async fn at_risk(
    view: &View,
    cluster: &Cluster,
    control_plane: Option<&Referent<ControlPlane>>,
) -> Result<Vec<ObjectMeta>, Hold> {
    let may_lose_owner = match control_plane {
        Some(Referent::Found(found)) => found.metadata.is_deleting(),
        Some(Referent::Absent(..)) => {
            cluster.metadata.is_deleting()
                || cluster.status.initialization.control_plane_initialized == Some(true)
        }
        Some(Referent::Unusable(_)) => false,
        // Cluster API gives the keys of such a cluster to its first Machine's KubeadmConfig.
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
    let mut wanted = key.clone();
    Owner::of(cluster).add_to(&mut wanted);
    Write::edit_metadata(&Secret::KIND, key, &wanted)
}
