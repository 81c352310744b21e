//! Sprig's JSON functions, which write and read JSON as Go's `encoding/json` does.

use serde::de::IgnoredAny;

use super::call::Parameter::{Any, Text};
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::bounds::{Budget, Buffer};
use crate::format::float;
use crate::text::characters;
use crate::value::{Map, Value};

pub const FUNCTIONS: &[Function] = &[
    fixed("toJson", &[Any], |call| Ok(write(call, Style::Compact)?.unwrap_or(Value::string("")))),
    fixed("toPrettyJson", &[Any], |call| Ok(write(call, Style::Pretty)?.unwrap_or(Value::string("")))),
    fixed("toRawJson", &[Any], |call| must_write(call, Style::Raw)),
    fixed("mustToJson", &[Any], |call| must_write(call, Style::Compact)),
    fixed("mustToPrettyJson", &[Any], |call| must_write(call, Style::Pretty)),
    fixed("mustToRawJson", &[Any], |call| must_write(call, Style::Raw)),
    fixed("fromJson", &[Text], |call| Ok(read(call)?.unwrap_or(Value::Nil))),
    fixed("mustFromJson", &[Text], |call| read(call)?.ok_or_else(|| "the text is not JSON".into())),
];

/// Returns `None` if the text is not JSON.
fn read(call: &Call) -> Result<Option<Value>> {
    let text = call.text(0)?;
    let count = |marks: &[char]| text.matches(marks).count();
    call.budget.spend(count(&[',', '[']) + count(&['{']) * Map::STEPS)?;
    match serde_json::from_str(text) {
        Ok(json) => Value::from_json(&json).map(Some),
        // Go parses such text successfully, so returning nil would differ from Go.
        Err(_) if serde_json::from_str::<IgnoredAny>(text).is_ok() => {
            Err("JSON with too deep nesting, too large a number or a lone surrogate is not supported".into())
        }
        Err(_) => Ok(None),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    Compact,
    Pretty,
    /// Compact, and `<`, `>` and `&` are not escaped.
    Raw,
}

fn must_write(call: &Call, style: Style) -> Result<Value> {
    write(call, style)?.ok_or_else(|| "JSON has no infinity or NaN".into())
}

/// Returns `None` if the value contains a number that is not finite.
fn write(call: &Call, style: Style) -> Result<Option<Value>> {
    let mut writer = Writer { output: Buffer::default(), style, budget: call.budget, is_finite: true };
    writer.value(call.any(0), 0)?;
    let bytes = writer.output.into_bytes();
    call.budget.spend_bytes(bytes.len())?;
    Ok(writer.is_finite.then(|| Value::string(bytes)))
}

struct Writer<'a> {
    output: Buffer,
    style: Style,
    budget: &'a Budget,
    is_finite: bool,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<()> {
        self.budget.visit(depth)?;
        match value {
            Value::Bool(flag) => self.output.push(flag.to_string()),
            Value::Int(number, _) => self.output.push(number.to_string()),
            Value::Float(number) if number.is_finite() => self.output.push(float::json(*number)),
            Value::Float(_) => {
                self.is_finite = false;
                Ok(())
            }
            Value::String(bytes) => self.string(bytes),
            Value::Version(version) => self.string(version.to_string().as_bytes()),
            Value::Struct(_) => self
                .string(&value.as_time().ok_or("a certificate in JSON is not supported")?.json(self.budget)?),
            Value::List(list) if !list.is_nil => {
                self.collection(["[", "]"], list.items.borrow().iter().map(|item| (None, item)), depth)
            }
            Value::Map(map) if !map.is_nil => {
                let entries = map.entries.borrow();
                self.collection(["{", "}"], entries.iter().map(|(key, item)| (Some(&**key), item)), depth)
            }
            _ => self.output.push("null"),
        }
    }

    fn collection<'v>(
        &mut self,
        [opening, closing]: [&str; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'v [u8]>, &'v Value)>,
        depth: usize,
    ) -> Result<()> {
        self.output.push(opening)?;
        let count = entries.len();
        for (position, (key, item)) in entries.enumerate() {
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.string(key)?;
                self.output.push(if self.style == Style::Pretty { ": " } else { ":" })?;
            }
            self.value(item, depth + 1)?;
            if position + 1 < count { self.output.push(",") } else { self.new_line(depth) }?;
        }
        self.output.push(closing)
    }

    fn new_line(&mut self, depth: usize) -> Result<()> {
        if self.style == Style::Pretty {
            self.output.push("\n")?;
            self.output.repeat(b"  ", depth)?;
        }
        Ok(())
    }

    fn string(&mut self, bytes: &[u8]) -> Result<()> {
        self.output.push("\"")?;
        for (character, bytes) in characters(bytes) {
            match character {
                None => self.output.push("\\ufffd"),
                Some('\x08') => self.output.push("\\b"),
                Some('\x0c') => self.output.push("\\f"),
                Some(short @ ('"' | '\\' | '\n' | '\r' | '\t')) => {
                    self.output.push(short.escape_default().to_string())
                }
                Some('<' | '>' | '&') if self.style == Style::Raw => self.output.push(bytes),
                Some(long @ (..' ' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}')) => {
                    self.output.push(format!("\\u{:04x}", u32::from(long)))
                }
                Some(_) => self.output.push(bytes),
            }?;
        }
        self.output.push("\"")
    }
}
