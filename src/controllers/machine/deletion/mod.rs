//! Deletes what a Machine stands for, one stage at a time: pre-drain hooks, drain, volume detachment, pre-terminate
//! hooks, the infrastructure object, the bootstrap object, and the Node.
//!
//! The function for each stage returns a message while that stage blocks the deletion, and `None` once it is over.

mod budgets;
mod drain;
mod observe;
mod rules;
mod stage;
mod volumes;

use capstan_api::conditions::{ConditionState, LegacyConditions, ObservedAt, Severity};
use capstan_api::names::{condition, finalizer};
use capstan_api::{Cluster, DeletionStage, Machine, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor};
use capstan_workload::Cause;

pub(super) use self::observe::{NodeContents, observe};
use self::stage::{StageState, cluster_outlives_machine, has_node_to_remove, unseen_node_deadline};
use super::Observed;
use super::plan::is_in_machine_set;
use crate::shared::{external, node_removal};

const TIMED_OUT: &str = "TimedOut";

/// Plans the stages up to the first that blocks, and returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Machine>) -> ConditionState {
    let machine = &*observed.machine;
    let reached = DeletionStage::reached(machine);
    // Only the cache says that the objects of earlier stages are gone. These preconditions have the API server confirm
    // it before anything is written.
    let mut preconditions = confirm_cluster_is_gone(observed);
    // Stages are skipped when the Cluster or its control plane is missing from the cache. If it exists after all, the
    // status must not record those stages as over.
    let assumes_cluster_is_gone =
        !preconditions.is_empty() && reached < Some(DeletionStage::PreTerminateHooks);
    if assumes_cluster_is_gone && reached.is_none() && machine.status.conditions.is_true(condition::READY) {
        // Such a status is not written if a precondition fails. So first, in a reconcile of its own, report that the
        // Machine is no longer Ready.
        return ConditionState::yes(condition::DELETING);
    }
    plan.status_depends_on_writes = assumes_cluster_is_gone;
    if let Some(deadline) = unseen_node_deadline(observed).filter(|deadline| observed.now < *deadline) {
        plan.requeue_at(deadline);
    }

    let blocker = DeletionStage::ALL.into_iter().find_map(|stage| {
        let message = match stage {
            DeletionStage::PreDrainHooks | DeletionStage::PreTerminateHooks => {
                wait_for_hooks(observed, stage, &mut plan.object)
            }
            DeletionStage::Drain | DeletionStage::Volumes => run_with_timeout(observed, stage, plan),
            DeletionStage::Infrastructure => external::remove(plan, observed.infrastructure.as_ref()),
            DeletionStage::Bootstrap => {
                preconditions.extend(external::confirm_gone(observed.infrastructure.as_ref()));
                external::remove(plan, observed.bootstrap.as_ref())
            }
            DeletionStage::Node => {
                preconditions.extend(external::confirm_gone(observed.bootstrap.as_ref()));
                remove_node(observed, plan)
            }
        };
        Some((stage, ConditionState::yes(stage.reason()).with_message(message?)))
    });

    match &blocker {
        Some((DeletionStage::PreDrainHooks | DeletionStage::PreTerminateHooks, state)) => {
            plan.wait(WaitingFor::Hook, &state.message);
        }
        Some((DeletionStage::Drain | DeletionStage::Volumes, state)) => {
            plan.wait(WaitingFor::Drain, &state.message)
        }
        Some((_, state)) => plan.wait(WaitingFor::Deletion, &state.message),
        None => plan.object.metadata.remove_finalizer(finalizer::MACHINE),
    }
    plan.may_postpone_status = blocker.as_ref().is_some_and(|(stage, _)| is_only_progress(machine, *stage));
    if assumes_cluster_is_gone || plan.has_writes() || plan.object.metadata != machine.metadata {
        plan.require(preconditions);
    }
    // If no stage blocks, the finalizer is removed, and this status is written only if the last stage fails.
    blocker.map_or_else(|| ConditionState::yes(DeletionStage::Node.reason()), |(_, state)| state)
}

