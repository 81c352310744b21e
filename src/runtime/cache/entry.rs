//! What the cache keeps of one object, and how a kind's JSON is cut down to it.

use std::any::TypeId;
use std::sync::atomic::AtomicI64;
use std::sync::{Arc, LazyLock, OnceLock};

use capstan_limits::weight;
use capstan_meta::caching::Caching;
use capstan_meta::fingerprint::{self, digest};
use capstan_meta::names::annotation;
use capstan_meta::{Index, Key, ObjectMeta, Resource, raw_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::compressed::{Compressed, Erased};
use super::quota::{Charge, Quota};
use super::trim;
use crate::client::redact;
use crate::fields::{Applied, managers};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Decoding an object takes several times its weight for a moment, so those above this are decoded one at a time.
const LARGE_WEIGHT: usize = 2 << 20;
/// About what an index takes, with its place in the store's register.
const INDEX_BYTES: usize = 200;

/// For compressed objects. Few take more than 64 KiB, and only what they take beyond that is counted.
static STORED: LazyLock<Quota> = LazyLock::new(|| Quota::new(64 << 10, 48 << 20, 96 << 20));
/// For the contents of Secrets and ConfigMaps. A kubeconfig or a certificate authority is too small to count.
static CONTENTS: LazyLock<Quota> = LazyLock::new(|| Quota::new(16 << 10, 8 << 20, 16 << 20));

/// How the objects of one kind are fetched and held.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub id: TypeId,
    pub is_metadata_only: bool,
    pub is_whole: bool,
    pub is_namespaced: bool,
    pub caching: Caching,
    parse: fn(&str) -> serde_json::Result<Value>,
    /// Says why the object does not decode.
    check: fn(&Compressed) -> Result<(), String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MetadataOnly {
    pub metadata: ObjectMeta,
}

impl Shape {
    /// As the kind declares it.
    pub(crate) fn of<K: Resource>() -> Self {
        if K::CACHING.keeps_unknown_fields {
            Self::whole::<K>().declared_by::<K>()
        } else {
            Self::known_fields::<K>()
        }
    }

    /// Only the fields that `K` has. A change to any other triggers nothing.
    pub(crate) fn known_fields<K: Resource>() -> Self {
        Self::fields_of::<K>().declared_by::<K>()
    }

    pub(crate) fn metadata() -> Self {
        Self { is_metadata_only: true, ..Self::fields_of::<MetadataOnly>() }
    }

    /// The whole object, as JSON.
    pub(crate) fn untyped() -> Self {
        Self { check: |_| Ok(()), ..Self::whole::<Value>() }
    }

    fn whole<T: DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            id: TypeId::of::<T>(),
            is_metadata_only: false,
            is_whole: true,
            is_namespaced: true,
            caching: Caching::WHOLE,
            parse: raw_json::with_applied_fields,
            check: |compressed| compressed.decoded::<T>().map(drop),
        }
    }

    fn fields_of<T: Serialize + DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            is_whole: false,
            parse: |json| serde_json::to_value(serde_json::from_str::<T>(json)?),
            ..Self::whole::<T>()
        }
    }

    fn declared_by<K: Resource>(self) -> Self {
        Self { is_namespaced: K::is_namespaced(), caching: K::CACHING, ..self }
    }

    fn indexes(&self, key: &Key, object: &Value) -> Box<[Arc<Index>]> {
        Index::common(key, object)
            .into_iter()
            .chain((self.caching.indexes)(key, object))
            .map(Arc::new)
            .collect()
    }

    fn parse_within_limit(&self, json: &str, weight: usize) -> Result<Value, String> {
        if self.is_whole && weight > weight::MAX_OBJECT_BYTES {
            return Err(format!("it {}", weight::excess(weight, weight::MAX_OBJECT_BYTES)));
        }
        (self.parse)(json).map_err(|error| redact::without_values(&error.to_string()))
    }
}

