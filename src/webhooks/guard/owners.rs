//! Refuses to create an object whose owners are all gone. That happens when a backup is restored with its old owner
//! references. The garbage collector would delete such objects at once, and with them their hosts and keys.

use capstan_api::{Key, MetaExt, ObjectMeta};

use super::{Lookup, Request};

/// Why the creation of `object` is refused. `None` if it has no owners, or one that exists or is of a kind that is not
/// checked.
pub(super) async fn refusal_reason(
    lookup: &Lookup,
    request: &Request,
    object: &ObjectMeta,
) -> anyhow::Result<Option<String>> {
    for owner in object.owners() {
        let Some(kind) = lookup.kind_of(owner).await? else { return Ok(None) };
        let found = lookup.metadata(&kind, &Key::new(&request.namespace, &owner.name)).await?;
        if found.is_some_and(|found| found.uid() == owner.uid) {
            return Ok(None);
        }
    }
    Ok(object.owners().first().map(|owner| {
        format!(
            "there is no {} {} with the UID {}, so the garbage collector would delete this object at once. \
             To restore it from a backup, remove its metadata.ownerReferences",
            owner.kind, owner.name, owner.uid
        )
    }))
}
