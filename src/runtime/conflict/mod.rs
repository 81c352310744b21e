//! Fights over a field: noticing one, backing off from it, and reporting it.
//!
//! The writer turns a write into [`Claim`]s. The reconciled object's [`Disputes`] say which of them to hold back, and
//! the [`Board`] shows the conflicts to the Cluster controller and to scrapes.

mod board;
mod claim;
mod disputes;
mod record;
#[cfg(test)]
mod tests;

pub use board::FieldConflict;
pub(super) use board::{Board, Posting};
pub(super) use claim::{Claim, Target};
pub(super) use disputes::{BACKOFF, Disputes};
