//! Slow work that runs in a task of its own, with the result of its last run.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::{Backoff, Subscribers, View, Wait};

const RETRIES: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };

/// It is kept in a memo of the reconciled object, so the task ends when no reconcile needs the result any more.
pub struct Background<T> {
    progress: watch::Sender<Progress<T>>,
    subscribers: Arc<Subscribers>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

pub struct Progress<T> {
    /// The result of the last run. It stays while the next run is under way, so that no status changes meanwhile.
    pub last: Option<Result<Arc<T>, Wait>>,
    /// When the next run is due. `None` while a run is under way.
    due_at: Option<Instant>,
    /// How many runs in a row have failed, or have had their result rejected.
    failures: u32,
    /// A run that succeeds resets `failures`, but its reader may still reject the result. This keeps the count for that
    /// case. It is `None` if the last run failed, or its result has been rejected already.
    failures_if_rejected: Option<u32>,
}

impl<T> Progress<T> {
    pub fn is_due(&self) -> bool {
        self.due_at.is_some_and(|due_at| due_at <= Instant::now())
    }

    pub fn is_running(&self) -> bool {
        self.due_at.is_none()
    }

    fn initial() -> Self {
        Self { last: None, due_at: Some(Instant::now()), failures: 0, failures_if_rejected: None }
    }
}

impl<T> Default for Background<T> {
    fn default() -> Self {
        Self {
            progress: watch::Sender::new(Progress::initial()),
            subscribers: Arc::default(),
            task: Mutex::default(),
        }
    }
}

impl<T: Send + Sync + 'static> Background<T> {
    /// `run` gives a result, and the time until the next run is due. A failed run is repeated with back-off. The task
    /// does not repeat a run by itself: it triggers a reconcile, which has the present inputs.
    pub fn start(&self, run: impl Future<Output = Result<(T, Duration), Wait>> + Send + 'static) {
        self.progress.send_modify(|progress| progress.due_at = None);
        let (progress, subscribers) = (self.progress.clone(), self.subscribers.clone());
        let task = tokio::spawn(async move {
            let result = run.await;
            let one_more = progress.borrow().failures.saturating_add(1);
            let (failures, failures_if_rejected) =
                if result.is_ok() { (0, Some(one_more)) } else { (one_more, None) };
            let due_at = Instant::now()
                + result.as_ref().map_or_else(|_| RETRIES.after(failures), |(_, delay)| *delay);
            progress.send_modify(|progress| {
                let last = Some(result.map(|(value, _)| Arc::new(value)));
                *progress = Progress { last, due_at: Some(due_at), failures, failures_if_rejected };
                subscribers.notify_all();
            });
            tokio::time::sleep_until(due_at).await;
            subscribers.notify_all();
        });
        *self.task.lock() = Some(AbortOnDropHandle::new(task));
    }

    /// Counts the last run as failed, so that it is repeated with back-off.
    pub fn reject(&self) {
        let rejected = {
            let progress = self.progress.borrow();
            progress.failures_if_rejected.filter(|_| !progress.is_running())
        };
        let Some(failures) = rejected else { return };
        let (due_at, subscribers) = (Instant::now() + RETRIES.after(failures), self.subscribers.clone());
        self.progress.send_modify(|progress| {
            (progress.due_at, progress.failures, progress.failures_if_rejected) =
                (Some(due_at), failures, None);
        });
        let timer = tokio::spawn(async move {
            tokio::time::sleep_until(due_at).await;
            subscribers.notify_all();
        });
        *self.task.lock() = Some(AbortOnDropHandle::new(timer));
    }

    pub fn progress(&self) -> watch::Ref<'_, Progress<T>> {
        self.progress.borrow()
    }

    /// Has the next result, and the time of the next run, trigger a reconcile. Call this before [`Self::progress`].
    pub fn subscribe(&self, view: &View) {
        view.subscribe(&self.subscribers);
    }

    pub async fn first_result(&self) {
        _ = self.progress.subscribe().wait_for(|progress| progress.last.is_some()).await;
    }

    /// Drops the last result, and makes the next run due.
    pub fn forget(&self) {
        *self.task.lock() = None;
        self.progress.send_replace(Progress::initial());
    }
}
