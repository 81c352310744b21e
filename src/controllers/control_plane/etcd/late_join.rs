//! Keeps the host of a deleted Machine from joining etcd between the removal of its hook and its destruction. Beside a
//! single member it would become the second voter, and its destruction would then cost quorum.
//!
//! kubeadm joins as a learner, and etcd admits one learner at a time. So a placeholder learner, which has no host,
//! occupies that slot until the Machine is gone. The placeholder is stored in etcd, so it also works while the manager
//! is down.
//!
//! The Machine's bootstrap token is deleted too. Where a placeholder would not stop the host, the Machine keeps its
//! hook until any join that began before the token was deleted must have ended.

use capstan_api::{ControlPlane, Key, Machine, MetaExt, Resource, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use capstan_workload::etcd::{Member, Report};
use k8s_openapi::api::core::v1::Secret;

use super::joining::{TOKEN_REVOKED_AT, may_be_joining, needs_learner_slot, revoked_at};
use super::membership::{EtcdMembership, VoterCount, majority};
use crate::control_plane::observed::{Observed, machines};
use crate::kubeadm_config::token::Token;

/// How long a host that has used its token is given to finish joining.
const JOIN_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// Token Secrets are not watched, so a read that failed has to be retried on a timer.
const RETRY: SignedDuration = SignedDuration::from_secs(30);

/// The names of the Machines whose token is yet to be deleted, each with the key of the token's Secret if it has a
/// token.
pub(crate) fn tokens_to_revoke(observed: &Observed) -> Vec<(&str, Option<Key>)> {
    let mut found = Vec::new();
    for owned in &observed.owned_machines {
        if may_be_joining(observed, &owned.machine) && revoked_at(&owned.machine).is_none() {
            let text = machines::kubeadm_spec(owned)
                .and_then(|spec| spec.join_configuration.discovery.bootstrap_token.token);
            let token = text.as_ref().and_then(Token::parse);
            found.push((owned.machine.metadata.name(), token.map(|token| token.key())));
        }
    }
    found
}

/// Plans the next change to the placeholder or to a token, if one is due. Returns a description of that change.
pub(crate) fn plan(membership: &EtcdMembership<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let report = membership.etcd?;
    reconcile_placeholder(membership, report, plan).or_else(|| revoke_token(membership, report, plan))
}

/// Removes the placeholder once no deleted Machine needs it, or adds it if one does.
fn reconcile_placeholder(
    membership: &EtcdMembership<'_>,
    report: &Report,
    plan: &mut Plan<ControlPlane>,
) -> Option<Wait> {
    let observed = membership.observed;
    if let Some(removal) = report.placeholder_removal() {
        // A member that was matched with a Machine by elimination, and not by name, may turn out to be another host's.
        let needs_placeholder = |machine: &&Machine| {
            membership.named_member(machine).is_none()
                && (membership.member_of(machine).is_none() || may_be_joining(observed, machine))
        };
        if membership.deleting.iter().any(needs_placeholder) {
            return None;
        }
        plan.write(removal.requiring([machines::confirm_no_unseen(observed), report.confirmation()]));
        return Some(Wait::new(WaitingFor::Etcd, "Removing the placeholder learner from etcd"));
    }
    let name =
        membership.late_joiners().find(|machine| needs_learner_slot(observed, machine))?.metadata.name();
    // etcd adds no member while a voter is down. And an active Machine that has no member may need the learner slot for
    // its own join.
    let can_add = !report.lacks_learners
        && report.members.iter().all(Member::is_healthy_voter)
        && membership.active.iter().all(|machine| membership.member_of(machine).is_some());
    if !can_add {
        return None;
    }
    plan.write(Report::placeholder_addition().requiring([report.confirmation()]));
    let message = format!("Adding a placeholder learner to etcd, so that Machine {name} cannot join");
    plan.normal_event("EtcdPlaceholderAdded", &message);
    Some(Wait::new(WaitingFor::Etcd, message))
}

fn revoke_token(
    membership: &EtcdMembership<'_>,
    report: &Report,
    plan: &mut Plan<ControlPlane>,
) -> Option<Wait> {
    let observed = membership.observed;
    // etcd refuses writes while it has an alarm, so the token could not be deleted. Trying would block the changes that
    // clear the alarm.
    let machine =
        membership.late_joiners().find(|it| revoked_at(it).is_none() && report.alarms.is_empty())?;
    let name = machine.metadata.name();
    let Some(token) = observed.workload.as_ref().ok()?.tokens.get(name) else {
        plan.requeue_at(observed.now + RETRY);
        return None;
    };
    let mut desired = machine.metadata.clone();
    desired.set_annotation(TOKEN_REVOKED_AT, &format!("{:.0}", observed.now));
    plan.write(
        token.as_ref().and_then(|secret| Write::delete(&Secret::KIND, secret)).map(Write::in_workload),
    );
    plan.write(Write::edit_metadata(&Machine::KIND, &machine.metadata, &desired));
    Some(Wait::new(WaitingFor::WorkloadCluster, format!("Deleting the bootstrap token of Machine {name}")))
}

/// Whether the hook of a Machine that has no member can be removed. Quorum must survive if the host joins now and is
/// then destroyed, unless the time for a join has run out.
pub(crate) fn check_release(
    membership: &EtcdMembership<'_>,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let VoterCount { voters, healthy } = membership.count_voters(None);
    let late = membership.possible_late_voters();
    if !may_be_joining(membership.observed, machine) || late == 0 || healthy >= majority(voters + late) {
        return Ok(());
    }
    let until = match revoked_at(machine).and_then(|revoked| revoked.checked_add(JOIN_WINDOW).ok()) {
        Some(end) if end <= membership.observed.now => return Ok(()),
        Some(end) => {
            plan.requeue_at(end);
            end.to_string()
        }
        None => "its bootstrap token can be deleted".to_owned(),
    };
    let name = machine.metadata.name();
    let message =
        format!("Machine {name} may still join etcd, and is kept until it has joined, or until {until}");
    Err(Wait::new(WaitingFor::Etcd, message))
}
