//! What TopologyReconciled says of fields that are not as the topology declares them.

use super::plan::SUCCEEDED;
use crate::api::conditions::Verdict;
use crate::api::names::condition::{FIELD_CONFLICT, TOPOLOGY_RECONCILED};
use crate::api::{Cluster, Timestamp};
use crate::runtime::{FieldConflict, Plan, WaitingFor};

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
    pub(super) fn verdict(&self, now: Timestamp, plan: &mut Plan<Cluster>) -> Verdict {
        if !self.contested.is_empty() {
            let summary = FieldConflict::summary(&self.contested);
            plan.wait(WaitingFor::FieldConflict, &summary);
            return Verdict::no(FIELD_CONFLICT).saying(summary);
        }
        let conditions = &plan.object.status.conditions;
        let last = conditions.verdict(TOPOLOGY_RECONCILED);
        let is_missed =
            last.reason == FIELD_CONFLICT || (last.reason == DRIFT_ACCEPTED && self.drifted.is_empty());
        let deadline = FieldConflict::rediscovered_by(conditions.get(TOPOLOGY_RECONCILED), self.first_pass);
        if let Some(deadline) = deadline.filter(|deadline| is_missed && now < *deadline) {
            plan.wake_by(deadline);
            return last;
        }
        // Most drift is a provider's defaults, and no work remains. So `kubectl wait` must not hang on it.
        match self.drifted.is_empty() {
            true => Verdict::yes(SUCCEEDED),
            false => Verdict::yes(DRIFT_ACCEPTED).saying(FieldConflict::summary(&self.drifted)),
        }
    }
}
