//! Limits the work of checking the variables of one Cluster or one class. It counts steps instead of time, so that the
//! result does not depend on how busy the host is.

use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;

pub(super) const MAX_STEPS: u64 = 2_000_000;
const BYTES_PER_STEP: usize = 16;

#[derive(Default)]
pub(super) struct StepBudget {
    spent: AtomicU64,
}

impl StepBudget {
    /// Counts `steps`, and returns whether the work may go ahead. Once it has returned false, it always does.
    #[must_use]
    pub(super) fn try_spend(&self, steps: u64) -> bool {
        // The cap keeps the sum from wrapping.
        let steps = steps.min(MAX_STEPS + 1);
        let before = self.spent.fetch_add(steps, Ordering::Relaxed);
        let after = before + steps;
        // The steps also count towards the limits of the whole reconcile or webhook request.
        if after <= MAX_STEPS
            && capstan_limits::advance(before as usize, after as usize, BYTES_PER_STEP).is_err()
        {
            self.spent.store(MAX_STEPS + 1, Ordering::Relaxed);
        }
        !self.is_spent()
    }

    pub(super) fn is_spent(&self) -> bool {
        self.spent.load(Ordering::Relaxed) > MAX_STEPS
    }
}

/// The steps that it takes to process this many bytes.
pub(super) fn of_bytes(length: usize) -> u64 {
    1 + (length / BYTES_PER_STEP) as u64
}

/// The steps that it takes to copy or compare the value.
pub(super) fn of_value(value: &Value) -> u64 {
    match value {
        Value::String(text) => of_bytes(text.len()),
        Value::Array(items) => 1 + items.iter().map(of_value).sum::<u64>(),
        Value::Object(fields) => {
            1 + fields.iter().map(|(name, field)| of_bytes(name.len()) + of_value(field)).sum::<u64>()
        }
        _ => 1,
    }
}
