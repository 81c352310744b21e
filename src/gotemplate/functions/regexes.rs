//! Sprig's regular expressions.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use regex::{Captures, Regex, RegexBuilder};
use regex_syntax::hir::{Hir, HirKind};

use super::call::Parameter::{Int, Text};
use super::call::{Call, Function, fixed};
use crate::Result;
use crate::bounds::{Budget, Buffer};
use crate::regex_dialect::translate;
use crate::text::is_letter_or_digit;
use crate::value::{ListOf, Value};

const MAX_PATTERN_BYTES: usize = 4096;
const MAX_COMPILED_BYTES: usize = 1 << 20;
const MAX_PATTERN_NESTING: u32 = 50;
/// Go's own limit, on the product of nested counts.
const MAX_REPEAT: u32 = 1000;
/// The cost of compiling a pattern. It allows about 100 different patterns in one rendering.
const STEPS_TO_COMPILE: usize = 10_000;
/// Three bytes can name a Unicode class of hundreds of ranges.
const STEPS_PER_PATTERN_BYTE: usize = 50;
/// [`STEPS_TO_COMPILE`] covers the memory of a compiled pattern up to this size.
const SMALL_COMPILED_BYTES: usize = 64 << 10;
const STEPS_FOR_LARGE_PATTERN: usize = 90_000;
/// The message says "or not supported" because a few patterns that Go accepts, such as one with a repeated group name,
/// get it too.
const REFUSED: &str = "the regular expression is invalid or not supported";

pub const FUNCTIONS: &[Function] = &[
    // As in sprig, a pattern that Go would refuse gives false. A pattern that only Capstan might refuse gives an error.
    fixed("regexMatch", &[Text, Text], |call| {
        call.budget.spend(source(call)?.len())?;
        if translate(source(call)?).is_none() { Ok(Value::Bool(false)) } else { is_match(call) }
    }),
    fixed("mustRegexMatch", &[Text, Text], is_match),
    fixed("regexFind", &[Text, Text], find),
    fixed("mustRegexFind", &[Text, Text], find),
    fixed("regexFindAll", &[Text, Text, Int], find_all),
    fixed("mustRegexFindAll", &[Text, Text, Int], find_all),
    fixed("regexSplit", &[Text, Text, Int], split),
    fixed("mustRegexSplit", &[Text, Text, Int], split),
    fixed("regexReplaceAll", &[Text, Text, Text], |call| replace(call, expand)),
    fixed("mustRegexReplaceAll", &[Text, Text, Text], |call| replace(call, expand)),
    fixed("regexReplaceAllLiteral", &[Text, Text, Text], |call| {
        replace(call, |text, _, output| output.push(text))
    }),
    fixed("mustRegexReplaceAllLiteral", &[Text, Text, Text], |call| {
        replace(call, |text, _, output| output.push(text))
    }),
    fixed("regexQuoteMeta", &[Text], |call| {
        let escaped =
            |byte: &u8| br"\.+*?()|[]{}^$".contains(byte).then_some(b'\\').into_iter().chain([*byte]);
        Ok(Value::string(call.bytes(0)?.iter().flat_map(escaped).collect::<Vec<u8>>()))
    }),
];

/// The patterns that this rendering has compiled, so that a loop compiles each only once.
#[derive(Default)]
pub struct Patterns(RefCell<HashMap<String, Rc<Pattern>>>);

struct Pattern {
    regex: Regex,
    /// An estimate of the work for each byte of text: how many of the automaton's states can be active at once.
    weight: usize,
    longest_match: Option<usize>,
}

impl Pattern {
    fn compile(text: &str, budget: &Budget) -> Result<Self> {
        budget.spend(STEPS_TO_COMPILE + text.len() * STEPS_PER_PATTERN_BYTE)?;
        let translated = translate(text).ok_or(REFUSED)?;
        // Folding the case of a class visits each of its characters, and a class can hold a million.
        if translated
            .split("(?")
            .skip(1)
            .any(|group| group.trim_start_matches(['m', 's', 'U']).starts_with('i'))
        {
            budget.spend(translated.matches('[').count() * STEPS_TO_COMPILE)?;
        }
        let mut parser = regex_syntax::ParserBuilder::new().nest_limit(MAX_PATTERN_NESTING).build();
        let tree =
            parser.parse(&translated).ok().filter(|tree| repeats(tree) <= MAX_REPEAT).ok_or(REFUSED)?;
        let build =
            |limit: usize| RegexBuilder::new(&translated).size_limit(limit).dfa_size_limit(limit / 4).build();
        let regex = match build(SMALL_COMPILED_BYTES) {
            Ok(regex) => regex,
            Err(_) => {
                budget.spend(STEPS_FOR_LARGE_PATTERN)?;
                build(MAX_COMPILED_BYTES).map_err(|_| {
                    format!("the regular expression exceeds the limit of {MAX_COMPILED_BYTES} bytes compiled")
                })?
            }
        };
        let weight = weight(&tree).saturating_mul(1 + regex.captures_len() / 8);
        Ok(Self { regex, weight, longest_match: tree.properties().maximum_len() })
    }
}

/// How many times the root of `tree` repeats. Without an upper bound, this is the lower bound. It is at least 1.
fn count(tree: &Hir) -> u32 {
    match tree.kind() {
        HirKind::Repetition(repetition) => repetition.max.unwrap_or(repetition.min).max(1),
        _ => 1,
    }
}

