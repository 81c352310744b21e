//! Takes members out of etcd: those whose Machines are drained, and those that have no Machine.

use super::roster::Roster;
use super::{Datastore, Observed, health, late_join, members};
use crate::api::conditions::name_some;
use crate::api::names::{annotation, condition};
use crate::api::{ControlPlane, Machine, MetaExt, Resource};
use crate::runtime::{Hold, Plan, WaitingFor, Write};
use crate::workload::etcd::Member;

pub(super) enum Departures {
    None,
    /// Nothing else may change meanwhile.
    UnderWay(Hold),
    /// Every Machine that is being deleted is held by its hook, and can go only after some other change.
    Parked(Hold),
}

pub(super) fn plan(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Departures {
    if let Some(hold) = disarm(roster, plan).or_else(|| late_join::plan(roster, plan)) {
        return Departures::UnderWay(hold);
    }
    // Each removal of a member that is not to be counted on makes the next one safer.
    let mut leaving = roster.leaving.clone();
    leaving.sort_by_key(|machine| !roster.is_ailing(machine));
    let (mut parked, mut awaited) = (Vec::new(), Vec::new());
    for machine in leaving {
        let (name, is_let_go) = (machine.metadata.name(), members::is_let_go(roster.observed, machine));
        let is_due = is_let_go || is_at_last_hook(roster.observed, machine);
        match roster.member_of(machine) {
            // No Pod can be evicted while etcd refuses writes, so a corrupt member cannot wait for the drain.
            Some(member) if is_due || roster.is_surely_corrupt(member) => {
                match roster.check_removal(member) {
                    Ok(()) => {
                        // A host whose join is cut short may ask again, so its release has to pass `check_release`.
                        let has_joined = !member.is_learner && !member.name.is_empty();
                        let released = (is_due && has_joined).then_some(machine);
                        return Departures::UnderWay(remove(roster, member, released, plan));
                    }
                    Err(hold) => parked.push(hold),
                }
            }
            None if is_due && !is_let_go => match check_release(roster, machine, plan) {
                Ok(()) => {
                    plan.writes
                        .extend(roster.confirmation().into_iter().chain(release(roster.observed, machine)));
                    return Departures::UnderWay(wait_for(&[name]));
                }
                Err(hold) => parked.push(hold),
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

/// etcd goes on refusing writes after a corrupt member is removed, until its alarm is disarmed.
fn disarm(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Option<Hold> {
    let report = roster.etcd?;
    plan.writes.extend([report.confirmation(), report.disarming()?]);
    plan.note("EtcdAlarmDisarmed", "Disarmed the alarm CORRUPT of an etcd member that has been removed");
    Some(Hold::new(WaitingFor::Etcd, "Disarming the alarm CORRUPT of an etcd member that has been removed"))
}

fn remove(
    roster: &Roster<'_>,
    member: &Member,
    released: Option<&Machine>,
    plan: &mut Plan<ControlPlane>,
) -> Hold {
    let title = member.title();
    plan.write(roster.confirmation());
    if let Some(handover) = roster.handover(member) {
        plan.write(handover);
        return Hold::new(WaitingFor::Etcd, format!("Moving etcd's leadership off member {title}"));
    }
    plan.write(member.removal());
    plan.write(released.and_then(|machine| release(roster.observed, machine)));
    plan.note("EtcdMemberRemoved", format!("Removed etcd member {title}"));
    Hold::new(WaitingFor::Etcd, format!("Removing etcd member {title}"))
}

/// For a Machine that has no member.
fn check_release(roster: &Roster<'_>, machine: &Machine, plan: &mut Plan<ControlPlane>) -> Result<(), Hold> {
    if roster.observed.datastore == Datastore::External {
        return check_successor(roster, machine);
    }
    if machine.status.node_ref.is_none() {
        roster.check_strays()?;
    }
    late_join::check_release(roster, machine, plan)
}

/// An external etcd keeps the cluster's state, but a new host can join only through an API server. A Machine whose own
/// is not healthy may leave that to one that is still held, so that failed replacements do not pile up.
fn check_successor(roster: &Roster<'_>, machine: &Machine) -> Result<(), Hold> {
    let serves = |machine: &&Machine| machine.status.conditions.is_true(health::API_SERVER);
    if roster.staying.iter().any(serves) || (!serves(&machine) && roster.leaving.iter().any(serves)) {
        return Ok(());
    }
    let (name, sign) = (machine.metadata.name(), health::API_SERVER);
    Err(Hold::new(WaitingFor::Machines, format!("Machine {name} is kept until one that stays has {sign}")))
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
