//! Removes members from etcd: those whose Machines are deleted and drained, and orphaned members, which have no
//! Machine. It also releases a deleted Machine by removing its pre-terminate hook.

use capstan_api::conditions::name_some;
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, Machine, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use capstan_workload::etcd::Member;

use super::late_join;
use super::membership::EtcdMembership;
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types;
use crate::control_plane::observed::{Observed, machines};

pub(crate) enum RemovalProgress {
    /// There is nothing to remove.
    None,
    /// A removal, or a step that belongs to one, is in progress. No other change may be made meanwhile.
    InProgress(Wait),
    /// Every Machine that is being deleted has to keep its hook until some other change is made, such as a scale-up.
    Blocked(Wait),
}

pub(crate) fn plan(membership: &EtcdMembership<'_>, plan: &mut Plan<ControlPlane>) -> RemovalProgress {
    if let Some(wait) = disarm_corrupt_alarm(membership, plan).or_else(|| late_join::plan(membership, plan)) {
        return RemovalProgress::InProgress(wait);
    }
    // Unhealthy Machines come first, because each removal of an unreliable member makes the next removal safer.
    let mut deleting = membership.deleting.clone();
    deleting.sort_by_key(|machine| !membership.is_unhealthy(machine));
    let (mut blocked, mut awaited) = (Vec::new(), Vec::new());
    for machine in deleting {
        let (name, is_released) =
            (machine.metadata.name(), machines::is_released(membership.observed, machine));
        let is_due = is_released || is_at_last_hook(membership.observed, machine);
        match membership.member_of(machine) {
            // No Pod can be evicted while etcd refuses writes, so a corrupt member cannot wait for the drain.
            Some(member) if is_due || membership.is_surely_corrupt(member) => {
                match membership.check_member_removal(member) {
                    Ok(()) => {
                        // A host whose join is interrupted may try again. So its hook stays until `check_release`
                        // succeeds in a later reconcile.
                        let has_joined = !member.is_learner && !member.name.is_empty();
                        let released = (is_due && has_joined).then_some(machine);
                        return RemovalProgress::InProgress(remove_member(
                            membership, member, None, released, plan,
                        ));
                    }
                    Err(wait) => blocked.push(wait),
                }
            }
            None if is_due && !is_released => match check_release(membership, machine, plan) {
                Ok(()) => {
                    plan.write_all(Write::all_requiring(
                        membership.confirmation(),
                        remove_hook(membership.observed, machine),
                    ));
                    return RemovalProgress::InProgress(wait_for_deletion(&[name]));
                }
                Err(wait) => blocked.push(wait),
            },
            _ => awaited.push(name),
        }
    }
    if !awaited.is_empty() {
        return RemovalProgress::InProgress(wait_for_deletion(&awaited));
    }
    if let Some(wait) = remove_orphaned_member(membership, plan) {
        return RemovalProgress::InProgress(wait);
    }
    blocked.into_iter().next().map_or(RemovalProgress::None, RemovalProgress::Blocked)
}

pub(crate) fn wait_for_deletion(machines: &[&str]) -> Wait {
    Wait::new(WaitingFor::Deletion, format!("Waiting for {} to be deleted", name_some("Machine", machines)))
}

/// Whether the Machine is drained, and waits for no pre-terminate hook but the control plane's. From Kubernetes 1.31 a
/// kubelet may depend on its own host's API server, which depends on the host's etcd member. Other hooks may need the
/// kubelet, so they finish first.
fn is_at_last_hook(observed: &Observed, machine: &Machine) -> bool {
    let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key);
    machine.status.conditions.state(condition::DELETING).reason == "WaitingForPreTerminateHook"
        && !keys
            .any(|key| key.starts_with(annotation::PRE_TERMINATE_HOOK_PREFIX) && key != observed.kind.hook)
}

