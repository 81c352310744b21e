//! Adds and removes Machines. One that is being deleted still counts, so it is not replaced while it drains.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::conditions::name_some;
use capstan_api::names::annotation;
use capstan_api::names::condition::TAKE_OVER_HELD;
use capstan_api::{Cluster, Machine, MachineSet, MetaExt, Resource, Update};
use capstan_runtime::{Plan, Wait, WaitingFor};
use capstan_topology::machine_names;

use super::ranking::{self, Standing};
use super::{BATCH, Observed};
use crate::shared::disruption::{self, Cause};
use crate::shared::replica::naming::{self, Names};
use crate::shared::replica::{Blueprint, Pattern, propagation};

pub(super) fn desired(observed: &Observed) -> usize {
    if observed.set.metadata.is_deleting() { 0 } else { observed.set.spec.desired_replicas() }
}

pub(super) fn shortfall(observed: &Observed) -> usize {
    desired(observed).saturating_sub(observed.members.len())
}

/// What is still to be made.
pub(super) fn growth(observed: &Observed) -> Option<String> {
    let (current, desired) = (observed.members.len(), desired(observed));
    if current < desired {
        return Some(format!("Scaling up from {current} to {desired} replicas"));
    }
    let unfinished =
        observed.members.iter().find(|member| desired > 0 && !member.unmade_parts().is_empty())?;
    Some(format!("Completing Machine {}", unfinished.machine.metadata.name()))
}

pub(super) fn names(observed: &Observed) -> Result<Names, Wait> {
    let MachineSet { metadata, spec, .. } = &*observed.set;
    let machines = observed.machines().chain(observed.others.iter().map(AsRef::as_ref));
    let count = shortfall(observed).min(BATCH);
    naming::next(
        &machine_names::MACHINE_SET,
        &spec.machine_naming,
        &spec.cluster_name,
        metadata,
        machines,
        count,
    )
}

pub(super) fn blueprint<'a>(
    observed: &Observed,
    cluster: &Cluster,
    pattern: &'a Pattern,
) -> Result<Blueprint<'a>, Wait> {
    if cluster.metadata.is_deleting() {
        let message = format!("Cluster {} is being deleted", cluster.metadata.name());
        return Err(Wait::new(WaitingFor::Cluster, message));
    }
    let infrastructure = observed.infrastructure.part(WaitingFor::Infrastructure)?;
    let bootstrap =
        observed.bootstrap.as_ref().map(|source| source.part(WaitingFor::Bootstrap)).transpose()?;
    if bootstrap.is_none() && pattern.spec.bootstrap.data_secret_name.is_none() {
        let message = "spec.template.spec.bootstrap has neither configRef nor dataSecretName";
        return Err(Wait::new(WaitingFor::ValidSpec, message));
    }
    names(observed)?;
    Ok(Blueprint { pattern, infrastructure, bootstrap })
}

/// The writes are one chain, so a template whose copies the provider refuses costs one unfinished Machine, and no more.
pub(super) fn up(
    observed: &Observed,
    blueprint: &Blueprint<'_>,
    plan: &mut Plan<MachineSet>,
) -> Result<(), Wait> {
    let names = names(observed)?;
    names.record(&mut plan.object.metadata);
    let unfinished = (observed.members.iter())
        .filter(|member| !member.unmade_parts().is_empty() && !is_written(plan, &member.machine));
    let completions: Vec<_> =
        unfinished.take(BATCH).map(|member| blueprint.complete(member)).collect::<Result<_, _>>()?;
    let mut writes = completions.concat();
    let permitted = if names.free.is_empty() { Ok(()) } else { may_create(observed) };
    if permitted.is_ok() && !names.free.is_empty() {
        let failure_domain = blueprint.pattern.spec.failure_domain.as_deref();
        writes.extend(names.free.iter().flat_map(|key| blueprint.create(key, failure_domain)));
        let names: Vec<&str> = names.free.iter().map(|key| key.name.as_str()).collect();
        plan.normal_event("SuccessfulCreate", format!("Created {}", name_some("Machine", &names)));
    }
    plan.write_independently(writes);
    permitted
}

fn may_create(observed: &Observed) -> Result<(), Wait> {
    if observed.set.metadata.annotation(annotation::DISABLE_MACHINE_CREATE) == Some("true") {
        let message = format!("Annotation {} is set", annotation::DISABLE_MACHINE_CREATE);
        return Err(Wait::new(WaitingFor::Unpause, message));
    }
    let cluster = observed.cluster.as_deref();
    // A held Cluster may still grow, once its check has shown that no rollout is behind the count.
    if observed.has_busy_siblings {
        disruption::request(cluster, Cause::Rollout(Vec::new())).map(drop)?;
    } else if !cluster.is_some_and(|it| it.status.conditions.is_true(TAKE_OVER_HELD)) {
        disruption::check_take_over_hold(cluster)?;
    }
    observed.preflight()
}

/// Returns the names of the Machines that are too many.
pub(super) fn down<'a>(
    observed: &'a Observed,
    pattern: &Pattern,
    plan: &mut Plan<MachineSet>,
) -> Result<BTreeSet<&'a str>, Wait> {
    let excess = observed.members.len().saturating_sub(desired(observed));
    if excess == 0 {
        return Ok(BTreeSet::new());
    }
    let mut surplus = ranking::ranked(&observed.set, observed.machines());
    surplus.truncate(excess);
    let rolling =
        observed.deployment.as_ref().filter(|it| it.spec.paused != Some(true) && !it.spec.is_on_delete());
    let update =
        rolling.map_or(Update::Unchanged, |deployment| deployment.update_for(&observed.set, observed.now));
    let members: BTreeMap<&str, _> =
        observed.members.iter().map(|member| (member.machine.metadata.name(), member)).collect();
    let staying = surplus.iter().filter(|machine| !machine.metadata.is_deleting());
    for machine in staying.take(BATCH) {
        let cause = match &update {
            Update::Replace(fields) if ranking::standing(machine) != Standing::Marked => {
                Cause::Rollout(fields.clone())
            }
            _ => Cause::ScaleDown,
        };
        let permit = disruption::request(observed.cluster.as_deref(), cause)?;
        // A hook that came with the same edit as the new count has to be on the Machine before it goes.
        let member = members.get(machine.metadata.name());
        let edit = member.and_then(|member| propagation::before_deletion(pattern, member));
        plan.write_independently(edit.into_iter().chain(permit.delete_machine(&machine.metadata)));
    }
    Ok(surplus.into_iter().map(|machine| machine.metadata.name()).collect())
}

/// A write changes the version that would guard a second one.
pub(super) fn is_written(plan: &Plan<MachineSet>, machine: &Machine) -> bool {
    plan.writes_to(&Machine::KIND, machine.metadata.name())
}
