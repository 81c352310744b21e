//! One Cluster's part: installs what is due, and keeps the record in the Cluster's Binding.

use std::sync::Arc;

use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::names::{annotation, finalizer};
use capstan_api::{
    BoundPayload, BoundSet, Cluster, ClusterResourceSet, ClusterResourceSetBinding, Index, MetaExt, Owner,
    PayloadRef, Resource, Timestamp,
};
use capstan_runtime::{Plan, ReconcileError, View, WaitingFor, Write};

use super::courier::{Courier, Install};
use super::ledger::{Attempts, Slot};
use super::payload::Payload;
use super::record::{self, MAX_ITEMS};
use super::{Shared, Stocked, selects};
use crate::shared::Controller;

pub(super) struct Bindings(pub Arc<Shared>);

pub(super) struct Observed {
    pub cluster: Arc<Cluster>,
    pub binding: Option<Arc<ClusterResourceSetBinding>>,
    /// Those that are to act on the Cluster, in order of name.
    pub sets: Vec<Stocked>,
    pub attempts: Attempts,
    /// Why the cluster cannot be reached.
    pub outage: Option<String>,
    pub now: Timestamp,
}

/// The finalizer is what takes a set out of the Binding again.
pub(super) fn acts_on(set: &ClusterResourceSet, cluster: &Cluster) -> bool {
    selects(set, &cluster.metadata)
        && set.metadata.has_finalizer(finalizer::RESOURCE_SET)
        && !set.metadata.is_deleting()
        && set.metadata.annotation(annotation::PAUSED).is_none()
}

impl Controller for Bindings {
    type Object = Cluster;
    const NAME: &'static str = "clusterresourcesetbinding";
    const IS_PRIMARY: bool = false;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let (Shared { workloads, shelf, ledger }, key) = (&*self.0, cluster.metadata.key());
        let binding = view.get::<ClusterResourceSetBinding>(&key).await?;
        let mut observed = Observed {
            cluster: cluster.clone(),
            binding: binding.clone(),
            sets: Vec::new(),
            attempts: Attempts::default(),
            outage: None,
            now: view.now(),
        };
        let neighbours = view.find_partial::<ClusterResourceSet>(Index::namespace(key.namespace)).await?;
        for set in neighbours.objects.iter().filter(|set| acts_on(set, cluster)) {
            observed.sets.push(shelf.stock(view, set).await?);
        }
        if let Some(binding) = binding.filter(|_| !observed.sets.is_empty()) {
            let uid = binding.metadata.uid();
            observed.attempts = ledger.edit(uid, |attempts| {
                forget_recorded(&binding, &observed.sets, attempts);
                attempts.clone()
            });
            match workloads.connect(view, cluster) {
                Ok(connection) => view.set_executor(Arc::new(Courier {
                    management: view.client().clone(),
                    server: connection.view().client().clone(),
                    ledger: ledger.clone(),
                    binding: uid.to_owned(),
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

/// From then on the Binding alone counts, so that a user who removes a record gets the resource applied again.
fn forget_recorded(binding: &ClusterResourceSetBinding, sets: &[Stocked], attempts: &mut Attempts) {
    for Stocked { set, .. } in sets {
        let records = record::entry(binding, set).into_iter().flat_map(|entry| &entry.resources);
        for record in records.filter(|record| record.applied) {
            attempts.by_slot.remove(&Slot::new(set, &record.payload));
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
    // A restored Cluster's Binding may be yet to come. Without it, what was to be applied once would be applied again.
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
    let mut orders = Vec::new();
    for (position, Stocked { set, payloads }) in observed.sets.iter().enumerate() {
        let Some(entry) = enrol(&mut binding, set) else { continue };
        for (index, (resource, payload)) in set.spec.resources.iter().zip(payloads).enumerate() {
            let is_repeat = set.spec.resources[..index].contains(resource);
            let Some((holder, _)) = payload.holder.as_ref().filter(|_| !is_repeat) else { continue };
            if (Item { observed, set, resource, payload }).advance(entry, &mut plan) {
                orders.push(Write::external(
                    holder,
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
    if !orders.is_empty() {
        plan.write_all(orders);
        // The next pass records the answers.
        plan.requeue_at(observed.now);
    }
    plan
}

/// `None` if the Binding is full.
fn enrol<'a>(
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

struct Item<'a> {
    observed: &'a Observed,
    set: &'a ClusterResourceSet,
    resource: &'a PayloadRef,
    payload: &'a Payload,
}

impl Item<'_> {
    /// Brings the resource's record up to date, and says whether to send its objects now.
    fn advance(&self, entry: &mut BoundSet, plan: &mut Plan<Cluster>) -> bool {
        let Self { observed, set, resource, payload } = *self;
        let record = record::of(entry, resource);
        if record::is_settled(set, record, payload) {
            return false;
        }
        let was_applied = record.is_some_and(|record| record.applied);
        if payload.size.is_err() {
            self.record(entry, false, None);
            return false;
        }
        if let Some(attempt) = observed.attempts.at_version(&Slot::new(set, resource), &payload.hash) {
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
        // Otherwise an overwrite that is cut short, and then taken back, would pass for the old version.
        if was_applied {
            self.record(entry, false, payload.hash.clone());
        }
        true
    }

    /// The time moves only with the rest, so that a retry which ends the same way writes nothing.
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
