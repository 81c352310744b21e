//! The watch of a workload cluster. It finds a dead connection early, and carries on from where it was.
//!
//! A quiet watch and a dead one look alike, and bookmarks come only once a minute. So each watch request has a short
//! timeout. When the server ends the request on time, that proves that all earlier events have arrived. The next
//! request reuses the connection.

use std::time::Duration;

use tokio::time::Instant;

use super::listing::Page;
use super::{BACKOFF, MAX_WORKLOAD_STORED_BYTES, handle_event, list_in_pages, open};
use crate::cache::store::{Health, Store};
use crate::client::{
    ApiClient, ApiError, Filter, JsonStream, METADATA_LIST, WorkloadTransport, list_request,
};

/// How long after its timeout a watch may stay silent before it counts as dead.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The shortest timeout that a server accepts.
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn keep_current(
    client: &ApiClient,
    workload: &WorkloadTransport,
    filter: &Filter,
    store: &Store,
) {
    let mut watch = Watch {
        client,
        filter,
        store,
        request_timeout: workload.watch_timeout,
        can_resume: false,
        failures: 0,
    };
    loop {
        if let Err(disconnect) = workload.unless_disconnected(watch.run_with_retries()).await {
            store.set_health(Health::Failing(disconnect.to_string()));
        }
        workload.reconnected().await;
        store.set_health(Health::Starting);
    }
}

struct Watch<'a> {
    client: &'a ApiClient,
    filter: &'a Filter,
    store: &'a Store,
    request_timeout: Duration,
    /// Whether a watch can start from the store's version, without a new list.
    can_resume: bool,
    /// The failures since a request last ran until its timeout.
    failures: u32,
}

/// One watch request.
struct WatchRequest {
    events: JsonStream,
    asked_at: Instant,
    due_at: Instant,
}

impl Watch<'_> {
    async fn run_with_retries(&mut self) {
        self.failures = 0;
        loop {
            let Err(error) = self.follow().await;
            // This is only a debug line, because the cluster's prober reports an outage, and the store's readers report
            // other errors.
            tracing::debug!(kind = %self.store.kind.name, %error, "watch interrupted");
            self.failures = self.failures.saturating_add(1);
            let asked_delay = error.retry_after().unwrap_or_default();
            if self.failures == 1 {
                self.store.set_health(Health::Starting);
                tokio::time::sleep(asked_delay).await;
            } else {
                self.store.set_health(Health::Failing(error.to_string()));
                tokio::time::sleep(BACKOFF.after(self.failures - 1).max(asked_delay)).await;
            }
        }
    }

    async fn follow(&mut self) -> Result<std::convert::Infallible, ApiError> {
        if self.can_resume {
            self.catch_up().await?;
        }
        if !self.can_resume {
            let (version, objects) =
                list_in_pages(self.client, &self.store.kind, &self.store.format, self.filter, self.failures)
                    .await?;
            self.store.listed(version, objects);
            self.can_resume = true;
        }
        loop {
            // The jitter spreads out the renewals of watches that began together.
            let mut request = self.open(self.request_timeout.mul_f64(rand::random_range(0.8..=1.0))).await?;
            self.store.set_health(Health::Synced);
            while self.next_event(&mut request).await? {}
            self.failures = 0;
        }
    }

    /// A server accepts a watch before it has sent what was missed, or has said that those events have expired. So the
    /// store is current only when it has reached the server's present version, or a whole request has brought no event.
    async fn catch_up(&mut self) -> Result<(), ApiError> {
        let path = list_request(&self.store.kind, &Filter::namespace(&self.filter.namespace), 1, "")?;
        let server_version =
            serde_json::from_str::<Page<'_>>(&self.client.read(&path, METADATA_LIST).await?)?.version();
        // If the store is ahead of the server, etcd has been restored from a backup. A watch from a future version
        // would stay silent.
        self.can_resume = self.store.version() <= server_version;
        while self.store.version() < server_version {
            let before = self.store.version();
            let mut request = self.open(SHORTEST_TIMEOUT).await?;
            while self.store.version() < server_version && self.next_event(&mut request).await? {}
            if self.store.version() == before {
                break;
            }
        }
        Ok(())
    }

    async fn open(&mut self, request_timeout: Duration) -> Result<WatchRequest, ApiError> {
        let (asked_at, seconds) = (Instant::now(), request_timeout.max(SHORTEST_TIMEOUT).as_secs());
        let opened = open(self.client, self.filter, self.store, seconds).await;
        self.can_resume &= !opened.as_ref().is_err_and(|error| error.code() == Some(410));
        Ok(WatchRequest { events: opened?, asked_at, due_at: Instant::now() + Duration::from_secs(seconds) })
    }

    /// Handles one event. Returns false when the server has ended the request normally.
    async fn next_event(&mut self, request: &mut WatchRequest) -> Result<bool, ApiError> {
        let transport_error = |why: &str| ApiError::Transport(why.to_owned());
        let event =
            tokio::time::timeout_at(request.due_at.max(Instant::now()) + GRACE_PERIOD, request.events.next())
                .await;
        let handled = match event.map_err(|_| transport_error("the watch has gone silent"))? {
            Ok(Some(_)) if self.store.stored_bytes() > MAX_WORKLOAD_STORED_BYTES => Err(ApiError::TooLarge),
            Ok(Some(event)) => handle_event(self.store, &event),
            Ok(None) if request.asked_at.elapsed() < SHORTEST_TIMEOUT / 2 => {
                Err(transport_error("the watch ended at once"))?
            }
            Ok(None) => return Ok(false),
            Err(ApiError::TooLarge) => Err(ApiError::TooLarge),
            Err(error) => return Err(error),
        };
        // After a failure, resuming would only deliver the same event again.
        self.can_resume &= handled.is_ok();
        handled.map(|()| true)
    }
}
