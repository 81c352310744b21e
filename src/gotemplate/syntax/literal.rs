//! Parses number, string and character literals.

use std::str::Chars;

use crate::Result;
use crate::number::{parse_float, parse_integer, truncate};

/// A number literal. As in Go, it has no type until it is used, so `2.0` is accepted as an `int` argument.
#[derive(Clone, Copy)]
pub struct Number {
    pub int: Option<i64>,
    pub float: f64,
    /// Whether the literal is a `float64`, and not an `int`, where either type is accepted.
    pub looks_like_float: bool,
}

pub fn number(text: &str) -> Result<Number> {
    // The sign is deliberately not skipped: Go mistakes the `e` in a signed hexadecimal integer for an exponent.
    let is_hexadecimal = text.starts_with("0x") || text.starts_with("0X");
    let marks: &[char] = if is_hexadecimal { &['p', 'P'] } else { &['.', 'e', 'E', 'p', 'P'] };
    let looks_like_float = text.contains(marks);
    if let Some(integer) = parse_integer(text) {
        return Ok(Number { int: integer.try_into().ok(), float: integer as f64, looks_like_float });
    }
    match parse_float(text) {
        Some(float) if looks_like_float => {
            let int = Some(truncate(float)).filter(|int| *int as f64 == float);
            Ok(Number { int, float, looks_like_float })
        }
        _ if text.ends_with('i') => Err("complex numbers are not supported".into()),
        _ => Err("a number is malformed or out of range".into()),
    }
}

pub fn character(quoted: &str) -> Result<Number> {
    let mut rest = quoted[1..quoted.len() - 1].chars();
    let code: u32 = match (unit(&mut rest, '\''), rest.next()) {
        (Some(Unit::Byte(byte)), None) => byte.into(),
        (Some(Unit::Character(character)), None) => character.into(),
        _ => return Err("single quotes must hold one character".into()),
    };
    Ok(Number { int: Some(code.into()), float: code.into(), looks_like_float: false })
}

pub fn string(quoted: &str) -> Result<Vec<u8>> {
    let inside = &quoted[1..quoted.len() - 1];
    if quoted.starts_with('`') {
        return Ok(inside.replace('\r', "").into_bytes());
    }
    let (mut rest, mut bytes) = (inside.chars(), Vec::new());
    while !rest.as_str().is_empty() {
        match unit(&mut rest, '"').ok_or("a string has an invalid escape")? {
            Unit::Byte(byte) => bytes.push(byte),
            Unit::Character(character) => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    Ok(bytes)
}

/// The value of one character or escape sequence in a quoted literal.
enum Unit {
    Byte(u8),
    Character(char),
}

fn unit(rest: &mut Chars, mark: char) -> Option<Unit> {
    let first = rest.next()?;
    if first != '\\' {
        return Some(Unit::Character(first));
    }
    let escape = rest.next()?;
    let mut digits = |start: u32, count: usize, radix: u32| {
        (0..count).try_fold(start, |code, _| Some(code * radix + rest.next()?.to_digit(radix)?))
    };
    Some(match escape {
        'a' => Unit::Byte(7),
        'b' => Unit::Byte(8),
        't' => Unit::Byte(b'\t'),
        'n' => Unit::Byte(b'\n'),
        'v' => Unit::Byte(11),
        'f' => Unit::Byte(12),
        'r' => Unit::Byte(b'\r'),
        'x' => Unit::Byte(digits(0, 2, 16)?.try_into().ok()?),
        '0'..='7' => Unit::Byte(digits(escape.to_digit(8)?, 2, 8)?.try_into().ok()?),
        'u' => Unit::Character(char::from_u32(digits(0, 4, 16)?)?),
        'U' => Unit::Character(char::from_u32(digits(0, 8, 16)?)?),
        _ if escape == mark || escape == '\\' => Unit::Character(escape),
        _ => return None,
    })
}
