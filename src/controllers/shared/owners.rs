//! Keeps the API versions in owner references current.
//!
//! The garbage collector cannot resolve a reference whose version is no longer served, and then never deletes the object.

use capstan_api::contract::ProviderKind;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, ObjectMeta, is_own_kind, update_owner_versions};
use capstan_runtime::{View, Write};

/// The patch that brings an object's references to Capstan's kinds to their present versions. It adds no owner.
pub fn version_update(kind: &Kind, live: &ObjectMeta) -> Option<Write> {
    let mut wanted = live.clone();
    update_owner_versions(&mut wanted);
    Write::edit_metadata(kind, live, &wanted).filter(|_| !live.is_deleting())
}

/// Also updates references to providers' kinds. A provider may prefer any version that it serves, and would write that
/// back, so only a version that is no longer served is replaced.
pub(super) async fn update_versions(view: &View, metadata: &mut ObjectMeta) {
    update_owner_versions(metadata);
    for reference in metadata.owner_references.iter_mut().flatten().filter(|owner| !is_own_kind(owner)) {
        let Some((group, version)) = reference.api_version.split_once('/') else { continue };
        let index = CustomResourceDefinition::of_kind(group, &reference.kind);
        let Ok(definitions) = view.find::<CustomResourceDefinition>(index).await else { continue };
        let definitions = || definitions.iter().map(AsRef::as_ref);
        if ProviderKind::resolve_at(group, version, &reference.kind, definitions()).is_err()
            && let Ok(present) = ProviderKind::resolve(group, &reference.kind, definitions())
        {
            reference.api_version = present.kind.api_version();
        }
    }
}
