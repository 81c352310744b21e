//! Reads a list page by page. A page is limited in bytes, since a count of objects says little about its size.

use std::time::Duration;

use capstan_meta::{Kind, ObjectMeta};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{ApiClient, ApiError, Filter, list_request};

const MAX_PAGE_BYTES: usize = 4 << 20;
/// Ten times the largest object that etcd takes by default.
const MAX_SINGLE_OBJECT_BYTES: usize = 16 << 20;
/// How often one page is asked for again after the server has throttled it.
const MAX_RETRIES: u32 = 10;
const DEFAULT_RETRY_DELAY: Duration = Duration::from_secs(1);

/// An object without its other fields, such as an item of a `METADATA_LIST`.
#[derive(Deserialize)]
pub struct MetadataOnly {
    pub metadata: ObjectMeta,
}

pub struct Pages<'a> {
    client: &'a ApiClient,
    kind: &'a Kind,
    filter: &'a Filter,
    accept: &'static str,
    max_items: u32,
    /// How many objects the next page asks for.
    items: u32,
    /// Empty before the first page, and `None` after the last.
    token: Option<String>,
}

impl<'a> Pages<'a> {
    pub fn new(
        client: &'a ApiClient,
        kind: &'a Kind,
        filter: &'a Filter,
        accept: &'static str,
        max_items: u32,
    ) -> Self {
        Self { client, kind, filter, accept, max_items, items: max_items, token: Some(String::new()) }
    }

    /// A page of large objects can take longer than a request's time limit, so each list that has failed makes the next
    /// one start with a smaller page. Small pages soon grow again.
    pub fn after_failures(mut self, failures: u32) -> Self {
        self.items = self.max_items.div_ceil(4_u32.saturating_pow(failures));
        self
    }

    /// The JSON of the next page.
    pub async fn next(&mut self) -> Result<Option<String>, ApiError> {
        #[derive(Deserialize)]
        struct List {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            r#continue: Option<String>,
        }
        let Some(token) = self.token.take() else { return Ok(None) };
        let page = self.read(&token).await?;
        if page.len() < MAX_PAGE_BYTES / 4 {
            self.items = self.max_items.min(self.items.saturating_mul(2));
        }
        self.token = serde_json::from_str::<List>(&page)?.metadata.r#continue.filter(|next| !next.is_empty());
        Ok(Some(page))
    }

    /// The objects of the next page. `T` need have only the fields that the caller reads.
    pub async fn next_items<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>, ApiError> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Option<Vec<T>>,
        }
        let Some(page) = self.next().await? else { return Ok(None) };
        Ok(Some(serde_json::from_str::<List<T>>(&page)?.items.unwrap_or_default()))
    }

    /// Every object of the list.
    pub async fn collect<T: DeserializeOwned>(mut self) -> Result<Vec<T>, ApiError> {
        let mut all: Vec<T> = Vec::new();
        while let Some(items) = self.next_items().await? {
            all.extend(items);
        }
        Ok(all)
    }

    async fn read(&mut self, token: &str) -> Result<String, ApiError> {
        let mut retries = 0;
        loop {
            let query = list_request(self.kind, self.filter, self.items, token)?;
            let max_bytes = if self.items > 1 { MAX_PAGE_BYTES } else { MAX_SINGLE_OBJECT_BYTES };
            match self.client.read_at_most(&query, self.accept, max_bytes).await {
                Err(ApiError::TooLarge) if self.items > 1 => self.items = self.items.div_ceil(4),
                // A first page has no progress to lose, so its error is returned at once.
                Err(error) if error.is_throttling() && !token.is_empty() && retries < MAX_RETRIES => {
                    retries += 1;
                    tokio::time::sleep(error.retry_after().unwrap_or(DEFAULT_RETRY_DELAY)).await;
                }
                result => return result,
            }
        }
    }
}
