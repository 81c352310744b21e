//! The stages of a deletion, and which of them apply. Observing and planning both go by this.

use crate::api::conditions::{Stamp, Truth};
use crate::api::names::{annotation, condition, finalizer};
use crate::api::{Machine, MetaExt, SignedDuration, Timestamp};
use crate::contract::Referent;
use crate::controllers::machine::{Observed, node_status};
use crate::workload::Cause;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    PreDrainHooks,
    Drain,
    Volumes,
    PreTerminateHooks,
    Infrastructure,
    Bootstrap,
    Node,
}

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

impl Stage {
    pub(super) const ALL: [Self; 7] = [
        Self::PreDrainHooks,
        Self::Drain,
        Self::Volumes,
        Self::PreTerminateHooks,
        Self::Infrastructure,
        Self::Bootstrap,
        Self::Node,
    ];

    /// In the Deleting condition.
    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::PreDrainHooks => "WaitingForPreDrainHook",
            Self::Drain => "DrainingNode",
            Self::Volumes => "WaitingForVolumeDetach",
            Self::PreTerminateHooks => "WaitingForPreTerminateHook",
            Self::Infrastructure => "WaitingForInfrastructureDeletion",
            Self::Bootstrap => "WaitingForBootstrapDeletion",
            Self::Node => "DeletingNode",
        }
    }

    /// The reason is the record of how far deletion has come. The start times are too, because upstream's manager may
    /// have left another reason.
    pub(super) fn reached(machine: &Machine) -> Option<Self> {
        let reason = machine.status.conditions.verdict(condition::DELETING).reason;
        Self::ALL.into_iter().rfind(|stage| stage.reason() == reason || stage.start(machine).is_some())
    }

    fn start(self, machine: &Machine) -> Option<Timestamp> {
        let times = &machine.status.deletion;
        let time = match self {
            Self::PreDrainHooks => &times.wait_for_pre_drain_hook_start_time,
            Self::Drain => &times.node_drain_start_time,
            Self::Volumes => &times.wait_for_node_volume_detach_start_time,
            Self::PreTerminateHooks => &times.wait_for_pre_terminate_hook_start_time,
            _ => &None,
        };
        time.as_ref().map(|time| time.0)
    }

    fn is_passed(self, machine: &Machine) -> bool {
        // A hook that is added during the drain stops further evictions.
        let last_to_heed_it = if self == Self::PreDrainHooks { Self::Drain } else { self };
        Self::reached(machine) > Some(last_to_heed_it)
    }

    /// For the two stages of hooks: the annotations that hold it, or `None` if it is passed or does not apply.
    pub(super) fn hooks(self, observed: &Observed) -> Option<Vec<&str>> {
        let prefix = match self {
            _ if self.is_passed(&observed.machine) => return None,
            Self::PreDrainHooks if !has_node_to_remove(observed) => return None,
            Self::PreDrainHooks => annotation::PRE_DRAIN_HOOK_PREFIX,
            _ => annotation::PRE_TERMINATE_HOOK_PREFIX,
        };
        let keys = observed.machine.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
        Some(keys.filter(|key| key.starts_with(prefix)).collect())
    }

    /// For the drain and the wait for volumes.
    pub(super) fn allowance(self, observed: &Observed) -> Allowance {
        let machine = &*observed.machine;
        let limits = &machine.spec.deletion;
        let (exclusion, seconds) = match self {
            Self::Drain => (annotation::EXCLUDE_DRAIN, limits.node_drain_timeout_seconds),
            _ => (annotation::EXCLUDE_VOLUME_WAIT, limits.node_volume_detach_timeout_seconds),
        };
        let start = self.start(machine).unwrap_or(Stamp::new(&machine.metadata, observed.now).time().0);
        let limit =
            seconds.filter(|seconds| *seconds > 0).map(|seconds| SignedDuration::from_secs(seconds.into()));
        let deadline = limit.and_then(|limit| start.checked_add(limit).ok());
        let is_excluded = machine.metadata.annotation(exclusion).is_some();
        if self.is_passed(machine) {
            Allowance::Passed
        } else if is_excluded || !has_node_to_remove(observed) || is_host_going(observed) {
            Allowance::Waived
        } else if deadline.is_some_and(|deadline| deadline <= observed.now) {
            Allowance::Expired
        } else {
            Allowance::Until(deadline)
        }
    }
}

/// This also covers a crash between deleting the host and recording it. A host that the cache lacks counts as gone
/// only if it was seen before.
fn is_host_going(observed: &Observed) -> bool {
    let was_seen = observed.machine.status.initialization.infrastructure_provisioned == Some(true);
    match &observed.infrastructure {
        Some(Referent::Found(found)) => found.metadata.is_deleting(),
        Some(Referent::Absent(..)) => was_seen,
        Some(Referent::Unusable(_)) | None => false,
    }
}

/// Whether destroying the host now would take a working Node out undrained, as far as the Machine's status shows.
pub fn needs_drain(machine: &Machine) -> bool {
    let ready = machine.status.conditions.verdict(node_status::NODE_READY);
    let is_node_down = ready.status == Truth::False || ready.reason == node_status::READY.unknown;
    machine.metadata.has_finalizer(finalizer::MACHINE)
        && machine.status.node_ref.is_some()
        && !is_node_down
        && machine.metadata.annotation(annotation::EXCLUDE_DRAIN).is_none()
        && Stage::reached(machine) < Some(Stage::Infrastructure)
}

/// A hook that destroying the host now would skip, such as the one that takes its member out of etcd.
pub fn pending_hook(machine: &Machine) -> Option<&str> {
    let prefixes = [annotation::PRE_DRAIN_HOOK_PREFIX, annotation::PRE_TERMINATE_HOOK_PREFIX];
    let is_ahead = machine.metadata.has_finalizer(finalizer::MACHINE)
        && machine.spec.provider_id.is_some()
        && Stage::reached(machine) < Some(Stage::Infrastructure);
    let mut keys = machine.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
    keys.find(|key| is_ahead && prefixes.iter().any(|prefix| key.starts_with(prefix)))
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
    if observed.machine.status.node_ref.is_some() || cluster.is_held() {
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
            Some(Referent::Found(found)) if found.fields.is_hosted => !found.metadata.is_deleting(),
            // One that is being deleted keeps its Machines until the workers are gone.
            Some(Referent::Found(_)) => {
                observed.has_control_plane_machine && !observed.is_control_plane_finished
            }
            Some(Referent::Unusable(_)) => true,
            Some(Referent::Absent(..)) | None => observed.has_control_plane_machine,
        }
}
