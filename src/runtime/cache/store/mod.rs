//! The cached objects of one kind.
//!
//! Two sources feed a store: its watch, and the replies to our own writes. The replies arrive first, which is how a
//! controller sees its own writes without waiting. Resource versions are compared, so that neither source replaces a
//! newer object with an older one.

mod shard;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use capstan_meta::{Index, Key, Kind, Timestamp};
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};

use self::shard::ListedNamespace;
use super::claimed::ClaimedNamespaces;
use super::entry::Entry;
use super::format::EntryFormat;
use super::header::ObjectHeader;
use super::index::IndexMap;
use crate::subscriptions::Subscribers;

/// What a reader of a store subscribes to.
#[derive(Hash)]
pub(crate) enum Topic<'a> {
    Object(&'a Key),
    /// Changes to the object's spec fingerprint only.
    Spec(&'a Key),
    Index(&'a Index),
    Any,
}

impl Topic<'_> {
    /// An empty string if it names none.
    pub(crate) fn namespace(&self) -> &str {
        match self {
            Self::Object(key) | Self::Spec(key) => &key.namespace,
            Self::Index(index) => index.value_namespace(),
            Self::Any => "",
        }
    }
}

/// The state of a store's watch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Health {
    Starting,
    Synced,
    /// The watch has failed, but the whole API server may be down, or the failure may be brief. Plans that were made
    /// from the store are dropped, so no object's status reports this.
    Interrupted(String),
    /// The watch has failed for a reason that readers should report.
    Failing(String),
}

/// What a listener is told about a changed object.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    /// See [`Entry::is_edited`].
    pub is_edited: bool,
    /// Whether the object's topology fingerprint has changed.
    pub has_new_topology: bool,
}

type Listener = Box<dyn Fn(&Key, Change) + Send + Sync>;

pub(crate) struct Store {
    pub kind: Kind,
    pub format: EntryFormat,
    pub subscribers: Arc<Subscribers>,
    /// These are triggered only by a change to an object's topology fingerprint.
    pub topology_subscribers: Arc<Subscribers>,
    /// Cuts the watch's back-off short.
    pub retry: Notify,
    /// Asks the watch for a fresh list. The watch notifies `restarted` once the store no longer counts as synced.
    pub restart: Notify,
    pub restarted: Notify,
    /// Notified each time the watch finds that the kind is not served at this version.
    pub not_served: Arc<Notify>,
    health: watch::Sender<Health>,
    /// When the health last turned to `Synced`, if it still is.
    synced_since: Mutex<Option<Timestamp>>,
    /// In a shard, the only namespaces that are kept.
    claimed: Option<Arc<ClaimedNamespaces>>,
    contents: RwLock<Contents>,
}

#[derive(Default)]
struct Contents {
    entries: HashMap<Arc<Key>, Arc<Entry>>,
    indexes: IndexMap,
    stored_bytes: usize,
    /// The watch has told us of everything up to this version.
    version: u64,
    /// UIDs that we know to be deleted while the watch is still catching up.
    tombstones: HashSet<String>,
    listeners: Vec<Listener>,
    /// In a shard, the namespaces whose objects are here.
    namespaces: HashMap<String, ListedNamespace>,
}

impl Store {
    pub(crate) fn new(kind: Kind, format: EntryFormat) -> Self {
        Self {
            kind,
            format,
            subscribers: Arc::default(),
            topology_subscribers: Arc::default(),
            retry: Notify::new(),
            restart: Notify::new(),
            restarted: Notify::new(),
            not_served: Arc::default(),
            health: watch::Sender::new(Health::Starting),
            synced_since: Mutex::default(),
            claimed: None,
            contents: RwLock::default(),
        }
    }

    pub(crate) fn is_synced(&self) -> bool {
        *self.health.borrow() == Health::Synced
    }

    pub(crate) fn synced_since(&self) -> Option<Timestamp> {
        *self.synced_since.lock()
    }

    pub(crate) fn is_starting(&self) -> bool {
        *self.health.borrow() == Health::Starting
    }

