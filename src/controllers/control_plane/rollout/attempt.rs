//! The result of trying one change to the Machines.

use capstan_runtime::Wait;

#[must_use]
pub(super) enum Attempt {
    /// No change of this kind is needed.
    NotDue,
    /// The change is in the plan, or is already in progress. The `Wait` says what must happen for it to finish.
    Started(Wait),
    /// The change is needed, but cannot be made yet. The `Wait` says why.
    Blocked(Wait),
}
