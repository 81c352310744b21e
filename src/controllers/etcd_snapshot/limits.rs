//! Limits how many snapshots are written or verified at a time, and for how long.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::sync::{Arc, Weak};
use std::time::Duration;

use capstan_snapshots::{Failure, Reason};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub(crate) struct Limits {
    all: Semaphore,
    /// A namespace queues behind itself first, so that its slow store cannot take every slot.
    by_namespace: Mutex<HashMap<String, Weak<Semaphore>>>,
    time_limit: Duration,
}

impl Limits {
    pub(crate) fn new(concurrency: NonZeroU16, time_limit: Duration) -> Self {
        Self { all: Semaphore::new(concurrency.get().into()), by_namespace: Mutex::default(), time_limit }
    }

    /// Waits for a slot, which is free again when the result is dropped.
    pub(crate) async fn acquire(&self, namespace: &str) -> impl Sized {
        (self.of_namespace(namespace).acquire_owned().await, self.all.acquire().await)
    }

    pub(crate) async fn in_time<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        tokio::time::timeout(self.time_limit, work).await.unwrap_or_else(|_| {
            let message = format!(
                "The snapshot did not finish within {:?}, so the store or the cluster is slow: see --etcd-snapshot-timeout",
                self.time_limit
            );
            Err(Failure::new(Reason::TimedOut, message))
        })
    }

    fn of_namespace(&self, namespace: &str) -> Arc<Semaphore> {
        let mut all = self.by_namespace.lock();
        all.retain(|_, semaphore| semaphore.strong_count() > 0);
        let own = all.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(1)));
        all.insert(namespace.to_owned(), Arc::downgrade(&own));
        own
    }
}
