//! A reconcile reads everything through a [`View`]. Each read subscribes, so a change to what was read triggers the
//! next reconcile.

mod cached;
mod dynamic;
mod live;

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use capstan_limits::Exceeded;
use capstan_meta::{Key, Kind, MetaExt, Resource, Timestamp, fingerprint};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

pub use self::cached::PartialList;
pub use self::dynamic::DynamicObject;
use crate::cache::{
    Cache, Entry, EntryFormat, EvictionAttempt, FilteredWatch, Health, Store, Topic, Undecodable,
};
use crate::client::{ApiClient, Filter, WorkloadTransport};
use crate::conflict::FieldConflict;
use crate::memos::Memos;
use crate::permits;
use crate::subscriptions::{Subscribers, Subscriptions, Waker};
use crate::wait::{Wait, WaitingFor};
use crate::write::{Action, ActionResult, Executor, Executors};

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
    memos: Memos,
    /// See [`Self::note_outage`]. This is shared with the reconcile's view of its workload cluster.
    has_met_outage: Arc<AtomicBool>,
    has_read_interrupted_watch: AtomicBool,
    /// The UIDs of the large objects that count towards the limit on memory. Reading one again shares its copy.
    counted: Mutex<HashSet<String>>,
    /// The objects that were read whose `managedFields` name other API versions, which may need repair.
    with_other_versions: Mutex<ObjectsByKind>,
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
            memos: Memos::default(),
            has_met_outage: Arc::default(),
            has_read_interrupted_watch: AtomicBool::new(false),
            counted: Mutex::default(),
            with_other_versions: Mutex::default(),
        }
    }

    pub(super) fn for_reconcile(self, key: &Key, reads_topology_only: bool, memos: Memos) -> Self {
        let shard_namespace = self.cache.claimed().map(|_| key.namespace.clone());
        let subscriptions_for_retry = reads_topology_only.then(|| self.subscriptions.with_same_waker());
        Self { shard_namespace, subscriptions_for_retry, memos, ..self }
    }

    /// A write can lose a race to any change, so before a retry, any change triggers the next reconcile.
    pub(super) fn finish(self, needs_retry: bool) -> (Retained, Memos) {
        let retained = Retained {
            subscriptions: Some(self.subscriptions),
            subscriptions_for_retry: self.subscriptions_for_retry.filter(|_| needs_retry).map(Box::new),
            _watches: self.watches.lock().clone(),
        };
        (retained, self.memos.for_next_reconcile())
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

    /// This object's last action of type `A`. Results are only in memory, and are kept only while every reconcile asks.
    pub fn last_result<A: Action>(&self) -> Option<Arc<ActionResult<A>>> {
        ActionResult::last(&self.memos)
    }

    /// A value that this object's reconciles share under `key`. It is only in memory, and is dropped after the first
    /// reconcile that does not ask for it.
    pub fn memo<T: Default + Send + Sync + 'static>(&self, key: &impl Hash) -> Arc<T> {
        self.memos.get_or_default(fingerprint::digest(key))
    }

    /// Waits for something outside the management cluster, and leaves the reconcile's worker to others meanwhile.
    pub async fn without_worker<T>(&self, wait: impl Future<Output = T>) -> T {
        let _waiting = permits::wait_for_workload();
        wait.await
    }

    pub(super) fn executors(&self) -> &Executors {
        &self.executors
    }

    pub(super) fn memos(&self) -> &Memos {
        &self.memos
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

    fn filtered_store(&self, kind: &Kind, format: EntryFormat, filter: &Filter) -> Arc<Store> {
        let watch = self.cache.filtered(kind, format, filter);
        let store = watch.store.clone();
        self.watches.lock().push(watch);
        store
    }

    fn is_outside_shard_namespace(&self, namespace: &str) -> bool {
        !namespace.is_empty() && self.shard_namespace.as_ref().is_some_and(|own| own != namespace)
    }

    /// This process's latest attempt to evict a Pod.
    pub fn eviction(&self, uid: &str) -> Option<EvictionAttempt> {
        let evictions = self.cache.evictions();
        self.subscriptions.subscribe(&evictions.subscribers, &uid);
        evictions.latest(uid)
    }

    /// The fields of a cluster's objects that the controllers in this process are backing off from.
    pub fn conflicts(&self, cluster: &Key) -> Vec<FieldConflict> {
        let conflict_registry = self.cache.conflict_registry();
        self.subscriptions.subscribe(&conflict_registry.subscribers, cluster);
        conflict_registry.of(cluster)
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

fn undecodable(kind: &Kind, unreadable: &Undecodable) -> Wait {
    let message =
        format!("{} {} does not decode: {}", kind.name, unreadable.metadata.name(), unreadable.cause);
    Wait::new(WaitingFor::ReadableObject, message)
}

fn limit_exceeded(kind: &Kind, exceeded: Exceeded) -> Wait {
    Wait::new(WaitingFor::ReadableObject, format!("{} cannot be read: {exceeded}", kind.name))
}
