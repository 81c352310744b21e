//! Takes the values of fields out of error messages, and leaves their paths and causes.
//!
//! A message goes into conditions, events and the log, and a value may be a secret that came from a variable.

use std::collections::HashSet;

use serde_json::Value;

const REDACTED: &str = "[redacted]";
const MAX_MESSAGE_BYTES: usize = 2_000;
/// What comes before a value in the messages of Kubernetes' validation, of server-side apply and of serde.
const INTRODUCTIONS: [&str; 9] = [
    "Invalid value: ",
    "Unsupported value: ",
    "Duplicate value: ",
    "Not found: ",
    "for key ",
    ", got ",
    "invalid type: string ",
    "invalid value: string ",
    "failed to parse ",
];
/// Shorter text is not redacted, because it appears in messages by chance.
const SHORTEST_SECRET: usize = 4;

/// Redacts the values that follow one of the [`INTRODUCTIONS`]. It also cuts the message to a length that suits a
/// condition.
pub(crate) fn without_values(message: &str) -> String {
    let (mut result, mut rest) = (String::new(), message);
    while let Some(letter) = rest.chars().next().filter(|_| result.len() < MAX_MESSAGE_BYTES) {
        result.push(letter);
        rest = &rest[letter.len_utf8()..];
        if INTRODUCTIONS.iter().any(|words| result.ends_with(words)) && starts_with_value(rest) {
            result.push_str(REDACTED);
            rest = &rest[length_of_value(rest)..];
        }
    }
    result
}

/// Some messages have no value, and continue with the cause. A value is JSON, or Go's notation such as
/// `v1.Taint{Key:"a"}`.
fn starts_with_value(text: &str) -> bool {
    let after_name = text.trim_start_matches(|it: char| it.is_ascii_alphanumeric() || "&*._".contains(it));
    after_name.starts_with(['"', '{', '[', '('])
        || text.starts_with(|it: char| it.is_ascii_digit() || it == '-')
}

/// A value ends at the first separator that is outside quotes and brackets.
fn length_of_value(text: &str) -> usize {
    let (mut depth, mut is_quoted, mut is_escaped) = (0_usize, false, false);
    for (position, byte) in text.bytes().enumerate() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' if is_quoted => is_escaped = true,
            b'"' => is_quoted = !is_quoted,
            _ if is_quoted => {}
            b'{' | b'[' | b'(' => depth += 1,
            b'}' | b']' | b')' if depth > 0 => depth -= 1,
            b'}' | b']' | b')' | b':' | b',' | b'\n' if depth == 0 => return position,
            _ => {}
        }
    }
    text.len()
}

/// For webhooks and CEL rules, which word their messages freely: hides whatever repeats text from the object that was
/// sent. Its metadata, name included, is not secret.
pub(crate) fn without_text_of(object: &Value, message: &str) -> String {
    let mut texts: HashSet<&str> = HashSet::new();
    for field in ["spec", "data", "stringData"] {
        collect_texts(&object[field], &mut texts);
    }
    let name: &str = object["metadata"]["name"].as_str().unwrap_or_default();
    let may_be_secret = |text: &&str| text.len() >= SHORTEST_SECRET && *text != name;

    // A message may have escaped these characters, so the text between them is what is looked for.
    let pieces =
        texts.iter().flat_map(|text| text.split(|it: char| it.is_control() || "\"\\&<>".contains(it)));
    // A message may also quote only part of a value, such as the argument of a flag.
    let quotations = message.split(['"', '\'']).filter(may_be_secret);
    let quotations = quotations.filter(|quoted| texts.iter().any(|text| text.contains(quoted)));

    let mut is_hidden = vec![false; message.len()];
    for secret in pieces.map(str::trim).filter(may_be_secret).chain(quotations) {
        for (start, _) in message.match_indices(secret) {
            let end = start + secret.len();
            if stands_alone(&message[..start], &message[end..]) {
                is_hidden[start..end].fill(true);
            }
        }
        // A long message has been cut, perhaps in the middle of the text.
        if message.len() >= MAX_MESSAGE_BYTES
            && let Some(first) = secret.get(..secret.ceil_char_boundary(SHORTEST_SECRET))
            && let Some((start, _)) =
                message.match_indices(first).find(|(start, _)| secret.starts_with(&message[*start..]))
        {
            is_hidden[start..].fill(true);
        }
    }
    let mut result = String::new();
    for (position, letter) in message.char_indices() {
        if !is_hidden[position] {
            result.push(letter);
        } else if !result.ends_with(REDACTED) {
            result.push_str(REDACTED);
        }
    }
    result
}

/// Whether the text between these is neither part of a longer word nor of a field's path.
fn stands_alone(before: &str, after: &str) -> bool {
    let follows_word = before.ends_with(|it: char| it.is_alphanumeric() || it == '.');
    let follows_escape =
        ["\\n", "\\r", "\\t", "\\u0026", "\\u003c", "\\u003e"].iter().any(|escape| before.ends_with(escape));
    (!follows_word || follows_escape) && !after.starts_with(char::is_alphanumeric)
}

fn collect_texts<'a>(value: &'a Value, texts: &mut HashSet<&'a str>) {
    match value {
        Value::String(text) => _ = texts.insert(text),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(item, texts)),
        Value::Object(fields) => fields.values().for_each(|field| collect_texts(field, texts)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_in_any_notation_goes_and_its_cause_stays() {
        for value in [
            r#""a\": b, é""#,
            "-12.5",
            r#"{"a": ["b", "}"]}"#,
            r#"map[string]interface {}{"a":"b"}"#,
            r#"v1.Spec{Key:(*string)(nil), Size:"b"}"#,
        ] {
            let message =
                |value| format!("[spec.a: Invalid value: {value}: is immutable, spec.b: Not found: {value}]");
            assert_eq!(without_values(&message(value)), message(REDACTED));
        }
        for kept in ["spec.a: Invalid value: failed rule: self > 1", ".spec.a: expected numeric, got string"]
        {
            assert_eq!(without_values(kept), kept);
        }
    }

    #[test]
    fn text_that_is_escaped_or_cut_off_is_hidden_too() {
        let object = json!({"spec": {"a": "open&sesame", "b": "correct horse battery"}});
        assert_eq!(
            without_text_of(&object, r#"{"a":"open\u0026sesame"}"#),
            r#"{"a":"[redacted]\u0026[redacted]"}"#
        );
        let long = without_values(&format!("{} correct horse battery", "x".repeat(MAX_MESSAGE_BYTES - 12)));
        assert!(without_text_of(&object, &long).ends_with("x [redacted]"));
    }

    #[test]
    fn a_freely_worded_message_loses_what_it_repeats_of_the_object() {
        let spec =
            json!({"a": ["--token=hunter2", "first line\nsecond line"], "kind": "size", "cluster": "demo"});
        let object = json!({"metadata": {"name": "demo"}, "spec": spec});
        for (message, expected) in [
            ("--token=hunter2 is not allowed", "[redacted] is not allowed"),
            ("token 'hunter2' has expired", "token '[redacted]' has expired"),
            (r#"cannot parse "first line\nsecond line""#, r#"cannot parse "[redacted]\n[redacted]""#),
            (r#"Host "demo": spec.size is oversized"#, r#"Host "demo": spec.size is oversized"#),
        ] {
            assert_eq!(without_text_of(&object, message), expected);
        }
    }
}