/// The part of an object that every API server reply has, whatever is wrong with the rest.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Identity {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub deletion_timestamp: Option<String>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Vec<String>,
}

impl Identity {
    pub(crate) fn of(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            #[serde(default)]
            metadata: Identity,
        }
        Ok(serde_json::from_str::<Object>(json)?.metadata)
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// The resource versions of one kind are integers that grow with every write.
    pub(crate) fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }

    /// Whether a delete leaves the object in place for now.
    pub(crate) fn outlasts_deletion(&self) -> bool {
        !self.finalizers.is_empty() || self.deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0)
    }
}

#[derive(Debug)]
pub struct Undecodable {
    pub metadata: ObjectMeta,
    pub cause: String,
    /// The bytes that it would take, if it is only the cache's quota that has no room for it.
    awaited_room: Option<usize>,
}

/// Why an object is not held.
struct Refusal {
    cause: String,
    awaited_room: Option<usize>,
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self { cause, awaited_room: None }
    }
}

pub(crate) struct Contents {
    pub object: Erased,
    pub weight: usize,
    _charge: Option<Box<Charge>>,
}

pub(crate) struct Entry {
    pub uid: String,
    pub version: u64,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    /// Its status is of an earlier spec, or it has none.
    pub is_edited: bool,
    pub held: Result<Compressed, Arc<Undecodable>>,
    /// The whole of an object whose metadata alone is watched, once someone has fetched this version.
    pub contents: OnceLock<Box<Contents>>,
    /// Counts a large object towards [`STORED`].
    pub _charge: Option<Box<Charge>>,
    pub indexes: Box<[Arc<Index>]>,
    pub applied: parking_lot::Mutex<Box<[Applied]>>,
    pub has_lost_managers: bool,
    /// The API versions that its `managedFields` name, besides its own.
    pub other_versions: Box<[String]>,
    /// If taking the obsolete ones out has failed: when to try again, in seconds since the Unix epoch.
    pub next_repair: AtomicI64,
    /// Changes when anything that is held changes, and when the field managers need repair.
    pub digest: u64,
    /// Changes when anything that an apply can declare does.
    pub content: u64,
    /// See `Caching::spec_fingerprint`.
    pub spec_fingerprint: u64,
    /// See `Caching::topology_fingerprint`. This also changes when the field managers need repair.
    pub topology_fingerprint: u64,
}

impl Entry {
    pub(crate) fn decode(shape: &Shape, json: &str) -> serde_json::Result<(Key, Self)> {
        Ok(Self::decode_known(shape, &Identity::of(json)?, json))
    }

    pub(crate) fn decode_known(shape: &Shape, identity: &Identity, json: &str) -> (Key, Self) {
        static DECODING_LARGE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let json = &*(shape.caching.trim)(json);
        let weight = weight::of_json(json);
        let decode = || {
            let object = shape.parse_within_limit(json, weight).map_err(Refusal::from);
            let entry = object.and_then(|object| Self::of(shape, identity, object));
            (identity.key(), entry.unwrap_or_else(|cause| Self::undecodable(shape, identity, json, cause)))
        };
        if weight <= LARGE_WEIGHT {
            return decode();
        }
        capstan_limits::blocking(|| {
            let _alone = DECODING_LARGE.lock();
            decode()
        })
    }

    fn of(shape: &Shape, identity: &Identity, mut object: Value) -> Result<Self, Refusal> {
        let has_lost_managers = managers::are_lost(&object);
        let managed_fields = remove(&mut object, "/metadata", "managedFields");
        // Knowing nothing sends the next apply the way that repairs them.
        let applied = if has_lost_managers { Vec::new() } else { Applied::all(&managed_fields, &object) };
        remove(&mut object, "/metadata/annotations", LAST_APPLIED);
        remove(&mut object, "/metadata/annotations", annotation::APPLIED);
        if shape.is_metadata_only {
            trim::drop_foreign_labels_and_annotations(&mut object);
        }

        // What is inside an object that is held as metadata alone may have changed with any version.
        remove(&mut object, "/metadata", "resourceVersion");
        let whole =
            if shape.is_metadata_only { identity.version() } else { digest(&(&object, has_lost_managers)) };
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.insert("resourceVersion".to_owned(), identity.resource_version.as_str().into());
        }

