//! Runs one Cluster's snapshot in the background, within the limits for all of them.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::fleet::StoredSnapshot;
use capstan_api::{Time, Timestamp};
use capstan_runtime::{Action, ApiClient, Backoff, Executor, LeaseFence, Subscribers, View, Wait};
use capstan_snapshots::{Failure, Reason, SnapshotName};
use capstan_workload::etcd::{EtcdSnapshot, SnapshotSource};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::inputs::Inputs;
use super::limits::Limits;

/// An attempt may read the whole database, so a lasting fault must not be retried often.
const RETRIES: Backoff = Backoff { first: Duration::from_secs(5), longest: Duration::from_secs(600) };

/// It is kept in a memo of the Cluster, so the task ends when the Cluster is paused, deleted or no longer selected.
#[derive(Default)]
pub(super) struct Job {
    progress: Arc<Mutex<Progress>>,
    /// The digest of the policy and the Secrets that the last reconcile saw.
    inputs: Mutex<String>,
    subscribers: Arc<Subscribers>,
    task: Mutex<Option<AbortOnDropHandle<()>>>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Progress {
    pub is_running: bool,
    /// The last snapshot that this job stored.
    pub stored: Option<StoredSnapshot>,
    /// Set if the last attempt failed, with the time of the next. It stays while that runs.
    pub failure: Option<(Failure, Timestamp)>,
    pub failures: u32,
}

impl Job {
    /// The end of an attempt triggers another reconcile. Other `inputs` end the back-off, since they may be the correction.
    pub(super) fn progress(&self, view: &View, inputs: String) -> Progress {
        view.subscribe(&self.subscribers);
        let (mut progress, mut known) = (self.progress.lock(), self.inputs.lock());
        if !progress.is_running && *known != inputs {
            (*known, progress.failures) = (inputs, 0);
            progress.failure.iter_mut().for_each(|(_, retry_at)| *retry_at = Timestamp::MIN);
        }
        progress.clone()
    }
}

impl Progress {
    fn finish(&mut self, result: Result<StoredSnapshot, Failure>) {
        self.is_running = false;
        match result {
            Ok(stored) => *self = Self { stored: Some(stored), ..Self::default() },
            Err(failure) => {
                self.failures = self.failures.saturating_add(1);
                let retry_at =
                    Timestamp::now().checked_add(RETRIES.after(self.failures)).unwrap_or(Timestamp::MAX);
                self.failure = Some((failure, retry_at));
            }
        }
    }
}

/// Starts a snapshot, and does not wait for it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct TakeSnapshot {
    pub before_upgrade_to: Option<String>,
    /// The newest snapshot so far.
    pub previous: Option<SnapshotName>,
}

impl Action for TakeSnapshot {
    type Output = ();

    fn verb(&self) -> &'static str {
        "snapshot"
    }
}

pub(super) struct Starter {
    pub job: Arc<Job>,
    pub inputs: Arc<Inputs>,
    /// For the workload cluster.
    pub client: ApiClient,
    pub limits: Arc<Limits>,
}

impl Executor<TakeSnapshot> for Starter {
    fn execute<'a>(
        &'a self,
        action: &'a TakeSnapshot,
        fence: &'a LeaseFence,
    ) -> BoxFuture<'a, Result<(), Wait>> {
        Box::pin(async move {
            fence.check()?;
            let (inputs, client, limits) = (self.inputs.clone(), self.client.clone(), self.limits.clone());
            let (action, fence) = (action.clone(), fence.clone());
            let attempt = async move { attempt(&inputs, &client, &limits, action, &fence).await };
            let (progress, subscribers) = (self.job.progress.clone(), self.job.subscribers.clone());
            progress.lock().is_running = true;
            let task = tokio::spawn(async move {
                // Without this, a panic would leave the job running for ever, and the Cluster without snapshots.
                let result = std::panic::AssertUnwindSafe(attempt).catch_unwind().await;
                progress.lock().finish(result.unwrap_or_else(|_| {
                    Err(Failure::new(Reason::Unreadable, "The snapshot's task panicked"))
                }));
                subscribers.notify_all();
            });
            *self.job.task.lock() = Some(AbortOnDropHandle::new(task));
            Ok(())
        })
    }
}

async fn attempt(
    inputs: &Inputs,
    client: &ApiClient,
    limits: &Limits,
    TakeSnapshot { before_upgrade_to, previous }: TakeSnapshot,
    fence: &LeaseFence,
) -> Result<StoredSnapshot, Failure> {
    let _slot = limits.acquire(&inputs.cluster.namespace).await;
    let prune = async |newest: SnapshotName| match &inputs.missing_key {
        Some(name) => Some(format!("Secret {name} does not exist, so only they have a copy of it")),
        None => limits
            .in_time(inputs.bucket.prune(newest, inputs.schedule.retention, fence))
            .await
            .err()
            .map(|it| it.message),
    };
    match limits.in_time(take(inputs, client, before_upgrade_to, fence)).await {
        Ok((name, stored)) => Ok(StoredSnapshot { pruning_failure: prune(name).await, ..stored }),
        Err(failure) => {
            // Without this, a shorter retention could not make room for the next snapshot.
            if let Some(previous) = previous.filter(|_| failure.reason == Reason::StoreFull) {
                prune(previous).await;
            }
            Err(failure)
        }
    }
}

async fn take(
    inputs: &Inputs,
    client: &ApiClient,
    before_upgrade_to: Option<String>,
    fence: &LeaseFence,
) -> Result<(SnapshotName, StoredSnapshot), Failure> {
    // A name has whole seconds. Without this, two snapshots of a small cluster could get the same one.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let started_at = Timestamp::now();
    let snapshot = EtcdSnapshot::start(client, &inputs.etcd_authority).await.map_err(Failure::of_etcd)?;
    let name = SnapshotName::new(&snapshot.source.cluster_id, started_at);
    let source = SnapshotSource { endpoint: inputs.endpoint.clone(), ..snapshot.source.clone() };
    let chunks = futures::stream::try_unfold(snapshot, |mut snapshot| async move {
        Ok(snapshot.next().await?.map(|chunk| (chunk, snapshot)))
    });
    let details = inputs.bucket.upload(name, source, chunks, inputs.keys.clone(), fence).await?;
    let stored = StoredSnapshot {
        name: details.name,
        location: inputs.location.clone(),
        taken_at: details.taken_at,
        stored_at: Time(Timestamp::from_second(Timestamp::now().as_second()).unwrap_or(started_at)),
        before_upgrade_to,
        keys_digest: Some(inputs.keys_digest()),
        pruning_failure: None,
    };
    Ok((name, stored))
}
