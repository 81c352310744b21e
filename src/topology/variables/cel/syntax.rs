//! Parses a CEL expression. Constructs that the interpreter lacks or gets wrong are rewritten to ones that it supports.

use std::panic::catch_unwind;

use kube_cel::cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, ListExpr, LiteralValue, SelectExpr, operators,
};
use kube_cel::cel::parser::Parser;
use kube_cel::cel::{Context, ExecutionError, IdedExpr};

use super::library::OPTIONAL_UNLESS_NULL;
use super::macros::{self, Macro};

const MAX_SOURCE_BYTES: usize = 4 * 4096;
const MAX_BRACKETS: u16 = 32;
const MAX_DEPTH: usize = 100;

pub(super) fn parse(source: &str, functions: &Context) -> Result<IdedExpr, String> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err("is too long".to_owned());
    }
    let parse = || Parser::new().max_recursion_depth(MAX_BRACKETS).enable_optional_syntax(true).parse(source);
    let mut root = catch_unwind(parse).map_err(|_| "is not valid CEL")?.map_err(|failure| {
        let first = failure.errors.first().map(|it| format!(" at {}:{}: {}", it.pos.0, it.pos.1, it.msg));
        format!("is not valid CEL{}", first.unwrap_or_default())
    })?;
    rewrite(&mut root, functions, 0)?;
    Ok(root)
}

pub(super) fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

pub(super) fn call(name: &str, args: Vec<IdedExpr>) -> IdedExpr {
    node(Expr::Call(CallExpr { func_name: name.to_owned(), target: None, args }))
}

/// The direct children of a node. A method call's target comes before its arguments.
pub(super) fn operands(expr: &mut Expr) -> Vec<&mut IdedExpr> {
    match expr {
        Expr::Call(call) => call.target.as_deref_mut().into_iter().chain(&mut call.args).collect(),
        Expr::Select(select) => vec![&mut select.operand],
        Expr::List(list) => list.elements.iter_mut().collect(),
        Expr::Map(map) => (map.entries.iter_mut())
            .flat_map(|entry| match &mut entry.expr {
                EntryExpr::MapEntry(entry) => vec![&mut entry.key, &mut entry.value],
                EntryExpr::StructField(field) => vec![&mut field.value],
            })
            .collect(),
        Expr::Comprehension(it) => {
            vec![&mut it.iter_range, &mut it.accu_init, &mut it.loop_cond, &mut it.loop_step, &mut it.result]
        }
        Expr::Ident(_) | Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => Vec::new(),
    }
}

fn rewrite(tree: &mut IdedExpr, functions: &Context, depth: usize) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("is nested more than {MAX_DEPTH} levels deep"));
    }
    for operand in operands(&mut tree.expr) {
        rewrite(operand, functions, depth + 1)?;
    }
    *tree = match std::mem::take(&mut tree.expr) {
        Expr::Struct(_) | Expr::Unspecified => return Err("builds a message, which a rule cannot".to_owned()),
        Expr::Select(SelectExpr { operand, field, test: false }) if is_optional(&operand) => {
            optional_field(*operand, &field)
        }
        Expr::Select(select) => node(Expr::Select(SelectExpr { field: unescape(&select.field), ..select })),
        Expr::Call(call) => rewrite_call(macros::expand(call)?, functions)?,
        other => node(other),
    };
    Ok(())
}

fn rewrite_call(mut call: CallExpr, functions: &Context) -> Result<IdedExpr, String> {
    // The parser reads a namespaced function, such as `sets.contains(..)`, as a method call on a variable.
    if let Some(Expr::Ident(prefix)) = call.target.as_ref().map(|target| &target.expr) {
        let qualified = format!("{prefix}.{}", call.func_name);
        if qualified == "cel.bind" || is_defined(&qualified, functions) {
            call = CallExpr { func_name: qualified, target: None, args: call.args };
        }
    }
    // The library's `format.named` gives a format or null, where Kubernetes' gives an optional value.
    if (["hasValue", "value", "or", "orValue"].contains(&call.func_name.as_str())
        || Macro::of(&call).is_some_and(Macro::is_on_optional))
        && let Some(target) = call.target.as_deref_mut()
        && matches!(&target.expr, Expr::Call(inner) if inner.func_name == "format.named")
    {
        *target = self::call(OPTIONAL_UNLESS_NULL, vec![std::mem::take(target)]);
    }
    let is_named = call.func_name.starts_with(|first: char| first.is_ascii_alphabetic());
    match (call.func_name.as_str(), &call.args[..]) {
        (
            operators::OPT_SELECT,
            [operand, IdedExpr { expr: Expr::Literal(LiteralValue::String(field)), .. }],
        ) => Ok(optional_field(operand.clone(), field.inner())),
        ("cel.bind", [IdedExpr { expr: Expr::Ident(name), .. }, value, body]) => {
            Ok(binding(name, value, body))
        }
        (name, _) if is_named && !is_defined(name, functions) => {
            Err(format!("calls {name}, which Capstan does not have"))
        }
        _ => Ok(node(Expr::Call(call))),
    }
}

/// The context cannot list its functions. So this calls the function with undefined arguments, which makes the call
/// fail at once, and looks at which name the error is about.
fn is_defined(name: &str, functions: &Context) -> bool {
    let probe = call(name, vec![node(Expr::Ident("@none".to_owned())); 4]);
    !matches!(functions.resolve(&probe), Err(ExecutionError::UndeclaredReference(missing)) if *missing == name)
}

fn is_optional(operand: &IdedExpr) -> bool {
    matches!(&operand.expr, Expr::Call(call)
        if call.func_name == operators::OPT_INDEX || Macro::of(call).is_some_and(Macro::is_on_optional))
}

/// Rewrites `a.?b` to `a[?'b']`, because the interpreter's own `a.?b` fails if `b` is not set.
fn optional_field(operand: IdedExpr, field: &str) -> IdedExpr {
    call(
        operators::OPT_INDEX,
        vec![operand, node(Expr::Literal(LiteralValue::String(unescape(field).into())))],
    )
}

/// Rewrites `cel.bind(name, value, body)` to a loop over an empty list, whose accumulator is called `name`.
fn binding(name: &str, value: &IdedExpr, body: &IdedExpr) -> IdedExpr {
    let unused = || node(Expr::Literal(LiteralValue::Null));
    node(Expr::Comprehension(Box::new(ComprehensionExpr {
        iter_range: node(Expr::List(ListExpr::default())),
        iter_var: "@unused".to_owned(),
        iter_var2: None,
        accu_var: name.to_owned(),
        accu_init: value.clone(),
        loop_cond: unused(),
        loop_step: unused(),
        result: body.clone(),
    })))
}

/// Undoes Kubernetes' escaping of a field name that is not a CEL identifier, such as `a__dash__b` or `__namespace__`.
fn unescape(field: &str) -> String {
    let Some((before, (word, after))) =
        field.split_once("__").and_then(|(a, b)| Some((a, b.split_once("__")?)))
    else {
        return field.to_owned();
    };
    let meant = match word {
        "dash" => "-",
        "dot" => ".",
        "slash" => "/",
        "underscores" => "__",
        reserved if before.is_empty() && after.is_empty() => reserved,
        _ => return field.to_owned(),
    };
    format!("{before}{meant}{}", unescape(after))
}
