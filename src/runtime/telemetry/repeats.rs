//! Holds back warnings and errors that repeat, wherever they come from, and says how many there were.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

const WINDOW: Duration = Duration::from_secs(60);
const LINES_PER_CAUSE: u32 = 5;
/// For each statement in the code. Further causes count as one, in case [`gist`] fails to see that they are.
const MAX_CAUSES: usize = 20;
const SUMMARY: &str = "capstan::repeats";

#[derive(Clone, Default)]
pub(crate) struct Repeats(Arc<Mutex<HashMap<Identifier, HashMap<String, Tally>>>>);

struct Tally {
    count: u32,
    message: String,
    latest_cause: String,
}

impl Repeats {
    pub(crate) async fn summarize_for_ever(self) {
        loop {
            tokio::time::sleep(WINDOW).await;
            self.summarize();
        }
    }

    /// Ends the window.
    pub(crate) fn summarize(&self) {
        let tallies = std::mem::take(&mut *self.0.lock());
        for tally in tallies.into_values().flat_map(HashMap::into_values) {
            if tally.count > LINES_PER_CAUSE {
                let count = tally.count - LINES_PER_CAUSE;
                tracing::warn!(target: SUMMARY, count, line = tally.message, error = tally.latest_cause, "left out repeats");
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() > Level::WARN || metadata.target() == SUMMARY {
            return true;
        }
        let mut line = Line::default();
        event.record(&mut line);
        let mut tallies = self.0.lock();
        let causes = tallies.entry(metadata.callsite()).or_default();
        let cause =
            Some(gist(&line.cause)).filter(|cause| causes.len() < MAX_CAUSES || causes.contains_key(cause));
        let fresh = Tally { count: 0, message: line.message, latest_cause: String::new() };
        let tally = causes.entry(cause.unwrap_or_default()).or_insert(fresh);
        tally.count = tally.count.saturating_add(1);
        tally.latest_cause = line.cause;
        tally.count <= LINES_PER_CAUSE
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
pub fn gist(error: &str) -> String {
    // What comes before the first colon is the step that failed, which names its object.
    let cause = error.split_once(": ").map_or(error, |(_, cause)| cause);
    let words = cause.split_whitespace().map(|word| word.trim_end_matches([':', ',', ';', '.']));
    words.filter(|word| word.chars().all(char::is_alphabetic)).collect::<Vec<_>>().join(" ")
}
