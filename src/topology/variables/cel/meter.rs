//! Rewrites a CEL expression so that it counts its own steps as it runs, and stops when the budget is spent.
//!
//! Each intermediate result costs its size. That bounds loops, and any operation whose work is proportional to its
//! operands. The few functions that can do more work than that are charged for their worst case before they start.

use std::sync::Arc;

use kube_cel::cel::common::ast::{Expr, operators};
use kube_cel::cel::objects::{Key, OptionalValue};
use kube_cel::cel::{Context, ExecutionError, FunctionContext, IdedExpr, ResolveResult, Value};

use super::syntax::{call, node, operands};
use crate::variables::budget::{self, StepBudget};

// These are not valid CEL identifiers, so a rule cannot call them.
const PAY: &str = "@pay";
const PREPAY: &str = "@prepay";

pub(super) const STEPS_PER_OPERATION: u64 = 5;
/// The functions that are charged before they run.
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

/// Wraps each operation in a call to `@pay`, and each call of a [`PREPAID`] function also in a call to `@prepay`.
pub(super) fn instrument(mut tree: IdedExpr) -> IdedExpr {
    let (is_selection, is_prepaid) = match &tree.expr {
        Expr::Literal(_) => return tree,
        Expr::Select(_) => (true, false),
        Expr::Call(call) => {
            let name = call.func_name.as_str();
            ([operators::INDEX, operators::OPT_INDEX].contains(&name), PREPAID.contains(&name))
        }
        _ => (false, false),
    };
    let mut lifted = Vec::new();
    for (position, operand) in operands(&mut tree.expr).into_iter().enumerate() {
        // Selecting a field or an item of a variable does not copy the variable, so its size is not charged.
        if !(is_selection && position == 0 && matches!(operand.expr, Expr::Ident(_))) {
            *operand = instrument(std::mem::take(operand));
        }
        // `@prepay` evaluates the operands once, and hands them to the function as `@0`, `@1` and so on.
        if is_prepaid {
            lifted.push(std::mem::replace(operand, node(Expr::Ident(format!("@{position}")))));
        }
    }
    if is_prepaid {
        tree = call(PREPAY, [tree].into_iter().chain(lifted).collect());
    }
    call(PAY, vec![tree])
}

/// Defines the functions that [`instrument`] inserts.
pub(super) fn install(context: &mut Context, budget: &Arc<StepBudget>) {
    let shared = budget.clone();
    context.add_function(PAY, move |call: &FunctionContext| -> ResolveResult {
        // This comes first so that a failed operation is charged too. `||` can ignore the failure and go on.
        pay(&shared, STEPS_PER_OPERATION)?;
        let result = call.ptx.resolve(call.args.first().ok_or(ExecutionError::NoSuchOverload)?)?;
        pay(&shared, size(&result))?;
        Ok(result)
    });
    let shared = budget.clone();
    context.add_function(PREPAY, move |call: &FunctionContext| -> ResolveResult {
        let Some((inner @ IdedExpr { expr: Expr::Call(function), .. }, operands)) = call.args.split_first()
        else {
            return Err(ExecutionError::NoSuchOverload);
        };
        let values: Vec<Value> = operands.iter().map(|it| call.ptx.resolve(it)).collect::<Result<_, _>>()?;
        pay(&shared, worst_case(&function.func_name, &values))?;
        let mut scope = call.ptx.new_inner_scope();
        for (position, value) in values.into_iter().enumerate() {
            scope.add_variable_from_value(format!("@{position}"), value);
        }
        scope.resolve(inner)
    });
}

pub(super) fn pay(budget: &StepBudget, steps: u64) -> Result<(), ExecutionError> {
    if budget.try_spend(steps) { Ok(()) } else { Err(ExecutionError::function_error(PAY, "over budget")) }
}

/// The most steps that a [`PREPAID`] function can take on these operands.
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

pub(super) fn size(value: &Value) -> u64 {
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
