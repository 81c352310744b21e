//! A reconcile reads everything through a [`View`]. Each read subscribes, so a change to what was read triggers the
//! next reconcile.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use capstan_limits::{Exceeded, weight};
use capstan_meta::{Index, Key, Kind, MetaExt, ObjectMeta, Resource, Timestamp, fingerprint, raw_json};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::error::ReconcileError;
use super::memos::Memos;
use crate::cache::{
    Cache, Entry, EntryFormat, EvictionAttempt, FilteredWatch, Health, MetadataOnly, Store, Topic,
    Undecodable, watch,
};
use crate::client::{ApiClient, Filter, WorkloadTransport};
use crate::conflict::FieldConflict;
use crate::fields::Declared;
use crate::permits;
use crate::subscriptions::{Subscribers, Subscriptions, Waker};
use crate::wait::{Wait, WaitingFor};
use crate::write::{Action, ActionResults, Executor, Executors};

type ObjectsByKind = HashMap<Kind, HashMap<Key, Arc<Entry>>>;

pub struct View {
    cache: Cache,
    now: Timestamp,
    /// In a shard's reconcile, the namespace of the object. Only that one is sure to stay in the cache until the end.
    shard_namespace: Option<String>,
    subscriptions: Arc<Subscriptions>,
    /// If `subscriptions` covers only topology fingerprints, this covers every change to the same objects.
    subscriptions_for_retry: Option<Subscriptions>,
    /// The filtered watches that were read. They stay open for as long as this is kept.
    watches: Arc<Mutex<Vec<Arc<FilteredWatch>>>>,
    /// Where the plan's workload writes go.
    workload: Mutex<Option<Cache>>,
    executors: Executors,
    carried: Carried,
    /// See [`Self::note_outage`]. This is shared with the reconcile's view of its workload cluster.
    has_met_outage: Arc<AtomicBool>,
    has_read_interrupted_watch: AtomicBool,
    /// The UIDs of the large objects that count towards the limit on memory. Reading one again shares its copy.
    counted: Mutex<HashSet<String>>,
    /// The objects that were read whose `managedFields` name other API versions, which may need repair.
    with_other_versions: Mutex<ObjectsByKind>,
}

/// What one reconcile of an object hands to the next.
#[derive(Default)]
pub(super) struct Carried {
    action_results: ActionResults,
    memos: Memos,
}

/// What has to outlive a reconcile, so that a change to what it read triggers the next.
#[derive(Default)]
pub(super) struct Retained {
    subscriptions: Option<Arc<Subscriptions>>,
    subscriptions_for_retry: Option<Box<Subscriptions>>,
    _watches: Vec<Arc<FilteredWatch>>,
}

impl Retained {
    /// The watches stay open, so that the next reconcile does not have to list them again.
    pub(super) fn unsubscribe(&mut self) {
        (self.subscriptions, self.subscriptions_for_retry) = (None, None);
    }
}

impl View {
    /// `waker` is called when anything that was read changes, for as long as the view lives.
    pub fn new(cache: &Cache, waker: Waker) -> Self {
        Self::with_subscriptions(cache, Arc::new(Subscriptions::new(waker)))
    }

    fn with_subscriptions(cache: &Cache, subscriptions: Arc<Subscriptions>) -> Self {
        Self {
            cache: cache.clone(),
            now: Timestamp::now(),
            shard_namespace: None,
            subscriptions,
            subscriptions_for_retry: None,
            watches: Arc::default(),
            workload: Mutex::default(),
            executors: Executors::default(),
            carried: Carried::default(),
            has_met_outage: Arc::default(),
            has_read_interrupted_watch: AtomicBool::new(false),
            counted: Mutex::default(),
            with_other_versions: Mutex::default(),
        }
    }

    pub(super) fn for_reconcile(self, key: &Key, reads_topology_only: bool, carried: Carried) -> Self {
        let shard_namespace = self.cache.claimed().map(|_| key.namespace.clone());
        let subscriptions_for_retry = reads_topology_only.then(|| self.subscriptions.with_same_waker());
        Self { shard_namespace, subscriptions_for_retry, carried, ..self }
    }

