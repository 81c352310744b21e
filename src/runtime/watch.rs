//! Keeps a store current: list, then watch from the list's version, for ever.

mod resuming;

use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::backoff::Backoff;
use super::entry::{Entry, Identity, Shape};
use super::filtered::Filter;
use super::lines::Lines;
use super::server::{ApiError, JSON, Server, collection_path, escape};
use super::store::{Health, Store};
use crate::api::{Key, Kind};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// An API server that has just turned ready may still refuse a kind while it fills its cache.
const TIME_TO_RECOVER: Duration = Duration::from_secs(10);
const WATCH_SECONDS: u64 = 290;
/// The server sends a bookmark about once a minute, so a longer silence may be a dead connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(100);
/// What one list of a workload cluster may take. Kubernetes supports 5,000 Nodes, which are 20 pages.
const MAX_REMOTE_PAGES: usize = 1_000;
const MAX_REMOTE_LIST_BYTES: usize = 512 << 20;
pub(super) const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

#[derive(Deserialize)]
struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl Page<'_> {
    fn version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or_default()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Transport(format!("the reply is not what an API server sends ({:?} error)", error.classify()))
    }
}

pub(super) async fn run(server: Server, filter: Filter, store: Arc<Store>) {
    if let Some(remote) = server.remote() {
        return resuming::keep_current(&server, remote, &filter, &store).await;
    }
    loop {
        tokio::select! {
            () = keep_current(&server, &filter, &store) => {}
            () = store.restart.notified() => {}
        }
        store.set_health(Health::Starting);
        store.restarted.notify_one();
    }
}

async fn keep_current(server: &Server, filter: &Filter, store: &Store) {
    let mut needs_list = true;
    let mut failures = 0;
    let mut recovering_since: Option<Instant> = None;
    loop {
        let started = Instant::now();
        let result = if needs_list {
            let listed = list(server, &store.kind, &store.shape, filter).await;
            listed.map(|(version, objects)| store.listed(version, objects))
        } else {
            Ok(())
        };
        let result = match result {
            Ok(()) => follow(server, filter, store).await,
            Err(error) => Err(error),
        };
        needs_list = result.is_err();
        // An expired version is routine, and the list that follows takes a moment.
        if let Some(error) = result.err().filter(|error| error.code() != Some(410)) {
            diagnose(server, store, &error, &mut recovering_since).await;
        }
        // Only a watch that lasted proves health: one that ends at once must not spin.
        if started.elapsed() > BACKOFF.longest {
            failures = 0;
            continue;
        }
        failures += 1;
        tokio::time::sleep(BACKOFF.first).await;
        _ = tokio::time::timeout(BACKOFF.after(failures), store.retry.notified()).await;
    }
}

/// After an outage the kinds come back one by one. Calling the last of them failing would put that into the status of
/// every object in the fleet, and take it out again a moment later.
async fn diagnose(server: &Server, store: &Store, error: &ApiError, recovering_since: &mut Option<Instant>) {
    let was_synced = store.is_synced();
    if was_synced {
        *recovering_since = None;
        store.set_health(Health::Interrupted(error.to_string()));
    }
    if server.probe("/readyz").await.is_err_and(|error| error.may_be_outage()) {
        *recovering_since = Some(Instant::now());
    } else if error.may_be_outage() {
        recovering_since.get_or_insert_with(Instant::now);
    }
    let may_recover = recovering_since.is_some_and(|since| since.elapsed() < TIME_TO_RECOVER);
    let health = if may_recover { Health::Interrupted } else { Health::Failing };
    if store.set_health(health(error.to_string())) || was_synced {
        tracing::warn!(kind = %store.kind.name, %error, "cannot watch");
    }
}

/// Gives the list's version too.
pub(super) async fn list(
    server: &Server,
    kind: &Kind,
    shape: &Shape,
    filter: &Filter,
) -> Result<(u64, Vec<(Key, Entry)>), ApiError> {
    let (path, selectors) = (collection_path(kind, &filter.namespace), filter.parameters());
    let accept = if shape.is_metadata_only { METADATA_LIST } else { JSON };
    let mut objects = Vec::new();
    let mut token = String::new();
    let (mut pages, mut bytes) = (0, 0);
    loop {
        let query = format!("{path}?limit={}&continue={}{selectors}", shape.page_size, escape(&token));
        let body = server.read(&query, accept).await?;
        (pages, bytes) = (pages + 1, bytes + body.len());
        if server.remote().is_some() && (pages > MAX_REMOTE_PAGES || bytes > MAX_REMOTE_LIST_BYTES) {
            return Err(ApiError::TooLarge);
        }
        let page: Page<'_> = serde_json::from_str(&body)?;
        for item in page.items.iter().flatten() {
            objects.push(Entry::decode(shape, item.get())?);
        }
        if page.metadata.r#continue.is_empty() {
            tracing::debug!(kind = %kind.name, count = objects.len(), "listed");
            return Ok((page.version(), objects));
        }
        token = page.metadata.r#continue;
    }
}

/// Returns when the watch ends in a way that it can resume from.
async fn follow(server: &Server, filter: &Filter, store: &Store) -> Result<(), ApiError> {
    let mut lines = open(server, filter, store, WATCH_SECONDS).await?;
    store.set_health(Health::Synced);
    loop {
        match tokio::time::timeout(LONGEST_SILENCE, lines.next()).await {
            Ok(Ok(Some(line))) => take_in(store, &line)?,
            Ok(Err(ApiError::TooLarge)) => return Err(ApiError::TooLarge),
            _ => return Ok(()),
        }
    }
}

/// Watches from the store's version. The server ends the reply after `seconds`.
async fn open(server: &Server, filter: &Filter, store: &Store, seconds: u64) -> Result<Lines, ApiError> {
    let (path, selectors) = (collection_path(&store.kind, &filter.namespace), filter.parameters());
    let accept = if store.shape.is_metadata_only { METADATA } else { JSON };
    let query = format!(
        "{path}?watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}{selectors}",
        store.version()
    );
    server.watch(&query, accept).await
}

fn take_in(store: &Store, line: &str) -> Result<(), ApiError> {
    let event: Event<'_> = serde_json::from_str(line)?;
    let json = event.object.get();
    match event.r#type {
        "ADDED" | "MODIFIED" => match Identity::of(json)? {
            known if store.has(&known) => store.bookmarked(known.version()),
            new => {
                let (key, entry) = Entry::decode_known(&store.shape, &new, json);
                store.watched_change(&key, entry);
            }
        },
        "DELETED" => {
            let gone = Identity::of(json)?;
            store.watched_deletion(&gone.key(), &gone.uid, gone.version());
        }
        "BOOKMARK" => store.bookmarked(Identity::of(json)?.version()),
        _ => {
            let status: serde_json::Value = serde_json::from_str(json)?;
            let code = status["code"].as_u64().and_then(|code| u16::try_from(code).ok());
            return Err(ApiError::refusal(code.unwrap_or(500), &status));
        }
    }
    Ok(())
}
