//! What TopologyReconciled says of fields that are not as the topology declares them.

use capstan_api::conditions::ConditionState;
use capstan_api::names::condition::{FIELD_CONFLICT, TOPOLOGY_RECONCILED};
use capstan_api::{Cluster, Timestamp};
use capstan_runtime::{FieldConflict, Plan, WaitingFor};

use super::plan::SUCCEEDED;

const DRIFT_ACCEPTED: &str = "DriftAccepted";

pub(super) struct Conflicts {
    pub contested: Vec<FieldConflict>,
    drifted: Vec<FieldConflict>,
    /// When this process took over. It knows of no conflict from before.
    first_pass: Timestamp,
}

impl Conflicts {
    /// `all` are those of the Cluster, from every controller.
    pub(super) fn new(all: Vec<FieldConflict>, first_pass: Timestamp) -> Self {
        let own = all.into_iter().filter(FieldConflict::is_of_topology);
        let (drifted, contested) = own.partition(FieldConflict::is_drift);
        Self { contested, drifted, first_pass }
    }

    /// The condition of a topology that has nothing else to wait for.
    pub(super) fn state(&self, now: Timestamp, plan: &mut Plan<Cluster>) -> ConditionState {
        if !self.contested.is_empty() {
            let summary = FieldConflict::summary(&self.contested);
            plan.wait(WaitingFor::FieldConflict, &summary);
            return ConditionState::no(FIELD_CONFLICT).with_message(summary);
        }
        let conditions = &plan.object.status.conditions;
        let last = conditions.state(TOPOLOGY_RECONCILED);
        let is_missed =
            last.reason == FIELD_CONFLICT || (last.reason == DRIFT_ACCEPTED && self.drifted.is_empty());
        let deadline = FieldConflict::rediscovered_by(conditions.get(TOPOLOGY_RECONCILED), self.first_pass);
        if let Some(deadline) = deadline.filter(|deadline| is_missed && now < *deadline) {
            plan.requeue_at(deadline);
            return last;
        }
        // Most drift is a provider's defaults, and no work remains. So `kubectl wait` must not hang on it.
        match self.drifted.is_empty() {
            true => ConditionState::yes(SUCCEEDED),
            false => ConditionState::yes(DRIFT_ACCEPTED).with_message(FieldConflict::summary(&self.drifted)),
        }
    }
}
