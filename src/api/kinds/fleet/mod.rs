//! The kinds with which a fleet is changed safely. Users write FleetPolicies and RolloutPlans, and Capstan writes
//! ClassRevisions and ClusterRecords.

mod class_revision;
mod cluster_record;
mod policy;
mod rollout_plan;

pub use self::class_revision::*;
pub use self::cluster_record::*;
pub use self::policy::*;
pub use self::rollout_plan::*;

pub(super) fn crds() -> Vec<serde_json::Value> {
    vec![policy::crd(), rollout_plan::crd(), class_revision::crd(), cluster_record::crd()]
}
