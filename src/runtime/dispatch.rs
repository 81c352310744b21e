//! Decides which object a controller reconciles next, and finds it a worker and a turn.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::queue::{Eligible, Line, Queue};
use super::turns::{Pool, Turn};
use crate::api::Key;

/// On top of a controller's concurrency, for namespaces that hold no worker while others hold them all. Setting some of
/// the regular workers aside would slow a fleet that lives in one namespace.
const SPARE_WORKERS: usize = 4;

pub(super) struct Dispatcher {
    queue: Arc<Queue>,
    regular: Arc<Semaphore>,
    spare: Arc<Semaphore>,
}

/// Freed when it is dropped.
pub(super) struct Worker {
    queue: Arc<Queue>,
    namespace: String,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.queue.release_worker(&self.namespace);
    }
}

impl Dispatcher {
    pub(super) fn new(queue: Arc<Queue>, concurrency: usize) -> Self {
        let [regular, spare] = [concurrency, SPARE_WORKERS].map(|count| Arc::new(Semaphore::new(count)));
        Self { queue, regular, spare }
    }

    /// The caller must [`Queue::finish`] the key. Each line has one caller.
    pub(super) async fn next(&self, line: Line, pool: &Pool) -> (Key, Worker, Turn) {
        loop {
            self.queue.head_changed(line, Eligible::All, None).await;
            let Some((permit, eligible)) = self.free_worker(line).await else { continue };
            let Some(turn) = self.turn(line, eligible, pool).await else { continue };
            let Some(key) = self.queue.take(line, eligible) else { continue };
            let worker =
                Worker { queue: self.queue.clone(), namespace: key.namespace.clone(), _permit: permit };
            return (key, worker, turn);
        }
    }

    async fn free_worker(&self, line: Line) -> Option<(OwnedSemaphorePermit, Eligible)> {
        let spare = async {
            self.queue.head_changed(line, Eligible::NamespacesWithoutWorker, None).await;
            self.spare.clone().acquire_owned().await
        };
        tokio::select! {
            biased;
            permit = self.regular.clone().acquire_owned() => Some((permit.ok()?, Eligible::All)),
            permit = spare => Some((permit.ok()?, Eligible::NamespacesWithoutWorker)),
        }
    }

    /// Bids again whenever another object comes to the head of the line. `None` if no eligible object is left.
    async fn turn(&self, line: Line, eligible: Eligible, pool: &Pool) -> Option<Turn> {
        loop {
            let position = self.queue.head(line, eligible)?;
            tokio::select! {
                biased;
                turn = pool.turn(position) => return Some(turn),
                () = self.queue.head_changed(line, eligible, Some(position)) => {}
            }
        }
    }
}
