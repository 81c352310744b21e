//! Fights over a field: noticing one, backing off from it, and reporting it.
//!
//! The writer turns a write into [`Claim`]s. The reconciled object's [`ConflictTracker`] say which of them to hold back, and
//! the [`ConflictRegistry`] shows the conflicts to the Cluster controller and to scrapes.

mod claim;
mod record;
mod registry;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use self::claim::{Claim, Target};
pub use self::registry::FieldConflict;
pub(crate) use self::registry::{ConflictRegistry, Registration};
pub(crate) use self::tracker::{BACKOFF, ConflictTracker};
