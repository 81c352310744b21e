//! The cache of one API server, with a store for each kind. A kind is watched from its first read until it is neither
//! served nor read.

mod batched_lists;
mod claimed;
mod compressed;
mod entry;
mod evictions;
mod filtered;
mod format;
mod header;
mod index;
mod overlay;
mod quota;
mod store;
mod terminating;
mod trim;
pub(crate) mod watch;

use std::sync::{Arc, OnceLock, Weak};

use capstan_meta::{Key, Kind, OwnerReference, Resource, Timestamp};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

pub(crate) use self::claimed::ClaimedNamespaces;
pub(crate) use self::entry::{Entry, Undecodable};
pub use self::evictions::EvictionAttempt;
pub(crate) use self::filtered::FilteredWatch;
pub(crate) use self::format::{EntryFormat, MetadataOnly};
pub(crate) use self::header::ObjectHeader;
pub(crate) use self::store::{Change, Health, Store, Topic};
use crate::cache::batched_lists::BatchedLists;
use crate::cache::evictions::Evictions;
use crate::cache::filtered::FilteredWatches;
use crate::cache::terminating::TerminatingNamespaces;
use crate::client::{ApiClient, ApiError, Filter};
use crate::conflict::ConflictRegistry;
use crate::telemetry::critical;

/// Dropping the last clone ends the watches.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    client: ApiClient,
    namespace: String,
    /// Set in a shard.
    claimed: OnceLock<Arc<ClaimedNamespaces>>,
    /// Watches outlive the reconcile that starts them, so they must not log under its reconcile ID.
    span: Span,
    stores: RwLock<Vec<(Arc<Store>, AbortOnDropHandle<()>)>>,
    /// The kinds that have a controller. Their stores use the Rust type, even if the first reader asks for JSON.
    declared: RwLock<Vec<(Kind, EntryFormat)>>,
    filtered: FilteredWatches,
    evictions: Evictions,
    batched_lists: BatchedLists,
    conflict_registry: Arc<ConflictRegistry>,
    terminating: TerminatingNamespaces,
    /// Allows one relist at a time, because a watch answers two simultaneous requests for a relist only once.
    relisting: tokio::sync::Mutex<()>,
}

impl Cache {
    /// An empty `namespace` means all of them.
    pub fn new(client: ApiClient, namespace: &str) -> Self {
        let namespace = namespace.to_owned();
        let (stores, declared, filtered, evictions) = Default::default();
        Self(Arc::new(Shared {
            client,
            namespace,
            claimed: OnceLock::new(),
            span: Span::current(),
            stores,
            declared,
            filtered,
            evictions,
            batched_lists: BatchedLists::default(),
            conflict_registry: Arc::default(),
            terminating: TerminatingNamespaces::default(),
            relisting: tokio::sync::Mutex::default(),
        }))
    }

    pub fn client(&self) -> &ApiClient {
        &self.0.client
    }

    /// Makes this a shard's cache. Stores that are opened from now on keep only the namespaces in the result.
    pub(crate) fn limit_to_claims(&self) -> Arc<ClaimedNamespaces> {
        self.0.claimed.get_or_init(Arc::default).clone()
    }

    /// `None` unless this is a shard's cache.
    pub(crate) fn claimed(&self) -> Option<&ClaimedNamespaces> {
        self.0.claimed.get().map(AsRef::as_ref)
    }

    /// Records the format in which the kind's controller will read it. This starts no watch.
    pub(crate) fn declare(&self, kind: Kind, format: EntryFormat) {
        self.0.declared.write().push((kind, format));
    }

    /// Whether the kind is being watched, and the watch is healthy.
    pub(crate) fn is_synced(&self, kind: &Kind) -> bool {
        self.stores(|watched| watched == kind).iter().any(|store| store.is_synced())
    }

    /// Since when the kind has been watched without a gap. `None` while the cached objects may be out of date.
    pub fn synced_since(&self, kind: &Kind) -> Option<Timestamp> {
        self.0.stores.read().iter().find(|(store, _)| store.kind == *kind)?.0.synced_since()
    }

    /// Undoes [`ApiClient::disconnect`]. Reads wait until their watch has caught up, or has failed again.
    pub fn resume(&self) {
        if let Some(workload) = self.0.client.workload().filter(|workload| workload.is_disconnected()) {
            for store in self.stores(|_| true) {
                store.set_health(Health::Starting);
            }
            workload.set_disconnected(false);
        }
    }

    /// Lists every watched kind afresh. Reads wait until that is done.
    pub(crate) async fn relist(&self) {
        let _relisting = self.0.relisting.lock().await;
        for store in self.stores(|_| true) {
            store.restart.notify_one();
            store.restarted.notified().await;
        }
    }

    /// The kind's store. The first call starts its watch.
    pub(crate) fn store(&self, kind: &Kind, format: EntryFormat) -> Arc<Store> {
        // A kind that has a Rust type is not watched a second time for readers that want it as JSON.
        let wants_json = format.id == EntryFormat::untyped().id;
        let find = |stores: &[(Arc<Store>, AbortOnDropHandle<()>)]| {
            let serves = |cached: &EntryFormat| cached.id == format.id || (wants_json && cached.is_whole);
            stores
                .iter()
                .map(|(store, _)| store)
                .find(|store| store.kind == *kind && serves(&store.format))
                .cloned()
        };
        if let Some(store) = find(&self.0.stores.read()) {
            return store;
        }
        let mut stores = self.0.stores.write();
        find(&stores).unwrap_or_else(|| {
            let declared = self.0.declared.read();
            let typed = declared.iter().find(|(known, _)| wants_json && known == kind);
            let format = typed.map_or(format, |(_, typed)| *typed);
            let claimed = self.0.claimed.get().filter(|_| format.is_namespaced).cloned();
            let store = Arc::new(Store::new(kind.clone(), format).limited_to(claimed));
            let namespace = if store.format.is_namespaced { &self.0.namespace } else { "" };
            let watch = watch::run(self.0.client.clone(), Filter::namespace(namespace), store.clone());
            let close =
                close_when_gone(Arc::downgrade(&self.0), Arc::downgrade(&store), store.not_served.clone());
            let watch = async { _ = tokio::join!(watch, close) };
            let task = tokio::spawn(critical("watch", watch).instrument(self.0.span.clone()));
            stores.push((store.clone(), AbortOnDropHandle::new(task)));
            store
        })
    }

