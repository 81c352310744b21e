//! CEL, with Kubernetes' functions and under a budget.
//!
//! The interpreter has no limits of its own, so `meter` rewrites each expression to pay for itself as it runs.

mod inspect;
mod library;
mod meter;
mod syntax;
mod values;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use kube_cel::cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use parking_lot::Mutex;
use serde_json::Value;

pub(super) use self::inspect::inspect;
use super::budget::{self, Budget};
use super::memo::{Compiled, Memo};
use super::pattern::Patterns;

const SELF: &str = "self";
const OLD_SELF: &str = "oldSelf";

/// Parsing is slow, and a class can hold thousands of rules.
const STEPS_PER_SOURCE_BYTE: u64 = 10;
/// Of both trees of a program, for the densest source.
const BYTES_PER_SOURCE_BYTE: usize = 200;

pub(super) struct Program {
    plain: IdedExpr,
    metered: IdedExpr,
    pub uses_previous: bool,
}

pub(super) struct Engine {
    context: Context<'static>,
    budget: Arc<Budget>,
    patterns: Arc<Patterns>,
    /// Each is paid for once, whether or not it was compiled before.
    programs: Mutex<HashMap<String, Compiled<Program>>>,
}

impl Engine {
    pub(super) fn new(budget: &Arc<Budget>, patterns: &Arc<Patterns>) -> Self {
        let mut context = library::context(budget, patterns);
        meter::install(&mut context, budget);
        Self { context, budget: budget.clone(), patterns: patterns.clone(), programs: Mutex::default() }
    }

    /// The error completes a sentence about the expression.
    pub(super) fn compile(&self, source: &str) -> Compiled<Program> {
        static COMPILED: Memo<Program> = Memo::new();
        let pay = |steps| self.budget.affords(steps).then_some(()).ok_or("has no steps left to compile");
        pay(budget::of_bytes(source.len()))?;
        if let Some(known) = self.programs.lock().get(source) {
            return known.clone();
        }
        pay(source.len() as u64 * STEPS_PER_SOURCE_BYTE)?;
        let compiled = COMPILED.get(source, || {
            let plain = syntax::parse(source, &self.context)?;
            let uses_previous = plain.references().has_variable(OLD_SELF);
            let program = Program { metered: meter::instrument(plain.clone()), plain, uses_previous };
            Ok((program, source.len() * BYTES_PER_SOURCE_BYTE))
        });
        self.programs.lock().insert(source.to_owned(), compiled.clone());
        compiled
    }

    /// `None` if the budget is spent.
    pub(super) fn subject(
        &self,
        value: &Value,
        previous: Option<&Value>,
        schema: &Value,
    ) -> Option<Subject<'_>> {
        let mut scope = self.context.new_inner_scope();
        for (name, value) in [(SELF, value)].into_iter().chain(previous.map(|it| (OLD_SELF, it))) {
            self.budget.affords(budget::of_value(value)).then_some(())?;
            scope.add_variable_from_value(name, values::convert(value, schema));
        }
        Some(Subject { scope, has_previous: previous.is_some() })
    }
}

/// A value, ready for its rules.
pub(super) struct Subject<'a> {
    scope: Context<'a>,
    pub has_previous: bool,
}

impl Subject<'_> {
    pub(super) fn holds(&self, program: &Program) -> Result<bool, &'static str> {
        match self.run(program)? {
            Cel::Bool(verdict) => Ok(verdict),
            _ => Err("the result is not true or false"),
        }
    }

    pub(super) fn text(&self, program: &Program) -> Option<String> {
        match self.run(program) {
            Ok(Cel::String(text)) => Some(text.to_string()),
            _ => None,
        }
    }

    /// The interpreter's own messages quote values.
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
