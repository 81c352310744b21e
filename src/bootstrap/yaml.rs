//! Writes YAML for cloud-init, which first runs the whole text through jinja and then reads it as YAML 1.1.
//!
//! A general YAML writer breaks both steps. It leaves `on` or `1:30` unquoted, which YAML 1.1 does not read as strings,
//! and it escapes the quotes inside a jinja expression. This writer puts text with jinja in a literal block, where
//! neither the expression nor its result needs escaping.
//!
//! The YAML files inside the cloud-config are laid out as Cluster API lays them out, because users' commands edit them
//! line by line.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// Writes one document, whose root is a mapping.
pub type Writer = fn(&Value) -> String;

#[derive(Clone, Copy, PartialEq)]
enum Style {
    CloudConfig,
    JinjaFile,
    File,
}

/// Writes the cloud-config itself.
pub fn cloud_config(root: &Value) -> String {
    write(root, Style::CloudConfig)
}

/// Writes a file that is embedded in the cloud-config, and so goes through jinja too.
pub fn jinja_file(root: &Value) -> String {
    write(root, Style::JinjaFile)
}

/// Writes a file that does not go through jinja, so jinja's tags are ordinary text.
pub fn literal(root: &Value) -> String {
    write(root, Style::File)
}

fn write(root: &Value, style: Style) -> String {
    let mut out = String::new();
    write_members(&mut out, root, 0, style);
    out
}

/// Writes the entries of a mapping or the items of a list. The first continues the current line, so that a list item
/// can start with `- key:`.
fn write_members(out: &mut String, collection: &Value, indent: usize, style: Style) {
    let members: Vec<(String, &Value)> = match collection {
        Value::Object(map) => {
            map.iter().map(|(key, value)| (format!("{}:", inline(key, style)), value)).collect()
        }
        Value::Array(items) => items.iter().map(|item| ("-".to_owned(), item)).collect(),
        _ => Vec::new(),
    };
    for (position, (lead, value)) in members.into_iter().enumerate() {
        if position > 0 {
            out.push_str(&" ".repeat(indent));
        }
        out.push_str(&lead);
        let has_members = value.as_object().is_some_and(|map| !map.is_empty())
            || value.as_array().is_some_and(|items| !items.is_empty());
        match value {
            Value::String(text)
                if style == Style::JinjaFile && has_jinja(text) && text.chars().all(is_printable) =>
            {
                out.push_str(&format!(" '{}'\n", escape_around_tags(text, |part| part.replace('\'', "''"))));
            }
            Value::String(text) if style != Style::File && fits_block(text) => {
                write_block(out, text, indent + 2)
            }
            Value::String(text) => out.push_str(&format!(" {}\n", inline(text, style))),
            _ if !has_members => out.push_str(&format!(" {value}\n")),
            _ if collection.is_array() => {
                out.push(' ');
                write_members(out, value, indent + 2, style);
            }
            _ => {
                let indent =
                    if value.is_array() && style != Style::CloudConfig { indent } else { indent + 2 };
                out.push_str(&format!("\n{}", " ".repeat(indent)));
                write_members(out, value, indent, style);
            }
        }
    }
}

fn has_jinja(text: &str) -> bool {
    ["{{", "{%", "{#"].iter().any(|opener| text.contains(opener))
}

/// Whether the character can be written without an escape. YAML 1.1 would read the three Unicode line breaks as `\n`.
fn is_printable(character: char) -> bool {
    !character.is_control()
        && !matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// Whether to write the text as a literal block. It must have several lines or jinja, and nothing that needs an escape.
fn fits_block(text: &str) -> bool {
    (text.contains('\n') || has_jinja(text))
        && !text.trim().is_empty()
        && text.chars().all(|character| is_printable(character) || matches!(character, '\n' | '\t'))
}

fn write_block(out: &mut String, text: &str, indent: usize) {
    let text = protect_line_breaks(text);
    // Without an indentation indicator, YAML takes the indentation from the first line, which jinja may lengthen or
    // remove.
    let width = if text.starts_with(char::is_whitespace) || text.starts_with('{') { "2" } else { "" };
    let chomping = match text.strip_suffix('\n') {
        None => "-",
        Some(rest) if rest.ends_with('\n') || has_jinja(rest) => "+",
        Some(_) => "",
    };
    out.push_str(&format!(" |{width}{chomping}\n"));
    for line in text.split_terminator('\n') {
        if !line.is_empty() {
            out.push_str(&" ".repeat(indent));
        }
        out.push_str(line);
        out.push('\n');
    }
}

/// Some jinja tags remove the white space next to them. At the start or end of a block, that would remove the line
/// break that separates the block from the YAML around it. So an empty expression is added there.
fn protect_line_breaks(text: &str) -> String {
    const EMPTY: &str = "{{ '' }}";
    let (body, tail) = text.split_at(text.trim_end_matches('\n').len());
    let trims_before = ["{{-", "{%-", "{#-"].iter().any(|tag| body.trim_start().starts_with(tag));
    let trims_after = has_jinja(body) && ["-}}", "%}", "#}"].iter().any(|tag| body.trim_end().ends_with(tag));
    [if trims_before { EMPTY } else { "" }, body, if trims_after { EMPTY } else { "" }, tail].concat()
}

/// Writes a string on one line: unquoted if every YAML reader would take it for a string, and otherwise in double
/// quotes.
fn inline(text: &str, style: Style) -> String {
    const WORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    // Addresses, durations and tokens start with a digit. But no YAML number or date has two dots, or a letter other
    // than those listed here.
    let only_starts_like_a_number = text.starts_with(|first: char| first.is_ascii_digit())
        && (text.matches('.').count() > 1
            || text.contains(|letter: char| {
                letter.is_ascii_alphabetic() && !"abcdefoptxz".contains(letter.to_ascii_lowercase())
            }));
    let is_bare = (only_starts_like_a_number
        || text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '/'))
        && text
            .chars()
            .all(|character| character.is_ascii_alphanumeric() || "/._-:=,<%+@".contains(character))
        && !text.ends_with(':')
        && !WORDS.iter().any(|word| text.eq_ignore_ascii_case(word));
    let escaped = |part: &str| part.chars().map(escape).collect::<String>();
    match style {
        _ if is_bare => text.to_owned(),
        Style::File => format!("\"{}\"", escaped(text)),
        _ => format!("\"{}\"", escape_around_tags(text, escaped)),
    }
}

