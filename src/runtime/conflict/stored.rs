//! The contested fields that could replace Machines, kept in an annotation of the reconciled object. Without it, each
//! new process would write those fields again, and each write could replace Machines.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::WriteTarget;
use crate::fields::Path;

const MAX_ENTRIES: usize = 256;

/// `FIELD:VALUE`, as two digests that are the same in every release and after a move.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StoredConflict(String);

impl StoredConflict {
    pub(crate) fn new(target: &WriteTarget, path: &Path, intent: &Value) -> Self {
        let short = |mut value: Value| {
            value.sort_all_objects();
            data_encoding::HEXLOWER.encode(&digest(&SHA256, value.to_string().as_bytes()).as_ref()[..6])
        };
        let field = json!([target.kind.name, target.key.name, path.to_string()]);
        Self(format!("{}:{}", short(field), short(path.get(intent).clone())))
    }

    fn field(&self) -> Option<&str> {
        self.0.split(':').next()
    }
}

/// The entries, each with its expiry time.
#[derive(Default)]
pub(crate) struct StoredConflicts(BTreeMap<StoredConflict, Instant>);

impl StoredConflicts {
    /// Adds the entries of the annotation. An expired entry is remembered until it has been removed from the
    /// annotation, so that it is not mistaken for a new one.
    pub(crate) fn load(&mut self, annotation: &str, lifetime: Duration) {
        let stored = annotation.split(',').filter(|text| !text.is_empty()).take(MAX_ENTRIES);
        let (stored, now): (Vec<StoredConflict>, Instant) =
            (stored.map(|text| StoredConflict(text.to_owned())).collect(), Instant::now());
        self.0.retain(|entry, expires| now < *expires || stored.contains(entry));
        for entry in stored {
            self.0.entry(entry).or_insert(now + lifetime);
        }
    }

    pub(crate) fn contains(&self, entry: &StoredConflict) -> bool {
        self.0.get(entry).is_some_and(|expires| Instant::now() < *expires)
    }

    pub(crate) fn keep(&mut self, entry: &StoredConflict, lifetime: Duration) {
        self.0.insert(entry.clone(), Instant::now() + lifetime);
    }

    /// Expires the entry of this field, whatever its value.
    pub(crate) fn expire(&mut self, entry: &StoredConflict) {
        for (_, expires) in self.0.iter_mut().filter(|(known, _)| known.field() == entry.field()) {
            *expires = Instant::now();
        }
    }

    pub(crate) fn to_annotation(&self) -> Option<String> {
        let kept = self.0.keys().filter(|entry| self.contains(entry)).take(MAX_ENTRIES);
        let kept: Vec<&str> = kept.map(|entry| entry.0.as_str()).collect();
        (!kept.is_empty()).then(|| kept.join(","))
    }
}
