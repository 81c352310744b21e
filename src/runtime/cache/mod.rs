//! The stores of one API server. A kind is watched from the moment something reads it, and until it is
//! neither served nor read.

mod batched_lists;
mod compressed;
mod entry;
mod evictions;
mod filtered;
mod index;
mod overlay;
mod quota;
mod store;
mod terminating;
mod trim;
pub(crate) mod watch;

use std::sync::{Arc, Weak};

use capstan_meta::{Key, Kind, OwnerReference, Resource, Timestamp};
use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

pub(crate) use self::entry::{Entry, Identity, MetadataOnly, Shape, Undecodable};
pub use self::evictions::Attempt;
pub(crate) use self::filtered::Filtered;
pub(crate) use self::store::{Change, Health, Store, Topic};
use crate::cache::batched_lists::BatchedLists;
use crate::cache::evictions::Evictions;
use crate::cache::filtered::Watches;
use crate::cache::terminating::Terminating;
use crate::client::{ApiClient, ApiError, Filter};
use crate::conflict::ConflictRegistry;
use crate::telemetry::critical;

/// Dropping the last clone ends the watches.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    client: ApiClient,
    namespace: String,
    /// Watches outlive the pass that starts them, so they must not log under its reconcile ID.
    span: Span,
    stores: RwLock<Vec<(Arc<Store>, AbortOnDropHandle<()>)>>,
    /// Kinds that a controller may come to read by their Rust type.
    declared: RwLock<Vec<(Kind, Shape)>>,
    filtered: Watches,
    evictions: Evictions,
    batched_lists: BatchedLists,
    conflict_registry: Arc<ConflictRegistry>,
    terminating: Terminating,
    /// A watch answers two requests for a relist that come together only once, so they are made one at a time.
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
            span: Span::current(),
            stores,
            declared,
            filtered,
            evictions,
            batched_lists: BatchedLists::default(),
            conflict_registry: Arc::default(),
            terminating: Terminating::default(),
            relisting: tokio::sync::Mutex::default(),
        }))
    }

    pub fn client(&self) -> &ApiClient {
        &self.0.client
    }

    /// Starts no watch.
    pub(crate) fn declare(&self, kind: Kind, shape: Shape) {
        self.0.declared.write().push((kind, shape));
    }

    /// Whether the kind is being watched, and the watch is in good order.
    pub(crate) fn is_synced(&self, kind: &Kind) -> bool {
        self.stores(|held| held == kind).iter().any(|store| store.is_synced())
    }

    /// Since when the kind has been watched without a gap. `None` while what is held of it may be out of date.
    pub fn synced_since(&self, kind: &Kind) -> Option<Timestamp> {
        self.0.stores.read().iter().find(|(store, _)| store.kind == *kind)?.0.synced_since()
    }

    /// Undoes [`ApiClient::disconnect`]. Reads wait until their watch has caught up, or has failed anew.
    pub fn resume(&self) {
        if let Some(workload) = self.0.client.workload().filter(|workload| workload.is_disconnected()) {
            self.stores(|_| true).iter().for_each(|store| _ = store.set_health(Health::Starting));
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

    pub(crate) fn store(&self, kind: &Kind, shape: Shape) -> Arc<Store> {
        // A kind that has a Rust type is not watched a second time for those who read it as JSON.
        let wants_json = shape.id == Shape::untyped().id;
        let find = |stores: &[(Arc<Store>, AbortOnDropHandle<()>)]| {
            let serves = |held: &Shape| held.id == shape.id || (wants_json && held.is_whole);
            stores
                .iter()
                .map(|(store, _)| store)
                .find(|store| store.kind == *kind && serves(&store.shape))
                .cloned()
        };
        if let Some(store) = find(&self.0.stores.read()) {
            return store;
        }
        let mut stores = self.0.stores.write();
        find(&stores).unwrap_or_else(|| {
            let declared = self.0.declared.read();
            let typed = declared.iter().find(|(known, _)| wants_json && known == kind);
            let store = Arc::new(Store::new(kind.clone(), typed.map_or(shape, |(_, typed)| *typed)));
            let namespace = if store.shape.is_namespaced { &self.0.namespace } else { "" };
            let watch = watch::run(self.0.client.clone(), Filter::namespace(namespace), store.clone());
            let close =
                close_when_gone(Arc::downgrade(&self.0), Arc::downgrade(&store), store.not_served.clone());
            let watch = async { _ = tokio::join!(watch, close) };
            let task = tokio::spawn(critical("watch", watch).instrument(self.0.span.clone()));
            stores.push((store.clone(), AbortOnDropHandle::new(task)));
            store
        })
    }

    pub(crate) fn filtered(&self, kind: &Kind, shape: Shape, filter: &Filter) -> Arc<Filtered> {
        self.0.filtered.open(&self.0.client, &self.0.span, kind, shape, filter)
    }

    pub(crate) fn evictions(&self) -> &Evictions {
        &self.0.evictions
    }

    pub(crate) fn batched_lists(&self) -> &BatchedLists {
        &self.0.batched_lists
    }

    pub(crate) fn terminating(&self) -> &Terminating {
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

    /// The newest copy that any store has. Starts no watch.
    pub(crate) fn peek(&self, kind: &Kind, key: &Key) -> Option<Arc<Entry>> {
        let stores = self.stores(|held| held == kind);
        stores.iter().filter_map(|store| store.get(key)).max_by_key(|entry| entry.version)
    }

    pub(crate) fn record_response(&self, kind: &Kind, json: &str) -> Result<(), ApiError> {
        let identity = Identity::of(json)?;
        for store in self.stores(|held| held == kind).iter().filter(|store| !store.has(&identity)) {
            let (key, entry) = Entry::decode_known(&store.shape, &identity, json);
            store.record_response(&key, entry);
        }
        Ok(())
    }

    pub(crate) fn record_deletion(&self, kind: &Kind, key: &Key, uid: &str) {
        self.stores(|held| held == kind).iter().for_each(|store| store.record_deletion(key, uid));
    }

    /// Reads an object live, and brings the cache up to date with the answer.
    pub(crate) async fn refresh(
        &self,
        kind: &Kind,
        key: &Key,
    ) -> Result<Option<(Identity, String)>, ApiError> {
        let held = self.peek(kind, key);
        let Some(json) = self.0.client.get(kind, key).await? else {
            if let Some(held) = held {
                self.record_deletion(kind, key, &held.uid);
            }
            return Ok(None);
        };
        self.record_response(kind, &json)?;
        Ok(Some((Identity::of(&json)?, json)))
    }
}

/// Ends the watch of a version that its provider has removed, once the readers have moved on. A later read opens it again.
async fn close_when_gone(cache: Weak<Shared>, store: Weak<Store>, not_served: Arc<Notify>) {
    /// The cache's list and the watch. Any other holder is a controller, or a reader that is about to subscribe.
    const OWN_HOLDERS: usize = 2;
    loop {
        not_served.notified().await;
        let Some(cache) = cache.upgrade() else { continue };
        cache.stores.write().retain(|(held, _)| {
            let is_unused = Arc::as_ptr(held) == store.as_ptr()
                && Arc::strong_count(held) == OWN_HOLDERS
                && held.subscribers.is_empty()
                && held.topology_subscribers.is_empty();
            if is_unused {
                tracing::info!(kind = %held.kind.name, version = %held.kind.version, "closed the watch of a version that is not served");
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
        cache.store(&ConfigMap::KIND, Shape::untyped());
        let both = futures::future::join(cache.relist(), cache.relist());
        tokio::time::timeout(Duration::from_secs(20), both).await.unwrap();
    }
}
