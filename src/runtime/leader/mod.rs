//! Runs each group of controllers only while this process holds that group's Leases.

pub(crate) mod lease;

use std::time::Duration;

use anyhow::bail;
use capstan_meta::Key;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::lease::{Candidate, LeaseLock, LockState};
use crate::client::ApiClient;
use crate::fence::LeaseFence;
use crate::reconcile::Manager;
use crate::shard::{self, Shard};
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
    /// Set for a shard.
    coordinator: Option<CoordinatorLeases>,
    /// `None` once the group leads and its controllers have started.
    manager: Option<Manager>,
    fence: LeaseFence,
    /// The message of the last [`Obstacle`] that was logged.
    reported: String,
}

/// The Leases that a shard's coordinator holds on its behalf. The shard only reads them.
struct CoordinatorLeases {
    locks: Vec<LeaseLock>,
    holder_suffix: String,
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
        Self { candidate: Candidate::new(client, timing.lease_duration), timing, groups: Vec::new() }
    }

    /// Lets the shards in our own namespace run while this process holds the Leases.
    pub fn act_as_coordinator(&mut self, own_namespace: &str) {
        self.candidate.identity.push_str(&coordinator_suffix(own_namespace));
    }

    /// The group needs a Lease called `upstream.name` in our own namespace, and `upstream` itself whenever its
    /// namespace exists. Holding both keeps our replicas in agreement while that namespace is created or deleted.
    pub fn add(&mut self, manager: Manager, own_namespace: &str, upstream: &Key) {
        self.add_group(manager, &upstream.name, locks_for(own_namespace, upstream), None);
    }

    /// A shard needs its own Lease. It starts only while coordinators have the Leases that [`Self::add`] takes for each
    /// of `upstream`, and stops if anyone else takes one, because that manager would act in every namespace.
    pub fn add_shard(&mut self, manager: Manager, own_namespace: &str, shard: &Shard, upstream: &[&Key]) {
        let own = shard::lease_key(own_namespace, &shard.name);
        let coordinator = CoordinatorLeases {
            locks: upstream.iter().flat_map(|key| locks_for(own_namespace, key)).collect(),
            holder_suffix: coordinator_suffix(own_namespace),
        };
        self.add_group(manager, &own.name, vec![LeaseLock::new(own.clone(), false)], Some(coordinator));
    }

    fn add_group(
        &mut self,
        manager: Manager,
        name: &str,
        locks: Vec<LeaseLock>,
        coordinator: Option<CoordinatorLeases>,
    ) {
        METRICS.set_leader(name, false);
        self.groups.push(Group {
            name: name.to_owned(),
            locks,
            coordinator,
            fence: manager.fence().clone(),
            manager: Some(manager),
            reported: String::new(),
        });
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

/// Ends the identity under which a coordinator holds its Leases. It names the namespace, because another release's
/// coordinator does not keep its shards apart from ours.
fn coordinator_suffix(own_namespace: &str) -> String {
    format!("_coordinator_{own_namespace}")
}

fn locks_for(own_namespace: &str, upstream: &Key) -> Vec<LeaseLock> {
    let mut locks = vec![LeaseLock::new(Key::new(own_namespace, &upstream.name), false)];
    if upstream.namespace != own_namespace {
        locks.push(LeaseLock::new(upstream.clone(), true));
    }
    locks
}

impl CoordinatorLeases {
    /// Why the shard may not lead. One that leads already carries on while one coordinator hands over to the next.
    async fn obstacle(&self, candidate: &Candidate, is_leading: bool) -> Option<Acquisition> {
        let holders =
            futures::future::join_all(self.locks.iter().map(|lock| lock.last_holder(candidate))).await;
        for (lock, holder) in self.locks.iter().zip(holders) {
            let holder = match holder {
                Ok(Some(holder)) if holder.ends_with(&self.holder_suffix) => continue,
                Ok(Some(holder)) => format!("{holder}, which is not the shard's coordinator"),
                Ok(None) if is_leading || lock.is_optional => continue,
                Ok(None) => "no coordinator".to_owned(),
                Err(error) => return Some(Acquisition::Failed(error)),
            };
            return Some(Acquisition::HeldByOther { lease: lock.key.clone(), holder });
        }
        None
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
        if let Some(coordinator) = &self.coordinator
            && let Some(obstacle) = coordinator.obstacle(candidate, self.manager.is_none()).await
        {
            return obstacle;
        }
        let mut locks = self.locks.iter_mut();
        while let Some(lock) = locks.next() {
            match lock.acquire_or_renew(candidate).await {
                Ok(LockState::Acquired) => {}
                Ok(LockState::HeldBy(holder)) => {
                    // A leader that has lost a Lease must stop at once.
                    if self.manager.is_some() {
                        futures::future::join_all(locks.map(|later| later.observe(candidate))).await;
                    }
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
