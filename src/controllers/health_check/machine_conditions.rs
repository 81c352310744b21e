//! Writes a health check's conditions on its Machines, and creates and deletes their external remediation requests.
//!
//! A "mark" is an OwnerRemediated condition that is False. It asks the Machine's owner to replace the Machine.

use std::collections::BTreeSet;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::annotation;
use capstan_api::names::condition::{HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED};
use capstan_api::{Key, Machine, MachineHealthCheck, MetaExt, Resource, Timestamp};
use capstan_runtime::{Plan, Precondition, Write};
use capstan_workload::Node;

use super::Observed;
use super::decision::{CheckedMachine, Decision, OUTAGE, TEMPLATE_NOT_FOUND};
use super::health::{HAS_REMEDIATE_ANNOTATION, Health, NODE_DELETED};
use super::nodes::NodeIndex;
use crate::shared::disruption::{self, Cause};
use crate::shared::{machine_summary, owners};

const EXTERNALLY_REMEDIATED: &str = "ExternallyRemediated";
const WAITING: &str = "WaitingForRemediation";
/// The message of a mark that a health check has set. It distinguishes that mark from one set by a remediation
/// provider.
const HEALTH_CHECK_MARK: &str = machine_summary::REMEDIATION_REQUESTED;

/// The most Machines that one reconcile writes to, so that it ends well within its time limit. Those writes trigger the
/// next reconcile, which handles the rest.
pub(super) const MAX_MACHINES_PER_RECONCILE: usize = 50;

