//! Makes a foreground deletion run in the same order as a background deletion.

use capstan_api::{MetaExt, ObjectMeta};

const FINALIZER: &str = "foregroundDeletion";

/// Removes the garbage collector's `foregroundDeletion` finalizer. This is for an object whose own controller deletes
/// its dependents, and keeps the object until they are gone.
///
/// While that finalizer is present, the garbage collector tries to delete all the dependents at once. The webhooks
/// refuse that, so the collector backs off for up to 1,000 s, and the deletion would have to wait that long.
pub fn release_from_collector(metadata: &mut ObjectMeta) {
    if metadata.is_deleting() && metadata.has_finalizer(FINALIZER) {
        metadata.remove_finalizer(FINALIZER);
    }
}
