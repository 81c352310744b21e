//! Records which reconcile has read what. A reconcile subscribes to everything that it reads, so no controller has to
//! map events to objects by hand.

use std::collections::BTreeMap;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capstan_meta::fingerprint::digest;
use parking_lot::Mutex;

/// Triggers a reconcile of the object that has subscribed.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// The readers of one source. Topics are kept as hashes: a collision costs one needless reconcile.
#[derive(Default)]
pub struct Subscribers(Mutex<BTreeMap<(u64, u64), Waker>>);

impl Subscribers {
    pub(crate) fn notify(&self, topic: &impl Hash) {
        let topic = digest(topic);
        self.0.lock().range((topic, 0)..=(topic, u64::MAX)).for_each(|(_, waker)| waker());
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn notify_all(&self) {
        self.0.lock().values().for_each(|waker| waker());
    }
}

/// The subscriptions of one reconcile. They last until this is dropped.
pub(crate) struct Subscriptions {
    id: u64,
    waker: Waker,
    topics: Mutex<Vec<(Arc<Subscribers>, u64)>>,
}

impl Subscriptions {
    pub(crate) fn new(waker: Waker) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), waker, topics: Mutex::default() }
    }

    /// A new, empty set of subscriptions that triggers the same object.
    pub(crate) fn with_same_waker(&self) -> Self {
        Self::new(self.waker.clone())
    }

    /// Call this before reading, or a change between the two would be missed.
    pub(crate) fn subscribe(&self, subscribers: &Arc<Subscribers>, topic: &impl Hash) {
        let topic = digest(topic);
        if subscribers.0.lock().insert((topic, self.id), self.waker.clone()).is_none() {
            self.topics.lock().push((subscribers.clone(), topic));
        }
    }
}

impl Drop for Subscriptions {
    fn drop(&mut self) {
        for (subscribers, topic) in self.topics.get_mut() {
            subscribers.0.lock().remove(&(*topic, self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_is_triggered_by_its_topics_alone_and_leaves_nothing_behind() {
        let subscribers = Arc::new(Subscribers::default());
        let triggered = Arc::new(AtomicU64::new(0));
        let counter = triggered.clone();
        let reads = Subscriptions::new(Arc::new(move || _ = counter.fetch_add(1, Ordering::Relaxed)));
        reads.subscribe(&subscribers, &"read");
        reads.subscribe(&subscribers, &"read");

        subscribers.notify(&"unread");
        subscribers.notify(&"read");
        assert_eq!(triggered.load(Ordering::Relaxed), 1);

        drop(reads);
        assert!(subscribers.0.lock().is_empty());
    }
}
