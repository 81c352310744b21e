//! The controller that installs the resources of all ClusterResourceSets into one Cluster, and records them in the
//! Cluster's Binding.

use std::sync::Arc;

use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::{
    BoundPayload, BoundSet, Cluster, ClusterResourceSet, ClusterResourceSetBinding, Index, MetaExt, Owner,
    PayloadRef, Resource, Timestamp,
};
use capstan_extensions::Extensions;
use capstan_runtime::{Plan, ReconcileError, View, WaitingFor, Write};

use super::applier::{Install, ManifestApplier};
use super::payload::{Payload, SetWithPayloads};
use super::progress::{Attempts, ResourceId};
use super::record::{self, MAX_ITEMS};
use super::selection::applies_to;
use super::shared_state::SharedState;
use crate::shared::{Controller, deletion_hook};

pub(super) struct BindingController {
    pub shared: Arc<SharedState>,
    pub extensions: Extensions,
}

pub(super) struct Observed {
    pub cluster: Arc<Cluster>,
    pub binding: Option<Arc<ClusterResourceSetBinding>>,
    /// The sets that apply to the Cluster, in order of name.
    pub sets: Vec<SetWithPayloads>,
    pub attempts: Attempts,
    /// Why the cluster cannot be reached.
    pub outage: Option<String>,
    pub now: Timestamp,
}

impl Controller for BindingController {
    type Object = Cluster;
    const NAME: &'static str = "clusterresourcesetbinding";
    const IS_PRIMARY: bool = false;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        if deletion_hook::is_awaited(view, &self.extensions, cluster).await {
            return Ok(Plan::new(&**cluster));
        }
        let (SharedState { workloads, payload_cache, progress }, key) =
            (&*self.shared, cluster.metadata.key());
        let binding = view.get::<ClusterResourceSetBinding>(&key).await?;
        let mut observed = Observed {
            cluster: cluster.clone(),
            binding: binding.clone(),
            sets: Vec::new(),
            attempts: Attempts::default(),
            outage: None,
            now: view.now(),
        };
        let in_namespace = view.find_partial::<ClusterResourceSet>(Index::namespace(key.namespace)).await?;
        for set in in_namespace.objects.iter().filter(|set| applies_to(set, cluster)) {
            observed.sets.push(payload_cache.read_payloads(view, set).await?);
        }
        if let Some(binding) = binding.filter(|_| !observed.sets.is_empty()) {
            let uid = binding.metadata.uid();
            observed.attempts = progress.edit(uid, |attempts| {
                forget_recorded(&binding, &observed.sets, attempts);
                attempts.clone()
            });
            match workloads.connect(view, cluster) {
                Ok(connection) => view.set_executor(Arc::new(ManifestApplier {
                    management: view.client().clone(),
                    workload: connection.view().client().clone(),
                    progress: progress.clone(),
                    binding_uid: uid.to_owned(),
                    sets: observed.sets.clone(),
                    served: Default::default(),
                })),
                Err(outage) => observed.outage = Some(outage.message),
            }
        }
        Ok(plan(&observed))
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

/// Forgets the attempts for the resources that the Binding records as applied. From then on only the Binding counts, so
/// a user who removes a record gets the resource applied again.
fn forget_recorded(binding: &ClusterResourceSetBinding, sets: &[SetWithPayloads], attempts: &mut Attempts) {
    for SetWithPayloads { set, .. } in sets {
        let records = record::entry(binding, set).into_iter().flat_map(|entry| &entry.resources);
        for record in records.filter(|record| record.applied) {
            attempts.by_resource.remove(&ResourceId::new(set, &record.payload));
        }
    }
}

pub(super) fn plan(observed: &Observed) -> Plan<Cluster> {
    let (cluster, live) = (&observed.cluster.metadata, observed.binding.as_deref());
    let mut plan = Plan::new(&*observed.cluster);
    if cluster.is_deleting() {
        plan.write(live.and_then(|live| Write::delete(&ClusterResourceSetBinding::KIND, &live.metadata)));
        return plan;
    }
    if observed.sets.is_empty() || live.is_some_and(|live| live.metadata.is_deleting()) {
        return plan;
    }
    // A restored Cluster's Binding may not have been restored yet. Without the Binding, resources with the strategy
    // ApplyOnce would be applied again.
    if live.is_none() && observed.cluster.is_take_over_held() {
        plan.wait(WaitingFor::TakeOver, "The Cluster is held, and has no ClusterResourceSetBinding");
        return plan;
    }

    let mut binding = live.cloned().unwrap_or_else(|| {
        let mut new = ClusterResourceSetBinding::default();
        (new.metadata.namespace, new.metadata.name) = (cluster.namespace.clone(), cluster.name.clone());
        cluster.name().clone_into(&mut new.spec.cluster_name);
        new
    });
    let mut installs = Vec::new();
    for (position, SetWithPayloads { set, payloads }) in observed.sets.iter().enumerate() {
        let Some(entry) = ensure_entry(&mut binding, set) else { continue };
        for (index, (resource, payload)) in set.spec.resources.iter().zip(payloads).enumerate() {
            let is_repeat = set.spec.resources[..index].contains(resource);
            let Some((source, _)) = payload.source.as_ref().filter(|_| !is_repeat) else { continue };
            if (ResourceInCluster { observed, set, resource, payload }).update_record(entry, &mut plan) {
                installs.push(Write::external(
                    source,
                    &resource.name,
                    Install { set: position, resource: index },
                ));
            }
        }
    }

    let Some(live) = live else {
        plan.write(Write::create(&binding));
        return plan;
    };
    plan.write(Write::edit(live, &binding));
    if !installs.is_empty() {
        plan.write_all(installs);
        // The next reconcile records the results in the Binding.
        plan.requeue_at(observed.now);
    }
    plan
}

/// The set's entry in the Binding, which is added if it is missing. `None` if the Binding is full.
fn ensure_entry<'a>(
    binding: &'a mut ClusterResourceSetBinding,
    set: &ClusterResourceSet,
) -> Option<&'a mut BoundSet> {
    let name = set.metadata.name();
    if record::entry(binding, set).is_none() {
        if binding.spec.bindings.len() >= MAX_ITEMS {
            return None;
        }
        binding
            .spec
            .bindings
            .push(BoundSet { cluster_resource_set_name: name.to_owned(), resources: Vec::new() });
    }
    Owner::of(set).add_to(&mut binding.metadata);
    binding.spec.bindings.iter_mut().find(|entry| entry.cluster_resource_set_name == name)
}

