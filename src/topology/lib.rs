//! Computes the objects that a Cluster should have from its ClusterClass and its `spec.topology`. It does no I/O.
//!
//! A topology is built one *unit* at a time. A unit is the infrastructure cluster, the control plane, one
//! MachineDeployment or one MachinePool, together with its templates and its MachineHealthCheck. [`upgrade`] decides
//! which Kubernetes version each unit gets, and [`ClusterBlueprint::build`] builds the unit's objects.

mod builtins;
mod control_plane;
mod draft;
mod external_patches;
pub mod external_upgrade;
mod health_check;
pub mod lifecycle;
pub mod machine_names;
mod names;
mod objects;
mod patches;
mod renderings;
#[cfg(test)]
mod tests;
mod unit;
pub mod upgrade;
pub mod variables;
mod workers;

pub use self::draft::Draft;
pub use self::external_patches::GeneratedPatches;
pub use self::names::UnitNames;
pub use self::patches::MissingLists;
pub use self::renderings::Renderings;
pub use self::unit::{
    BuildError, ClassTemplate, ClusterBlueprint, Comparison, DesiredObject, ExistingUnit, NAMING_ROUNDS,
    RefField, Unit, UnitRole,
};
