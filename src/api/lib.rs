//! Cluster API's resource types with their schemas and old versions, the provider contract, and certificates.
//!
//! This crate does no I/O. It re-exports `capstan_meta`, so that its users need only one import.

pub mod caching;
pub mod contract;
pub mod conversion;
mod crd;
pub mod generated_name;
pub mod hooks;
mod int_or_percent;
mod kinds;
pub mod large_topology;
mod owner;
pub mod pki;
mod update;
pub mod version;

pub use capstan_meta::caching::Caching;
pub use capstan_meta::{
    CustomResourceDefinition, Index, Key, Kind, MetaExt, Namespace, ObjectMeta, OwnerReference, Resource,
    SignedDuration, Time, Timestamp, conditions, names, raw_json, resource, schema,
};
pub use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

pub use self::int_or_percent::IntOrPercent;
pub use self::kinds::*;
pub use self::owner::{Owner, is_own_kind, update_owner_versions};
pub use self::update::Update;

/// Every CustomResourceDefinition that the manager serves. The sandbox also installs [`local::crds`].
pub fn crds() -> Vec<serde_json::Value> {
    current_crds().into_iter().map(conversion::with_old_versions).collect()
}