/// The greatest product of nested repetition counts.
fn repeats(tree: &Hir) -> u32 {
    tree.kind().subs().iter().map(repeats).max().unwrap_or(1).saturating_mul(count(tree))
}

fn weight(tree: &Hir) -> usize {
    match tree.kind() {
        HirKind::Literal(literal) => literal.0.len(),
        other => other.subs().iter().map(weight).sum::<usize>().max(1) * count(tree) as usize,
    }
}

fn source<'a>(call: &'a Call) -> Result<&'a str> {
    let source = Some(call.text(0)?).filter(|source| source.len() <= MAX_PATTERN_BYTES);
    source.ok_or_else(|| format!("the regular expression exceeds the limit of {MAX_PATTERN_BYTES} bytes"))
}

/// Calls `visit` with the first `limit` matches of the pattern (argument 0) in the text (argument 1).
fn each_match<'a>(
    call: &'a Call,
    limit: usize,
    mut visit: impl FnMut(Captures<'a>) -> Result<()>,
) -> Result<()> {
    let (source, text) = (source(call)?, call.text(1)?);
    let known = call.patterns.0.borrow().get(source).cloned();
    let pattern = match known {
        Some(pattern) => pattern,
        None => Rc::new(Pattern::compile(source, call.budget)?),
    };
    call.patterns.0.borrow_mut().insert(source.to_owned(), pattern.clone());
    let pay = |bytes: usize| call.budget.spend_bytes(bytes.saturating_mul(pattern.weight));
    pay(text.len())?;
    for captures in pattern.regex.captures_iter(text).take(limit) {
        // A search may have read far past its match, and the next reads all of that again.
        let remaining = text.len() - captures.get_match().end();
        pay(remaining.min(pattern.longest_match.unwrap_or(usize::MAX)))?;
        call.budget.spend(captures.len())?;
        visit(captures)?;
    }
    Ok(())
}

fn matches<'a>(call: &'a Call, limit: usize) -> Result<Vec<regex::Match<'a>>> {
    let mut found = Vec::new();
    each_match(call, limit, |captures| {
        found.push(captures.get_match());
        Ok(())
    })?;
    Ok(found)
}

fn is_match(call: &Call) -> Result<Value> {
    Ok(Value::Bool(!matches(call, 1)?.is_empty()))
}

fn find(call: &Call) -> Result<Value> {
    Ok(Value::string(matches(call, 1)?.first().map_or("", regex::Match::as_str)))
}

/// The limit on the number of results, from argument 2. A negative number means no limit.
fn result_limit(call: &Call) -> Result<usize> {
    Ok(call.int(2)?.try_into().unwrap_or(usize::MAX))
}

fn find_all(call: &Call) -> Result<Value> {
    Ok(match matches(call, result_limit(call)?)? {
        found if found.is_empty() => Value::nil_list(ListOf::Strings),
        found => Value::strings(found.iter().map(regex::Match::as_str)),
    })
}

fn split(call: &Call) -> Result<Value> {
    let (text, limit) = (call.text(1)?, result_limit(call)?);
    let separators = matches(call, limit)?;
    if limit == 0 {
        return Ok(Value::nil_list(ListOf::Strings));
    }
    if text.is_empty() && call.any(0).is_true() {
        return Ok(Value::strings([""]));
    }
    // An empty match at either end of the text cuts nothing off.
    let mut parts = Vec::new();
    let mut start = 0;
    let cuts = separators.iter().filter(|separator| separator.end() > 0 && separator.start() < text.len());
    for separator in cuts.take(limit - 1) {
        parts.push(&text[start..separator.start()]);
        start = separator.end();
    }
    parts.extend((!text.is_empty()).then(|| &text[start..]));
    Ok(Value::strings(parts))
}

fn replace(call: &Call, write: fn(&str, &Captures, &mut Buffer) -> Result<()>) -> Result<Value> {
    let (text, replacement) = (call.text(1)?, call.text(2)?);
    let references = replacement.matches('$').count();
    let (mut output, mut start) = (Buffer::default(), 0);
    each_match(call, usize::MAX, |captures| {
        call.budget.spend_bytes(replacement.len())?;
        call.budget.spend(references)?;
        output.push(&text[start..captures.get_match().start()])?;
        start = captures.get_match().end();
        write(replacement, &captures, &mut output)
    })?;
    output.push(&text[start..])?;
    Ok(Value::string(output.into_bytes()))
}

/// Writes a replacement, expanding `$1` and `${name}` as Go does. `$1x` means the group named `1x`, and a group that
/// does not exist is empty.
fn expand(mut rest: &str, captures: &Captures, output: &mut Buffer) -> Result<()> {
    while let Some((before, after)) = rest.split_once('$') {
        output.push(before)?;
        let (inside, closing) = after.strip_prefix('{').map_or((after, ""), |inside| (inside, "}"));
        let tail = inside.trim_start_matches(|next| next == '_' || is_letter_or_digit(next));
        let name = &inside[..inside.len() - tail.len()];
        let Some(tail) = tail.strip_prefix(closing).filter(|_| !name.is_empty()) else {
            output.push("$")?;
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        };
        let group = match name.parse() {
            Ok(number) if name == "0" || !name.starts_with('0') => captures.get(number),
            _ => captures.name(&format!("_{name}")),
        };
        output.push(group.map_or("", |group| group.as_str()))?;
        rest = tail;
    }
    output.push(rest)
}
