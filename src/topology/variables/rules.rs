//! Evaluates the CEL rules under `x-kubernetes-validations`.

use capstan_api::variable::ValidationRule;
use capstan_limits::Budget;
use serde::Deserialize;
use serde_json::Value;

use super::cel::{BoundValue, Engine};
use super::report::Report;
use super::{field_schema, items};

pub(super) const KEYWORD: &str = "x-kubernetes-validations";

/// The CEL parser recurses once for each operator, before any of Capstan's limits applies. Only the part of the stack
/// that is used takes memory.
const STACK_BYTES: usize = 256 << 20;

/// Whether the schema has a CEL rule at any depth.
pub(super) fn has_cel_rules(schema: &Value) -> bool {
    let mut properties = schema["properties"].as_object().into_iter().flat_map(|all| all.values());
    schema.is_object()
        && (!items(&schema[KEYWORD]).is_empty()
            || properties.any(has_cel_rules)
            || has_cel_rules(&schema["items"])
            || has_cel_rules(&schema["additionalProperties"]))
}

/// If there are CEL rules, runs `work` on a thread with a large stack. The async tasks of the calling thread move to
/// another thread in the meantime.
pub(super) fn with_large_stack<T: Send>(has_rules: bool, work: impl Fn() -> T + Sync) -> T {
    if !has_rules {
        return work();
    }
    let budget = Budget::current();
    let within_budget = || match &budget {
        Some(budget) => budget.sync_scope(&work),
        None => work(),
    };
    capstan_limits::blocking(|| {
        std::thread::scope(|scope| {
            match std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, within_budget) {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(error) => {
                    std::panic::resume_unwind(Box::new(format!("no thread for the rules: {error}")))
                }
            }
        })
    })
}

pub(super) fn check(value: &Value, previous: Option<&Value>, schema: &Value, report: &mut Report) {
    if value.is_null() || !schema.is_object() || report.budget.is_spent() {
        return;
    }
    let rules = items(&schema[KEYWORD]);
    if !rules.is_empty() {
        let engine = report.engine();
        let Some(bound) = engine.bind(value, previous, schema) else { return };
        for rule in rules {
            match ValidationRule::deserialize(rule) {
                Ok(rule) => apply(&rule, &engine, &bound, value, report),
                Err(_) => report.invalid(value, "has a rule that cannot be read: correct the class"),
            }
        }
    }
    for (name, field) in value.as_object().into_iter().flatten() {
        let Some(inner) = field_schema(schema, name) else { continue };
        let previous = previous.and_then(|previous| previous.get(name));
        report.at_member(schema, name, |report| check(field, previous, inner, report));
    }
    // A variable's lists have no keys, so an item cannot be matched with a previous one and gets no `oldSelf`.
    for (index, item) in items(value).iter().enumerate() {
        report.at_key(index, |report| check(item, None, &schema["items"], report));
    }
}

fn apply(rule: &ValidationRule, engine: &Engine, bound: &BoundValue, value: &Value, report: &mut Report) {
    let source = rule.rule.trim();
    let program = match engine.compile(source) {
        Ok(program) if program.uses_previous && !bound.has_previous => return,
        Ok(program) => program,
        Err(problem) => {
            return report.invalid(value, format!("has a rule that {problem}: correct the class"));
        }
    };
    match bound.satisfies(&program) {
        Ok(true) => {}
        Ok(false) => {
            let computed =
                rule.message_expression.as_ref().and_then(|it| bound.text(&*engine.compile(it).ok()?));
            let message = (computed.into_iter().chain(rule.message.clone()))
                .find(|message| !message.trim().is_empty())
                .unwrap_or_else(|| format!("must satisfy {source}"));
            report.at(rule.field_path.as_deref().unwrap_or_default(), |report| {
                report.reject(rule.reason.clone().unwrap_or_default(), value, message.trim());
            });
        }
        Err(problem) => {
            report.invalid(value, format!("cannot be checked, as {problem} in the rule {source}"))
        }
    }
}