/// After a corrupt member is removed, etcd keeps refusing writes until that member's alarm is disarmed.
fn disarm_corrupt_alarm(membership: &EtcdMembership<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let report = membership.etcd?;
    plan.write(report.alarm_disarm()?.requiring([report.confirmation()]));
    plan.normal_event(
        "EtcdAlarmDisarmed",
        "Disarmed the alarm CORRUPT of an etcd member that has been removed",
    );
    Some(Wait::new(WaitingFor::Etcd, "Disarming the alarm CORRUPT of an etcd member that has been removed"))
}

/// Removes the member, and then the hook of the Machine `released`. If the member is the leader and can be reached,
/// this only moves the leadership, and a later reconcile removes the member.
fn remove_member(
    membership: &EtcdMembership<'_>,
    member: &Member,
    precondition: Option<Precondition>,
    released: Option<&Machine>,
    plan: &mut Plan<ControlPlane>,
) -> Wait {
    let title = member.title();
    let preconditions = precondition.into_iter().chain(membership.confirmation());
    if let Some(leadership_transfer) = membership.leadership_transfer(member) {
        plan.write(leadership_transfer.requiring(preconditions));
        return Wait::new(WaitingFor::Etcd, format!("Moving etcd's leadership off member {title}"));
    }
    plan.write(member.removal().requiring(preconditions));
    plan.write(released.and_then(|machine| remove_hook(membership.observed, machine)));
    plan.normal_event("EtcdMemberRemoved", format!("Removed etcd member {title}"));
    Wait::new(WaitingFor::Etcd, format!("Removing etcd member {title}"))
}

/// Whether the hook of a Machine that has no member can be removed.
fn check_release(
    membership: &EtcdMembership<'_>,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    if membership.observed.datastore == Datastore::External {
        return check_other_api_server(membership, machine);
    }
    if machine.status.node_ref.is_none() {
        membership.check_orphaned_members()?;
    }
    late_join::check_release(membership, machine, plan)
}

/// An external etcd keeps the cluster's state, but a new host can join only through an API server. So an active Machine
/// must have a healthy one. If this Machine's own is not healthy, that of another deleted Machine is enough, so that
/// failed replacements do not pile up.
fn check_other_api_server(membership: &EtcdMembership<'_>, machine: &Machine) -> Result<(), Wait> {
    let has_api_server = |machine: &&Machine| machine.status.conditions.is_true(condition_types::API_SERVER);
    if membership.active.iter().any(has_api_server)
        || (!has_api_server(&machine) && membership.deleting.iter().any(has_api_server))
    {
        return Ok(());
    }
    let (name, condition_type) = (machine.metadata.name(), condition_types::API_SERVER);
    Err(Wait::new(
        WaitingFor::Machines,
        format!("Machine {name} is kept until a Machine that is not being deleted has {condition_type}"),
    ))
}

/// Removes one orphaned member that is not a healthy voter. A member that could belong to a joining Machine is kept,
/// and so is every member while the cluster has foreign Machines.
fn remove_orphaned_member(membership: &EtcdMembership<'_>, plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let observed = membership.observed;
    let could_own = |machine: &Machine, orphan: &Member| {
        membership.named_member(machine).is_none()
            && (machine.status.node_ref.is_none() || orphan.name.is_empty())
    };
    let is_removable = |orphan: &&Member| {
        !orphan.is_healthy_voter()
            && !membership.active.iter().any(|machine| could_own(machine, orphan))
            && membership.check_member_removal(orphan).is_ok()
    };
    let orphan = membership
        .orphaned_members()
        .find(is_removable)
        .filter(|_| machines::foreign(observed).is_empty())?;
    Some(remove_member(membership, orphan, Some(machines::confirm_no_unseen(observed)), None, plan))
}

pub(crate) fn remove_hook(observed: &Observed, machine: &Machine) -> Option<Write> {
    let mut desired = machine.metadata.clone();
    desired.remove_annotation(observed.kind.hook);
    Write::edit_metadata(&Machine::KIND, &machine.metadata, &desired)
}
