//! What the cache keeps of one object, and how a kind's JSON is cut down to it.

use std::any::TypeId;
use std::sync::{Arc, OnceLock};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::applied::Applied;
use super::digests::{content, gist, outline};
use super::index::Index;
use super::packed::{Erased, Packed};
use super::wake::digest;
use super::writer::managers;
use crate::api::names::annotation;
use crate::api::{Key, ObjectMeta};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// How the objects of one kind are fetched and held.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub id: TypeId,
    pub is_metadata_only: bool,
    pub is_whole: bool,
    pub page_size: u32,
    parse: fn(&str) -> serde_json::Result<Value>,
    /// Says why the object does not decode.
    check: fn(&Packed) -> Result<(), String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct MetadataOnly {
    pub metadata: ObjectMeta,
}

impl Shape {
    /// The whole object, as a Rust type.
    pub(super) fn typed<T: Serialize + DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            id: TypeId::of::<T>(),
            is_metadata_only: false,
            is_whole: true,
            page_size: 250,
            parse: crate::api::wire::with_applied_fields,
            check: |packed| packed.decoded::<T>().map(drop),
        }
    }

    /// Only the fields that `T` has. A change to any other wakes nobody.
    pub(super) fn lean<T: Serialize + DeserializeOwned + Send + Sync + 'static>() -> Self {
        Self {
            is_whole: false,
            parse: |json| serde_json::to_value(serde_json::from_str::<T>(json)?),
            ..Self::typed::<T>()
        }
    }

    pub(super) fn metadata() -> Self {
        Self { is_metadata_only: true, ..Self::lean::<MetadataOnly>() }
    }

    /// The whole object, as JSON.
    pub(super) fn untyped() -> Self {
        Self { check: |_| Ok(()), ..Self::typed::<Value>() }
    }

    fn hold(&self, object: &Value) -> Result<Packed, String> {
        let packed = Packed::new(object, digest(&(self.id, &object["kind"])));
        (self.check)(&packed).map(|()| packed)
    }
}

/// The part of an object that every API server reply has, whatever is wrong with the rest.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Identity {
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
    pub(super) fn of(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            #[serde(default)]
            metadata: Identity,
        }
        Ok(serde_json::from_str::<Object>(json)?.metadata)
    }

    pub(super) fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// The resource versions of one kind are integers that grow with every write.
    pub(super) fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }

    /// Whether a delete leaves the object in place for now.
    pub(super) fn outlasts_deletion(&self) -> bool {
        !self.finalizers.is_empty() || self.deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0)
    }
}

#[derive(Debug)]
pub struct Undecodable {
    pub metadata: ObjectMeta,
    pub cause: String,
}

pub(super) struct Entry {
    pub uid: String,
    pub version: u64,
    pub generation: Option<i64>,
    pub is_deleting: bool,
    /// Its status is of an earlier spec, or it has none.
    pub is_edited: bool,
    pub held: Result<Packed, Arc<Undecodable>>,
    /// The whole of an object whose metadata alone is watched, once someone has fetched this version.
    pub contents: OnceLock<Erased>,
    pub indexes: Box<[Arc<Index>]>,
    pub applied: parking_lot::Mutex<Box<[Applied]>>,
    pub has_lost_managers: bool,
    /// Changes when anything that is held changes, and when the field managers need repair.
    pub digest: u64,
    /// Changes when anything that an apply can declare does.
    pub content: u64,
    /// Changes when the outline does: see `View::outline`.
    pub outline: u64,
    /// Changes when the gist does, and when the field managers need repair.
    pub gist: u64,
}

impl Entry {
    pub(super) fn decode(shape: &Shape, json: &str) -> serde_json::Result<(Key, Self)> {
        Ok(Self::decode_known(shape, &Identity::of(json)?, json))
    }

    pub(super) fn decode_known(shape: &Shape, identity: &Identity, json: &str) -> (Key, Self) {
        let key = identity.key();
        let (mut object, unparsed) = match (shape.parse)(json) {
            Ok(object) => (object, None),
            Err(error) => (Value::Null, Some(error.to_string())),
        };
        let has_lost_managers = managers::are_lost(&object);
        let managed_fields = remove(&mut object, "/metadata", "managedFields");
        // Knowing nothing sends the next apply the way that repairs them.
        let applied = if has_lost_managers { Vec::new() } else { Applied::all(&managed_fields, &object) };
        remove(&mut object, "/metadata/annotations", LAST_APPLIED);
        remove(&mut object, "/metadata/annotations", annotation::APPLIED);

        // What is inside an object that is held as metadata alone may have changed with any version.
        remove(&mut object, "/metadata", "resourceVersion");
        let digest =
            if shape.is_metadata_only { identity.version() } else { digest(&(&object, has_lost_managers)) };
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.insert("resourceVersion".to_owned(), identity.resource_version.as_str().into());
        }

        let entry = Self {
            version: identity.version(),
            generation: identity.generation,
            is_deleting: identity.deletion_timestamp.is_some(),
            is_edited: identity.generation != object["status"]["observedGeneration"].as_i64(),
            uid: identity.uid.clone(),
            contents: OnceLock::new(),
            indexes: Index::all(&key, &object),
            applied: applied.into_boxed_slice().into(),
            has_lost_managers,
            digest,
            content: if identity.generation.is_some() { content(&object) } else { digest },
            outline: outline(&object),
            gist: gist(&object).map_or(digest, |gist| gist ^ u64::from(has_lost_managers)),
            held: unparsed.map_or_else(|| shape.hold(&object), Err).map_err(|cause| {
                let named = || ObjectMeta { name: Some(key.name.clone()), ..ObjectMeta::default() };
                let metadata =
                    serde_json::from_str::<MetadataOnly>(json).map_or_else(|_| named(), |only| only.metadata);
                Arc::new(Undecodable { metadata, cause })
            }),
        };
        (key, entry)
    }

    /// `None` if it does not decode.
    pub(super) fn typed<T: DeserializeOwned + Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.held.as_ref().ok()?.decoded().ok()
    }

    pub(super) fn applied_by(&self, manager: &str) -> Option<Applied> {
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
