//! What a pass reads through. Every read is remembered, and a change to what was read starts another pass.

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
use super::remote::Remote;
use super::server::Server;
use super::store::{Health, Store, Topic};
use super::wake::{Readers, Reads, Waker};
use super::{watch, worker};
use crate::api::{Cluster, Key, Kind, MetaExt, ObjectMeta, Resource, Timestamp};
use crate::contract::{Definition, ProviderKind, Referent, Role, Unusable};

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
        store.get(key).map(|entry| held(&store.kind, &entry)).transpose()
    }

    /// In order of name.
    pub async fn find<K: Resource>(&self, index: Index) -> Result<Vec<Arc<K>>, Hold> {
        self.survey(index).await?.requiring(|_| true)
    }

    /// In order of key. For a workload cluster: no pass scans a kind of the management cluster.
    pub async fn all<K: Resource>(&self) -> Result<Vec<Arc<K>>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Any).await?;
        in_order(store.all().iter().map(AsRef::as_ref))
    }

    /// [`Self::find`], for a reader that can carry on when some of the objects do not decode.
    pub async fn survey<K: Resource>(&self, index: Index) -> Result<Survey<K>, Hold> {
        let store = self.open(&K::KIND, shape_of::<K>(), Topic::Index(&index)).await?;
        let mut survey = Survey { objects: Vec::new(), undecodable: Vec::new() };
        for (_, entry) in store.find(&index) {
            match &entry.held {
                Ok(_) => survey.objects.push(held(&store.kind, &entry)?),
                Err(broken) => survey.undecodable.push(broken.clone()),
            }
        }
        Ok(survey)
    }

    /// The objects that pass a filter, in order of key, cut down to the fields that `K` has. Their watch ends when no
    /// object's latest pass has asked for them. It may lag behind the reader's own writes.
    pub async fn select<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Hold> {
        let watch = self.cache.filtered(&K::KIND, Shape::lean::<K>(), filter);
        let store = watch.store.clone();
        self.reads.watches.lock().push(watch);
        self.follow(&store.readers);
        self.await_sync(&store).await?;
        in_order(store.all().iter().map(AsRef::as_ref))
    }

    /// [`Self::select`], but it asks the server, and subscribes to nothing. Not for routine passes.
    pub async fn select_live<K: Resource>(&self, filter: &Filter) -> Result<Vec<Arc<K>>, Hold> {
        let listed = watch::list(self.cache.server(), &K::KIND, &Shape::lean::<K>(), filter).await;
        let (_, objects) = listed.map_err(|cause| {
            Hold::new(WaitingFor::ReadableObject, format!("{} cannot be listed: {cause}", K::KIND.name))
        })?;
        in_order(objects.iter().map(|(_, entry)| entry))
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
        store.get(key).map(|entry| held(&store.kind, &entry)).transpose()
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

    /// The metadata of a Secret or ConfigMap, labelled or not.
    pub async fn metadata<K: Bulky>(&self, key: &Key) -> Result<Option<ObjectMeta>, Hold> {
        let store = self.open(&K::KIND, Shape::metadata(), Topic::Object(key)).await?;
        store
            .get(key)
            .map(|entry| Ok(held::<MetadataOnly>(&store.kind, &entry)?.metadata.clone()))
            .transpose()
    }

    /// A whole Secret or ConfigMap, labelled or not. Each version is fetched once, and then kept.
    pub async fn contents<K: Bulky>(&self, key: &Key) -> anyhow::Result<Option<Arc<K>>> {
        let store = self.open(&K::KIND, Shape::metadata(), Topic::Object(key)).await?;
        let Some(entry) = store.get(key) else { return Ok(None) };
        if let Some(kept) = entry.contents.get().and_then(|kept| kept.clone().downcast::<K>().ok()) {
            return Ok(Some(kept));
        }
        let Some(object) = self.live::<K>(key).await?.map(Arc::new) else { return Ok(None) };
        if object.meta().resource_version == Some(entry.version.to_string()) {
            _ = entry.contents.set(object.clone());
        }
        Ok(Some(object))
    }

    /// Asks the server, and subscribes to nothing. Not for routine passes.
    pub async fn live<K: Resource>(&self, key: &Key) -> anyhow::Result<Option<K>> {
        let reading = || format!("reading {} {key}", K::KIND.name);
        let found = anyhow::Context::with_context(self.cache.refresh(&K::KIND, key).await, reading)?;
        let Some((_, json)) = found else { return Ok(None) };
        // serde's message would quote the object, which may be a Secret.
        let mut object: K =
            serde_json::from_str(&json).map_err(|_| anyhow::anyhow!("{}: it does not decode", reading()))?;
        object.meta_mut().managed_fields = None;
        Ok(Some(object))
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
                Some(entry) => read_role(&provider, &key, &entry),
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
        Ok(store.find(&index).iter().map(|(key, entry)| read_role(provider, key, entry)).collect())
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
        if self.cache.server().remote().is_some() && store.is_starting() {
            worker::step_aside();
        }
        let cause = match store.health().await {
            Health::Starting | Health::Synced => return Ok(()),
            Health::Interrupted(cause) => {
                self.has_met_gap.store(true, Ordering::Relaxed);
                cause
            }
            Health::Failing(cause) => cause,
        };
        // The reader may know better, as when the kind's CRD has just been installed.
        store.retry.notify_waiters();
        Err(Hold::new(WaitingFor::ReadableObject, format!("{} cannot be watched: {cause}", store.kind.name)))
    }
}

fn in_order<'a, K: Resource>(entries: impl Iterator<Item = &'a Entry>) -> Result<Vec<Arc<K>>, Hold> {
    let mut objects = entries.map(|entry| held::<K>(&K::KIND, entry)).collect::<Result<Vec<_>, _>>()?;
    objects.sort_by_cached_key(|object| object.meta().key());
    Ok(objects)
}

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

fn held<T: DeserializeOwned + Send + Sync + 'static>(kind: &Kind, entry: &Entry) -> Result<Arc<T>, Hold> {
    let packed = entry.held.as_ref().map_err(|broken| undecodable(kind, broken))?;
    packed.decoded().map_err(|cause| Hold::new(WaitingFor::ReadableObject, cause))
}

fn read_role<R: Role>(provider: &ProviderKind, key: &Key, entry: &Entry) -> Referent<R> {
    let object = entry.held.as_ref().map_err(|broken| broken.cause.clone()).and_then(Packed::read);
    match object.and_then(|object| provider.read(&object)) {
        Ok(provided) => Referent::Found(Box::new(provided)),
        Err(cause) => Referent::Unusable(Unusable::unreadable(format!(
            "{} {} cannot be read: {cause}",
            provider.kind.name, key.name
        ))),
    }
}
