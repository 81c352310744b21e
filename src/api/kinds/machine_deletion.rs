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

    /// The reason that the Deleting condition has during this stage.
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

    /// The latest stage that the Machine's deletion has reached, going by the reason of its Deleting condition. The
    /// start times in the status count too, because upstream's manager may have left a different reason.
    pub fn reached(machine: &Machine) -> Option<Self> {
        let reason = machine.status.conditions.state(condition::DELETING).reason;
        Self::ALL.into_iter().rfind(|stage| stage.reason() == reason || stage.start(machine).is_some())
    }

    /// When the Machine entered this stage. The status records that only for the first four stages.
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

    /// Whether the Machine's deletion is so far beyond this stage that it will not return to it.
    pub fn is_passed(self, machine: &Machine) -> bool {
        // A pre-drain hook that is added during the drain stops further evictions, so it counts until the drain is
        // over.
        let last_stage_affected = if self == Self::PreDrainHooks { Self::Drain } else { self };
        Self::reached(machine) > Some(last_stage_affected)
    }
}

impl Machine {
    /// Whether destroying the host now would remove a working Node without draining it, going by the Machine's status.
    pub fn needs_drain(&self) -> bool {
        let ready = self.status.conditions.state(condition::NODE_READY);
        let is_node_down = ready.status == ConditionStatus::False || ready.reason == NODE_READY_UNKNOWN;
        self.metadata.has_finalizer(finalizer::MACHINE)
            && self.status.node_ref.is_some()
            && !is_node_down
            && self.metadata.annotation(annotation::EXCLUDE_DRAIN).is_none()
            && DeletionStage::reached(self) < Some(DeletionStage::Infrastructure)
    }

    /// The annotation key of a deletion hook that would be skipped if the host were destroyed now, such as the hook
    /// that removes the Machine's etcd member.
    pub fn pending_hook(&self) -> Option<&str> {
        let prefixes = [annotation::PRE_DRAIN_HOOK_PREFIX, annotation::PRE_TERMINATE_HOOK_PREFIX];
        let can_be_pending = self.metadata.has_finalizer(finalizer::MACHINE)
            && self.spec.provider_id.is_some()
            && DeletionStage::reached(self) < Some(DeletionStage::Infrastructure);
        let mut keys = self.metadata.annotations.iter().flatten().map(|(key, _)| key.as_str());
        keys.find(|key| can_be_pending && prefixes.iter().any(|prefix| key.starts_with(prefix)))
    }
}
