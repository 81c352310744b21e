//! What the cache keeps of one object, and how that is derived from the object's JSON.

use std::sync::atomic::AtomicI64;
use std::sync::{Arc, LazyLock, OnceLock};

use capstan_limits::weight;
use capstan_meta::fingerprint::{self, digest};
use capstan_meta::names::annotation;
use capstan_meta::{Index, Key, ObjectMeta};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::compressed::{Compressed, Erased};
use super::format::EntryFormat;
use super::header::ObjectHeader;
use super::quota::{Charge, Quota};
use super::trim;
use crate::fields::{Applied, managers};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// Decoding an object takes several times its weight for a moment, so objects above this weight are decoded one at a
/// time.
const LARGE_WEIGHT: usize = 2 << 20;
/// The approximate memory of one index value, including its entry in the store's index map.
const INDEX_BYTES: usize = 200;

/// The quota for compressed objects. Few take more than 64 KiB, and only what they take beyond that is counted.
static OBJECT_QUOTA: LazyLock<Quota> = LazyLock::new(|| Quota::new(64 << 10, 48 << 20, 96 << 20));
/// The quota for the contents of Secrets and ConfigMaps. A kubeconfig or a certificate authority is too small to count.
static CONTENTS_QUOTA: LazyLock<Quota> = LazyLock::new(|| Quota::new(16 << 10, 8 << 20, 16 << 20));

/// Stands for an object that exists, but that does not decode or is too large to cache.
#[derive(Debug)]
pub struct Undecodable {
    pub metadata: ObjectMeta,
    pub cause: String,
    /// The bytes that the object would take, if the cache's quota is the only reason why it is not stored.
    refused_bytes: Option<usize>,
}

/// Why an object is not stored.
struct NotStored {
    cause: String,
    refused_bytes: Option<usize>,
}

impl From<String> for NotStored {
    fn from(cause: String) -> Self {
        Self { cause, refused_bytes: None }
    }
}

/// A whole Secret or ConfigMap, decoded.
pub(crate) struct FetchedContents {
    pub object: Erased,
    pub weight: usize,
    _charge: Option<Box<Charge>>,
}

/// One version of one object in the cache.
pub(crate) struct Entry {
    pub uid: String,
    pub version: u64,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    /// True if `status.observedGeneration` is not the object's generation.
    pub is_edited: bool,
    pub stored: Result<Compressed, Arc<Undecodable>>,
    /// The whole of an object of which only the metadata is watched. It is set once a reconcile has fetched this
    /// version.
    pub contents: OnceLock<Box<FetchedContents>>,
    /// Counts a large object towards [`OBJECT_QUOTA`].
    pub _charge: Option<Box<Charge>>,
    pub indexes: Box<[Arc<Index>]>,
    /// What each field manager has applied.
    pub applied: parking_lot::Mutex<Box<[Applied]>>,
    /// Whether the API server has erased the object's `managedFields`. See [`managers`].
    pub has_lost_managers: bool,
    /// The API versions that the object's `managedFields` name, besides the version that it was read at.
    pub other_versions: Box<[String]>,
    /// The earliest time for the next repair of `managedFields` after a failed one, in seconds since the Unix epoch.
    pub next_repair: AtomicI64,
    /// Changes when any stored field changes, and when the field managers need repair.
    pub digest: u64,
    /// Changes when any field that a server-side apply can set changes.
    pub applied_fingerprint: u64,
    /// See `Caching::spec_fingerprint`.
    pub spec_fingerprint: u64,
    /// See `Caching::topology_fingerprint`. This also changes when the field managers need repair.
    pub topology_fingerprint: u64,
}

impl Entry {
    #[cfg(test)]
    pub(crate) fn decode(format: &EntryFormat, json: &str) -> serde_json::Result<(Key, Self)> {
        Ok(Self::decode_with_header(format, &ObjectHeader::of(json)?, json))
    }

    pub(crate) fn decode_with_header(format: &EntryFormat, header: &ObjectHeader, json: &str) -> (Key, Self) {
        static DECODING_LARGE: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let json = &*(format.caching.trim)(json);
        let weight = weight::of_json(json);
        let decode = || {
            let object = format.parse_within_limit(json, weight).map_err(NotStored::from);
            let entry = object.and_then(|object| Self::of(format, header, object));
            (header.key(), entry.unwrap_or_else(|cause| Self::undecodable(format, header, json, cause)))
        };
        if weight <= LARGE_WEIGHT {
            return decode();
        }
        capstan_limits::blocking(|| {
            let _alone = DECODING_LARGE.lock();
            decode()
        })
    }

    fn of(format: &EntryFormat, header: &ObjectHeader, mut object: Value) -> Result<Self, NotStored> {
        let has_lost_managers = managers::are_lost(&object);
        let managed_fields = remove(&mut object, "/metadata", "managedFields");
        // With no record of earlier applies, the next apply reads the live object, and so repairs its `managedFields`.
        let applied = if has_lost_managers { Vec::new() } else { Applied::all(&managed_fields, &object) };
        remove(&mut object, "/metadata/annotations", LAST_APPLIED);
        remove(&mut object, "/metadata/annotations", annotation::APPLIED);
        if format.is_metadata_only {
            trim::drop_foreign_labels_and_annotations(&mut object);
        }

        // If only the metadata is stored, every new resource version may have changed the contents.
        remove(&mut object, "/metadata", "resourceVersion");
        let whole =
            if format.is_metadata_only { header.version() } else { digest(&(&object, has_lost_managers)) };
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.insert("resourceVersion".to_owned(), header.resource_version.as_str().into());
        }

