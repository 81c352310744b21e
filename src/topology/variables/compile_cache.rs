//! A process-wide cache of compiled regular expressions and CEL programs. They are slow to compile, and every reconcile
//! of every Cluster of a class needs the same ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

/// The whole cache is emptied when it would exceed this size.
const MAX_BYTES: usize = 8 << 20;
/// An allowance for the map's own memory and for an error message.
const BYTES_PER_ENTRY: usize = 512;

pub(super) type Compiled<T> = Result<Arc<T>, String>;

pub(super) struct CompileCache<T>(Mutex<Entries<T>>);

struct Entries<T> {
    by_text: BTreeMap<String, Compiled<T>>,
    bytes: usize,
}

impl<T> CompileCache<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Entries { by_text: BTreeMap::new(), bytes: 0 }))
    }

    /// The cached result for `text`, or else that of `compile`, which also returns the result's size in bytes.
    pub(super) fn get(
        &self,
        text: &str,
        compile: impl FnOnce() -> Result<(T, usize), String>,
    ) -> Compiled<T> {
        if let Some(known) = self.0.lock().by_text.get(text) {
            return known.clone();
        }
        let (compiled, bytes) = match compile() {
            Ok((compiled, bytes)) => (Ok(Arc::new(compiled)), bytes),
            Err(problem) => (Err(problem), 0),
        };
        let (mut entries, bytes) = (self.0.lock(), BYTES_PER_ENTRY + text.len() + bytes);
        if entries.bytes + bytes > MAX_BYTES {
            *entries = Entries { by_text: BTreeMap::new(), bytes: 0 };
        }
        entries.bytes += bytes;
        entries.by_text.insert(text.to_owned(), compiled.clone());
        compiled
    }
}
