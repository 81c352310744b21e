//! Makes an expression pay for its work as it runs, and stop when the budget is spent.
//!
//! Each result costs its size. That bounds loops, and any operation whose work is in proportion to its operands.
//! The few functions that can do more than that pay before they start.

use std::sync::Arc;

use kube_cel::cel::common::ast::{Expr, operators};
use kube_cel::cel::objects::{Key, OptionalValue};
use kube_cel::cel::{Context, ExecutionError, FunctionContext, IdedExpr, ResolveResult, Value};

use super::syntax::{call, node, operands};
use crate::variables::budget::{self, Budget};

// No rule can spell these names.
const PAY: &str = "@pay";
const PREPAY: &str = "@prepay";

const STEPS_PER_OPERATION: u64 = 5;
const PREPAID: [&str; 10] = [
    "distinct",
    "format",
    "indexOf",
    "join",
    "lastIndexOf",
    "lists.range",
    "replace",
    "sets.contains",
    "sets.equivalent",
    "sets.intersects",
];

pub(super) fn instrument(mut place: IdedExpr) -> IdedExpr {
    let (takes_part, is_prepaid) = match &place.expr {
        Expr::Literal(_) => return place,
        Expr::Select(_) => (true, false),
        Expr::Call(call) => {
            let name = call.func_name.as_str();
            ([operators::INDEX, operators::OPT_INDEX].contains(&name), PREPAID.contains(&name))
        }
        _ => (false, false),
    };
    let mut lifted = Vec::new();
    for (position, operand) in operands(&mut place.expr).into_iter().enumerate() {
        // Taking a part of a variable does not copy the rest.
        if !(takes_part && position == 0 && matches!(operand.expr, Expr::Ident(_))) {
            *operand = instrument(std::mem::take(operand));
        }
        if is_prepaid {
            lifted.push(std::mem::replace(operand, node(Expr::Ident(format!("@{position}")))));
        }
    }
    if is_prepaid {
        place = call(PREPAY, [place].into_iter().chain(lifted).collect());
    }
    call(PAY, vec![place])
}

pub(super) fn install(context: &mut Context, budget: &Arc<Budget>) {
    let account = budget.clone();
    context.add_function(PAY, move |call: &FunctionContext| -> ResolveResult {
        // Also for an operation that fails, since `||` can swallow the failure.
        pay(&account, STEPS_PER_OPERATION)?;
        let result = call.ptx.resolve(call.args.first().ok_or(ExecutionError::NoSuchOverload)?)?;
        pay(&account, size(&result))?;
        Ok(result)
    });
    let account = budget.clone();
    context.add_function(PREPAY, move |call: &FunctionContext| -> ResolveResult {
        let Some((inner @ IdedExpr { expr: Expr::Call(function), .. }, operands)) = call.args.split_first()
        else {
            return Err(ExecutionError::NoSuchOverload);
        };
        let values: Vec<Value> = operands.iter().map(|it| call.ptx.resolve(it)).collect::<Result<_, _>>()?;
        pay(&account, worst_case(&function.func_name, &values))?;
        let mut scope = call.ptx.new_inner_scope();
        for (position, value) in values.into_iter().enumerate() {
            scope.add_variable_from_value(format!("@{position}"), value);
        }
        scope.resolve(inner)
    });
}

pub(super) fn pay(budget: &Budget, steps: u64) -> Result<(), ExecutionError> {
    budget.affords(steps).then_some(()).ok_or_else(|| ExecutionError::function_error(PAY, "over budget"))
}

fn worst_case(function: &str, operands: &[Value]) -> u64 {
    /// A precision, as in `%.9f`, can ask for 65,535 digits.
    const STEPS_PER_PRECISION: u64 = 4096;
    match (function, operands) {
        ("lists.range", [Value::Int(length), ..]) => length.unsigned_abs(),
        ("format", [Value::String(text), ..]) => text.matches("%.").count() as u64 * STEPS_PER_PRECISION,
        ("replace", [Value::String(text), Value::String(old), new, ..]) => {
            (text.matches(old.as_str()).count() as u64).saturating_mul(size(new))
        }
        (_, [only]) if function == "distinct" => size(only).saturating_pow(2),
        (_, [first, second, ..]) => size(first).saturating_mul(size(second)),
        _ => 0,
    }
}

fn size(value: &Value) -> u64 {
    let key_size = |key: &Key| if let Key::String(text) = key { budget::of_bytes(text.len()) } else { 1 };
    match value {
        Value::String(text) => budget::of_bytes(text.len()),
        Value::Bytes(bytes) => budget::of_bytes(bytes.len()),
        Value::List(items) => 1 + items.iter().map(size).sum::<u64>(),
        Value::Map(map) => 1 + map.map.iter().map(|(key, entry)| key_size(key) + size(entry)).sum::<u64>(),
        Value::Opaque(inner) => {
            1 + inner.downcast_ref::<OptionalValue>().and_then(OptionalValue::value).map_or(0, size)
        }
        _ => 1,
    }
}
