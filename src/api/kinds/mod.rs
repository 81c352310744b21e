//! The Rust type of each kind, and the field types that kinds share. The crate root re-exports everything here.
//!
//! Doc comments on types that derive `JsonSchema` become the descriptions that `kubectl explain` shows. After changing
//! one, run `make crds`.

pub mod bootstrap;
mod cluster;
pub mod cluster_class;
mod common;
mod control_plane;
mod drain_rule;
mod extension;
pub mod fleet;
pub mod health_check;
pub mod inventory;
mod ipam;
mod kubeadm_control_plane;
pub mod local;
mod machine;
mod machine_deletion;
mod machine_deployment;
mod machine_pool;
mod machine_set;
mod resource_set;
mod selector;
pub mod topology;
pub mod variable;

pub use self::cluster::*;
pub use self::cluster_class::ClusterClass;
pub use self::common::*;
pub use self::control_plane::*;
pub use self::drain_rule::*;
pub use self::extension::*;
pub use self::health_check::MachineHealthCheck;
pub use self::ipam::*;
pub use self::kubeadm_control_plane::*;
pub use self::machine::*;
pub use self::machine_deletion::{DeletionStage, NODE_READY_UNKNOWN};
pub use self::machine_deployment::*;
pub use self::machine_pool::*;
pub use self::machine_set::*;
pub use self::resource_set::*;
pub use self::selector::*;

/// The CRDs of [`crate::crds`] without their old API versions. These need no conversion webhook.
pub fn current_crds() -> Vec<serde_json::Value> {
    let core = vec![
        cluster::crd(),
        cluster_class::crd(),
        machine::crd(),
        machine_deployment::crd(),
        machine_set::crd(),
        machine_pool::crd(),
        health_check::crd(),
        drain_rule::crd(),
        extension::crd(),
    ];
    [
        core,
        resource_set::crds(),
        ipam::crds(),
        control_plane::crds(),
        kubeadm_control_plane::crds(),
        bootstrap::crds(),
        fleet::crds(),
    ]
    .concat()
}
