//! Collects faults and warnings while a value or a schema is checked. It also tracks the current path and the step
//! budget.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use capstan_api::variable::RefusalReason;
use capstan_limits::weight;
use serde_json::Value;

use super::Fault;
use super::budget::{self, MAX_STEPS, StepBudget};
use super::cel::Engine;
use super::pattern::Patterns;

const MAX_FINDINGS: usize = 100;
const MAX_NAME_BYTES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 1000;

/// A fault or a warning about a variable or its definition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VariableFinding {
    pub fault: Fault,
    /// `None` for a warning. Only definitions get warnings.
    pub reason: Option<RefusalReason>,
    /// A hash of the invalid value. It distinguishes a fault that the stored object already has from a new one at the
    /// same path.
    pub value_hash: u64,
}

#[derive(Default)]
pub(super) struct Report {
    pub budget: Arc<StepBudget>,
    pub patterns: Arc<Patterns>,
    engine: Option<Arc<Engine>>,
    path: String,
    findings: Vec<VariableFinding>,
    /// The number of faults, including those that were not recorded.
    faults: usize,
    /// While this is set, faults are counted but not recorded. See [`Self::would_pass`].
    is_trial: bool,
    has_reported_budget: bool,
}

impl Report {
    pub(super) fn finish(self) -> Vec<VariableFinding> {
        self.findings
    }

    pub(super) fn engine(&mut self) -> Arc<Engine> {
        self.engine.get_or_insert_with(|| Arc::new(Engine::new(&self.budget, &self.patterns))).clone()
    }

    /// Charges the copying of the schemas to the limits of the whole reconcile or webhook request, but not to the step
    /// budget. If those limits are exceeded, the step budget is marked as spent, which stops the check.
    pub(super) fn charge_for_copies<'a>(&self, schemas: impl IntoIterator<Item = &'a Value>) {
        if capstan_limits::spend_on_copy(schemas.into_iter().map(weight::of_value).sum()).is_err() {
            _ = self.budget.try_spend(u64::MAX);
        }
    }

    /// Runs `walk` with `step` appended to the current path.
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

    /// Like [`Self::at`], for a map's key or a position in a list.
    pub(super) fn at_key<T>(&mut self, key: impl ToString, walk: impl FnOnce(&mut Self) -> T) -> T {
        self.at(&format!("[{}]", one_line(&key.to_string(), MAX_NAME_BYTES)), walk)
    }

    /// Like [`Self::at`], for `name` as a map key or as a field, whichever the parent's schema makes it.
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

    /// Like [`Self::passes`], but the faults are discarded.
    pub(super) fn would_pass(&mut self, walk: impl FnOnce(&mut Self)) -> bool {
        let before = (self.faults, std::mem::replace(&mut self.is_trial, true));
        let passes = self.passes(walk);
        (self.faults, self.is_trial) = before;
        passes
    }

    /// Records the faults that `walk` finds, but they do not count against [`Self::passes`].
    pub(super) fn aside(&mut self, walk: impl FnOnce(&mut Self)) {
        let before = self.faults;
        walk(self);
        self.faults = before;
    }

    /// Records a fault in `value`. The message must not quote the value, which may be a secret.
    pub(super) fn invalid(&mut self, value: &Value, message: impl AsRef<str>) {
        self.reject(RefusalReason::FieldValueInvalid, value, message);
    }

    pub(super) fn reject(&mut self, reason: RefusalReason, value: &Value, message: impl AsRef<str>) {
        self.faults += 1;
        // A fault that is found after the budget is spent is not recorded, because the check may just have been cut
        // short.
        if !self.is_trial
            && self.findings.len() < MAX_FINDINGS
            && self.budget.try_spend(budget::of_value(value))
        {
            self.record(Some(reason), value, message.as_ref());
        }
    }

    pub(super) fn warn(&mut self, message: &str) {
        // Warnings must leave room for faults.
        if self.findings.len() < MAX_FINDINGS / 2 {
            self.record(None, &Value::Null, message);
        }
    }

    /// Records a fault in `value` if the budget is spent and that is not reported yet. Every check must end with this
    /// call. Otherwise the part that was skipped for lack of budget would count as valid.
    pub(super) fn report_spent_budget(&mut self, value: &Value) {
        if self.budget.is_spent() && !std::mem::replace(&mut self.has_reported_budget, true) {
            let message = match capstan_limits::check() {
                Err(exceeded) => format!("cannot be checked: {exceeded}"),
                Ok(()) => format!(
                    "checking the variables takes over {MAX_STEPS} steps: use smaller values or simpler rules"
                ),
            };
            self.record(Some(RefusalReason::FieldValueInvalid), value, &message);
        }
    }

    fn record(&mut self, reason: Option<RefusalReason>, value: &Value, message: &str) {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        let fault = Fault { path: self.path.clone(), message: one_line(message, MAX_MESSAGE_BYTES) };
        self.findings.push(VariableFinding { fault, reason, value_hash: hasher.finish() });
    }
}

fn one_line(text: &str, max_bytes: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(max_bytes));
    kept.replace(char::is_control, " ") + if rest.is_empty() { "" } else { "..." }
}
