//! Takes members out of etcd: those whose Machines are drained, and those that have no Machine.

use super::roster::{Roster, majority};
use super::{Observed, members};
use crate::api::conditions::name_some;
use crate::api::names::{annotation, condition};
use crate::api::{ControlPlane, Machine, MetaExt, Resource, SignedDuration};
use crate::runtime::{Hold, Plan, WaitingFor, Write};
use crate::workload::etcd::Member;

/// How long a host that is joining is given to finish, once its Machine is deleted.
const JOIN_WINDOW: SignedDuration = SignedDuration::from_mins(10);

pub(super) enum Departures {
    None,
    /// Nothing else may change meanwhile.
    UnderWay(Hold),
    /// Every Machine that is being deleted is held by its hook, and can go only after some other change.
    Parked(Hold),
}

pub(super) fn plan(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Departures {
    // Each removal of a member that is not to be counted on makes the next one safer.
    let mut leaving = roster.leaving.clone();
    leaving.sort_by_key(|machine| !roster.is_ailing(machine));
    let (mut parked, mut awaited) = (Vec::new(), Vec::new());
    for machine in leaving {
        let (name, is_let_go) = (machine.metadata.name(), members::is_let_go(roster.observed, machine));
        let is_due = is_let_go || is_at_last_hook(roster.observed, machine);
        match roster.member_of(machine) {
            Some(member) if is_due => match roster.check_removal(member) {
                Ok(()) => return Departures::UnderWay(remove(roster, member, Some(machine), plan)),
                Err(hold) => parked.push(hold),
            },
            None if is_due && !is_let_go => match check_release(roster, machine, plan) {
                Ok(()) => {
                    plan.writes
                        .extend(roster.confirmation().into_iter().chain(release(roster.observed, machine)));
                    return Departures::UnderWay(wait_for(&[name]));
                }
                Err(hold) => return Departures::UnderWay(hold),
            },
            _ => awaited.push(name),
        }
    }
    if !awaited.is_empty() {
        return Departures::UnderWay(wait_for(&awaited));
    }
    if let Some(hold) = sweep(roster, plan) {
        return Departures::UnderWay(hold);
    }
    parked.into_iter().next().map_or(Departures::None, Departures::Parked)
}

pub(super) fn wait_for(machines: &[&str]) -> Hold {
    Hold::new(WaitingFor::Deletion, format!("Waiting for {} to be deleted", name_some("Machine", machines)))
}

/// From Kubernetes 1.31 a kubelet may depend on its own host's API server, and that on its etcd member. Other hooks
/// may need the kubelet, so they go first.
fn is_at_last_hook(observed: &Observed, machine: &Machine) -> bool {
    let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key);
    machine.status.conditions.verdict(condition::DELETING).reason == "WaitingForPreTerminateHook"
        && !keys
            .any(|key| key.starts_with(annotation::PRE_TERMINATE_HOOK_PREFIX) && key != observed.face.hook)
}

fn remove(
    roster: &Roster<'_>,
    member: &Member,
    machine: Option<&Machine>,
    plan: &mut Plan<ControlPlane>,
) -> Hold {
    let title = member.title();
    plan.write(roster.confirmation());
    if let Some(handover) = roster.handover(member) {
        plan.write(handover);
        return Hold::new(WaitingFor::Etcd, format!("Moving etcd's leadership off member {title}"));
    }
    plan.write(member.removal());
    plan.write(machine.and_then(|machine| release(roster.observed, machine)));
    plan.note("EtcdMemberRemoved", format!("Removed etcd member {title}"));
    Hold::new(WaitingFor::Etcd, format!("Removing etcd member {title}"))
}

/// For a Machine that has no member. Its host could still become a voter before it is destroyed. After the release,
/// the guard against that is to watch etcd closely, and remove the member while it is a learner.
fn check_release(roster: &Roster<'_>, machine: &Machine, plan: &mut Plan<ControlPlane>) -> Result<(), Hold> {
    if roster.etcd.is_none() {
        return Ok(());
    }
    if machine.status.node_ref.is_none() {
        roster.check_strays()?;
    }
    let (voters, healthy) = roster.tally(None);
    let is_risk = healthy < majority(voters + 1)
        && machine.spec.provider_id.is_some()
        && !members::has_served(roster.observed, machine);
    let deleted = machine.metadata.deletion_timestamp.as_ref();
    match deleted.map(|deleted| deleted.0 + JOIN_WINDOW).filter(|end| is_risk && roster.observed.now < *end) {
        Some(end) => {
            plan.wake_by(end);
            let name = machine.metadata.name();
            let message =
                format!("Machine {name} may still join etcd, and is kept until it has, or until {end}");
            Err(Hold::new(WaitingFor::Etcd, message))
        }
        None => Ok(()),
    }
}

/// Leaves a stray that could belong to a Machine which is joining.
fn sweep(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Option<Hold> {
    let observed = roster.observed;
    let could_own = |machine: &Machine, stray: &Member| {
        roster.named_member(machine).is_none() && (machine.status.node_ref.is_none() || stray.name.is_empty())
    };
    let is_removable = |stray: &&Member| {
        !stray.is_healthy_voter()
            && !roster.staying.iter().any(|machine| could_own(machine, stray))
            && roster.check_removal(stray).is_ok()
    };
    let stray = roster.strays().find(is_removable).filter(|_| members::strangers(observed).is_empty())?;
    plan.write(members::confirm_no_more(observed));
    Some(remove(roster, stray, None, plan))
}

pub(super) fn release(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut wanted = machine.metadata.clone();
    wanted.remove_annotation(observed.face.hook);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted)
}
