//! The stages of a deletion, and which of them apply. Observing and planning both go by this.

use capstan_api::conditions::ObservedAt;
use capstan_api::contract::ExternalLookup;
use capstan_api::names::annotation;
use capstan_api::{DeletionStage, MetaExt, SignedDuration, Timestamp};
use capstan_workload::Cause;

use crate::machine::Observed;

/// How long the drain, or the wait for volumes, may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Allowance {
    /// A later stage is on record.
    Passed,
    /// The user excludes it, or there is no host or no cluster left for it.
    Waived,
    Expired,
    Until(Option<Timestamp>),
}

/// For the two stages of hooks: the annotations that hold it, or `None` if it is passed or does not apply.
pub(super) fn hooks(stage: DeletionStage, observed: &Observed) -> Option<Vec<&str>> {
    let prefix = match stage {
        _ if stage.is_passed(&observed.machine) => return None,
        DeletionStage::PreDrainHooks if !has_node_to_remove(observed) => return None,
        DeletionStage::PreDrainHooks => annotation::PRE_DRAIN_HOOK_PREFIX,
        _ => annotation::PRE_TERMINATE_HOOK_PREFIX,
    };
    let keys = observed.machine.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    Some(keys.filter(|key| key.starts_with(prefix)).collect())
}

/// For the drain and the wait for volumes.
pub(super) fn allowance(stage: DeletionStage, observed: &Observed) -> Allowance {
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
        Allowance::Passed
    } else if is_excluded || !has_node_to_remove(observed) || is_host_going(observed) {
        Allowance::Waived
    } else if deadline.is_some_and(|deadline| deadline <= observed.now) {
        Allowance::Expired
    } else {
        Allowance::Until(deadline)
    }
}

/// This also covers a crash between deleting the host and recording it. A host that the cache lacks counts as gone
/// only if it was seen before.
fn is_host_going(observed: &Observed) -> bool {
    let was_seen = observed.machine.status.initialization.infrastructure_provisioned == Some(true);
    match &observed.infrastructure {
        Some(ExternalLookup::Found(found)) => found.metadata.is_deleting(),
        Some(ExternalLookup::Absent(..)) => was_seen,
        Some(ExternalLookup::Unusable(_)) | None => false,
    }
}

pub(super) fn has_node_to_remove(observed: &Observed) -> bool {
    let may_have_node = observed.machine.status.node_ref.is_some()
        || observed.node().is_some()
        || observed.doubt().is_some()
        || (observed.nodes.is_err() && unseen_node_deadline(observed).is_none_or(|end| observed.now < end));
    may_have_node && is_cluster_staying(observed)
}

/// While the cluster cannot be read, a Node may have joined unseen. This is when a Machine that has no Node on record
/// stops waiting for that. The wait has no end in a held Cluster, since a restore loses the record.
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

/// Whether there will still be a cluster for the Node to leave. In doubt there will, so that hooks are heeded.
pub(super) fn is_cluster_staying(observed: &Observed) -> bool {
    observed.cluster.as_ref().is_some_and(|cluster| !cluster.metadata.is_deleting())
        && match &observed.control_plane {
            Some(ExternalLookup::Found(found)) if found.fields.is_hosted => !found.metadata.is_deleting(),
            // One that is being deleted keeps its Machines until the workers are gone.
            Some(ExternalLookup::Found(_)) => {
                observed.has_control_plane_machine && !observed.is_control_plane_finished
            }
            Some(ExternalLookup::Unusable(_)) => true,
            Some(ExternalLookup::Absent(..)) | None => observed.has_control_plane_machine,
        }
}
