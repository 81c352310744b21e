//! Keeps a store current: list, then watch from the list's version, for ever.

mod resuming;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use capstan_meta::{Key, Kind};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::entry::{Entry, Identity, Shape};
use super::store::{Health, Store};
use crate::backoff::Backoff;
use crate::client::{ApiClient, ApiError, Filter, JSON, JsonStream, METADATA_LIST, Pages, watch_request};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// An API server that has just turned ready may still refuse a kind while it fills its cache.
const TIME_TO_RECOVER: Duration = Duration::from_secs(10);
const WATCH_SECONDS: u64 = 55;
/// The server would have ended the watch by then, so its connection is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS + 5);
/// A watch that ends sooner, with no event, has not shown that events get through.
const SHORTEST_WATCH: Duration = Duration::from_millis(500);
/// How long a store still counts as synced while its watch is being renewed.
const LONGEST_RENEWAL: Duration = Duration::from_secs(3);
/// What one list of a workload cluster may take. Kubernetes supports 5,000 Nodes, which are 20 pages.
const MAX_REMOTE_PAGES: usize = 1_000;
const MAX_REMOTE_LIST_BYTES: usize = 512 << 20;
/// What the cache may keep of one watch of a workload cluster.
const MAX_REMOTE_STORED_BYTES: usize = 32 << 20;
const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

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

pub(crate) async fn run(client: ApiClient, filter: Filter, store: Arc<Store>) {
    if let Some(workload) = client.workload() {
        return resuming::keep_current(&client, workload, &filter, &store).await;
    }
    loop {
        tokio::select! {
            () = keep_current(&client, &filter, &store) => {}
            () = store.restart.notified() => {}
        }
        store.set_health(Health::Starting);
        store.restarted.notify_one();
    }
}

/// How a watch that the server had accepted came to its end.
enum End {
    /// It can be renewed from where it was.
    Normal,
    /// See [`SHORTEST_WATCH`].
    AtOnce,
}

async fn keep_current(client: &ApiClient, filter: &Filter, store: &Store) {
    let mut needs_list = true;
    let mut failures = 0_u32;
    // Whether the last watch was accepted and then failed. That the next is accepted then proves nothing.
    let mut is_doubted = false;
    let mut recovering_since: Option<Instant> = None;
    loop {
        if store.is_synced() {
            recovering_since = None;
        }
        let opened = tokio::select! {
            opened = renew(client, filter, store, &mut needs_list, failures) => opened,
            never = report_slow_renewal(store) => match never {},
        };
        let (opened_at, was_accepted) = (Instant::now(), opened.is_ok());
        let ended = match opened {
            Ok(events) => follow(events, store, is_doubted).await,
            Err(error) => Err(error),
        };
        if matches!(ended, Ok(End::Normal)) || opened_at.elapsed() > BACKOFF.longest {
            failures = 0;
        }
        let error = match ended {
            Ok(End::Normal) => {
                is_doubted = false;
                needs_list = store.has_room_again();
                // A server that sends one event and ends the watch, every time, must not make this spin.
                tokio::time::sleep_until(opened_at + SHORTEST_WATCH).await;
                continue;
            }
            // Once is chance, and so is one expired version.
            Ok(End::AtOnce) if failures == 0 => None,
            Ok(End::AtOnce) => Some(ApiError::Transport("the watch ended at once".to_owned())),
            Err(error) => {
                needs_list |= !error.is_throttling();
                (failures > 0 || error.code() != Some(410)).then_some(error)
            }
        };
        failures = failures.saturating_add(1);
        is_doubted = was_accepted;
        if let Some(error) = error {
            if error.code() == Some(404) {
                store.not_served.notify_one();
            }
            diagnose(client, store, &error, &mut recovering_since).await;
            tokio::time::sleep(error.retry_after().unwrap_or(BACKOFF.first)).await;
            _ = tokio::time::timeout(BACKOFF.after(failures), store.retry.notified()).await;
        }
    }
}

async fn renew(
    client: &ApiClient,
    filter: &Filter,
    store: &Store,
    needs_list: &mut bool,
    failures: u32,
) -> Result<JsonStream, ApiError> {
    if *needs_list {
        let (version, objects) = list(client, &store.kind, &store.shape, filter, failures).await?;
        store.listed(version, objects);
        *needs_list = false;
    }
    open(client, filter, store, WATCH_SECONDS).await
}

