//! Lists the objects that have a label value, directly from the API server.
//!
//! The server may have to decode the namespace's whole collection to answer. Hundreds of such lists at once, as at the
//! end of a fleet's rollout, would all time out. So one list is sent at a time, and its selector covers the values of
//! all callers who arrived before it was sent.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use capstan_meta::{Kind, MetaExt, ObjectMeta};
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::format::MetadataOnly;
use crate::client::{ApiClient, Filter, METADATA, METADATA_LIST, Pages, Streamed, streaming_list};
use crate::write::writer::WriteError;

/// Few objects match, so one page is nearly always enough.
const PAGE_SIZE: u32 = 1_000;
/// An ordinary list would make a server whose cache is behind, and which is overloaded already, read the whole collection
/// from etcd. But a cache may never catch up, as behind a proxy that drops etcd's progress notifications.
const LONGEST_WAIT_FOR_CACHE: Duration = Duration::from_secs(60);

/// A kind, a namespace and a label.
type Scope = (Kind, String, &'static str);

#[derive(Default)]
pub(crate) struct BatchedLists {
    queues: Mutex<HashMap<Scope, Weak<ListQueue>>>,
    /// Since when the API server's cache of each kind has been behind at every attempt.
    behind_since: Mutex<HashMap<Kind, Instant>>,
}

/// The lists of one [`Scope`].
#[derive(Default)]
struct ListQueue {
    /// The batch that has not been sent yet. New callers join it.
    next: Mutex<Arc<Batch>>,
    /// Locked while a list is in flight.
    in_flight: tokio::sync::Mutex<()>,
}

/// The label values that one list asks for, and the objects that it has found.
#[derive(Default)]
struct Batch {
    values: Mutex<BTreeSet<String>>,
    found: OnceCell<Vec<ObjectMeta>>,
}

impl BatchedLists {
    /// Returns the UIDs of the objects whose `label` has `value`. The list is sent after this call has begun.
    pub(crate) async fn labelled(
        &self,
        client: &ApiClient,
        kind: &Kind,
        namespace: &str,
        label: &'static str,
        value: &str,
    ) -> Result<Vec<String>, WriteError> {
        // No object can have an invalid label value, and it would make the whole batch's selector invalid.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        let has_plain_ends = value.trim_matches(['-', '_', '.']) == value;
        if value.len() > 63 || !value.chars().all(is_plain) || !has_plain_ends {
            return Ok(Vec::new());
        }
        let list = |values: Vec<String>| async {
            let filter = Filter {
                labels: format!("{label} in ({})", { values }.join(",")),
                ..Filter::namespace(namespace)
            };
            self.list_labelled(client, kind, &filter, label).await
        };
        self.queue(kind, namespace, label).list_in_batch(label, value, list).await
    }

    fn queue(&self, kind: &Kind, namespace: &str, label: &'static str) -> Arc<ListQueue> {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let weak = queues.entry((kind.clone(), namespace.to_owned(), label)).or_default();
        let queue = weak.upgrade().unwrap_or_default();
        *weak = Arc::downgrade(&queue);
        queue
    }

    /// Of each object, only the UID and `label` are kept.
    async fn list_labelled(
        &self,
        client: &ApiClient,
        kind: &Kind,
        filter: &Filter,
        label: &str,
    ) -> Result<Vec<ObjectMeta>, WriteError> {
        let trimmed = |MetadataOnly { metadata }: MetadataOnly| {
            let labels = metadata.label(label).map(|value| [(label.to_owned(), value.to_owned())].into());
            ObjectMeta { uid: metadata.uid, labels, ..ObjectMeta::default() }
        };
        let decode = |json: &str| Ok(Some(trimmed(serde_json::from_str(json)?)));
        let streamed = streaming_list(client, kind, filter, METADATA, decode).await?;
        if let Some(objects) = self.accept(kind, streamed)? {
            return Ok(objects);
        }
        let mut pages = Pages::new(client, kind, filter, METADATA_LIST, PAGE_SIZE);
        let mut found: Vec<ObjectMeta> = Vec::new();
        while let Some(items) = pages.next_items::<MetadataOnly>().await? {
            found.extend(items.into_iter().map(trimmed));
        }
        Ok(found)
    }

    /// Returns `None` if an ordinary list has to be sent.
    fn accept(
        &self,
        kind: &Kind,
        streamed: Streamed<ObjectMeta>,
    ) -> Result<Option<Vec<ObjectMeta>>, WriteError> {
        let mut behind_since = self.behind_since.lock();
        match streamed {
            Streamed::Whole { objects, .. } => {
                behind_since.remove(kind);
                Ok(Some(objects))
            }
            Streamed::CacheIsBehind => {
                let since: &Instant = behind_since.entry(kind.clone()).or_insert_with(Instant::now);
                if since.elapsed() < LONGEST_WAIT_FOR_CACHE {
                    return Err(WriteError::Stale("the API server's cache is behind".to_owned()));
                }
                Ok(None)
            }
            Streamed::Unavailable => Ok(None),
        }
    }
}

impl ListQueue {
    async fn list_in_batch<Listing: Future<Output = Result<Vec<ObjectMeta>, WriteError>>>(
        &self,
        label: &str,
        value: &str,
        list: impl FnOnce(Vec<String>) -> Listing,
    ) -> Result<Vec<String>, WriteError> {
        let batch = {
            let next = self.next.lock();
            next.values.lock().insert(value.to_owned());
            next.clone()
        };
        // If this list fails or is cancelled, another caller in the same batch sends it again.
        let send = async || {
            let _in_flight = self.in_flight.lock().await;
            list(self.close(&batch)).await
        };
        let found = batch.found.get_or_try_init(send).await?;
        Ok(found.iter().filter(|it| it.label(label) == Some(value)).map(|it| it.uid().to_owned()).collect())
    }

    /// Stops new callers from joining the batch, and returns its values.
    fn close(&self, batch: &Arc<Batch>) -> Vec<String> {
        let mut next = self.next.lock();
        if Arc::ptr_eq(&next, batch) {
            *next = Arc::default();
        }
        batch.values.lock().iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use capstan_meta::Resource;
    use k8s_openapi::api::core::v1::Secret;

    use super::*;
    use crate::client::ApiError;

    #[tokio::test(start_paused = true)]
    async fn a_cache_that_never_catches_up_blocks_nothing_for_ever() {
        let (lists, kind) = (BatchedLists::default(), Secret::KIND);
        let behind = || lists.accept(&kind, Streamed::CacheIsBehind).ok();
        assert_eq!(behind(), None);
        tokio::time::sleep(LONGEST_WAIT_FOR_CACHE).await;
        assert_eq!(behind(), Some(None));
        let whole = lists.accept(&kind, Streamed::Whole { version: 1, objects: Vec::new() }).ok();
        assert_eq!((whole, behind()), (Some(Some(Vec::new())), None));
    }

    #[tokio::test(start_paused = true)]
    async fn callers_that_arrive_during_a_list_share_the_next_and_retry_its_failure() {
        let (queue, sent) = (ListQueue::default(), Mutex::new(Vec::new()));
        let list = async |values: Vec<String>| {
            sent.lock().push(values.concat());
            tokio::time::sleep(Duration::from_secs(1)).await;
            let object = |value: &String| ObjectMeta {
                uid: Some(value.to_uppercase()),
                labels: Some([("label".to_owned(), value.clone())].into()),
                ..ObjectMeta::default()
            };
            if sent.lock().len() == 2 {
                Err(ApiError::TooLarge.into())
            } else {
                Ok(values.iter().map(object).collect())
            }
        };
        let results = futures::future::join_all(
            ["a", "b", "c", "a"].map(|value| queue.list_in_batch("label", value, list)),
        )
        .await;
        let results = Vec::from_iter(results.into_iter().map(|uids| uids.unwrap_or_default().concat()));
        assert_eq!(results, ["A", "", "C", "A"]);
        assert_eq!(*sent.lock(), ["a", "abc", "abc"]);
    }
}
