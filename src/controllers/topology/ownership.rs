//! The labels that mark an object as belonging to a Cluster's topology.

use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{Cluster, MetaExt, ObjectMeta, Resource};

pub(super) fn label_cluster(cluster: &mut ObjectMeta) {
    let name = cluster.name().to_owned();
    cluster.set_label(label::CLUSTER_NAME, &name);
    cluster.set_label(label::TOPOLOGY_OWNED, "");
}

pub(super) fn is_owned(object: &ObjectMeta, cluster: &Cluster) -> bool {
    object.label(label::TOPOLOGY_OWNED).is_some()
        && object.label(label::CLUSTER_NAME) == Some(cluster.metadata.name())
}

/// Finds the MachineDeployment or MachinePool whose label `key` has the name of an entry in the topology. It is an
/// error if there are several.
pub(super) fn find_group<'a, K: Resource>(
    groups: &'a [Arc<K>],
    key: &str,
    name: &str,
) -> Result<Option<&'a K>, String> {
    let mut named = groups
        .iter()
        .filter(|it| it.meta().label(label::TOPOLOGY_OWNED).is_some() && it.meta().label(key) == Some(name));
    match (named.next(), named.next()) {
        (Some(one), Some(other)) => Err(format!(
            "{}s {} and {} both have the label {key}={name}",
            K::KIND.name,
            one.meta().name(),
            other.meta().name()
        )),
        (found, _) => Ok(found.map(AsRef::as_ref)),
    }
}