/// Whether the status of a deletion that waits in `stage` adds only detail to the stored one, such as each Pod that a
/// drain has evicted. Most bootstrap objects have no finalizer, so the wait for one is over as soon as it has begun.
fn is_only_progress(machine: &Machine, stage: DeletionStage) -> bool {
    let reported = machine.status.conditions.state(condition::DELETING).reason;
    reported == stage.reason()
        || (stage == DeletionStage::Bootstrap && reported == DeletionStage::Infrastructure.reason())
}

/// Reports that a Machine that is being deleted is not Ready. This is for a reconcile that cannot be planned, in which
/// nothing else is known.
pub(super) fn set_not_ready(machine: &mut Machine, observed_at: ObservedAt) {
    let status = &mut machine.status;
    if machine.metadata.is_deleting() && !status.conditions.is_true(condition::DELETING) {
        status.conditions.set(condition::DELETING, ConditionState::yes(condition::DELETING), observed_at);
        status.conditions.set(
            condition::READY,
            ConditionState::no("NotReady").with_message("The Machine is being deleted"),
            observed_at,
        );
        status.conditions.set(condition::AVAILABLE, ConditionState::no("NotReady"), observed_at);
        let legacy = &mut status.deprecated.v1beta1.conditions;
        legacy.set(condition::READY, ConditionState::no(condition::DELETING), Severity::Info, observed_at);
    }
}

/// If stages will be skipped because the Cluster or its control plane is missing from the cache, returns the
/// precondition that confirms its absence.
fn confirm_cluster_is_gone(observed: &Observed) -> Vec<Precondition> {
    if observed.cluster.is_none() {
        let cluster = observed.machine.metadata.key().sibling(&observed.machine.spec.cluster_name);
        return vec![Precondition::absent(&Cluster::KIND, cluster)];
    }
    let control_plane = observed.control_plane.as_ref().filter(|_| !cluster_outlives_machine(observed));
    Vec::from_iter(external::confirm_gone(control_plane))
}

/// Runs the pre-drain or the pre-terminate stage. While hooks remain, records the wait in the status and returns a
/// message that names them.
fn wait_for_hooks(observed: &Observed, stage: DeletionStage, machine: &mut Machine) -> Option<String> {
    let times = &mut machine.status.deletion;
    let (started, legacy_type) = match stage {
        DeletionStage::PreDrainHooks => {
            (&mut times.wait_for_pre_drain_hook_start_time, "PreDrainDeleteHookSucceeded")
        }
        _ => (&mut times.wait_for_pre_terminate_hook_start_time, "PreTerminateDeleteHookSucceeded"),
    };
    let observed_at = ObservedAt::new(&machine.metadata, observed.now);
    let legacy = &mut machine.status.deprecated.v1beta1.conditions;
    let Some(hooks) = stage::blocking_hooks(stage, observed) else {
        remove_stale_wait(legacy, legacy_type);
        return None;
    };
    if hooks.is_empty() {
        legacy.set(legacy_type, ConditionState::yes(legacy_type), Severity::Info, observed_at);
        return None;
    }
    started.get_or_insert(observed_at.time());
    legacy.set(legacy_type, ConditionState::no("WaitingExternalHook"), Severity::Info, observed_at);
    Some(format!("Waiting for these annotations to be removed: {}", hooks.join(", ")))
}

