//! Looks up what a Binding records about a set's resources.

use capstan_api::{
    BoundPayload, BoundSet, ClusterResourceSet, ClusterResourceSetBinding, MetaExt, PayloadRef,
    ResourceSetStrategy,
};

use super::payload::Payload;

/// The schema's limit on the number of sets in a Binding, and on the number of resources for each set.
pub(super) const MAX_ITEMS: usize = 100;

pub(super) fn entry<'a>(
    binding: &'a ClusterResourceSetBinding,
    set: &ClusterResourceSet,
) -> Option<&'a BoundSet> {
    binding.spec.bindings.iter().find(|entry| entry.cluster_resource_set_name == set.metadata.name())
}

pub(super) fn of<'a>(entry: &'a BoundSet, resource: &PayloadRef) -> Option<&'a BoundPayload> {
    entry.resources.iter().find(|record| record.payload == *resource)
}

pub(super) fn overwrites(set: &ClusterResourceSet) -> bool {
    set.spec.strategy == Some(ResourceSetStrategy::Reconcile)
}

/// Whether the resource has been applied and, with the strategy Reconcile, has not changed since.
pub(super) fn is_up_to_date(
    set: &ClusterResourceSet,
    record: Option<&BoundPayload>,
    payload: &Payload,
) -> bool {
    record.is_some_and(|record| record.applied && (!overwrites(set) || record.hash == payload.hash))
}
