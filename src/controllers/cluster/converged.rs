//! The Converged condition, which is True only when every change has reached every Machine.

use std::collections::HashMap;

use capstan_api::conditions::{ConditionState, ConditionStatus, first_cause};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::condition;
use capstan_api::{Cluster, MachineSet, MetaExt, Resource, version};

use super::observed::Observed;
use crate::shared::disruption;
use crate::shared::replica::propagation;
use crate::topology::{AWAITING_PLAN, is_deferral};

const PROGRESSING: &str = "Progressing";
const TOPOLOGY_NOT_RECONCILED: &str = "TopologyNotReconciled";

/// The conditions that must have a certain status, each with the reason to give if it has another. The first that does
/// not is the one that is reported, so causes come before their effects.
const REQUIRED: [(&str, ConditionStatus, &str); 8] = [
    (condition::FIELD_CONFLICT, ConditionStatus::False, condition::FIELD_CONFLICT),
    (condition::ROLLING_OUT, ConditionStatus::False, condition::ROLLING_OUT),
    (condition::REMEDIATING, ConditionStatus::False, condition::REMEDIATING),
    (condition::SCALING_UP, ConditionStatus::False, condition::SCALING_UP),
    (condition::SCALING_DOWN, ConditionStatus::False, condition::SCALING_DOWN),
    (condition::AVAILABLE, ConditionStatus::True, "NotAvailable"),
    (condition::CONTROL_PLANE_MACHINES_READY, ConditionStatus::True, "MachinesNotReady"),
    (condition::WORKER_MACHINES_READY, ConditionStatus::True, "MachinesNotReady"),
];

/// `cluster` has the rest of the new status already.
pub(super) fn condition_of(observed: &Observed, cluster: &Cluster) -> ConditionState {
    let (state, conditions) =
        (state_apart_from(observed, cluster, |it| it == AWAITING_PLAN), &cluster.status.conditions);
    let waiting = conditions.state(condition::ROLLOUT_WAITING);
    // While some groups wait for others, the Cluster as a whole is still rolling out.
    let is_delayed = disruption::delay(&observed.restrictions).is_some()
        && [condition::ROLLING_OUT, TOPOLOGY_NOT_RECONCILED].contains(&state.reason.as_str());
    let is_behind = conditions.state(condition::TOPOLOGY_RECONCILED).reason == AWAITING_PLAN
        || (observed.restrictions.is_plan_in_force() && observed.restrictions.admission(cluster).is_none());
    if waiting.is_true() && (is_delayed || (is_behind && state.is_true())) {
        return ConditionState::no(condition::ROLLOUT_WAITING).with_message(first_cause(&waiting.message));
    }
    state
}

/// Whether the Cluster has converged, but for the changes that it has yet to be admitted to and the upgrades that are deferred.
pub(super) fn has_finished_admission(observed: &Observed, cluster: &Cluster) -> bool {
    state_apart_from(observed, cluster, |it| it == AWAITING_PLAN || is_deferral(it)).is_true()
}

/// `is_excused` says which reasons of TopologyReconciled do not count.
fn state_apart_from(observed: &Observed, cluster: &Cluster, is_excused: fn(&str) -> bool) -> ConditionState {
    match unmet_condition(cluster, is_excused) {
        Some((reason, message)) => ConditionState::no(reason).with_message(first_cause(&message)),
        None => match unfinished_work(observed) {
            Some(message) => ConditionState::no(PROGRESSING).with_message(message),
            None => ConditionState::yes(condition::CONVERGED),
        },
    }
}

