//! What the check reports, and the direction of the change of managers that it is asked about.

use capstan_workload::{Cause, Outage};
use serde::Serialize;

/// The most serious comes first. Users see these names, in the reason of TakeOverHeld and in the output of `capstan
/// preflight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Reason {
    CapstanKind,
    SchemaMismatch,
    UnsupportedTemplate,
    UnsupportedBootstrap,
    ObjectMissing,
    UnusableCertificate,
    Upgrade,
    TopologyChange,
    InPlaceUpdate,
    Rollout,
    ScaleDown,
    Remediation,
    NodeMetadata,
    /// Work that only Capstan would finish, or state that only Capstan would respect.
    Leftover,
    NotChecked,
    /// The first attempt to reach the workload cluster is under way.
    Connecting,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub reason: Reason,
    pub message: String,
}

impl Finding {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub(super) fn unreachable(outage: &Outage) -> Self {
        let reason = if outage.cause == Cause::Connecting { Reason::Connecting } else { Reason::NotChecked };
        Self::new(reason, "The cluster cannot be reached, so its Nodes cannot be checked")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// From Cluster API to Capstan. If `with_kubeadm_bootstrap` is false, KubeadmConfigs stay with upstream's provider
    /// and are not checked.
    TakeOver { with_kubeadm_bootstrap: bool },
    /// From Capstan to Cluster API.
    HandBack,
}
