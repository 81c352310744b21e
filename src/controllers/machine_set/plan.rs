//! Plans one reconcile of a MachineSet: adoption, scaling down, remediation, scaling up and propagation, in that
//! order.

use capstan_api::names::{finalizer, label};
use capstan_api::{
    Cluster, Machine, MachineDeployment, MachineSet, MachineSpec, MetaExt, ObjectMeta, Owner, Resource,
};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::status::{self, Findings};
use super::{BATCH_SIZE, FIELD_MANAGERS, Observed, deletion, moves, ownership, remediation, scale};
use crate::shared::replica::{DesiredMachine, adopt_template, propagation};
use crate::shared::restore;

pub(super) fn plan(observed: &Observed) -> Plan<MachineSet> {
    let set = &*observed.set;
    let mut plan = Plan::new(set);
    let desired_machine = desired_machine(set);
    let findings = if set.metadata.is_deleting() {
        let deleting = deletion::plan(observed, &mut plan);
        propagate(observed, &desired_machine, &mut plan);
        Findings { deleting: Some(deleting), ..Findings::default() }
    } else {
        match prepare(observed, &mut plan) {
            Ok(cluster) => reconcile_machines(observed, cluster, &desired_machine, &mut plan),
            Err(wait) => block_all_changes(wait, &mut plan),
        }
    };
    status::report(observed, &findings, &mut plan);
    restore::report(set, observed.wait_for_restore().as_ref(), observed.now, &mut plan);
    plan.debounce_for(observed.claimed.len());
    plan.may_postpone_status = is_acting_on_resize(set, &plan);
    plan
}

/// Whether the plan writes to Machines for a spec that the status does not report yet. Those writes outdate the planned
/// status, and the stored one shows by its generation that it is behind.
fn is_acting_on_resize(set: &MachineSet, plan: &Plan<MachineSet>) -> bool {
    let observed_generation = set.status.observed_generation;
    observed_generation.is_some()
        && observed_generation < set.metadata.generation
        && plan.writes().any(|write| write.kind == Machine::KIND)
}

pub fn add_finalizers(set: &mut ObjectMeta) {
    set.add_finalizer(finalizer::MACHINE_SET);
    if set.label(label::TOPOLOGY_OWNED).is_some() {
        set.add_finalizer(finalizer::TOPOLOGY_SET);
    }
}

/// The owner, metadata and spec that each of the set's Machines should have.
pub(super) fn desired_machine(set: &MachineSet) -> DesiredMachine {
    let mut metadata = set.spec.template.metadata.clone();
    metadata.labels.insert(label::CLUSTER_NAME.to_owned(), set.spec.cluster_name.clone());
    metadata.labels.insert(label::SET_NAME.to_owned(), ownership::name_label(set));
    if let Some(deployment) = set.metadata.label(label::DEPLOYMENT_NAME) {
        metadata.labels.insert(label::DEPLOYMENT_NAME.to_owned(), deployment.to_owned());
    }
    let spec = MachineSpec { cluster_name: set.spec.cluster_name.clone(), ..set.spec.template.spec.clone() };
    DesiredMachine {
        managers: FIELD_MANAGERS,
        owner: Owner::of(set).controlling(),
        declares_finalizer: true,
        metadata,
        spec,
    }
}

/// Gives the set its finalizers, cluster label and owner, and returns its Cluster. An error means that no Machine may
/// be changed.
fn prepare<'a>(observed: &'a Observed, plan: &mut Plan<MachineSet>) -> Result<&'a Cluster, Wait> {
    let (spec, metadata) = (&observed.set.spec, &mut plan.object.metadata);
    add_finalizers(metadata);
    metadata.set_label(label::CLUSTER_NAME, &spec.cluster_name);
    let Some(cluster) = &observed.cluster else {
        return Err(Wait::new(WaitingFor::Cluster, format!("Cluster {} does not exist", spec.cluster_name)));
    };
    if metadata.owner_of_kind(&MachineDeployment::KIND).is_none()
        && metadata.label(label::DEPLOYMENT_NAME).is_none()
    {
        Owner::of(&**cluster).add_to(metadata);
    }
    if let Some((field, problem)) = spec.problem() {
        return Err(Wait::new(WaitingFor::ValidSpec, format!("{field} {problem}")));
    }
    if let Some(message) = &observed.ambiguity {
        return Err(Wait::new(WaitingFor::Machines, message));
    }
    Ok(cluster)
}

