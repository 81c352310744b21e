//! Compiles and runs CEL rules, with Kubernetes' functions and within a step budget.
//!
//! The interpreter has no limits of its own, so `meter` rewrites each expression to count its steps as it runs.

mod inspect;
mod library;
mod macros;
mod meter;
mod syntax;
#[cfg(test)]
mod tests;
mod typing;
mod values;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use kube_cel::cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use parking_lot::Mutex;
use serde_json::Value;

pub(super) use self::inspect::inspect;
pub(super) use self::typing::{RESOURCE_FIELDS, check_types};
use super::budget::{self, StepBudget};
use super::compile_cache::{CompileCache, Compiled};
use super::pattern::Patterns;

const SELF: &str = "self";
const OLD_SELF: &str = "oldSelf";

/// Parsing is slow, and a class can hold thousands of rules.
const STEPS_PER_SOURCE_BYTE: u64 = 10;
/// The memory that both syntax trees of a [`Program`] take, for the densest source.
const BYTES_PER_SOURCE_BYTE: usize = 200;

pub(super) struct Program {
    /// The syntax tree as parsed.
    parsed: IdedExpr,
    /// The same tree, rewritten to count its steps.
    metered: IdedExpr,
    /// Whether the expression uses `oldSelf`.
    pub uses_previous: bool,
}

/// The CEL environment for checking one Cluster or one class.
pub(super) struct Engine {
    context: Context<'static>,
    budget: Arc<StepBudget>,
    patterns: Arc<Patterns>,
    /// The programs by source. Each is charged to the budget once, even if the process-wide cache already had it.
    programs: Mutex<HashMap<String, Compiled<Program>>>,
}

impl Engine {
    pub(super) fn new(budget: &Arc<StepBudget>, patterns: &Arc<Patterns>) -> Self {
        let mut context = library::context(budget, patterns);
        meter::install(&mut context, budget);
        macros::install(&mut context, budget);
        Self { context, budget: budget.clone(), patterns: patterns.clone(), programs: Mutex::default() }
    }

    /// The error is the end of a sentence whose subject is the expression.
    pub(super) fn compile(&self, source: &str) -> Compiled<Program> {
        static COMPILED: CompileCache<Program> = CompileCache::new();
        let pay = |steps| self.budget.try_spend(steps).then_some(()).ok_or("has no steps left to compile");
        pay(budget::of_bytes(source.len()))?;
        if let Some(known) = self.programs.lock().get(source) {
            return known.clone();
        }
        pay(source.len() as u64 * STEPS_PER_SOURCE_BYTE)?;
        let compiled = COMPILED.get(source, || {
            let parsed = syntax::parse(source, &self.context)?;
            let uses_previous = parsed.references().has_variable(OLD_SELF);
            let program = Program { metered: meter::instrument(parsed.clone()), parsed, uses_previous };
            Ok((program, source.len() * BYTES_PER_SOURCE_BYTE))
        });
        self.programs.lock().insert(source.to_owned(), compiled.clone());
        compiled
    }

    /// Binds `self`, and `oldSelf` if there is a previous value. Returns `None` if the budget is spent.
    pub(super) fn bind(
        &self,
        value: &Value,
        previous: Option<&Value>,
        schema: &Value,
    ) -> Option<BoundValue<'_>> {
        let mut scope = self.context.new_inner_scope();
        for (name, value) in [(SELF, value)].into_iter().chain(previous.map(|it| (OLD_SELF, it))) {
            if !self.budget.try_spend(budget::of_value(value)) {
                return None;
            }
            scope.add_variable_from_value(name, values::convert(value, schema));
        }
        Some(BoundValue { scope, has_previous: previous.is_some() })
    }
}

/// A scope in which `self` is bound to the value that rules are evaluated on.
pub(super) struct BoundValue<'a> {
    scope: Context<'a>,
    pub has_previous: bool,
}

impl BoundValue<'_> {
    /// Whether the value satisfies the rule. The error says why the rule could not be evaluated.
    pub(super) fn satisfies(&self, program: &Program) -> Result<bool, &'static str> {
        match self.run(program)? {
            Cel::Bool(result) => Ok(result),
            _ => Err("the result is not true or false"),
        }
    }

    /// Evaluates a `messageExpression`. Returns `None` if it fails or its result is not a string.
    pub(super) fn text(&self, program: &Program) -> Option<String> {
        match self.run(program) {
            Ok(Cel::String(text)) => Some(text.to_string()),
            _ => None,
        }
    }

    /// Replaces the interpreter's error messages, because they quote values, which may be secret.
    fn run(&self, program: &Program) -> Result<Cel, &'static str> {
        let result = catch_unwind(AssertUnwindSafe(|| self.scope.resolve(&program.metered)));
        result.map_err(|_| "the interpreter fails")?.map_err(|error| match error {
            ExecutionError::NoSuchKey(_) => "a field or key is not set",
            ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => {
                "there is a division by zero"
            }
            ExecutionError::Overflow(..) => "a number overflows",
            _ => "an operation does not suit its values",
        })
    }
}