    /// Waits until the first list has been tried. In a shard, each namespace that it claims has a first list of its own.
    pub(crate) async fn health_in(&self, namespace: &str) -> Health {
        let mut changes = self.health.subscribe();
        loop {
            let health = changes.borrow_and_update().clone();
            if health != Health::Starting && !(health == Health::Synced && self.has_yet_to_list(namespace)) {
                return health;
            }
            // The sender is in `self`, so this cannot fail.
            _ = changes.changed().await;
        }
    }

    /// Returns whether the health has changed.
    pub(crate) fn set_health(&self, health: Health) -> bool {
        let mut since = self.synced_since.lock();
        *since = (health == Health::Synced).then(|| since.unwrap_or_else(Timestamp::now));
        let has_changed = self.health.send_replace(health.clone()) != health;
        drop(since);
        if has_changed {
            self.subscribers.notify_all();
            self.topology_subscribers.notify_all();
        }
        has_changed
    }

    /// Calls `listener` for every object now, and for each one that changes from now on.
    pub(crate) fn listen(&self, listener: Listener) {
        let mut contents = self.contents.write();
        for (key, entry) in &contents.entries {
            listener(key, Change { is_edited: entry.is_edited, has_new_topology: true });
        }
        contents.listeners.push(listener);
    }

    pub(crate) fn get(&self, key: &Key) -> Option<Arc<Entry>> {
        self.contents.read().entries.get(key).cloned()
    }

    /// Whether the store has this version or a later one. Each of our writes arrives twice, as a reply and as a watch
    /// event, and only the first needs to be decoded.
    pub(crate) fn has(&self, object: &ObjectHeader) -> bool {
        self.get(&object.key()).is_some_and(|cached| cached.version >= object.version())
    }

    pub(crate) fn all(&self) -> Vec<Arc<Entry>> {
        self.contents.read().entries.values().cloned().collect()
    }

    /// The objects that have this index value, in order of key.
    pub(crate) fn find(&self, index: &Index) -> Vec<(Key, Arc<Entry>)> {
        let contents = self.contents.read();
        let keys = contents.indexes.keys(index);
        keys.filter_map(|key| Some((key.clone(), contents.entries.get(key)?.clone()))).collect()
    }

    pub(crate) fn version(&self) -> u64 {
        self.contents.read().version
    }

    /// Whether a new list would bring in an object that the cache's quota has refused.
    pub(crate) fn has_room_again(&self) -> bool {
        self.contents.read().entries.iter().any(|(key, entry)| entry.would_fit_now(&key.namespace))
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        self.contents.read().stored_bytes
    }

    /// Replaces the contents with the result of a list, but keeps what is known to be newer than the list.
    pub(crate) fn listed(&self, version: u64, objects: Vec<(Key, Entry)>) {
        let mut contents = self.contents.write();
        // Versions go backwards only when etcd is restored from a backup. Then nothing in the store is newer.
        let was_restored = version < contents.version;
        let listed: HashSet<&Key> = objects.iter().map(|(key, _)| key).collect();
        let vanished = contents
            .entries
            .iter()
            .filter(|(key, entry)| !listed.contains(&***key) && (was_restored || entry.version <= version));
        for key in vanished.map(|(key, _)| key.clone()).collect::<Vec<Arc<Key>>>() {
            self.set(&mut contents, &key, None);
        }
        let uids: HashSet<&str> = objects.iter().map(|(_, entry)| entry.uid.as_str()).collect();
        contents.tombstones.retain(|uid| !was_restored && uids.contains(uid.as_str()));
        for (key, entry) in objects {
            if was_restored || contents.is_newer(&key, &entry) {
                self.set(&mut contents, &key, Some(entry));
            }
        }
        contents.version = version;
    }

    pub(crate) fn bookmarked(&self, version: u64) {
        self.contents.write().version = version;
    }

    pub(crate) fn watched_change(&self, key: &Key, entry: Entry) {
        let mut contents = self.contents.write();
        contents.version = entry.version;
        if contents.is_newer(key, &entry) {
            self.set(&mut contents, key, Some(entry));
        }
    }

