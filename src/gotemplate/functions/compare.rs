//! Go's comparison functions, and the deep equality that sprig uses.

use std::cmp::Ordering::{self, Equal, Less};
use std::rc::Rc;

use super::call::Parameter::Any;
use super::call::{Call, Function, fixed, variadic};
use crate::Result;
use crate::bounds::Budget;
use crate::value::Value;

// As in Go, `gt` and `ge` are the negations of `le` and `lt`. So both are true if an argument is NaN.
pub const FUNCTIONS: &[Function] = &[
    variadic("eq", &[Any, Any], |call| equals_any(call).map(Value::Bool)),
    fixed("ne", &[Any, Any], |call| Ok(Value::Bool(!equals_any(call)?))),
    fixed("lt", &[Any, Any], |call| Ok(Value::Bool(order(call, 1)? == Some(Less)))),
    fixed("le", &[Any, Any], |call| Ok(Value::Bool(matches!(order(call, 1)?, Some(Less | Equal))))),
    fixed("gt", &[Any, Any], |call| Ok(Value::Bool(!matches!(order(call, 1)?, Some(Less | Equal))))),
    fixed("ge", &[Any, Any], |call| Ok(Value::Bool(order(call, 1)? != Some(Less)))),
];

/// Compares the first argument with the one at position `other`. Returns `None` if either is NaN.
fn order(call: &Call, other: usize) -> Result<Option<Ordering>> {
    match (call.any(0), call.any(other)) {
        (Value::Int(left, _), Value::Int(right, _)) => Ok(Some(left.cmp(right))),
        (Value::Float(left), Value::Float(right)) => Ok(left.partial_cmp(right)),
        (Value::String(left), Value::String(_)) => Ok(Some(left.cmp(call.bytes(other)?))),
        (left, right) => Err(format!("cannot compare {} with {}", left.type_name(), right.type_name())),
    }
}

fn is_nil_of_any_type(value: &Value) -> bool {
    match value {
        Value::List(list) => list.is_nil,
        Value::Map(map) => map.is_nil,
        _ => value.is_nil(),
    }
}

fn equals_any(call: &Call) -> Result<bool> {
    if call.arguments.len() < 2 {
        return Err("there is nothing to compare with".into());
    }
    let left = call.any(0);
    for (position, right) in call.arguments.iter().enumerate().skip(1) {
        let nils = [left, right].map(is_nil_of_any_type);
        let kinds_agree = left.is_nil() || right.is_nil() || left.kind_name() == right.kind_name();
        let is_equal = match (left, right) {
            _ if kinds_agree && nils.contains(&true) => nils == [true; 2],
            (Value::Bool(left), Value::Bool(right)) => left == right,
            (Value::Version(left), Value::Version(right)) if kinds_agree && left.is_pointer => {
                Rc::ptr_eq(left, right)
            }
            (Value::Version(left), Value::Version(right)) if kinds_agree => left == right,
            _ => order(call, position)? == Some(Equal),
        };
        if is_equal {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Go's `reflect.DeepEqual`. Types must match at every level, so the literal `1`, an `int`, differs from a `1` in the
/// data, a `float64`.
pub fn deep_equal(left: &Value, right: &Value, budget: &Budget, depth: usize) -> Result<bool> {
    budget.visit(depth)?;
    let shape = |value: &Value| (value.type_name(), value.length(), is_nil_of_any_type(value));
    if shape(left) != shape(right) {
        return Ok(false);
    }
    let all_equal = |pairs: &mut dyn Iterator<Item = (&Value, &Value)>| {
        let mut results = pairs.map(|(left, right)| deep_equal(left, right, budget, depth + 1));
        results.find(|result| *result != Ok(true)).unwrap_or(Ok(true))
    };
    match (left, right) {
        (Value::Bool(left), Value::Bool(right)) => Ok(left == right),
        (Value::Int(left, _), Value::Int(right, _)) => Ok(left == right),
        (Value::Float(left), Value::Float(right)) => Ok(left == right),
        (Value::String(left), Value::String(right)) => budget.spend_bytes(left.len()).map(|()| left == right),
        (Value::Version(left), Value::Version(right)) => Ok(left == right),
        (Value::Struct(_), _) => Err(format!("comparing a {} is not supported", left.type_name())),
        (Value::List(left), Value::List(right)) => Ok(Rc::ptr_eq(left, right)
            || all_equal(&mut left.items.borrow().iter().zip(&*right.items.borrow()))?),
        (Value::Map(left), Value::Map(right)) if !Rc::ptr_eq(left, right) => {
            let (left, right) = (left.snapshot(budget)?, right.snapshot(budget)?);
            let pairs = left.iter().zip(&right);
            Ok(pairs.clone().all(|(left, right)| left.0 == right.0)
                && all_equal(&mut pairs.map(|(left, right)| (&left.1, &right.1)))?)
        }
        _ => Ok(true),
    }
}
