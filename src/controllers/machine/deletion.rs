//! Takes a Machine down, one stage at a time.

use super::Observed;
use crate::api::conditions::{Severity, Stamp, Verdict};
use crate::api::names::{annotation, condition, finalizer};
use crate::api::{Cluster, Machine, MetaExt, Resource};
use crate::contract::Referent;
use crate::controllers::{node_removal, provided};
use crate::runtime::{Plan, WaitingFor, Write};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    PreDrainHooks,
    PreTerminateHooks,
    Infrastructure,
    Bootstrap,
    Node,
}

/// In order, each with its reason in the Deleting condition. That reason is the record of how far deletion has come.
const STAGES: [(Stage, &str); 5] = [
    (Stage::PreDrainHooks, "WaitingForPreDrainHook"),
    (Stage::PreTerminateHooks, "WaitingForPreTerminateHook"),
    (Stage::Infrastructure, "WaitingForInfrastructureDeletion"),
    (Stage::Bootstrap, "WaitingForBootstrapDeletion"),
    (Stage::Node, "DeletingNode"),
];

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Machine>) -> Verdict {
    let recorded = observed.machine.status.conditions.verdict(condition::DELETING);
    let reached = STAGES.iter().find(|(_, reason)| *reason == recorded.reason).map(|(stage, _)| *stage);
    let is_past = |stage: Stage| reached > Some(stage);
    // The cache says that the earlier stages are over. Before acting on that, ask the server.
    let mut cleared: Vec<Write> = Vec::new();
    if observed.cluster.is_none() {
        let cluster = observed.machine.metadata.key().sibling(&observed.machine.spec.cluster_name);
        cleared.push(Write::confirm_absent(&Cluster::KIND, cluster));
    }
    cleared.extend(provided::confirm_gone(observed.control_plane.as_ref()));
    // A hook that was skipped for want of a cluster must not be recorded as passed if there is one after all.
    plan.status_presumes_writes = !cleared.is_empty();

    let blocker = STAGES.into_iter().find_map(|(stage, reason)| {
        let message = match stage {
            Stage::PreDrainHooks | Stage::PreTerminateHooks if is_past(stage) => None,
            Stage::PreDrainHooks if !has_node_to_remove(observed) => None,
            Stage::PreDrainHooks | Stage::PreTerminateHooks => hooks(observed, stage, &mut plan.object),
            Stage::Infrastructure => provided::remove(plan, observed.infrastructure.as_ref()),
            Stage::Bootstrap => {
                cleared.extend(provided::confirm_gone(observed.infrastructure.as_ref()));
                provided::remove(plan, observed.bootstrap.as_ref())
            }
            Stage::Node => {
                cleared.extend(provided::confirm_gone(observed.bootstrap.as_ref()));
                remove_node(observed, plan)
            }
        };
        Some((stage, Verdict::yes(reason).saying(message?)))
    });

    match &blocker {
        Some((stage, verdict)) if *stage <= Stage::PreTerminateHooks => {
            plan.wait(WaitingFor::Hook, &verdict.message)
        }
        Some((_, verdict)) => plan.wait(WaitingFor::Deletion, &verdict.message),
        None => plan.object.metadata.remove_finalizer(finalizer::MACHINE),
    }
    if !plan.writes.is_empty() || plan.object.metadata != observed.machine.metadata {
        plan.writes.splice(0..0, cleared);
    }
    // With no blocker, the status is written only if the last stage fails.
    blocker.map_or_else(|| Verdict::yes(STAGES[Stage::Node as usize].1), |(_, verdict)| verdict)
}

fn has_node_to_remove(observed: &Observed) -> bool {
    // While the cluster cannot be read, a Node may have joined unseen.
    let may_have_node =
        observed.machine.status.node_ref.is_some() || observed.node().is_some() || observed.nodes.is_err();
    may_have_node && is_cluster_staying(observed)
}

/// Whether there will still be a cluster for the Node to leave. In doubt there will, so that hooks are heeded.
fn is_cluster_staying(observed: &Observed) -> bool {
    observed.cluster.as_ref().is_some_and(|cluster| !cluster.metadata.is_deleting())
        && match &observed.control_plane {
            Some(Referent::Found(found)) => {
                !found.metadata.is_deleting()
                    && (found.fields.is_hosted || observed.has_control_plane_machine)
            }
            Some(Referent::Unusable(_)) => true,
            Some(Referent::Absent(..)) | None => observed.has_control_plane_machine,
        }
}

/// Says which hooks of the stage hold the Machine, and records the wait.
fn hooks(observed: &Observed, stage: Stage, machine: &mut Machine) -> Option<String> {
    let times = &mut machine.status.deletion;
    let (prefix, started, legacy_type) = match stage {
        Stage::PreDrainHooks => (
            annotation::PRE_DRAIN_HOOK_PREFIX,
            &mut times.wait_for_pre_drain_hook_start_time,
            "PreDrainDeleteHookSucceeded",
        ),
        _ => (
            annotation::PRE_TERMINATE_HOOK_PREFIX,
            &mut times.wait_for_pre_terminate_hook_start_time,
            "PreTerminateDeleteHookSucceeded",
        ),
    };
    let keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    let holding: Vec<&str> = keys.filter(|key| key.starts_with(prefix)).collect();
    let stamp = Stamp::new(&machine.metadata, observed.now);
    let legacy = &mut machine.status.deprecated.v1beta1.conditions;
    if holding.is_empty() {
        legacy.set(legacy_type, Verdict::yes(legacy_type), Severity::Info, stamp);
        return None;
    }
    started.get_or_insert(stamp.time());
    legacy.set(legacy_type, Verdict::no("WaitingExternalHook"), Severity::Info, stamp);
    Some(format!("Waiting for these annotations to be removed: {}", holding.join(", ")))
}

fn remove_node(observed: &Observed, plan: &mut Plan<Machine>) -> Option<String> {
    if !has_node_to_remove(observed) {
        return None;
    }
    let nodes = observed.nodes.as_ref().map(|_| Vec::from_iter(observed.node()));
    let settings = &observed.machine.spec.deletion;
    node_removal::remove(plan, |machine| &mut machine.status.conditions, nodes, settings, observed.now)
}
