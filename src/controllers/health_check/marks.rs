//! What a health check writes on Machines, and the requests that it makes for them.

use std::collections::BTreeSet;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::annotation;
use capstan_api::names::condition::{HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED};
use capstan_api::{Key, Machine, MachineHealthCheck, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, Write};
use capstan_workload::Node;

use super::gate::{Decision, NO_TEMPLATE, OUTAGE};
use super::health::{Health, NODE_DELETED, Nodes, REQUESTED};
use super::plan::Target;
use super::{Observed, selects};
use crate::shared::disruption::{self, Cause};
use crate::shared::{machine_summary, owners};

const EXTERNALLY_REMEDIATED: &str = "ExternallyRemediated";
const WAITING: &str = "WaitingForRemediation";
/// The message of a health check's own mark, which tells it from a provider's.
const OWN_MARK: &str = machine_summary::REMEDIATION_REQUESTED;

/// The most Machines that a pass writes to, so that it ends well within its time limit. Its writes start the next.
pub(super) const BATCH: usize = 50;

pub(super) fn update(
    observed: &Observed,
    nodes: &Nodes,
    targets: &[Target<'_>],
    plan: &mut Plan<MachineHealthCheck>,
) {
    let releases = releases(observed);
    // The list of targets is the only record of which Machines still carry this check's conditions.
    plan.status_depends_on_writes = !releases.is_empty();
    releases.into_iter().for_each(|chain| plan.write_independently(chain));

    let staying = targets.iter().filter(|target| !target.machine.metadata.is_deleting());
    let mut changes: Vec<(&Target<'_>, Vec<Vec<Write>>)> =
        staying.map(|target| (target, chains(observed, nodes, target))).collect();
    changes.retain(|(_, chains)| chains.iter().any(|chain| !chain.is_empty()));
    // An owner may act on a mark at any moment, so taking one back comes first.
    changes.sort_by_key(|(target, _)| !machine_summary::needs_remediation(target.machine));
    // Owners wait for this check's status after a pause or an edit, so that must not be stored ahead of these writes.
    let marked =
        changes.iter().filter(|(target, _)| machine_summary::needs_remediation(target.machine)).count();
    plan.status_depends_on_writes |= marked > 0;
    let mut started: Vec<&str> = Vec::new();
    for (Target { machine, decision, .. }, chains) in changes.into_iter().take(BATCH.max(marked)) {
        chains.into_iter().for_each(|chain| plan.write_independently(chain));
        let has_request = observed.external.as_ref().is_some_and(|it| it.request_for(machine).is_some());
        if *decision == Decision::Repair && !has_request && !machine_summary::needs_remediation(machine) {
            started.push(machine.metadata.name());
        }
    }
    if !started.is_empty() {
        plan.normal_event(
            "MachineMarkedUnhealthy",
            format!("Asked for the repair of {}", name_some("Machine", &started)),
        );
    }
}

/// A request that is refused must not keep the Machine from saying that it is unhealthy.
fn chains(observed: &Observed, nodes: &Nodes, target: &Target<'_>) -> Vec<Vec<Write>> {
    let live = target.machine;
    let mut machine =
        Marked { machine: live.clone(), observed_at: ObservedAt::new(&live.metadata, observed.now) };
    let opinions = opinions(observed, target);
    let is_well = opinions.iter().all(|(_, health)| **health == Health::Healthy);
    let keeps_providers_mark =
        !is_well && has_providers_mark(live) && has_external_remediation(observed, live);
    if opinions.first().is_some_and(|(check, _)| check.metadata.name == observed.check.metadata.name) {
        machine.report(observed, target, is_well);
        let wants_owner = |(check, health): &(&MachineHealthCheck, &Health)| {
            health.has_failed() && check.spec.remediation.template_ref.is_none()
        };
        let keeps_own_mark = opinions.iter().any(wants_owner) && machine_summary::needs_remediation(live);
        if !keeps_providers_mark && !keeps_own_mark {
            machine.clear(OWNER_REMEDIATED);
        }
        if is_well {
            machine.clear(EXTERNALLY_REMEDIATED);
        }
    }

    let mut request = None;
    match (&target.decision, &observed.external) {
        (_, None) if keeps_providers_mark => {}
        (Decision::Repair, None) if !machine_summary::needs_remediation(live) && machine.has_failed() => {
            machine.set(OWNER_REMEDIATED, ConditionState::no(WAITING).with_message(OWN_MARK));
        }
        (Decision::Repair, Some(external)) => match external.request_for(live) {
            Some(found) => machine.set_external(
                ConditionState::no(WAITING).with_message(format!("Waiting for {}", found.title())),
            ),
            None => {
                let permit =
                    disruption::request(observed.cluster.as_deref(), Cause::remediation_of(&machine.machine));
                request = permit.ok().and_then(|permit| Some(permit.authorize(external.request(live)?)));
            }
        },
        (Decision::Wait(obstacle), None) if obstacle.reason == OUTAGE => machine.clear(OWNER_REMEDIATED),
        (Decision::Wait(obstacle), Some(_)) if obstacle.reason == NO_TEMPLATE => {
            machine.set_external(ConditionState::no(NO_TEMPLATE).with_message(&obstacle.message));
        }
        (_, Some(external)) if is_well => request = external.withdrawal(live),
        _ => {}
    }

    let request = request.or_else(|| {
        let found = observed.external.as_ref()?.request_for(live)?;
        owners::version_update(&found.kind, &found.metadata)
    });

    // A cache miss is not proof.
    let is_vanished = matches!(&target.health, Health::Failed(verdict) if verdict.reason == NODE_DELETED);
    let known = live.status.node_ref.as_ref().filter(|_| is_vanished && nodes.namesake(live).is_none());
    let proof =
        known.map(|node| Precondition::absent_in_workload(&Node::KIND, Key::cluster_scoped(&node.name)));
    let writes = [Write::edit_status(live, &machine.machine), request].into_iter().flatten();
    writes.map(|write| vec![write.requiring(proof.clone())]).collect()
}

/// A provider that gives up on a remediation request sets OwnerRemediated once, so that mark must not be lost while the
/// Machine may still need it. Owners act on it only while HealthCheckSucceeded is False too.
fn has_providers_mark(machine: &Machine) -> bool {
    let status = &machine.status;
    // A control plane rewrites the message, but not in the v1beta1 list.
    let old_mark = status.deprecated.v1beta1.conditions.get(OWNER_REMEDIATED);
    status.conditions.is_false(OWNER_REMEDIATED)
        && status.conditions.state(OWNER_REMEDIATED).message != OWN_MARK
        && old_mark.is_none_or(|mark| mark.message.as_deref() != Some(OWN_MARK))
}

fn has_external_remediation(observed: &Observed, machine: &Machine) -> bool {
    let mut checks = observed.siblings.iter().chain([&observed.check]);
    checks.any(|check| check.spec.remediation.template_ref.is_some() && selects(check, &machine.metadata))
}

/// Only the first writes the verdict, so health checks that share a Machine cannot fight. It is one with the worst.
fn opinions<'a>(observed: &'a Observed, target: &'a Target<'_>) -> Vec<(&'a MachineHealthCheck, &'a Health)> {
    let others = target.second_opinions.iter().map(|(check, health)| (*check, health));
    let mut all: Vec<(&MachineHealthCheck, &Health)> =
        others.chain([(&*observed.check, &target.health)]).collect();
    all.sort_by_key(|(check, health)| {
        (!health.has_failed(), **health == Health::Healthy, check.metadata.name())
    });
    all
}

/// A verdict that nothing keeps up would leave the Machine not Ready for good.
fn releases(observed: &Observed) -> Vec<Vec<Write>> {
    let former: BTreeSet<&str> = observed.check.status.targets.iter().map(String::as_str).collect();
    let is_released = |machine: &&Machine| {
        let Machine { metadata, .. } = machine;
        let is_dropped = match selects(&observed.check, metadata) {
            true => metadata.annotation(annotation::SKIP_REMEDIATION).is_some(),
            false => {
                former.contains(metadata.name())
                    && !observed.siblings.iter().any(|other| selects(other, metadata))
            }
        };
        is_dropped && !metadata.is_deleting() && metadata.annotation(annotation::PAUSED).is_none()
    };
    let release = |live: &Machine| {
        let mut machine =
            Marked { machine: live.clone(), observed_at: ObservedAt::new(&live.metadata, observed.now) };
        [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED, EXTERNALLY_REMEDIATED]
            .iter()
            .for_each(|it| machine.clear(it));
        let request = observed.external.as_ref().and_then(|external| external.withdrawal(live));
        request.into_iter().chain(Write::edit_status(live, &machine.machine)).collect::<Vec<Write>>()
    };
    let released = observed.machines.iter().map(AsRef::as_ref).filter(is_released);
    released.map(release).filter(|chain| !chain.is_empty()).collect()
}

/// For a cluster that has been out of sight too long for any verdict to stand.
pub(super) fn cast_doubt(observed: &Observed, unknown: &ConditionState, plan: &mut Plan<MachineHealthCheck>) {
    let judged = observed.targets().filter(|machine| {
        !machine.metadata.is_deleting() && machine.status.conditions.get(HEALTH_CHECK_SUCCEEDED).is_some()
    });
    let writes = judged.filter_map(|live| {
        let mut machine =
            Marked { machine: live.clone(), observed_at: ObservedAt::new(&live.metadata, observed.now) };
        machine.set(HEALTH_CHECK_SUCCEEDED, unknown.clone());
        if !(has_providers_mark(live) && has_external_remediation(observed, live)) {
            machine.clear(OWNER_REMEDIATED);
        }
        Write::edit_status(live, &machine.machine)
    });
    writes.take(BATCH).for_each(|write| plan.write_independently([write]));
}

/// For a Machine that no working health check selects. A provider's mark stays for a check that resumes, since the
/// request stays too. It leaves the v1beta1 list, where it would keep the Machine from being Ready.
pub(super) fn erase(live: &Machine) -> Option<Write> {
    if live.metadata.is_deleting() || live.metadata.annotation(annotation::PAUSED).is_some() {
        return None;
    }
    let mut machine = live.clone();
    for r#type in [HEALTH_CHECK_SUCCEEDED, OWNER_REMEDIATED, EXTERNALLY_REMEDIATED] {
        machine.status.deprecated.v1beta1.conditions.remove(r#type);
        if r#type != OWNER_REMEDIATED || !has_providers_mark(live) {
            machine.status.conditions.remove(r#type);
        }
    }
    Write::edit_status(live, &machine)
}

/// A Machine whose two condition lists are edited together.
struct Marked {
    machine: Machine,
    observed_at: ObservedAt,
}

impl Marked {
    fn report(&mut self, observed: &Observed, target: &Target<'_>, is_well: bool) {
        let conditions = &self.machine.status.conditions;
        let was_in_doubt =
            conditions.get(HEALTH_CHECK_SUCCEEDED).is_some() && !conditions.is_true(HEALTH_CHECK_SUCCEEDED);
        let verdict = match (&target.health, &target.decision) {
            // The rest of the reason is on the health check, where a change to it costs one write.
            (Health::Failed(verdict), Decision::Wait(obstacle)) => {
                let (check, reason) = (observed.check.metadata.name(), obstacle.reason);
                verdict.clone().with_message(format!(
                    "{}. MachineHealthCheck {check} holds its repair: {reason}",
                    verdict.message
                ))
            }
            (Health::Failed(verdict), _) => verdict.clone(),
            _ if is_well => ConditionState::yes(HEALTH_CHECK_SUCCEEDED),
            _ if was_in_doubt => ConditionState::unknown("Undecided")
                .with_message("It is not healthy yet, and no timeout has run out"),
            _ => return,
        };
        self.set(HEALTH_CHECK_SUCCEEDED, verdict);
    }

    fn has_failed(&self) -> bool {
        self.machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED)
    }

    fn set(&mut self, r#type: &str, verdict: ConditionState) {
        let status = &mut self.machine.status;
        status.conditions.set(r#type, verdict.clone(), self.observed_at);
        let reason = match verdict.reason.as_str() {
            NODE_DELETED => "NodeNotFound".to_owned(),
            REQUESTED => "HasRemediateMachineAnnotation".to_owned(),
            _ => verdict.reason,
        };
        status.deprecated.v1beta1.conditions.set(
            r#type,
            ConditionState { reason, ..verdict },
            Severity::Warning,
            self.observed_at,
        );
    }

    /// Of several health checks, the first to speak stands, until one has made its request.
    fn set_external(&mut self, verdict: ConditionState) {
        let conditions = &mut self.machine.status.conditions;
        if conditions
            .get(EXTERNALLY_REMEDIATED)
            .is_none_or(|said| said.reason != WAITING && verdict.reason == WAITING)
        {
            conditions.set(EXTERNALLY_REMEDIATED, verdict, self.observed_at);
        }
    }

    fn clear(&mut self, r#type: &str) {
        self.machine.status.conditions.remove(r#type);
        self.machine.status.deprecated.v1beta1.conditions.remove(r#type);
    }
}
