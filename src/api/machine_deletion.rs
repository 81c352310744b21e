//! How far a Machine's deletion has come, as its status records it.

use crate::conditions::ConditionStatus;
use crate::names::{annotation, condition, finalizer};
use crate::{Machine, MetaExt, Timestamp};

/// The reason of a Machine's NodeReady condition while its Node's own Ready condition is Unknown.
pub const NODE_READY_UNKNOWN: &str = "NodeReadyUnknown";

/// The stages in the order in which a deletion goes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeletionStage {
    PreDrainHooks,
    Drain,
    Volumes,
    PreTerminateHooks,
    Infrastructure,
    Bootstrap,
    Node,
}

impl DeletionStage {
    pub const ALL: [Self; 7] = [
        Self::PreDrainHooks,
        Self::Drain,
        Self::Volumes,
        Self::PreTerminateHooks,
        Self::Infrastructure,
        Self::Bootstrap,
        Self::Node,
    ];

    /// In the Deleting condition.
    pub fn reason(self) -> &'static str {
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
    pub fn reached(machine: &Machine) -> Option<Self> {
        let reason = machine.status.conditions.state(condition::DELETING).reason;
        Self::ALL.into_iter().rfind(|stage| stage.reason() == reason || stage.start(machine).is_some())
    }

    pub fn start(self, machine: &Machine) -> Option<Timestamp> {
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

    pub fn is_passed(self, machine: &Machine) -> bool {
        // A hook that is added during the drain stops further evictions.
        let last_to_heed_it = if self == Self::PreDrainHooks { Self::Drain } else { self };
        Self::reached(machine) > Some(last_to_heed_it)
    }
}

impl Machine {
    /// Whether destroying the host now would take a working Node out undrained, as far as the Machine's status shows.
    pub fn needs_drain(&self) -> bool {
        let ready = self.status.conditions.state(condition::NODE_READY);
        let is_node_down = ready.status == ConditionStatus::False || ready.reason == NODE_READY_UNKNOWN;
        self.metadata.has_finalizer(finalizer::MACHINE)
            && self.status.node_ref.is_some()
            && !is_node_down
            && self.metadata.annotation(annotation::EXCLUDE_DRAIN).is_none()
            && DeletionStage::reached(self) < Some(DeletionStage::Infrastructure)
    }

    /// A hook that destroying the host now would skip, such as the one that takes its member out of etcd.
    pub fn pending_hook(&self) -> Option<&str> {
        let prefixes = [annotation::PRE_DRAIN_HOOK_PREFIX, annotation::PRE_TERMINATE_HOOK_PREFIX];
        let is_ahead = self.metadata.has_finalizer(finalizer::MACHINE)
            && self.spec.provider_id.is_some()
            && DeletionStage::reached(self) < Some(DeletionStage::Infrastructure);
        let mut keys = self.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
        keys.find(|key| is_ahead && prefixes.iter().any(|prefix| key.starts_with(prefix)))
    }
}
