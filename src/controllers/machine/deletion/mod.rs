//! Takes a Machine down, one stage at a time.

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

pub(super) use self::observe::{Evacuation, observe};
use self::stage::{Allowance, has_node_to_remove, is_cluster_staying, unseen_node_deadline};
use super::Observed;
use crate::shared::{external, node_removal};

const TIMED_OUT: &str = "TimedOut";

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Machine>) -> ConditionState {
    let machine = &*observed.machine;
    let reached = DeletionStage::reached(machine);
    // The cache says that the earlier stages are over. Before acting on that, ask the server.
    let mut cleared = confirm_cluster_is_going(observed);
    // What is skipped for want of a cluster must not be recorded as passed if there is one after all.
    let presumes = !cleared.is_empty() && reached < Some(DeletionStage::PreTerminateHooks);
    if presumes && reached.is_none() && machine.status.conditions.is_true(condition::READY) {
        // That status may be withheld, so Ready is taken back first.
        return ConditionState::yes(condition::DELETING);
    }
    plan.status_depends_on_writes = presumes;
    if let Some(deadline) = unseen_node_deadline(observed).filter(|deadline| observed.now < *deadline) {
        plan.requeue_at(deadline);
    }

    let blocker = DeletionStage::ALL.into_iter().find_map(|stage| {
        let message = match stage {
            DeletionStage::PreDrainHooks | DeletionStage::PreTerminateHooks => {
                hooks(observed, stage, &mut plan.object)
            }
            DeletionStage::Drain | DeletionStage::Volumes => evacuate(observed, stage, plan),
            DeletionStage::Infrastructure => external::remove(plan, observed.infrastructure.as_ref()),
            DeletionStage::Bootstrap => {
                cleared.extend(external::confirm_gone(observed.infrastructure.as_ref()));
                external::remove(plan, observed.bootstrap.as_ref())
            }
            DeletionStage::Node => {
                cleared.extend(external::confirm_gone(observed.bootstrap.as_ref()));
                remove_node(observed, plan)
            }
        };
        Some((stage, ConditionState::yes(stage.reason()).with_message(message?)))
    });

    match &blocker {
        Some((DeletionStage::PreDrainHooks | DeletionStage::PreTerminateHooks, verdict)) => {
            plan.wait(WaitingFor::Hook, &verdict.message);
        }
        Some((DeletionStage::Drain | DeletionStage::Volumes, verdict)) => {
            plan.wait(WaitingFor::Drain, &verdict.message)
        }
        Some((_, verdict)) => plan.wait(WaitingFor::Deletion, &verdict.message),
        None => plan.object.metadata.remove_finalizer(finalizer::MACHINE),
    }
    if presumes || plan.has_writes() || plan.object.metadata != machine.metadata {
        plan.require(cleared);
    }
    // With no blocker, the status is written only if the last stage fails.
    blocker.map_or_else(|| ConditionState::yes(DeletionStage::Node.reason()), |(_, verdict)| verdict)
}

/// For a pass that cannot be planned: a Machine that is being deleted is not Ready, whatever else is unknown.
pub(super) fn withdraw_readiness(machine: &mut Machine, observed_at: ObservedAt) {
    let status = &mut machine.status;
    if machine.metadata.is_deleting() && !status.conditions.is_true(condition::DELETING) {
        status.conditions.set(condition::DELETING, ConditionState::yes(condition::DELETING), observed_at);
        status.conditions.set(
            condition::READY,
            ConditionState::no("NotReady").with_message("It is being deleted"),
            observed_at,
        );
        status.conditions.set(condition::AVAILABLE, ConditionState::no("NotReady"), observed_at);
        let legacy = &mut status.deprecated.v1beta1.conditions;
        legacy.set(condition::READY, ConditionState::no(condition::DELETING), Severity::Info, observed_at);
    }
}

fn confirm_cluster_is_going(observed: &Observed) -> Vec<Precondition> {
    if observed.cluster.is_none() {
        let cluster = observed.machine.metadata.key().sibling(&observed.machine.spec.cluster_name);
        return vec![Precondition::absent(&Cluster::KIND, cluster)];
    }
    let control_plane = observed.control_plane.as_ref().filter(|_| !is_cluster_staying(observed));
    Vec::from_iter(external::confirm_gone(control_plane))
}

