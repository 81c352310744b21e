//! What one object says of itself, whether it is Capstan's or a provider's.

use capstan_api::conditions::{ConditionStatus, Conditions};
use capstan_api::contract::ExternalObject;
use capstan_api::names::annotation;
use capstan_api::names::condition::{BLOCKED, DELETING, PAUSED, ROLLING_OUT, SCALING_DOWN, SCALING_UP};
use capstan_api::{MetaExt, ObjectMeta, Resource, Time};

use super::tree::{Account, Node, State};

pub const STALE: &str = "StatusBehind";

type Lookup<'a> = Box<dyn Fn(&str) -> Option<(ConditionStatus, Account)> + 'a>;

pub struct Subject<'a> {
    kind: String,
    metadata: &'a ObjectMeta,
    condition: Lookup<'a>,
    is_stale: bool,
    /// Stands in for the conditions of a provider that reports none.
    came_up: Option<bool>,
}

impl<'a> Subject<'a> {
    pub fn own<K: Resource>(object: &'a K, conditions: &'a Conditions, observed: Option<i64>) -> Self {
        let condition = Box::new(|r#type: &str| {
            let found = conditions.get(r#type)?;
            let since = Some(found.last_transition_time.clone());
            Some((found.status, Account::new(&found.reason, &found.message, since)))
        });
        let metadata = object.meta();
        let is_stale = observed.is_some() && observed < metadata.generation;
        Self { kind: K::KIND.name.into(), metadata, condition, is_stale, came_up: None }
    }

    pub fn provided<R>(found: &'a ExternalObject<R>, came_up: bool) -> Self {
        let condition = Box::new(|r#type: &str| {
            let verdict = found.condition(r#type)?;
            let since = found.transition_time(r#type).map(Time);
            Some((verdict.status, Account::new(&verdict.reason, verdict.message, since)))
        });
        let (kind, is_stale) = (found.kind.name.to_string(), found.is_status_behind);
        Self { kind, metadata: &found.metadata, condition, is_stale, came_up: Some(came_up) }
    }

    pub fn if_true(&self, r#type: &str) -> Option<Account> {
        (self.condition)(r#type)
            .and_then(|(status, account)| (status == ConditionStatus::True).then_some(account))
    }

    pub fn unless_true(&self, r#type: &str) -> Option<Account> {
        (self.condition)(r#type)
            .and_then(|(status, account)| (status != ConditionStatus::True).then_some(account))
    }

    /// The first of `summaries` that the object has gives its state. The first of `details` that is not True says why.
    pub fn node(&self, summaries: &[&str], details: &[&str]) -> Node {
        let (state, account) = self.state(summaries, details);
        let mut node = Node::new(&self.kind, self.metadata.name(), state, account);
        let paused = self.if_true(PAUSED);
        let is_annotated = self.metadata.annotation(annotation::PAUSED).is_some();
        node.paused = is_annotated || paused.is_some();
        node.stale = self.is_stale;
        if is_annotated {
            let message = format!("Annotation {} is set, so no controller acts on it", annotation::PAUSED);
            node.obstacles.push(Account::new(PAUSED, message, paused.and_then(|paused| paused.since)));
        } else if self.is_stale {
            let message = "Its status describes an earlier spec: its controller has not acted on the latest";
            node.obstacles.push(Account::new(STALE, message, None));
        }
        node.obstacles.extend(self.if_true(BLOCKED));
        node
    }

    fn state(&self, summaries: &[&str], details: &[&str]) -> (State, Account) {
        let first_fault = |types: &[&str]| types.iter().find_map(|r#type| self.unless_true(r#type));
        if self.metadata.is_deleting() {
            let said = [self.if_true(DELETING), self.came_up.and(first_fault(summaries))];
            let said = said.into_iter().flatten().find(|said| !said.message.is_empty());
            let account = said.unwrap_or_else(|| {
                let finalizers = self.metadata.finalizers.as_deref().unwrap_or_default().join(", ");
                Account::new("WaitingForFinalizers", format!("These finalizers remain: {finalizers}"), None)
            });
            return (State::Deleting, Account { since: self.metadata.deletion_timestamp.clone(), ..account });
        }
        let created = self.metadata.creation_timestamp.clone();
        let since = match (summaries.iter().find_map(|r#type| (self.condition)(r#type)), self.came_up) {
            (Some((ConditionStatus::True, account)), _) => account.since,
            (Some((status, account)), _) => {
                let state = if status == ConditionStatus::False { State::NotReady } else { State::Unknown };
                return (state, first_fault(details).unwrap_or(account));
            }
            (None, Some(true)) => None,
            (None, Some(false)) => {
                let message = "Its provider has not reported it ready, and gives no reason";
                return (State::NotReady, Account::new("WaitingForProvider", message, created));
            }
            (None, None) => {
                let message = "No controller has reported on it yet";
                return (State::Unknown, Account::new("NotYetReported", message, created));
            }
        };
        match [ROLLING_OUT, SCALING_UP, SCALING_DOWN].iter().find_map(|r#type| self.if_true(r#type)) {
            Some(change) => (State::Changing, change),
            None => (State::Ready, Account { since, ..Account::default() }),
        }
    }
}
