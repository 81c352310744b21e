//! Reads that go to the API server, and those of Secrets and ConfigMaps, of which only the metadata is watched.

use std::sync::Arc;

use capstan_limits::weight;
use capstan_meta::{Index, Key, ObjectMeta, Resource, raw_json};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::{View, limit_exceeded};
use crate::cache::{EntryFormat, MetadataOnly, Topic, watch};
use crate::client::Filter;
use crate::reconcile::error::ReconcileError;
use crate::wait::{Wait, WaitingFor};

/// Kinds that have many objects, most of them unrelated to Cluster API. Only their metadata is watched.
pub trait WatchedAsMetadata: Resource {}
impl WatchedAsMetadata for Secret {}
impl WatchedAsMetadata for ConfigMap {}

impl View {
    /// The metadata of a Secret or ConfigMap, labelled or not. Of its labels and annotations it has only Cluster API's.
    pub async fn metadata<K: WatchedAsMetadata>(&self, key: &Key) -> Result<Option<ObjectMeta>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::metadata(), Topic::Object(key)).await?;
        Ok(self.decode_one::<MetadataOnly>(&store, key).await?.map(|only| only.metadata.clone()))
    }

    /// [`Self::metadata`], for all objects that have the index value.
    pub async fn find_metadata<K: WatchedAsMetadata>(&self, index: Index) -> Result<Vec<ObjectMeta>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::metadata(), Topic::Index(&index)).await?;
        let mut found: Vec<ObjectMeta> = Vec::new();
        for (_, entry) in store.find(&index) {
            found.push(self.decode::<MetadataOnly>(&store.kind, &entry).await?.metadata.clone());
        }
        Ok(found)
    }

    /// A whole Secret or ConfigMap, labelled or not. Each version is fetched once, and kept if there is room.
    pub async fn contents<K: WatchedAsMetadata>(&self, key: &Key) -> Result<Option<Arc<K>>, ReconcileError> {
        let store = self.open(&K::KIND, EntryFormat::metadata(), Topic::Object(key)).await?;
        let Some(entry) = store.get(key) else { return Ok(None) };
        if let Some(kept) = entry.contents.get()
            && let Ok(object) = kept.object.clone().downcast::<K>()
        {
            self.count(&K::KIND, &entry.uid, kept.weight).await?;
            return Ok(Some(object));
        }
        let Some((object, weight)) = self.fetch::<K>(key).await? else { return Ok(None) };
        let object = Arc::new(object);
        if object.meta().resource_version == Some(entry.version.to_string()) {
            entry.keep_contents(&key.namespace, object.clone(), weight);
        }
        Ok(Some(object))
    }

    /// [`Self::select`], but it asks the API server, and subscribes to nothing. Do not use it in every reconcile.
    pub async fn select_live<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Wait> {
        let listed =
            watch::list_in_pages(self.cache.client(), &K::KIND, &EntryFormat::known_fields::<K>(), filter, 0)
                .await;
        let (_, objects) = listed.map_err(|cause| {
            Wait::new(WaitingFor::ReadableObject, format!("{} cannot be listed: {cause}", K::KIND.name))
        })?;
        self.decode_sorted(objects.iter().map(|(_, entry)| entry).collect()).await
    }

    /// Reads one object from the API server, and subscribes to nothing. Do not use it in every reconcile.
    pub async fn live<K: Resource>(&self, key: &Key) -> Result<Option<K>, ReconcileError> {
        Ok(self.fetch(key).await?.map(|(object, _)| object))
    }

    /// Returns the object from the API server, with its weight.
    async fn fetch<K: Resource>(&self, key: &Key) -> Result<Option<(K, usize)>, ReconcileError> {
        let reading = || format!("reading {} {key}", K::KIND.name);
        let found = self
            .cache
            .refresh(&K::KIND, key)
            .await
            .map_err(|error| ReconcileError::Api { request: reading(), error })?;
        let Some((_, whole)) = found else { return Ok(None) };
        let json = (K::CACHING.trim)(&whole);
        let json = raw_json::with_field(&json, &["metadata", "managedFields"], None).unwrap_or_default();
        let weight = weight::of_json(&json);
        capstan_limits::reserve_object(weight)
            .await
            .map_err(|exceeded| limit_exceeded(&K::KIND, exceeded))?;
        // serde's message would quote the object, which may be a Secret.
        let object: K = serde_json::from_str(&json)
            .map_err(|_| ReconcileError::Failed(format!("{}: it does not decode", reading())))?;
        Ok(Some((object, weight)))
    }
}
