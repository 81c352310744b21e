//! Deletes the snapshots that are past their retention.

use capstan_api::SignedDuration;
use capstan_runtime::LeaseFence;
use object_store::ObjectStoreExt;

use crate::bucket::Listing;
use crate::{Bucket, Failure, SnapshotName};

/// After a long outage, the snapshots from before it must not all go as soon as one new one is there.
const ALWAYS_KEPT: usize = 3;
/// Data without a manifest that is younger than this may still be being written, as by a former leader.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_hours(24);

impl Bucket {
    /// Ages count from `newest`, the newest good snapshot. So nothing more expires while snapshots fail.
    pub async fn prune(
        &self,
        newest: SnapshotName,
        retention: SignedDuration,
        fence: &LeaseFence,
    ) -> Result<(), Failure> {
        let listing = self.list().await?;
        for name in expired(&listing, newest, retention) {
            self.delete(name, fence).await?;
        }
        Ok(())
    }

    /// The manifest goes first, so that no snapshot is ever listed without its data.
    pub(crate) async fn delete(&self, name: SnapshotName, fence: &LeaseFence) -> Result<(), Failure> {
        for path in [self.manifest_path(name), self.data_path(name)].iter().take_while(|_| fence.is_open()) {
            match self.objects.delete(path).await {
                Err(object_store::Error::NotFound { .. }) => {}
                deleted => self.explain(deleted)?,
            }
        }
        Ok(())
    }
}

/// The snapshots of an earlier cluster of the same name are never among these. If a lost cluster has been created again
/// empty, they are all that is left of it.
fn expired(listing: &Listing, newest: SnapshotName, retention: SignedDuration) -> Vec<SnapshotName> {
    let is_own = |name: &SnapshotName| name.origin == newest.origin && *name <= newest;
    let age = |name: &SnapshotName| newest.taken_at.duration_since(name.taken_at);
    let whole = Vec::from_iter(listing.manifests.intersection(&listing.data).copied().filter(is_own));
    let old = whole.into_iter().rev().skip(ALWAYS_KEPT).filter(|name| age(name) > retention);
    let partial = listing.manifests.symmetric_difference(&listing.data).copied();
    old.chain(partial.filter(|name| is_own(name) && age(name) > ABANDONED_AFTER)).collect()
}
