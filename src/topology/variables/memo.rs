//! Keeps what is slow to compile, since every pass over every Cluster of a class asks for the same texts.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

const MAX_ENTRIES: usize = 256;

type Compiled<T> = Result<Arc<T>, String>;

pub(super) struct Memo<T>(Mutex<BTreeMap<String, Compiled<T>>>);

impl<T> Memo<T> {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub(super) fn get(&self, text: &str, compile: impl FnOnce() -> Result<T, String>) -> Compiled<T> {
        if let Some(known) = self.0.lock().get(text) {
            return known.clone();
        }
        let compiled = compile().map(Arc::new);
        let mut entries = self.0.lock();
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(text.to_owned(), compiled.clone());
        compiled
    }
}
