//! Finds the keys of the objects that have an index value.

use std::collections::BTreeSet;
use std::sync::Arc;

use capstan_meta::{Index, Key};

/// Which keys are under which index. One ordered set, since most indexes have one key, and a set each would dwarf it.
#[derive(Default)]
pub(crate) struct Register(BTreeSet<(Arc<Index>, Arc<Key>)>);

impl Register {
    /// In order.
    pub(crate) fn keys(&self, index: &Index) -> impl Iterator<Item = &Key> {
        self.under(Arc::new(index.clone())).map(|(_, key)| &**key)
    }

    /// Swaps `index` for an equal one that is held already, so that the two share their text.
    pub(crate) fn add(&mut self, index: &mut Arc<Index>, key: &Arc<Key>) {
        if let Some((held, _)) = self.under(index.clone()).next() {
            index.clone_from(held);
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
            .take_while(move |(held, _)| *held == index)
    }
}
