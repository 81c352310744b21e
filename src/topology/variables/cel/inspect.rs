//! Checks a CEL expression against its schema, without a value. It finds undefined names, unknown fields, invalid
//! regular expressions and loops that could run for too long.

use kube_cel::cel::IdedExpr;
use kube_cel::cel::common::ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, operators};
use serde_json::Value;

use super::library::TYPES;
use super::macros::Macro;
use super::syntax::operands;
use super::{Engine, OLD_SELF, Program, SELF};
use crate::variables::field_schema;
use crate::variables::keywords::{INT_OR_STRING, PRESERVE_UNKNOWN};

/// The most iterations that nested loops may have. Cluster API's cost estimate is higher for every loop, so any class
/// that Cluster API has accepted is within this limit.
const MAX_ITERATIONS: u64 = 10_000_000;
/// The length that is assumed for a list or map whose schema sets no maximum.
const ASSUMED_LENGTH: u64 = 100_000;

/// The error has no subject, as in "uses x, which is not defined". The caller supplies that.
pub(in crate::variables) fn inspect(
    engine: &Engine,
    program: &Program,
    schema: &Value,
) -> Result<(), String> {
    let types = TYPES.into_iter().map(|name| (name.to_owned(), None));
    let values = [SELF, OLD_SELF].map(|name| (name.to_owned(), Some(schema)));
    Scope { engine, variables: types.chain(values).collect() }.visit(&mut program.parsed.clone(), 1).map(drop)
}

struct Scope<'a> {
    engine: &'a Engine,
    /// The variables in scope, innermost last. Each has its schema if that is known.
    variables: Vec<(String, Option<&'a Value>)>,
}

impl<'a> Scope<'a> {
    /// Checks one node. Returns the schema of its result, if the result is a part of the validated value. `iterations`
    /// is how often the node may be evaluated.
    fn visit(&mut self, tree: &mut IdedExpr, iterations: u64) -> Result<Option<&'a Value>, String> {
        if let Expr::Comprehension(comprehension) = &mut tree.expr {
            return self.visit_loop(comprehension, iterations).map(|()| None);
        }
        if let Expr::Call(call) = &mut tree.expr
            && let Some(kind) = Macro::of(call)
        {
            return self.visit_macro(kind, call, iterations).map(|()| None);
        }
        let inner = operands(&mut tree.expr).into_iter().map(|operand| self.visit(operand, iterations));
        // The schema of `x` in `x.field` or `x[i]`.
        let receiver_schema: Option<&Value> =
            inner.collect::<Result<Vec<_>, _>>()?.first().copied().flatten();
        match &tree.expr {
            Expr::Ident(name) => match self.variables.iter().rfind(|(known, _)| known == name) {
                Some((_, schema)) => Ok(*schema),
                None => Err(format!("uses {name}, which is not defined: the value is called self")),
            },
            Expr::Select(select) => {
                match receiver_schema.filter(|it| it[PRESERVE_UNKNOWN] != true && it[INT_OR_STRING] != true) {
                    Some(schema) => field_schema(schema, &select.field).map(Some).ok_or_else(|| {
                        format!("uses the field {}, which the schema does not have", select.field)
                    }),
                    None => Ok(None),
                }
            }
            Expr::Call(call) => match (call.func_name.as_str(), call.args.last().map(|last| &last.expr)) {
                (operators::INDEX, _) => Ok(receiver_schema
                    .and_then(|schema| schema.get("items").or(schema.get("additionalProperties")))),
                ("matches" | "find" | "findAll", Some(Expr::Literal(LiteralValue::String(source)))) => {
                    let compiled = self.engine.patterns.compile(source.inner(), &self.engine.budget);
                    compiled
                        .map(|_| None)
                        .map_err(|problem| format!("has a bad regular expression: {problem}"))
                }
                _ => Ok(None),
            },
            _ => Ok(None),
        }
    }

    /// Returns the schema of what a loop goes over, and how often the loop's body may be evaluated.
    fn visit_range(
        &mut self,
        tree: &mut IdedExpr,
        iterations: u64,
    ) -> Result<(Option<&'a Value>, u64), String> {
        let range = self.visit(tree, iterations)?;
        let length = match (&tree.expr, range) {
            (Expr::List(list), _) => list.elements.len() as u64,
            (_, Some(schema)) => {
                schema["maxItems"].as_u64().or(schema["maxProperties"].as_u64()).unwrap_or(ASSUMED_LENGTH)
            }
            // A computed list, such as the result of `filter`, has no schema, so its length is not counted.
            _ => 1,
        };
        let inner_iterations = iterations.saturating_mul(length);
        if inner_iterations > MAX_ITERATIONS {
            return Err(format!(
                "could loop over {MAX_ITERATIONS} times: set or lower maxItems or maxProperties on what it loops over"
            ));
        }
        Ok((range, inner_iterations))
    }

    fn visit_macro(&mut self, kind: Macro, call: &mut CallExpr, iterations: u64) -> Result<(), String> {
        let Some(target) = &mut call.target else { return Ok(()) };
        let (range, inner_iterations) = if kind.is_on_optional() {
            self.visit(target, iterations).map(|_| (None, iterations))?
        } else {
            self.visit_range(target, iterations)?
        };
        let outer = self.variables.len();
        self.variables.extend(kind.names(&call.args).map(|name| (name.to_owned(), None)));
        // The last variable is the item.
        if let Some((_, item)) = self.variables.last_mut() {
            *item = range.and_then(|schema| schema.get("items").or(schema.get("additionalProperties")));
        }
        call.args.iter_mut().try_for_each(|argument| self.visit(argument, inner_iterations).map(drop))?;
        self.variables.truncate(outer);
        Ok(())
    }

    fn visit_loop(&mut self, comprehension: &mut ComprehensionExpr, iterations: u64) -> Result<(), String> {
        let (range, inner_iterations) = self.visit_range(&mut comprehension.iter_range, iterations)?;
        let start = self.visit(&mut comprehension.accu_init, iterations)?;
        self.variables.push((comprehension.accu_var.clone(), start));
        self.variables.push((comprehension.iter_var.clone(), range.and_then(|schema| schema.get("items"))));
        self.visit(&mut comprehension.loop_step, inner_iterations)?;
        self.variables.pop();
        self.visit(&mut comprehension.result, iterations)?;
        self.variables.pop();
        Ok(())
    }
}