/// The reason and the message for the first of the Cluster's other conditions that shows work to be left.
fn unmet_condition(cluster: &Cluster, is_excused: fn(&str) -> bool) -> Option<(&'static str, String)> {
    let conditions = &cluster.status.conditions;
    if cluster.metadata.is_deleting() {
        return Some((condition::DELETING, conditions.state(condition::DELETING).message));
    }
    if cluster.is_take_over_held() {
        return Some((condition::TAKE_OVER_HELD, conditions.state(condition::TAKE_OVER_HELD).message));
    }
    if cluster.spec.topology.is_some() {
        let reconciled = conditions.get(condition::TOPOLOGY_RECONCILED);
        match reconciled.filter(|it| it.observed_generation >= cluster.metadata.generation) {
            None => return Some((PROGRESSING, "The topology has not been reconciled yet".to_owned())),
            Some(it) if is_excused(&it.reason) => {}
            Some(it) if it.status != ConditionStatus::True && !conditions.is_true(condition::ROLLING_OUT) => {
                return Some((TOPOLOGY_NOT_RECONCILED, it.message.clone()));
            }
            Some(_) => {}
        }
    }
    REQUIRED.into_iter().find_map(|(r#type, required, reason)| {
        let state = conditions.state(r#type);
        // An activity is Unknown while some group has not acted on its latest spec, so it may not be under way at all.
        let is_undecided = required == ConditionStatus::False && state.status == ConditionStatus::Unknown;
        (state.status != required).then_some((if is_undecided { PROGRESSING } else { reason }, state.message))
    })
}

/// Work that no condition of the Cluster shows. A provider need not report its rollouts, a paused MachineDeployment has
/// none, and a change in place, such as of a label, is not one.
fn unfinished_work(observed: &Observed) -> Option<String> {
    let outdated = observed
        .machines
        .iter()
        .find(|machine| machine.is_updating() || machine.status.conditions.is_false(condition::UP_TO_DATE));
    if let Some(machine) = outdated {
        return Some(format!("Machine {} is not up to date", machine.metadata.name()));
    }
    let stale = (observed.sets.iter().find_map(|it| stale_status(&**it, it.status.observed_generation)))
        .or_else(|| {
            observed.machines.iter().find_map(|it| stale_status(&**it, it.status.observed_generation))
        });
    stale
        .or_else(|| old_control_plane_version(observed))
        .or_else(|| unpropagated_template(observed))
        .or_else(|| unfinished_group(observed))
}

/// A MachineSet updates its Machines in batches, and reports its generation after the first.
fn unpropagated_template(observed: &Observed) -> Option<String> {
    let sets: HashMap<&str, &MachineSet> =
        observed.sets.iter().map(|set| (set.metadata.uid(), &**set)).collect();
    observed.machines.iter().find_map(|machine| {
        let set = sets.get(machine.metadata.controller()?.uid.as_str())?;
        // This names no Machine, so that the message does not change with every batch.
        (!propagation::has_received(machine, &set.spec.template)).then(|| {
            format!("The template of MachineSet {} has not reached all its Machines", set.metadata.name())
        })
    })
}

fn stale_status<K: Resource>(object: &K, observed_generation: Option<i64>) -> Option<String> {
    let (kind, name) = (K::KIND.name, object.meta().name());
    (observed_generation < object.meta().generation)
        .then(|| format!("The latest spec of {kind} {name} has not been acted on yet"))
}

pub(super) fn old_control_plane_version(observed: &Observed) -> Option<String> {
    let fields = &observed.control_plane.as_ref().and_then(ExternalLookup::found)?.fields;
    let desired = fields.desired_version.as_ref()?;
    let old =
        fields.versions.iter().find(|it| version::reported_is_behind(&it.version, desired) == Ok(true))?;
    Some(format!("The control plane still runs {}", old.version))
}

/// Stand-alone Machines and MachineSets have no up-to-date count, and a MachinePool's size may be up to its provider. So
/// the Cluster's totals cannot be used here.
fn unfinished_group(observed: &Observed) -> Option<String> {
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found).and_then(|found| {
        let counts = &found.fields;
        let counters = [counts.replicas, counts.up_to_date_replicas, counts.available_replicas];
        unfinished_replicas(&found.title(), counts.desired_replicas?, counters)
    });
    let deployments = observed.deployments.iter().filter_map(|it| {
        let (title, counts) = (format!("MachineDeployment {}", it.metadata.name()), &it.status.counts);
        let counters = [counts.replicas, counts.up_to_date_replicas, counts.available_replicas];
        unfinished_replicas(&title, it.spec.set.desired_replicas().try_into().ok()?, counters)
    });
    // A provider replaces a pool's hosts by itself, as for a new image. Its readiness is the only sign of that.
    let busy_pools =
        observed.pools.iter().filter(|it| !it.status.conditions.is_true(condition::INFRASTRUCTURE_READY));
    let pools =
        busy_pools.map(|it| format!("The infrastructure of MachinePool {} is not ready", it.metadata.name()));
    control_plane.into_iter().chain(deployments).chain(pools).next()
}

/// `counters` are the replicas that exist, that are up to date, and that are available. One that is not reported is
/// ignored, because a provider may not have it.
fn unfinished_replicas(title: &str, desired: i32, counters: [Option<i32>; 3]) -> Option<String> {
    ["exist", "are up to date", "are available"].into_iter().zip(counters).find_map(|(state, count)| {
        count
            .filter(|count| *count != desired)
            .map(|count| format!("{title}: {count} of {desired} replicas {state}"))
    })
}