    /// A write can lose a race to any change, so before a retry, any change triggers the next reconcile.
    pub(super) fn finish(self, needs_retry: bool) -> (Retained, Carried) {
        let retained = Retained {
            subscriptions: Some(self.subscriptions),
            subscriptions_for_retry: self.subscriptions_for_retry.filter(|_| needs_retry).map(Box::new),
            _watches: self.watches.lock().clone(),
        };
        let Carried { action_results, memos } = self.carried;
        (
            retained,
            Carried {
                action_results: action_results.for_next_reconcile(),
                memos: memos.for_next_reconcile(),
            },
        )
    }

    /// A view of a workload cluster for the same reconcile. The plan's workload writes go to that cluster too.
    pub fn enter_workload(&self, cache: &Cache) -> Self {
        *self.workload.lock() = Some(cache.clone());
        Self {
            now: self.now,
            watches: self.watches.clone(),
            has_met_outage: self.has_met_outage.clone(),
            ..Self::with_subscriptions(cache, self.subscriptions.clone())
        }
    }

    pub(super) fn workload(&self) -> Option<Cache> {
        self.workload.lock().clone()
    }

    /// Sets the executor for the plan's actions of type `A`.
    pub fn set_executor<A: Action>(&self, executor: Arc<dyn Executor<A>>) {
        self.executors.set(executor);
    }

    /// The result of an equal action in an earlier reconcile of this object. It is kept while each reconcile reads it.
    pub fn result_of<A: Action>(&self, action: &A) -> Option<Arc<A::Output>> {
        self.carried.action_results.get(action)
    }

