//! Keeps the host of a deleted Machine from joining etcd between its release and its destruction. Beside a single
//! member, it would become the second voter, and take quorum with it.
//!
//! kubeadm joins as a learner, and etcd admits one learner at a time. So a placeholder learner, which has no host, keeps
//! that slot until the Machine is gone. Being in etcd, it works while the manager is down. Where it would not stop the
//! host, the Machine is held until a join that had begun when its token was deleted must have ended.

use capstan_api::{ControlPlane, Key, Machine, MetaExt, Resource, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use capstan_workload::etcd::{Member, Report};
use k8s_openapi::api::core::v1::Secret;

use super::joining::{TOKEN_REVOKED_AT, may_be_joining, needs_learner_slot, revoked_at};
use super::membership::{Roster, majority};
use crate::control_plane::observed::{Observed, machines};
use crate::kubeadm_config::token::Token;

/// How long a host that has used its token is given to finish joining.
const JOIN_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// Tokens are not watched, so nothing announces that a read which failed would work.
const RETRY: SignedDuration = SignedDuration::from_secs(30);

/// The Machines whose token is yet to be deleted, each with the key of its Secret if it has one.
pub(crate) fn unrevoked(observed: &Observed) -> Vec<(&str, Option<Key>)> {
    let mut found = Vec::new();
    for member in &observed.members {
        if may_be_joining(observed, &member.machine) && revoked_at(&member.machine).is_none() {
            let text = machines::kubeadm_spec(member)
                .and_then(|spec| spec.join_configuration.discovery.bootstrap_token.token);
            let token = text.as_ref().and_then(Token::parse);
            found.push((member.machine.metadata.name(), token.map(|token| token.key())));
        }
    }
    found
}

/// Takes the next step, if one is due, and returns what that is.
pub(crate) fn plan(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let report = roster.etcd?;
    keep_placeholder(roster, report, plan).or_else(|| revoke_token(roster, report, plan))
}

fn keep_placeholder(roster: &Roster<'_>, report: &Report, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let observed = roster.observed;
    if let Some(removal) = report.placeholder_removal() {
        // A member that is only paired with a Machine may turn out to be another host's.
        let needs_it = |machine: &&Machine| {
            roster.named_member(machine).is_none()
                && (roster.member_of(machine).is_none() || may_be_joining(observed, machine))
        };
        if roster.leaving.iter().any(needs_it) {
            return None;
        }
        plan.write(removal.requiring([machines::confirm_no_more(observed), report.confirmation()]));
        return Some(Wait::new(WaitingFor::Etcd, "Removing the placeholder learner from etcd"));
    }
    let name = roster.late_joiners().find(|machine| needs_learner_slot(observed, machine))?.metadata.name();
    // etcd adds no member while a voter is down. And a Machine that stays may need the slot for its own join.
    let is_free = !report.lacks_learners
        && report.members.iter().all(Member::is_healthy_voter)
        && roster.staying.iter().all(|machine| roster.member_of(machine).is_some());
    if !is_free {
        return None;
    }
    plan.write(Report::placeholder_addition().requiring([report.confirmation()]));
    let message = format!("Adding a placeholder learner to etcd, so that Machine {name} cannot join");
    plan.normal_event("EtcdPlaceholderAdded", &message);
    Some(Wait::new(WaitingFor::Etcd, message))
}

fn revoke_token(roster: &Roster<'_>, report: &Report, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let observed = roster.observed;
    // etcd refuses writes while it has an alarm, and the cure for that must not wait for this.
    let machine = roster.late_joiners().find(|it| revoked_at(it).is_none() && report.alarms.is_empty())?;
    let name = machine.metadata.name();
    let Some(token) = observed.inside.as_ref().ok()?.tokens.get(name) else {
        plan.requeue_at(observed.now + RETRY);
        return None;
    };
    let mut wanted = machine.metadata.clone();
    wanted.set_annotation(TOKEN_REVOKED_AT, &format!("{:.0}", observed.now));
    plan.write(
        token.as_ref().and_then(|secret| Write::delete(&Secret::KIND, secret)).map(Write::in_workload),
    );
    plan.write(Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted));
    Some(Wait::new(WaitingFor::WorkloadCluster, format!("Deleting the bootstrap token of Machine {name}")))
}

/// For a Machine that has no member: whether quorum would survive if its host joined now, and was then destroyed.
pub(crate) fn check_release(
    roster: &Roster<'_>,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let ((voters, healthy), late) = (roster.tally(None), roster.possible_late_voters());
    if !may_be_joining(roster.observed, machine) || late == 0 || healthy >= majority(voters + late) {
        return Ok(());
    }
    let until = match revoked_at(machine).and_then(|revoked| revoked.checked_add(JOIN_WINDOW).ok()) {
        Some(end) if end <= roster.observed.now => return Ok(()),
        Some(end) => {
            plan.requeue_at(end);
            end.to_string()
        }
        None => "its bootstrap token can be deleted".to_owned(),
    };
    let name = machine.metadata.name();
    let message = format!("Machine {name} may still join etcd, and is kept until it has, or until {until}");
    Err(Wait::new(WaitingFor::Etcd, message))
}