        let compressed = Compressed::new(&object, digest(&(format.id, &object["kind"])));
        let indexes = format.indexes(&header.key(), &object);
        let keys: usize = applied.iter().map(Applied::stored_bytes).sum();
        let bytes = compressed.stored_bytes() + indexes.len() * INDEX_BYTES + keys;
        // The quota leaves out the kinds that are stored in part: the metadata of Secrets and ConfigMaps, CRDs, and the
        // kinds of a workload cluster, which have a limit of their own.
        let bytes = if format.is_whole { bytes } else { 0 };
        let charge =
            OBJECT_QUOTA.charge(&header.namespace, &header.uid, bytes).map_err(|limit| NotStored {
                cause: format!("it would take the cache past its limit for large objects, which is {limit}"),
                refused_bytes: Some(bytes),
            })?;
        (format.check)(&compressed)?;
        Ok(Self {
            version: header.version(),
            generation: header.generation,
            is_deleting: header.deletion_timestamp.is_some(),
            is_edited: header.generation != object["status"]["observedGeneration"].as_i64(),
            uid: header.uid.clone(),
            contents: OnceLock::new(),
            _charge: charge,
            indexes,
            applied: applied.into_boxed_slice().into(),
            has_lost_managers,
            other_versions: managers::other_versions(&managed_fields, &object),
            next_repair: AtomicI64::new(0),
            digest: whole,
            applied_fingerprint: if header.generation.is_some() {
                fingerprint::of_applied_fields(&object)
            } else {
                whole
            },
            spec_fingerprint: (format.caching.spec_fingerprint)(&object),
            topology_fingerprint: (format.caching.topology_fingerprint)
                .map_or(whole, |of| of(&object) ^ u64::from(has_lost_managers)),
            stored: Ok(compressed),
        })
    }

    /// The entry for an object that cannot be stored. It is unknown which fields change, so every version triggers all
    /// readers.
    fn undecodable(format: &EntryFormat, header: &ObjectHeader, json: &str, not_stored: NotStored) -> Self {
        let NotStored { cause, refused_bytes } = not_stored;
        let (skeleton, version) =
            (trim::skeleton(json, format.caching.indexed_spec_fields), header.version());
        let metadata = ObjectMeta::deserialize(&skeleton["metadata"])
            .unwrap_or_else(|_| ObjectMeta { name: Some(header.name.clone()), ..ObjectMeta::default() });
        Self {
            version,
            generation: header.generation,
            is_deleting: header.deletion_timestamp.is_some(),
            is_edited: false,
            uid: header.uid.clone(),
            contents: OnceLock::new(),
            _charge: None,
            indexes: format.indexes(&header.key(), &skeleton),
            applied: parking_lot::Mutex::default(),
            has_lost_managers: false,
            other_versions: Box::default(),
            next_repair: AtomicI64::new(0),
            digest: version,
            applied_fingerprint: version,
            spec_fingerprint: version,
            topology_fingerprint: version,
            stored: Err(Arc::new(Undecodable { metadata, cause, refused_bytes })),
        }
    }

    /// Whether the quota has refused the object. The same version may then be decoded again.
    pub(crate) fn is_over_quota(&self) -> bool {
        self.stored.as_ref().is_err_and(|object| object.refused_bytes.is_some())
    }

    pub(crate) fn would_fit_now(&self, namespace: &str) -> bool {
        let bytes = self.stored.as_ref().err().and_then(|object| object.refused_bytes);
        bytes.is_some_and(|bytes| OBJECT_QUOTA.charge(namespace, &self.uid, bytes).is_ok())
    }

    /// The memory that a decoded copy takes.
    pub(crate) fn weight(&self) -> usize {
        self.stored.as_ref().map_or(0, |compressed| compressed.weight)
    }

    /// The approximate memory that the entry itself takes.
    pub(crate) fn stored_bytes(&self) -> usize {
        let object_bytes = match &self.stored {
            Ok(compressed) => compressed.stored_bytes(),
            Err(object) => weight::of_value(&serde_json::json!(object.metadata)),
        };
        size_of::<Self>() + object_bytes + self.indexes.len() * INDEX_BYTES
    }

    /// Contents that would take the cache past its limit are not kept, and so are fetched for each reader.
    pub(crate) fn keep_contents(&self, namespace: &str, object: Erased, weight: usize) {
        if let Ok(charge) = CONTENTS_QUOTA.charge(namespace, &self.uid, weight) {
            _ = self.contents.set(Box::new(FetchedContents { object, weight, _charge: charge }));
        }
    }

    /// The decoded object, or `None` if it does not decode.
    pub(crate) fn typed<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.stored.as_ref().ok()?.decoded().ok()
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
        Entry::decode(&EntryFormat::untyped(), &object.to_string()).unwrap().1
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

        assert!(entry.stored.as_ref().err().unwrap().cause.ends_with("the limit is 16 MiB"));
        assert!(entry.stored_bytes() < 100_000);
        for index in [Index::cluster(Key::new("large", "demo")), Index::owner("499".to_owned())] {
            assert!(entry.indexes.contains(&Arc::new(index)));
        }
    }

    #[test]
    fn an_object_that_the_quota_refused_is_known_to_fit_once_another_has_gone() {
        let filler = OBJECT_QUOTA.charge("crowded", "filler", 48 << 20).unwrap();
        let noise = Vec::from_iter((0..20_000).map(|_| rand::random::<u64>()));
        let entry = decode("crowded", 0, json!({"spec": noise}));
        assert!(entry.is_over_quota() && !entry.would_fit_now("crowded"));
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
