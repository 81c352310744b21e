//! Sprig's dict functions. `set`, `unset` and the merges change their first argument in place, so every variable that
//! refers to that dict sees the change.

use std::collections::BTreeMap;

use super::call::Parameter::{Any, Dict, Text};
use super::call::{Call, Function, fixed, variadic};
use crate::Result;
use crate::bounds::Budget;
use crate::value::{Bytes, ListOf, Map, MapOf, Value};

pub const FUNCTIONS: &[Function] = &[
    variadic("dict", &[Any], |call| {
        let entry = |pair: &[Value]| -> Result<(Bytes, Value)> {
            Ok((call.plain(&pair[0])?.into(), pair.get(1).cloned().unwrap_or(Value::string(""))))
        };
        Ok(Value::map(MapOf::Any, call.rest(0).chunks(2).map(entry).collect::<Result<_>>()?))
    }),
    fixed("get", &[Dict, Text], |call| Ok(call.dict(0)?.get(call.bytes(1)?).unwrap_or(Value::string("")))),
    fixed("hasKey", &[Dict, Text], |call| Ok(Value::Bool(call.dict(0)?.get(call.bytes(1)?).is_some()))),
    fixed("set", &[Dict, Text, Any], |call| {
        call.dict(0)?.insert(call.bytes(1)?.clone(), call.any(2).clone(), call.budget)?;
        Ok(call.any(0).clone())
    }),
    fixed("unset", &[Dict, Text], |call| {
        call.dict(0)?.entries.borrow_mut().remove(call.bytes(1)?);
        Ok(call.any(0).clone())
    }),
    variadic("pluck", &[Text, Dict], |call| {
        let mut found = Vec::new();
        for position in 1..call.arguments.len() {
            found.extend(call.dict(position)?.get(call.bytes(0)?));
        }
        Ok(Value::list(ListOf::Any, found))
    }),
    variadic("keys", &[Dict], |call| {
        let mut keys = Vec::new();
        for position in 0..call.arguments.len() {
            keys.extend(call.dict(position)?.snapshot(call.budget)?.into_iter().map(|(key, _)| key));
        }
        Ok(Value::strings(keys))
    }),
    fixed("values", &[Dict], |call| {
        let entries = call.dict(0)?.snapshot(call.budget)?;
        Ok(Value::list(ListOf::Any, entries.into_iter().map(|(_, value)| value).collect()))
    }),
    variadic("pick", &[Dict, Text], |call| {
        let mut picked = BTreeMap::new();
        for position in 1..call.arguments.len() {
            let key = call.bytes(position)?;
            picked.extend(call.dict(0)?.get(key).map(|value| (key.clone(), value)));
        }
        Ok(Value::map(MapOf::Any, picked))
    }),
    variadic("omit", &[Dict, Text], |call| {
        let mut kept = BTreeMap::from_iter(call.dict(0)?.snapshot(call.budget)?);
        for position in 1..call.arguments.len() {
            kept.remove(call.bytes(position)?);
        }
        Ok(Value::map(MapOf::Any, kept))
    }),
    variadic("dig", &[Any], dig),
    variadic("merge", &[Dict, Dict], |call| merge_all(call, false)),
    variadic("mustMerge", &[Dict, Dict], |call| merge_all(call, false)),
    variadic("mergeOverwrite", &[Dict, Dict], |call| merge_all(call, true)),
    variadic("mustMergeOverwrite", &[Dict, Dict], |call| merge_all(call, true)),
    fixed("deepCopy", &[Any], deep_copy),
    fixed("mustDeepCopy", &[Any], deep_copy),
];

fn dig(call: &Call) -> Result<Value> {
    let [_, .., default, root] = call.rest(0) else { return Err("wants keys, a default and a dict".into()) };
    let keys: Vec<&Bytes> = (0..call.arguments.len() - 2).map(|at| call.bytes(at)).collect::<Result<_>>()?;
    let mut found = root.clone();
    for key in keys {
        let next = match &found {
            Value::Map(map) if map.of == MapOf::Any => map.get(key),
            other => return Err(format!("cannot look into {}", other.type_name())),
        };
        let Some(next) = next else { return Ok(default.clone()) };
        found = next;
    }
    Ok(found)
}

fn merge_all(call: &Call, overwrites: bool) -> Result<Value> {
    let mut merged = call.any(0).clone();
    for position in 1..call.arguments.len() {
        let source = call.dict(position)?;
        if !source.is_nil && matches!(&merged, Value::Map(target) if target.is_nil) {
            merged = Value::map(MapOf::Any, BTreeMap::new());
        }
        if let Value::Map(target) = &merged {
            merge(target, source, overwrites, call.budget, 0)?;
        }
    }
    Ok(merged)
}

/// Merges `source` into `target`. Unless `overwrites` is set, only empty values are replaced. `false` and `0` count as
/// empty.
fn merge(target: &Map, source: &Map, overwrites: bool, budget: &Budget, depth: usize) -> Result<()> {
    budget.visit(depth)?;
    for (key, new) in source.snapshot(budget)? {
        let old = target.get(&key).unwrap_or(Value::Nil);
        let replaces = match (&old, &new) {
            (Value::Map(old), Value::Map(_)) if old.is_nil => true,
            (Value::Map(old), Value::Map(new)) if old.of == new.of => {
                merge(old, new, overwrites, budget, depth + 1)?;
                old.entries.borrow().is_empty()
            }
            (Value::Nil, _) => overwrites || !new.is_nil(),
            // Here sprig merges across types, or field by field.
            (Value::Map(_) | Value::Version(_), Value::Map(_))
            | (_, Value::Version(_) | Value::Struct(_))
            | (Value::Struct(_), _) => {
                return Err(format!("merging {} into {} is not supported", new.type_name(), old.type_name()));
            }
            _ => overwrites || !old.is_true() && !new.is_nil(),
        };
        if replaces {
            target.insert(key, new, budget)?;
        }
    }
    Ok(())
}

fn deep_copy(call: &Call) -> Result<Value> {
    if call.any(0).is_nil() { Err("cannot copy nil".into()) } else { copy(call.any(0), call.budget, 0) }
}

fn copy(value: &Value, budget: &Budget, depth: usize) -> Result<Value> {
    budget.visit(depth)?;
    let child = |value: &Value| copy(value, budget, depth + 1);
    match value {
        Value::List(list) if !list.is_nil => {
            Ok(Value::list(list.of, list.items.borrow().iter().map(child).collect::<Result<_>>()?))
        }
        Value::Map(map) if !map.is_nil => {
            budget.spend(Map::STEPS)?;
            let entries = map.snapshot(budget)?.into_iter().map(|(key, value)| Ok((key, child(&value)?)));
            Ok(Value::map(map.of, entries.collect::<Result<_>>()?))
        }
        // In Go, the copy of a version loses all of its fields.
        Value::Version(_) => Err("copying a version is not supported".into()),
        _ => Ok(value.clone()),
    }
}
