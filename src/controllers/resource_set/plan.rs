//! Decides a set's finalizer and owner references, and which Bindings go.

use std::collections::HashSet;

use capstan_api::names::finalizer;
use capstan_api::{
    Cluster, ClusterResourceSet, ClusterResourceSetBinding, MetaExt, Owner, Resource, SignedDuration,
};
use capstan_runtime::{Plan, Precondition, Write};

use super::{Observed, status};
use crate::shared::foreground::release_from_collector;
use crate::shared::owners;

/// How long a restored Binding waits for its Cluster.
const TIME_TO_RESTORE: SignedDuration = SignedDuration::from_hours(1);

pub(super) fn plan(observed: &Observed) -> Plan<ClusterResourceSet> {
    let set = &*observed.stocked.set;
    let mut plan = Plan::new(set);
    if set.metadata.is_deleting() {
        observed.bindings.iter().for_each(|(binding, _)| plan.write_independently(leave(set, binding)));
        release_payloads(observed, &mut plan);
        release_from_collector(&mut plan.object.metadata);
        plan.object.metadata.remove_finalizer(finalizer::RESOURCE_SET);
        return plan;
    }
    plan.object.metadata.add_finalizer(finalizer::RESOURCE_SET);
    plan.debounce_for(observed.targets.len());
    own_payloads(observed, &mut plan);
    delete_orphans(observed, &mut plan);
    update_former_dependents(observed, &mut plan);
    status::report(observed, &mut plan);
    plan
}

/// What the set has installed stays in the cluster.
fn leave(set: &ClusterResourceSet, binding: &ClusterResourceSetBinding) -> Option<Write> {
    let (mut rest, owner) = (binding.clone(), Owner::of(set));
    rest.spec.bindings.retain(|entry| entry.cluster_resource_set_name != set.metadata.name());
    if rest.spec.bindings.is_empty() {
        return Write::delete_unchanged(&ClusterResourceSetBinding::KIND, &binding.metadata);
    }
    rest.metadata.owner_references.iter_mut().for_each(|owners| owners.retain(|it| !owner.is_named_by(it)));
    Write::edit(binding, &rest)
}

/// The user made these, and may have no other copy. The garbage collector would delete them with the set.
fn release_payloads(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    let owner = Owner::of(&*observed.stocked.set);
    for (kind, live) in &observed.owned {
        let mut wanted = live.clone();
        wanted.owner_references.get_or_insert_default().retain(|it| !owner.is_named_by(it));
        plan.write_independently(Write::edit_metadata(kind, live, &wanted));
    }
}

/// `clusterctl move` finds a payload by this reference. As in Cluster API, a set that selects nothing takes none.
fn own_payloads(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    if observed.targets.is_empty() {
        return;
    }
    let mut seen = HashSet::new();
    let holders = observed.stocked.payloads.iter().filter_map(|payload| payload.holder.as_ref());
    for (kind, live) in holders.filter(|(_, live)| !live.is_deleting() && seen.insert(live.uid())) {
        let mut wanted = live.clone();
        Owner::of(&*observed.stocked.set).add_to(&mut wanted);
        plan.write_independently(Write::edit_metadata(kind, live, &wanted));
    }
}

/// The set still owns the payloads that it no longer lists, and the Bindings of Clusters that it no longer selects.
fn update_former_dependents(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    let selected: HashSet<&str> = observed.targets.iter().map(|target| target.name.as_str()).collect();
    let bindings = (observed.bindings.iter())
        .filter(|(binding, has_cluster)| *has_cluster && !selected.contains(binding.metadata.name()))
        .map(|(binding, _)| (ClusterResourceSetBinding::KIND, &binding.metadata));
    for (kind, live) in observed.owned.iter().map(|(kind, live)| (kind.clone(), live)).chain(bindings) {
        let is_unwritten = |write: &Write| plan.writes().all(|it| it.kind != kind || it.key != write.key);
        plan.write_independently(owners::version_update(&kind, live).filter(is_unwritten));
    }
}

/// A Binding that outlived its Cluster would keep the resources from the next Cluster of that name. But one that the
/// set has never owned has been restored, and its Cluster may follow.
fn delete_orphans(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    for (binding, _) in observed.bindings.iter().filter(|(_, has_cluster)| !has_cluster) {
        let metadata = &binding.metadata;
        let is_owned = metadata.owners().iter().any(|owner| owner.uid == observed.stocked.set.metadata.uid());
        let deadline =
            metadata.creation_timestamp.as_ref().and_then(|at| at.0.checked_add(TIME_TO_RESTORE).ok());
        if let Some(deadline) = deadline.filter(|deadline| !is_owned && observed.now < *deadline) {
            plan.requeue_at(deadline);
        } else if let Some(delete) = Write::delete(&ClusterResourceSetBinding::KIND, metadata) {
            let cluster = metadata.key().sibling(&binding.spec.cluster_name);
            plan.write_independently([delete.requiring([Precondition::absent(&Cluster::KIND, cluster)])]);
        }
    }
}
