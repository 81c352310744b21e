//! Parses durations from flags, and computes exponential back-off.

use std::time::Duration;

use capstan_meta::SignedDuration;

/// Reads a flag such as `90s`, `1m30s` or `250ms`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let signed: SignedDuration = text.parse().map_err(|_| "expected a duration such as 30s or 1m30s")?;
    signed.try_into().ok().filter(|delay: &Duration| !delay.is_zero()).ok_or("it must be above zero")
}

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub first: Duration,
    pub longest: Duration,
}

impl Backoff {
    /// The delay after `failures` in a row. Up to a fifth is taken off at random, so that objects which failed
    /// together do not retry together.
    pub fn after(self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.longest).mul_f64(rand::random_range(0.8..=1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_and_stop_at_the_cap() {
        let backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(100) };
        for (failures, most) in [(1, 10), (2, 20), (4, 80), (5, 100), (u32::MAX, 100)] {
            let delay = backoff.after(failures).as_secs();
            assert!((most * 4 / 5..=most).contains(&delay), "{failures} failures gave {delay} s");
        }
    }
}
