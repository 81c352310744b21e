//! Decides whether a rollout has to wait for a window, a budget or a wave, and from which set the deployment grows and
//! heals meanwhile.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Cluster, MachineDeployment, MachineSet, MetaExt, version};
use capstan_fleet::{Delay, reason};

use super::Observed;
use crate::shared::{disruption, machine_summary};

/// `None` if the rollout may go on, or if there is none. With the OnDelete strategy the user decides when Machines go.
pub(super) fn delay(observed: &Observed) -> Option<Delay> {
    let deployment = &*observed.deployment;
    if deployment.spec.is_on_delete()
        || deployment.metadata.is_deleting()
        || observed.old_sets().next().is_none()
    {
        return None;
    }
    let cluster = observed.cluster.as_deref()?;
    let has_to_queue = disruption::delay(&observed.restrictions).is_none()
        && waits_for_other_groups(cluster, deployment, &observed.upgrading_siblings);
    if has_to_queue {
        let message =
            format!("Other groups are upgrading: see annotation {}", annotation::UPGRADE_CONCURRENCY);
        return Some(Delay::new(reason::UPGRADE_CONCURRENCY, message));
    }
    disruption::delay_of_deployment(&observed.restrictions, deployment.metadata.name())
}

/// Sets the RolloutWaiting condition. Its reason also tells the Cluster controller if a share of the budget would go unused,
/// which could keep the group whose turn it is waiting for ever.
pub(super) fn report(
    observed: &Observed,
    delay: Option<&Delay>,
    conditions: &mut Conditions,
    observed_at: ObservedAt,
) {
    let needs_only_grants =
        observed.restrictions.has_budget && disruption::delay(&observed.restrictions).is_none();
    match observed
        .preflight_failure()
        .filter(|_| needs_only_grants && delay.is_none_or(|it| it.reason == reason::BUDGET))
    {
        Some(failure) => {
            let state = ConditionState::no(reason::PREFLIGHT_FAILED).with_message(failure);
            conditions.set(condition::ROLLOUT_WAITING, state, observed_at);
        }
        None => observed.restrictions.report(delay, conditions, observed_at),
    }
}

/// While a Cluster's rollouts wait, its topology gives every group the control plane's version, so that each can heal. This
/// has them upgrade in order of name afterwards, and no more of them at a time than the topology would have allowed.
pub fn waits_for_other_groups(
    cluster: &Cluster,
    deployment: &MachineDeployment,
    all: &[Arc<MachineDeployment>],
) -> bool {
    let concurrency =
        cluster.metadata.annotation(annotation::UPGRADE_CONCURRENCY).and_then(|it| it.parse().ok());
    let ahead =
        all.iter().filter(|other| other.metadata.name < deployment.metadata.name && is_upgrading(other));
    is_upgrading(deployment) && ahead.count() >= concurrency.unwrap_or(1).max(1)
}

pub(super) fn is_upgrading(MachineDeployment { metadata, spec, status }: &MachineDeployment) -> bool {
    let Some(desired) = &spec.set.template.spec.version else { return false };
    metadata.label(label::TOPOLOGY_OWNED).is_some()
        && !metadata.is_deleting()
        && !spec.is_on_delete()
        && spec.paused != Some(true)
        && (status.conditions.is_true(condition::ROLLING_OUT)
            || status.observed_generation != metadata.generation)
        && status.counts.versions.iter().any(|count| !version::reported_matches(&count.version, desired))
}

/// The position of the old set that gets new replicas, or `None` if the current set does.
///
/// The new template may be broken, so it is used only once it has given an Available Machine. The exception is an old
/// template that no longer works, as after the control plane's upgrade.
pub(super) fn old_set_to_grow(observed: &Observed) -> Option<usize> {
    let current = observed.current_index().map(|index| &observed.sets[index]);
    let mut new_machines = current.iter().flat_map(|owned| &owned.machines);
    if new_machines.any(|it| machine_summary::condition_state(it, condition::AVAILABLE).is_true()) {
        return None;
    }
    let can_create = |set: &MachineSet| {
        !observed.sets_without_templates.contains(set.metadata.name())
            && observed.preflight_failure_of(&set.spec.template.spec).is_none()
    };
    let old = Vec::from_iter(observed.old_sets());
    let usable = old.iter().rev().find(|(_, set)| can_create(set));
    // If no template works just now, as while the control plane is upgrading, that says nothing against the old one.
    let fallback = old.last().filter(|_| observed.preflight_failure().is_some());
    usable.or(fallback).map(|(index, _)| *index)
}
