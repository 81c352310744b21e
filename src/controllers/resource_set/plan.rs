//! Decides a ClusterResourceSet's finalizer, the owner references of its resources, and which Bindings to clean up.

use std::collections::HashSet;

use capstan_api::names::finalizer;
use capstan_api::{
    Cluster, ClusterResourceSet, ClusterResourceSetBinding, MetaExt, Owner, Resource, SignedDuration,
};
use capstan_runtime::{Plan, Precondition, Write};

use super::observed::{BindingWithCluster, Observed};
use super::status;
use crate::shared::foreground::release_from_collector;
use crate::shared::owners;

/// How long a restored Binding is kept while its Cluster does not exist.
const TIME_TO_RESTORE: SignedDuration = SignedDuration::from_hours(1);

pub(super) fn plan(observed: &Observed) -> Plan<ClusterResourceSet> {
    let set = &*observed.resource_set.set;
    let mut plan = Plan::new(set);
    if set.metadata.is_deleting() {
        for BindingWithCluster { binding, .. } in &observed.bindings {
            plan.add_write_chain(remove_from_binding(set, binding));
        }
        release_payloads(observed, &mut plan);
        release_from_collector(&mut plan.object.metadata);
        plan.object.metadata.remove_finalizer(finalizer::RESOURCE_SET);
        return plan;
    }
    plan.object.metadata.add_finalizer(finalizer::RESOURCE_SET);
    plan.debounce_for(observed.clusters.len());
    own_payloads(observed, &mut plan);
    delete_orphans(observed, &mut plan);
    update_former_dependents(observed, &mut plan);
    status::report(observed, &mut plan);
    plan
}

/// Removes the set's entry, and deletes the Binding if no other entry is left. The objects that the set has installed
/// stay in the cluster.
fn remove_from_binding(set: &ClusterResourceSet, binding: &ClusterResourceSetBinding) -> Option<Write> {
    let (mut remaining, owner) = (binding.clone(), Owner::of(set));
    remaining.spec.bindings.retain(|entry| entry.cluster_resource_set_name != set.metadata.name());
    if remaining.spec.bindings.is_empty() {
        return Write::delete_unchanged(&ClusterResourceSetBinding::KIND, &binding.metadata);
    }
    if let Some(owners) = &mut remaining.metadata.owner_references {
        owners.retain(|it| !owner.is_named_by(it));
    }
    Write::edit(binding, &remaining)
}

/// Removes the set's owner reference from its Secrets and ConfigMaps. Otherwise the garbage collector would delete them
/// with the set, and the user may have no other copy.
fn release_payloads(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    let owner = Owner::of(&*observed.resource_set.set);
    for (kind, live) in &observed.owned {
        let mut desired = live.clone();
        desired.owner_references.get_or_insert_default().retain(|it| !owner.is_named_by(it));
        plan.add_write_chain(Write::edit_metadata(kind, live, &desired));
    }
}

/// `clusterctl move` finds a set's Secrets and ConfigMaps by this owner reference. As in Cluster API, a set that
/// selects no Cluster does not become their owner.
fn own_payloads(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    if observed.clusters.is_empty() {
        return;
    }
    let mut seen = HashSet::new();
    let sources = observed.resource_set.payloads.iter().filter_map(|payload| payload.source.as_ref());
    for (kind, live) in sources.filter(|(_, live)| !live.is_deleting() && seen.insert(live.uid())) {
        let mut desired = live.clone();
        Owner::of(&*observed.resource_set.set).add_to(&mut desired);
        plan.add_write_chain(Write::edit_metadata(kind, live, &desired));
    }
}

/// Updates the API version in the owner references that nothing else updates. The set still owns the resources that it
/// no longer lists, and the Bindings of the Clusters that it no longer selects.
fn update_former_dependents(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    let selected: HashSet<&str> = observed.clusters.iter().map(|cluster| cluster.name.as_str()).collect();
    let bindings = (observed.bindings.iter())
        .filter(|it| it.has_cluster && !selected.contains(it.binding.metadata.name()))
        .map(|it| (ClusterResourceSetBinding::KIND, &it.binding.metadata));
    for (kind, live) in observed.owned.iter().map(|(kind, live)| (kind.clone(), live)).chain(bindings) {
        let is_unwritten = |write: &Write| plan.writes().all(|it| it.kind != kind || it.key != write.key);
        plan.add_write_chain(owners::version_update(&kind, live).filter(is_unwritten));
    }
}

/// Deletes the Bindings whose Cluster does not exist, because they would stop the resources from being applied to a new
/// Cluster of the same name. But a Binding that the set has never owned comes from a restore, and is kept for a while
/// in case its Cluster is restored too.
fn delete_orphans(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    for BindingWithCluster { binding, .. } in observed.bindings.iter().filter(|it| !it.has_cluster) {
        let metadata = &binding.metadata;
        let is_owned =
            metadata.owners().iter().any(|owner| owner.uid == observed.resource_set.set.metadata.uid());
        let deadline =
            metadata.creation_timestamp.as_ref().and_then(|at| at.0.checked_add(TIME_TO_RESTORE).ok());
        if let Some(deadline) = deadline.filter(|deadline| !is_owned && observed.now < *deadline) {
            plan.requeue_at(deadline);
        } else if let Some(delete) = Write::delete(&ClusterResourceSetBinding::KIND, metadata) {
            let cluster = metadata.key().sibling(&binding.spec.cluster_name);
            plan.add_write_chain([delete.requiring([Precondition::absent(&Cluster::KIND, cluster)])]);
        }
    }
}
