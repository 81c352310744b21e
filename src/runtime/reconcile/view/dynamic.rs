//! Reads of kinds that have no Rust type, such as those of providers.

use std::sync::Arc;

use capstan_meta::{Index, Key, Kind};
use serde_json::Value;

use super::View;
use crate::cache::{Entry, EntryFormat, Topic};
use crate::wait::Wait;

impl View {
    /// An object of a kind that has no Rust type.
    pub async fn get_dynamic(&self, kind: &Kind, key: &Key) -> Result<Option<DynamicObject>, Wait> {
        let store = self.open(kind, EntryFormat::untyped(), Topic::Object(key)).await?;
        Ok(store.get(key).map(|entry| self.dynamic(kind, key.clone(), entry)))
    }

    /// [`Self::find`], for a kind that has no Rust type.
    pub async fn find_dynamic(&self, kind: &Kind, index: Index) -> Result<Vec<DynamicObject>, Wait> {
        let store = self.open(kind, EntryFormat::untyped(), Topic::Index(&index)).await?;
        Ok(store.find(&index).into_iter().map(|(key, entry)| self.dynamic(kind, key, entry)).collect())
    }

    fn dynamic(&self, kind: &Kind, key: Key, entry: Arc<Entry>) -> DynamicObject {
        self.note_other_versions(kind, &key, &entry);
        DynamicObject { key, entry }
    }
}

/// A cached object of a kind that has no Rust type. It is not decoded until it is read.
pub struct DynamicObject {
    pub key: Key,
    entry: Arc<Entry>,
}

impl DynamicObject {
    /// The memory that [`Self::read`] takes. The caller counts that towards the reconcile's limit.
    pub fn weight(&self) -> usize {
        self.entry.weight()
    }

    /// Makes a new copy. The error says why the object cannot be read.
    pub fn read(&self) -> Result<Value, String> {
        self.entry.stored.as_ref().map_err(|unreadable| unreadable.cause.clone())?.read()
    }
}
