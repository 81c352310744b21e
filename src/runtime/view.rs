//! What a pass reads through. Every read is remembered, and a change to what was read starts another pass.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::applied::Declared;
use super::cache::Cache;
use super::callee::Callee;
use super::conflict::FieldConflict;
use super::entry::{Entry, MetadataOnly, Shape, Undecodable};
use super::evictions::Attempt;
use super::filtered::Filter;
use super::index::Index;
use super::packed::Packed;
use super::plan::{Hold, WaitingFor};
use super::records::Suspects;
use super::remote::Remote;
use super::server::Server;
use super::store::{Health, Store, Topic};
use super::wake::{Readers, Reads, Waker};
use super::{watch, worker};
use crate::api::{Cluster, Key, Kind, MetaExt, ObjectMeta, Resource, Timestamp, wire};
use crate::contract::{Definition, ProviderKind, Referent, Role, Unusable};
use crate::limits::{self, Exceeded, weight};

pub struct View {
    cache: Cache,
    pub(super) reads: Arc<Reads>,
    /// Where the plan's workload writes go.
    pub(super) workload: Mutex<Option<Cache>>,
    pub(super) callee: Mutex<Option<Arc<dyn Callee>>>,
    /// Shared with the pass's view of its workload cluster.
    has_met_outage: Arc<AtomicBool>,
    has_met_gap: AtomicBool,
    /// For a reader of gists, whose `reads` leave out the rest: its subscriptions to every change.
    pub(super) whole_reads: Option<Arc<Reads>>,
    /// The UIDs of the large objects that have been counted towards the limit on memory. Reading one again shares its copy.
    counted: Mutex<HashSet<String>>,
    pub(super) suspects: Suspects,
    now: Timestamp,
}

impl View {
    /// `waker` is called when anything that was read changes, for as long as the view lives.
    pub fn new(cache: &Cache, waker: Waker) -> Self {
        let reads = Arc::new(Reads::new(waker));
        Self {
            cache: cache.clone(),
            reads,
            workload: Mutex::default(),
            callee: Mutex::default(),
            has_met_outage: Arc::default(),
            has_met_gap: AtomicBool::new(false),
            whole_reads: None,
            counted: Mutex::default(),
            suspects: Suspects::default(),
            now: Timestamp::now(),
        }
    }

    pub(super) fn reading_gist(self, reads_gist: bool) -> Self {
        Self { whole_reads: reads_gist.then(|| Arc::new(self.reads.twin())), ..self }
    }

    /// A view of a workload cluster for the same pass. The plan's workload writes go there too.
    pub fn enter_workload(&self, cache: &Cache) -> Self {
        *self.workload.lock() = Some(cache.clone());
        Self {
            cache: cache.clone(),
            reads: self.reads.clone(),
            workload: Mutex::default(),
            callee: Mutex::default(),
            has_met_outage: self.has_met_outage.clone(),
            has_met_gap: AtomicBool::new(false),
            whole_reads: None,
            counted: Mutex::default(),
            suspects: Suspects::default(),
            now: self.now,
        }
    }

    pub fn calls_go_to(&self, callee: Arc<dyn Callee>) {
        *self.callee.lock() = Some(callee);
    }

