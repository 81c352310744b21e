//! Checks the types in a CEL expression against its schema, as the API server does for a CRD.
//!
//! It must never refuse what Cluster API accepts. So wherever a type is in doubt it is unknown, which fits everything.

mod signatures;
mod types;

use kube_cel::cel::IdedExpr;
use kube_cel::cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue, MapExpr, operators,
};
use serde_json::Value;

use self::types::{BOOL, Generic, INT, NULL, STRING, Type, listed};
use super::library::TYPES;
use super::macros::Macro;
use super::{Engine, OLD_SELF, Program, SELF};
use crate::variables::budget::{self, StepBudget};

/// Cluster API checks a variable as if it were a whole resource. So at its top level these fields exist, and have a
/// resource's types whatever the schema says.
pub(in crate::variables) const RESOURCE_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// The variable in which the parser's loops build their result.
const ACCUMULATOR: &str = "@result";

type Checked<'a> = Result<Type<'a>, String>;

/// `result` names the type that the expression must give. The error has no subject, as in "gives int, not bool".
pub(in crate::variables) fn check_types(
    engine: &Engine,
    program: &Program,
    schema: &Value,
    is_top_level: bool,
    result: &str,
) -> Result<(), String> {
    let types = TYPES.into_iter().map(|name| (name, Type::Plain("type")));
    let values = [SELF, OLD_SELF].map(|name| (name, Type::of_schema(schema)));
    let variables = types.chain(values).collect();
    let mut checker =
        Checker { budget: &engine.budget, top_level: is_top_level.then_some(schema), variables };
    let given = checker.visit(&program.parsed)?;
    given.join(&Type::Plain(result)).map(drop).ok_or_else(|| format!("gives {given}, but must give {result}"))
}

struct Checker<'a> {
    budget: &'a StepBudget,
    top_level: Option<&'a Value>,
    /// The variables in scope, innermost last.
    variables: Vec<(&'a str, Type<'a>)>,
}

impl<'a> Checker<'a> {
    fn pay(&self, steps: u64) -> Result<(), String> {
        if self.budget.try_spend(steps) { Ok(()) } else { Err("has no steps left to check".to_owned()) }
    }

