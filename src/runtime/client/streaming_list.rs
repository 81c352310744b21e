//! Reads a list as the initial events of a watch.
//!
//! The API server answers this from its cache, once that has caught up with etcd. It goes through a whole collection for
//! each page of an ordinary list, and reads all of it from etcd when its cache is behind. With thousands of objects, both
//! are slow. Not every server has streaming lists, and they need etcd 3.4.31 or 3.5.13, so callers fall back to pages.

use std::time::Duration;

use capstan_meta::{Kind, MetaExt, ObjectMeta};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{ApiClient, ApiError, Filter, JsonStream, MetadataOnly, watch_request};

const TIMEOUT_SECONDS: u32 = 120;
/// The server waits at most 3 s for its cache, and then sends the objects without a pause.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub(crate) struct WatchEvent<'a> {
    pub r#type: &'a str,
    #[serde(borrow)]
    pub object: &'a RawValue,
}

pub(crate) enum Streamed<T> {
    /// The server has confirmed that these are all the objects at this resource version.
    Whole { version: u64, objects: Vec<T> },
    /// The server's cache has not caught up with etcd in time.
    CacheIsBehind,
    /// The server has refused the request, or has not finished its reply.
    Unavailable,
}

/// `decode` is given the JSON of each object, and may leave it out. This fails only if the server cannot be reached,
/// or asks for the request later.
pub(crate) async fn streaming_list<T>(
    client: &ApiClient,
    kind: &Kind,
    filter: &Filter,
    accept: &'static str,
    decode: impl Fn(&str) -> serde_json::Result<Option<T>>,
) -> Result<Streamed<T>, ApiError> {
    let path: String = watch_request(kind, filter, None, TIMEOUT_SECONDS)?;
    client.wait_for_rate_limit(&path).await;
    match client.watch(&path, accept).await {
        Ok(events) => Ok(read(events, decode).await.unwrap_or(Streamed::Unavailable)),
        Err(error @ ApiError::Refused { .. }) if !error.is_throttling() => Ok(Streamed::Unavailable),
        Err(error) => Err(error),
    }
}

async fn read<T>(
    mut events: JsonStream,
    decode: impl Fn(&str) -> serde_json::Result<Option<T>>,
) -> Option<Streamed<T>> {
    let mut objects: Vec<T> = Vec::new();
    loop {
        let event = tokio::time::timeout(LONGEST_PAUSE, events.next()).await.ok()?.ok()??;
        let event: WatchEvent<'_> = serde_json::from_str(&event).ok()?;
        let json = event.object.get();
        match event.r#type {
            "ADDED" => objects.extend(decode(json).ok()?),
            "BOOKMARK" => {
                let bookmark: ObjectMeta = serde_json::from_str::<MetadataOnly>(json).ok()?.metadata;
                let version: u64 = bookmark.resource_version.as_ref()?.parse().ok()?;
                let is_last = bookmark.annotation("k8s.io/initial-events-end") == Some("true");
                return is_last.then_some(Streamed::Whole { version, objects });
            }
            _ => {
                let status: serde_json::Value = serde_json::from_str(json).ok()?;
                let is_behind = status["details"]["causes"][0]["reason"] == "ResourceVersionTooLarge";
                return is_behind.then_some(Streamed::CacheIsBehind);
            }
        }
    }
}
