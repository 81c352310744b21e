//! Which Clusters a ClusterResourceSet applies to.

use capstan_api::names::{annotation, finalizer};
use capstan_api::{Cluster, ClusterResourceSet, MetaExt, ObjectMeta};

/// An empty selector selects no Cluster.
pub(super) fn selects(set: &ClusterResourceSet, cluster: &ObjectMeta) -> bool {
    let selector = &set.spec.cluster_selector;
    !cluster.is_deleting() && !selector.is_empty() && selector.matches(cluster.labels.as_ref())
}

/// Whether the set's resources may be applied to the Cluster now. The set must have its finalizer first, because that
/// ensures that its entry is removed from the Binding when it is deleted.
pub(super) fn applies_to(set: &ClusterResourceSet, cluster: &Cluster) -> bool {
    selects(set, &cluster.metadata)
        && set.metadata.has_finalizer(finalizer::RESOURCE_SET)
        && !set.metadata.is_deleting()
        && set.metadata.annotation(annotation::PAUSED).is_none()
}
