//! Reads all objects of a kind: as a streaming list, or page by page.

use capstan_meta::{Key, Kind};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::MAX_WORKLOAD_STORED_BYTES;
use crate::cache::claimed::Claims;
use crate::cache::entry::Entry;
use crate::cache::format::EntryFormat;
use crate::cache::header::ObjectHeader;
use crate::cache::store::Store;
use crate::client::{ApiClient, ApiError, Filter, JSON, METADATA_LIST, Pages, Streamed, streaming_list};

/// The limit for one list of a workload cluster. Kubernetes supports 5,000 Nodes, which are 20 pages.
const MAX_WORKLOAD_PAGES: usize = 1_000;
const MAX_WORKLOAD_LIST_BYTES: usize = 512 << 20;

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
pub(super) async fn stream_or_list(
    client: &ApiClient,
    store: &Store,
    filter: &Filter,
    claims: Option<&Claims>,
    failures: u32,
) -> Result<Listed, ApiError> {
    let Store { kind, format, .. } = store;
    let decode = |json: &str| decode_if_claimed(format, claims, json);
    let Streamed::Whole { version, objects } =
        streaming_list(client, kind, filter, format.accept(), decode).await?
    else {
        return read_pages(client, kind, format, filter, claims, failures).await;
    };
    tracing::debug!(kind = %kind.name, count = objects.len(), "streamed");
    Ok((version, objects))
}

/// `failures` counts the earlier attempts, and makes pages smaller.
pub(crate) async fn list_in_pages(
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
