//! Go's own functions, apart from the comparisons.

use super::call::Parameter::{Any, Text};
use super::call::{Call, Function, fixed, short_circuit, variadic};
use crate::bounds::{Buffer, join};
use crate::text::{characters, is_printable};
use crate::value::{IntType, List, MapOf, Value};
use crate::{Result, format};

pub const FUNCTIONS: &[Function] = &[
    short_circuit("and", false),
    short_circuit("or", true),
    fixed("not", &[Any], |call| Ok(Value::Bool(!call.any(0).is_true()))),
    fixed("len", &[Any], |call| match call.any(0).length() {
        Some(length) => Ok(Value::int(length as i64)),
        None => Err(format!("{} has no length", call.any(0).type_name())),
    }),
    variadic("index", &[Any, Any], index),
    variadic("slice", &[Any, Any], slice),
    // `call` always fails, because the data never contains a function.
    variadic("call", &[Any, Any], |call| Err(format!("{} is not a function", call.any(0).type_name()))),
    variadic("print", &[Any], |call| format::print(call.rest(0), call.budget).map(Value::string)),
    variadic("printf", &[Text, Any], |call| {
        format::printf(call.text(0)?, call.rest(1), call.budget).map(Value::string)
    }),
    variadic("println", &[Any], |call| {
        let parts: Vec<Vec<u8>> =
            call.rest(0).iter().map(|value| call.plain(value)).collect::<Result<_>>()?;
        Ok(Value::string([join(parts, b" ")?, vec![b'\n']].concat()))
    }),
    variadic("html", &[Any], |call| escape(call, html)),
    variadic("js", &[Any], |call| escape(call, javascript)),
    variadic("urlquery", &[Any], |call| escape(call, url_query)),
];

/// Converts an index to a position from 0 to `end`, inclusive. If `end` is `None`, every index is out of range.
fn position(index: &Value, end: Option<usize>) -> Result<usize> {
    let Value::Int(index, _) = index else { return Err(format!("{} is not an index", index.type_name())) };
    let position = usize::try_from(*index).ok().filter(|position| Some(*position) <= end);
    position.ok_or_else(|| "the index is out of range".into())
}

fn index(call: &Call) -> Result<Value> {
    if call.any(0).is_nil() {
        return Err("cannot index nil".into());
    }
    call.rest(1).iter().try_fold(call.any(0).clone(), |collection, index| {
        let last = collection.length().and_then(|length| length.checked_sub(1));
        match (&collection, index) {
            (Value::String(bytes), _) => Ok(Value::Int(bytes[position(index, last)?].into(), IntType::Uint8)),
            (Value::List(list), _) => Ok(list.items.borrow()[position(index, last)?].clone()),
            (Value::Map(map), Value::String(key)) => {
                call.budget.spend_bytes(key.len())?;
                Ok(map.get(key).unwrap_or(if map.of == MapOf::Any { Value::Nil } else { Value::string("") }))
            }
            _ => Err(format!("cannot index {} with {}", collection.type_name(), index.type_name())),
        }
    })
}

fn slice(call: &Call) -> Result<Value> {
    let length = call.any(0).length();
    let bounds: Vec<usize> =
        call.rest(1).iter().map(|index| position(index, length)).collect::<Result<_>>()?;
    if !bounds.is_sorted() {
        return Err("the indexes are out of order".into());
    }
    let range = bounds.first().copied().unwrap_or(0)..bounds.get(1).copied().or(length).unwrap_or(0);
    match call.any(0) {
        Value::String(bytes) if bounds.len() <= 2 => Ok(Value::string(&bytes[range])),
        Value::List(list) if bounds.len() <= 3 => {
            let List { of, items, .. } = &**list;
            Ok(Value::list(*of, items.borrow()[range].to_vec()))
        }
        other => Err(format!("cannot slice {} with {} indexes", other.type_name(), bounds.len())),
    }
}

/// Prints the arguments, and escapes the text. `replacement` returns `None` for a character that needs no escape.
fn escape(call: &Call, replacement: fn(Option<char>, &[u8]) -> Option<String>) -> Result<Value> {
    let shown = |value: &Value| if value.is_nil() { Value::string(format::NO_VALUE) } else { value.clone() };
    let text = format::print(&call.rest(0).iter().map(shown).collect::<Vec<Value>>(), call.budget)?;
    // Classifying each character is slower than copying it.
    call.budget.spend(text.len() / 4)?;
    let mut escaped = Buffer::default();
    for (character, bytes) in characters(&text) {
        escaped.push(replacement(character, bytes).as_ref().map_or(bytes, String::as_bytes))?;
    }
    Ok(Value::string(escaped.into_bytes()))
}

fn html(character: Option<char>, _: &[u8]) -> Option<String> {
    let entity = match character? {
        '\0' => "\u{fffd}",
        '"' => "&#34;",
        '\'' => "&#39;",
        '&' => "&amp;",
        '<' => "&lt;",
        '>' => "&gt;",
        _ => return None,
    };
    Some(entity.to_owned())
}

fn javascript(character: Option<char>, _: &[u8]) -> Option<String> {
    match character? {
        quote @ ('\\' | '\'' | '"') => Some(format!("\\{quote}")),
        plain if (is_printable(plain) || plain == '\x7f') && !"<>&=".contains(plain) => None,
        other => Some(format!("\\u{:04X}", u32::from(other))),
    }
}

fn url_query(character: Option<char>, bytes: &[u8]) -> Option<String> {
    match character {
        Some(plain) if plain.is_ascii_alphanumeric() || "-_.~".contains(plain) => None,
        Some(' ') => Some("+".to_owned()),
        _ => Some(bytes.iter().map(|byte| format!("%{byte:02X}")).collect()),
    }
}
