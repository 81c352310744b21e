//! Decides when a parent's new status only reports progress, and so may be postponed.
//!
//! Each Machine that a rollout replaces changes its parents' counters several times within a moment: the new Machine
//! becomes available, the old one is deleted, and its drain starts. Only the last of those statuses is worth a write.
//! Likewise, each step of a Machine's start changes the messages that its parents repeat.

use capstan_api::conditions::{Condition, Conditions};
use capstan_api::names::condition;
use capstan_api::{ClusterStatus, ControlPlaneStatus};

/// The conditions that turn True and False again with each Machine of a rollout.
const CHANGE_WITH_EACH_MACHINE: [&str; 5] = [
    condition::MACHINES_READY,
    condition::CONTROL_PLANE_MACHINES_READY,
    condition::WORKER_MACHINES_READY,
    condition::SCALING_UP,
    condition::SCALING_DOWN,
];

/// Whether a Cluster's planned status is a step of a rollout, or has only new messages.
pub(crate) fn may_postpone_cluster(stored: &ClusterStatus, planned: &ClusterStatus) -> bool {
    let has_same_fields = || {
        let (conditions, deprecated) = (stored.conditions.clone(), stored.deprecated.clone());
        *stored == ClusterStatus { conditions, deprecated, ..planned.clone() }
    };
    is_step_of_rollout(&stored.conditions, &planned.conditions)
        || (has_no_news(&stored.conditions, &planned.conditions) && has_same_fields())
}

/// [`may_postpone_cluster`], for a control plane.
pub(crate) fn may_postpone_control_plane(stored: &ControlPlaneStatus, planned: &ControlPlaneStatus) -> bool {
    let has_same_fields = || {
        let (conditions, deprecated) = (stored.conditions.clone(), stored.deprecated.clone());
        // A KubeadmControlPlane does not store `certificates_expiry`, so the planned value would always differ.
        let certificates_expiry = stored.certificates_expiry.clone();
        *stored == ControlPlaneStatus { conditions, deprecated, certificates_expiry, ..planned.clone() }
    };
    is_step_of_rollout(&stored.conditions, &planned.conditions)
        || (has_no_news(&stored.conditions, &planned.conditions) && has_same_fields())
}

/// Whether a rollout is under way before and after, with nothing new to report but its progress. Its start and its end,
/// an edit, a loss of availability and a new blocker are all news.
pub(crate) fn is_step_of_rollout(stored: &Conditions, planned: &Conditions) -> bool {
    stored.is_true(condition::ROLLING_OUT) && has_no_news_except(stored, planned, &CHANGE_WITH_EACH_MACHINE)
}

/// Whether the conditions differ at most in their messages.
pub(crate) fn has_no_news(stored: &Conditions, planned: &Conditions) -> bool {
    has_no_news_except(stored, planned, &[])
}

fn has_no_news_except(stored: &Conditions, planned: &Conditions, ignored: &[&str]) -> bool {
    stored.0.len() == planned.0.len()
        && planned.0.iter().all(|it| ignored.contains(&it.r#type.as_str()) || is_reported(stored, it))
}

fn is_reported(stored: &Conditions, planned: &Condition) -> bool {
    stored.get(&planned.r#type).is_some_and(|stored| {
        stored.status == planned.status
            && stored.reason == planned.reason
            && stored.observed_generation == planned.observed_generation
    })
}

#[cfg(test)]
mod tests {
    use capstan_api::conditions::{ConditionState, ObservedAt};
    use capstan_api::{ObjectMeta, Timestamp};
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_progress_of_a_rollout_that_goes_on_may_be_postponed() {
        let at = |generation| {
            let metadata = ObjectMeta { generation: Some(generation), ..ObjectMeta::default() };
            ObservedAt::new(&metadata, Timestamp::UNIX_EPOCH)
        };
        let (yes, no) = (ConditionState::yes("Reason"), ConditionState::no("Reason"));
        let mut rolling = Conditions::default();
        for r#type in [condition::ROLLING_OUT, condition::AVAILABLE, condition::MACHINES_READY] {
            rolling.set(r#type, yes.clone(), at(1));
        }
        for (r#type, state, generation, is_step) in [
            (condition::ROLLING_OUT, yes.clone().with_message("Machines left to replace: 2"), 1, true),
            (condition::MACHINES_READY, no.clone(), 1, true),
            (condition::ROLLING_OUT, no.clone(), 1, false),
            (condition::ROLLING_OUT, yes.clone(), 2, false),
            (condition::AVAILABLE, no.clone(), 1, false),
            (condition::AVAILABLE, ConditionState::yes("Other"), 1, false),
            (condition::BLOCKED, yes.clone(), 1, false),
        ] {
            let mut changed = rolling.clone();
            changed.set(r#type, state, at(generation));
            assert_eq!(is_step_of_rollout(&rolling, &changed), is_step, "{changed:?}");
            assert_eq!(is_step_of_rollout(&changed, &rolling), is_step, "{changed:?}");
        }

        let mut at_rest = rolling;
        at_rest.set(condition::ROLLING_OUT, no.clone(), at(1));
        let mut unready = at_rest.clone();
        unready.set(condition::MACHINES_READY, no, at(1));
        assert!(!is_step_of_rollout(&at_rest, &unready) && !has_no_news(&at_rest, &unready));
    }

    #[test]
    fn outside_a_rollout_only_a_new_message_may_be_postponed() {
        let status = |available: &str, message: &str, generation: i64| {
            let condition = json!({
                "type": "Available", "status": available, "reason": "Reason", "message": message,
                "lastTransitionTime": "2027-01-15T08:00:00Z",
            });
            json!({"conditions": [condition], "observedGeneration": generation})
        };
        let stored = status("False", "Booting", 1);
        for (planned, may_wait) in [
            (status("False", "Joining", 1), true),
            (status("True", "Booting", 1), false),
            (status("False", "Joining", 2), false),
        ] {
            let [old, new] = [&stored, &planned].map(|it| ClusterStatus::deserialize(it).unwrap());
            assert_eq!(may_postpone_cluster(&old, &new), may_wait, "{planned}");
            let [old, new] = [&stored, &planned].map(|it| ControlPlaneStatus::deserialize(it).unwrap());
            assert_eq!(may_postpone_control_plane(&old, &new), may_wait, "{planned}");
        }
    }
}
