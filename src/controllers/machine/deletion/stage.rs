//! Decides which stages of a Machine's deletion apply. Both the code that reads the workload cluster and the planner
//! use this, so that they agree.

use capstan_api::conditions::ObservedAt;
use capstan_api::contract::ExternalLookup;
use capstan_api::names::annotation;
use capstan_api::{DeletionStage, MetaExt, SignedDuration, Timestamp};
use capstan_workload::Cause;

use crate::machine::Observed;

/// Whether the drain, or the wait for volumes to detach, has to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StageState {
    /// The Machine's status shows that deletion has reached a later stage.
    Over,
    /// An annotation excludes the stage, or the Node, the host or the cluster is gone or going.
    Skipped,
    TimedOut,
    /// The stage runs until it is done, or until the deadline if it has a timeout.
    Active {
        deadline: Option<Timestamp>,
    },
}

/// The hook annotations that block the pre-drain or the pre-terminate stage. Returns `None` if the stage is already
/// over, or does not apply.
pub(super) fn blocking_hooks(stage: DeletionStage, observed: &Observed) -> Option<Vec<&str>> {
    let prefix = match stage {
        _ if stage.is_passed(&observed.machine) => return None,
        DeletionStage::PreDrainHooks if !has_node_to_remove(observed) => return None,
        DeletionStage::PreDrainHooks => annotation::PRE_DRAIN_HOOK_PREFIX,
        _ => annotation::PRE_TERMINATE_HOOK_PREFIX,
    };
    let keys = observed.machine.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    Some(keys.filter(|key| key.starts_with(prefix)).collect())
}

/// `stage` must be the drain or the wait for volumes.
pub(super) fn state(stage: DeletionStage, observed: &Observed) -> StageState {
    let machine = &*observed.machine;
    let limits = &machine.spec.deletion;
    let (exclusion, seconds) = match stage {
        DeletionStage::Drain => (annotation::EXCLUDE_DRAIN, limits.node_drain_timeout_seconds),
        _ => (annotation::EXCLUDE_VOLUME_WAIT, limits.node_volume_detach_timeout_seconds),
    };
    let start = stage.start(machine).unwrap_or(ObservedAt::new(&machine.metadata, observed.now).time().0);
    let limit =
        seconds.filter(|seconds| *seconds > 0).map(|seconds| SignedDuration::from_secs(seconds.into()));
    let deadline = limit.and_then(|limit| start.checked_add(limit).ok());
    let is_excluded = machine.metadata.annotation(exclusion).is_some();
    if stage.is_passed(machine) {
        StageState::Over
    } else if is_excluded || !has_node_to_remove(observed) || is_infrastructure_deleted(observed) {
        StageState::Skipped
    } else if deadline.is_some_and(|deadline| deadline <= observed.now) {
        StageState::TimedOut
    } else {
        StageState::Active { deadline }
    }
}

/// Whether the infrastructure object is deleted or being deleted. This also covers a crash between deleting it and
/// recording that stage. An object that is missing from the cache counts as deleted only if it was once provisioned.
fn is_infrastructure_deleted(observed: &Observed) -> bool {
    let was_provisioned = observed.machine.status.initialization.infrastructure_provisioned == Some(true);
    match &observed.infrastructure {
        Some(ExternalLookup::Found(found)) => found.metadata.is_deleting(),
        Some(ExternalLookup::Absent(..)) => was_provisioned,
        Some(ExternalLookup::Unusable(_)) | None => false,
    }
}

/// Whether the Machine has, or may have, a Node in a cluster that will still exist afterwards.
pub(super) fn has_node_to_remove(observed: &Observed) -> bool {
    let may_have_node = observed.machine.status.node_ref.is_some()
        || observed.node().is_some()
        || observed.node_ambiguity().is_some()
        || (observed.nodes.is_err() && unseen_node_deadline(observed).is_none_or(|end| observed.now < end));
    may_have_node && cluster_outlives_machine(observed)
}

/// While the workload cluster cannot be read, a Node may have joined without Capstan seeing it. This returns the time
/// at which a Machine with no `nodeRef` stops waiting to find out, or `None` if no such deadline applies. A Cluster
/// that is held for take-over has none, because a restore loses `nodeRef`.
pub(super) fn unseen_node_deadline(observed: &Observed) -> Option<Timestamp> {
    let outage = observed.nodes.as_ref().err().filter(|outage| outage.cause != Cause::Connecting)?;
    let cluster = observed.cluster.as_ref()?;
    if observed.machine.status.node_ref.is_some() || cluster.is_take_over_held() {
        return None;
    }
    if cluster.status.initialization.control_plane_initialized != Some(true) {
        return Some(outage.since);
    }
    outage.since.checked_add(observed.options.remote_conditions_grace_period).ok()
}

/// Whether the workload cluster will outlive this Machine. If the control plane cannot be read, the answer is yes, so
/// that hooks are not skipped.
pub(super) fn cluster_outlives_machine(observed: &Observed) -> bool {
    observed.cluster.as_ref().is_some_and(|cluster| !cluster.metadata.is_deleting())
        && match &observed.control_plane {
            Some(ExternalLookup::Found(found)) if found.fields.is_hosted => !found.metadata.is_deleting(),
            // A control plane that is being deleted keeps its Machines until the workers are gone.
            Some(ExternalLookup::Found(_)) => {
                observed.has_control_plane_machine && !observed.is_control_plane_finished
            }
            Some(ExternalLookup::Unusable(_)) => true,
            Some(ExternalLookup::Absent(..)) | None => observed.has_control_plane_machine,
        }
}
