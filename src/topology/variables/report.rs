//! Collects faults during a walk, and keeps the walk's path and budget.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use capstan_api::variable::RefusalReason;
use capstan_limits::weight;
use serde_json::Value;

use super::Fault;
use super::budget::{self, Budget, MAX_STEPS};
use super::cel::Engine;
use super::pattern::Patterns;

const MAX_OBJECTIONS: usize = 100;
const MAX_NAME_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Objection {
    pub fault: Fault,
    /// A warning has none. Only definitions get warnings.
    pub reason: Option<RefusalReason>,
    /// A digest of the value at fault, which tells a stored fault from a new one in the same place.
    pub evidence: u64,
}

#[derive(Default)]
pub(super) struct Report {
    pub budget: Arc<Budget>,
    pub patterns: Arc<Patterns>,
    engine: Option<Arc<Engine>>,
    path: String,
    objections: Vec<Objection>,
    /// Counts those that were not kept too.
    faults: usize,
    /// Faults are counted and not kept.
    is_trial: bool,
    has_reported_budget: bool,
}

impl Report {
    pub(super) fn finish(self) -> Vec<Objection> {
        self.objections
    }

    pub(super) fn engine(&mut self) -> Arc<Engine> {
        self.engine.get_or_insert_with(|| Arc::new(Engine::new(&self.budget, &self.patterns))).clone()
    }

    /// The schemas are copied for each operation. Only the whole operation's limits are concerned with that.
    pub(super) fn pay_for_copies<'a>(&self, schemas: impl IntoIterator<Item = &'a Value>) {
        if capstan_limits::spend_on_copy(schemas.into_iter().map(weight::of_value).sum()).is_err() {
            _ = self.budget.affords(u64::MAX);
        }
    }

    /// Walks on with `step` added to the path.
    pub(super) fn at<T>(&mut self, step: &str, walk: impl FnOnce(&mut Self) -> T) -> T {
        let length = self.path.len();
        self.path += step;
        let result = walk(self);
        self.path.truncate(length);
        result
    }

    pub(super) fn at_field<T>(&mut self, name: &str, walk: impl FnOnce(&mut Self) -> T) -> T {
        self.at(&format!(".{}", one_line(name, MAX_NAME_BYTES)), walk)
    }

    /// For a map's key, or a position in a list.
    pub(super) fn at_key<T>(&mut self, key: impl ToString, walk: impl FnOnce(&mut Self) -> T) -> T {
        self.at(&format!("[{}]", one_line(&key.to_string(), MAX_NAME_BYTES)), walk)
    }

    /// For what an object with this schema has under `name`.
    pub(super) fn at_member(&mut self, schema: &Value, name: &str, walk: impl FnOnce(&mut Self)) {
        if schema["additionalProperties"].is_object() {
            self.at_key(name, walk)
        } else {
            self.at_field(name, walk)
        }
    }

    /// Whether `walk` finds no fault.
    pub(super) fn passes(&mut self, walk: impl FnOnce(&mut Self)) -> bool {
        let before = self.faults;
        walk(self);
        self.faults == before
    }

    /// [`Self::passes`], but what it finds is forgotten.
    pub(super) fn would_pass(&mut self, walk: impl FnOnce(&mut Self)) -> bool {
        let before = (self.faults, std::mem::replace(&mut self.is_trial, true));
        let passes = self.passes(walk);
        (self.faults, self.is_trial) = before;
        passes
    }

    /// No message quotes `value`, which may be a secret.
    pub(super) fn invalid(&mut self, value: &Value, message: impl AsRef<str>) {
        self.object(RefusalReason::FieldValueInvalid, value, message);
    }

    pub(super) fn object(&mut self, reason: RefusalReason, value: &Value, message: impl AsRef<str>) {
        self.faults += 1;
        // What is found with no budget left may be an effect of that.
        if !self.is_trial
            && self.objections.len() < MAX_OBJECTIONS
            && self.budget.affords(budget::of_value(value))
        {
            self.keep(Some(reason), value, message.as_ref());
        }
    }

    pub(super) fn warn(&mut self, message: &str) {
        // Warnings must leave room for faults.
        if self.objections.len() < MAX_OBJECTIONS / 2 {
            self.keep(None, &Value::Null, message);
        }
    }

    /// Blames `value` if the budget has just run out. Every walk ends with this, or its rest would pass unchecked.
    pub(super) fn mind_budget(&mut self, value: &Value) {
        if self.budget.is_spent() && !std::mem::replace(&mut self.has_reported_budget, true) {
            let message = match capstan_limits::check() {
                Err(exceeded) => format!("cannot be checked: {exceeded}"),
                Ok(()) => format!(
                    "checking the variables takes over {MAX_STEPS} steps: use smaller values or simpler rules"
                ),
            };
            self.keep(Some(RefusalReason::FieldValueInvalid), value, &message);
        }
    }

    fn keep(&mut self, reason: Option<RefusalReason>, value: &Value, message: &str) {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        let fault = Fault { path: self.path.clone(), message: one_line(message, MAX_MESSAGE_BYTES) };
        self.objections.push(Objection { fault, reason, evidence: hasher.finish() });
    }
}

fn one_line(text: &str, max_bytes: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(max_bytes));
    kept.replace(char::is_control, " ") + if rest.is_empty() { "" } else { "..." }
}
