//! The Secret with a workload cluster's administrator kubeconfig.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;

use crate::api::names::{label, secret};
use crate::api::{Cluster, MetaExt, ObjectMeta, Timestamp};
use crate::pki::{self, Algorithm, Authority, Purpose};
use crate::runtime::Owner;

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