pub(super) fn update(
    observed: &Observed,
    nodes: &NodeIndex,
    targets: &[CheckedMachine<'_>],
    plan: &mut Plan<MachineHealthCheck>,
) {
    let releases = release_former_targets(observed);
    // `status.targets` is the only record of which Machines still have this check's conditions, so a Machine must not
    // leave that list before its conditions are removed.
    plan.status_depends_on_writes = !releases.is_empty();
    for chain in releases {
        plan.add_write_chain(chain);
    }

    let not_deleting = targets.iter().filter(|target| !target.machine.metadata.is_deleting());
    let mut changes: Vec<(&CheckedMachine<'_>, Vec<Vec<Write>>)> =
        not_deleting.map(|target| (target, machine_writes(observed, nodes, target))).collect();
    changes.retain(|(_, chains)| chains.iter().any(|chain| !chain.is_empty()));
    // An owner may act on a mark at any moment, so marked Machines are written first, in case the mark is being
    // removed.
    changes.sort_by_key(|(target, _)| !machine_summary::needs_remediation(target.machine));
    // After a pause or an edit, owners trust marks again once this check's status is up to date. So the status must not
    // be stored unless the writes to marked Machines succeed.
    let marked =
        changes.iter().filter(|(target, _)| machine_summary::needs_remediation(target.machine)).count();
    plan.status_depends_on_writes |= marked > 0;
    let mut started: Vec<&str> = Vec::new();
    for (CheckedMachine { machine, decision, .. }, chains) in
        changes.into_iter().take(MAX_MACHINES_PER_RECONCILE.max(marked))
    {
        for chain in chains {
            plan.add_write_chain(chain);
        }
        let has_request =
            observed.external.as_ref().is_some_and(|external| external.request_for(machine).is_some());
        if *decision == Decision::Remediate && !has_request && !machine_summary::needs_remediation(machine) {
            started.push(machine.metadata.name());
        }
    }
    if !started.is_empty() {
        plan.normal_event(
            "MachineMarkedUnhealthy",
            format!("Requested remediation of {}", name_some("Machine", &started)),
        );
    }
}

/// The writes for one Machine. Its status and its external request go in separate chains, so that the Machine is
/// reported as unhealthy even if the request is refused.
fn machine_writes(observed: &Observed, nodes: &NodeIndex, target: &CheckedMachine<'_>) -> Vec<Vec<Write>> {
    let live = target.machine;
    let mut editor = ConditionEditor::new(live, observed.now);
    let results = results_worst_first(observed, target);
    let passes_all_checks = results.iter().all(|(_, health)| **health == Health::Healthy);
    let keeps_provider_mark =
        !passes_all_checks && has_provider_mark(live) && has_external_remediation(observed, live);
    // Only one of the health checks that select a Machine writes its result, so that they cannot overwrite each other.
    if results.first().is_some_and(|(check, _)| check.metadata.name == observed.check.metadata.name) {
        editor.set_health(observed, target, passes_all_checks);
        if passes_all_checks {
            editor.clear(EXTERNALLY_REMEDIATED);
        }
    }
    // Each of them removes a mark that has lost its cause, because an owner trusts the mark as soon as one has resumed.
    let needs_owner_remediation = |(check, health): &(&MachineHealthCheck, &Health)| {
        health.has_failed() && check.spec.remediation.template_ref.is_none()
    };
    let keeps_own_mark =
        results.iter().any(needs_owner_remediation) && machine_summary::needs_remediation(live);
    if !keeps_provider_mark && !keeps_own_mark {
        editor.clear(OWNER_REMEDIATED);
    }

    let mut request = None;
    match (&target.decision, &observed.external) {
        (_, None) if keeps_provider_mark => {}
        (Decision::Remediate, None) if !machine_summary::needs_remediation(live) && editor.has_failed() => {
            editor.set(OWNER_REMEDIATED, ConditionState::no(WAITING).with_message(HEALTH_CHECK_MARK));
        }
        (Decision::Remediate, Some(external)) => match external.request_for(live) {
            Some(found) => editor.set_externally_remediated(
                ConditionState::no(WAITING).with_message(format!("Waiting for {}", found.title())),
            ),
            None => {
                let permit =
                    disruption::request(observed.cluster.as_deref(), Cause::remediation_of(&editor.machine));
                request =
                    permit.ok().and_then(|permit| Some(permit.authorize(external.create_request(live)?)));
            }
        },
        (Decision::Wait(blocker), None) if blocker.reason == OUTAGE => editor.clear(OWNER_REMEDIATED),
        (Decision::Wait(blocker), Some(_)) if blocker.reason == TEMPLATE_NOT_FOUND => {
            editor.set_externally_remediated(
                ConditionState::no(TEMPLATE_NOT_FOUND).with_message(&blocker.message),
            );
        }
        (_, Some(external)) if passes_all_checks => request = external.delete_request(live),
        _ => {}
    }

    // Otherwise, keep the API version in an existing request's owner references up to date.
    let request = request.or_else(|| {
        let found = observed.external.as_ref()?.request_for(live)?;
        owners::version_update(&found.kind, &found.metadata)
    });

    let node_is_gone = confirm_node_is_gone(nodes, target);
    let writes = [Write::edit_status(live, &editor.machine), request].into_iter().flatten();
    writes.map(|write| vec![write.requiring(node_is_gone.clone())]).collect()
}

/// If the Machine failed because its Node is missing from the cache, the workload cluster's API server must confirm
/// that.
fn confirm_node_is_gone(nodes: &NodeIndex, target: &CheckedMachine<'_>) -> Option<Precondition> {
    let is_node_deleted = matches!(&target.health, Health::Failed(state) if state.reason == NODE_DELETED);
    if !is_node_deleted || nodes.named_in_node_ref(target.machine).is_some() {
        return None;
    }
    let node_ref = target.machine.status.node_ref.as_ref()?;
    Some(Precondition::absent_in_workload(&Node::KIND, Key::cluster_scoped(&node_ref.name)))
}

/// Whether the Machine's mark was set by a remediation provider. A provider that gives up on a request sets the mark
/// only once, so it must not be removed while the Machine may still need it. Keeping it is safe, because owners act on
/// a mark only while HealthCheckSucceeded is False too.
fn has_provider_mark(machine: &Machine) -> bool {
    let status = &machine.status;
    // The control plane controller rewrites the mark's message, but leaves the v1beta1 condition as it is.
    let legacy_mark = status.deprecated.v1beta1.conditions.get(OWNER_REMEDIATED);
    status.conditions.is_false(OWNER_REMEDIATED)
        && status.conditions.state(OWNER_REMEDIATED).message != HEALTH_CHECK_MARK
        && legacy_mark.is_none_or(|mark| mark.message.as_deref() != Some(HEALTH_CHECK_MARK))
}

fn has_external_remediation(observed: &Observed, machine: &Machine) -> bool {
    let mut checks = observed.other_checks.iter().chain([&observed.check]);
    checks.any(|check| check.spec.remediation.template_ref.is_some() && check.selects(&machine.metadata))
}

/// The results of all health checks that select the Machine: failed, then undecided, then healthy, and by name within
/// each.
fn results_worst_first<'a>(
    observed: &'a Observed,
    target: &'a CheckedMachine<'_>,
) -> Vec<(&'a MachineHealthCheck, &'a Health)> {
    let others = target.other_results.iter().map(|(check, health)| (*check, health));
    let mut all: Vec<(&MachineHealthCheck, &Health)> =
        others.chain([(&*observed.check, &target.health)]).collect();
    all.sort_by_key(|(check, health)| {
        (!health.has_failed(), **health == Health::Healthy, check.metadata.name())
    });
    all
}

/// Removes the conditions and the external request of each Machine that has opted out of remediation, or that this
/// check used to select and no check selects now. A condition that nothing updates could keep the Machine from ever
/// being Ready.
fn release_former_targets(observed: &Observed) -> Vec<Vec<Write>> {
    let former_targets: BTreeSet<&str> = observed.check.status.targets.iter().map(String::as_str).collect();
    let is_released = |machine: &&Machine| {
        let Machine { metadata, .. } = machine;
        let is_dropped = if observed.check.selects(metadata) {
            metadata.annotation(annotation::SKIP_REMEDIATION).is_some()
        } else {
            former_targets.contains(metadata.name())
                && !observed.other_checks.iter().any(|other| other.selects(metadata))
        };
        is_dropped && !metadata.is_deleting() && metadata.annotation(annotation::PAUSED).is_none()
    };
    let release = |live: &Machine| {
        let mut editor = ConditionEditor::new(live, observed.now);
        for r#type in [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED, EXTERNALLY_REMEDIATED] {
            editor.clear(r#type);
        }
        let request = observed.external.as_ref().and_then(|external| external.delete_request(live));
        request.into_iter().chain(Write::edit_status(live, &editor.machine)).collect::<Vec<Write>>()
    };
    let released = observed.machines.iter().map(AsRef::as_ref).filter(is_released);
    released.map(release).filter(|chain| !chain.is_empty()).collect()
}

/// Sets HealthCheckSucceeded to `unknown` and removes marks, except a provider's. This is for a workload cluster that
/// has been unreachable for too long to trust the last results.
pub(super) fn set_unknown(
    observed: &Observed,
    unknown: &ConditionState,
    plan: &mut Plan<MachineHealthCheck>,
) {
    let checked = observed.targets().filter(|machine| {
        !machine.metadata.is_deleting() && machine.status.conditions.get(HEALTH_CHECK_SUCCEEDED).is_some()
    });
    let writes = checked.filter_map(|live| {
        let mut editor = ConditionEditor::new(live, observed.now);
        editor.set(HEALTH_CHECK_SUCCEEDED, unknown.clone());
        if !(has_provider_mark(live) && has_external_remediation(observed, live)) {
            editor.clear(OWNER_REMEDIATED);
        }
        Write::edit_status(live, &editor.machine)
    });
    for write in writes.take(MAX_MACHINES_PER_RECONCILE) {
        plan.add_write_chain([write]);
    }
}

/// Removes the health check conditions from a Machine that no active health check selects. A provider's mark is kept in
/// case the check resumes, because the external request stays too. It is still removed from the v1beta1 conditions,
/// where it would keep the Machine from being Ready.
pub(super) fn remove_all(live: &Machine) -> Option<Write> {
    if live.metadata.is_deleting() || live.metadata.annotation(annotation::PAUSED).is_some() {
        return None;
    }
    let mut machine = live.clone();
    for r#type in [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED, EXTERNALLY_REMEDIATED] {
        machine.status.deprecated.v1beta1.conditions.remove(r#type);
        if r#type != OWNER_REMEDIATED || !has_provider_mark(live) {
            machine.status.conditions.remove(r#type);
        }
    }
    Write::edit_status(live, &machine)
}

/// Edits a copy of a Machine, and keeps its v1beta2 and v1beta1 conditions in step.
struct ConditionEditor {
    machine: Machine,
    observed_at: ObservedAt,
}

impl ConditionEditor {
    fn new(live: &Machine, now: Timestamp) -> Self {
        Self { machine: live.clone(), observed_at: ObservedAt::new(&live.metadata, now) }
    }

    /// Sets HealthCheckSucceeded. While the result is undecided, a condition that is True or absent is left as it is.
    fn set_health(&mut self, observed: &Observed, target: &CheckedMachine<'_>, passes_all_checks: bool) {
        let conditions = &self.machine.status.conditions;
        let was_failed_or_unknown =
            conditions.get(HEALTH_CHECK_SUCCEEDED).is_some() && !conditions.is_true(HEALTH_CHECK_SUCCEEDED);
        let state = match (&target.health, &target.decision) {
            // Only the reason is repeated here. The full message is on the MachineHealthCheck, where a change to it
            // costs one write instead of one for each Machine.
            (Health::Failed(state), Decision::Wait(blocker)) => {
                let (check, reason) = (observed.check.metadata.name(), blocker.reason);
                state.clone().with_message(format!(
                    "{}. MachineHealthCheck {check} holds its repair: {reason}",
                    state.message
                ))
            }
            (Health::Failed(state), _) => state.clone(),
            _ if passes_all_checks => ConditionState::yes(HEALTH_CHECK_SUCCEEDED),
            _ if was_failed_or_unknown => ConditionState::unknown("Undecided")
                .with_message("The Machine is not healthy yet, but no timeout has expired"),
            _ => return,
        };
        self.set(HEALTH_CHECK_SUCCEEDED, state);
    }

    fn has_failed(&self) -> bool {
        self.machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED)
    }

    fn set(&mut self, r#type: &str, state: ConditionState) {
        let status = &mut self.machine.status;
        status.conditions.set(r#type, state.clone(), self.observed_at);
        // The v1beta1 condition has other names for two of the reasons.
        let reason = match state.reason.as_str() {
            NODE_DELETED => "NodeNotFound".to_owned(),
            HAS_REMEDIATE_ANNOTATION => "HasRemediateMachineAnnotation".to_owned(),
            _ => state.reason,
        };
        status.deprecated.v1beta1.conditions.set(
            r#type,
            ConditionState { reason, ..state },
            Severity::Warning,
            self.observed_at,
        );
    }

    /// Sets ExternallyRemediated. So that several health checks do not overwrite each other, an existing condition is
    /// replaced only to say that a request has now been created.
    fn set_externally_remediated(&mut self, state: ConditionState) {
        let conditions = &mut self.machine.status.conditions;
        if conditions
            .get(EXTERNALLY_REMEDIATED)
            .is_none_or(|existing| existing.reason != WAITING && state.reason == WAITING)
        {
            conditions.set(EXTERNALLY_REMEDIATED, state, self.observed_at);
        }
    }

    fn clear(&mut self, r#type: &str) {
        self.machine.status.conditions.remove(r#type);
        self.machine.status.deprecated.v1beta1.conditions.remove(r#type);
    }
}
