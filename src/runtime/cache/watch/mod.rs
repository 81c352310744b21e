//! Keeps a store current: list, then watch from the list's version, for ever.

mod listing;
mod resuming;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

pub(crate) use self::listing::list_in_pages;
use super::entry::Entry;
use super::header::ObjectHeader;
use super::store::{Health, Store};
use crate::backoff::Backoff;
use crate::client::{ApiClient, ApiError, Filter, JSON, JsonStream, WatchEvent, watch_request};

const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// An API server that has just turned ready may still refuse a kind while it fills its cache.
const TIME_TO_RECOVER: Duration = Duration::from_secs(10);
const WATCH_SECONDS: u64 = 55;
/// The server ends a watch before this, so a longer silence means that the connection is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(WATCH_SECONDS + 5);
/// A watch that ends sooner, with no event, has not shown that events get through.
const SHORTEST_WATCH: Duration = Duration::from_millis(500);
/// How long a store still counts as synced while its watch is being renewed.
const LONGEST_RENEWAL: Duration = Duration::from_secs(3);
/// What the cache may keep of one watch of a workload cluster.
const MAX_WORKLOAD_STORED_BYTES: usize = 32 << 20;
/// A shard lists this many new namespaces, and then catches up with its watch before it lists more.
const NAMESPACES_PER_RENEWAL: usize = 4;
/// With more new namespaces than this, one list of all namespaces is quicker.
const MAX_NAMESPACE_LISTS: usize = 100;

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
enum WatchEnd {
    /// The watch can be renewed from the store's version.
    Normal,
    /// The watch ended within [`SHORTEST_WATCH`], with no event.
    Immediate,
}

async fn keep_current(client: &ApiClient, filter: &Filter, store: &Store) {
    let mut needs_list = true;
    let mut failures = 0_u32;
    // True if the last watch was accepted and then failed. The next watch must then deliver an event or stay open
    // before the store counts as synced.
    let mut last_watch_failed = false;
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
            Ok(events) => tokio::select! {
                biased;
                ended = follow(events, store, last_watch_failed) => ended,
                () = tokio::time::sleep(SHORTEST_WATCH).then(|()| store.claims_changed()) => Ok(WatchEnd::Normal),
            },
            Err(error) => Err(error),
        };
        if matches!(ended, Ok(WatchEnd::Normal)) || opened_at.elapsed() > BACKOFF.longest {
            failures = 0;
        }
        let error = match ended {
            Ok(WatchEnd::Normal) => {
                last_watch_failed = false;
                needs_list = store.has_room_again();
                // A server that sends one event and ends the watch, every time, must not make this spin.
                tokio::time::sleep_until(opened_at + SHORTEST_WATCH).await;
                continue;
            }
            // A first early end, like a first expired resource version (410), is normal, and is not reported.
            Ok(WatchEnd::Immediate) if failures == 0 => None,
            Ok(WatchEnd::Immediate) => Some(ApiError::Transport("the watch ended at once".to_owned())),
            Err(error) => {
                needs_list |= !error.is_throttling();
                (failures > 0 || error.code() != Some(410)).then_some(error)
            }
        };
        failures = failures.saturating_add(1);
        last_watch_failed = was_accepted;
        if let Some(error) = error {
            if error.code() == Some(404) {
                store.not_served.notify_one();
            }
            report_failure(client, store, &error, &mut recovering_since).await;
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
    let (Store { kind, format, .. }, claims) = (store, store.claims().await);
    let new_namespaces = claims.as_ref().map(|claims| store.keep_only(claims)).unwrap_or_default();
    if *needs_list || new_namespaces.len() > MAX_NAMESPACE_LISTS {
        let (version, objects) =
            listing::stream_or_list(client, store, filter, claims.as_ref(), failures).await?;
        store.listed(version, objects);
        if let Some(claims) = &claims {
            store.listed_namespaces(claims, version);
        }
        *needs_list = false;
    } else {
        for (serial, name) in new_namespaces.iter().take(NAMESPACES_PER_RENEWAL) {
            let (version, objects) =
                list_in_pages(client, kind, format, &Filter::namespace(name), failures).await?;
            store.listed_namespace(name, *serial, version, objects);
        }
    }
    open(client, filter, store, WATCH_SECONDS).await
}

/// Marks the store as interrupted if a renewal is slow. Most take a moment, and reporting those would trigger every
/// reader twice.
async fn report_slow_renewal(store: &Store) -> Infallible {
    tokio::time::sleep(LONGEST_RENEWAL).await;
    if store.is_synced() {
        let cause = format!("the watch has not been renewed within {} s", LONGEST_RENEWAL.as_secs());
        tracing::warn!(kind = %store.kind.name, error = cause, "cannot watch");
        store.set_health(Health::Interrupted(cause));
    }
    std::future::pending().await
}

/// Sets the store's health after an error. After an outage the kinds recover one by one, so each gets
/// [`TIME_TO_RECOVER`] before it counts as failing. Otherwise every object in the fleet would report the last kind in
/// its status, only to drop that a moment later.
async fn report_failure(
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

async fn follow(
    mut events: JsonStream,
    store: &Store,
    last_watch_failed: bool,
) -> Result<WatchEnd, ApiError> {
    if !last_watch_failed {
        store.set_health(Health::Synced);
    }
    match tokio::time::timeout(SHORTEST_WATCH, events.next()).await {
        Ok(Ok(Some(event))) => handle_event(store, &event)?,
        Ok(Err(ApiError::TooLarge)) => return Err(ApiError::TooLarge),
        Ok(_) => return Ok(WatchEnd::Immediate),
        Err(_still_open) => {}
    }
    store.set_health(Health::Synced);
    loop {
        match tokio::time::timeout(LONGEST_SILENCE, events.next()).await {
            Ok(Ok(Some(event))) => handle_event(store, &event)?,
            Ok(Err(ApiError::TooLarge)) => return Err(ApiError::TooLarge),
            _ => return Ok(WatchEnd::Normal),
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
    let query =
        watch_request(&store.kind, filter, Some(store.version()), seconds.try_into().unwrap_or(u32::MAX))?;
    client.watch(&query, store.format.accept()).await
}

fn handle_event(store: &Store, event: &str) -> Result<(), ApiError> {
    let event: WatchEvent<'_> = serde_json::from_str(event)?;
    let json = event.object.get();
    match event.r#type {
        "ADDED" | "MODIFIED" => match ObjectHeader::of(json)? {
            known if store.skips(&known) || store.has(&known) => store.bookmarked(known.version()),
            new => {
                let (key, entry) = Entry::decode_with_header(&store.format, &new, json);
                store.watched_change(&key, entry);
            }
        },
        "DELETED" => match ObjectHeader::of(json)? {
            gone if store.skips(&gone) => store.bookmarked(gone.version()),
            gone => store.watched_deletion(&gone.key(), &gone.uid, gone.version()),
        },
        "BOOKMARK" => store.bookmarked(ObjectHeader::of(json)?.version()),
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
