//! Gives a foreground deletion the order of a background one.

use capstan_api::{MetaExt, ObjectMeta};

const FINALIZER: &str = "foregroundDeletion";

/// For an object whose own controller deletes its parts, and keeps it until they are gone.
///
/// While the garbage collector's finalizer is there, the collector tries to delete all the parts at once. The webhooks
/// refuse that, and it backs off for up to 1,000 s, which the deletion would then have to wait out.
pub fn release_from_collector(metadata: &mut ObjectMeta) {
    if metadata.is_deleting() && metadata.has_finalizer(FINALIZER) {
        metadata.remove_finalizer(FINALIZER);
    }
}
