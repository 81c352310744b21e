//! CEL, with Kubernetes' functions and under a budget.
//!
//! The interpreter has no limits of its own, so `meter` rewrites each expression to pay for itself as it runs.

mod inspect;
mod library;
mod meter;
mod syntax;
mod values;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use kube_cel::cel::{Context, ExecutionError, IdedExpr, Value as Cel};
use serde_json::Value;

pub(super) use self::inspect::inspect;
use super::budget::{self, Budget};
use super::memo::Memo;

const SELF: &str = "self";
const OLD_SELF: &str = "oldSelf";

pub(super) struct Program {
    plain: IdedExpr,
    metered: IdedExpr,
    pub uses_previous: bool,
}

pub(super) struct Engine {
    context: Context<'static>,
    budget: Arc<Budget>,
}

impl Engine {
    pub(super) fn new(budget: &Arc<Budget>) -> Self {
        let mut context = library::context(budget);
        meter::install(&mut context, budget);
        Self { context, budget: budget.clone() }
    }

    /// The error completes a sentence about the expression.
    pub(super) fn compile(&self, source: &str) -> Result<Arc<Program>, String> {
        static COMPILED: Memo<Program> = Memo::new();
        COMPILED.get(source, || {
            let plain = syntax::parse(source, &self.context)?;
            let uses_previous = plain.references().has_variable(OLD_SELF);
            Ok(Program { metered: meter::instrument(plain.clone()), plain, uses_previous })
        })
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
