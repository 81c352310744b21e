//! Regular expressions, read as Go reads them and paid for from a budget.

use std::collections::HashMap;

use capstan_gotemplate::regex_dialect::translate;
use parking_lot::Mutex;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;

use super::budget::{self, Budget};
use super::memo::{Compiled, Memo};

const MAX_COMPILED_BYTES: usize = 2 << 20;
const TOO_LARGE: &str = "it exceeds the limit of 2 MiB compiled";
/// The report drops faults that are found with no budget left, and names the budget instead.
const OVER_BUDGET: &str = "there are no steps left to compile it";

const STEPS_PER_PATTERN: usize = 200;
const STEPS_PER_SOURCE_BYTE: usize = 20;
/// `\pL` stands for hundreds of ranges.
const STEPS_PER_UNICODE_CLASS: usize = 500;
/// Folding the case of a class visits each of its characters.
const STEPS_PER_FOLDED_CLASS: usize = 10_000;
const COMPILED_BYTES_PER_STEP: usize = 8;

/// The patterns of one Cluster or class. Each is paid for once, whether or not it was compiled before.
#[derive(Default)]
pub(super) struct Patterns(Mutex<HashMap<String, Compiled<Regex>>>);

impl Patterns {
    pub(super) fn compile(&self, source: &str, budget: &Budget) -> Compiled<Regex> {
        static COMPILED: Memo<Regex> = Memo::new();
        let pay = |steps: usize| budget.affords(steps as u64).then_some(()).ok_or(OVER_BUDGET);
        pay(budget::of_bytes(source.len()) as usize)?;
        if let Some(known) = self.0.lock().get(source) {
            return known.clone();
        }
        pay(steps_to_parse(source))?;
        // A search needs about as much memory again, and a pattern keeps that for its next one.
        let compiled =
            COMPILED.get(source, || build(source).map(|regex| (regex.clone(), 4 * regex.memory_usage())));
        let bytes = match &compiled {
            Ok(regex) => regex.memory_usage(),
            Err(problem) if problem == TOO_LARGE => MAX_COMPILED_BYTES,
            Err(_) => 0,
        };
        pay(bytes / COMPILED_BYTES_PER_STEP)?;
        self.0.lock().insert(source.to_owned(), compiled.clone());
        compiled
    }
}

/// At worst, every byte of the text visits every state.
pub(super) fn steps_to_search(regex: &Regex, text_bytes: usize) -> u64 {
    budget::of_bytes(text_bytes).saturating_mul(1 + regex.memory_usage() as u64 / 256)
}

fn steps_to_parse(source: &str) -> usize {
    let unicode_classes = source.matches(r"\p").count() + source.matches(r"\P").count();
    let sets_flag_i =
        |group: &str| group.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i');
    let folds_case = source.split("(?").skip(1).any(sets_flag_i);
    let folded_classes = if folds_case { source.matches('[').count() + unicode_classes } else { 0 };
    STEPS_PER_PATTERN
        + source.len() * STEPS_PER_SOURCE_BYTE
        + unicode_classes * STEPS_PER_UNICODE_CLASS
        + folded_classes * STEPS_PER_FOLDED_CLASS
}

fn build(source: &str) -> Result<Regex, String> {
    let translated = translate(source).ok_or("Go's syntax does not allow it")?;
    // The faster engines grow caches of up to megabytes for each pattern, and values are short.
    let config = Regex::config()
        .nfa_size_limit(Some(MAX_COMPILED_BYTES))
        .which_captures(WhichCaptures::Implicit)
        .auto_prefilter(false)
        .dfa(false)
        .hybrid(false)
        .onepass(false)
        .backtrack(false);
    Regex::builder().configure(config).build(&translated).map_err(|error| match error.syntax_error() {
        // The lines before the last one draw the translated pattern.
        Some(error) => {
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        }
        None => TOO_LARGE.to_owned(),
    })
}
