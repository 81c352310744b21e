//! The macros that the parser lacks: `sortBy`, `optMap`, `optFlatMap`, and the loops with two variables.
//!
//! Each stays a method call, whose variables become string literals. It runs as a function that evaluates its other
//! arguments once for each entry, so it takes linear time, where the interpreter's own loops copy their result in each
//! round.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::mem::discriminant;
use std::sync::Arc;

use kube_cel::cel::ExecutionError::NoSuchOverload;
use kube_cel::cel::common::ast::{CallExpr, Expr, LiteralValue};
use kube_cel::cel::objects::{Key, Map, OptionalValue};
use kube_cel::cel::{Context, ExecutionError, FunctionContext, IdedExpr, ResolveResult, Value};

use super::meter::{STEPS_PER_OPERATION, pay, size};
use super::syntax::node;
use crate::variables::budget::{self, StepBudget};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Macro {
    All,
    Exists,
    ExistsOne,
    TransformList,
    TransformMap,
    TransformMapEntry,
    SortBy,
    OptMap,
    OptFlatMap,
}

/// A rule spells each name without the `@`, which no rule can write.
const NAMES: [(&str, Macro); 10] = [
    ("@all", Macro::All),
    ("@exists", Macro::Exists),
    ("@existsOne", Macro::ExistsOne),
    ("@exists_one", Macro::ExistsOne),
    ("@transformList", Macro::TransformList),
    ("@transformMap", Macro::TransformMap),
    ("@transformMapEntry", Macro::TransformMapEntry),
    ("@sortBy", Macro::SortBy),
    ("@optMap", Macro::OptMap),
    ("@optFlatMap", Macro::OptFlatMap),
];

impl Macro {
    /// The macro of a call that [`expand`] has returned.
    pub(super) fn of(call: &CallExpr) -> Option<Self> {
        NAMES.into_iter().find(|(name, _)| *name == call.func_name).map(|(_, kind)| kind)
    }

    pub(super) fn is_on_optional(self) -> bool {
        matches!(self, Self::OptMap | Self::OptFlatMap)
    }

    /// How many of the arguments are variables. A filter may follow them, and the last argument is the body.
    pub(super) fn variables(self) -> usize {
        if self == Self::SortBy || self.is_on_optional() { 1 } else { 2 }
    }

    fn may_filter(self) -> bool {
        matches!(self, Self::TransformList | Self::TransformMap | Self::TransformMapEntry)
    }

    pub(super) fn names(self, arguments: &[IdedExpr]) -> impl Iterator<Item = &str> {
        arguments.iter().take(self.variables()).filter_map(|argument| match &argument.expr {
            Expr::Literal(LiteralValue::String(name)) => Some(name.inner()),
            _ => None,
        })
    }
}

/// Returns any call that is not a macro's unchanged.
pub(super) fn expand(mut call: CallExpr) -> Result<CallExpr, String> {
    let Some((name, kind)) = NAMES.into_iter().find(|(name, _)| name[1..] == call.func_name) else {
        return Ok(call);
    };
    let others = call.args.len().saturating_sub(kind.variables());
    let mut names: Vec<String> = (call.args.iter().take(kind.variables()))
        .filter_map(|argument| if let Expr::Ident(name) = &argument.expr { Some(name.clone()) } else { None })
        .collect();
    names.dedup();
    if call.target.is_none()
        || names.len() < kind.variables()
        || others != 1 && !(others == 2 && kind.may_filter())
    {
        let variables = if kind.variables() == 1 { "v" } else { "k, v" };
        return Err(format!("uses {0} wrongly: write x.{0}({variables}, expression)", call.func_name));
    }
    for (argument, name) in call.args.iter_mut().zip(names) {
        *argument = node(Expr::Literal(LiteralValue::String(name.into())));
    }
    Ok(CallExpr { func_name: name.to_owned(), ..call })
}

pub(super) fn install(context: &mut Context, budget: &Arc<StepBudget>) {
    for (name, kind) in NAMES {
        let budget = budget.clone();
        context.add_function(name, move |call: &FunctionContext| -> ResolveResult {
            let target = call.this.as_ref().ok_or(NoSuchOverload)?;
            Run { kind, scope: call.ptx, arguments: call.args, budget: &budget }.over(target)
        });
    }
}

struct Run<'a> {
    kind: Macro,
    scope: &'a Context<'a>,
    arguments: &'a [IdedExpr],
    budget: &'a StepBudget,
}