    /// Says that the pass's workload cluster is out of reach. That is logged once for the cluster, so the pass does
    /// not log its own wait for it.
    pub fn note_outage(&self) {
        self.has_met_outage.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_met_outage(&self) -> bool {
        let is_cut_off = |cache: &Cache| cache.server().remote().is_some_and(Remote::is_cut_off);
        self.has_met_outage.load(Ordering::Relaxed) || self.workload.lock().as_ref().is_some_and(is_cut_off)
    }

    /// Whether it has read a kind whose watch is interrupted. What is planned from it is then thrown away.
    pub(super) fn has_met_gap(&self) -> bool {
        self.has_met_gap.load(Ordering::Relaxed)
    }

    /// For [`super::dry_run`].
    pub fn server(&self) -> &Server {
        self.cache.server()
    }

    /// When the pass began.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Subscribes to something that is not in the cache.
    pub fn follow(&self, source: &Arc<Readers>) {
        self.reads.subscribe(source, &());
    }

    /// For a Secret or ConfigMap use [`Self::contents`] or [`Self::metadata`].
    pub async fn get<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Object(key)).await?;
        self.decode_one(&store, key).await
    }

    /// [`Self::get`] for the object of a reconcile, which is copied for its plan and for its writes.
    pub(super) async fn reconciled<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Hold> {
        let weight = self.cache.peek(&K::KIND, key).map_or(0, |entry| entry.weight());
        limits::hold_object(weight).await.map_err(|exceeded| too_much(&K::KIND, exceeded))?;
        self.get(key).await
    }

    /// In order of name.
    pub async fn find<K: Resource>(&self, index: Index) -> Result<Vec<Arc<K>>, Hold> {
        self.survey(index).await?.requiring(|_| true)
    }

    /// In order of key. For a workload cluster: no pass scans a kind of the management cluster.
    pub async fn all<K: Resource>(&self) -> Result<Vec<Arc<K>>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Any).await?;
        self.in_order(store.all().iter().map(AsRef::as_ref).collect()).await
    }

    /// [`Self::find`], for a reader that can carry on when some of the objects do not decode.
    pub async fn survey<K: Resource>(&self, index: Index) -> Result<Survey<K>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Index(&index)).await?;
        let mut survey = Survey { objects: Vec::new(), undecodable: Vec::new() };
        for (key, entry) in store.find(&index) {
            self.suspects.note(&store.kind, &key, &entry);
            match &entry.held {
                Ok(_) => survey.objects.push(self.decode(&store.kind, &entry).await?),
                Err(broken) => survey.undecodable.push(broken.clone()),
            }
        }
        Ok(survey)
    }

    /// Shows `visit` each object that has the index and decodes, and keeps none. So however many there are, they do not
    /// add up towards the reconcile's limit on memory. Returns those that do not decode.
    pub async fn visit<K: Resource>(
        &self,
        index: Index,
        mut visit: impl FnMut(&K),
    ) -> Result<Vec<Arc<Undecodable>>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Index(&index)).await?;
        let mut undecodable: Vec<Arc<Undecodable>> = Vec::new();
        for (_, entry) in store.find(&index) {
            match &entry.held {
                Ok(packed) => {
                    limits::visit_object(packed.weight).map_err(|exceeded| too_much(&K::KIND, exceeded))?;
                    visit(
                        &*packed
                            .decoded::<K>()
                            .map_err(|cause| Hold::new(WaitingFor::ReadableObject, cause))?,
                    );
                }
                Err(broken) => undecodable.push(broken.clone()),
            }
        }
        Ok(undecodable)
    }

    /// The objects that pass a filter, in order of key, cut down to the fields that `K` has. Their watch ends when no
    /// object's latest pass has asked for them. It may lag behind the reader's own writes.
    pub async fn select<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Hold> {
        let watch = self.cache.filtered(&K::KIND, Shape::lean::<K>(), filter);
        let store = watch.store.clone();
        self.reads.watches.lock().push(watch);
        self.follow(&store.readers);
        self.await_sync(&store).await?;
        self.in_order(store.all().iter().map(AsRef::as_ref).collect()).await
    }

    /// [`Self::select`], but it asks the server, and subscribes to nothing. Not for routine passes.
    pub async fn select_live<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Hold> {
        let listed = watch::list(self.cache.server(), &K::KIND, &Shape::lean::<K>(), filter, 0).await;
        let (_, objects) = listed.map_err(|cause| {
            Hold::new(WaitingFor::ReadableObject, format!("{} cannot be listed: {cause}", K::KIND.name))
        })?;
        self.in_order(objects.iter().map(|(_, entry)| entry).collect()).await
    }

    /// This process's latest try to evict a Pod.
    pub fn eviction(&self, uid: &str) -> Option<Attempt> {
        let evictions = self.cache.evictions();
        self.reads.subscribe(&evictions.readers, &uid);
        evictions.latest(uid)
    }

    /// Reads a parent on behalf of one of its parts. Its counters and conditions change with every Machine, and would
    /// wake all the rest each time, so only a change to its outline wakes the reader.
    ///
    /// - Of a Cluster, that is its spec, labels, annotations, finalizers, deletion, initialization, failure domains and
    ///   hold.
    /// - Of a MachineDeployment or MachineSet: its template, rollout and remediation settings, revision, owners and
    ///   deletion. Not its replicas.
    pub async fn outline<K: Resource>(&self, key: &Key) -> Result<Option<Arc<K>>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Outline(key)).await?;
        self.decode_one(&store, key).await
    }

    pub async fn cluster(&self, key: &Key) -> Result<Option<Arc<Cluster>>, Hold> {
        self.outline(key).await
    }

    /// What `manager` last applied to an object that this pass has read.
    pub fn declared(&self, kind: &Kind, object: &ObjectMeta, manager: &str) -> Declared {
        let entry = self.cache.peek(kind, &object.key()).filter(|entry| entry.uid == object.uid());
        let is_lost = entry.as_ref().is_some_and(|entry| entry.has_lost_managers);
        Declared { applied: entry.and_then(|entry| entry.applied_by(manager)), is_lost }
    }

    /// The fields of a cluster's objects that the controllers in this process are backing off from.
    pub fn conflicts(&self, cluster: &Key) -> Vec<FieldConflict> {
        let board = self.cache.board();
        self.reads.subscribe(&board.readers, cluster);
        board.of(cluster)
    }

    /// The metadata of a Secret or ConfigMap, labelled or not. Of its labels and annotations it has only Cluster API's.
    pub async fn metadata<K: Bulky>(&self, key: &Key) -> Result<Option<ObjectMeta>, Hold> {
        let store = self.open(&K::KIND, Shape::metadata(), Topic::Object(key)).await?;
        Ok(self.decode_one::<MetadataOnly>(&store, key).await?.map(|only| only.metadata.clone()))
    }

    /// [`Self::metadata`], for all that have the index.
    pub async fn find_metadata<K: Bulky>(&self, index: Index) -> Result<Vec<ObjectMeta>, Hold> {
        let store = self.open(&K::KIND, Shape::metadata(), Topic::Index(&index)).await?;
        let mut found: Vec<ObjectMeta> = Vec::new();
        for (_, entry) in store.find(&index) {
            found.push(self.decode::<MetadataOnly>(&store.kind, &entry).await?.metadata.clone());
        }
        Ok(found)
    }

    /// A whole Secret or ConfigMap, labelled or not. Each version is fetched once, and kept if there is room.
    pub async fn contents<K: Bulky>(&self, key: &Key) -> anyhow::Result<Option<Arc<K>>> {
        let store = self.open(&K::KIND, Shape::metadata(), Topic::Object(key)).await?;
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

    /// Asks the server, and subscribes to nothing. Not for routine passes.
    pub async fn live<K: Resource>(&self, key: &Key) -> anyhow::Result<Option<K>> {
        Ok(self.fetch(key).await?.map(|(object, _)| object))
    }

    /// Gives the object's weight too.
    async fn fetch<K: Resource>(&self, key: &Key) -> anyhow::Result<Option<(K, usize)>> {
        let reading = || format!("reading {} {key}", K::KIND.name);
        let found = anyhow::Context::with_context(self.cache.refresh(&K::KIND, key).await, reading)?;
        let Some((_, whole)) = found else { return Ok(None) };
        let json = wire::without_large_topology(&whole);
        let json = wire::with_field(&json, &["metadata", "managedFields"], None).unwrap_or_default();
        let weight = weight::of_json(&json);
        limits::hold_object(weight).await.map_err(|exceeded| too_much(&K::KIND, exceeded))?;
        // serde's message would quote the object, which may be a Secret.
        let object: K =
            serde_json::from_str(&json).map_err(|_| anyhow::anyhow!("{}: it does not decode", reading()))?;
        Ok(Some((object, weight)))
    }

    /// The API version and contract that a provider's CRD offers for a kind.
    pub async fn provider_kind(
        &self,
        group: &str,
        kind: &str,
    ) -> Result<Result<ProviderKind, Unusable>, Hold> {
        let index = Index::Defines { group: group.to_owned(), kind: kind.to_owned() };
        let definitions = self.find::<Definition>(index).await?;
        Ok(ProviderKind::resolve(group, kind, definitions.iter().map(AsRef::as_ref)))
    }

    /// The provider's object that `reference` names in `namespace`, read through its contract.
    pub async fn referent<R: Role>(
        &self,
        namespace: &str,
        reference: &crate::api::ObjectRef,
    ) -> Result<Referent<R>, Hold> {
        let provider = match self.provider_kind(&reference.api_group, &reference.kind).await? {
            Ok(provider) => provider,
            Err(unusable) => return Ok(Referent::Unusable(unusable)),
        };
        Ok(self.referent_of(provider, Key::new(namespace, &reference.name)).await)
    }

    /// [`Self::referent`], for a reader that already knows the kind.
    pub async fn referent_of<R: Role>(&self, provider: ProviderKind, key: Key) -> Referent<R> {
        match self.open(&provider.kind, Shape::untyped(), Topic::Object(&key)).await {
            Ok(store) => match store.get(&key) {
                Some(entry) => {
                    self.suspects.note(&provider.kind, &key, &entry);
                    read_role(&provider, &key, &entry).await
                }
                None => Referent::Absent(provider.kind, key),
            },
            Err(hold) => Referent::Unusable(Unusable::unreadable(hold.message)),
        }
    }

    /// A provider's objects, in order of name. None of them is `Absent`.
    pub async fn find_referents<R: Role>(
        &self,
        provider: &ProviderKind,
        index: Index,
    ) -> Result<Vec<Referent<R>>, Hold> {
        let store = self.open(&provider.kind, Shape::untyped(), Topic::Index(&index)).await?;
        let mut referents: Vec<Referent<R>> = Vec::new();
        for (key, entry) in store.find(&index) {
            self.suspects.note(&provider.kind, &key, &entry);
            referents.push(read_role(provider, &key, &entry).await);
        }
        Ok(referents)
    }

    /// Says why `K` cannot be read, once its first list has been tried.
    pub async fn sync<K: Resource>(&self) -> Result<(), Hold> {
        self.open(&K::KIND, shape_of::<K>(), Topic::Object(&Key::new("", ""))).await.map(drop)
    }

    async fn open(&self, kind: &Kind, shape: Shape, topic: Topic<'_>) -> Result<Arc<Store>, Hold> {
        let store = self.cache.store(kind, shape);
        if self.whole_reads.is_some() {
            self.reads.subscribe(&store.gist_readers, &topic);
        }
        self.whole_reads.as_ref().unwrap_or(&self.reads).subscribe(&store.readers, &topic);
        self.await_sync(&store).await?;
        Ok(store)
    }

    async fn await_sync(&self, store: &Store) -> Result<(), Hold> {
        let has_to_wait = self.cache.server().remote().is_some() && store.is_starting();
        let _waiting = has_to_wait.then(worker::wait_for_workload);
        let cause = match store.health().await {
            Health::Starting | Health::Synced => return Ok(()),
            Health::Interrupted(cause) => {
                self.has_met_gap.store(true, Ordering::Relaxed);
                cause
            }
            Health::Failing(cause) => cause,
        };
        // The reader may know better, as when the kind's CRD has just been installed.
        store.retry.notify_one();
        Err(Hold::new(WaitingFor::ReadableObject, format!("{} cannot be watched: {cause}", store.kind.name)))
    }

    async fn decode_one<T: Decodable>(&self, store: &Store, key: &Key) -> Result<Option<Arc<T>>, Hold> {
        let Some(entry) = store.get(key) else { return Ok(None) };
        self.suspects.note(&store.kind, key, &entry);
        self.decode(&store.kind, &entry).await.map(Some)
    }

    async fn in_order<K: Resource>(&self, entries: Vec<&Entry>) -> Result<Vec<Arc<K>>, Hold> {
        let mut objects: Vec<Arc<K>> = Vec::new();
        for entry in entries {
            objects.push(self.decode(&K::KIND, entry).await?);
        }
        objects.sort_by_cached_key(|object| object.meta().key());
        Ok(objects)
    }

    async fn decode<T: Decodable>(&self, kind: &Kind, entry: &Entry) -> Result<Arc<T>, Hold> {
        let packed = entry.held.as_ref().map_err(|broken| undecodable(kind, broken))?;
        self.count(kind, &entry.uid, packed.weight).await?;
        packed.decoded().map_err(|cause| Hold::new(WaitingFor::ReadableObject, cause))
    }

    /// Counts a shared copy towards the reconcile's limit on memory. It may wait until other reconciles have ended.
    async fn count(&self, kind: &Kind, uid: &str, weight: usize) -> Result<(), Hold> {
        if weight <= limits::ORDINARY_OBJECT_BYTES || self.counted.lock().contains(uid) {
            return Ok(());
        }
        limits::hold_object(weight).await.map_err(|exceeded| too_much(kind, exceeded))?;
        self.counted.lock().insert(uid.to_owned());
        Ok(())
    }
}

