//! Decides whether one endpoint is up: it answers a probe, and its Nodes are being watched.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::link::{self, Link};
use super::{Cause, Node, Outage};
use crate::api::Resource;
use crate::runtime::{ApiError, Backoff, Cache, Remote, Server, View};

/// An empty list, for which the API server needs its etcd. It answers `/version` even without.
const PROBE: &str = "/api/v1/nodes?limit=1&fieldSelector=metadata.name%3Dcapstan-probe";
/// The least time between two probes, however many requests fail.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// After a longer outage the cache is built anew: the cluster may have been restored from a backup, and its versions
/// would then mean something else.
const LONGEST_RESUMABLE_OUTAGE: Duration = Duration::from_secs(60);

pub(super) struct Prober {
    link: Arc<Link>,
    server: Server,
    remote: Arc<Remote>,
    interval: Duration,
    /// With the view through which changes to the Node watch's health are heard.
    cache: Option<(Cache, View)>,
    watch_changed: Arc<Notify>,
}

impl Prober {
    pub(super) fn new(link: Arc<Link>, server: Server, remote: Arc<Remote>, interval: Duration) -> Self {
        Self { link, server, remote, interval, cache: None, watch_changed: Arc::default() }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let backoff = Backoff { first: SHORTEST_PAUSE, longest: self.interval };
        let mut failures = 0_u32;
        loop {
            let outage = match self.probe().await {
                Ok(()) => self.rest_while_watching().await.err(),
                Err(outage) => Some(outage),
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
            self.server.cut_off();
            pause(&self.remote, backoff.after(failures)).await;
        }
    }

    async fn probe(&self) -> Result<(), Outage> {
        let answer = self.server.probe(PROBE).await;
        self.link.readings.lock().count_probe(answer.is_ok());
        answer.map_err(|error| unreachable(&error))
    }

    /// Keeps the link in step with the Node watch until the next probe is due.
    async fn rest_while_watching(&mut self) -> Result<(), Outage> {
        let (cache, view) = self.cache.get_or_insert_with(|| {
            let (cache, changed) = (Cache::new(self.server.clone(), ""), self.watch_changed.clone());
            let view = View::new(&cache, Arc::new(move || changed.notify_one()));
            (cache, view)
        });
        cache.resume();
        // Clusters that were first probed together drift apart.
        let next_probe = pause(&self.remote, self.interval.mul_f64(rand::random_range(0.9..=1.1)));
        let mut next_probe = std::pin::pin!(next_probe);
        loop {
            let synced = view.sync::<Node>().await;
            synced.map_err(|hold| link::outage(Cause::Unreachable, hold.message))?;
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
        self.server.cut_off();
    }
}

/// A failed request or new credentials cut it short.
async fn pause(remote: &Remote, length: Duration) {
    let doubted = async {
        tokio::time::sleep(SHORTEST_PAUSE).await;
        remote.doubted().await;
    };
    _ = tokio::time::timeout(length, doubted).await;
}

fn unreachable(error: &ApiError) -> Outage {
    let headline = match error.code() {
        Some(401 | 403) => "The cluster refuses the kubeconfig's credentials",
        Some(_) => "The cluster answers with an error",
        None => "The cluster does not answer",
    };
    let cause = if error.code().is_some() { Cause::Refusing } else { Cause::Unreachable };
    link::outage(cause, format!("{headline}: {error}"))
}
