//! Tests of the MachineDeployment planner.

mod blockers;
mod property;
mod rollouts;
mod waiting;
pub(crate) mod world;
