//! A semaphore of which no namespace can take more than its share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Slots {
    all: Arc<Semaphore>,
    per_namespace: usize,
    /// A namespace's semaphore lives for as long as a slot of it is taken or awaited.
    namespaces: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// Taken slots. Dropping this frees them.
pub struct Slot {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Slots {
    pub fn new(total: usize, per_namespace: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(total)), per_namespace, namespaces: Mutex::default() }
    }

    /// Waits for the namespace's share first, so that one namespace's backlog stays out of the queue that all
    /// namespaces use.
    pub async fn take(&self, namespace: &str, count: usize) -> Slot {
        let count = self.at_most_a_share(count);
        let own = self.semaphore_of(namespace).acquire_many_owned(count).await.ok();
        Slot { _permits: [own, self.all.clone().acquire_many_owned(count).await.ok()] }
    }

    pub fn try_take(&self, namespace: &str, count: usize) -> Option<Slot> {
        let count = self.at_most_a_share(count);
        let own = self.semaphore_of(namespace).try_acquire_many_owned(count).ok()?;
        let common = self.all.clone().try_acquire_many_owned(count).ok()?;
        Some(Slot { _permits: [Some(own), Some(common)] })
    }

    /// A request for more than a namespace's share would wait for ever.
    fn at_most_a_share(&self, count: usize) -> u32 {
        u32::try_from(count.min(self.per_namespace)).unwrap_or(u32::MAX)
    }

    fn semaphore_of(&self, namespace: &str) -> Arc<Semaphore> {
        let mut namespaces = self.namespaces.lock();
        if let Some(known) = namespaces.get(namespace).and_then(Weak::upgrade) {
            return known;
        }
        namespaces.retain(|_, semaphore| semaphore.strong_count() > 0);
        let new = Arc::new(Semaphore::new(self.per_namespace));
        namespaces.insert(namespace.to_owned(), Arc::downgrade(&new));
        new
    }
}
