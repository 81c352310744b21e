//! The kinds with which a fleet is changed safely. Capstan writes ClassRevisions and ClusterRecords, and users write the
//! others.

mod certificate_rotation;
mod class_revision;
mod cluster_record;
mod etcd_restore;
mod policy;
mod rollout_plan;
mod snapshot_policy;

pub use self::certificate_rotation::*;
pub use self::class_revision::*;
pub use self::cluster_record::*;
pub use self::etcd_restore::*;
pub use self::policy::*;
pub use self::rollout_plan::*;
pub use self::snapshot_policy::*;

pub(super) fn crds() -> Vec<serde_json::Value> {
    vec![
        policy::crd(),
        rollout_plan::crd(),
        snapshot_policy::crd(),
        etcd_restore::crd(),
        certificate_rotation::crd(),
        class_revision::crd(),
        cluster_record::crd(),
    ]
}
