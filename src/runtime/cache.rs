//! The stores of one API server. A kind is watched from the moment something reads it, and until it is
//! neither served nor read.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, Span};

use super::census::Census;
use super::conflict::Board;
use super::entry::{Entry, Identity, Shape};
use super::evictions::Evictions;
use super::filtered::{Filter, Filtered, Watches};
use super::server::{ApiError, Server};
use super::store::{Health, Store};
use super::terminating::Terminating;
use super::watch;
use crate::api::{Key, Kind, OwnerReference, Timestamp};
use crate::telemetry::critical;

/// Dropping the last clone ends the watches.
#[derive(Clone)]
pub struct Cache(Arc<Shared>);

struct Shared {
    server: Server,
    namespace: String,
    /// Watches outlive the pass that starts them, so they must not log under its reconcile ID.
    span: Span,
    stores: RwLock<Vec<(Arc<Store>, AbortOnDropHandle<()>)>>,
    /// Kinds that a controller may come to read by their Rust type.
    declared: RwLock<Vec<(Kind, Shape)>>,
    filtered: Watches,
    evictions: Evictions,
    census: Census,
    board: Arc<Board>,
    terminating: Terminating,
    /// A watch answers two requests for a relist that come together only once, so they are made one at a time.
    relisting: tokio::sync::Mutex<()>,
}

impl Cache {
    /// An empty `namespace` means all of them.
    pub fn new(server: Server, namespace: &str) -> Self {
        let namespace = namespace.to_owned();
        let (stores, declared, filtered, evictions) = Default::default();
        Self(Arc::new(Shared {
            server,
            namespace,
            span: Span::current(),
            stores,
            declared,
            filtered,
            evictions,
            census: Census::default(),
            board: Arc::default(),
            terminating: Terminating::default(),
            relisting: tokio::sync::Mutex::default(),
        }))
    }

    pub fn server(&self) -> &Server {
        &self.0.server
    }

    /// Starts no watch.
    pub(super) fn declare(&self, kind: Kind, shape: Shape) {
        self.0.declared.write().push((kind, shape));
    }

    /// Whether the kind is being watched, and the watch is in good order.
    pub(super) fn is_synced(&self, kind: &Kind) -> bool {
        self.stores(|held| held == kind).iter().any(|store| store.is_synced())
    }

    /// Since when the kind has been watched without a gap. `None` while what is held of it may be out of date.
    pub fn synced_since(&self, kind: &Kind) -> Option<Timestamp> {
        self.0.stores.read().iter().find(|(store, _)| store.kind == *kind)?.0.synced_since()
    }

    /// Undoes [`Server::cut_off`]. Reads wait until their watch has caught up, or has failed anew.
    pub fn resume(&self) {
        if let Some(remote) = self.0.server.remote().filter(|remote| remote.is_cut_off()) {
            self.stores(|_| true).iter().for_each(|store| _ = store.set_health(Health::Starting));
            remote.set_cut_off(false);
        }
    }

    /// Lists every watched kind afresh. Reads wait until that is done.
    pub(super) async fn relist(&self) {
        let _relisting = self.0.relisting.lock().await;
        for store in self.stores(|_| true) {
            store.restart.notify_one();
            store.restarted.notified().await;
        }
    }

    pub(super) fn store(&self, kind: &Kind, shape: Shape) -> Arc<Store> {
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
            let is_cluster_scoped =
                matches!(&*kind.plural, "customresourcedefinitions" | "extensionconfigs" | "nodes");
            let namespace = if is_cluster_scoped { "" } else { &self.0.namespace };
            let watch = watch::run(self.0.server.clone(), Filter::namespace(namespace), store.clone());
            let close =
                close_when_gone(Arc::downgrade(&self.0), Arc::downgrade(&store), store.not_served.clone());
            let watch = async { _ = tokio::join!(watch, close) };
            let task = tokio::spawn(critical("watch", watch).instrument(self.0.span.clone()));
            stores.push((store.clone(), AbortOnDropHandle::new(task)));
            store
        })
    }

    pub(super) fn filtered(&self, kind: &Kind, shape: Shape, filter: &Filter) -> Arc<Filtered> {
        self.0.filtered.open(&self.0.server, &self.0.span, kind, shape, filter)
    }

    pub(super) fn evictions(&self) -> &Evictions {
        &self.0.evictions
    }

    pub(super) fn census(&self) -> &Census {
        &self.0.census
    }

    pub(super) fn terminating(&self) -> &Terminating {
        &self.0.terminating
    }

    pub(super) fn board(&self) -> &Arc<Board> {
        &self.0.board
    }

    fn stores(&self, matches: impl Fn(&Kind) -> bool) -> Vec<Arc<Store>> {
        let stores = self.0.stores.read();
        stores.iter().map(|(store, _)| store).filter(|store| matches(&store.kind)).cloned().collect()
    }

    /// The watched kind that an owner reference points at.
    pub(super) fn kind_of(&self, reference: &OwnerReference) -> Option<Kind> {
        self.stores(|kind| kind.is_kind_of(reference)).last().map(|store| store.kind.clone())
    }

    /// The newest copy that any store has. Starts no watch.
    pub(super) fn peek(&self, kind: &Kind, key: &Key) -> Option<Arc<Entry>> {
        let stores = self.stores(|held| held == kind);
        stores.iter().filter_map(|store| store.get(key)).max_by_key(|entry| entry.version)
    }

    pub(super) fn learn(&self, kind: &Kind, json: &str) -> Result<(), ApiError> {
        let identity = Identity::of(json)?;
        for store in self.stores(|held| held == kind).iter().filter(|store| !store.has(&identity)) {
            let (key, entry) = Entry::decode_known(&store.shape, &identity, json);
            store.learned(&key, entry);
        }
        Ok(())
    }

    pub(super) fn learn_gone(&self, kind: &Kind, key: &Key, uid: &str) {
        self.stores(|held| held == kind).iter().for_each(|store| store.learned_gone(key, uid));
    }

    /// Reads an object live, and brings the cache up to date with the answer.
    pub(super) async fn refresh(
        &self,
        kind: &Kind,
        key: &Key,
    ) -> Result<Option<(Identity, String)>, ApiError> {
        let held = self.peek(kind, key);
        let Some(json) = self.0.server.get(kind, key).await? else {
            if let Some(held) = held {
                self.learn_gone(kind, key, &held.uid);
            }
            return Ok(None);
        };
        self.learn(kind, &json)?;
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
                && held.readers.is_empty()
                && held.gist_readers.is_empty();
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

    use super::*;
    use crate::api::{Machine, Resource};

    #[tokio::test]
    async fn two_groups_that_relist_at_once_both_go_on() {
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let cache = Cache::new(Server::new(config, Duration::from_secs(1)).unwrap(), "");
        cache.store(&Machine::KIND, Shape::untyped());
        let both = futures::future::join(cache.relist(), cache.relist());
        tokio::time::timeout(Duration::from_secs(20), both).await.unwrap();
    }
}
