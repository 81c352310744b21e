//! Resource types, conditions and well-known names. No I/O.

pub mod bootstrap;
pub mod conditions;
pub mod local;
pub mod names;
mod resource;

pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
pub use k8s_openapi::jiff::{SignedDuration, Timestamp};
pub use resource::{Key, Kind, MetaExt, Resource};