    pub(crate) fn watched_deletion(&self, key: &Key, uid: &str, version: u64) {
        let mut contents = self.contents.write();
        contents.version = version;
        contents.tombstones.remove(uid);
        if contents.entries.get(key).is_some_and(|cached| cached.uid == uid) {
            self.set(&mut contents, key, None);
        }
    }

    /// Stores an object that the server sent outside the watch.
    pub(crate) fn record_response(&self, key: &Key, entry: Entry) {
        let mut contents = self.contents.write();
        if self.claimed.is_some() && !contents.namespaces.contains_key(&key.namespace) {
            return;
        }
        // If the watch is already past this version, it may also have seen the object's deletion.
        if entry.version > contents.version && contents.is_newer(key, &entry) {
            self.set(&mut contents, key, Some(entry));
        }
    }

    pub(crate) fn record_deletion(&self, key: &Key, uid: &str) {
        let mut contents = self.contents.write();
        if contents.entries.get(key).is_some_and(|cached| cached.uid == uid) {
            // Where objects have no UID, a tombstone would hide them all.
            if !uid.is_empty() {
                contents.tombstones.insert(uid.to_owned());
            }
            self.set(&mut contents, key, None);
        }
    }

    /// Stores or removes an entry, and triggers the readers that the change affects.
    fn set(&self, contents: &mut Contents, key: &Key, new: Option<Entry>) {
        let (old, new) = contents.replace(key, new);
        if let (Some(old), Some(new)) = (&old, &new) {
            let before = old.applied.lock();
            for current in new.applied.lock().iter_mut() {
                if let Some(previous) =
                    before.iter().find(|previous| previous.manager == current.manager && old.uid == new.uid)
                {
                    current.inherit(previous, old.applied_fingerprint == new.applied_fingerprint);
                }
            }
            if old.digest == new.digest {
                return;
            }
        }

        let differs = |digest: fn(&Entry) -> u64| old.as_deref().map(digest) != new.as_deref().map(digest);
        let (has_new_spec, has_new_topology) =
            (differs(|entry| entry.spec_fingerprint), differs(|entry| entry.topology_fingerprint));
        let change =
            Change { is_edited: new.as_ref().is_some_and(|entry| entry.is_edited), has_new_topology };
        contents.listeners.iter().for_each(|listener| listener(key, change));
        for subscribers in
            [&self.subscribers].into_iter().chain(has_new_topology.then_some(&self.topology_subscribers))
        {
            subscribers.notify(&Topic::Object(key));
            subscribers.notify(&Topic::Any);
            if has_new_spec {
                subscribers.notify(&Topic::Spec(key));
            }
            for index in old.iter().chain(&new).flat_map(|entry| &entry.indexes) {
                if has_new_spec || index.triggers_on_status() {
                    subscribers.notify(&Topic::Index(index));
                }
            }
        }
    }
}

impl Contents {
    /// Returns the old entry and the new one.
    fn replace(&mut self, key: &Key, new: Option<Entry>) -> (Option<Arc<Entry>>, Option<Arc<Entry>>) {
        let (key, old) = match self.entries.remove_entry(key) {
            Some((key, old)) => (key, Some(old)),
            None => (Arc::new(key.clone()), None),
        };
        let new = match (&old, new) {
            (Some(old), Some(new)) if old.indexes == new.indexes => {
                Some(Arc::new(Entry { indexes: old.indexes.clone(), ..new }))
            }
            (_, new) => {
                if let Some(old) = &old {
                    old.indexes.iter().for_each(|index| self.indexes.remove(index, &key));
                }
                new.map(|mut new| {
                    new.indexes.iter_mut().for_each(|index| self.indexes.add(index, &key));
                    Arc::new(new)
                })
            }
        };
        self.stored_bytes += new.as_deref().map_or(0, Entry::stored_bytes);
        self.stored_bytes -= old.as_deref().map_or(0, Entry::stored_bytes);
        if let Some(new) = &new {
            self.entries.insert(key, new.clone());
        }
        (old, new)
    }