trait Decodable: DeserializeOwned + Send + Sync + 'static {}
impl<T: DeserializeOwned + Send + Sync + 'static> Decodable for T {}

/// Kinds that exist in bulk for others' purposes. Only their metadata is watched.
pub trait Bulky: Resource {}
impl Bulky for Secret {}
impl Bulky for ConfigMap {}

pub(super) fn shape_of<K: Resource>() -> Shape {
    match &*K::KIND.plural {
        // One CRD can be a megabyte.
        "customresourcedefinitions" => {
            let mut shape = Shape::lean::<K>();
            shape.page_size = 10;
            shape
        }
        "nodes" => Shape::lean::<K>(),
        _ => Shape::typed::<K>(),
    }
}

pub struct Survey<K> {
    pub objects: Vec<Arc<K>>,
    pub undecodable: Vec<Arc<Undecodable>>,
}

impl<K: Resource> Survey<K> {
    pub fn metadata(&self) -> impl Iterator<Item = &ObjectMeta> {
        let undecodable = self.undecodable.iter().map(|broken| &broken.metadata);
        self.objects.iter().map(|object| object.meta()).chain(undecodable)
    }

    /// An object that `matters` and does not decode holds its reader up. Leaving it out would make it look deleted.
    pub fn requiring(self, matters: impl Fn(&ObjectMeta) -> bool) -> Result<Vec<Arc<K>>, Hold> {
        match self.undecodable.iter().find(|broken| matters(&broken.metadata)) {
            Some(broken) => Err(undecodable(&K::KIND, broken)),
            None => Ok(self.objects),
        }
    }
}

