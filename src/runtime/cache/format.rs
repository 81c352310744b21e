//! Which part of a kind's objects the cache fetches and keeps: all fields, those of a Rust type, or only the metadata.

use std::any::TypeId;
use std::sync::Arc;

use capstan_limits::weight;
use capstan_meta::caching::Caching;
use capstan_meta::{Index, Key, ObjectMeta, Resource, raw_json};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::compressed::Compressed;
use crate::client::{JSON, METADATA, redact};

/// How the objects of one kind are fetched and stored.
#[derive(Clone, Copy)]
pub(crate) struct EntryFormat {
    /// The Rust type that the objects are decoded as.
    pub id: TypeId,
    pub is_metadata_only: bool,
    /// Whether every field is kept, and not only those that the Rust type has.
    pub is_whole: bool,
    pub is_namespaced: bool,
    pub caching: Caching,
    parse: fn(&str) -> serde_json::Result<Value>,
    /// Checks that the object decodes as the Rust type.
    pub(super) check: fn(&Compressed) -> Result<(), String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct MetadataOnly {
    pub metadata: ObjectMeta,
}

impl EntryFormat {
    /// The format that the kind declares in its `Caching`.
    pub(crate) fn of<K: Resource>() -> Self {
        if K::CACHING.keeps_unknown_fields {
            Self::whole::<K>().declared_by::<K>()
        } else {
            Self::known_fields::<K>()
        }
    }

    /// Keeps only the fields that `K` has. A change to any other triggers nothing.
    pub(crate) fn known_fields<K: Resource>() -> Self {
        Self::fields_of::<K>().declared_by::<K>()
    }

    pub(crate) fn metadata() -> Self {
        Self { is_metadata_only: true, ..Self::fields_of::<MetadataOnly>() }
    }

    /// The `Accept` header of a watch.
    pub(super) fn accept(&self) -> &'static str {
        if self.is_metadata_only { METADATA } else { JSON }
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

    pub(super) fn indexes(&self, key: &Key, object: &Value) -> Box<[Arc<Index>]> {
        Index::common(key, object)
            .into_iter()
            .chain((self.caching.indexes)(key, object))
            .map(Arc::new)
            .collect()
    }

    pub(super) fn parse_within_limit(&self, json: &str, weight: usize) -> Result<Value, String> {
        if self.is_whole && weight > weight::MAX_OBJECT_BYTES {
            return Err(format!("it {}", weight::excess(weight, weight::MAX_OBJECT_BYTES)));
        }
        (self.parse)(json).map_err(|error| redact::without_values(&error.to_string()))
    }
}
