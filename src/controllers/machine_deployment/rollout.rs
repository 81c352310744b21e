//! Plans the next step of a rollout or of scaling: it creates the current MachineSet if there is none, resizes the sets
//! as [`sizing`] computes, and deletes the old sets that are empty.

use capstan_api::fleet::GrantReason;
use capstan_api::hooks::Hook;
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, Resource, RollingUpdateBounds};
use capstan_runtime::{Plan, Precondition, Write, intent};

use super::moves::{self, Move};
use super::sizing::{self, MachineState, SetState, Strategy};
use super::{Observed, SetWithMachines, expiry, sets, waiting};
use crate::machine_set::moves::is_deleted_instead;
use crate::machine_set::ranking;
use crate::shared::disruption::Permit;
use crate::shared::machine_summary;

/// A set, and the number of replicas that it is to have.
struct Resize<'a> {
    set: MachineSet,
    machines: Vec<&'a Machine>,
    state: SetState,
    new_replicas: usize,
    is_current: bool,
    /// False for the set that this reconcile creates.
    exists: bool,
}

/// What an old set is told through its annotations.
#[derive(Clone, Copy)]
struct OldSet {
    creates_machines: bool,
    is_waiting: bool,
}

impl OldSet {
    const USUAL: Self = Self { creates_machines: true, is_waiting: false };
}

/// Why a rollout is paused. The deployment is still scaled, but no set is created or deleted, and no replica is taken from
/// an old set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pause {
    /// An extension has not said whether the old Machines can be updated in place.
    Undecided,
    /// The user has paused it, or the new template must not be used.
    Blocked,
}

/// `permit` comes from `disruption::request`, which decides whether Machines may be removed now. It is attached to each
/// write that shrinks a set.
pub(super) fn plan(
    observed: &Observed,
    pause: Option<Pause>,
    permit: Option<&Permit>,
    plan: &mut Plan<MachineDeployment>,
) {
    let deployment = &*observed.deployment;
    let mut sets: Vec<MachineSet> = observed.own_sets().cloned().collect();
    let (is_paused, is_delayed) = (pause.is_some(), waiting::delay(observed).is_some());
    let is_waiting = !is_paused && is_delayed;
    let old_set_to_grow = if is_waiting { waiting::old_set_to_grow(observed) } else { None };
    let mut states: Vec<SetState> = observed.sets.iter().map(|owned| set_state(observed, owned)).collect();
    let mut current = observed.current_index();
    let revision = current_revision(deployment, &sets, current);
    // A new set makes the old Nodes get their taint, so it is not created before it is needed.
    if current.is_none() && !is_paused && old_set_to_grow.is_none() {
        current = Some(sets.len());
        sets.push(sets::new_set(observed, revision));
        states.push(SetState { can_grow: true, ..SetState::default() });
    }
    let Some(newest) = current.or(states.iter().rposition(|state| state.can_grow)) else { return };
    let strategy = if pause == Some(Pause::Undecided) && current.is_some() && !is_delayed {
        Strategy::Undecided { current: newest }
    } else if is_paused {
        Strategy::Paused { newest }
    } else if is_waiting {
        Strategy::Waiting { current, growing: old_set_to_grow.unwrap_or(newest) }
    } else if deployment.spec.is_on_delete() {
        Strategy::OnDelete { current: newest }
    } else {
        Strategy::RollingUpdate { current: newest }
    };
    if let Some(index) = current {
        for metadata in [&mut sets[index].metadata, &mut plan.object.metadata] {
            metadata.set_annotation(annotation::REVISION, &revision.to_string());
        }
    }

    let (desired, bounds) = (deployment.spec.set.desired_replicas(), effective_bounds(observed));
    let mut sizes = sizing::sizes(&states, strategy, desired, bounds);
    let mut machine_annotations = Vec::new();
    let is_unchanged = |sizes: &[usize]| states.iter().map(|state| state.replicas).eq(sizes.iter().copied());
    let is_rolling_update = matches!(strategy, Strategy::RollingUpdate { .. });
    if is_rolling_update && let Some(step) = expiry::step(observed, &states[newest], bounds) {
        sizes[newest] = step.size;
        machine_annotations.extend(step.mark);
    } else if is_unchanged(&sizes) {
        // A `delete-machine` annotation may be stalling the rollout, so try again with unavailable Machines deleted first.
        sizes = sizing::sizes(&with_unavailable_first(&states), strategy, desired, bounds);
        machine_annotations = annotate_unavailable_machines(observed, &states, &mut sizes);
    }
    let names: Vec<String> = sets.iter().map(|set| set.metadata.name().to_owned()).collect();
    let mut planned_moves: Vec<Move<'_>> = Vec::new();
    // Machines move only to a set that exists. A failed preflight check also stands against giving a running host the
    // new template.
    let may_move =
        is_rolling_update && observed.current_index().is_some() && observed.preflight_failure().is_none();
    if is_unchanged(&sizes) && may_move && states.iter().any(|state| state.is_movable) {
        sizes = sizing::moves(&states, newest, desired, bounds);
        let sources = (0..sizes.len()).filter(|&index| sizes[index] < states[index].replicas);
        planned_moves = sources.map(|index| (names[index].as_str(), names[newest].as_str())).collect();
    }

    let old_set_role = match strategy {
        Strategy::OnDelete { .. } => OldSet { creates_machines: false, is_waiting: false },
        Strategy::Waiting { .. } => OldSet { creates_machines: old_set_to_grow.is_some(), is_waiting: true },
        Strategy::RollingUpdate { .. } | Strategy::Paused { .. } | Strategy::Undecided { .. } => {
            OldSet::USUAL
        }
    };
    let resizes = sets.into_iter().zip(states).enumerate().map(|(index, (set, state))| Resize {
        machines: observed.sets.get(index).map(in_deletion_order).unwrap_or_default(),
        set,
        state,
        new_replicas: sizes[index],
        is_current: Some(index) == current,
        exists: index < observed.sets.len(),
    });
    // These writes are sent in order and stop at the first failure, so no set shrinks unless the annotations are stored.
    let (mut chain, mut deletions) = (machine_annotations, Vec::new());
    for resize in in_write_order(resizes, desired) {
        let is_old = !is_paused && !resize.is_current;
        if is_old && resize.state.replicas == 0 && resize.state.machines.is_empty() {
            deletions.push(delete_empty_set(&resize.set));
            continue;
        }
        let mut desired_set =
            resized_set(deployment, &resize, bounds, if is_old { old_set_role } else { OldSet::USUAL });
        moves::annotate(&mut desired_set.metadata, &resize.machines, &planned_moves);
        if resize.exists {
            chain.push(update_set(&resize, &desired_set, permit));
        } else {
            let create = Write::apply_new(sets::FIELD_MANAGER, &MachineSet::KIND, intent(&desired_set));
            chain.push(create.requiring([observed.confirm_no_other_set()]));
            plan.normal_event(
                "SuccessfulCreate",
                format!("Created MachineSet {}", resize.set.metadata.name()),
            );
        }
    }
    plan.add_write_chain(chain);
    for deletion in deletions {
        plan.add_write_chain(deletion);
    }
}

