//! The ClusterClass engine: from a class and a Cluster to the objects that the Cluster should have. No I/O.
//!
//! A topology is a list of units: the infrastructure cluster, the control plane and each group of workers. `upgrade`
//! gives each its version, and [`Blueprint::build`] its objects.

mod builtins;
mod control_plane;
mod health_check;
pub mod machine_names;
mod names;
mod objects;
mod patches;
#[cfg(test)]
mod tests;
mod unit;
pub mod upgrade;
pub mod variables;
mod workers;

pub use self::patches::MissingLists;
pub use self::unit::{Blueprint, ClassTemplate, Comparison, Existing, Part, Role, Unbuilt, Unit, Wanted};
