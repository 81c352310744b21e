//! Regular expressions, read as Go reads them.

use std::sync::Arc;

use regex::{Regex, RegexBuilder};

use super::memo::Memo;

const MAX_COMPILED_BYTES: usize = 2 << 20;

pub(super) fn compile(pattern: &str) -> Result<Arc<Regex>, String> {
    static COMPILED: Memo<Regex> = Memo::new();
    COMPILED.get(pattern, || {
        let built = RegexBuilder::new(&translate(pattern)).size_limit(MAX_COMPILED_BYTES).build();
        // The lines before the last one draw the translated pattern.
        built.map_err(|error| {
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        })
    })
}

/// Go's `\d`, `\s`, `\w` and `\b` know only ASCII, and it takes as literal much that is syntax or an error in Rust.
fn translate(pattern: &str) -> String {
    let (mut output, mut rest) = (String::new(), pattern);
    while let Some(letter) = take(&mut rest) {
        match letter {
            '\\' => output += &escape(&mut rest).text,
            '[' => class(&mut rest, &mut output),
            '{' if !starts_count(rest) => output += r"\{",
            _ => output.push(letter),
        }
    }
    output
}

fn take(rest: &mut &str) -> Option<char> {
    let letter = rest.chars().next()?;
    *rest = &rest[letter.len_utf8()..];
    Some(letter)
}

fn starts_count(rest: &str) -> bool {
    let is_count = |(inner, _): (&str, &str)| inner.chars().all(|it| it.is_ascii_digit() || it == ',');
    rest.starts_with(|first: char| first.is_ascii_digit()) && rest.split_once('}').is_some_and(is_count)
}

struct Atom {
    text: String,
    /// It stands for many characters, so it cannot start a range.
    is_set: bool,
}

fn literal(letter: char) -> Atom {
    Atom { text: regex::escape(letter.encode_utf8(&mut [0; 4])), is_set: false }
}

/// `rest` starts after the backslash.
fn escape(rest: &mut &str) -> Atom {
    let Some(letter) = take(rest) else { return Atom { text: "\\".to_owned(), is_set: false } };
    let text = match letter {
        'd' => "[0-9]".to_owned(),
        'D' => "[^0-9]".to_owned(),
        'w' => "[0-9A-Za-z_]".to_owned(),
        'W' => "[^0-9A-Za-z_]".to_owned(),
        's' => r"[\t\n\f\r ]".to_owned(),
        'S' => r"[^\t\n\f\r ]".to_owned(),
        'b' | 'B' => format!(r"(?-u:\{letter})"),
        'Q' => {
            let (quoted, tail) = rest.split_once(r"\E").unwrap_or((rest, ""));
            *rest = tail;
            regex::escape(quoted)
        }
        'p' | 'P' | 'x' if rest.starts_with('{') => {
            let (name, tail) = rest.split_at(rest.find('}').map_or(rest.len(), |end| end + 1));
            *rest = tail;
            format!(r"\{letter}{name}")
        }
        'p' | 'P' => format!(r"\{letter}{}", take(rest).unwrap_or_default()),
        _ if letter.is_ascii_punctuation() => return literal(letter),
        _ => format!(r"\{letter}"),
    };
    Atom { text, is_set: "dDwWsSpP".contains(letter) }
}

/// `rest` starts after the opening bracket.
fn class(rest: &mut &str, output: &mut String) {
    output.push('[');
    if let Some(tail) = rest.strip_prefix('^') {
        output.push('^');
        *rest = tail;
    }
    let mut is_first = true;
    while is_first || !rest.starts_with(']') {
        let Some(low) = member(rest) else { return };
        is_first = false;
        *output += &low.text;
        if let Some(tail) = rest.strip_prefix('-').filter(|tail| !low.is_set && !tail.starts_with(']')) {
            *rest = tail;
            output.push('-');
            output.extend(member(rest).map(|high| high.text));
        }
    }
    output.extend(take(rest));
}

fn member(rest: &mut &str) -> Option<Atom> {
    if let Some((name, tail)) = rest.strip_prefix("[:").and_then(|inner| inner.split_once(":]")) {
        *rest = tail;
        return Some(Atom { text: format!("[:{name}:]"), is_set: true });
    }
    take(rest).map(|letter| if letter == '\\' { escape(rest) } else { literal(letter) })
}
