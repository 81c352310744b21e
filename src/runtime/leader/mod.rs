//! Runs each group of controllers only while this process holds that group's Leases.

mod lease;

use std::time::Duration;

use anyhow::bail;
use capstan_meta::Key;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::lease::{Candidate, LeaseLock, LockState};
use crate::cache::Cache;
use crate::client::ApiClient;
use crate::fence::LeaseFence;
use crate::reconcile::Manager;
use crate::telemetry::{METRICS, critical};
use crate::write::writer::WriteError;

#[derive(Clone, Copy, Debug)]
pub struct LeaseTiming {
    /// How long other candidates wait after our last renewal.
    pub lease_duration: Duration,
    /// How long this process keeps writing after its last renewal.
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

pub struct LeaderElection {
    candidate: Candidate,
    timing: LeaseTiming,
    groups: Vec<Group>,
}

/// The controllers that run under one set of Leases.
struct Group {
    name: String,
    /// Always acquired in this order, so that two candidates cannot each hold one and wait for the other.
    locks: Vec<LeaseLock>,
    /// `None` once the group leads and its controllers have started.
    manager: Option<Manager>,
    fence: LeaseFence,
    /// The message of the last [`Obstacle`] that was logged.
    reported: String,
}

/// The result of one attempt to acquire or renew all of a group's Leases.
enum Acquisition {
    Acquired,
    HeldByOther { lease: Key, holder: String },
    Failed(WriteError),
    TimedOut,
}

/// Why a group has not acquired or renewed its Leases, with a message for the log.
enum Obstacle {
    /// This is normal for a standby replica.
    OtherCandidate(String),
    Error(String),
}

impl LeaderElection {
    /// `client` should have no rate limit: a renewal must not queue behind the controllers' requests.
    pub fn new(client: ApiClient, timing: LeaseTiming) -> Self {
        let host = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        let identity = format!("{}_{:016x}", host.as_deref().unwrap_or("capstan"), rand::random::<u64>());
        let candidate =
            Candidate { cache: Cache::new(client, ""), identity, duration: timing.lease_duration };
        Self { candidate, timing, groups: Vec::new() }
    }

    /// The group needs a Lease called `upstream.name` in our own namespace, and `upstream` itself whenever its
    /// namespace exists. Holding both keeps our replicas in agreement while that namespace is created or deleted.
    pub fn add(&mut self, manager: Manager, own_namespace: &str, upstream: &Key) {
        let mut locks = vec![LeaseLock::new(Key::new(own_namespace, &upstream.name), false)];
        if upstream.namespace != own_namespace {
            locks.push(LeaseLock::new(upstream.clone(), true));
        }
        METRICS.set_leader(&upstream.name, false);
        let (name, fence) = (upstream.name.clone(), manager.fence().clone());
        self.groups.push(Group { name, locks, manager: Some(manager), fence, reported: String::new() });
    }

    /// Fails when a Lease is lost. The process must then end, and start again with nothing remembered.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (stopping, mut running) = (CancellationToken::new(), JoinSet::new());
        tokio::select! {
            lost = self.keep_electing(&stopping, &mut running) => return lost,
            () = stop => stopping.cancel(),
        }
        running.join_all().await;
        for group in &self.groups {
            group.fence.close();
            for lock in group.locks.iter().rev() {
                let released =
                    tokio::time::timeout(self.timing.retry_period, lock.release(&self.candidate)).await;
                if !matches!(released, Ok(Ok(()))) {
                    tracing::warn!(lease = %lock.key, "not released, so the next leader waits for it to expire");
                }
            }
        }
        Ok(())
    }

