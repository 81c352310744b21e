//! A limit on requests per second.

use std::time::Duration;

use capstan_limits::Slots;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub per_second: f64,
    pub burst: u32,
}

/// Reads a flag. The bounds keep the interval between requests within what a clock can hold.
pub fn parse_qps(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|qps| (0.01..=1e6).contains(qps)).ok_or("expected a number from 0.01 to 1000000")
}

/// Lets the requests of one namespace through in order of arrival, and serves the waiting namespaces round-robin.
pub(crate) struct Limiter {
    interval: Duration,
    /// How far ahead of the steady rate a burst may get.
    burst_allowance: Duration,
    /// When the requests that were admitted so far would have ended at the steady rate.
    reserved_until: Mutex<Instant>,
    /// A namespace reserves time for one request at a time, so its backlog cannot delay other namespaces for long.
    reservations: Slots,
}

impl Limiter {
    pub(crate) fn new(rate: Rate) -> Self {
        let interval = Duration::from_secs_f64(1.0 / rate.per_second);
        Self {
            interval,
            burst_allowance: interval * rate.burst.max(1),
            reserved_until: Mutex::new(Instant::now()),
            reservations: Slots::new(Semaphore::MAX_PERMITS, 1),
        }
    }

    pub(crate) async fn acquire(&self, namespace: &str) {
        let _reservation = self.reservations.take(namespace, 1).await;
        let delay = {
            let (mut reserved_until, now) = (self.reserved_until.lock(), Instant::now());
            *reserved_until = now.max(*reserved_until) + self.interval;
            (*reserved_until - now).saturating_sub(self.burst_allowance)
        };
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_later_requests_are_paced_however_long_the_limiter_was_idle() {
        let limiter = Limiter::new(Rate { per_second: 10.0, burst: 5 });
        for _ in 0..2 {
            let start = Instant::now();
            futures::future::join_all((0..5).map(|_| limiter.acquire("a"))).await;
            assert_eq!(start.elapsed(), Duration::ZERO);
            futures::future::join_all((0..20).map(|_| limiter.acquire("a"))).await;
            assert_eq!(start.elapsed(), Duration::from_secs(2));
            tokio::time::sleep(Duration::from_hours(1)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_does_not_wait_for_another_namespaces_backlog() {
        let (limiter, start) = (Limiter::new(Rate { per_second: 10.0, burst: 1 }), Instant::now());
        let backlog = futures::future::join_all((0..20).map(|_| limiter.acquire("a")));
        let other = async {
            limiter.acquire("b").await;
            start.elapsed()
        };
        let (_, waited) = futures::future::join(backlog, other).await;
        assert_eq!((waited, start.elapsed()), (Duration::from_millis(200), Duration::from_secs(2)));
    }
}
