//! The decisions behind FleetPolicies and RolloutPlans. Each is a function of a snapshot and the time, and does no I/O.
//!
//! `policy` and `schedule` say when a Cluster may change, `budget` says which of its Machines, and `waves` says which
//! Clusters. `admitted` gives the topology of a Cluster that is waiting for its wave. `snapshots` says when an etcd
//! snapshot is due.

pub mod admitted;
pub mod budget;
mod parse;
pub mod policy;
mod schedule;
pub mod snapshots;
#[cfg(test)]
mod tests;
pub mod waves;

pub use self::parse::Problem;

/// Why a change may not start or go on just now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delay {
    /// One of [`reason`].
    pub reason: &'static str,
    /// It stays the same while the delay lasts, because every new message is a write to each waiting Cluster.
    pub message: String,
}

impl Delay {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

/// The reasons of the RolloutWaiting condition, and of a wave's blockers. They are also metric labels.
pub mod reason {
    pub const OUTSIDE_WINDOW: &str = "OutsideWindow";
    pub const FROZEN: &str = "Frozen";
    pub const NEVER_OPEN: &str = "NeverOpen";
    pub const POLICY_UNREADABLE: &str = "PolicyUnreadable";
    pub const BUDGET: &str = "WaitingForBudget";
    pub const UPGRADE_CONCURRENCY: &str = "WaitingForOtherGroups";
    pub const SNAPSHOT: &str = "WaitingForSnapshot";
    pub const SETTLING: &str = "Settling";
    pub const WAVE: &str = "WaitingForWave";
    pub const SOAKING: &str = "Soaking";
    pub const APPROVAL: &str = "WaitingForApproval";
    pub const UNPROVEN: &str = "Unproven";
    pub const WAVE_EMPTY: &str = "WaveEmpty";
    pub const NO_SUCCESS: &str = "NoSuccess";
    pub const HALTED: &str = "Halted";
    pub const PLAN_PAUSED: &str = "PlanPaused";
    pub const PLAN_INVALID: &str = "PlanInvalid";
    pub const PLAN_MISSING: &str = "PlanMissing";

    /// On a MachineDeployment whose RolloutWaiting is False: it cannot create a Machine, so a grant would be wasted on it.
    pub const PREFLIGHT_FAILED: &str = "PreflightCheckFailed";

    /// These come of a mistake, and do not end until someone corrects it.
    pub const FAULTS: [&str; 6] =
        [NEVER_OPEN, POLICY_UNREADABLE, WAVE_EMPTY, NO_SUCCESS, PLAN_INVALID, PLAN_MISSING];

    pub const OTHERS: [&str; 12] = [
        SNAPSHOT,
        OUTSIDE_WINDOW,
        FROZEN,
        BUDGET,
        UPGRADE_CONCURRENCY,
        SETTLING,
        WAVE,
        SOAKING,
        APPROVAL,
        UNPROVEN,
        HALTED,
        PLAN_PAUSED,
    ];

    /// The reason with this name, if there is one.
    pub fn named(name: &str) -> Option<&'static str> {
        FAULTS.into_iter().chain(OTHERS).find(|known| *known == name)
    }
}
