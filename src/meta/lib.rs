//! What all of Cluster API's objects have in common: kinds, keys, metadata, conditions and well-known names.
//!
//! This crate defines none of Cluster API's kinds. The runtime is built on it alone, so it cannot depend on one.

pub mod caching;
pub mod conditions;
mod crd;
pub mod fingerprint;
mod index;
pub mod names;
mod namespace;
pub mod raw_json;
mod resource;
pub mod schema;

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
pub use k8s_openapi::jiff::{SignedDuration, Timestamp};
/// For the [`resource!`] macro.
#[doc(hidden)]
pub use kube_core;

pub use self::crd::CustomResourceDefinition;
pub use self::index::Index;
pub use self::namespace::Namespace;
pub use self::resource::{Key, Kind, MetaExt, Resource, is_same_owner};