/// Says which hooks of the stage hold the Machine, and records the wait.
fn hooks(observed: &Observed, stage: DeletionStage, machine: &mut Machine) -> Option<String> {
    let times = &mut machine.status.deletion;
    let (started, legacy_type) = match stage {
        DeletionStage::PreDrainHooks => {
            (&mut times.wait_for_pre_drain_hook_start_time, "PreDrainDeleteHookSucceeded")
        }
        _ => (&mut times.wait_for_pre_terminate_hook_start_time, "PreTerminateDeleteHookSucceeded"),
    };
    let observed_at = ObservedAt::new(&machine.metadata, observed.now);
    let legacy = &mut machine.status.deprecated.v1beta1.conditions;
    let Some(holding) = stage::hooks(stage, observed) else {
        end_wait(legacy, legacy_type);
        return None;
    };
    if holding.is_empty() {
        legacy.set(legacy_type, ConditionState::yes(legacy_type), Severity::Info, observed_at);
        return None;
    }
    started.get_or_insert(observed_at.time());
    legacy.set(legacy_type, ConditionState::no("WaitingExternalHook"), Severity::Info, observed_at);
    Some(format!("Waiting for these annotations to be removed: {}", holding.join(", ")))
}

/// For a stage that is over, however it ended. Cluster API leaves one that has timed out looking as if it went on.
fn end_wait(legacy: &mut LegacyConditions, r#type: &str) {
    if !legacy.is_true(r#type) && legacy.get(r#type).is_some_and(|it| it.reason.as_deref() != Some(TIMED_OUT))
    {
        legacy.remove(r#type);
    }
}

/// What the drain and the wait for volumes are called in the old condition list, and in events.
struct Names {
    legacy_type: &'static str,
    legacy_reason: &'static str,
    succeeded: &'static str,
    failed: &'static str,
    task: &'static str,
}

const DRAIN: Names = Names {
    legacy_type: "DrainingSucceeded",
    legacy_reason: "Draining",
    succeeded: "SuccessfulDrainNode",
    failed: "FailedDrainNode",
    task: "The drain",
};

const VOLUMES: Names = Names {
    legacy_type: "VolumeDetachSucceeded",
    legacy_reason: "WaitingForVolumeDetach",
    succeeded: "NodeVolumesDetached",
    failed: "FailedWaitForVolumeDetach",
    task: "The wait for volumes to detach",
};

/// Runs one of the two stages that empty the Node, within its time limit. Until it is over, returns what holds it.
fn evacuate(observed: &Observed, stage: DeletionStage, plan: &mut Plan<Machine>) -> Option<String> {
    let Names { legacy_type, legacy_reason, succeeded, failed, task } =
        if stage == DeletionStage::Drain { DRAIN } else { VOLUMES };
    let observed_at = ObservedAt::new(&observed.machine.metadata, observed.now);
    let (verdict, severity, obstacle) = match stage::allowance(stage, observed) {
        Allowance::Passed => {
            end_wait(&mut plan.object.status.deprecated.v1beta1.conditions, legacy_type);
            return None;
        }
        Allowance::Waived => {
            plan.object.status.deprecated.v1beta1.conditions.remove(legacy_type);
            return None;
        }
        Allowance::Expired => {
            let message = format!("{task} has run out of time, and deletion goes on");
            plan.warning_event(failed, &message);
            (ConditionState::no(TIMED_OUT).with_message(message), Severity::Warning, None)
        }
        Allowance::Until(deadline) => {
            let times = &mut plan.object.status.deletion;
            match stage {
                DeletionStage::Drain => times.node_drain_start_time.get_or_insert(observed_at.time()),
                _ => times.wait_for_node_volume_detach_start_time.get_or_insert(observed_at.time()),
            };
            let obstacle = obstacle(observed, stage, plan);
            let verdict = if let Some(obstacle) = &obstacle {
                deadline.into_iter().for_each(|deadline| plan.requeue_at(deadline));
                ConditionState::no(legacy_reason).with_message(obstacle)
            } else {
                // An event is a write, and most Nodes have no volume to wait for.
                let has_waited =
                    stage == DeletionStage::Drain || DeletionStage::reached(&observed.machine) == Some(stage);
                if let Some(node) = observed.node().filter(|_| has_waited) {
                    plan.normal_event(succeeded, format!("{task} is over for Node {}", node.metadata.name()));
                }
                ConditionState::yes(legacy_type)
            };
            (verdict, Severity::Info, obstacle)
        }
    };
    plan.object.status.deprecated.v1beta1.conditions.set(legacy_type, verdict, severity, observed_at);
    obstacle
}

fn obstacle(observed: &Observed, stage: DeletionStage, plan: &mut Plan<Machine>) -> Option<String> {
    let recorded = observed.machine.status.conditions.state(condition::DELETING);
    match &observed.nodes {
        // A restart is no news.
        Err(outage) if outage.cause == Cause::Connecting && recorded.reason == stage.reason() => {
            Some(recorded.message)
        }
        Err(_) => Some(observe::NO_CONNECTION.to_owned()),
        Ok(_) if observed.node().is_none() => observed.doubt(),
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