    fn visit(&mut self, tree: &'a IdedExpr) -> Checked<'a> {
        let found = match &tree.expr {
            Expr::Literal(literal) => type_of(literal),
            Expr::Ident(name) => self
                .variables
                .iter()
                .rfind(|(known, _)| known == name)
                .map_or(Type::Unknown, |it| it.1.clone()),
            Expr::Select(select) => {
                let operand = self.visit(&select.operand)?;
                let field = self.select(&operand, &select.field)?;
                if select.test { BOOL } else { field }
            }
            Expr::List(list) => self.list(list)?,
            Expr::Map(map) => self.map(map)?,
            Expr::Call(call) => match Macro::of(call) {
                Some(kind) => self.macro_call(kind, call)?,
                None => self.call(call)?,
            },
            Expr::Comprehension(comprehension) => self.comprehension(comprehension)?,
            Expr::Struct(_) | Expr::Unspecified => Type::Unknown,
        };
        self.pay(found.size())?;
        Ok(found.pruned(0))
    }

    /// Checks `tree` with more variables in scope.
    fn visit_with(&mut self, variables: &[(&'a str, Type<'a>)], tree: &'a IdedExpr) -> Checked<'a> {
        let outer = self.variables.len();
        self.variables.extend_from_slice(variables);
        let found = self.visit(tree);
        self.variables.truncate(outer);
        found
    }

    fn select(&self, operand: &Type<'a>, field: &str) -> Checked<'a> {
        self.pay(budget::of_bytes(field.len()))?;
        match operand {
            Type::Unknown | Type::Open => Ok(Type::Unknown),
            Type::Object(schema)
                if self.top_level.is_some_and(|top| std::ptr::eq(top, *schema))
                    && RESOURCE_FIELDS.contains(&field) =>
            {
                Ok(Type::Unknown)
            }
            Type::Object(schema) => (schema["properties"].get(field).map(Type::of_schema))
                .ok_or_else(|| format!("uses the field {field}, which the schema does not have")),
            Type::Generic(Generic::Map, inner) => Ok(inner[1].clone()),
            Type::Generic(Generic::Optional, inner) => self.select(&inner[0], field).map(Type::optional),
            _ => Err(format!("uses the field {field} of {operand}, which has no fields")),
        }
    }

    fn list(&mut self, list: &'a ListExpr) -> Checked<'a> {
        let mut items = Type::Open;
        for (position, item) in list.elements.iter().enumerate() {
            items = self.widen(items, item, list.optional_indices.binary_search(&position).is_ok())?;
        }
        Ok(Type::list(items))
    }

    fn map(&mut self, map: &'a MapExpr) -> Checked<'a> {
        let (mut keys, mut values) = (Type::Open, Type::Open);
        for entry in &map.entries {
            let EntryExpr::MapEntry(entry) = &entry.expr else { continue };
            keys = self.widen(keys, &entry.key, false)?;
            values = self.widen(values, &entry.value, entry.optional)?;
        }
        Ok(Type::map(keys, values))
    }

    /// The type that covers a literal's `earlier` members and one more. Mixed members pass, as `format` takes them.
    fn widen(&mut self, earlier: Type<'a>, member: &'a IdedExpr, is_optional: bool) -> Checked<'a> {
        let found = self.visit(member)?;
        let found = if is_optional { parameters(Generic::Optional, &found, "?")?[0].clone() } else { found };
        Ok(earlier.join(&found).unwrap_or(Type::Unknown))
    }

    fn call(&mut self, call: &'a CallExpr) -> Checked<'a> {
        let (name, is_method) = (call.func_name.as_str(), call.target.is_some());
        let operands = call.target.as_deref().into_iter().chain(&call.args);
        let operands: Vec<Type> = operands.map(|operand| self.visit(operand)).collect::<Result<_, _>>()?;
        // This is also the form that `a.?b` is rewritten to.
        if let (operators::OPT_INDEX, [operand, _], [_, key]) = (name, &operands[..], &call.args[..])
            && let Expr::Literal(LiteralValue::String(field)) = &key.expr
        {
            return match (operand, self.select(operand, field.inner())?) {
                (Type::Generic(Generic::Optional, _), found) => Ok(found),
                (Type::Unknown | Type::Open, _) => Ok(Type::Unknown),
                (_, found) => Ok(Type::optional(found)),
            };
        }
        let Some(signatures) = signatures::of(name) else { return Ok(Type::Unknown) };
        self.pay(signatures.len() as u64)?;
        let results = signatures.iter().filter_map(|signature| signature.apply(is_method, &operands));
        // Several signatures fit only if an operand is unknown.
        let agreed = results.reduce(|one, other| match (&one, other) {
            (Type::Plain(one), Type::Plain(other)) if *one == other => Type::Plain(other),
            _ => Type::Unknown,
        });
        agreed.ok_or_else(|| misfit(name, is_method, &operands))
    }

    fn comprehension(&mut self, it: &'a ComprehensionExpr) -> Checked<'a> {
        let (range, start) = (self.visit(&it.iter_range)?, self.visit(&it.accu_init)?);
        // Any other accumulator is the variable of a `cel.bind`.
        if it.accu_var != ACCUMULATOR {
            return self.visit_with(&[(it.accu_var.as_str(), start.closed())], &it.result);
        }
        let [key, value] = entry_types(&range)?;
        let variable = if matches!(range, Type::Generic(Generic::Map, _)) { key } else { value };
        let end =
            self.visit_with(&[(ACCUMULATOR, start), (it.iter_var.as_str(), variable)], &it.loop_step)?;
        self.visit_with(&[(ACCUMULATOR, end)], &it.result)
    }

    fn macro_call(&mut self, kind: Macro, call: &'a CallExpr) -> Checked<'a> {
        let (Some(target), Some([filter @ .., body])) = (&call.target, call.args.get(kind.variables()..))
        else {
            return Ok(Type::Unknown);
        };
        let (name, target) = (call.func_name.trim_start_matches('@'), self.visit(target)?);
        let bound = match kind {
            Macro::OptMap | Macro::OptFlatMap => parameters(Generic::Optional, &target, name)?,
            Macro::SortBy => parameters(Generic::List, &target, name)?,
            _ => entry_types(&target)?.into(),
        };
        let variables: Vec<(&str, Type)> =
            kind.names(&call.args).zip(bound.iter().map(Type::closed)).collect();
        for filter in filter {
            condition(&self.visit_with(&variables, filter)?)?;
        }
        let result = self.visit_with(&variables, body)?;
        Ok(match kind {
            Macro::All | Macro::Exists | Macro::ExistsOne => condition(&result)?,
            Macro::TransformList => Type::list(result),
            Macro::TransformMap => Type::map(bound[0].clone(), result),
            Macro::TransformMapEntry => Type::Generic(Generic::Map, parameters(Generic::Map, &result, name)?),
            Macro::OptMap => Type::optional(result),
            Macro::OptFlatMap if !result.is_known() => Type::Unknown,
            Macro::OptFlatMap => {
                Type::Generic(Generic::Optional, parameters(Generic::Optional, &result, name)?)
            }
            Macro::SortBy => {
                let keys = [Type::list(result.clone())];
                if !signatures::of("sort")
                    .unwrap_or_default()
                    .iter()
                    .any(|it| it.apply(true, &keys).is_some())
                {
                    return Err(format!("sorts by {result}, which has no order"));
                }
                // With a key or a list that is unknown, Kubernetes does not even know that the result is a list.
                if result.is_known() && bound[0].is_known() {
                    Type::list(bound[0].clone())
                } else {
                    Type::Unknown
                }
            }
        })
    }
}

fn type_of(literal: &LiteralValue) -> Type<'static> {
    match literal {
        LiteralValue::Boolean(_) => BOOL,
        LiteralValue::Bytes(_) => Type::Plain("bytes"),
        LiteralValue::Double(_) => Type::Plain("double"),
        LiteralValue::Int(_) => INT,
        LiteralValue::Null => NULL,
        LiteralValue::String(_) => STRING,
        LiteralValue::UInt(_) => Type::Plain("uint"),
    }
}

/// Says why a call fits none of its signatures.
fn misfit(name: &str, is_method: bool, operands: &[Type]) -> String {
    match (name, operands) {
        (operators::LOGICAL_AND | operators::LOGICAL_OR | operators::CONDITIONAL, [first, ..])
            if first.join(&BOOL).is_none() =>
        {
            not_a_condition(first)
        }
        (operators::LOGICAL_AND | operators::LOGICAL_OR, [_, second]) => not_a_condition(second),
        (operators::CONDITIONAL, [_, one, other]) => {
            format!("chooses between {one} and {other}, which are different types")
        }
        (operators::EQUALS | operators::NOT_EQUALS, [Type::Object(_), Type::Object(_)]) => {
            "compares objects from two places in the schema: compare their fields".to_owned()
        }
        (_, [receiver, rest @ ..]) if is_method => {
            format!("calls {receiver}.{name}({}), which does not exist", listed(rest))
        }
        _ => format!(
            "applies {} to ({}), which it does not take",
            name.replace(['_', '@'], ""),
            listed(operands)
        ),
    }
}

fn condition(given: &Type) -> Checked<'static> {
    given.join(&BOOL).map(|_| BOOL).ok_or_else(|| not_a_condition(given))
}

fn not_a_condition(given: &Type) -> String {
    format!("uses {given} as a condition, which must be bool")
}

/// The parameters of a type that `user` needs to be of this kind.
fn parameters<'a>(kind: Generic, given: &Type<'a>, user: &str) -> Result<Vec<Type<'a>>, String> {
    let wanted = match kind {
        Generic::List => Type::list(Type::Unknown),
        Generic::Map => Type::map(Type::Unknown, Type::Unknown),
        Generic::Optional => Type::optional(Type::Unknown),
    };
    match (given, &wanted) {
        (Type::Generic(other, inner), _) if *other == kind => Ok(inner.clone()),
        (_, Type::Generic(_, unknown)) if wanted.join(given).is_some() => Ok(unknown.clone()),
        _ => Err(format!("has {given} where {user} needs {wanted}")),
    }
}

/// The types of the keys and the values that a loop goes over.
fn entry_types<'a>(range: &Type<'a>) -> Result<[Type<'a>; 2], String> {
    match range {
        Type::Unknown | Type::Open => Ok([Type::Unknown, Type::Unknown]),
        Type::Generic(Generic::List, inner) => Ok([INT, inner[0].closed()]),
        Type::Generic(Generic::Map, inner) => Ok([inner[0].closed(), inner[1].closed()]),
        _ => Err(format!("loops over {range}, which is not a list or a map")),
    }
}
