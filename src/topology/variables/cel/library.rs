//! The functions that a rule can call: kube-cel's, and those that it lacks or that differ from Kubernetes'.

use std::collections::HashSet;
use std::sync::Arc;

use kube_cel::KubeCelExt;
use kube_cel::cel::extractors::{Arguments, This};
use kube_cel::cel::{Context, ExecutionError, ResolveResult, Value};
use parking_lot::Mutex;
use regex::Regex;

use super::meter::pay;
use crate::topology::variables::budget::{self, Budget};
use crate::topology::variables::pattern;

/// What `type(x)` is compared with.
pub(super) const TYPES: [&str; 9] =
    ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "uint"];

const STEPS_PER_PATTERN: u64 = 5000;

type Text = Arc<String>;

pub(super) fn context(budget: &Arc<Budget>) -> Context<'static> {
    let mut context = Context::default().with_all();
    for name in TYPES {
        context.add_variable_from_value(name, type_named(name));
    }
    context.add_function("type", type_of);
    context.add_function("dyn", |value: Value| -> ResolveResult { Ok(value) });
    context.add_function("bool", to_bool);
    context.add_function("size", size);

    let patterns = Arc::new(Patterns { budget: budget.clone(), paid_for: Mutex::default() });
    let shared = patterns.clone();
    context.add_function("matches", move |This(text): This<Text>, source: Text| -> ResolveResult {
        Ok(shared.prepare(&source, &text)?.is_match(&text).into())
    });
    let shared = patterns.clone();
    context.add_function("find", move |This(text): This<Text>, source: Text| -> ResolveResult {
        Ok(shared.prepare(&source, &text)?.find(&text).map_or("", |found| found.as_str()).into())
    });
    context.add_function("findAll", move |This(text): This<Text>, Arguments(rest): Arguments| {
        patterns.find_all(&text, &rest)
    });
    context
}

struct Patterns {
    budget: Arc<Budget>,
    paid_for: Mutex<HashSet<Text>>,
}

impl Patterns {
    fn prepare(&self, source: &Text, text: &str) -> Result<Arc<Regex>, ExecutionError> {
        if self.paid_for.lock().insert(source.clone()) {
            pay(&self.budget, STEPS_PER_PATTERN + source.len() as u64)?;
        }
        pay(&self.budget, budget::of_bytes(text.len()).saturating_mul(source.len() as u64))?;
        pattern::compile(source).map_err(|problem| ExecutionError::function_error("matches", problem))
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
        for found in self.prepare(source, text)?.find_iter(text).take(limit) {
            // Each search may read to the end.
            pay(&self.budget, budget::of_bytes(text.len() - found.start()))?;
            all.push(found.as_str().into());
        }
        Ok(Value::List(all.into()))
    }
}

/// The interpreter has no values for types, so a text that no variable holds by chance stands in.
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

/// That of a string is in characters.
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
