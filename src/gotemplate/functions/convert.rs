//! Sprig's defaults, conversions and reflection.

use super::call::Parameter::{Any, Bool, Text};
use super::call::{Call, Function, fixed, variadic};
use super::compare::deep_equal;
use crate::Result;
use crate::number::{parse_float, parse_integer, truncate};
use crate::value::{ListOf, Value};

pub const FUNCTIONS: &[Function] = &[
    variadic("default", &[Any, Any], |call| {
        Ok(if call.any(1).is_true() { call.any(1) } else { call.any(0) }.clone())
    }),
    fixed("empty", &[Any], |call| Ok(Value::Bool(!call.any(0).is_true()))),
    variadic("coalesce", &[Any], |call| {
        Ok(call.rest(0).iter().find(|value| value.is_true()).cloned().unwrap_or(Value::Nil))
    }),
    variadic("all", &[Any], |call| Ok(Value::Bool(call.rest(0).iter().all(Value::is_true)))),
    variadic("any", &[Any], |call| Ok(Value::Bool(call.rest(0).iter().any(Value::is_true)))),
    fixed("ternary", &[Any, Any, Bool], |call| {
        Ok(if call.any(2).is_true() { call.any(0) } else { call.any(1) }.clone())
    }),
    fixed("fail", &[Text], |call| Err(format!("{:.1024}", String::from_utf8_lossy(call.bytes(0)?)))),
    fixed("atoi", &[Text], |call| Ok(Value::int(atoi(call.bytes(0)?)))),
    fixed("int", &[Any], |call| to_int(call, 0).map(Value::int)),
    fixed("int64", &[Any], |call| to_int(call, 0).map(Value::int64)),
    fixed("float64", &[Any], |call| to_float(call, 0).map(Value::Float)),
    fixed("toDecimal", &[Any], |call| {
        let octal = call.plain(call.any(0))?;
        Ok(Value::int64(i64::from_str_radix(&String::from_utf8_lossy(&octal), 8).unwrap_or(0)))
    }),
    fixed("toString", &[Any], |call| call.plain(call.any(0)).map(Value::string)),
    fixed("toStrings", &[Any], |call| match call.any(0) {
        Value::List(list) if list.of == ListOf::Strings => Ok(call.any(0).clone()),
        _ => to_strings(call, 0).map(Value::strings),
    }),
    fixed("typeOf", &[Any], |call| Ok(Value::string(call.any(0).type_name()))),
    fixed("kindOf", &[Any], |call| Ok(Value::string(call.any(0).kind_name()))),
    fixed("typeIs", &[Text, Any], |call| is_among(call, &[call.any(1).type_name()])),
    fixed("kindIs", &[Text, Any], |call| is_among(call, &[call.any(1).kind_name()])),
    fixed("typeIsLike", &[Text, Any], |call| {
        let name = call.any(1).type_name();
        is_among(call, &[name, name.trim_start_matches('*')])
    }),
    fixed("deepEqual", &[Any, Any], |call| {
        deep_equal(call.any(0), call.any(1), call.budget, 0).map(Value::Bool)
    }),
];

fn is_among(call: &Call, names: &[&str]) -> Result<Value> {
    let wanted: &[u8] = call.bytes(0)?;
    Ok(Value::Bool(names.iter().any(|name| name.as_bytes() == wanted)))
}

/// Go's `strconv.Atoi`, ignoring its error: invalid text gives 0, and a number that is out of range gives the nearest
/// `int`.
pub fn atoi(bytes: &[u8]) -> i64 {
    let is_negative = bytes.starts_with(b"-");
    let digits = bytes.strip_prefix(if is_negative { b"-" } else { b"+" }).unwrap_or(bytes);
    let mut magnitude: i128 = 0;
    for digit in digits {
        let Some(digit) = char::from(*digit).to_digit(10) else { return 0 };
        magnitude = magnitude * 10 + i128::from(digit);
        if magnitude > u64::MAX.into() {
            break;
        }
    }
    (if is_negative { -magnitude } else { magnitude }).clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Converts any argument to an integer as sprig does. A value that is not a number gives 0.
pub fn to_int(call: &Call, position: usize) -> Result<i64> {
    Ok(match call.any(position) {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number, _) => *number as i64,
        Value::Float(number) => truncate(*number),
        Value::String(_) => {
            let text = String::from_utf8_lossy(call.bytes(position)?);
            let is_decimal = |digits: &str| digits.bytes().all(|digit| digit.is_ascii_digit());
            let whole = match text.split_once('.') {
                Some((whole, fraction))
                    if is_decimal(whole.trim_start_matches(['+', '-'])) && is_decimal(fraction) =>
                {
                    whole
                }
                _ => &text,
            };
            parse_integer(whole).and_then(|number| number.try_into().ok()).unwrap_or(0)
        }
        _ => 0,
    })
}

pub fn to_float(call: &Call, position: usize) -> Result<f64> {
    Ok(match call.any(position) {
        Value::Bool(flag) => (*flag).into(),
        Value::Int(number, _) => *number as f64,
        Value::Float(number) => *number,
        Value::String(_) => parse_float(&String::from_utf8_lossy(call.bytes(position)?)).unwrap_or(0.0),
        _ => 0.0,
    })
}

/// Formats each item of a list, dropping nils. Any other value is treated as a list of one item.
pub fn to_strings(call: &Call, position: usize) -> Result<Vec<Vec<u8>>> {
    match call.any(position) {
        Value::List(_) => call.plain_each(&call.items(position)?),
        other => call.plain_each(std::slice::from_ref(other)),
    }
}
