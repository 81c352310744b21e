//! Sprig's strings. Lengths and positions count bytes.

use super::call::Parameter::{Any, Int, Text};
use super::call::{Call, Function, fixed, variadic};
use super::convert::to_strings;
use crate::Result;
use crate::bounds::{Buffer, join};
use crate::text::{self, characters, quote};
use crate::value::{MapOf, Value};

const ELLIPSIS: &[u8] = b"...";

pub const FUNCTIONS: &[Function] = &[
    fixed("hello", &[], |_| Ok(Value::string("Hello!"))),
    fixed("trim", &[Text], |call| Ok(Value::string(call.text(0)?.trim()))),
    fixed("trimAll", &[Text, Text], trim_all),
    fixed("trimall", &[Text, Text], trim_all),
    fixed("trimPrefix", &[Text, Text], |call| {
        let whole = call.bytes(1)?;
        Ok(Value::string(whole.strip_prefix(&**call.bytes(0)?).unwrap_or(whole)))
    }),
    fixed("trimSuffix", &[Text, Text], |call| {
        let whole = call.bytes(1)?;
        Ok(Value::string(whole.strip_suffix(&**call.bytes(0)?).unwrap_or(whole)))
    }),
    fixed("hasPrefix", &[Text, Text], |call| Ok(Value::Bool(call.bytes(1)?.starts_with(call.bytes(0)?)))),
    fixed("hasSuffix", &[Text, Text], |call| Ok(Value::Bool(call.bytes(1)?.ends_with(call.bytes(0)?)))),
    fixed("contains", &[Text, Text], |call| {
        Ok(Value::Bool(text::split(call.bytes(1)?, call.bytes(0)?, 2).len() == 2))
    }),
    fixed("replace", &[Text, Text, Text], replace),
    fixed("repeat", &[Int, Text], |call| repeat(call, call.bytes(1)?).map(Value::string)),
    fixed("indent", &[Int, Text], |call| indent(call, b"")),
    fixed("nindent", &[Int, Text], |call| indent(call, b"\n")),
    fixed("substr", &[Int, Int, Text], substring),
    fixed("trunc", &[Int, Text], |call| {
        let (count, whole) = (call.int(0)?, call.bytes(1)?);
        let kept = whole.len().min(count.unsigned_abs() as usize);
        Ok(Value::string(if count < 0 { &whole[whole.len() - kept..] } else { &whole[..kept] }))
    }),
    fixed("abbrev", &[Int, Text], |call| Ok(abbreviate(call.bytes(1)?, 0, call.int(0)?))),
    fixed("abbrevboth", &[Int, Int, Text], |call| Ok(abbreviate(call.bytes(2)?, call.int(0)?, call.int(1)?))),
    fixed("wrap", &[Int, Text], |call| wrap(call.bytes(1)?, call.int(0)?, b"", false)),
    fixed("wrapWith", &[Int, Text, Text], |call| wrap(call.bytes(2)?, call.int(0)?, call.bytes(1)?, true)),
    fixed("nospace", &[Text], |call| {
        let bytes = call.bytes(0)?;
        let words: Vec<&[u8]> = bytes.split(is_latin1_space).collect();
        Ok(if words.len() == 1 { Value::string(bytes) } else { from_latin1(words.into_iter().flatten()) })
    }),
    fixed("initials", &[Text], |call| {
        Ok(from_latin1(call.bytes(0)?.split(is_latin1_space).filter_map(<[u8]>::first)))
    }),
    fixed("plural", &[Text, Text, Int], |call| {
        Ok(if call.int(2)? == 1 { call.any(0) } else { call.any(1) }.clone())
    }),
    variadic("cat", &[Any], |call| spaced(call, <[u8]>::to_vec)),
    variadic("quote", &[Any], |call| spaced(call, |text| quote(text, '"', false).into_bytes())),
    variadic("squote", &[Any], |call| spaced(call, |text| [b"'", text, b"'"].concat())),
    fixed("join", &[Text, Any], |call| join(to_strings(call, 1)?, call.bytes(0)?).map(Value::string)),
    fixed("splitList", &[Text, Text], |call| split(call, 1, usize::MAX).map(Value::strings)),
    fixed("split", &[Text, Text], |call| split(call, 1, usize::MAX).map(numbered)),
    fixed("splitn", &[Text, Int, Text], |call| {
        split(call, 2, call.int(1)?.try_into().unwrap_or(usize::MAX)).map(numbered)
    }),
];

/// Sprig's `nospace` and `initials` treat each byte as a character, which garbles text that is not ASCII. This does the
/// same.
fn from_latin1<'a>(bytes: impl Iterator<Item = &'a u8>) -> Value {
    Value::string(bytes.copied().map(char::from).collect::<String>())
}

