//! Refuses a new object whose owners are all gone. A backup that is restored with its old owner references has such
//! objects, and the garbage collector would delete them at once, with their hosts and keys.

use capstan_api::{Key, MetaExt, ObjectMeta};

use super::{Lookup, Request};

pub(super) async fn objection(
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