impl Run<'_> {
    fn over(&self, target: &Value) -> ResolveResult {
        match self.kind {
            Macro::All => self.search(target, false),
            Macro::Exists => self.search(target, true),
            Macro::ExistsOne => {
                let verdicts = self.results(target)?.into_iter().map(|(_, result)| truth(result));
                let verdicts: Vec<bool> = verdicts.collect::<Result<_, _>>()?;
                Ok((verdicts.into_iter().filter(|holds| *holds).count() == 1).into())
            }
            Macro::TransformList => {
                Ok(Value::List(Arc::new(self.results(target)?.into_iter().map(|(_, it)| it).collect())))
            }
            Macro::TransformMap => map_of(self.results(target)?),
            Macro::TransformMapEntry => {
                let maps = self.results(target)?.into_iter().map(|(_, result)| match result {
                    Value::Map(_) => entries(&result),
                    _ => Err(NoSuchOverload),
                });
                map_of(maps.collect::<Result<Vec<_>, _>>()?.concat())
            }
            Macro::SortBy => self.sort(target),
            Macro::OptMap | Macro::OptFlatMap => {
                let Some(value) = optional(target)?.value() else { return Ok(target.clone()) };
                let result = self.round(&[value])?.ok_or(NoSuchOverload)?;
                if self.kind == Macro::OptMap {
                    return Ok(Value::Opaque(Arc::new(OptionalValue::of(result))));
                }
                optional(&result)?;
                Ok(result)
            }
        }
    }

    /// Evaluates the body with the variables bound to `values`. Gives `None` if the filter rejects them.
    fn round(&self, values: &[&Value]) -> Result<Option<Value>, ExecutionError> {
        pay(self.budget, STEPS_PER_OPERATION)?;
        let mut scope = self.scope.new_inner_scope();
        for (name, value) in self.kind.names(self.arguments).zip(values) {
            pay(self.budget, budget::of_bytes(name.len()))?;
            scope.add_variable_from_value(name, (*value).clone());
        }
        let body = match self.arguments.get(self.kind.variables()..) {
            Some([filter, _]) if !truth(scope.resolve(filter)?)? => return Ok(None),
            Some([.., body]) => body,
            _ => return Err(NoSuchOverload),
        };
        let result = scope.resolve(body)?;
        // The meter does not charge for a literal, but here each copy of one is kept.
        pay(self.budget, size(&result))?;
        Ok(Some(result))
    }

    /// The key and the result of each entry that the filter accepts.
    fn results(&self, target: &Value) -> Result<Vec<(Key, Value)>, ExecutionError> {
        let mut all = Vec::new();
        for (key, value) in entries(target)? {
            all.extend(self.round(&[&(&key).into(), &value])?.map(|result| (key, result)));
        }
        Ok(all)
    }

    /// As with `&&` and `||`, an entry that decides the answer outweighs one that fails.
    fn search(&self, target: &Value, deciding: bool) -> ResolveResult {
        let mut undecided = Ok((!deciding).into());
        for (key, value) in entries(target)? {
            match self.round(&[&(&key).into(), &value]).and_then(|it| truth(it.ok_or(NoSuchOverload)?)) {
                Ok(verdict) if verdict == deciding => return Ok(deciding.into()),
                Ok(_) => {}
                Err(error) if self.budget.is_spent() => return Err(error),
                Err(error) => undecided = undecided.and(Err(error)),
            }
        }
        undecided
    }

    fn sort(&self, target: &Value) -> ResolveResult {
        let Value::List(items) = target else { return Err(NoSuchOverload) };
        let keyed = items.iter().map(|item| Ok((self.round(&[item])?.ok_or(NoSuchOverload)?, item)));
        let mut keyed: Vec<(Value, &Value)> = keyed.collect::<Result<_, ExecutionError>>()?;
        let comparisons = u64::from(items.len().checked_ilog2().unwrap_or(0)) + 1;
        pay(self.budget, comparisons * keyed.iter().map(|(key, _)| size(key)).sum::<u64>())?;
        // Keys that have no order among them could make the sort panic.
        if keyed.iter().any(|(key, _)| order(key, &keyed[0].0).is_none()) {
            return Err(NoSuchOverload);
        }
        keyed.sort_by(|(left, _), (right, _)| order(left, right).unwrap_or(Ordering::Equal));
        Ok(Value::List(Arc::new(keyed.into_iter().map(|(_, item)| item.clone()).collect())))
    }
}

/// A list's keys are its positions. A map's entries are in key order, so that a rule always takes the same steps.
fn entries(target: &Value) -> Result<Vec<(Key, Value)>, ExecutionError> {
    match target {
        Value::List(items) => Ok((0..).map(Key::Int).zip(items.iter().cloned()).collect()),
        Value::Map(map) => {
            let mut all: Vec<(Key, Value)> =
                map.map.iter().map(|(key, it)| (key.clone(), it.clone())).collect();
            all.sort_by(|left, right| left.0.cmp(&right.0));
            Ok(all)
        }
        _ => Err(NoSuchOverload),
    }
}

fn map_of(entries: Vec<(Key, Value)>) -> ResolveResult {
    let count = entries.len();
    let map: HashMap<Key, Value> = entries.into_iter().collect();
    if map.len() < count {
        return Err(ExecutionError::function_error("transformMapEntry", "a key is given twice"));
    }
    Ok(Value::Map(Map { map: Arc::new(map) }))
}

fn order(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right) {
        (Value::Bytes(left), Value::Bytes(right)) => Some(left.cmp(right)),
        (Value::Null, _) => None,
        _ => left.partial_cmp(right).filter(|_| discriminant(left) == discriminant(right)),
    }
}

fn truth(value: Value) -> Result<bool, ExecutionError> {
    if let Value::Bool(truth) = value { Ok(truth) } else { Err(NoSuchOverload) }
}

fn optional(value: &Value) -> Result<&OptionalValue, ExecutionError> {
    let Value::Opaque(inner) = value else { return Err(NoSuchOverload) };
    inner.downcast_ref().ok_or(NoSuchOverload)
}