fn is_latin1_space(byte: &u8) -> bool {
    char::from(*byte).is_whitespace()
}

fn trim_all(call: &Call) -> Result<Value> {
    let unwanted: std::collections::BTreeSet<char> = call.text(0)?.chars().collect();
    Ok(Value::string(call.text(1)?.trim_matches(|character| unwanted.contains(&character))))
}

/// Joins the arguments that are not nil with spaces, after applying `transform` to each.
fn spaced(call: &Call, transform: fn(&[u8]) -> Vec<u8>) -> Result<Value> {
    join(call.plain_each(call.rest(0))?.iter().map(|text| transform(text)), b" ").map(Value::string)
}

/// Splits the argument at `position` into at most `max_parts` parts. The separator is the first argument, and an empty
/// one splits between characters.
fn split<'a>(call: &'a Call, position: usize, max_parts: usize) -> Result<Vec<&'a [u8]>> {
    let (separator, whole) = (call.bytes(0)?, call.bytes(position)?);
    let parts = if separator.is_empty() {
        let mut parts: Vec<&[u8]> = characters(whole).take(max_parts).map(|(_, bytes)| bytes).collect();
        if let Some((last, earlier)) = parts.split_last_mut() {
            *last = &whole[earlier.iter().map(|part| part.len()).sum()..];
        }
        parts
    } else {
        text::split(whole, separator, max_parts)
    };
    call.budget.spend(parts.len()).map(|()| parts)
}

/// A dict with the keys `_0`, `_1` and so on.
fn numbered(parts: Vec<&[u8]>) -> Value {
    let entry =
        |(position, part): (usize, &[u8])| (format!("_{position}").as_bytes().into(), Value::string(part));
    Value::map(MapOf::Strings, parts.into_iter().enumerate().map(entry).collect())
}

fn replace(call: &Call) -> Result<Value> {
    let mut parts = split(call, 2, usize::MAX)?;
    if call.any(0).length() == Some(0) {
        parts.insert(0, b"");
        parts.push(b"");
    }
    join(parts, call.bytes(1)?).map(Value::string)
}

/// Repeats `bytes` as many times as the first argument says.
fn repeat(call: &Call, bytes: &[u8]) -> Result<Vec<u8>> {
    let mut repeated = Buffer::default();
    repeated.repeat(bytes, call.int(0)?.try_into().map_err(|_| "the count is negative")?)?;
    Ok(repeated.into_bytes())
}

fn indent(call: &Call, start: &[u8]) -> Result<Value> {
    let margin = repeat(call, b" ")?;
    let lines = join(call.bytes(1)?.split(|byte| *byte == b'\n'), &[b"\n", &*margin].concat())?;
    Ok(Value::string([start, &margin, &lines].concat()))
}

fn substring(call: &Call) -> Result<Value> {
    let whole = call.bytes(2)?;
    let part = match (usize::try_from(call.int(0)?), usize::try_from(call.int(1)?)) {
        (Ok(start), end) => whole.get(start..end.unwrap_or(usize::MAX).min(whole.len())),
        (Err(_), end) => end.ok().and_then(|end| whole.get(..end)),
    };
    part.map(Value::string).ok_or_else(|| "the bounds are out of range".into())
}

/// Shortens the text to `width` bytes, including the ellipses. The byte at `offset` stays in the result.
fn abbreviate(whole: &[u8], offset: i64, width: i64) -> Value {
    let least = if offset > 0 { 7 } else { 4 };
    if width < least || whole.len() as i64 <= width {
        return Value::string(whole);
    }
    let room = width as usize - ELLIPSIS.len();
    let start = (offset.max(0) as usize).min(whole.len() - room);
    Value::string(match &whole[start..] {
        _ if start <= 4 => [&whole[..room], ELLIPSIS].concat(),
        rest if rest.len() > room => [ELLIPSIS, &rest[..room - ELLIPSIS.len()], ELLIPSIS].concat(),
        rest => [ELLIPSIS, rest].concat(),
    })
}

fn wrap(mut rest: &[u8], width: i64, line_end: &[u8], cuts_words: bool) -> Result<Value> {
    let width = width.max(1) as usize;
    let is_space = |byte: &u8| *byte == b' ';
    let mut lines = Vec::new();
    while rest.len() > width {
        if is_space(&rest[0]) {
            rest = &rest[1..];
            continue;
        }
        let (end, next) = match rest[..=width].iter().rposition(is_space) {
            Some(space) => (space, space + 1),
            None if cuts_words => (width, width),
            None => match rest.iter().position(is_space) {
                Some(space) => (space, space + 1),
                None => break,
            },
        };
        lines.push(&rest[..end]);
        rest = &rest[next..];
    }
    lines.push(rest);
    join(lines, if line_end.is_empty() { b"\n" } else { line_end }).map(Value::string)
}
