//! Collects the faults and warnings about an object, and turns them into an admission response.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use capstan_api::Kind;
use capstan_api::variable::RefusalReason;
use capstan_fleet::Problem;
use capstan_topology::variables::{Fault, VariableFinding};
use serde_json::{Value, json};

use super::field::Field;

const MAX_LISTED: usize = 20;

#[derive(Default)]
pub(super) struct Findings(Vec<Finding>);

struct Finding {
    /// The `reason` of the Kubernetes StatusCause. `None` for a warning.
    cause: Option<&'static str>,
    path: String,
    message: String,
    /// A hash that is equal for the same fault in two objects, even if the field has moved within a list.
    identity: u64,
}

impl Findings {
    /// Records that the field's value is invalid. Every message says how to fix the fault, and none quotes a value that
    /// could be a secret.
    pub(super) fn invalid(&mut self, field: &Field, message: impl Into<String>) {
        self.add(Some("FieldValueInvalid"), field, field.value, message.into());
    }

    /// Records a fault that does not depend on the field's value. If the stored object already has this fault, the
    /// value can still be edited.
    pub(super) fn forbidden(&mut self, field: &Field, message: impl Into<String>) {
        self.add(Some("FieldValueForbidden"), field, &Value::Null, message.into());
    }

    pub(super) fn required(&mut self, field: &Field, message: impl Into<String>) {
        self.add(Some("FieldValueRequired"), field, &Value::Null, message.into());
    }

    pub(super) fn warn(&mut self, field: &Field, message: impl Into<String>) {
        self.add(None, field, field.value, message.into());
    }

    fn add(&mut self, cause: Option<&'static str>, field: &Field, value: &Value, message: String) {
        let mut hasher = DefaultHasher::new();
        (field.path_names(), value, &message).hash(&mut hasher);
        self.0.push(Finding { cause, path: field.path(), message, identity: hasher.finish() });
    }

    /// Adds the findings about variables. Their paths have names in place of most list indexes.
    pub(super) fn add_variable_findings(&mut self, variable_findings: Vec<VariableFinding>) {
        for VariableFinding { fault: Fault { path, message }, reason, value_hash } in variable_findings {
            let cause = reason.map(|reason| match reason {
                RefusalReason::FieldValueForbidden => "FieldValueForbidden",
                RefusalReason::FieldValueRequired => "FieldValueRequired",
                RefusalReason::FieldValueDuplicate => "FieldValueDuplicate",
                RefusalReason::FieldValueInvalid | RefusalReason::Other(_) => "FieldValueInvalid",
            });
            let mut hasher = DefaultHasher::new();
            (&path, value_hash, &message).hash(&mut hasher);
            self.0.push(Finding { cause, path, message, identity: hasher.finish() });
        }
    }

    /// Leaves out a problem with a field that has a more exact finding already.
    pub(super) fn add_problems(&mut self, problems: Vec<Problem>) {
        for Problem { path, message } in problems {
            if self.0.iter().all(|known| !known.path.starts_with(&path)) {
                let mut hasher = DefaultHasher::new();
                (&path, &message).hash(&mut hasher);
                self.0.push(Finding {
                    cause: Some("FieldValueInvalid"),
                    path,
                    message,
                    identity: hasher.finish(),
                });
            }
        }
    }

    pub(super) fn append(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(Finding::line)
    }

    /// Drops the faults that the stored object has too, which Kubernetes calls ratcheting. Refusing them would block
    /// every write to the object, even the removal of a finalizer.
    pub(super) fn drop_preexisting(&mut self, known: &Self) {
        let mut allowances: HashMap<u64, usize> = HashMap::new();
        for finding in &known.0 {
            *allowances.entry(finding.identity).or_default() += 1;
        }
        self.0.retain(|finding| match allowances.get_mut(&finding.identity) {
            Some(left @ 1..) => {
                *left -= 1;
                false
            }
            _ => true,
        });
    }

    pub(super) fn response(&self, kind: &Kind, name: &str) -> Value {
        let (faults, warnings): (Vec<&Finding>, Vec<&Finding>) =
            self.0.iter().partition(|finding| finding.cause.is_some());
        let mut response = json!({"allowed": faults.is_empty()});
        if !warnings.is_empty() {
            response["warnings"] = warnings.iter().take(MAX_LISTED).map(|warning| warning.line()).collect();
        }
        if !faults.is_empty() {
            response["status"] = refusal(kind, name, &faults);
        }
        response
    }
}

impl Finding {
    fn line(&self) -> String {
        format!("{}: {}", self.path, self.message)
    }
}

/// The Status of a refusal. It lists the faults twice, because kubectl prints the causes and most other clients print
/// the message.
fn refusal(kind: &Kind, name: &str, faults: &[&Finding]) -> Value {
    let (listed, unlisted) = faults.split_at(faults.len().min(MAX_LISTED));
    let mut lines: Vec<String> = listed.iter().map(|fault| fault.line()).collect();
    let cause =
        |fault: &Finding| json!({"reason": fault.cause, "field": fault.path, "message": fault.message});
    let mut causes: Vec<Value> = listed.iter().map(|fault| cause(fault)).collect();
    if let Some(next) = unlisted.first() {
        let message = format!("problems that are not listed, from here on: {}", unlisted.len());
        lines.push(format!("{}: {message}", next.path));
        causes.push(json!({"reason": next.cause, "field": next.path, "message": message}));
    }
    json!({
        "status": "Failure",
        "code": 422,
        "reason": "Invalid",
        "message": format!("{}.{} {name:?} is invalid: {}", kind.name, kind.group, lines.join("; ")),
        "details": {"group": kind.group, "kind": kind.name, "name": name, "causes": causes},
    })
}