    /// A value that this object's reconciles share under `key`. It is only in memory, and is dropped after the first
    /// reconcile that does not ask for it.
    pub fn memo<T: Default + Send + Sync + 'static>(&self, key: &impl Hash) -> Arc<T> {
        self.carried.memos.get_or_default(fingerprint::digest(key))
    }

    /// Waits for something outside the management cluster, and leaves the reconcile's worker to others meanwhile.
    pub async fn without_worker<T>(&self, wait: impl Future<Output = T>) -> T {
        let _waiting = permits::wait_for_workload();
        wait.await
    }

    pub(super) fn executors(&self) -> &Executors {
        &self.executors
    }

    pub(super) fn action_results(&self) -> &ActionResults {
        &self.carried.action_results
    }

    pub(super) fn take_objects_with_other_versions(&self) -> ObjectsByKind {
        std::mem::take(&mut *self.with_other_versions.lock())
    }

    fn note_other_versions(&self, kind: &Kind, key: &Key, entry: &Arc<Entry>) {
        if !entry.other_versions.is_empty()
            && !self.is_outside_shard_namespace(&key.namespace)
            && entry.next_repair.load(Ordering::Relaxed) <= self.now.as_second()
        {
            self.with_other_versions
                .lock()
                .entry(kind.clone())
                .or_default()
                .insert(key.clone(), entry.clone());
        }
    }

    /// Records that the reconcile's workload cluster is unreachable. That is logged once for the cluster, so the
    /// reconcile does not log its own wait.
    pub fn note_outage(&self) {
        self.has_met_outage.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_met_outage(&self) -> bool {
        let is_disconnected =
            |cache: &Cache| cache.client().workload().is_some_and(WorkloadTransport::is_disconnected);
        self.has_met_outage.load(Ordering::Relaxed)
            || self.workload.lock().as_ref().is_some_and(is_disconnected)
    }

    /// Whether the reconcile has read a kind whose watch is interrupted. Its plan is then dropped.
    pub(crate) fn has_read_interrupted_watch(&self) -> bool {
        self.has_read_interrupted_watch.load(Ordering::Relaxed)
    }

    /// For [`crate::client::dry_run`].
    pub fn client(&self) -> &ApiClient {
        self.cache.client()
    }

    /// When the reconcile began.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Since when this process can have known of the object. That is its controller's `first_reconcile`, or in a shard,
    /// the time at which the namespace was claimed if that is later.
    pub fn managed_since(&self, first_reconcile: &OnceLock<Timestamp>) -> Timestamp {
        let first = *first_reconcile.get_or_init(|| self.now);
        let namespace = self.cache.claimed().zip(self.shard_namespace.as_ref());
        namespace.and_then(|(claimed, name)| claimed.claimed_at(name)).map_or(first, |at| at.max(first))
    }

    /// Subscribes to something that is not in the cache.
    pub fn subscribe(&self, source: &Arc<Subscribers>) {
        self.subscriptions.subscribe(source, &());
    }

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

    fn filtered_store(&self, kind: &Kind, format: EntryFormat, filter: &Filter) -> Arc<Store> {
        let watch = self.cache.filtered(kind, format, filter);
        let store = watch.store.clone();
        self.watches.lock().push(watch);
        store
    }

    fn is_outside_shard_namespace(&self, namespace: &str) -> bool {
        !namespace.is_empty() && self.shard_namespace.as_ref().is_some_and(|own| own != namespace)
    }

    /// [`Self::select`], but it asks the API server, and subscribes to nothing. Do not use it in every reconcile.
    pub async fn select_live<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Wait> {
        let listed =
            watch::list(self.cache.client(), &K::KIND, &EntryFormat::known_fields::<K>(), filter, 0).await;
        let (_, objects) = listed.map_err(|cause| {
            Wait::new(WaitingFor::ReadableObject, format!("{} cannot be listed: {cause}", K::KIND.name))
        })?;
        self.decode_sorted(objects.iter().map(|(_, entry)| entry).collect()).await
    }

    /// This process's latest attempt to evict a Pod.
    pub fn eviction(&self, uid: &str) -> Option<EvictionAttempt> {
        let evictions = self.cache.evictions();
        self.subscriptions.subscribe(&evictions.subscribers, &uid);
        evictions.latest(uid)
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

    /// The fields of a cluster's objects that the controllers in this process are backing off from.
    pub fn conflicts(&self, cluster: &Key) -> Vec<FieldConflict> {
        let conflict_registry = self.cache.conflict_registry();
        self.subscriptions.subscribe(&conflict_registry.subscribers, cluster);
        conflict_registry.of(cluster)
    }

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

    /// An object of a kind that has no Rust type.
    pub async fn get_dynamic(&self, kind: &Kind, key: &Key) -> Result<Option<DynamicObject>, Wait> {
        let store = self.open(kind, EntryFormat::untyped(), Topic::Object(key)).await?;
        Ok(store.get(key).map(|entry| self.dynamic(kind, key.clone(), entry)))
    }

    /// [`Self::find`], for a kind that has no Rust type.
    pub async fn find_dynamic(&self, kind: &Kind, index: Index) -> Result<Vec<DynamicObject>, Wait> {
        let store = self.open(kind, EntryFormat::untyped(), Topic::Index(&index)).await?;
        Ok(store.find(&index).into_iter().map(|(key, entry)| self.dynamic(kind, key, entry)).collect())
    }

    fn dynamic(&self, kind: &Kind, key: Key, entry: Arc<Entry>) -> DynamicObject {
        self.note_other_versions(kind, &key, &entry);
        DynamicObject { key, entry }
    }

    /// Waits until the first list of `K` has been tried. Fails if the kind cannot be watched.
    pub async fn sync<K: Resource>(&self) -> Result<(), Wait> {
        self.open(&K::KIND, EntryFormat::of::<K>(), Topic::Object(&Key::new("", ""))).await.map(drop)
    }

    /// Subscribes to `topic`, and returns the kind's store once it is synced.
    async fn open(&self, kind: &Kind, format: EntryFormat, topic: Topic<'_>) -> Result<Arc<Store>, Wait> {
        // A class may be in another shard's namespace, or in one that this shard is about to give up.
        let store = if format.is_namespaced && self.is_outside_shard_namespace(topic.namespace()) {
            self.filtered_store(kind, format, &Filter::namespace(topic.namespace()))
        } else {
            self.cache.store(kind, format)
        };
        if self.subscriptions_for_retry.is_some() {
            self.subscriptions.subscribe(&store.topology_subscribers, &topic);
        }
        self.subscriptions_for_retry
            .as_ref()
            .unwrap_or(&self.subscriptions)
            .subscribe(&store.subscribers, &topic);
        self.await_sync(&store, self.shard_namespace.as_deref().unwrap_or(topic.namespace())).await?;
        Ok(store)
    }

    async fn await_sync(&self, store: &Store, namespace: &str) -> Result<(), Wait> {
        let has_to_wait = self.cache.client().workload().is_some() && store.is_starting();
        let _waiting = has_to_wait.then(permits::wait_for_workload);
        let cause = match store.health_in(namespace).await {
            Health::Starting | Health::Synced => return Ok(()),
            Health::Interrupted(cause) => {
                self.has_read_interrupted_watch.store(true, Ordering::Relaxed);
                cause
            }
            Health::Failing(cause) => cause,
        };
        // Retry the watch now, because the cause may be gone, as when the kind's CRD has just been installed.
        store.retry.notify_one();
        Err(Wait::new(WaitingFor::ReadableObject, format!("{} cannot be watched: {cause}", store.kind.name)))
    }

    async fn decode_one<T: Decodable>(&self, store: &Store, key: &Key) -> Result<Option<Arc<T>>, Wait> {
        let Some(entry) = store.get(key) else { return Ok(None) };
        self.note_other_versions(&store.kind, key, &entry);
        self.decode(&store.kind, &entry).await.map(Some)
    }

    async fn decode_sorted<K: Resource>(&self, entries: Vec<&Entry>) -> Result<Vec<Arc<K>>, Wait> {
        let mut objects: Vec<Arc<K>> = Vec::new();
        for entry in entries {
            objects.push(self.decode(&K::KIND, entry).await?);
        }
        objects.sort_by_cached_key(|object| object.meta().key());
        Ok(objects)
    }

    async fn decode<T: Decodable>(&self, kind: &Kind, entry: &Entry) -> Result<Arc<T>, Wait> {
        let compressed = entry.stored.as_ref().map_err(|unreadable| undecodable(kind, unreadable))?;
        self.count(kind, &entry.uid, compressed.weight).await?;
        compressed.decoded().map_err(|cause| Wait::new(WaitingFor::ReadableObject, cause))
    }

    /// Counts a shared copy towards the reconcile's limit on memory. It may wait until other reconciles have ended.
    async fn count(&self, kind: &Kind, uid: &str, weight: usize) -> Result<(), Wait> {
        if weight <= capstan_limits::ORDINARY_OBJECT_BYTES || self.counted.lock().contains(uid) {
            return Ok(());
        }
        capstan_limits::reserve_object(weight).await.map_err(|exceeded| limit_exceeded(kind, exceeded))?;
        self.counted.lock().insert(uid.to_owned());
        Ok(())
    }
}

trait Decodable: DeserializeOwned + Send + Sync + 'static {}
impl<T: DeserializeOwned + Send + Sync + 'static> Decodable for T {}

/// Kinds that have many objects, most of them unrelated to Cluster API. Only their metadata is watched.
pub trait WatchedAsMetadata: Resource {}
impl WatchedAsMetadata for Secret {}
impl WatchedAsMetadata for ConfigMap {}

/// A cached object of a kind that has no Rust type. It is not decoded until it is read.
pub struct DynamicObject {
    pub key: Key,
    entry: Arc<Entry>,
}

impl DynamicObject {
    /// The memory that [`Self::read`] takes. The caller counts that towards the reconcile's limit.
    pub fn weight(&self) -> usize {
        self.entry.weight()
    }

    /// Makes a new copy. The error says why the object cannot be read.
    pub fn read(&self) -> Result<Value, String> {
        self.entry.stored.as_ref().map_err(|unreadable| unreadable.cause.clone())?.read()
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

fn undecodable(kind: &Kind, unreadable: &Undecodable) -> Wait {
    let message =
        format!("{} {} does not decode: {}", kind.name, unreadable.metadata.name(), unreadable.cause);
    Wait::new(WaitingFor::ReadableObject, message)
}

fn limit_exceeded(kind: &Kind, exceeded: Exceeded) -> Wait {
    Wait::new(WaitingFor::ReadableObject, format!("{} cannot be read: {exceeded}", kind.name))
}
