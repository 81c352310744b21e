//! What a scale-up, a remediation or a rollout waits for, beyond the safety checks of `etcd/safety.rs`.

use capstan_api::names::condition::{AVAILABLE, READY};
use capstan_api::{Machine, MetaExt};
use capstan_runtime::{Wait, WaitingFor};

use crate::control_plane::etcd::member_removal;
use crate::control_plane::etcd::membership::EtcdMembership;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::shared::machine_summary;

/// Succeeds if a new Machine could join the cluster now.
pub(super) fn can_join(membership: &EtcdMembership<'_>) -> Result<(), Wait> {
    membership.check_preflight(None)?;
    // A deleted Machine that keeps its hook to protect quorum is waiting for this join, so the join cannot wait for
    // that Machine. It does wait for the deleted Machines that are released, or whose host may still join.
    let mut released = membership
        .deleting
        .iter()
        .copied()
        .filter(|machine| machines::is_released(membership.observed, machine));
    if let Some(machine) = released.next().or_else(|| membership.late_joiners().next()) {
        return Err(member_removal::wait_for_deletion(&[machine.metadata.name()]));
    }
    if membership.has_placeholder() {
        return Err(Wait::new(WaitingFor::Etcd, "Waiting for the placeholder learner to leave etcd"));
    }
    Ok(())
}

/// The remediation of a Machine that still works can wait until the previous replacement has joined. The remediation of
/// an unhealthy Machine does not wait.
pub(super) fn no_join_in_progress(
    membership: &EtcdMembership<'_>,
    to_remediate: &Machine,
) -> Result<(), Wait> {
    if membership.is_unhealthy(to_remediate) {
        return Ok(());
    }
    let is_joining = |machine: &Machine| {
        let lacks_member = membership.etcd.is_some() && membership.named_member(machine).is_none();
        !machine_summary::needs_remediation(machine) && (machine.status.node_ref.is_none() || lacks_member)
    };
    match membership.active.iter().find(|machine| is_joining(machine)) {
        Some(machine) => Err(Wait::new(
            WaitingFor::Node,
            format!("Waiting for Machine {} to join", machine.metadata.name()),
        )),
        None => Ok(()),
    }
}

/// A rollout must not replace working Machines with broken ones. So it stops while an up-to-date Machine needs
/// remediation, and deletes a Ready Machine only when every other up-to-date Machine is Available.
pub(super) fn replacements_work(
    membership: &EtcdMembership<'_>,
    to_delete: Option<&Machine>,
) -> Result<(), Wait> {
    let deletes_ready_machine = to_delete.is_some_and(|to_delete| to_delete.status.conditions.is_true(READY));
    let is_failing = |machine: &Machine| {
        !is_outdated(machine)
            && to_delete.is_none_or(|to_delete| to_delete.metadata.name != machine.metadata.name)
            && (machine_summary::needs_remediation(machine)
                || (deletes_ready_machine && !machine.status.conditions.is_true(AVAILABLE)))
    };
    match membership.active.iter().find(|machine| is_failing(machine)).map(|machine| machine.metadata.name())
    {
        Some(name) => {
            Err(Wait::new(WaitingFor::Machines, format!("Waiting for Machine {name} to be Available")))
        }
        None => Ok(()),
    }
}
