//! Takes a change through the waves of a RolloutPlan. A change is a ClassRevision or a Kubernetes version, and goes by
//! that name.
//!
//! `member` follows one Cluster from its admission to the end of its soak. `order` says whether a change may reach a
//! wave, and `decide` admits Clusters and halts a change.

mod decide;
mod member;
mod order;
mod settings;
mod state;
mod status;

pub use self::decide::{Decision, Snapshot, Update, decide};
pub use self::member::{Health, Member, missing_changes};
pub use self::settings::{Settings, problems, wave_of};
pub use self::state::{Halt, PlanState, delay_of};