    pub(crate) fn filtered(&self, kind: &Kind, format: EntryFormat, filter: &Filter) -> Arc<FilteredWatch> {
        self.0.filtered.open(&self.0.client, &self.0.span, kind, format, filter)
    }

    pub(crate) fn evictions(&self) -> &Evictions {
        &self.0.evictions
    }

    pub(crate) fn batched_lists(&self) -> &BatchedLists {
        &self.0.batched_lists
    }

    pub(crate) fn terminating(&self) -> &TerminatingNamespaces {
        &self.0.terminating
    }

    pub(crate) fn conflict_registry(&self) -> &Arc<ConflictRegistry> {
        &self.0.conflict_registry
    }

    fn stores(&self, matches: impl Fn(&Kind) -> bool) -> Vec<Arc<Store>> {
        let stores = self.0.stores.read();
        stores.iter().map(|(store, _)| store).filter(|store| matches(&store.kind)).cloned().collect()
    }

    /// The watched kind that an owner reference points at.
    pub(crate) fn kind_of(&self, reference: &OwnerReference) -> Option<Kind> {
        self.stores(|kind| kind.is_kind_of(reference)).last().map(|store| store.kind.clone())
    }

    /// The cached object, if it is there and decodes. This starts no watch and subscribes to nothing.
    pub fn cached<K: Resource>(&self, key: &Key) -> Option<Arc<K>> {
        self.peek(&K::KIND, key)?.typed()
    }

    /// [`Self::cached`] for all objects of the kind. Each is decoded as it is taken, so do not collect them.
    pub fn all_cached<K: Resource>(&self) -> impl Iterator<Item = Arc<K>> + use<K> {
        let stores = self.stores(|watched| *watched == K::KIND);
        stores.into_iter().flat_map(|store| store.all()).filter_map(|entry| entry.typed())
    }

    /// The namespace that is watched, or an empty string if all are.
    pub fn namespace(&self) -> &str {
        &self.0.namespace
    }

    /// The newest copy that any store has. Starts no watch.
    pub(crate) fn peek(&self, kind: &Kind, key: &Key) -> Option<Arc<Entry>> {
        let stores = self.stores(|watched| watched == kind);
        stores.iter().filter_map(|store| store.get(key)).max_by_key(|entry| entry.version)
    }

    /// Stores an object that the API server has sent in reply to a request.
    pub(crate) fn record_response(&self, kind: &Kind, json: &str) -> Result<(), ApiError> {
        let header = ObjectHeader::of(json)?;
        for store in self.stores(|watched| watched == kind).iter().filter(|store| !store.has(&header)) {
            let (key, entry) = Entry::decode_with_header(&store.format, &header, json);
            store.record_response(&key, entry);
        }
        Ok(())
    }

    pub(crate) fn record_deletion(&self, kind: &Kind, key: &Key, uid: &str) {
        self.stores(|watched| watched == kind).iter().for_each(|store| store.record_deletion(key, uid));
    }

    /// Reads an object from the API server, and updates the cache. Returns its header and its JSON, if it exists.
    pub(crate) async fn refresh(
        &self,
        kind: &Kind,
        key: &Key,
    ) -> Result<Option<(ObjectHeader, String)>, ApiError> {
        let cached = self.peek(kind, key);
        let Some(json) = self.0.client.get(kind, key).await? else {
            if let Some(cached) = cached {
                self.record_deletion(kind, key, &cached.uid);
            }
            return Ok(None);
        };
        self.record_response(kind, &json)?;
        Ok(Some((ObjectHeader::of(&json)?, json)))
    }
}

/// Ends the watch of a version that its provider has removed, once nothing reads it. A later read opens it again.
async fn close_when_gone(cache: Weak<Shared>, store: Weak<Store>, not_served: Arc<Notify>) {
    /// The references from the cache's list and from the watch. Any other is a controller's, or that of a reader which
    /// is about to subscribe.
    const OWN_REFERENCES: usize = 2;
    loop {
        not_served.notified().await;
        let Some(cache) = cache.upgrade() else { continue };
        cache.stores.write().retain(|(cached, _)| {
            let is_unused = Arc::as_ptr(cached) == store.as_ptr()
                && Arc::strong_count(cached) == OWN_REFERENCES
                && cached.subscribers.is_empty()
                && cached.topology_subscribers.is_empty();
            if is_unused {
                tracing::info!(kind = %cached.kind.name, version = %cached.kind.version, "closed the watch of a version that is not served");
            }
            !is_unused
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[tokio::test]
    async fn two_groups_that_relist_at_once_both_go_on() {
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let cache = Cache::new(ApiClient::new(config, Duration::from_secs(1)).unwrap(), "");
        cache.store(&ConfigMap::KIND, EntryFormat::untyped());
        let both = futures::future::join(cache.relist(), cache.relist());
        tokio::time::timeout(Duration::from_secs(20), both).await.unwrap();
    }
}