/// The revision that the current set should have, whether it exists or is to be created. It is above that of every
/// other set, so an old set that becomes current again after a rollback gets a new revision.
fn current_revision(deployment: &MachineDeployment, sets: &[MachineSet], current: Option<usize>) -> u64 {
    let old_sets = sets.iter().enumerate().filter(|(index, _)| Some(*index) != current);
    let above_old_sets = old_sets.map(|(_, set)| set.revision()).max().unwrap_or_default().saturating_add(1);
    let revision = match current {
        Some(index) => sets[index].revision(),
        None => deployment.revision().saturating_add(1),
    };
    revision.max(above_old_sets)
}

/// `maxUnavailable` is not used while a preflight check fails, because a deleted Machine could not be replaced.
fn effective_bounds(observed: &Observed) -> RollingUpdateBounds {
    let mut bounds = observed.deployment.spec.rolling_update_bounds().unwrap_or_default();
    if observed.preflight_failure().is_some() {
        bounds.unavailable = 0;
    }
    bounds
}

/// Leaves out the sets that are being deleted, and orders the rest.
///
/// Sets that shrink come before those that grow, which may need the room that they free. A new set comes before both, so
/// that no Machine is deleted for a set that cannot be created. The exception is a scale-down, which may be meant for an
/// annotated Machine, and must not be lost if a later write fails. Old sets that keep their size come last, where a
/// refused write blocks no resizing.
fn in_write_order<'a>(resizes: impl Iterator<Item = Resize<'a>>, desired: usize) -> Vec<Resize<'a>> {
    let mut resizes: Vec<Resize> = resizes.filter(|resize| !resize.set.metadata.is_deleting()).collect();
    let is_scale_down = resizes.iter().any(|resize| resize.state.last_desired > Some(desired));
    resizes.sort_by_key(|resize| {
        let shrinks = resize.new_replicas < resize.state.replicas;
        let is_unchanged_old_set = resize.new_replicas == resize.state.replicas && !resize.is_current;
        (resize.exists || is_scale_down, !shrinks, is_unchanged_old_set)
    });
    resizes
}

