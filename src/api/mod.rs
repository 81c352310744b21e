//! Resource types, conditions and well-known names. No I/O.

pub mod bootstrap;
mod cluster;
mod common;
pub mod conditions;
mod control_plane;
pub mod health_check;
pub mod local;
mod machine;
mod machine_pool;
pub mod names;
mod resource;
pub mod schema;
pub mod topology;
pub mod version;

pub use cluster::*;
pub use common::*;
pub use control_plane::*;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
pub use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
pub use k8s_openapi::jiff::{SignedDuration, Timestamp};
pub use machine::*;
pub use machine_pool::*;
pub use resource::{Key, Kind, MetaExt, Resource};

/// Every CustomResourceDefinition that the manager serves. Only the sandbox has [`local::crds`] too.
pub fn crds() -> Vec<serde_json::Value> {
    let core = vec![cluster::crd(), machine::crd(), machine_pool::crd()];
    [core, control_plane::crds(), bootstrap::crds()].concat()
}
