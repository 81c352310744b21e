//! Reads all objects of a kind: as a streaming list, or page by page.

use std::time::Duration;

use capstan_meta::{Key, Kind};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{MAX_WORKLOAD_STORED_BYTES, WatchEvent, open};
use crate::cache::claimed::Claims;
use crate::cache::entry::Entry;
use crate::cache::format::EntryFormat;
use crate::cache::header::ObjectHeader;
use crate::cache::store::Store;
use crate::client::{ApiClient, ApiError, Filter, JSON, JsonStream, METADATA_LIST, Pages};

/// The limit for one list of a workload cluster. Kubernetes supports 5,000 Nodes, which are 20 pages.
const MAX_WORKLOAD_PAGES: usize = 1_000;
const MAX_WORKLOAD_LIST_BYTES: usize = 512 << 20;
const STREAMING_LIST_SECONDS: u64 = 120;
/// The server waits at most 3 s for its cache, and then sends the objects without a pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

/// A list's resource version, and its objects.
type Listed = (u64, Vec<(Key, Entry)>);

#[derive(Deserialize)]
pub(super) struct Page<'a> {
    metadata: PageMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

impl Page<'_> {
    pub(super) fn version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or_default()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
}

/// Lists the objects for a store of the management cluster. With `claims`, it leaves out those of other namespaces.
///
/// The API server goes through a whole collection for each page, so a large one costs it several times less as a
/// streaming list. Pages remain for the servers that have none, or whose etcd is too old for one.
pub(super) async fn fill(
    client: &ApiClient,
    store: &Store,
    filter: &Filter,
    claims: Option<&Claims>,
    failures: u32,
) -> Result<Listed, ApiError> {
    let streamed = match open(client, filter, store, None, STREAMING_LIST_SECONDS).await {
        Ok(events) => read_initial_events(events, &store.format, claims).await,
        Err(ApiError::Refused { .. }) => None,
        Err(error) => return Err(error),
    };
    let Some((version, objects)) = streamed else {
        return read_pages(client, &store.kind, &store.format, filter, claims, failures).await;
    };
    tracing::debug!(kind = %store.kind.name, count = objects.len(), "streamed");
    Ok((version, objects))
}

/// Returns `None` unless the server confirms that it has sent every object. A part must never pass for the whole.
async fn read_initial_events(
    mut events: JsonStream,
    format: &EntryFormat,
    claims: Option<&Claims>,
) -> Option<Listed> {
    let mut objects: Vec<(Key, Entry)> = Vec::new();
    loop {
        let event = tokio::time::timeout(LONGEST_PAUSE, events.next()).await.ok()?.ok()??;
        let event: WatchEvent<'_> = serde_json::from_str(&event).ok()?;
        let json = event.object.get();
        match event.r#type {
            "ADDED" => objects.extend(decode_if_claimed(format, claims, json).ok()?),
            "BOOKMARK" => {
                let bookmark: serde_json::Value = serde_json::from_str(json).ok()?;
                let is_last = bookmark["metadata"]["annotations"]["k8s.io/initial-events-end"] == "true";
                return is_last.then_some((ObjectHeader::of(json).ok()?.version(), objects));
            }
            _ => return None,
        }
    }
}

/// Lists page by page. `failures` counts the earlier attempts, and makes pages smaller.
pub(crate) async fn list(
    client: &ApiClient,
    kind: &Kind,
    format: &EntryFormat,
    filter: &Filter,
    failures: u32,
) -> Result<Listed, ApiError> {
    read_pages(client, kind, format, filter, None, failures).await
}

async fn read_pages(
    client: &ApiClient,
    kind: &Kind,
    format: &EntryFormat,
    filter: &Filter,
    claims: Option<&Claims>,
    failures: u32,
) -> Result<Listed, ApiError> {
    let accept = if format.is_metadata_only { METADATA_LIST } else { JSON };
    let mut pages =
        Pages::new(client, kind, filter, accept, format.caching.page_size).after_failures(failures);
    let (mut version, mut objects) = (0, Vec::new());
    let (mut count, mut bytes, mut stored_bytes) = (0, 0, 0);
    while let Some(body) = pages.next().await? {
        (count, bytes) = (count + 1, bytes + body.len());
        let page: Page<'_> = serde_json::from_str(&body)?;
        version = page.version();
        for item in page.items.iter().flatten() {
            let Some((key, entry)) = decode_if_claimed(format, claims, item.get())? else { continue };
            stored_bytes += entry.stored_bytes();
            objects.push((key, entry));
            if client.workload().is_some() && stored_bytes > MAX_WORKLOAD_STORED_BYTES {
                return Err(ApiError::TooLarge);
            }
        }
        if client.workload().is_some() && (count > MAX_WORKLOAD_PAGES || bytes > MAX_WORKLOAD_LIST_BYTES) {
            return Err(ApiError::TooLarge);
        }
    }
    tracing::debug!(kind = %kind.name, count = objects.len(), "listed");
    Ok((version, objects))
}

fn decode_if_claimed(
    format: &EntryFormat,
    claims: Option<&Claims>,
    json: &str,
) -> serde_json::Result<Option<(Key, Entry)>> {
    let header = ObjectHeader::of(json)?;
    let is_claimed = claims.is_none_or(|claims| claims.contains_key(&header.namespace));
    Ok(is_claimed.then(|| Entry::decode_with_header(format, &header, json)))
}
