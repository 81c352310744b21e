//! Sprig's list functions. A function and its `must` variant share their code, as they differ only in how Go reports an
//! error.

use super::call::Parameter::{Any, Int};
use super::call::{Call, Function, fixed, variadic};
use super::compare::deep_equal;
use super::convert::{to_int, to_strings};
use crate::Result;
use crate::value::{ListOf, Value};

pub const FUNCTIONS: &[Function] = &[
    variadic("list", &[Any], |call| Ok(list(call.rest(0).to_vec()))),
    variadic("tuple", &[Any], |call| Ok(list(call.rest(0).to_vec()))),
    variadic("concat", &[Any], concat),
    fixed("sortAlpha", &[Any], sort),
    fixed("append", &[Any, Any], append),
    fixed("mustAppend", &[Any, Any], append),
    fixed("push", &[Any, Any], append),
    fixed("mustPush", &[Any, Any], append),
    fixed("prepend", &[Any, Any], prepend),
    fixed("mustPrepend", &[Any, Any], prepend),
    fixed("first", &[Any], first),
    fixed("mustFirst", &[Any], first),
    fixed("last", &[Any], last),
    fixed("mustLast", &[Any], last),
    fixed("rest", &[Any], rest),
    fixed("mustRest", &[Any], rest),
    fixed("initial", &[Any], initial),
    fixed("mustInitial", &[Any], initial),
    fixed("reverse", &[Any], reverse),
    fixed("mustReverse", &[Any], reverse),
    fixed("compact", &[Any], compact),
    fixed("mustCompact", &[Any], compact),
    fixed("uniq", &[Any], unique),
    fixed("mustUniq", &[Any], unique),
    variadic("without", &[Any, Any], without),
    variadic("mustWithout", &[Any, Any], without),
    fixed("has", &[Any, Any], has),
    fixed("mustHas", &[Any, Any], has),
    variadic("slice", &[Any, Any], slice),
    variadic("mustSlice", &[Any, Any], slice),
    fixed("chunk", &[Int, Any], chunk),
    fixed("mustChunk", &[Int, Any], chunk),
];

fn list(items: Vec<Value>) -> Value {
    Value::list(ListOf::Any, items)
}

fn concat(call: &Call) -> Result<Value> {
    let lists: Vec<Vec<Value>> = (0..call.arguments.len()).map(|at| call.items(at)).collect::<Result<_>>()?;
    let items = lists.concat();
    Ok(if items.is_empty() { Value::nil_list(ListOf::Any) } else { list(items) })
}

fn sort(call: &Call) -> Result<Value> {
    let Value::List(unsorted) = call.any(0) else { return Ok(Value::strings([call.plain(call.any(0))?])) };
    let mut sorted = to_strings(call, 0)?;
    sorted.sort_unstable();
    if unsorted.of != ListOf::Strings {
        return Ok(Value::strings(sorted));
    }
    // Sprig sorts a `[]string` in place, so every variable that refers to the list sees the new order.
    unsorted.items.replace(sorted.into_iter().map(Value::string).collect());
    Ok(call.any(0).clone())
}

fn append(call: &Call) -> Result<Value> {
    Ok(list([&call.items(0)?, call.rest(1)].concat()))
}

fn prepend(call: &Call) -> Result<Value> {
    Ok(list([call.rest(1), &call.items(0)?].concat()))
}

fn first(call: &Call) -> Result<Value> {
    Ok(call.items(0)?.into_iter().next().unwrap_or(Value::Nil))
}

fn last(call: &Call) -> Result<Value> {
    Ok(call.items(0)?.pop().unwrap_or(Value::Nil))
}

fn rest(call: &Call) -> Result<Value> {
    Ok(call.items(0)?.split_first().map_or(Value::nil_list(ListOf::Any), |(_, rest)| list(rest.to_vec())))
}

fn initial(call: &Call) -> Result<Value> {
    Ok(call.items(0)?.split_last().map_or(Value::nil_list(ListOf::Any), |(_, rest)| list(rest.to_vec())))
}

fn reverse(call: &Call) -> Result<Value> {
    Ok(list(call.items(0)?.into_iter().rev().collect()))
}

fn compact(call: &Call) -> Result<Value> {
    Ok(list(call.items(0)?.into_iter().filter(Value::is_true).collect()))
}

fn contains(call: &Call, items: &[Value], wanted: &Value) -> Result<bool> {
    for item in items {
        if deep_equal(item, wanted, call.budget, 0)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn unique(call: &Call) -> Result<Value> {
    let mut kept = Vec::new();
    for item in call.items(0)? {
        if !contains(call, &kept, &item)? {
            kept.push(item);
        }
    }
    Ok(list(kept))
}

fn without(call: &Call) -> Result<Value> {
    let mut kept = Vec::new();
    for item in call.items(0)? {
        if !contains(call, call.rest(1), &item)? {
            kept.push(item);
        }
    }
    Ok(list(kept))
}

fn has(call: &Call) -> Result<Value> {
    Ok(Value::Bool(!call.any(1).is_nil() && contains(call, &call.items(1)?, call.any(0))?))
}

fn slice(call: &Call) -> Result<Value> {
    let items = call.items(0)?;
    let (Value::List(whole), false) = (call.any(0), items.is_empty()) else { return Ok(Value::Nil) };
    let end = if call.arguments.len() > 2 { to_int(call, 2)? } else { items.len() as i64 };
    let bounds = usize::try_from(to_int(call, 1)?).ok().zip(usize::try_from(end).ok());
    let part = bounds.and_then(|(start, end)| items.get(start..end)).ok_or("the bounds are out of range")?;
    Ok(Value::list(whole.of, part.to_vec()))
}

fn chunk(call: &Call) -> Result<Value> {
    let size =
        usize::try_from(call.int(0)?).ok().filter(|size| *size > 0).ok_or("the size must be positive")?;
    Ok(Value::list(ListOf::Lists, call.items(1)?.chunks(size).map(|chunk| list(chunk.to_vec())).collect()))
}
