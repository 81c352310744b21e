//! Decides whether a workload cluster's endpoint is up, which means that it answers a probe and its Nodes are being
//! watched.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use capstan_api::Resource;
use capstan_runtime::{ApiClient, ApiError, Backoff, Cache, METADATA_LIST, View, WorkloadTransport};
use futures::FutureExt;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::accessor::{self, ClusterAccessor};
use crate::{Cause, Node, Outage};

/// The probe is a short list request, because that needs etcd, whereas `/version` is answered without it. It has no
/// selector: not every server accepts a field selector, and a label selector would make the server read all Nodes. The
/// timeout makes the server drop a probe that a proxy keeps open after Capstan has given up.
const PROBE: &str = "/api/v1/nodes?limit=1&timeout=30s";
/// The least time between two probes, however many requests fail.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// After a longer outage the cache is rebuilt. The cluster may have been restored from a backup, and the cached
/// resource versions would then be meaningless.
const LONGEST_RESUMABLE_OUTAGE: Duration = Duration::from_secs(60);

/// The common origin of the ticks on which all clusters' probes are batched.
static FIRST_TICK: LazyLock<Instant> = LazyLock::new(Instant::now);

pub(super) struct Prober {
    accessor: Arc<ClusterAccessor>,
    client: ApiClient,
    transport: Arc<WorkloadTransport>,
    interval: Duration,
    /// The cluster's cache, and a view of it that signals `watch_changed` when the Node watch's health changes.
    cache: Option<(Cache, View)>,
    watch_changed: Arc<Notify>,
}

impl Prober {
    pub(super) fn new(
        accessor: Arc<ClusterAccessor>,
        client: ApiClient,
        transport: Arc<WorkloadTransport>,
        interval: Duration,
    ) -> Self {
        Self { accessor, client, transport, interval, cache: None, watch_changed: Arc::default() }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let backoff = Backoff { first: SHORTEST_PAUSE, longest: self.interval };
        let (mut failures, mut succeeded) = (0_u32, false);
        loop {
            let answer = self.probe().await;
            let previous_succeeded = std::mem::replace(&mut succeeded, answer.is_ok());
            let retry_after = answer.as_ref().err().and_then(ApiError::retry_after).unwrap_or_default();
            let outage = match answer {
                Ok(()) => self.watch_until_next_probe(self.until_next_probe(), Duration::ZERO).await.err(),
                // A single failed probe is not an outage while the Nodes are still being watched. The next probe
                // decides. It uses the same connection, because the watch depends on that connection.
                Err(error) if previous_succeeded && self.accessor.access().is_ok() => {
                    tracing::debug!(%error, "a probe failed");
                    self.watch_until_next_probe(backoff.after(1), retry_after).await.err()
                }
                Err(error) => Some(probe_outage(&error)),
            };
            let Some(outage) = outage else {
                failures = 0;
                continue;
            };
            failures = failures.saturating_add(1);
            // An outage that is over within one interval could have fallen between two probes, so it is not logged.
            if self.accessor.set_disconnected(outage, self.interval) > LONGEST_RESUMABLE_OUTAGE {
                self.cache = None;
            }
            self.client.disconnect();
            pause(&self.transport, backoff.after(failures), retry_after).await;
        }
    }

    async fn probe(&self) -> Result<(), ApiError> {
        let answer = self.client.probe(PROBE, METADATA_LIST).await;
        self.accessor.metrics.lock().count_probe(answer.is_ok());
        answer
    }

    fn until_next_probe(&self) -> Duration {
        // The jitter spreads out clusters that were first probed together.
        let wait = self.interval.mul_f64(rand::random_range(0.85..=1.05));
        round_up_to_tick(FIRST_TICK.elapsed(), wait, self.interval / 10)
    }

    /// Waits for the next probe (see [`pause`]), and meanwhile reports the Node watch's health to the accessor. Fails
    /// if the Nodes cannot be watched.
    async fn watch_until_next_probe(
        &mut self,
        length: Duration,
        retry_after: Duration,
    ) -> Result<(), Outage> {
        let (cache, view) = self.cache.get_or_insert_with(|| {
            let (cache, changed) = (Cache::new(self.client.clone(), ""), self.watch_changed.clone());
            let view = View::new(&cache, Arc::new(move || changed.notify_one()));
            (cache, view)
        });
        cache.resume();
        let mut next_probe = std::pin::pin!(pause(&self.transport, length, retry_after));
        loop {
            let synced = view.sync::<Node>().await;
            synced.map_err(|wait| accessor::outage(Cause::Unreachable, wait.message))?;
            self.accessor
                .set_connected(cache, cache.synced_since(&Node::KIND).ok_or_else(accessor::interruption)?);
            tokio::select! {
                biased;
                () = self.watch_changed.notified() => {}
                () = &mut next_probe => return Ok(()),
            }
            if let Err(interruption) = self.accessor.access() {
                self.accessor.set_disconnected(interruption, Duration::MAX);
            }
        }
    }
}

/// Running reconciles may still have the client, and must not go on using an endpoint that is no longer the cluster's.
impl Drop for Prober {
    fn drop(&mut self) {
        self.client.disconnect();
    }
}

/// Lengthens a wait so that it ends on a multiple of `tick`. Waking the process costs more than a probe does, so the
/// probes of many clusters are sent in batches.
fn round_up_to_tick(now: Duration, wait: Duration, tick: Duration) -> Duration {
    let past = (now.as_nanos() + wait.as_nanos()).checked_rem(tick.as_nanos()).unwrap_or_default();
    wait.saturating_add(tick - Duration::from_nanos_u128(past))
}

/// Sleeps for `length`. A failed request or new credentials end the sleep early, but never before the server's
/// `retry_after` has elapsed.
async fn pause(transport: &WorkloadTransport, length: Duration, retry_after: Duration) {
    let earliest = Instant::now() + SHORTEST_PAUSE.max(retry_after);
    let requested = async {
        transport.probe_requested().await;
        tokio::time::sleep_until(earliest).await;
        // The coming probe also serves the probe requests that arrived during the sleep.
        transport.probe_requested().now_or_never();
    };
    _ = tokio::time::timeout(length.max(retry_after), requested).await;
}

fn probe_outage(error: &ApiError) -> Outage {
    let headline = match error.code() {
        Some(401 | 403) => "The cluster refuses the kubeconfig's credentials",
        Some(_) => "The cluster answers with an error",
        // An outage's message is only updated when its headline changes. A new cluster starts by refusing connections,
        // so a later TLS failure needs its own headline to be shown.
        None if is_tls_failure(error) => "The TLS handshake with the cluster fails",
        None => "The cluster does not answer",
    };
    let cause = if error.code().is_some() { Cause::Refusing } else { Cause::Unreachable };
    accessor::outage(cause, format!("{headline}: {error}"))
}

/// Matches on rustls's messages, because the layers above rustls keep only the text of its errors.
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
    fn probes_that_are_due_within_a_tick_go_together_and_none_early() {
        let ms = Duration::from_millis;
        for (now, wait, end) in [(0, 9001, 10_000), (300, 9500, 10_000), (300, 9800, 11_000)] {
            assert_eq!(ms(now) + round_up_to_tick(ms(now), ms(wait), ms(1000)), ms(end));
        }
    }
}
