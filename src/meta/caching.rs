//! How the cache treats the objects of one kind. Each kind declares this as `Resource::CACHING`.

use std::borrow::Cow;

use serde_json::Value;

use crate::{Index, Key, fingerprint};

#[derive(Clone, Copy)]
pub struct Caching {
    /// If false, the cache keeps only the fields that the Rust type has, and a change to any other triggers nothing.
    pub keeps_unknown_fields: bool,
    /// How many objects one page of a list asks for.
    pub page_size: u32,
    /// Shortens an object's JSON before it is decoded.
    pub trim: fn(&str) -> Cow<'_, str>,
    /// The kind's own indexes. Every object is also indexed by its cluster and by its owners.
    pub indexes: fn(&Key, &Value) -> Vec<Index>,
    /// The string fields of the spec that `indexes` reads. The cache keeps them even if the object does not decode.
    pub indexed_spec_fields: &'static [&'static str],
    /// Hashes the fields that the object's children depend on: see `View::get_parent`.
    pub spec_fingerprint: fn(&Value) -> u64,
    /// Hashes the fields that the topology controller depends on. With `None`, the whole object counts.
    pub topology_fingerprint: Option<fn(&Value) -> u64>,
}

impl Caching {
    pub const WHOLE: Self = Self {
        keeps_unknown_fields: true,
        page_size: 250,
        trim: |json| Cow::Borrowed(json),
        indexes: |_, _| Vec::new(),
        indexed_spec_fields: &[],
        spec_fingerprint: fingerprint::of_spec,
        topology_fingerprint: None,
    };

    pub const KNOWN_FIELDS: Self = Self { keeps_unknown_fields: false, ..Self::WHOLE };
}
