//! Cluster API's resource types with their schemas and old versions, the provider contract, and certificates.
//!
//! This crate does no I/O. It re-exports `capstan_meta`, so that its users need only one import.

pub mod bootstrap;
pub mod caching;
mod cluster;
pub mod cluster_class;
mod common;
pub mod contract;
mod control_plane;
pub mod conversion;
mod crd;
mod drain_rule;
mod extension;
pub mod generated_name;
pub mod health_check;
mod int_or_percent;
pub mod inventory;
mod ipam;
mod kubeadm_control_plane;
pub mod large_topology;
pub mod local;
mod machine;
mod machine_deletion;
mod machine_deployment;
mod machine_pool;
mod machine_set;
mod owner;
pub mod pki;
mod resource_set;
mod selector;
pub mod topology;
mod update;
pub mod variable;
pub mod version;

pub use capstan_meta::caching::Caching;
pub use capstan_meta::{
    CustomResourceDefinition, Index, Key, Kind, MetaExt, ObjectMeta, OwnerReference, Resource,
    SignedDuration, Time, Timestamp, conditions, names, raw_json, resource, schema,
};
pub use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub use self::cluster::*;
pub use self::cluster_class::ClusterClass;
pub use self::common::*;
pub use self::control_plane::*;
pub use self::drain_rule::*;
pub use self::extension::*;
pub use self::health_check::MachineHealthCheck;
pub use self::int_or_percent::IntOrPercent;
pub use self::ipam::*;
pub use self::kubeadm_control_plane::*;
pub use self::machine::*;
pub use self::machine_deletion::{DeletionStage, NODE_READY_UNKNOWN};
pub use self::machine_deployment::*;
pub use self::machine_pool::*;
pub use self::machine_set::*;
pub use self::owner::{Owner, is_own_kind, update_owner_versions};
pub use self::resource_set::*;
pub use self::selector::*;
pub use self::update::Update;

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