/// The set to apply, with its new replicas and the annotations that record the rollout's state.
fn resized_set(
    deployment: &MachineDeployment,
    resize: &Resize,
    bounds: RollingUpdateBounds,
    role: OldSet,
) -> MachineSet {
    let desired = deployment.spec.set.desired_replicas();
    let mut set = sets::desired_set(deployment, &resize.set, resize.new_replicas);
    for (key, value) in [
        (annotation::DESIRED_REPLICAS, desired.to_string()),
        (annotation::MAX_REPLICAS, (desired + bounds.surge).to_string()),
        (annotation::DISABLE_MACHINE_CREATE, (!role.creates_machines).to_string()),
    ] {
        set.metadata.set_annotation(key, &value);
    }
    // A Machine that gives way to a new one is still deleted as part of the rollout, and the history must say so.
    let is_displaced =
        resize.new_replicas < resize.state.replicas && resize.state.last_desired <= Some(desired);
    if role.is_waiting && !is_displaced {
        set.metadata.set_annotation(annotation::ROLLOUT_WAITING, "");
    }
    set
}

fn update_set(resize: &Resize, desired_set: &MachineSet, permit: Option<&Permit>) -> Write {
    let update =
        Write::apply_to(sets::FIELD_MANAGER, &MachineSet::KIND, &resize.set.metadata, intent(desired_set));
    match permit {
        Some(permit) if resize.new_replicas < resize.state.replicas => permit.authorize(update),
        _ => update,
    }
}

/// Deleting a set deletes its Machines, so the API server is asked to confirm that the set really has none.
fn delete_empty_set(set: &MachineSet) -> Vec<Write> {
    let key = set.metadata.key();
    let is_empty = Precondition::none_labelled(
        &Machine::KIND,
        &key.namespace,
        label::SET_NAME,
        &label::value_for(&key.name),
    );
    Write::all_requiring([is_empty], Write::delete_unchanged(&MachineSet::KIND, &set.metadata))
}

/// The sets as they would be if each deleted its unavailable Machines first. A set that is still creating or deleting
/// Machines is left as it is.
fn with_unavailable_first(states: &[SetState]) -> Vec<SetState> {
    let mut reordered = states.to_vec();
    for state in reordered.iter_mut().filter(|state| state.machines.len() == state.replicas) {
        state.machines.sort_by_key(|machine| machine.is_available);
    }
    reordered
}

/// Unblocks a rollout that the `delete-machine` annotation would otherwise stall.
///
/// A set deletes an annotated Machine first. If that Machine is available and `maxUnavailable` forbids its deletion,
/// the set cannot be lowered at all, even to delete unavailable Machines. Annotating those too puts them ahead of it.
///
/// `sizes` were computed for [`with_unavailable_first`]. They are corrected so that each existing set shrinks only by
/// the unavailable Machines that the returned writes annotate.
fn annotate_unavailable_machines(
    observed: &Observed,
    states: &[SetState],
    sizes: &mut [usize],
) -> Vec<Write> {
    let mut writes = Vec::new();
    for ((owned, state), size) in observed.sets.iter().zip(states).zip(sizes) {
        let unavailable =
            in_deletion_order(owned).into_iter().filter(|machine| !machine_state(machine).is_available);
        let to_delete: Vec<&Machine> = unavailable.take(state.replicas.saturating_sub(*size)).collect();
        *size = state.replicas - to_delete.len();
        for Machine { metadata, .. } in to_delete {
            let mut annotated = metadata.clone();
            let annotations = annotated.annotations.get_or_insert_default();
            annotations.entry(annotation::DELETE_MACHINE.to_owned()).or_default();
            writes.extend(Write::edit_metadata(&Machine::KIND, metadata, &annotated));
        }
    }
    writes
}

fn in_deletion_order(SetWithMachines { set, machines }: &SetWithMachines) -> Vec<&Machine> {
    ranking::in_deletion_order(set, machines.iter().map(AsRef::as_ref))
}

fn machine_state(machine: &Machine) -> MachineState {
    MachineState {
        is_deleting: machine.metadata.is_deleting(),
        has_delete_annotation: machine.metadata.annotation(annotation::DELETE_MACHINE).is_some(),
        is_available: machine_summary::condition_state(machine, condition::AVAILABLE).is_true(),
        is_updating: Hook::UpdateMachine.is_pending_on(&machine.metadata) && !is_deleted_instead(machine),
        lacks_grant: false,
    }
}

fn set_state(observed: &Observed, owned: &SetWithMachines) -> SetState {
    let set = &owned.set;
    let with_grant = |machine: &Machine| {
        let state = machine_state(machine);
        let mut grants = observed.restrictions.grants(Some(observed.deployment.metadata.name()));
        let lacks_grant = observed.restrictions.has_budget
            && state.is_available
            && !grants.any(|it| it.reason == GrantReason::Rollout && it.machine == machine.metadata.name());
        MachineState { lacks_grant, ..state }
    };
    let machines = in_deletion_order(owned).into_iter().map(with_grant).collect();
    if set.metadata.is_deleting() {
        return SetState { replicas: 0, machines, ..SetState::default() };
    }
    let last_desired =
        set.metadata.annotation(annotation::DESIRED_REPLICAS).and_then(|text| text.parse().ok());
    SetState {
        replicas: set.spec.desired_replicas(),
        machines,
        last_desired,
        can_grow: true,
        is_movable: observed.is_updated_in_place(set),
    }
}
