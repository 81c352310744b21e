//! Detects that another writer keeps reverting a field, backs off from that field, and reports the conflict.
//!
//! The writer splits a write into [`FieldChange`]s. The reconciled object's [`ConflictTracker`] decides which of them
//! to skip, and the [`ConflictRegistry`] shows the conflicts to the Cluster controller and in the metrics.

mod change;
mod registry;
mod stored;
#[cfg(test)]
mod tests;
mod tracker;

pub(crate) use self::change::{FieldChange, WriteTarget};
pub use self::registry::FieldConflict;
pub(crate) use self::registry::{ConflictRegistry, Registration};
pub(crate) use self::tracker::{BACKOFF, ConflictTracker, SplitChanges};
