//! When an object is due for its next reconcile, and why.

use std::time::Duration;

use capstan_meta::Timestamp;
use tokio::time::Instant;

#[derive(Clone, Copy)]
pub(super) struct Requeue {
    pub at: Instant,
    pub cause: RequeueCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RequeueCause {
    /// A change has yet to be reconciled.
    Change,
    /// The last reconcile did not go as planned.
    Retry,
    /// Something is due at a set time, such as the end of a timeout.
    Deadline,
}

pub(super) fn earliest_requeue(
    retry_after: Option<Duration>,
    deadline: Option<Timestamp>,
    conflicts_due: Option<Instant>,
    status_due: Option<Instant>,
) -> Option<Requeue> {
    let after = |delay: Duration, cause: RequeueCause| {
        Some(Requeue { at: Instant::now().checked_add(delay)?, cause })
    };
    let retry = retry_after.and_then(|delay| after(delay, RequeueCause::Retry));
    let deadline =
        deadline.and_then(|time| match Duration::try_from(Timestamp::now().duration_until(time)) {
            Ok(delay) if !delay.is_zero() => after(delay, RequeueCause::Deadline),
            // A deadline that has passed must not turn a failing reconcile into a busy loop.
            _ if retry.is_some() => None,
            _ => after(Duration::ZERO, RequeueCause::Change),
        });
    let conflicts = conflicts_due.map(|at| Requeue { at, cause: RequeueCause::Deadline });
    let status = status_due.map(|at| Requeue { at, cause: RequeueCause::Change });
    let mut earliest =
        [retry, deadline, conflicts, status].into_iter().flatten().min_by_key(|requeue| requeue.at)?;
    // An object whose status is postponed is not at rest, even if a deadline comes first.
    if status_due.is_some() && earliest.cause == RequeueCause::Deadline {
        earliest.cause = RequeueCause::Change;
    }
    Some(earliest)
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_postponed_status_counts_as_a_change_even_if_a_deadline_comes_first() {
        let (soon, later) = (Instant::now() + HOUR, Instant::now() + HOUR * 2);
        let requeue = |conflicts_due, status_due| {
            earliest_requeue(None, None, conflicts_due, status_due).map(|it| (it.at, it.cause))
        };
        assert_eq!(requeue(None, None), None);
        assert_eq!(requeue(Some(soon), None), Some((soon, RequeueCause::Deadline)));
        assert_eq!(requeue(Some(soon), Some(later)), Some((soon, RequeueCause::Change)));
        assert_eq!(requeue(Some(later), Some(soon)), Some((soon, RequeueCause::Change)));
    }

    #[test]
    fn a_deadline_that_has_passed_does_not_shorten_the_wait_for_a_retry() {
        let (passed, started) = (Some(Timestamp::UNIX_EPOCH), Instant::now());
        let retry = earliest_requeue(Some(HOUR), passed, None, None).unwrap();
        assert_eq!(retry.cause, RequeueCause::Retry);
        assert!(retry.at >= started + HOUR);
        assert!(earliest_requeue(None, passed, None, None).unwrap().at <= Instant::now());
    }
}
