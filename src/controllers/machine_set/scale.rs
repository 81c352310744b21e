//! Creates and deletes Machines to reach the desired number of replicas.
//!
//! A Machine that is being deleted still counts as a replica, so it is not replaced while it drains.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::annotation;
use capstan_api::names::condition::TAKE_OVER_HELD;
use capstan_api::{Cluster, Machine, MachineSet, MetaExt, Resource, Update};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::ranking::{self, DeletePriority};
use super::{BATCH_SIZE, Observed, moves};
use crate::shared::disruption::{self, Cause, Changes};
use crate::shared::replica::{DesiredMachine, MachineFactory, propagation};

/// A message that says what is still to be created, if anything is.
pub(super) fn describe_scale_up(observed: &Observed) -> Option<String> {
    let (current, desired) = (observed.claimed.len(), observed.desired_replicas());
    if current < desired {
        return Some(format!("Scaling up from {current} to {desired} replicas"));
    }
    if desired == 0 {
        return None;
    }
    let incomplete = observed.claimed.iter().find(|claimed| !claimed.missing_objects().is_empty())?;
    Some(format!("Completing Machine {}", incomplete.machine.metadata.name()))
}

/// Fails if the Cluster is being deleted, or if no Machine can be created from the set's templates.
pub(super) fn machine_factory<'a>(
    observed: &Observed,
    cluster: &Cluster,
    desired_machine: &'a DesiredMachine,
) -> Result<MachineFactory<'a>, Wait> {
    if cluster.metadata.is_deleting() {
        let message = format!("Cluster {} is being deleted", cluster.metadata.name());
        return Err(Wait::new(WaitingFor::Cluster, message));
    }
    let infrastructure = observed.infrastructure_template.resolve(WaitingFor::Infrastructure)?;
    let bootstrap = match &observed.bootstrap_template {
        Some(lookup) => Some(lookup.resolve(WaitingFor::Bootstrap)?),
        None => None,
    };
    if bootstrap.is_none() && desired_machine.spec.bootstrap.data_secret_name.is_none() {
        let message = "spec.template.spec.bootstrap has neither configRef nor dataSecretName";
        return Err(Wait::new(WaitingFor::ValidSpec, message));
    }
    // Only the check of the naming template is needed here.
    observed.next_names()?;
    Ok(MachineFactory { desired_machine, infrastructure, bootstrap })
}

/// Completes the Machines that lack their infrastructure or bootstrap object, then creates the missing Machines.
///
/// All the writes are in one chain. So if the provider refuses the objects cloned from a template, only one incomplete
/// Machine is left behind.
pub(super) fn up(
    observed: &Observed,
    factory: &MachineFactory<'_>,
    plan: &mut Plan<MachineSet>,
) -> Result<(), Wait> {
    let names = observed.next_names()?;
    names.record(&mut plan.object.metadata);
    let incomplete = observed.claimed.iter().filter(|claimed| {
        !claimed.missing_objects().is_empty()
            && !plan.writes_to(&Machine::KIND, claimed.machine.metadata.name())
    });
    let mut writes = Vec::new();
    for claimed in incomplete.take(BATCH_SIZE) {
        writes.extend(factory.complete(claimed)?);
    }
    if !names.free.is_empty() {
        if let Err(wait) = check_creation_allowed(observed) {
            // The existing Machines are still completed.
            plan.add_write_chain(writes);
            return Err(wait);
        }
        let failure_domain = factory.desired_machine.spec.failure_domain.as_deref();
        writes.extend(names.free.iter().flat_map(|key| factory.create(key, failure_domain)));
    }
    plan.add_write_chain(writes);
    Ok(())
}

fn check_creation_allowed(observed: &Observed) -> Result<(), Wait> {
    if observed.set.metadata.annotation(annotation::DISABLE_MACHINE_CREATE) == Some("true") {
        let message = format!("Annotation {} is set", annotation::DISABLE_MACHINE_CREATE);
        return Err(Wait::new(WaitingFor::Unpause, message));
    }
    let cluster = observed.cluster.as_deref();
    // During the take-over hold a set may still scale up, but only after the take-over check has run, and only if the
    // new Machines are not part of a rollout.
    if observed.has_sibling_with_replicas {
        disruption::request(cluster, Cause::Rollout(Changes::default())).map(drop)?;
    } else if !cluster.is_some_and(|cluster| cluster.status.conditions.is_true(TAKE_OVER_HELD)) {
        disruption::check_take_over_hold(cluster)?;
    }
    observed.check_preflight()
}

/// Deletes or moves surplus Machines. Returns the names of all of them, including those that are being deleted already and those
/// that are left for a later batch.
pub(super) fn down<'a>(
    observed: &'a Observed,
    desired_machine: &DesiredMachine,
    plan: &mut Plan<MachineSet>,
) -> Result<BTreeSet<&'a str>, Wait> {
    let counted =
        || observed.machines().filter(|machine| !moves::awaits_acknowledgement(&observed.set, machine));
    let surplus_count = counted().count().saturating_sub(observed.desired_replicas());
    if surplus_count == 0 {
        return Ok(BTreeSet::new());
    }
    let mut surplus = ranking::in_deletion_order(&observed.set, counted());
    surplus.truncate(surplus_count);
    // The deletions are part of a rollout only if the deployment is replacing this set's Machines by a rolling update.
    let update = match &observed.deployment {
        _ if observed.is_rollout_waiting() => Update::Unchanged,
        Some(deployment) if deployment.spec.paused != Some(true) && !deployment.spec.is_on_delete() => {
            deployment.update_for(&observed.set, observed.now)
        }
        _ => Update::Unchanged,
    };
    let by_name: BTreeMap<&str, _> =
        observed.claimed.iter().map(|claimed| (claimed.machine.metadata.name(), claimed)).collect();
    let to_delete = surplus.iter().filter(|machine| !machine.metadata.is_deleting());
    for machine in to_delete.take(BATCH_SIZE) {
        if let Some(target) = observed.set.metadata.annotation(annotation::MOVE_MACHINES_TO)
            && !moves::is_deleted_instead(machine)
        {
            if let Err(wait) = moves::move_out(observed, target, machine, plan) {
                plan.wait(wait.reason, wait);
            }
            continue;
        }
        let is_expired =
            machine.metadata.annotation(annotation::DELETE_MACHINE) == Some(annotation::DELETE_AS_EXPIRED);
        let cause = match &update {
            _ if is_expired => Cause::Expiry,
            Update::Replace(_) if DeletePriority::of(machine) != DeletePriority::Annotated => {
                Cause::Rollout(observed.changes())
            }
            _ => Cause::ScaleDown,
        };
        let permit = disruption::request(observed.cluster.as_deref(), cause)?;
        // One edit of the set may both add a deletion hook and lower the replicas. The hook must reach the Machine
        // before the Machine is deleted.
        let claimed = by_name.get(machine.metadata.name());
        let edit = claimed.and_then(|claimed| propagation::before_deletion(desired_machine, claimed));
        plan.add_write_chain(edit.into_iter().chain(permit.delete_machine(&machine.metadata)));
    }
    Ok(surplus.into_iter().map(|machine| machine.metadata.name()).collect())
}
