//! The namespaces that a shard has claimed. It caches and reconciles only these.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use capstan_meta::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

/// The serial number of each namespace's claim. A namespace that comes back gets a new one, because another shard may
/// have written to it meanwhile, and so every store has to list it again.
pub(crate) type Claims = Arc<HashMap<String, u64>>;

#[derive(Default)]
pub(crate) struct ClaimedNamespaces {
    /// `None` until the claims have been read. It still has a namespace while that one's last reconciles end.
    to_cache: watch::Sender<Option<Claims>>,
    /// The namespaces in which a reconcile may start.
    open: Mutex<HashMap<String, OpenNamespace>>,
    next_serial: AtomicU64,
}

struct OpenNamespace {
    since: Timestamp,
    reconciles: TaskTracker,
}

impl ClaimedNamespaces {
    /// `None` if the namespace is not this shard's. Otherwise it stays claimed and cached until the token is dropped.
    pub(crate) fn start_reconcile(&self, namespace: &str) -> Option<TaskTrackerToken> {
        self.open.lock().get(namespace).map(|open| open.reconciles.token())
    }

    pub(crate) fn claimed_at(&self, namespace: &str) -> Option<Timestamp> {
        self.open.lock().get(namespace).map(|open| open.since)
    }

    /// Returns once no reconcile is running in any other namespace, so that those can be given to another shard.
    pub(crate) async fn set(&self, namespaces: &HashSet<&str>) {
        let mut claims = self.to_cache.borrow().as_deref().cloned().unwrap_or_default();
        let leaving: Vec<(String, OpenNamespace)> = {
            let mut open = self.open.lock();
            for &name in namespaces {
                if !open.contains_key(name) {
                    let new = OpenNamespace { since: Timestamp::now(), reconciles: TaskTracker::new() };
                    open.insert(name.to_owned(), new);
                    claims.insert(name.to_owned(), self.next_serial.fetch_add(1, Ordering::Relaxed));
                }
            }
            // This is under the lock, so that no reconcile starts before its claim is there to wait for.
            self.publish(&claims);
            open.extract_if(|name, _| !namespaces.contains(name.as_str())).collect()
        };
        // To a reconcile that is still running, objects that left the cache would look deleted.
        for (name, OpenNamespace { reconciles, .. }) in leaving {
            reconciles.close();
            reconciles.wait().await;
            claims.remove(&name);
        }
        self.publish(&claims);
    }

    fn publish(&self, claims: &HashMap<String, u64>) {
        if self.to_cache.borrow().as_deref() != Some(claims) {
            self.to_cache.send_replace(Some(Arc::new(claims.clone())));
        }
    }

    pub(super) fn serial_of(&self, namespace: &str) -> Option<u64> {
        self.to_cache.borrow().as_ref()?.get(namespace).copied()
    }

    /// Returns the claims as soon as they are known and `is_wanted`.
    pub(super) async fn wait_for(&self, is_wanted: impl Fn(&Claims) -> bool) -> Claims {
        let mut changes = self.to_cache.subscribe();
        loop {
            let latest = changes.borrow_and_update().clone();
            if let Some(claims) = latest.filter(&is_wanted) {
                return claims;
            }
            // The sender is in `self`, so this cannot fail.
            _ = changes.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_namespace_stays_cached_until_its_last_reconcile_ends_and_comes_back_with_a_new_serial() {
        let (claimed, both, only_b) =
            (ClaimedNamespaces::default(), HashSet::from(["a", "b"]), HashSet::from(["b"]));
        assert!(claimed.start_reconcile("a").is_none());
        claimed.set(&both).await;
        let (first, running) = (claimed.serial_of("a"), claimed.start_reconcile("a").unwrap());

        let mut release = std::pin::pin!(claimed.set(&only_b));
        assert!(release.as_mut().now_or_never().is_none());
        assert!(claimed.start_reconcile("a").is_none() && claimed.start_reconcile("b").is_some());
        assert_eq!(claimed.serial_of("a"), first);
        drop(running);
        release.await;
        assert_eq!(claimed.serial_of("a"), None);

        claimed.set(&both).await;
        assert!(claimed.serial_of("a") > first);
    }
}
