//! The metadata of the Secrets and ConfigMaps that controllers create.

use capstan_api::names::label;
use capstan_api::{Cluster, MetaExt, ObjectMeta, Owner};

pub(crate) fn in_cluster(cluster: &Cluster, name: &str, owner: &Owner) -> ObjectMeta {
    let mut metadata = ObjectMeta {
        namespace: cluster.metadata.namespace.clone(),
        name: Some(name.to_owned()),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, cluster.metadata.name());
    owner.add_to(&mut metadata);
    metadata
}