/// Removes the v1beta1 condition of a stage that is over, unless it says that the stage succeeded or timed out.
/// Upstream's manager leaves a stage that has timed out looking as if it were still running.
fn remove_stale_wait(legacy: &mut LegacyConditions, r#type: &str) {
    if !legacy.is_true(r#type) && legacy.get(r#type).is_some_and(|it| it.reason.as_deref() != Some(TIMED_OUT))
    {
        legacy.remove(r#type);
    }
}

/// The names that the drain or the wait for volumes has in v1beta1 conditions and in events.
struct StageNames {
    legacy_type: &'static str,
    legacy_reason: &'static str,
    /// The reason of the event for success.
    succeeded: &'static str,
    /// The reason of the event for a timeout.
    failed: &'static str,
    /// What messages call the stage.
    task: &'static str,
}

const DRAIN: StageNames = StageNames {
    legacy_type: "DrainingSucceeded",
    legacy_reason: "Draining",
    succeeded: "SuccessfulDrainNode",
    failed: "FailedDrainNode",
    task: "The drain",
};

const VOLUMES: StageNames = StageNames {
    legacy_type: "VolumeDetachSucceeded",
    legacy_reason: "WaitingForVolumeDetach",
    succeeded: "NodeVolumesDetached",
    failed: "FailedWaitForVolumeDetach",
    task: "The wait for volumes to detach",
};

/// Runs the drain or the wait for volumes, subject to its timeout. Until the stage is over, returns what blocks it.
fn run_with_timeout(observed: &Observed, stage: DeletionStage, plan: &mut Plan<Machine>) -> Option<String> {
    let StageNames { legacy_type, legacy_reason, succeeded, failed, task } =
        if stage == DeletionStage::Drain { DRAIN } else { VOLUMES };
    let observed_at = ObservedAt::new(&observed.machine.metadata, observed.now);
    let (state, severity, blocker) = match stage::state(stage, observed) {
        StageState::Over => {
            remove_stale_wait(&mut plan.object.status.deprecated.v1beta1.conditions, legacy_type);
            return None;
        }
        StageState::Skipped => {
            plan.object.status.deprecated.v1beta1.conditions.remove(legacy_type);
            return None;
        }
        StageState::TimedOut => {
            let message = format!("{task} has timed out, so deletion continues");
            plan.warning_event(failed, &message);
            (ConditionState::no(TIMED_OUT).with_message(message), Severity::Warning, None)
        }
        StageState::Active { deadline } => {
            let times = &mut plan.object.status.deletion;
            match stage {
                DeletionStage::Drain => times.node_drain_start_time.get_or_insert(observed_at.time()),
                _ => times.wait_for_node_volume_detach_start_time.get_or_insert(observed_at.time()),
            };
            let blocker = plan_stage(observed, stage, plan);
            let state = if let Some(blocker) = &blocker {
                if let Some(deadline) = deadline {
                    plan.requeue_at(deadline);
                }
                ConditionState::no(legacy_reason).with_message(blocker)
            } else {
                // Each event costs a write. A MachineSet can have many Machines, and most Nodes have no volume to wait for.
                let is_worth_an_event = match stage {
                    DeletionStage::Drain => !is_in_machine_set(&observed.machine.metadata),
                    _ => DeletionStage::reached(&observed.machine) == Some(stage),
                };
                if let Some(node) = observed.node().filter(|_| is_worth_an_event) {
                    plan.normal_event(succeeded, format!("{task} is over for Node {}", node.metadata.name()));
                }
                ConditionState::yes(legacy_type)
            };
            (state, Severity::Info, blocker)
        }
    };
    plan.object.status.deprecated.v1beta1.conditions.set(legacy_type, state, severity, observed_at);
    blocker
}

/// Does the work of the drain or the wait for volumes, and returns what still blocks it.
fn plan_stage(observed: &Observed, stage: DeletionStage, plan: &mut Plan<Machine>) -> Option<String> {
    let recorded = observed.machine.status.conditions.state(condition::DELETING);
    match &observed.nodes {
        // While the manager is still connecting, as after a restart, keep the message that is already there.
        Err(outage) if outage.cause == Cause::Connecting && recorded.reason == stage.reason() => {
            Some(recorded.message)
        }
        Err(_) => Some(observe::NO_CONNECTION.to_owned()),
        Ok(_) if observed.node().is_none() => observed.node_ambiguity(),
        Ok(_) if stage == DeletionStage::Drain => drain::plan(observed, observed.node()?, plan),
        Ok(_) => volumes::plan(observed, observed.node()?, plan),
    }
}

fn remove_node(observed: &Observed, plan: &mut Plan<Machine>) -> Option<String> {
    if !has_node_to_remove(observed) {
        return None;
    }
    let nodes = observed.nodes.as_ref().map(|_| Vec::from_iter(observed.node()));
    let settings = &observed.machine.spec.deletion;
    node_removal::remove(plan, |machine| &mut machine.status.conditions, nodes, settings, observed.now)
}