        let compressed = Compressed::new(&object, digest(&(shape.id, &object["kind"])));
        let indexes = shape.indexes(&identity.key(), &object);
        let keys: usize = applied.iter().map(Applied::stored_bytes).sum();
        let bytes = compressed.stored_bytes() + indexes.len() * INDEX_BYTES + keys;
        // The kinds that are cut down are Secrets' metadata, CRDs, and a workload cluster's, which has a limit of its own.
        let bytes = if shape.is_whole { bytes } else { 0 };
        let charge = STORED.charge(&identity.namespace, &identity.uid, bytes).map_err(|limit| Refusal {
            cause: format!("it would take the cache past its limit for large objects, which is {limit}"),
            awaited_room: Some(bytes),
        })?;
        (shape.check)(&compressed)?;
        Ok(Self {
            version: identity.version(),
            generation: identity.generation,
            is_deleting: identity.deletion_timestamp.is_some(),
            is_edited: identity.generation != object["status"]["observedGeneration"].as_i64(),
            uid: identity.uid.clone(),
            contents: OnceLock::new(),
            _charge: charge,
            indexes,
            applied: applied.into_boxed_slice().into(),
            has_lost_managers,
            other_versions: managers::other_versions(&managed_fields, &object),
            next_repair: AtomicI64::new(0),
            digest: whole,
            content: if identity.generation.is_some() {
                fingerprint::of_applied_fields(&object)
            } else {
                whole
            },
            spec_fingerprint: (shape.caching.spec_fingerprint)(&object),
            topology_fingerprint: (shape.caching.topology_fingerprint)
                .map_or(whole, |of| of(&object) ^ u64::from(has_lost_managers)),
            held: Ok(compressed),
        })
    }

    /// Nothing is known of what has changed, so each version wakes all of its readers.
    fn undecodable(shape: &Shape, identity: &Identity, json: &str, refusal: Refusal) -> Self {
        let Refusal { cause, awaited_room } = refusal;
        let (skeleton, version) =
            (trim::skeleton(json, shape.caching.indexed_spec_fields), identity.version());
        let metadata = ObjectMeta::deserialize(&skeleton["metadata"])
            .unwrap_or_else(|_| ObjectMeta { name: Some(identity.name.clone()), ..ObjectMeta::default() });
        Self {
            version,
            generation: identity.generation,
            is_deleting: identity.deletion_timestamp.is_some(),
            is_edited: false,
            uid: identity.uid.clone(),
            contents: OnceLock::new(),
            _charge: None,
            indexes: shape.indexes(&identity.key(), &skeleton),
            applied: parking_lot::Mutex::default(),
            has_lost_managers: false,
            other_versions: Box::default(),
            next_repair: AtomicI64::new(0),
            digest: version,
            content: version,
            spec_fingerprint: version,
            topology_fingerprint: version,
            held: Err(Arc::new(Undecodable { metadata, cause, awaited_room })),
        }
    }

    /// Whether the quota has refused it. The same version may then be read again.
    pub(crate) fn awaits_room(&self) -> bool {
        self.held.as_ref().is_err_and(|broken| broken.awaited_room.is_some())
    }

    pub(crate) fn would_fit_now(&self, namespace: &str) -> bool {
        let bytes = self.held.as_ref().err().and_then(|broken| broken.awaited_room);
        bytes.is_some_and(|bytes| STORED.charge(namespace, &self.uid, bytes).is_ok())
    }

    /// The memory that a decoded copy takes.
    pub(crate) fn weight(&self) -> usize {
        self.held.as_ref().map_or(0, |compressed| compressed.weight)
    }

    /// About what the entry itself takes.
    pub(crate) fn stored_bytes(&self) -> usize {
        let held = match &self.held {
            Ok(compressed) => compressed.stored_bytes(),
            Err(broken) => weight::of_value(&serde_json::json!(broken.metadata)),
        };
        size_of::<Self>() + held + self.indexes.len() * INDEX_BYTES
    }

    /// Contents that would take the cache past its limit are not kept, and so are fetched for each reader.
    pub(crate) fn keep_contents(&self, namespace: &str, object: Erased, weight: usize) {
        if let Ok(charge) = CONTENTS.charge(namespace, &self.uid, weight) {
            _ = self.contents.set(Box::new(Contents { object, weight, _charge: charge }));
        }
    }

    /// `None` if it does not decode.
    pub(crate) fn typed<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.held.as_ref().ok()?.decoded().ok()
    }

    pub(crate) fn applied_by(&self, manager: &str) -> Option<Applied> {
        let manager = digest(&manager);
        self.applied.lock().iter().find(|applied| applied.manager == manager).cloned()
    }
}

