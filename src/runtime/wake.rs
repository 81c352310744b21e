//! Who read what. A pass subscribes to all that it reads, so no controller maps events to objects by hand.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::filtered::Filtered;

pub type Waker = Arc<dyn Fn() + Send + Sync>;

pub(super) fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The readers of one source. Topics are kept as hashes: a collision costs one needless pass.
#[derive(Default)]
pub struct Readers(Mutex<BTreeMap<(u64, u64), Waker>>);

impl Readers {
    pub(super) fn wake(&self, topic: &impl Hash) {
        let topic = digest(topic);
        self.0.lock().range((topic, 0)..=(topic, u64::MAX)).for_each(|(_, waker)| waker());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn wake_all(&self) {
        self.0.lock().values().for_each(|waker| waker());
    }
}

/// The subscriptions of one pass. They last until this is dropped.
pub(super) struct Reads {
    id: u64,
    waker: Waker,
    topics: Mutex<Vec<(Arc<Readers>, u64)>>,
    pub watches: Mutex<Vec<Arc<Filtered>>>,
}

impl Reads {
    pub(super) fn new(waker: Waker) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            waker,
            topics: Mutex::default(),
            watches: Mutex::default(),
        }
    }

    /// With the same waker, and no subscriptions.
    pub(super) fn twin(&self) -> Self {
        Self::new(self.waker.clone())
    }

    /// Call this before reading, or a change between the two would be missed.
    pub(super) fn subscribe(&self, readers: &Arc<Readers>, topic: &impl Hash) {
        let topic = digest(topic);
        if readers.0.lock().insert((topic, self.id), self.waker.clone()).is_none() {
            self.topics.lock().push((readers.clone(), topic));
        }
    }
}

impl Drop for Reads {
    fn drop(&mut self) {
        for (readers, topic) in self.topics.get_mut() {
            readers.0.lock().remove(&(*topic, self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_is_woken_by_its_topics_alone_and_leaves_nothing_behind() {
        let readers = Arc::new(Readers::default());
        let woken = Arc::new(AtomicU64::new(0));
        let counter = woken.clone();
        let reads = Reads::new(Arc::new(move || _ = counter.fetch_add(1, Ordering::Relaxed)));
        reads.subscribe(&readers, &"read");
        reads.subscribe(&readers, &"read");

        readers.wake(&"unread");
        readers.wake(&"read");
        assert_eq!(woken.load(Ordering::Relaxed), 1);

        drop(reads);
        assert!(readers.0.lock().is_empty());
    }
}
