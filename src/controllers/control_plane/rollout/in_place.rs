//! Updates a control plane's Machines in place, one at a time.
//!
//! An update begins with one annotation on the Machine, which passes the same checks as a deletion. The next reconcile
//! hands the Machine to the Machine controller, and the control plane then waits for the update to end.

use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, Machine, MetaExt, Resource, SignedDuration};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::attempt::Attempt;
use super::checks;
use super::next_machine::NextMachine;
use crate::control_plane::etcd::membership::EtcdMembership;
use crate::control_plane::observed::Observed;
use crate::control_plane::observed::machines::{self, is_outdated};
use crate::shared::disruption::{self, Cause, Changes};
use crate::shared::in_place::{self, Method, start};
use crate::shared::machine_summary;

/// No watch event says when a failed dry run would succeed.
const DRY_RUN_RETRY: SignedDuration = SignedDuration::from_secs(10);

/// How the Machine is brought up to date.
pub(super) fn method<'a>(
    observed: &'a Observed,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> &'a Method {
    let method =
        observed.methods.get(machine.metadata.name()).filter(|_| !in_place::is_marked_for_removal(machine));
    if method.and_then(Method::wait).is_some_and(|wait| wait.reason == WaitingFor::ApiServer) {
        plan.requeue_at(observed.now + DRY_RUN_RETRY);
    }
    method.unwrap_or(&Method::Replace)
}

/// The host may reboot, so every Machine has to be healthy, and etcd's leader is moved away first.
pub(super) fn begin(
    membership: &EtcdMembership<'_>,
    machine: &Machine,
    changes: Changes,
    plan: &mut Plan<ControlPlane>,
) -> Attempt {
    // This is one that is marked for removal. The extension is still at work on it.
    if let Some(other) = membership.active.iter().find(|it| Hook::UpdateMachine.is_pending_on(&it.metadata)) {
        return Attempt::Blocked(wait_for(other));
    }
    let checked =
        membership.check_preflight(None).and_then(|()| checks::replacements_work(membership, Some(machine)));
    let permit = match checked.and_then(|()| {
        disruption::request(membership.observed.cluster.as_deref(), Cause::InPlaceUpdate(changes))
    }) {
        Ok(permit) => permit,
        Err(wait) => return Attempt::Blocked(wait),
    };
    let mut marked = machine.metadata.clone();
    marked.set_annotation(annotation::UPDATE_IN_PROGRESS, "");
    let mark =
        Write::edit_metadata(&Machine::KIND, &machine.metadata, &marked).map(|write| permit.authorize(write));
    let transfer = membership.member_of(machine).and_then(|member| membership.leadership_transfer(member));
    plan.write_all(Write::all_requiring(membership.confirmation(), transfer.into_iter().chain(mark)));
    Attempt::Started(wait_for(machine))
}

/// Hands over the Machine that [`begin`] has marked, if there is one. The update has passed the disruption gate, so this
/// does not ask it.
pub(super) fn hand_over(
    observed: &Observed,
    evaluated: &[Machine],
    next_machine: &NextMachine<'_>,
    plan: &mut Plan<ControlPlane>,
) -> Option<Wait> {
    let machine = evaluated
        .iter()
        .find(|it| is_under_way(observed, it) && !Hook::UpdateMachine.is_pending_on(&it.metadata))?;
    // If another Machine has failed since, this host must not reboot before that one has been replaced.
    let is_failing = |it: &Machine| it.metadata.is_deleting() || machine_summary::needs_remediation(it);
    let is_short =
        i32::try_from(evaluated.len()).is_ok_and(|count| count < observed.control_plane.desired_replicas());
    if is_short || evaluated.iter().any(is_failing) {
        return None;
    }
    // The spec may have been edited since the Machine was marked, and the extension must have agreed to what is applied.
    if is_outdated(machine) && *method(observed, machine, plan) != Method::InPlace {
        return None;
    }
    let owned = machines::with_objects(observed, machine)?;
    let mut desired = Machine::clone(&owned.machine);
    desired.spec.version.clone_from(&next_machine.factory.desired_machine.spec.version);
    Some(match start::writes(&next_machine.factory, owned, desired) {
        Ok(chain) => {
            plan.add_write_chain(chain);
            wait_for(machine)
        }
        Err(wait) => wait,
    })
}

/// No other Machine is updated or deleted while an update is under way.
pub(super) fn wait_for_update(observed: &Observed, active: &[&Machine]) -> Attempt {
    match active.iter().find(|machine| is_under_way(observed, machine)) {
        Some(machine) => {
            let undecided = observed.methods.get(machine.metadata.name()).and_then(Method::wait);
            Attempt::Started(undecided.cloned().unwrap_or_else(|| wait_for(machine)))
        }
        None => Attempt::NotDue,
    }
}

/// A Machine that was marked, and that the extension then turned out to be unable to update, is replaced like any other.
fn is_under_way(observed: &Observed, machine: &Machine) -> bool {
    let is_handed_over = Hook::UpdateMachine.is_pending_on(&machine.metadata);
    let is_replaced =
        observed.methods.get(machine.metadata.name()).is_none_or(|method| *method == Method::Replace);
    machine.is_updating()
        && !machine.metadata.is_deleting()
        && !in_place::is_marked_for_removal(machine)
        && (is_handed_over || !(is_outdated(machine) && is_replaced))
}

fn wait_for(machine: &Machine) -> Wait {
    let progress = machine.status.conditions.state(condition::UPDATING).message;
    let message = format!("Machine {} is being updated in place. {progress}", machine.metadata.name());
    Wait::new(WaitingFor::Machines, message.trim_end().trim_end_matches('.'))
}
