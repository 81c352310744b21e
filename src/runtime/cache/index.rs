//! Finds the keys of the objects that have an index value.

use std::collections::BTreeSet;
use std::sync::Arc;

use capstan_meta::{Index, Key};

/// Maps index values to keys. It is one ordered set of pairs, because most values have one key, and a set for each
/// value would take far more memory.
#[derive(Default)]
pub(crate) struct IndexMap(BTreeSet<(Arc<Index>, Arc<Key>)>);

impl IndexMap {
    /// The keys that have this index value, in order.
    pub(crate) fn keys(&self, index: &Index) -> impl Iterator<Item = &Key> {
        self.under(Arc::new(index.clone())).map(|(_, key)| &**key)
    }

    /// Also replaces `index` with an equal value that is in the map already, so that the two share one allocation.
    pub(crate) fn add(&mut self, index: &mut Arc<Index>, key: &Arc<Key>) {
        if let Some((existing, _)) = self.under(index.clone()).next() {
            index.clone_from(existing);
        }
        self.0.insert((index.clone(), key.clone()));
    }

    pub(crate) fn remove(&mut self, index: &Arc<Index>, key: &Arc<Key>) {
        self.0.remove(&(index.clone(), key.clone()));
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn under(&self, index: Arc<Index>) -> impl Iterator<Item = &(Arc<Index>, Arc<Key>)> {
        self.0
            .range((index.clone(), Arc::new(Key::new("", "")))..)
            .take_while(move |(existing, _)| *existing == index)
    }
}
