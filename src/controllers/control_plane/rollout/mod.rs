//! Adds, replaces and removes Machines, one at a time.

mod attempt;
mod checks;
mod in_place;
pub(super) mod method;
pub(super) mod next_machine;
pub(super) mod placement;
pub(super) mod remediation;
pub(super) mod scale;
pub(super) mod up_to_date;
pub(super) mod upgrade;
pub(super) mod waiting;
