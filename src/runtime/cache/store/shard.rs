//! Limits a store to the namespaces that its shard has claimed.
//!
//! No selector can pick objects by their namespaces' labels, and a watch for each namespace would be too many. So a shard
//! watches all namespaces, and skips the others' objects before it decodes them.

use std::sync::Arc;

use capstan_meta::Key;

use super::{Contents, Health, Store};
use crate::cache::claimed::{ClaimedNamespaces, Claims};
use crate::cache::{Entry, ObjectHeader};

/// How a store came to have a namespace's objects.
#[derive(Clone, Copy)]
pub(super) struct ListedNamespace {
    /// The serial number of the claim.
    serial: u64,
    /// The list's resource version, which may be ahead of the watch.
    version: u64,
}

impl Store {
    pub(in crate::cache) fn limited_to(self, claimed: Option<Arc<ClaimedNamespaces>>) -> Self {
        Self { claimed, ..self }
    }

    /// The claims that the store is to follow. `None` if it keeps every namespace.
    pub(in crate::cache) async fn claims(&self) -> Option<Claims> {
        Some(self.claimed.as_ref()?.wait_for(|_| true).await)
    }

    /// Completes when the store has other namespaces than those that are claimed.
    pub(in crate::cache) async fn claims_changed(&self) {
        let Some(claimed) = &self.claimed else { return std::future::pending().await };
        let differs = |claims: &Claims| {
            let contents = self.contents.read();
            contents.namespaces.len() != claims.len()
                || claims.iter().any(|(name, serial)| !contents.has_listed(name, *serial))
        };
        claimed.wait_for(differs).await;
    }

    /// Whether the store still has to list this namespace before it can be read.
    pub(super) fn has_yet_to_list(&self, namespace: &str) -> bool {
        let serial = self.claimed.as_ref().and_then(|claimed| claimed.serial_of(namespace));
        serial.is_some_and(|serial| !self.contents.read().has_listed(namespace, serial))
    }

    /// Whether a watch event is about another shard's object, or is no newer than the list of its namespace.
    pub(in crate::cache) fn skips(&self, event: &ObjectHeader) -> bool {
        self.claimed.is_some()
            && (self.contents.read().namespaces.get(&event.namespace))
                .is_none_or(|listed| event.version() <= listed.version)
    }

    /// Forgets the namespaces that were listed under none of these claims. Returns those that have to be listed, the
    /// oldest claim first.
    pub(in crate::cache) fn keep_only(&self, claims: &Claims) -> Vec<(u64, String)> {
        let mut contents = self.contents.write();
        let count = contents.namespaces.len();
        contents.namespaces.retain(|name, listed| claims.get(name) == Some(&listed.serial));
        if contents.namespaces.len() < count {
            let others =
                contents.entries.keys().filter(|key| !contents.namespaces.contains_key(&key.namespace));
            for key in others.cloned().collect::<Vec<Arc<Key>>>() {
                self.set(&mut contents, &key, None);
            }
        }
        let missing = claims.iter().filter(|(name, _)| !contents.namespaces.contains_key(*name));
        let mut missing: Vec<(u64, String)> = missing.map(|(name, serial)| (*serial, name.clone())).collect();
        missing.sort();
        missing
    }

    /// Adds the objects of one namespace that [`Self::keep_only`] has returned.
    pub(in crate::cache) fn listed_namespace(
        &self,
        name: &str,
        serial: u64,
        version: u64,
        objects: Vec<(Key, Entry)>,
    ) {
        let mut contents = self.contents.write();
        for (key, entry) in objects {
            self.set(&mut contents, &key, Some(entry));
        }
        contents.namespaces.insert(name.to_owned(), ListedNamespace { serial, version });
        drop(contents);
        self.wake_readers();
    }

    /// Records that [`Self::listed`] was given the objects of all these namespaces.
    pub(in crate::cache) fn listed_namespaces(&self, claims: &Claims, version: u64) {
        let listed = claims.iter().map(|(name, &serial)| (name.clone(), ListedNamespace { serial, version }));
        self.contents.write().namespaces = listed.collect();
        self.wake_readers();
    }

    /// Wakes those who wait in [`Self::health_in`].
    fn wake_readers(&self) {
        self.health.send_modify(|_: &mut Health| ());
    }
}

impl Contents {
    fn has_listed(&self, namespace: &str, serial: u64) -> bool {
        self.namespaces.get(namespace).is_some_and(|listed| listed.serial == serial)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use capstan_meta::Resource;
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;
    use crate::cache::EntryFormat;

    fn object(namespace: &str, version: u64) -> String {
        let version = version.to_string();
        json!({"metadata": {"namespace": namespace, "name": "a", "uid": namespace, "resourceVersion": version}})
            .to_string()
    }

    fn entry(namespace: &str, version: u64) -> (Key, Entry) {
        Entry::decode(&EntryFormat::untyped(), &object(namespace, version)).unwrap()
    }

    /// A store that has listed `own` at version 10, and watched up to version 5.
    async fn store() -> (Store, Arc<ClaimedNamespaces>) {
        let claimed = Arc::new(ClaimedNamespaces::default());
        let store = Store::new(ConfigMap::KIND, EntryFormat::untyped()).limited_to(Some(claimed.clone()));
        store.listed(5, Vec::new());
        store.set_health(Health::Synced);
        claimed.set(&HashSet::from(["own"])).await;
        let (serial, name) = store.keep_only(&store.claims().await.unwrap()).remove(0);
        store.listed_namespace(&name, serial, 10, vec![entry("own", 8)]);
        (store, claimed)
    }

    #[tokio::test]
    async fn neither_another_namespace_nor_an_event_from_before_the_list_gets_in() {
        let (store, _) = store().await;
        let skips = |namespace, version| store.skips(&ObjectHeader::of(&object(namespace, version)).unwrap());
        assert_eq!([skips("other", 11), skips("own", 10), skips("own", 11)], [true, true, false]);
        let (key, entry) = entry("other", 12);
        store.record_response(&key, entry);
        assert_eq!(store.all().len(), 1);
    }

    #[tokio::test]
    async fn a_namespace_that_was_away_cannot_be_read_until_it_is_listed_again() {
        let (store, claimed) = store().await;
        assert_eq!(store.health_in("own").now_or_never(), Some(Health::Synced));
        assert!(store.claims_changed().now_or_never().is_none());
        claimed.set(&HashSet::new()).await;
        claimed.set(&HashSet::from(["own"])).await;

        let mut reader = std::pin::pin!(store.health_in("own"));
        assert_eq!(reader.as_mut().now_or_never(), None);
        store.claims_changed().await;
        let (serial, name) = store.keep_only(&store.claims().await.unwrap()).remove(0);
        assert!(store.all().is_empty() && reader.as_mut().now_or_never().is_none());
        store.listed_namespace(&name, serial, 20, vec![entry("own", 15)]);
        assert_eq!(reader.await, Health::Synced);
    }
}
