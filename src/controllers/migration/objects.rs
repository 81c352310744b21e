//! Migrates all objects of one kind, with at most one write to each.

use std::collections::HashSet;

use anyhow::Context;
use capstan_api::{CustomResourceDefinition, Kind, MetaExt, ObjectMeta};
use capstan_runtime::writer::{self, WriteError};
use capstan_runtime::{Cache, Filter, LeaseFence, METADATA_LIST, Pages, Write, managed_fields};
use serde::Deserialize;

use super::plan::PendingPhases;

const PAGE_SIZE: u32 = 250;

/// The progress of one kind's migration. It only saves requests, so it is safe to lose in a restart.
pub(super) struct KindMigration {
    pub kind: Kind,
    /// The UID and generation of the CRD to which the progress applies.
    crd_revision: Option<(String, Option<i64>)>,
    /// The UIDs of the objects that have been migrated. Without these, each retry for one refused object would write to
    /// all the others again.
    done: HashSet<String>,
    /// The phases that have finished for all objects.
    finished: Option<PendingPhases>,
}

#[derive(Deserialize)]
struct Item {
    metadata: ListedMetadata,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListedMetadata {
    namespace: Option<String>,
    name: String,
    uid: String,
    resource_version: String,
    managed_fields: Vec<ManagedFieldsEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ManagedFieldsEntry {
    api_version: String,
}

impl KindMigration {
    pub(super) fn new(kind: Kind) -> Self {
        Self { kind, crd_revision: None, done: HashSet::new(), finished: None }
    }

    /// Forgets the progress if the CRD has changed, and returns whether it has.
    pub(super) fn reset_if_changed(&mut self, definition: &CustomResourceDefinition) -> bool {
        let crd_revision = Some((definition.metadata.uid().to_owned(), definition.metadata.generation));
        let has_changed = self.crd_revision != crd_revision;
        if has_changed {
            *self = Self { crd_revision, ..Self::new(self.kind.clone()) };
        }
        has_changed
    }

    pub(super) async fn run(
        &mut self,
        cache: &Cache,
        fence: &LeaseFence,
        definition: &CustomResourceDefinition,
        phases: PendingPhases,
    ) -> anyhow::Result<()> {
        let covers_all_phases = |finished: PendingPhases| {
            (finished.migrate_storage || !phases.migrate_storage)
                && (finished.clean_managed_fields || !phases.clean_managed_fields)
        };
        if self.finished.is_some_and(covers_all_phases) {
            return Ok(());
        }
        let pending = self.list(cache, definition, phases).await.context("listing its objects")?;
        let (crd, count) = (definition.metadata.name(), pending.len());
        if count > 0 {
            tracing::info!(crd, objects = count, "migrating");
        }
        let (mut failures, mut first_failure) = (0, None);
        for (listed, obsolete) in pending {
            let object = listed.into_metadata();
            match self.migrate(cache, fence, definition, &object, &obsolete).await {
                Ok(()) => _ = self.done.insert(object.uid().to_owned()),
                Err(error) => {
                    failures += 1;
                    first_failure.get_or_insert_with(|| format!("{}: {error}", object.key()));
                }
            }
        }
        if let Some(first_failure) = first_failure {
            anyhow::bail!("{failures} of its objects are left, such as {first_failure}");
        }
        if count > 0 {
            tracing::info!(crd, objects = count, "migrated");
        }
        (self.done, self.finished) = (HashSet::new(), Some(phases));
        Ok(())
    }

    /// Lists each object that needs a write, with the API versions to remove from its `managedFields`. The whole list
    /// is read before the first write, because a list's continue token expires after a few minutes.
    async fn list(
        &self,
        cache: &Cache,
        definition: &CustomResourceDefinition,
        phases: PendingPhases,
    ) -> anyhow::Result<Vec<(ListedMetadata, Vec<String>)>> {
        let all = Filter::default();
        let (mut pages, mut pending) =
            (Pages::new(cache.client(), &self.kind, &all, METADATA_LIST, PAGE_SIZE), Vec::new());
        while let Some(items) = pages.next_items().await? {
            for Item { mut metadata } in items {
                let api_versions =
                    std::mem::take(&mut metadata.managed_fields).into_iter().map(|it| it.api_version);
                // A version that the CRD no longer has is removed even if the clean-up is skipped. Otherwise the write
                // would erase all of the object's `managedFields`.
                let obsolete =
                    definition.obsolete(&Vec::from_iter(api_versions), phases.clean_managed_fields);
                if (phases.migrate_storage || !obsolete.is_empty()) && !self.done.contains(&metadata.uid) {
                    pending.push((metadata, obsolete));
                }
            }
        }
        Ok(pending)
    }

    /// Any write stores the object in the current storage version, so an object whose `managedFields` are repaired
    /// needs no second write.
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
        // The write goes to the status if the kind has one. No webhook sees such a write, so none can refuse it or add
        // a default to the spec.
        let write = Write::rewrite_unchanged(&self.kind, object, definition.has_status(&self.kind.version));
        let stale = match writer::send(cache, fence, &write).await {
            Err(stale @ WriteError::Stale(_)) => stale,
            result => return result.map(drop),
        };
        // If someone else has written the object, that has migrated it too. But a write also counts as stale if it was
        // not sent because the Lease was lost, so check that the object has really changed.
        let live = cache.client().get(&self.kind, &object.key()).await?;
        let is_as_listed = |json: String| match serde_json::from_str::<Item>(&json) {
            Ok(live) => Some(live.metadata.resource_version) == object.resource_version,
            Err(_) => true,
        };
        if live.is_some_and(is_as_listed) { Err(stale) } else { Ok(()) }
    }
}

impl ListedMetadata {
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
