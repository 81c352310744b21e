//! Finds a Cluster's EtcdRestore, for the controllers that have to stand back while it runs.

use std::sync::Arc;

use capstan_api::fleet::EtcdRestore;
use capstan_api::{Index, Key, MetaExt};
use capstan_runtime::{View, Wait};

use super::restrictions;

/// The request that counts, if the Cluster has any: one that is under way, or else the oldest that has yet to finish, or else
/// the newest.
pub(crate) async fn current(view: &View, cluster: &Key) -> Result<Option<Arc<EtcdRestore>>, Wait> {
    if !restrictions::is_installed::<EtcdRestore>(view).await? {
        return Ok(None);
    }
    let mut requests = view.find::<EtcdRestore>(Index::cluster(cluster.clone())).await?;
    requests.retain(|it| !it.metadata.is_deleting());
    requests.sort_by_key(|it| it.metadata.creation_timestamp.clone());
    let unfinished = requests.iter().filter(|it| !it.is_finished()).min_by_key(|it| !it.is_under_way());
    Ok(unfinished.or(requests.last()).cloned())
}

pub(crate) async fn is_under_way(view: &View, cluster: &Key) -> Result<bool, Wait> {
    Ok(current(view, cluster).await?.is_some_and(|it| it.is_under_way()))
}
