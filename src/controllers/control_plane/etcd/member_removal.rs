//! Takes members out of etcd: those whose Machines are drained, and those that have no Machine.

use capstan_api::conditions::name_some;
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, Machine, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use capstan_workload::etcd::Member;

use super::late_join;
use super::membership::Roster;
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types;
use crate::control_plane::observed::{Observed, machines};

pub(crate) enum Departures {
    None,
    /// Nothing else may change meanwhile.
    UnderWay(Wait),
    /// Every Machine that is being deleted is held by its hook, and can go only after some other change.
    Parked(Wait),
}

pub(crate) fn plan(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Departures {
    if let Some(wait) = disarm(roster, plan).or_else(|| late_join::plan(roster, plan)) {
        return Departures::UnderWay(wait);
    }
    // Each removal of a member that is not to be counted on makes the next one safer.
    let mut leaving = roster.leaving.clone();
    leaving.sort_by_key(|machine| !roster.is_ailing(machine));
    let (mut parked, mut awaited) = (Vec::new(), Vec::new());
    for machine in leaving {
        let (name, is_let_go) = (machine.metadata.name(), machines::is_let_go(roster.observed, machine));
        let is_due = is_let_go || is_at_last_hook(roster.observed, machine);
        match roster.member_of(machine) {
            // No Pod can be evicted while etcd refuses writes, so a corrupt member cannot wait for the drain.
            Some(member) if is_due || roster.is_surely_corrupt(member) => {
                match roster.check_removal(member) {
                    Ok(()) => {
                        // A host whose join is cut short may ask again, so its release has to pass `check_release`.
                        let has_joined = !member.is_learner && !member.name.is_empty();
                        let released = (is_due && has_joined).then_some(machine);
                        return Departures::UnderWay(remove(roster, member, None, released, plan));
                    }
                    Err(wait) => parked.push(wait),
                }
            }
            None if is_due && !is_let_go => match check_release(roster, machine, plan) {
                Ok(()) => {
                    plan.write_all(Write::all_requiring(
                        roster.confirmation(),
                        release(roster.observed, machine),
                    ));
                    return Departures::UnderWay(wait_for(&[name]));
                }
                Err(wait) => parked.push(wait),
            },
            _ => awaited.push(name),
        }
    }
    if !awaited.is_empty() {
        return Departures::UnderWay(wait_for(&awaited));
    }
    if let Some(wait) = sweep(roster, plan) {
        return Departures::UnderWay(wait);
    }
    parked.into_iter().next().map_or(Departures::None, Departures::Parked)
}

pub(crate) fn wait_for(machines: &[&str]) -> Wait {
    Wait::new(WaitingFor::Deletion, format!("Waiting for {} to be deleted", name_some("Machine", machines)))
}

/// From Kubernetes 1.31 a kubelet may depend on its own host's API server, and that on its etcd member. Other hooks
/// may need the kubelet, so they go first.
fn is_at_last_hook(observed: &Observed, machine: &Machine) -> bool {
    let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key);
    machine.status.conditions.state(condition::DELETING).reason == "WaitingForPreTerminateHook"
        && !keys
            .any(|key| key.starts_with(annotation::PRE_TERMINATE_HOOK_PREFIX) && key != observed.face.hook)
}

/// etcd goes on refusing writes after a corrupt member is removed, until its alarm is disarmed.
fn disarm(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let report = roster.etcd?;
    plan.write(report.disarming()?.requiring([report.confirmation()]));
    plan.normal_event(
        "EtcdAlarmDisarmed",
        "Disarmed the alarm CORRUPT of an etcd member that has been removed",
    );
    Some(Wait::new(WaitingFor::Etcd, "Disarming the alarm CORRUPT of an etcd member that has been removed"))
}

fn remove(
    roster: &Roster<'_>,
    member: &Member,
    precondition: Option<Precondition>,
    released: Option<&Machine>,
    plan: &mut Plan<ControlPlane>,
) -> Wait {
    let title = member.title();
    let preconditions = precondition.into_iter().chain(roster.confirmation());
    if let Some(handover) = roster.handover(member) {
        plan.write(handover.requiring(preconditions));
        return Wait::new(WaitingFor::Etcd, format!("Moving etcd's leadership off member {title}"));
    }
    plan.write(member.removal().requiring(preconditions));
    plan.write(released.and_then(|machine| release(roster.observed, machine)));
    plan.normal_event("EtcdMemberRemoved", format!("Removed etcd member {title}"));
    Wait::new(WaitingFor::Etcd, format!("Removing etcd member {title}"))
}

/// For a Machine that has no member.
fn check_release(roster: &Roster<'_>, machine: &Machine, plan: &mut Plan<ControlPlane>) -> Result<(), Wait> {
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
fn check_successor(roster: &Roster<'_>, machine: &Machine) -> Result<(), Wait> {
    let serves = |machine: &&Machine| machine.status.conditions.is_true(condition_types::API_SERVER);
    if roster.staying.iter().any(serves) || (!serves(&machine) && roster.leaving.iter().any(serves)) {
        return Ok(());
    }
    let (name, sign) = (machine.metadata.name(), condition_types::API_SERVER);
    Err(Wait::new(WaitingFor::Machines, format!("Machine {name} is kept until one that stays has {sign}")))
}

/// Leaves a stray that could belong to a Machine which is joining.
fn sweep(roster: &Roster<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let observed = roster.observed;
    let could_own = |machine: &Machine, stray: &Member| {
        roster.named_member(machine).is_none() && (machine.status.node_ref.is_none() || stray.name.is_empty())
    };
    let is_removable = |stray: &&Member| {
        !stray.is_healthy_voter()
            && !roster.staying.iter().any(|machine| could_own(machine, stray))
            && roster.check_removal(stray).is_ok()
    };
    let stray = roster.strays().find(is_removable).filter(|_| machines::strangers(observed).is_empty())?;
    Some(remove(roster, stray, Some(machines::confirm_no_more(observed)), None, plan))
}

pub(crate) fn release(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut wanted = machine.metadata.clone();
    wanted.remove_annotation(observed.face.hook);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted)
}
