//! The functions that a CEL rule can call. Most come from kube-cel. This file adds those that kube-cel lacks, and
//! replaces those that behave differently in Kubernetes.

use std::sync::Arc;

use kube_cel::KubeCelExt;
use kube_cel::cel::extractors::{Arguments, This};
use kube_cel::cel::objects::OptionalValue;
use kube_cel::cel::{Context, ExecutionError, ResolveResult, Value};
use regex_automata::meta::Regex;

use super::meter::pay;
use crate::variables::budget::StepBudget;
use crate::variables::pattern::{self, Patterns};

/// The type names that `type(x)` can be compared with.
pub(super) const TYPES: [&str; 9] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"];

pub(super) const OPTIONAL_UNLESS_NULL: &str = "@optional";

type Text = Arc<String>;

pub(super) fn context(budget: &Arc<StepBudget>, patterns: &Arc<Patterns>) -> Context<'static> {
    let mut context = Context::default().with_all();
    for name in TYPES {
        context.add_variable_from_value(name, type_named(name));
    }
    context.add_function("type", type_of);
    context.add_function("dyn", |value: Value| -> ResolveResult { Ok(value) });
    context.add_function(OPTIONAL_UNLESS_NULL, |value: Value| -> ResolveResult {
        let optional = if value == Value::Null { OptionalValue::none() } else { OptionalValue::of(value) };
        Ok(Value::Opaque(Arc::new(optional)))
    });
    context.add_function("bool", to_bool);
    context.add_function("size", size);

    let patterns = Arc::new(Searches { budget: budget.clone(), patterns: patterns.clone() });
    let shared = patterns.clone();
    context.add_function("matches", move |This(text): This<Text>, source: Text| -> ResolveResult {
        Ok(shared.prepare(&source, &text)?.is_match(text.as_str()).into())
    });
    let shared = patterns.clone();
    context.add_function("find", move |This(text): This<Text>, source: Text| -> ResolveResult {
        Ok(shared
            .prepare(&source, &text)?
            .find(text.as_str())
            .map_or("", |found| &text[found.range()])
            .into())
    });
    context.add_function("findAll", move |This(text): This<Text>, Arguments(rest): Arguments| {
        patterns.find_all(&text, &rest)
    });
    context
}

/// Runs regular expressions for the CEL functions, and counts their work in the budget.
struct Searches {
    budget: Arc<StepBudget>,
    patterns: Arc<Patterns>,
}

impl Searches {
    /// Compiles the pattern, and spends the steps for one search of `text`.
    fn prepare(&self, source: &Text, text: &str) -> Result<Arc<Regex>, ExecutionError> {
        let compiled = self.patterns.compile(source, &self.budget);
        let regex = compiled.map_err(|problem| ExecutionError::function_error("matches", problem))?;
        pay(&self.budget, pattern::steps_to_search(&regex, text.len()))?;
        Ok(regex)
    }

    fn find_all(&self, text: &str, arguments: &[Value]) -> ResolveResult {
        let (source, limit) = match arguments {
            [Value::String(source)] => (source, usize::MAX),
            [Value::String(source), Value::Int(limit)] => {
                (source, usize::try_from(*limit).unwrap_or(usize::MAX))
            }
            _ => return Err(ExecutionError::NoSuchOverload),
        };
        let mut all: Vec<Value> = Vec::new();
        let regex = self.prepare(source, text)?;
        for found in regex.find_iter(text).take(limit) {
            // Each further search may read to the end of the text.
            pay(&self.budget, pattern::steps_to_search(&regex, text.len() - found.start()))?;
            all.push(text[found.range()].into());
        }
        Ok(Value::List(all.into()))
    }
}

/// The interpreter has no type values. A type is represented by a string that no variable contains by accident.
fn type_named(name: &str) -> Value {
    format!("\0type {name}").into()
}

fn type_of(value: Value) -> ResolveResult {
    Ok(type_named(match value {
        Value::Bool(_) => "bool",
        Value::Bytes(_) => "bytes",
        Value::Float(_) => "double",
        Value::Int(_) => "int",
        Value::List(_) => "list",
        Value::Map(_) => "map",
        Value::Null => "null_type",
        Value::String(_) => "string",
        Value::UInt(_) => "uint",
        Value::Duration(_) => "duration",
        Value::Timestamp(_) => "timestamp",
        _ => "other",
    }))
}

fn to_bool(value: Value) -> ResolveResult {
    match &value {
        Value::Bool(_) => Ok(value),
        Value::String(text) if ["1", "t", "true", "True", "TRUE"].contains(&text.as_str()) => Ok(true.into()),
        Value::String(text) if ["0", "f", "false", "False", "FALSE"].contains(&text.as_str()) => {
            Ok(false.into())
        }
        _ => Err(ExecutionError::NoSuchOverload),
    }
}

/// As in Kubernetes, a string's size is its number of characters.
fn size(This(value): This<Value>) -> ResolveResult {
    let size = match value {
        Value::String(text) => text.chars().count(),
        Value::Bytes(bytes) => bytes.len(),
        Value::List(items) => items.len(),
        Value::Map(map) => map.map.len(),
        _ => return Err(ExecutionError::NoSuchOverload),
    };
    Ok(Value::Int(size as i64))
}
