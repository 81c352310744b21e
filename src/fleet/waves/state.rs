//! What a RolloutPlan remembers in its annotation, and what that means for the Clusters that it has admitted.

use capstan_api::fleet::{Admission, RolloutPlan};
use capstan_api::names::annotation;
use capstan_api::{MetaExt, ObjectMeta};
use serde::{Deserialize, Serialize};

use crate::{Delay, reason};

/// This is a stored format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PlanState {
    /// The ClassRevision that the Clusters are to get.
    pub revision: String,
    /// The last revision that passed every wave, or else the first.
    pub stable_revision: String,
    /// The stable revision before that.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub previous_revision: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub halts: Vec<Halt>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Halt {
    pub change: String,
    pub message: String,
    /// The plan's `spec.resume` at the time.
    pub resume: String,
}

impl PlanState {
    /// `None` until the plan has stored its first revision.
    pub fn of(plan: &ObjectMeta) -> Option<Self> {
        let state: Self = serde_json::from_str(plan.annotation(annotation::ROLLOUT_STATE)?).ok()?;
        (!state.revision.is_empty()).then_some(state)
    }

    /// For a new plan, or one that has lost its annotation. If some Clusters are on other revisions than the present one,
    /// that one is not known to have passed any wave.
    pub fn starting_at<'a>(revision: &str, admitted: impl Iterator<Item = &'a str>) -> Self {
        let mut others = Vec::from_iter(admitted.filter(|name| *name != revision));
        others.sort_unstable();
        let most_common =
            others.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).and_then(<[&str]>::first);
        let stable_revision = most_common.copied().unwrap_or(revision).to_owned();
        Self { revision: revision.to_owned(), stable_revision, ..Self::default() }
    }

    pub fn store(&self, plan: &mut ObjectMeta) {
        plan.set_annotation(annotation::ROLLOUT_STATE, &serde_json::json!(self).to_string());
    }

    /// A new revision may be the fix for any failure, so it lifts every halt.
    pub fn set_revision(&mut self, revision: &str) {
        if self.revision != revision {
            revision.clone_into(&mut self.revision);
            self.halts.clear();
        }
    }

    /// The message reaches other tenants' Clusters, so it names neither the failed Clusters nor the cause.
    pub(super) fn halt_of(&self, change: &str) -> Option<Delay> {
        let is_halted = self.halts.iter().any(|halt| halt.change == change);
        let message =
            || format!("The rollout of {change} is halted, because too many Clusters have failed with it");
        is_halted.then(|| Delay::new(reason::HALTED, message()))
    }
}

/// Why a Cluster that has been admitted to a change must not go on with it now.
pub fn delay_of(plan: &RolloutPlan, admission: &Admission) -> Option<Delay> {
    if !is_unfinished(admission) {
        return None;
    }
    let (name, state) = (plan.metadata.name(), PlanState::of(&plan.metadata)?);
    if plan.spec.paused {
        return Some(Delay::new(reason::PLAN_PAUSED, format!("RolloutPlan {name} is paused")));
    }
    if is_superseded(admission, &state.revision) {
        let message = format!(
            "RolloutPlan {name} has a newer revision, {}, which this Cluster waits for",
            state.revision
        );
        return Some(Delay::new(reason::WAVE, message));
    }
    admission.changes.iter().find_map(|change| state.halt_of(change))
}

pub(super) fn is_unfinished(admission: &Admission) -> bool {
    !admission.changes.is_empty() && admission.succeeded_at.is_none()
}

/// Whether the Cluster was changing to a revision that has been replaced since. To go on would replace its Machines twice,
/// and might spread the very fault that the newer revision corrects.
pub(super) fn is_superseded(admission: &Admission, revision: &str) -> bool {
    admission.revision != revision
        && (admission.changes.contains(&admission.revision) || admission.failure.is_some())
}