fn undecodable(kind: &Kind, broken: &Undecodable) -> Hold {
    let message = format!("{} {} does not decode: {}", kind.name, broken.metadata.name(), broken.cause);
    Hold::new(WaitingFor::ReadableObject, message)
}

fn too_much(kind: &Kind, exceeded: Exceeded) -> Hold {
    Hold::new(WaitingFor::ReadableObject, format!("{} cannot be read: {exceeded}", kind.name))
}

async fn read_role<R: Role>(provider: &ProviderKind, key: &Key, entry: &Entry) -> Referent<R> {
    // Each read makes a copy of its own, so each is counted for as long as it is kept.
    let counted = if R::IS_WHOLE {
        limits::hold_object(entry.weight()).await
    } else {
        limits::visit_object(entry.weight())
    };
    let object = match counted {
        Ok(()) => entry.held.as_ref().map_err(|broken| broken.cause.clone()).and_then(Packed::read),
        Err(exceeded) => Err(exceeded.to_string()),
    };
    match object.and_then(|object| provider.read(&object)) {
        Ok(provided) => Referent::Found(Box::new(provided)),
        Err(cause) => Referent::Unusable(Unusable::unreadable(format!(
            "{} {} cannot be read: {cause}",
            provider.kind.name, key.name
        ))),
    }
}
