//! Compiles regular expressions with Go's syntax, and charges the work to a step budget.

use std::collections::HashMap;

use capstan_gotemplate::regex_dialect::translate;
use parking_lot::Mutex;
use regex_automata::meta::Regex;
use regex_automata::nfa::thompson::WhichCaptures;

use super::budget::{self, StepBudget};
use super::compile_cache::{CompileCache, Compiled};

const MAX_COMPILED_BYTES: usize = 2 << 20;
const TOO_LARGE: &str = "it exceeds the limit of 2 MiB compiled";
/// Users never see this: the report drops faults that are found after the budget is spent, and reports the budget.
const OVER_BUDGET: &str = "there are no steps left to compile it";

const STEPS_PER_PATTERN: usize = 200;
const STEPS_PER_SOURCE_BYTE: usize = 20;
/// `\pL` stands for hundreds of ranges.
const STEPS_PER_UNICODE_CLASS: usize = 500;
/// Folding the case of a class visits each of its characters.
const STEPS_PER_FOLDED_CLASS: usize = 10_000;
const COMPILED_BYTES_PER_STEP: usize = 8;

/// The compiled patterns of one Cluster or class. Each is charged to the budget once, even if the process-wide cache
/// already had it.
#[derive(Default)]
pub(super) struct Patterns(Mutex<HashMap<String, Compiled<Regex>>>);

impl Patterns {
    pub(super) fn compile(&self, source: &str, budget: &StepBudget) -> Compiled<Regex> {
        static COMPILED: CompileCache<Regex> = CompileCache::new();
        let pay = |steps: usize| budget.try_spend(steps as u64).then_some(()).ok_or(OVER_BUDGET);
        pay(budget::of_bytes(source.len()) as usize)?;
        if let Some(known) = self.0.lock().get(source) {
            return known.clone();
        }
        pay(steps_to_parse(source))?;
        // The size allows for the scratch memory of a search, which is about as large as the pattern and is kept for
        // the next search.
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

/// The worst case for one search, in which every byte of the text is tried in every state of the automaton.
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
        // Only the last line is kept. The others show the translated pattern, which is not what the user wrote.
        Some(error) => {
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ").to_owned()
        }
        None => TOO_LARGE.to_owned(),
    })
}
