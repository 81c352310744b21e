//! Capstan creates, upgrades, heals and deletes Kubernetes clusters through Cluster API's resources.
//!
//! The product is the `capstan` binary. The modules are visible only so that the binary and the integration
//! tests can reach them: they are not an interface, and change without notice.
//! `docs/architecture.md` says what goes where.
#![doc(hidden)]

pub mod api;
pub mod cli;
pub mod contract;
pub mod controllers;
pub mod limits;
pub mod pki;
pub mod runtime;
#[cfg(feature = "sandbox")]
pub mod sandbox;
pub mod serving;
pub mod telemetry;
pub mod topology;
pub mod webhooks;
pub mod workload;
