//! Resource types, conditions and well-known names. No I/O.

pub mod bootstrap;
mod cluster;
pub mod cluster_class;
mod common;
pub mod conditions;
mod control_plane;
pub mod conversion;
mod drain_rule;
mod extension;
pub mod generated_name;
pub mod health_check;
pub mod inventory;
mod ipam;
mod kubeadm_control_plane;
pub mod local;
mod machine;
mod machine_deployment;
mod machine_pool;
mod machine_set;
pub mod names;
mod resource;
mod resource_set;
pub mod schema;
mod selector;
mod share;
pub mod topology;
pub mod variable;
pub mod version;
pub(crate) mod wire;

pub use cluster::*;
pub use cluster_class::ClusterClass;
pub use common::*;
pub use control_plane::*;
pub use drain_rule::*;
pub use extension::*;
pub use health_check::MachineHealthCheck;
pub use ipam::*;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
pub use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
pub use k8s_openapi::jiff::{SignedDuration, Timestamp};
pub use kubeadm_control_plane::*;
pub use machine::*;
pub use machine_deployment::*;
pub use machine_pool::*;
pub use machine_set::*;
pub use resource::{Key, Kind, MetaExt, Resource};
pub use resource_set::*;
pub use selector::*;
pub use share::Share;

/// Every CustomResourceDefinition that the manager serves. Only the sandbox has [`local::crds`] too.
pub fn crds() -> Vec<serde_json::Value> {
    current_crds().into_iter().map(conversion::with_old_versions).collect()
}

/// The same with no old versions, and so with no need for a conversion webhook.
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
    ]
    .concat()
}