/// Applies `escaped` to the text outside jinja's tags. jinja replaces the tags before the YAML is read, so they must
/// not be escaped. A `raw` section survives jinja, so it is escaped like other text.
fn escape_around_tags(text: &str, escaped: impl Fn(&str) -> String) -> String {
    #[expect(clippy::expect_used, reason = "the pattern is a constant")]
    static TAG: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?s)(\{%-?\s*raw\s*-?%\}.*?\{%-?\s*endraw\s*-?%\})|\{\{.*?\}\}|\{%.*?%\}")
            .expect("valid")
    });
    let mut out = String::new();
    let mut done = 0;
    for tag in TAG.captures_iter(text).filter(|tag| tag.get(1).is_none()).filter_map(|tag| tag.get(0)) {
        out.push_str(&escaped(&text[done..tag.start()]));
        out.push_str(tag.as_str());
        done = tag.end();
    }
    out + &escaped(&text[done..])
}

fn escape(character: char) -> String {
    match character {
        '"' | '\\' => format!("\\{character}"),
        '\n' => "\\n".to_owned(),
        _ if is_printable(character) => character.to_string(),
        _ => format!("\\u{:04x}", u32::from(character)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn written(text: &str) -> String {
        cloud_config(&json!({"k": text})).strip_prefix("k: ").unwrap().to_owned()
    }

    #[test]
    fn strings_that_yaml_1_1_would_convert_are_quoted() {
        for text in [
            "on",
            "No",
            "y",
            "0644",
            "1:30",
            "~",
            "null",
            "1e3",
            "0x1f",
            "2026-01-01",
            "2026-01-01T00:00:00.5Z",
            "1_000",
            "1.5",
            "0o17",
            "0b1",
            "1:30.5",
            "=",
            "<<",
            "a:",
            "",
        ] {
            assert_eq!(written(text), format!("\"{text}\"\n"));
        }
        for text in ["/etc/a.conf", "10.0.0.0/16", "90s", "0a1b2c.0123456789klmnop", "memory.available<5%"] {
            assert_eq!(written(text), format!("{text}\n"));
        }
    }

    #[test]
    fn in_a_file_a_line_with_jinja_stays_one_line() {
        for (text, expected) in [
            (r#"{{- ds["a"] | d('\t') -}}"#, r#"'{{- ds["a"] | d('\t') -}}'"#),
            ("aws:///'{{ a }}' {% if b %}\\{% endif %}", "'aws:///''{{ a }}'' {% if b %}\\{% endif %}'"),
            ("{% raw %}{{ 'a' }}{% endraw %}", "'{% raw %}{{ ''a'' }}{% endraw %}'"),
        ] {
            assert_eq!(jinja_file(&json!({"k": text})), format!("k: {expected}\n"));
        }
    }

    #[test]
    fn jinja_is_never_escaped_and_never_swallows_a_line_break() {
        for (text, expected) in [
            (r#"{{ ds["a"] | d('\t') }}"#, "|2-\n  {{ ds[\"a\"] | d('\\t') }}\n"),
            ("a {% if b %}c{% endif %}", "|-\n  a {% if b %}c{% endif %}{{ '' }}\n"),
            ("{{ a -}} ", "|2-\n  {{ a -}} {{ '' }}\n"),
            ("{{- a -}}\n", "|2+\n  {{ '' }}{{- a -}}{{ '' }}\n"),
            ("\"{{ ds[\"a\"] }}\"\r\n", "\"\\\"{{ ds[\"a\"] }}\\\"\\u000d\\n\"\n"),
            ("{% raw %}{{ \"a\" }}{% endraw %}\r", "\"{% raw %}{{ \\\"a\\\" }}{% endraw %}\\u000d\"\n"),
        ] {
            assert_eq!(written(text), expected);
        }
    }

    proptest! {
        #[test]
        fn any_text_reads_back_unchanged(text in "[ \t\n\n\n\r\"'\\\\#:|>&*!%a0é\u{0}\u{85}\u{2028}\u{feff}😀-]{0,12}|[ \n\ta#-]{0,8}|[0-9][0-9.:_+%,<aesx-]{0,6}") {
            let root = json!({"a": text, "b": [text, {"c": text, "d": [[text, 1], {}]}], "e": {&text: true}});
            prop_assert_eq!(&serde_saphyr::from_str::<Value>(&literal(&root)).unwrap(), &root);
            prop_assert_eq!(&serde_saphyr::from_str::<Value>(&cloud_config(&root)).unwrap(), &root);
            prop_assert_eq!(serde_saphyr::from_str::<Value>(&jinja_file(&root)).unwrap(), root);
        }
    }
}
