//! Tells whether a Cluster's teardown has to wait for BeforeClusterDelete.

use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, condition};
use capstan_api::{Cluster, MetaExt};
use capstan_extensions::Extensions;
use capstan_runtime::View;

/// Only a Cluster with a topology has hooks. If the handlers are not known, there may be one.
pub(crate) async fn is_awaited(view: &View, extensions: &Extensions, cluster: &Cluster) -> bool {
    let metadata = &cluster.metadata;
    // An extension that is registered during the teardown must not be called for a cluster that is half gone.
    let reason = cluster.status.conditions.state(condition::DELETING).reason;
    let has_begun = reason.starts_with("WaitingFor") && reason.ends_with("Deletion");
    if !metadata.is_deleting()
        || has_begun
        || cluster.spec.topology.is_none()
        || metadata.annotation(annotation::OK_TO_DELETE).is_some()
    {
        return false;
    }
    let handlers = extensions.handlers(view, Hook::BeforeClusterDelete, &metadata.key().namespace).await;
    !handlers.is_ok_and(|handlers| handlers.is_empty())
}