fn block_all_changes(wait: Wait, plan: &mut Plan<MachineSet>) -> Findings {
    plan.wait(wait.reason, &wait);
    Findings { all_changes_blocker: Some(wait.message), ..Findings::default() }
}

/// Each step has its own chains of writes, so a refused write blocks only that step. A full quota must not stop a
/// scale-down, and a refused deletion must not stop a scale-up.
fn reconcile_machines(
    observed: &Observed,
    cluster: &Cluster,
    desired_machine: &DesiredMachine,
    plan: &mut Plan<MachineSet>,
) -> Findings {
    write_batch(observed, ownership::adoptions(&observed.set, observed.machines()), plan);
    // A Machine whose label names another set is not counted until the API server has confirmed that the other set is
    // gone, which is a precondition of the adoption.
    if observed.machines().any(|machine| ownership::is_orphan_of_another_set(&observed.set, machine)) {
        plan.wait(WaitingFor::Machines, "Adopting Machines");
        return Findings::default();
    }
    if let Some(wait) = observed.wait_for_restore() {
        return block_all_changes(wait, plan);
    }
    let factory = scale::machine_factory(observed, cluster, desired_machine);
    let remediation_blocker = match scale::down(observed, desired_machine, plan) {
        Ok(surplus) => remediation::plan(observed, factory.as_ref().err(), &surplus, plan),
        Err(wait) => Some(wait.message),
    };
    if let Ok(factory) = &factory {
        moves::start_updates(observed, factory, plan);
    }
    let creation_blocker = factory.and_then(|factory| scale::up(observed, &factory, plan)).err();
    if let Some(wait) = &creation_blocker
        && scale::describe_scale_up(observed).is_some()
    {
        plan.wait(wait.reason, wait);
    }
    propagate(observed, desired_machine, plan);
    if !cluster.metadata.is_deleting() {
        for lookup in [&observed.infrastructure_template].into_iter().chain(&observed.bootstrap_template) {
            plan.add_write_chain(adopt_template(&lookup.template, cluster));
        }
    }
    Findings { creation_blocker, remediation_blocker, ..Findings::default() }
}

/// Propagates the template's labels, annotations and in-place fields to the existing Machines.
fn propagate(observed: &Observed, desired_machine: &DesiredMachine, plan: &mut Plan<MachineSet>) {
    let set = &*observed.set;
    // A set that is being deleted may be orphaning its Machines, and an update would put the owner reference back.
    let to_update = observed.claimed.iter().filter(|claimed| {
        ownership::controls(set, &claimed.machine)
            && !moves::has_arrived(&claimed.machine)
            && (!set.metadata.is_deleting() || claimed.machine.metadata.is_deleting())
            && !plan.writes_to(&Machine::KIND, claimed.machine.metadata.name())
    });
    let chains = to_update.map(|claimed| propagation::plan(desired_machine, claimed));
    write_batch(observed, chains.filter(|chain| !chain.is_empty()).collect(), plan);
}

/// Adds up to [`BATCH_SIZE`] chains to the plan. An edit that another writer keeps reverting is planned in every
/// reconcile, so such edits do not count towards the limit: they could fill every batch and starve the other Machines.
fn write_batch(observed: &Observed, chains: Vec<Vec<Write>>, plan: &mut Plan<MachineSet>) {
    let (conflicting, others): (Vec<Vec<Write>>, Vec<Vec<Write>>) = chains
        .into_iter()
        .partition(|chain| chain.iter().any(|write| observed.conflicting_objects.contains(&write.key.name)));
    for chain in others.into_iter().take(BATCH_SIZE).chain(conflicting) {
        plan.add_write_chain(chain);
    }
}
