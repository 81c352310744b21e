//! Suppresses warnings and errors that repeat, and logs how many were suppressed.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

const WINDOW: Duration = Duration::from_secs(60);
const LINES_PER_CAUSE: u32 = 5;
/// The most causes that are told apart for one log statement. Any further causes count as one, in case [`error_signature`] fails
/// to recognize that they are the same.
const MAX_CAUSES: usize = 20;
const SUMMARY: &str = "capstan::repeats";

#[derive(Clone, Default)]
pub(crate) struct RepeatFilter(Arc<Mutex<HashMap<Identifier, HashMap<String, RepeatCount>>>>);

struct RepeatCount {
    count: u32,
    message: String,
    latest_cause: String,
}

impl RepeatFilter {
    pub(crate) async fn summarize_for_ever(self) {
        loop {
            tokio::time::sleep(WINDOW).await;
            self.summarize();
        }
    }

    /// Logs the counts of suppressed lines, and starts a new window.
    pub(crate) fn summarize(&self) {
        let counts = std::mem::take(&mut *self.0.lock());
        for repeated in counts.into_values().flat_map(HashMap::into_values) {
            if repeated.count > LINES_PER_CAUSE {
                let count = repeated.count - LINES_PER_CAUSE;
                tracing::warn!(target: SUMMARY, count, line = repeated.message, error = repeated.latest_cause, "left out repeats");
            }
        }
    }
}

/// A [`RepeatFilter`] that lets every line through while `is_off` is true.
pub(crate) struct SwitchedFilter {
    pub filter: RepeatFilter,
    pub is_off: &'static AtomicBool,
}

impl<S: Subscriber> Layer<S> for SwitchedFilter {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() > Level::WARN
            || metadata.target() == SUMMARY
            || self.is_off.load(Ordering::Relaxed)
        {
            return true;
        }
        let mut line = Line::default();
        event.record(&mut line);
        let mut counts = self.filter.0.lock();
        let causes = counts.entry(metadata.callsite()).or_default();
        let cause = Some(error_signature(&line.cause))
            .filter(|cause| causes.len() < MAX_CAUSES || causes.contains_key(cause));
        let fresh = RepeatCount { count: 0, message: line.message, latest_cause: String::new() };
        let repeated = causes.entry(cause.unwrap_or_default()).or_insert(fresh);
        repeated.count = repeated.count.saturating_add(1);
        repeated.latest_cause = line.cause;
        repeated.count <= LINES_PER_CAUSE
    }
}

#[derive(Default)]
struct Line {
    message: String,
    cause: String,
}

impl tracing::field::Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            "error" | "cause" => self.cause = format!("{value:?}"),
            _ => {}
        }
    }
}

/// The plain words of an error, without the names, numbers and addresses that differ from one time to the next.
pub fn error_signature(error: &str) -> String {
    // What comes before the first colon is the step that failed, which names its object.
    let cause = error.split_once(": ").map_or(error, |(_, cause)| cause);
    let words = cause.split_whitespace().map(|word| word.trim_end_matches([':', ',', ';', '.']));
    words.filter(|word| word.chars().all(char::is_alphabetic)).collect::<Vec<_>>().join(" ")
}
