//! Reads of cached objects that have a Rust type: by key, by index and by filter.

use std::sync::Arc;

use capstan_meta::{Index, Key, Kind, MetaExt, ObjectMeta, Resource};

use super::{View, limit_exceeded, undecodable};
use crate::cache::{EntryFormat, Store, Topic, Undecodable};
use crate::client::Filter;
use crate::fields::Declared;
use crate::wait::{Wait, WaitingFor};

impl View {
    /// Reads one object from the cache. For a Secret or ConfigMap use [`Self::contents`] or [`Self::metadata`].
    pub async fn get<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Object(key)).await?;
        self.decode_one(&store, key).await
    }

    /// [`Self::get`] for the reconciled object. It counts twice towards the limit on memory, because it is copied for
    /// the plan and for the writes.
    pub(crate) async fn reconciled<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Wait> {
        let weight = self.cache.peek(&K::KIND, key).map_or(0, |entry| entry.weight());
        capstan_limits::reserve_object(weight)
            .await
            .map_err(|exceeded| limit_exceeded(&K::KIND, exceeded))?;
        self.get(key).await
    }

    /// The objects that have this index value, in order of key. Fails if one of them does not decode.
    pub async fn find<K: Resource>(&self, index: Index) -> Result<Vec<Arc<K>>, Wait> {
        self.find_partial(index).await?.requiring(|_| true)
    }

    /// All objects of the kind, in order of key. This is for workload clusters: no reconcile scans a whole kind of the
    /// management cluster.
    pub async fn all<K: Resource>(&self) -> Result<Vec<Arc<K>>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Any).await?;
        self.decode_sorted(store.all().iter().map(AsRef::as_ref).collect()).await
    }

    /// [`Self::find`], for a reader that can carry on when some of the objects do not decode.
    pub async fn find_partial<K: Resource>(&self, index: Index) -> Result<PartialList<K>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Index(&index)).await?;
        let mut list = PartialList { objects: Vec::new(), undecodable: Vec::new() };
        for (key, entry) in store.find(&index) {
            self.note_other_versions(&store.kind, &key, &entry);
            match &entry.stored {
                Ok(_) => list.objects.push(self.decode(&store.kind, &entry).await?),
                Err(unreadable) => list.undecodable.push(unreadable.clone()),
            }
        }
        Ok(list)
    }

    /// Calls `visit` for each object that has the index value and decodes, and keeps none of them. So however many
    /// there are, they do not add up towards the reconcile's limit on memory. Returns the objects that do not decode.
    pub async fn for_each<K: Resource>(
        &self,
        index: Index,
        mut visit: impl FnMut(&K),
    ) -> Result<Vec<Arc<Undecodable>>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Index(&index)).await?;
        let mut undecodable: Vec<Arc<Undecodable>> = Vec::new();
        for (_, entry) in store.find(&index) {
            match &entry.stored {
                Ok(compressed) => {
                    capstan_limits::require_object(compressed.weight)
                        .map_err(|exceeded| limit_exceeded(&K::KIND, exceeded))?;
                    visit(
                        &*compressed
                            .decoded::<K>()
                            .map_err(|cause| Wait::new(WaitingFor::ReadableObject, cause))?,
                    );
                }
                Err(unreadable) => undecodable.push(unreadable.clone()),
            }
        }
        Ok(undecodable)
    }

    /// Reads a parent for one of its children. A parent's counters and conditions change with every child, which would
    /// trigger all the others each time. So only a change to its `Caching::spec_fingerprint` triggers the reader, who
    /// must not depend on any other field.
    pub async fn get_parent<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Wait> {
        let store = self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Spec(key)).await?;
        self.decode_one(&store, key).await
    }

    /// What `manager` last applied to an object that this reconcile has read.
    pub fn declared(&self, kind: &Kind, object: &ObjectMeta, manager: &str) -> Declared {
        let entry = self.cache.peek(kind, &object.key()).filter(|entry| entry.uid == object.uid());
        let is_lost = entry.as_ref().is_some_and(|entry| entry.has_lost_managers);
        Declared { applied: entry.and_then(|entry| entry.applied_by(manager)), is_lost }
    }

    /// The objects that match a filter, in order of key, cut down to the fields that `K` has. Their watch ends when no
    /// object's latest reconcile has asked for them. It may lag behind the reader's own writes.
    pub async fn select<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Wait> {
        let store = self.open_filtered::<K>(filter, Topic::Any).await?;
        self.decode_sorted(store.all().iter().map(AsRef::as_ref).collect()).await
    }

    /// [`Self::select`] in no particular order, for a reader that can carry on when some of the objects do not decode.
    pub async fn select_partial<K: Resource>(&self, filter: &Filter) -> Result<PartialList<K>, Wait> {
        let mut list = PartialList { objects: Vec::new(), undecodable: Vec::new() };
        for entry in self.open_filtered::<K>(filter, Topic::Any).await?.all() {
            match &entry.stored {
                Ok(_) => list.objects.push(self.decode(&K::KIND, &entry).await?),
                Err(unreadable) => list.undecodable.push(unreadable.clone()),
            }
        }
        Ok(list)
    }

    /// Whether [`Self::select`] has this object. A change to any other triggers nothing.
    pub async fn is_selected<K: Resource>(&self, filter: &Filter, key: &Key) -> Result<bool, Wait> {
        Ok(self.open_filtered::<K>(filter, Topic::Object(key)).await?.get(key).is_some())
    }

    async fn open_filtered<K: Resource>(
        &self,
        filter: &Filter,
        topic: Topic<'_>,
    ) -> Result<Arc<Store>, Wait> {
        let store = self.filtered_store(&K::KIND, EntryFormat::known_fields::<K>(), filter);
        self.subscriptions.subscribe(&store.subscribers, &topic);
        self.await_sync(&store, "").await?;
        Ok(store)
    }
}

/// The objects that have an index value, some of which may not decode.
pub struct PartialList<K> {
    pub objects: Vec<Arc<K>>,
    pub undecodable: Vec<Arc<Undecodable>>,
}

impl<K: Resource> PartialList<K> {
    pub fn metadata(&self) -> impl Iterator<Item = &ObjectMeta> {
        let undecodable = self.undecodable.iter().map(|unreadable| &unreadable.metadata);
        self.objects.iter().map(|object| object.meta()).chain(undecodable)
    }

    /// The decoded objects. Fails if an object that `matters` does not decode, because leaving it out would make it
    /// look deleted.
    pub fn requiring(self, matters: impl Fn(&ObjectMeta) -> bool) -> Result<Vec<Arc<K>>, Wait> {
        match self.undecodable.iter().find(|unreadable| matters(&unreadable.metadata)) {
            Some(unreadable) => Err(undecodable(&K::KIND, unreadable)),
            None => Ok(self.objects),
        }
    }
}
