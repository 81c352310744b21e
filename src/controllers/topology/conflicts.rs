//! How the TopologyReconciled condition reports fields that someone else keeps different from what the topology
//! declares.

use capstan_api::conditions::ConditionState;
use capstan_api::names::condition::{FIELD_CONFLICT, TOPOLOGY_RECONCILED};
use capstan_api::{Cluster, Timestamp};
use capstan_runtime::{FieldConflict, Plan, WaitingFor};

use super::status::SUCCEEDED;

const DRIFT_ACCEPTED: &str = "DriftAccepted";

pub(super) struct Conflicts {
    /// Fields that another manager keeps reverting.
    pub contested: Vec<FieldConflict>,
    /// Differences that are taken to be a provider's own changes, and are accepted.
    drifted: Vec<FieldConflict>,
    /// When this process first reconciled a topology. Conflicts are kept in memory, so earlier ones are unknown.
    first_reconcile_at: Timestamp,
}

impl Conflicts {
    /// `all` has the Cluster's conflicts from every controller. Only those of the topology are kept.
    pub(super) fn new(all: Vec<FieldConflict>, first_reconcile_at: Timestamp) -> Self {
        let own = all.into_iter().filter(FieldConflict::is_applied_by_topology);
        let (drifted, contested) = own.partition(FieldConflict::is_drift);
        Self { contested, drifted, first_reconcile_at }
    }

    /// The condition of a topology that has nothing else to wait for.
    pub(super) fn state(&self, now: Timestamp, plan: &mut Plan<Cluster>) -> ConditionState {
        if !self.contested.is_empty() {
            let summary = FieldConflict::summary(&self.contested);
            plan.wait(WaitingFor::FieldConflict, &summary);
            return ConditionState::no(FIELD_CONFLICT).with_message(summary);
        }
        let conditions = &plan.object.status.conditions;
        let previous = conditions.state(TOPOLOGY_RECONCILED);
        // After a restart, the previous report stays until there has been time to detect the conflict again.
        let may_be_forgotten = previous.reason == FIELD_CONFLICT
            || (previous.reason == DRIFT_ACCEPTED && self.drifted.is_empty());
        let deadline =
            FieldConflict::keep_condition_until(conditions.get(TOPOLOGY_RECONCILED), self.first_reconcile_at);
        if let Some(deadline) = deadline.filter(|deadline| may_be_forgotten && now < *deadline) {
            plan.requeue_at(deadline);
            return previous;
        }
        // Most drift comes from a provider's defaults, and leaves no work to do. The condition is True, so that
        // `kubectl wait` does not hang.
        if self.drifted.is_empty() {
            ConditionState::yes(SUCCEEDED)
        } else {
            ConditionState::yes(DRIFT_ACCEPTED).with_message(FieldConflict::summary(&self.drifted))
        }
    }
}