fn remove(object: &mut Value, parent: &str, name: &str) -> Value {
    object
        .pointer_mut(parent)
        .and_then(Value::as_object_mut)
        .and_then(|map| map.remove(name))
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use capstan_meta::names::label;
    use serde_json::json;

    use super::*;

    fn decode(namespace: &str, uid: usize, mut object: Value) -> Entry {
        json_patch::merge(
            &mut object,
            &json!({"metadata": {"namespace": namespace, "name": "a", "uid": uid.to_string()}}),
        );
        Entry::decode(&Shape::untyped(), &object.to_string()).unwrap().1
    }

    #[test]
    fn an_object_that_is_too_large_keeps_little_and_is_still_found_by_its_cluster_and_its_controller() {
        let mut labels = BTreeMap::from_iter((0..500).map(|number| (format!("a{number}"), "")));
        labels.insert(label::CLUSTER_NAME.to_owned(), "demo");
        let owners = Vec::from_iter((0..500).map(|number| {
            json!({"apiVersion": "v1", "kind": "A", "name": "a", "uid": number.to_string(), "controller": number == 499})
        }));
        let metadata =
            json!({"labels": labels, "annotations": {"a": "a".repeat(200_000)}, "ownerReferences": owners});
        let entry = decode("large", 0, json!({"metadata": metadata, "spec": vec![json!({"a": 1}); 30_000]}));

        assert!(entry.held.as_ref().err().unwrap().cause.ends_with("the limit is 16 MiB"));
        assert!(entry.stored_bytes() < 100_000);
        for index in [Index::cluster(Key::new("large", "demo")), Index::owner("499".to_owned())] {
            assert!(entry.indexes.contains(&Arc::new(index)));
        }
    }

    #[test]
    fn an_object_that_the_quota_refused_is_known_to_fit_once_another_has_gone() {
        let filler = STORED.charge("crowded", "filler", 48 << 20).unwrap();
        let noise = Vec::from_iter((0..20_000).map(|_| rand::random::<u64>()));
        let entry = decode("crowded", 0, json!({"spec": noise}));
        assert!(entry.awaits_room() && !entry.would_fit_now("crowded"));
        drop(filler);
        assert!(entry.would_fit_now("crowded"));
    }

    #[test]
    fn contents_past_the_limit_of_their_namespace_are_not_kept() {
        let keep = |namespace: &str, uid: usize| {
            let entry = decode(namespace, uid, json!({}));
            entry.keep_contents(namespace, Arc::new(()), 1 << 20);
            entry
        };
        let entries = Vec::from_iter((0..20).map(|uid| keep("full", uid)));
        assert_eq!(entries.iter().filter(|entry| entry.contents.get().is_some()).count(), 8);
        assert!(keep("other", 0).contents.get().is_some());
    }
}
