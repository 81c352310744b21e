//! A semaphore of which no namespace can take more than its share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Slots {
    all: Arc<Semaphore>,
    per_namespace: usize,
    /// A namespace's semaphore lives for as long as something holds it or waits for it.
    namespaces: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// Given back when it is dropped.
pub struct Slot {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl Slots {
    pub fn new(total: usize, per_namespace: usize) -> Self {
        Self { all: Arc::new(Semaphore::new(total)), per_namespace, namespaces: Mutex::default() }
    }

    /// A namespace's backlog waits for its own share first, so it is not in the queue that other namespaces join.
    pub async fn take(&self, namespace: &str, count: usize) -> Slot {
        let count = self.at_most_a_share(count);
        let own = self.of(namespace).acquire_many_owned(count).await.ok();
        Slot { _permits: [own, self.all.clone().acquire_many_owned(count).await.ok()] }
    }

    pub fn try_take(&self, namespace: &str, count: usize) -> Option<Slot> {
        let count = self.at_most_a_share(count);
        let own = self.of(namespace).try_acquire_many_owned(count).ok()?;
        let common = self.all.clone().try_acquire_many_owned(count).ok()?;
        Some(Slot { _permits: [Some(own), Some(common)] })
    }

    /// A request for more would wait for ever.
    fn at_most_a_share(&self, count: usize) -> u32 {
        u32::try_from(count.min(self.per_namespace)).unwrap_or(u32::MAX)
    }

    fn of(&self, namespace: &str) -> Arc<Semaphore> {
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
