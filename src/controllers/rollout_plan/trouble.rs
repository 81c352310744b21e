//! Decides from when an admitted Cluster's conditions count as a failure. A failure halts the rollout until a person acts,
//! so a fault that passes by itself must not count.

use std::collections::HashMap;

use capstan_api::conditions::{ConditionStatus, first_cause};
use capstan_api::names::condition;
use capstan_api::{Cluster, Key, MetaExt, SignedDuration, Timestamp};

/// How long a Cluster may be unavailable after its admission. Its API server can be away for a moment in any upgrade.
const TOLERATED_OUTAGE: SignedDuration = SignedDuration::from_mins(5);
/// How long this process must have seen a symptom. A condition's own time does not tell that: the condition may be left
/// over from before a restart, and its time stays the same when only its reason changes.
const TIME_TO_CONFIRM: SignedDuration = SignedDuration::from_secs(30);

pub(super) struct Trouble {
    pub counts_from: Timestamp,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Symptom {
    BuildFailure,
    Outage,
}

/// When this process first saw each symptom that a Cluster still has.
#[derive(Default)]
pub(super) struct FirstSeen(HashMap<(Key, Symptom), Timestamp>);

impl FirstSeen {
    /// What has gone wrong since the admission. An older fault does not count, since the admission may be its fix.
    /// `earlier` is from the previous reconcile, and `self` collects the symptoms that have lasted.
    pub(super) fn trouble(
        &mut self,
        earlier: &Self,
        cluster: &Cluster,
        admitted_at: Timestamp,
        now: Timestamp,
    ) -> Option<Trouble> {
        let conditions = &cluster.status.conditions;
        if let Some(stalled) =
            conditions.get(condition::STALLED).filter(|it| it.last_transition_time.0 > admitted_at)
        {
            return Some(Trouble { counts_from: admitted_at, message: first_cause(&stalled.message) });
        }
        let unavailable =
            conditions.get(condition::AVAILABLE).filter(|it| it.status == ConditionStatus::False)?;
        let (since, topology) =
            (unavailable.last_transition_time.0, conditions.state(condition::TOPOLOGY_RECONCILED));
        let (symptom, earliest, message) = if topology.reason == "ReconcileFailed" {
            let message = format!("The topology cannot be built: {}", first_cause(&topology.message));
            (Symptom::BuildFailure, admitted_at.checked_add(TIME_TO_CONFIRM).ok()?, message)
        } else if since >= admitted_at {
            let message = format!("The Cluster is not Available: {}", first_cause(&unavailable.message));
            (Symptom::Outage, since.checked_add(TOLERATED_OUTAGE).ok()?, message)
        } else {
            return None;
        };
        let key = (cluster.metadata.key(), symptom);
        let first_seen = earlier.0.get(&key).copied().unwrap_or(now);
        self.0.insert(key, first_seen);
        Some(Trouble { counts_from: earliest.max(first_seen + TIME_TO_CONFIRM), message })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each look has a time and the topology's reason. The Cluster is admitted at 0, and unavailable from 10.
    fn deadlines(looks: &[(i64, &str)]) -> Vec<i64> {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut seen = FirstSeen::default();
        let look = |&(second, reason): &(i64, &str)| {
            let conditions = [("Available", "NotAvailable"), ("TopologyReconciled", reason)].map(|(name, reason)| {
                json!({"type": name, "status": "False", "reason": reason, "message": "", "lastTransitionTime": at(10)})
            });
            let cluster =
                json!({"metadata": {"name": "a"}, "spec": {}, "status": {"conditions": conditions}});
            let (cluster, earlier) = (serde_json::from_value(cluster).unwrap(), std::mem::take(&mut seen));
            seen.trouble(&earlier, &cluster, at(0), at(second)).unwrap().counts_from.as_second()
        };
        looks.iter().map(look).collect()
    }

    #[test]
    fn a_lasting_build_failure_counts_after_thirty_seconds_and_an_outage_after_five_minutes() {
        assert_eq!(deadlines(&[(10, "ReconcileFailed"), (40, "ReconcileFailed")]), [40, 40]);
        assert_eq!(deadlines(&[(10, "ClusterUpgrading"), (310, "ClusterUpgrading")]), [310, 310]);
    }

    #[test]
    fn a_condition_from_before_a_restart_is_given_time_to_clear() {
        for reason in ["ReconcileFailed", "ClusterUpgrading"] {
            assert_eq!(deadlines(&[(1000, reason), (1030, reason)]), [1030, 1030]);
        }
    }

    #[test]
    fn each_build_failure_during_an_outage_gets_its_own_thirty_seconds() {
        let (failed, upgrading) = ("ReconcileFailed", "ClusterUpgrading");
        let looks = [(10, upgrading), (100, failed), (101, upgrading), (200, failed)];
        assert_eq!(deadlines(&looks), [310, 130, 310, 230]);
    }
}
