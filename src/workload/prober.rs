//! Decides whether one endpoint is up: it answers a probe, and its Nodes are being watched.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use capstan_api::Resource;
use capstan_runtime::{ApiClient, ApiError, Backoff, Cache, METADATA_LIST, View, WorkloadTransport};
use futures::FutureExt;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::link::{self, Link};
use crate::{Cause, Node, Outage};

/// A short list, for which the API server needs its etcd. It answers `/version` even without. Not every server takes a
/// field selector, and a label selector would make it read all Nodes. The timeout has the server drop a probe that a proxy
/// keeps open after we have given up.
const PROBE: &str = "/api/v1/nodes?limit=1&timeout=30s";
/// The least time between two probes, however many requests fail.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// After a longer outage the cache is built anew: the cluster may have been restored from a backup, and its versions
/// would then mean something else.
const LONGEST_RESUMABLE_OUTAGE: Duration = Duration::from_secs(60);

static FIRST_BEAT: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(super) struct Prober {
    link: Arc<Link>,
    server: ApiClient,
    remote: Arc<WorkloadTransport>,
    interval: Duration,
    /// With the view through which changes to the Node watch's health are heard.
    cache: Option<(Cache, View)>,
    watch_changed: Arc<Notify>,
}

impl Prober {
    pub(super) fn new(
        link: Arc<Link>,
        server: ApiClient,
        remote: Arc<WorkloadTransport>,
        interval: Duration,
    ) -> Self {
        Self { link, server, remote, interval, cache: None, watch_changed: Arc::default() }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let backoff = Backoff { first: SHORTEST_PAUSE, longest: self.interval };
        let (mut failures, mut has_passed) = (0_u32, false);
        loop {
            let answer = self.probe().await;
            let had_passed = std::mem::replace(&mut has_passed, answer.is_ok());
            let asked_delay = answer.as_ref().err().and_then(ApiError::retry_after).unwrap_or_default();
            let outage = match answer {
                Ok(()) => self.rest_while_watching(self.until_next_probe(), Duration::ZERO).await.err(),
                // One failure is no outage while the Nodes are still being watched. The next probe decides. It takes
                // the same connection, since that is the one that the watch depends on.
                Err(error) if had_passed && self.link.access().is_ok() => {
                    tracing::debug!(%error, "a probe failed");
                    self.rest_while_watching(backoff.after(1), asked_delay).await.err()
                }
                Err(error) => Some(unreachable(&error)),
            };
            let Some(outage) = outage else {
                failures = 0;
                continue;
            };
            failures = failures.saturating_add(1);
            // An outage that is over within one interval could have fallen between two probes, so it is not logged.
            if self.link.go_down(outage, self.interval) > LONGEST_RESUMABLE_OUTAGE {
                self.cache = None;
            }
            self.server.disconnect();
            pause(&self.remote, backoff.after(failures), asked_delay).await;
        }
    }

    async fn probe(&self) -> Result<(), ApiError> {
        let answer = self.server.probe(PROBE, METADATA_LIST).await;
        self.link.readings.lock().count_probe(answer.is_ok());
        answer
    }

    fn until_next_probe(&self) -> Duration {
        // Clusters that were first probed together drift apart.
        let wait = self.interval.mul_f64(rand::random_range(0.85..=1.05));
        until_beat(FIRST_BEAT.elapsed(), wait, self.interval / 10)
    }

    /// Keeps the link in step with the Node watch during a [`pause`].
    async fn rest_while_watching(&mut self, length: Duration, asked_delay: Duration) -> Result<(), Outage> {
        let (cache, view) = self.cache.get_or_insert_with(|| {
            let (cache, changed) = (Cache::new(self.server.clone(), ""), self.watch_changed.clone());
            let view = View::new(&cache, Arc::new(move || changed.notify_one()));
            (cache, view)
        });
        cache.resume();
        let mut next_probe = std::pin::pin!(pause(&self.remote, length, asked_delay));
        loop {
            let synced = view.sync::<Node>().await;
            synced.map_err(|wait| link::outage(Cause::Unreachable, wait.message))?;
            self.link.go_up(cache, cache.synced_since(&Node::KIND).ok_or_else(link::interruption)?);
            tokio::select! {
                biased;
                () = self.watch_changed.notified() => {}
                () = &mut next_probe => return Ok(()),
            }
            if let Err(interruption) = self.link.access() {
                self.link.go_down(interruption, Duration::MAX);
            }
        }
    }
}

/// Passes may still hold the server, and must not go on using an endpoint that is no longer the cluster's.
impl Drop for Prober {
    fn drop(&mut self) {
        self.server.disconnect();
    }
}

/// Lengthens a wait to end on a beat. To wake the process costs more than a probe does, so a fleet's go in batches.
fn until_beat(now: Duration, wait: Duration, beat: Duration) -> Duration {
    let past = (now.as_nanos() + wait.as_nanos()).checked_rem(beat.as_nanos()).unwrap_or_default();
    wait.saturating_add(beat - Duration::from_nanos_u128(past))
}

/// A failed request or new credentials cut it short, but never below the delay that the server has asked for.
async fn pause(remote: &WorkloadTransport, length: Duration, asked_delay: Duration) {
    let earliest = Instant::now() + SHORTEST_PAUSE.max(asked_delay);
    let doubted = async {
        remote.doubted().await;
        tokio::time::sleep_until(earliest).await;
        // The probe answers those that came meanwhile too.
        remote.doubted().now_or_never();
    };
    _ = tokio::time::timeout(length.max(asked_delay), doubted).await;
}

fn unreachable(error: &ApiError) -> Outage {
    let headline = match error.code() {
        Some(401 | 403) => "The cluster refuses the kubeconfig's credentials",
        Some(_) => "The cluster answers with an error",
        // An outage keeps its first words until its headline changes, and a new cluster starts by refusing connections.
        None if is_tls_failure(error) => "The TLS handshake with the cluster fails",
        None => "The cluster does not answer",
    };
    let cause = if error.code().is_some() { Cause::Refusing } else { Cause::Unreachable };
    link::outage(cause, format!("{headline}: {error}"))
}

/// By rustls's words, since its error has been through several layers that keep only those.
fn is_tls_failure(error: &ApiError) -> bool {
    let text = error.to_string();
    ["invalid peer certificate", "received fatal alert", "received corrupt message"]
        .iter()
        .any(|it| text.contains(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_that_are_due_within_a_beat_go_together_and_none_early() {
        let ms = Duration::from_millis;
        for (now, wait, end) in [(0, 9001, 10_000), (300, 9500, 10_000), (300, 9800, 11_000)] {
            assert_eq!(ms(now) + until_beat(ms(now), ms(wait), ms(1000)), ms(end));
        }
    }
}
