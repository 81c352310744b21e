//! The watch of a workload cluster. It finds a dead connection early, and carries on from where it was.
//!
//! A quiet watch and a dead one look alike, and bookmarks come only once a minute. So each request is short, and the
//! server's ending it on time shows that all before has arrived. The next one reuses the connection.

use std::time::Duration;

use tokio::time::Instant;

use super::{BACKOFF, MAX_REMOTE_STORED_BYTES, Page, list, open, take_in};
use crate::cache::store::{Health, Store};
use crate::client::{
    ApiClient, ApiError, Filter, JsonStream, METADATA_LIST, WorkloadTransport, list_request,
};

/// How long after its term a watch may be silent before it is taken for dead.
const SLACK: Duration = Duration::from_secs(5);
/// The least that a server can be asked for.
const SHORTEST_TERM: Duration = Duration::from_secs(1);

pub(crate) async fn keep_current(
    client: &ApiClient,
    workload: &WorkloadTransport,
    filter: &Filter,
    store: &Store,
) {
    let mut watch =
        Watch { client, filter, store, term: workload.watch_term, can_resume: false, failures: 0 };
    loop {
        if let Err(disconnect) = workload.unless_cut_off(watch.persist()).await {
            store.set_health(Health::Failing(disconnect.to_string()));
        }
        workload.restored().await;
        store.set_health(Health::Starting);
    }
}

struct Watch<'a> {
    client: &'a ApiClient,
    filter: &'a Filter,
    store: &'a Store,
    term: Duration,
    /// Whether the store's version is one to carry on from.
    can_resume: bool,
    /// Since a request last ran its full term.
    failures: u32,
}

/// One watch request.
struct Stint {
    events: JsonStream,
    asked_at: Instant,
    due_at: Instant,
}

impl Watch<'_> {
    async fn persist(&mut self) {
        self.failures = 0;
        loop {
            let Err(error) = self.follow().await;
            // Whoever probes the cluster reports an outage, and whoever reads the store reports the rest.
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
                list(self.client, &self.store.kind, &self.store.shape, self.filter, self.failures).await?;
            self.store.listed(version, objects);
            self.can_resume = true;
        }
        loop {
            // Watches that began together drift apart.
            let mut stint = self.open(self.term.mul_f64(rand::random_range(0.8..=1.0))).await?;
            self.store.set_health(Health::Synced);
            while self.advance(&mut stint).await? {}
            self.failures = 0;
        }
    }

    /// A server accepts a watch before it has sent what was missed, or said that it no longer has it. So the store is
    /// current only when it has reached the server's present version, or a whole request has brought nothing.
    async fn catch_up(&mut self) -> Result<(), ApiError> {
        let path = list_request(&self.store.kind, &Filter::namespace(&self.filter.namespace), 1, "")?;
        let present =
            serde_json::from_str::<Page<'_>>(&self.client.read(&path, METADATA_LIST).await?)?.version();
        // Its etcd has been restored from a backup. A watch from the future would wait in silence.
        self.can_resume = self.store.version() <= present;
        while self.store.version() < present {
            let before = self.store.version();
            let mut stint = self.open(SHORTEST_TERM).await?;
            while self.store.version() < present && self.advance(&mut stint).await? {}
            if self.store.version() == before {
                break;
            }
        }
        Ok(())
    }

    async fn open(&mut self, term: Duration) -> Result<Stint, ApiError> {
        let (asked_at, seconds) = (Instant::now(), term.max(SHORTEST_TERM).as_secs());
        let opened = open(self.client, self.filter, self.store, seconds).await;
        self.can_resume &= !opened.as_ref().is_err_and(|error| error.code() == Some(410));
        Ok(Stint { events: opened?, asked_at, due_at: Instant::now() + Duration::from_secs(seconds) })
    }

    /// Takes in one event. Returns false when the server has ended the request in good order.
    async fn advance(&mut self, stint: &mut Stint) -> Result<bool, ApiError> {
        let broken = |why: &str| ApiError::Transport(why.to_owned());
        let event =
            tokio::time::timeout_at(stint.due_at.max(Instant::now()) + SLACK, stint.events.next()).await;
        let taken = match event.map_err(|_| broken("the watch has gone silent"))? {
            Ok(Some(_)) if self.store.stored_bytes() > MAX_REMOTE_STORED_BYTES => Err(ApiError::TooLarge),
            Ok(Some(event)) => take_in(self.store, &event),
            Ok(None) if stint.asked_at.elapsed() < SHORTEST_TERM / 2 => {
                Err(broken("the watch ended at once"))?
            }
            Ok(None) => return Ok(false),
            Err(ApiError::TooLarge) => Err(ApiError::TooLarge),
            Err(error) => return Err(error),
        };
        // Resuming would only meet the same event again.
        self.can_resume &= taken.is_ok();
        taken.map(|()| true)
    }
}
