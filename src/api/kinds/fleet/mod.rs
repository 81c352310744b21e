//! The kinds with which a fleet is changed safely. Users write FleetPolicies, RolloutPlans and EtcdSnapshotPolicies, and
//! Capstan writes ClassRevisions and ClusterRecords.

mod class_revision;
mod cluster_record;
mod policy;
mod rollout_plan;
mod snapshot_policy;

pub use self::class_revision::*;
pub use self::cluster_record::*;
pub use self::policy::*;
pub use self::rollout_plan::*;
pub use self::snapshot_policy::*;

pub(super) fn crds() -> Vec<serde_json::Value> {
    vec![
        policy::crd(),
        rollout_plan::crd(),
        snapshot_policy::crd(),
        class_revision::crd(),
        cluster_record::crd(),
    ]
}
