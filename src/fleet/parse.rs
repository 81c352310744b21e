//! Reads the fields of a spec that its schema cannot check, and collects what is wrong with them. The webhooks and the
//! controllers use the same code, so what one accepts the other can read.

use std::fmt;

use capstan_api::{IntOrPercent, IntOrString, LabelSelector, SignedDuration};

/// Ten years. The limit keeps every sum of a time and a duration within range.
const MAX_DURATION: SignedDuration = SignedDuration::from_hours(87_600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The field, such as `spec.maintenance.windows[0].start`.
    pub path: String,
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path, self.message)
    }
}

/// Each method that reads a field returns `None` after recording a problem.
#[derive(Default)]
pub(crate) struct Problems(Vec<Problem>);

impl Problems {
    pub(crate) fn add(&mut self, path: &str, message: impl Into<String>) {
        self.0.push(Problem { path: path.to_owned(), message: message.into() });
    }

    pub(crate) fn duration(
        &mut self,
        path: &str,
        text: &str,
        least: SignedDuration,
    ) -> Option<SignedDuration> {
        match text.parse::<SignedDuration>() {
            Ok(duration) if (least..=MAX_DURATION).contains(&duration) => return Some(duration),
            Ok(_) => self.add(path, format!("must be from {least:#} to {MAX_DURATION:#}")),
            Err(_) => {
                self.add(path, "must be a duration in hours, minutes and seconds, such as 720h or 1h30m")
            }
        }
        None
    }

    pub(crate) fn count(&mut self, path: &str, value: &IntOrString) -> Option<IntOrPercent> {
        match IntOrPercent::parse(value) {
            Ok(IntOrPercent::Percent(101..)) => self.add(path, "must not be above 100%"),
            Ok(count) => return Some(count),
            Err(message) => self.add(path, message),
        }
        None
    }

    pub(crate) fn selector(&mut self, path: &str, selector: &LabelSelector) {
        if let Some(message) = selector.problem() {
            self.add(path, message);
        }
    }

    /// `value`, unless a problem has been recorded.
    pub(crate) fn or<T>(self, value: T) -> Result<T, Vec<Problem>> {
        if self.0.is_empty() { Ok(value) } else { Err(self.0) }
    }
}