/// Most renewals take a moment, and to report those would wake every reader twice.
async fn report_slow_renewal(store: &Store) -> Infallible {
    tokio::time::sleep(LONGEST_RENEWAL).await;
    if store.is_synced() {
        let cause = format!("the watch has not been renewed within {} s", LONGEST_RENEWAL.as_secs());
        tracing::warn!(kind = %store.kind.name, error = cause, "cannot watch");
        store.set_health(Health::Interrupted(cause));
    }
    std::future::pending().await
}

/// After an outage the kinds come back one by one. Calling the last of them failing would put that into the status of
/// every object in the fleet, and take it out again a moment later.
async fn diagnose(
    client: &ApiClient,
    store: &Store,
    error: &ApiError,
    recovering_since: &mut Option<Instant>,
) {
    let was_synced = store.is_synced();
    if was_synced {
        *recovering_since = None;
        store.set_health(Health::Interrupted(error.to_string()));
    }
    if client.probe("/readyz", JSON).await.is_err_and(|error| error.may_be_outage()) {
        *recovering_since = Some(Instant::now());
    } else if error.may_be_outage() || error.code() == Some(410) {
        recovering_since.get_or_insert_with(Instant::now);
    }
    let may_recover = recovering_since.is_some_and(|since| since.elapsed() < TIME_TO_RECOVER);
    let health = if may_recover { Health::Interrupted } else { Health::Failing };
    if store.set_health(health(error.to_string())) || was_synced {
        tracing::warn!(kind = %store.kind.name, %error, "cannot watch");
    }
}

/// Gives the list's version too.
pub(crate) async fn list(
    client: &ApiClient,
    kind: &Kind,
    shape: &Shape,
    filter: &Filter,
    failures: u32,
) -> Result<(u64, Vec<(Key, Entry)>), ApiError> {
    let accept = if shape.is_metadata_only { METADATA_LIST } else { JSON };
    let mut pages =
        Pages::new(client, kind, filter, accept, shape.caching.page_size).after_failures(failures);
    let (mut version, mut objects) = (0, Vec::new());
    let (mut count, mut bytes, mut stored_bytes) = (0, 0, 0);
    while let Some(body) = pages.next().await? {
        (count, bytes) = (count + 1, bytes + body.len());
        let page: Page<'_> = serde_json::from_str(&body)?;
        version = page.version();
        for item in page.items.iter().flatten() {
            let (key, entry) = Entry::decode(shape, item.get())?;
            stored_bytes += entry.stored_bytes();
            objects.push((key, entry));
            if client.workload().is_some() && stored_bytes > MAX_REMOTE_STORED_BYTES {
                return Err(ApiError::TooLarge);
            }
        }
        if client.workload().is_some() && (count > MAX_REMOTE_PAGES || bytes > MAX_REMOTE_LIST_BYTES) {
            return Err(ApiError::TooLarge);
        }
    }
    tracing::debug!(kind = %kind.name, count = objects.len(), "listed");
    Ok((version, objects))
}

async fn follow(mut events: JsonStream, store: &Store, is_doubted: bool) -> Result<End, ApiError> {
    if !is_doubted {
        store.set_health(Health::Synced);
    }
    match tokio::time::timeout(SHORTEST_WATCH, events.next()).await {
        Ok(Ok(Some(event))) => take_in(store, &event)?,
        Ok(Err(ApiError::TooLarge)) => return Err(ApiError::TooLarge),
        Ok(_) => return Ok(End::AtOnce),
        Err(_still_open) => {}
    }
    store.set_health(Health::Synced);
    loop {
        match tokio::time::timeout(LONGEST_SILENCE, events.next()).await {
            Ok(Ok(Some(event))) => take_in(store, &event)?,
            Ok(Err(ApiError::TooLarge)) => return Err(ApiError::TooLarge),
            _ => return Ok(End::Normal),
        }
    }
}

/// Watches from the store's version. The server ends the reply after `seconds`.
async fn open(
    client: &ApiClient,
    filter: &Filter,
    store: &Store,
    seconds: u64,
) -> Result<JsonStream, ApiError> {
    let accept = if store.shape.is_metadata_only { METADATA } else { JSON };
    let query = watch_request(&store.kind, filter, store.version(), seconds.try_into().unwrap_or(u32::MAX))?;
    client.watch(&query, accept).await
}

fn take_in(store: &Store, event: &str) -> Result<(), ApiError> {
    let event: Event<'_> = serde_json::from_str(event)?;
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
        "ERROR" => {
            let status: serde_json::Value = serde_json::from_str(json)?;
            let code = status["code"].as_u64().and_then(|code| u16::try_from(code).ok());
            return Err(ApiError::refusal(code.unwrap_or(500), &status));
        }
        // Any other type changes no object.
        _ => {}
    }
    Ok(())
}
