//! Ways to find the objects of a kind in the cache without scanning them all.

use serde_json::Value;

use crate::Key;
use crate::names::label;

/// The cache keeps indexes uncompressed, so longer values are not indexed. No valid name or provider ID is this long.
const MAX_VALUE_BYTES: usize = 1024;
const NAMESPACE: &str = "namespace";

/// One value of one index, such as "the cluster `demo`".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Index {
    value: Key,
    name: &'static str,
}

impl Index {
    /// For an index that a kind declares in its `Caching`.
    pub fn new(name: &'static str, value: Key) -> Self {
        Self { value, name }
    }

    /// The objects whose `spec.clusterName`, or else whose cluster-name label, names this cluster.
    pub fn cluster(cluster: Key) -> Self {
        Self::new("cluster", cluster)
    }

    /// The objects that have an owner with this UID.
    pub fn owner(uid: impl Into<String>) -> Self {
        Self::new("owner", Key::cluster_scoped(uid))
    }

    /// The objects with this `spec.providerID`, for kinds that declare [`Self::by_provider_id`].
    pub fn provider_id(id: impl Into<String>) -> Self {
        Self::new("providerID", Key::cluster_scoped(id))
    }

    /// The objects of a namespace, for kinds that declare [`Self::by_namespace`].
    pub fn namespace(namespace: impl Into<String>) -> Self {
        Self::new(NAMESPACE, Key::new(namespace, ""))
    }

    /// The namespace that the value names, or an empty string.
    pub fn value_namespace(&self) -> &str {
        &self.value.namespace
    }

    /// A namespace can hold a whole fleet, so only a change to an object's spec fingerprint triggers the reconciles
    /// that have read this index.
    pub fn triggers_on_status(&self) -> bool {
        self.name != NAMESPACE
    }

    /// The indexes that objects of every kind have.
    pub fn common(key: &Key, object: &Value) -> Vec<Self> {
        let mut indexes = Vec::from_iter(Self::cluster_of(key, object).map(Self::cluster));
        for owner in object["metadata"]["ownerReferences"].as_array().into_iter().flatten() {
            indexes.extend(Self::text(&owner["uid"]).map(Self::owner));
        }
        indexes
    }

    pub fn by_provider_id(_: &Key, object: &Value) -> Vec<Self> {
        Vec::from_iter(Self::text(&object["spec"]["providerID"]).map(Self::provider_id))
    }

    pub fn by_namespace(key: &Key, _: &Value) -> Vec<Self> {
        vec![Self::namespace(&key.namespace)]
    }

    pub fn cluster_of(key: &Key, object: &Value) -> Option<Key> {
        let labelled = || Self::text(&object["metadata"]["labels"][label::CLUSTER_NAME]);
        Self::text(&object["spec"]["clusterName"]).or_else(labelled).map(|name| key.sibling(name))
    }

    /// The value as text, unless it is empty or too long for an index.
    pub fn text(value: &Value) -> Option<&str> {
        value.as_str().filter(|text| (1..=MAX_VALUE_BYTES).contains(&text.len()))
    }
}