    async fn keep_electing(
        &mut self,
        stopping: &CancellationToken,
        running: &mut JoinSet<()>,
    ) -> anyhow::Result<()> {
        loop {
            let attempts =
                self.groups.iter_mut().map(|group| group.try_to_lead(&self.candidate, self.timing));
            let won: Vec<Manager> =
                futures::future::try_join_all(attempts).await?.into_iter().flatten().collect();
            let is_first = running.is_empty();
            for manager in won {
                let stop = stopping.clone().cancelled_owned();
                running.spawn(critical("controllers", async move {
                    // What another group has cached may predate the last leader's final writes.
                    if !is_first {
                        manager.cache().relist().await;
                    }
                    manager.run_behind_fence(stop).await;
                }));
            }
            tokio::time::sleep(self.timing.retry_period).await;
        }
    }
}

impl Group {
    /// Tries once to acquire or renew the group's Leases. Returns the group's controllers if it has just become the
    /// leader.
    async fn try_to_lead(
        &mut self,
        candidate: &Candidate,
        timing: LeaseTiming,
    ) -> anyhow::Result<Option<Manager>> {
        // The renew deadline counts from before the write, since another candidate may count from the moment that it is
        // stored.
        let next_deadline = Instant::now() + timing.renew_deadline;
        let is_leading = self.manager.is_none();
        let deadline = self.fence.deadline().filter(|_| is_leading).unwrap_or(next_deadline);
        // One request that hangs must leave time for another try.
        let attempt_deadline = deadline.min(Instant::now() + timing.renew_deadline / 2);
        let attempt = if Instant::now() < deadline {
            tokio::time::timeout_at(attempt_deadline, self.acquire_all(candidate))
                .await
                .unwrap_or(Acquisition::TimedOut)
        } else {
            Acquisition::TimedOut
        };
        if is_leading && !self.fence.is_open() {
            bail!("lost Lease {}: it was not renewed within {:?}", self.name, timing.renew_deadline);
        }
        let obstacle = match attempt {
            Acquisition::Acquired if Instant::now() < next_deadline => {
                self.fence.open_until(next_deadline);
                self.reported.clear();
                if !is_leading {
                    tracing::info!(lease = self.name, identity = candidate.identity, "leading");
                    METRICS.set_leader(&self.name, true);
                }
                return Ok(self.manager.take());
            }
            Acquisition::HeldByOther { lease, holder } if is_leading => {
                self.fence.close();
                bail!("lost Lease {lease} to {holder}");
            }
            Acquisition::HeldByOther { lease, holder } => {
                Obstacle::OtherCandidate(format!("Lease {lease} is held by {holder}"))
            }
            Acquisition::Failed(WriteError::Stale(_)) => {
                Obstacle::OtherCandidate(format!("another candidate wrote Lease {} first", self.name))
            }
            Acquisition::Failed(error) => Obstacle::Error(error.to_string()),
            Acquisition::Acquired | Acquisition::TimedOut => {
                Obstacle::Error("the API server did not answer in time".to_owned())
            }
        };
        self.report(obstacle);
        Ok(None)
    }

    /// Stops at the first Lease that cannot be acquired.
    async fn acquire_all(&mut self, candidate: &Candidate) -> Acquisition {
        for lock in &mut self.locks {
            match lock.acquire_or_renew(candidate).await {
                Ok(LockState::Acquired) => {}
                Ok(LockState::HeldBy(holder)) => {
                    return Acquisition::HeldByOther { lease: lock.key.clone(), holder };
                }
                Err(error) => return Acquisition::Failed(error),
            }
        }
        Acquisition::Acquired
    }

    /// Logs the obstacle, unless it is the same as the last one.
    fn report(&mut self, obstacle: Obstacle) {
        let (Obstacle::OtherCandidate(message) | Obstacle::Error(message)) = &obstacle;
        if *message == self.reported {
            return;
        }
        match &obstacle {
            Obstacle::OtherCandidate(cause) => tracing::info!(cause, "standing by"),
            Obstacle::Error(error) => tracing::warn!(lease = self.name, error, "cannot hold the Lease"),
        }
        self.reported.clone_from(message);
    }
}
