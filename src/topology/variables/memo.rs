//! Keeps what is slow to compile, since every pass over every Cluster of a class asks for the same texts.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

const MAX_BYTES: usize = 8 << 20;
/// For the map, and for an error's message.
const BYTES_PER_ENTRY: usize = 512;

pub(super) type Compiled<T> = Result<Arc<T>, String>;

pub(super) struct Memo<T>(Mutex<Entries<T>>);

struct Entries<T> {
    by_text: BTreeMap<String, Compiled<T>>,
    bytes: usize,
}

impl<T> Memo<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Entries { by_text: BTreeMap::new(), bytes: 0 }))
    }

    /// `compile` also gives the bytes that its result takes in memory.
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