/// One resource of one set, in the Cluster that is being reconciled.
struct ResourceInCluster<'a> {
    observed: &'a Observed,
    set: &'a ClusterResourceSet,
    resource: &'a PayloadRef,
    payload: &'a Payload,
}

impl ResourceInCluster<'_> {
    /// Brings the resource's record in the Binding up to date, and returns whether to apply its objects now.
    fn update_record(&self, entry: &mut BoundSet, plan: &mut Plan<Cluster>) -> bool {
        let Self { observed, set, resource, payload } = *self;
        let record = record::of(entry, resource);
        if record::is_up_to_date(set, record, payload) {
            return false;
        }
        let was_applied = record.is_some_and(|record| record.applied);
        if payload.size.is_err() {
            self.record(entry, false, None);
            return false;
        }
        if let Some(attempt) = observed.attempts.for_hash(&ResourceId::new(set, resource), &payload.hash) {
            if attempt.is_complete() {
                self.record(entry, true, payload.hash.clone());
                return false;
            }
            if let Some((refusal, next_round)) = attempt.refusal().zip(attempt.next_round()) {
                self.record(entry, false, payload.hash.clone());
                let message = format!("ClusterResourceSet {}: {resource}: {refusal}", set.metadata.name());
                plan.wait(WaitingFor::WorkloadCluster, message);
                if observed.now < next_round {
                    plan.requeue_at(next_round);
                    return false;
                }
            }
        }
        if let Some(outage) = &observed.outage {
            plan.wait(WaitingFor::WorkloadCluster, outage);
            return false;
        }
        // The record is marked as not applied before the overwrite starts. Otherwise, if the overwrite were interrupted
        // and the user then reverted the resource, the old version would seem to be fully applied.
        if was_applied {
            self.record(entry, false, payload.hash.clone());
        }
        true
    }

    /// `lastAppliedTime` changes only if the rest of the record does, so that a retry with the same result writes
    /// nothing.
    fn record(&self, entry: &mut BoundSet, applied: bool, hash: Option<String>) {
        let time = ObservedAt { generation: None, now: self.observed.now }.time();
        let new =
            BoundPayload { payload: self.resource.clone(), applied, hash, last_applied_time: Some(time) };
        match entry.resources.iter_mut().find(|old| old.payload == new.payload) {
            Some(old) if (old.applied, &old.hash) == (new.applied, &new.hash) => {}
            Some(old) => *old = new,
            None => {
                if entry.resources.len() >= MAX_ITEMS {
                    entry.resources.retain(|old| self.set.spec.resources.contains(&old.payload));
                }
                entry.resources.push(new);
            }
        }
    }
}
