//! Finds what can be known to be wrong with an expression from its schema, before any value is given.

use kube_cel::cel::IdedExpr;
use kube_cel::cel::common::ast::{ComprehensionExpr, Expr, LiteralValue, operators};
use serde_json::Value;

use super::library::TYPES;
use super::syntax::operands;
use super::{Engine, OLD_SELF, Program, SELF};
use crate::variables::field_schema;
use crate::variables::keywords::PRESERVE_UNKNOWN;

/// Cluster API's estimate is higher for every loop, so a class that it has accepted passes.
const MAX_ROUNDS: u64 = 10_000_000;
const ASSUMED_LENGTH: u64 = 100_000;

/// The error completes a sentence about the expression.
pub(in crate::variables) fn inspect(
    engine: &Engine,
    program: &Program,
    schema: &Value,
) -> Result<(), String> {
    let types = TYPES.into_iter().map(|name| (name.to_owned(), None));
    let values = [SELF, OLD_SELF].map(|name| (name.to_owned(), Some(schema)));
    Scope { engine, variables: types.chain(values).collect() }.visit(&mut program.plain.clone(), 1).map(drop)
}

struct Scope<'a> {
    engine: &'a Engine,
    /// Innermost last, each with its schema if that is known.
    variables: Vec<(String, Option<&'a Value>)>,
}

impl<'a> Scope<'a> {
    /// Gives the schema of the result, if that is a part of the value. `rounds` is how often this place may run.
    fn visit(&mut self, place: &mut IdedExpr, rounds: u64) -> Result<Option<&'a Value>, String> {
        if let Expr::Comprehension(comprehension) = &mut place.expr {
            return self.visit_loop(comprehension, rounds).map(|()| None);
        }
        let inner = operands(&mut place.expr).into_iter().map(|operand| self.visit(operand, rounds));
        let first: Option<&Value> = inner.collect::<Result<Vec<_>, _>>()?.first().copied().flatten();
        match &place.expr {
            Expr::Ident(name) => match self.variables.iter().rfind(|(known, _)| known == name) {
                Some((_, schema)) => Ok(*schema),
                None => Err(format!("uses {name}, which is not defined: the value is called self")),
            },
            Expr::Select(select) => match first.filter(|schema| schema[PRESERVE_UNKNOWN] != true) {
                Some(schema) => field_schema(schema, &select.field).map(Some).ok_or_else(|| {
                    format!("uses the field {}, which the schema does not have", select.field)
                }),
                None => Ok(None),
            },
            Expr::Call(call) => match (call.func_name.as_str(), call.args.last().map(|last| &last.expr)) {
                (operators::INDEX, _) => {
                    Ok(first.and_then(|it| it.get("items").or(it.get("additionalProperties"))))
                }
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

    fn visit_loop(&mut self, it: &mut ComprehensionExpr, rounds: u64) -> Result<(), String> {
        let range = self.visit(&mut it.iter_range, rounds)?;
        let length = match (&it.iter_range.expr, range) {
            (Expr::List(list), _) => list.elements.len() as u64,
            (_, Some(schema)) => {
                schema["maxItems"].as_u64().or(schema["maxProperties"].as_u64()).unwrap_or(ASSUMED_LENGTH)
            }
            _ => 1,
        };
        let inner_rounds = rounds.saturating_mul(length);
        if inner_rounds > MAX_ROUNDS {
            return Err(format!(
                "could loop over {MAX_ROUNDS} times: set or lower maxItems or maxProperties on what it loops over"
            ));
        }
        let start = self.visit(&mut it.accu_init, rounds)?;
        self.variables.push((it.accu_var.clone(), start));
        self.variables.push((it.iter_var.clone(), range.and_then(|schema| schema.get("items"))));
        self.visit(&mut it.loop_step, inner_rounds)?;
        self.variables.pop();
        self.visit(&mut it.result, rounds)?;
        self.variables.pop();
        Ok(())
    }
}
