//! Goes through all objects of one kind, and writes to each at most once.

use std::collections::HashSet;

use anyhow::Context;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, ObjectMeta};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{Cache, Filter, LeaseFence, METADATA_LIST, Pages, Write, managed_fields};
use serde::Deserialize;

use super::plan::Work;

const PAGE_SIZE: u32 = 250;

/// What it remembers only saves requests, so a restart loses nothing.
pub(super) struct Sweep {
    pub kind: Kind,
    /// The UID and generation of the CRD that the rest is about.
    basis: Option<(String, Option<i64>)>,
    /// The UIDs of the objects that are done, so that one which is refused does not cost a write to each of the others
    /// at every retry.
    done: HashSet<String>,
    finished: Option<Work>,
}

#[derive(Deserialize)]
struct Page {
    items: Option<Vec<Item>>,
}

#[derive(Deserialize)]
struct Item {
    metadata: Listed,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Listed {
    namespace: Option<String>,
    name: String,
    uid: String,
    resource_version: String,
    managed_fields: Vec<Record>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Record {
    api_version: String,
}

impl Sweep {
    pub(super) fn new(kind: Kind) -> Self {
        Self { kind, basis: None, done: HashSet::new(), finished: None }
    }

    /// Starts afresh if the CRD has changed, and says whether it has.
    pub(super) fn turn_to(&mut self, definition: &CustomResourceDefinition) -> bool {
        let basis = Some((definition.metadata.uid().to_owned(), definition.metadata.generation));
        let is_new = self.basis != basis;
        if is_new {
            *self = Self { basis, ..Self::new(self.kind.clone()) };
        }
        is_new
    }

    pub(super) async fn run(
        &mut self,
        cache: &Cache,
        fence: &LeaseFence,
        definition: &CustomResourceDefinition,
        work: Work,
    ) -> anyhow::Result<()> {
        if self.finished.is_some_and(|done| done.rewrites >= work.rewrites && done.cleans >= work.cleans) {
            return Ok(());
        }
        let due = self.list(cache, definition, work).await.context("listing its objects")?;
        let (crd, count) = (definition.metadata.name(), due.len());
        if count > 0 {
            tracing::info!(crd, objects = count, "migrating");
        }
        let (mut failures, mut first) = (0, None);
        for (listed, obsolete) in due {
            let object = listed.into_metadata();
            match self.migrate(cache, fence, definition, &object, &obsolete).await {
                Ok(()) => _ = self.done.insert(object.uid().to_owned()),
                Err(error) => {
                    failures += 1;
                    first.get_or_insert_with(|| format!("{}: {error}", object.key()));
                }
            }
        }
        if let Some(first) = first {
            anyhow::bail!("{failures} of its objects are left, such as {first}");
        }
        if count > 0 {
            tracing::info!(crd, objects = count, "migrated");
        }
        (self.done, self.finished) = (HashSet::new(), Some(work));
        Ok(())
    }

    /// Each object that needs a write, with the versions to take out of its records. The writes come afterwards,
    /// because the server forgets a list after a few minutes.
    async fn list(
        &self,
        cache: &Cache,
        definition: &CustomResourceDefinition,
        work: Work,
    ) -> anyhow::Result<Vec<(Listed, Vec<String>)>> {
        let all = Filter::default();
        let (mut pages, mut due) =
            (Pages::new(cache.client(), &self.kind, &all, METADATA_LIST, PAGE_SIZE), Vec::new());
        while let Some(page) = pages.next().await? {
            for Item { mut metadata } in serde_json::from_str::<Page>(&page)?.items.into_iter().flatten() {
                let named = std::mem::take(&mut metadata.managed_fields).into_iter().map(|it| it.api_version);
                // Even without cleaning, a version that the CRD lacks has to go, or the write would erase all records.
                let obsolete = definition.obsolete(&Vec::from_iter(named), work.cleans);
                if (work.rewrites || !obsolete.is_empty()) && !self.done.contains(&metadata.uid) {
                    due.push((metadata, obsolete));
                }
            }
        }
        Ok(due)
    }

    /// Any write stores the object in the present version, so one that gets its records repaired needs no other.
    async fn migrate(
        &self,
        cache: &Cache,
        fence: &LeaseFence,
        definition: &CustomResourceDefinition,
        object: &ObjectMeta,
        obsolete: &[String],
    ) -> Result<(), WriteError> {
        if !obsolete.is_empty() {
            let repair =
                async || managed_fields::repair(cache, fence, &self.kind, &object.key(), obsolete).await;
            return match repair().await {
                Err(WriteError::Stale(_)) => repair().await,
                result => result,
            };
        }
        // No webhook sees a write to the status, so none can refuse it or add a default to the spec.
        let write = Write::store_anew(&self.kind, object, definition.has_status(&self.kind.version));
        let stale = match writer::send(cache, fence, &write).await {
            Err(stale @ WriteError::Stale(_)) => stale,
            result => return result.map(drop),
        };
        // Someone else's write does as well. But the write may also have been withheld, for want of a Lease.
        let live = cache.client().get(&self.kind, &object.key()).await?;
        let is_as_listed = |json: String| match serde_json::from_str::<Item>(&json) {
            Ok(live) => Some(live.metadata.resource_version) == object.resource_version,
            Err(_) => true,
        };
        if live.is_some_and(is_as_listed) { Err(stale) } else { Ok(()) }
    }
}

impl Listed {
    fn into_metadata(self) -> ObjectMeta {
        ObjectMeta {
            namespace: self.namespace,
            name: Some(self.name),
            uid: Some(self.uid),
            resource_version: Some(self.resource_version),
            ..ObjectMeta::default()
        }
    }
}