    fn is_newer(&self, key: &Key, entry: &Entry) -> bool {
        let is_older = |cached: &Arc<Entry>| {
            cached.version < entry.version || (cached.version == entry.version && cached.is_over_quota())
        };
        !self.tombstones.contains(&entry.uid) && self.entries.get(key).is_none_or(is_older)
    }
}

#[cfg(test)]
mod tests {
    use capstan_meta::Resource;
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    fn store() -> Store {
        let store = Store::new(ConfigMap::KIND, EntryFormat::untyped());
        store.listed(1, Vec::new());
        store
    }

    fn key() -> Key {
        Key::new("", "a")
    }

    fn entry(uid: &str, version: u64) -> Entry {
        let owners = [json!({"uid": format!("owner-{version}")})];
        let metadata = json!({"name": "a", "uid": uid, "resourceVersion": version.to_string(), "ownerReferences": owners});
        Entry::decode(&EntryFormat::untyped(), &json!({"metadata": metadata}).to_string()).unwrap().1
    }

    fn cached(store: &Store) -> Option<u64> {
        store.get(&key()).map(|entry| entry.version)
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_write() {
        let store = store();
        store.record_response(&key(), entry("u", 5));
        store.watched_change(&key(), entry("u", 4));
        assert_eq!(cached(&store), Some(5));
        store.listed(4, Vec::new());
        assert_eq!(cached(&store), Some(5));
    }

    #[test]
    fn a_lagging_watch_does_not_bring_back_what_we_deleted() {
        let store = store();
        store.watched_change(&key(), entry("u", 2));
        store.record_deletion(&key(), "u");
        store.watched_change(&key(), entry("u", 3));
        assert_eq!(cached(&store), None);
        store.watched_deletion(&key(), "u", 4);
        assert!(store.contents.read().tombstones.is_empty());
    }

    #[test]
    fn a_late_reply_does_not_bring_back_what_the_watch_saw_go() {
        let store = store();
        store.watched_change(&key(), entry("u", 2));
        store.watched_deletion(&key(), "u", 3);
        store.record_response(&key(), entry("u", 2));
        assert_eq!(cached(&store), None);
    }

    #[test]
    fn the_deletion_of_an_object_leaves_its_successor_of_the_same_name() {
        let store = store();
        store.record_response(&key(), entry("new", 5));
        store.watched_deletion(&key(), "old", 4);
        assert_eq!(cached(&store), Some(5));
    }

    #[test]
    fn a_relist_reports_what_vanished_meanwhile() {
        let store = store();
        store.watched_change(&key(), entry("u", 2));
        let heard = Arc::new(parking_lot::Mutex::new(0));
        let counter = heard.clone();
        store.listen(Box::new(move |_, _| *counter.lock() += 1));
        store.listed(9, Vec::new());
        assert_eq!((cached(&store), *heard.lock()), (None, 2));
        assert!(store.contents.read().indexes.is_empty() && store.stored_bytes() == 0);
    }

    #[test]
    fn a_restored_etcd_replaces_newer_objects() {
        let store = store();
        store.watched_change(&key(), entry("u", 50));
        store.listed(9, vec![(key(), entry("u", 7))]);
        assert_eq!(cached(&store), Some(7));
    }

    #[test]
    fn a_renewed_watch_keeps_the_time_of_its_sync_and_an_interrupted_one_does_not() {
        let store = store();
        store.set_health(Health::Synced);
        let first = store.synced_since().unwrap();
        store.set_health(Health::Synced);
        assert_eq!(store.synced_since(), Some(first));
        store.set_health(Health::Starting);
        assert_eq!(store.synced_since(), None);
    }

    #[test]
    fn an_index_follows_the_object() {
        let store = store();
        store.watched_change(&key(), entry("u", 2));
        store.watched_change(&key(), entry("u", 3));
        let owned_by = |uid: &str| store.find(&Index::owner(uid.to_owned())).len();
        assert_eq!((owned_by("owner-2"), owned_by("owner-3")), (0, 1));
    }
}
