//! Derives the state of one object from its conditions, for Capstan's own kinds and for external objects alike.

use capstan_api::conditions::{ConditionStatus, Conditions};
use capstan_api::contract::ExternalObject;
use capstan_api::names::annotation;
use capstan_api::names::condition::{BLOCKED, DELETING, PAUSED, ROLLING_OUT, SCALING_DOWN, SCALING_UP};
use capstan_api::{MetaExt, ObjectMeta, Resource, Time};

use super::tree::{Explanation, State, TreeNode};

pub const STALE: &str = "StatusBehind";

/// Finds a condition by its type.
type ConditionLookup<'a> = Box<dyn Fn(&str) -> Option<(ConditionStatus, Explanation)> + 'a>;

pub struct ObjectStatus<'a> {
    kind: String,
    metadata: &'a ObjectMeta,
    condition: ConditionLookup<'a>,
    /// The status describes an earlier generation than the object has.
    is_stale: bool,
    /// For an external object, whether its contract fields say that it is initialized. This gives the state if the
    /// provider reports no conditions. It is `None` for Capstan's own kinds.
    is_initialized: Option<bool>,
}

impl<'a> ObjectStatus<'a> {
    pub fn of_resource<K: Resource>(
        object: &'a K,
        conditions: &'a Conditions,
        observed_generation: Option<i64>,
    ) -> Self {
        let condition = Box::new(|r#type: &str| {
            let found = conditions.get(r#type)?;
            let since = Some(found.last_transition_time.clone());
            Some((found.status, Explanation::new(&found.reason, &found.message, since)))
        });
        let metadata = object.meta();
        let is_stale = observed_generation.is_some() && observed_generation < metadata.generation;
        Self { kind: K::KIND.name.into(), metadata, condition, is_stale, is_initialized: None }
    }

    pub fn of_external<R>(found: &'a ExternalObject<R>, is_initialized: bool) -> Self {
        let condition = Box::new(|r#type: &str| {
            let state = found.condition(r#type)?;
            let since = found.transition_time(r#type).map(Time);
            Some((state.status, Explanation::new(&state.reason, state.message, since)))
        });
        let (kind, is_stale) = (found.kind.name.to_string(), found.is_status_behind);
        Self { kind, metadata: &found.metadata, condition, is_stale, is_initialized: Some(is_initialized) }
    }

    /// The condition's reason and message, if it is True.
    pub fn if_true(&self, r#type: &str) -> Option<Explanation> {
        (self.condition)(r#type)
            .and_then(|(status, explanation)| (status == ConditionStatus::True).then_some(explanation))
    }

    /// The condition's reason and message, if it exists and is False or Unknown.
    pub fn unless_true(&self, r#type: &str) -> Option<Explanation> {
        (self.condition)(r#type)
            .and_then(|(status, explanation)| (status != ConditionStatus::True).then_some(explanation))
    }

    /// Builds the object's node. `summaries` and `details` are condition types. The first of `summaries` that the
    /// object has gives its state. If that is not True, the first of `details` that is not True gives the reason.
    pub fn node(&self, summaries: &[&str], details: &[&str]) -> TreeNode {
        let (state, explanation) = self.state(summaries, details);
        let mut node = TreeNode::new(&self.kind, self.metadata.name(), state, explanation);
        let paused = self.if_true(PAUSED);
        let is_annotated = self.metadata.annotation(annotation::PAUSED).is_some();
        node.paused = is_annotated || paused.is_some();
        node.stale = self.is_stale;
        if is_annotated {
            let message = format!("Annotation {} is set, so no controller acts on it", annotation::PAUSED);
            node.obstacles.push(Explanation::new(PAUSED, message, paused.and_then(|paused| paused.since)));
        } else if self.is_stale {
            let message = "Its status describes an earlier spec: its controller has not acted on the latest";
            node.obstacles.push(Explanation::new(STALE, message, None));
        }
        node.obstacles.extend(self.if_true(BLOCKED));
        node
    }

    fn state(&self, summaries: &[&str], details: &[&str]) -> (State, Explanation) {
        let first_fault = |types: &[&str]| types.iter().find_map(|r#type| self.unless_true(r#type));
        if self.metadata.is_deleting() {
            let reported = [self.if_true(DELETING), self.is_initialized.and(first_fault(summaries))];
            let reported = reported.into_iter().flatten().find(|reported| !reported.message.is_empty());
            let explanation = reported.unwrap_or_else(|| {
                let finalizers = self.metadata.finalizers.as_deref().unwrap_or_default().join(", ");
                Explanation::new(
                    "WaitingForFinalizers",
                    format!("These finalizers remain: {finalizers}"),
                    None,
                )
            });
            return (
                State::Deleting,
                Explanation { since: self.metadata.deletion_timestamp.clone(), ..explanation },
            );
        }
        let created = self.metadata.creation_timestamp.clone();
        let since = match (summaries.iter().find_map(|r#type| (self.condition)(r#type)), self.is_initialized)
        {
            (Some((ConditionStatus::True, explanation)), _) => explanation.since,
            (Some((status, explanation)), _) => {
                let state = if status == ConditionStatus::False { State::NotReady } else { State::Unknown };
                return (state, first_fault(details).unwrap_or(explanation));
            }
            (None, Some(true)) => None,
            (None, Some(false)) => {
                let message = "Its provider has not reported it ready, and gives no reason";
                return (State::NotReady, Explanation::new("WaitingForProvider", message, created));
            }
            (None, None) => {
                let message = "No controller has reported on it yet";
                return (State::Unknown, Explanation::new("NotYetReported", message, created));
            }
        };
        match [ROLLING_OUT, SCALING_UP, SCALING_DOWN].iter().find_map(|r#type| self.if_true(r#type)) {
            Some(change) => (State::Changing, change),
            None => (State::Ready, Explanation { since, ..Explanation::default() }),
        }
    }
}
