//! Runs each group of controllers only while this process holds that group's Leases.

mod lease;

use std::time::Duration;

use anyhow::{anyhow, bail};
use capstan_meta::Key;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::lease::{Candidate, Claim, Standing};
use crate::cache::Cache;
use crate::client::ApiClient;
use crate::fence::LeaseFence;
use crate::reconcile::Manager;
use crate::telemetry::{METRICS, critical};
use crate::write::writer::WriteError;

#[derive(Clone, Copy, Debug)]
pub struct LeaseTiming {
    /// How long others wait after our last renewal.
    pub lease_duration: Duration,
    /// How long we go on writing after it.
    pub renew_deadline: Duration,
    pub retry_period: Duration,
}

pub struct LeaderElection {
    candidate: Candidate,
    terms: LeaseTiming,
    groups: Vec<Group>,
}

struct Group {
    name: String,
    /// Always taken in this order, so that two candidates cannot each hold one and wait for the other.
    claims: Vec<Claim>,
    /// Taken out when the group starts.
    manager: Option<Manager>,
    fence: LeaseFence,
    /// The last obstacle that was logged.
    reported: String,
}

impl LeaderElection {
    /// `client` should have no rate limit: a renewal must not queue behind the controllers' requests.
    pub fn new(client: ApiClient, terms: LeaseTiming) -> Self {
        let host = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        let identity = format!("{}_{:016x}", host.as_deref().unwrap_or("capstan"), rand::random::<u64>());
        let candidate = Candidate { cache: Cache::new(client, ""), identity, duration: terms.lease_duration };
        Self { candidate, terms, groups: Vec::new() }
    }

    /// The group needs a Lease called `upstream.name` in our own namespace, and `upstream` itself whenever its
    /// namespace exists. Holding both keeps our replicas in agreement while that namespace comes or goes.
    pub fn add(&mut self, manager: Manager, own_namespace: &str, upstream: &Key) {
        let mut claims = vec![Claim::new(Key::new(own_namespace, &upstream.name), false)];
        if upstream.namespace != own_namespace {
            claims.push(Claim::new(upstream.clone(), true));
        }
        METRICS.set_leader(&upstream.name, false);
        let (name, fence) = (upstream.name.clone(), manager.fence().clone());
        self.groups.push(Group { name, claims, manager: Some(manager), fence, reported: String::new() });
    }

    /// Fails when a Lease is lost. The process must then end, and start again with nothing remembered.
    pub async fn run(mut self, stop: impl Future<Output = ()>) -> anyhow::Result<()> {
        let (stopping, mut running) = (CancellationToken::new(), JoinSet::new());
        tokio::select! {
            lost = self.campaign(&stopping, &mut running) => return lost,
            () = stop => stopping.cancel(),
        }
        running.join_all().await;
        for group in &self.groups {
            group.fence.close();
            for claim in group.claims.iter().rev() {
                let released =
                    tokio::time::timeout(self.terms.retry_period, claim.release(&self.candidate)).await;
                if !matches!(released, Ok(Ok(()))) {
                    tracing::warn!(lease = %claim.key, "not released, so the next leader waits for it to expire");
                }
            }
        }
        Ok(())
    }

    async fn campaign(
        &mut self,
        stopping: &CancellationToken,
        running: &mut JoinSet<()>,
    ) -> anyhow::Result<()> {
        loop {
            let rounds = self.groups.iter_mut().map(|group| group.contend(&self.candidate, self.terms));
            let won: Vec<Manager> =
                futures::future::try_join_all(rounds).await?.into_iter().flatten().collect();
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
            tokio::time::sleep(self.terms.retry_period).await;
        }
    }
}

impl Group {
    /// One round. Returns the group's controllers in the round that wins them the lead.
    async fn contend(
        &mut self,
        candidate: &Candidate,
        terms: LeaseTiming,
    ) -> anyhow::Result<Option<Manager>> {
        // The tenure counts from before the write, since a rival may count from the moment that it is stored.
        let next_end = Instant::now() + terms.renew_deadline;
        let is_leading = self.manager.is_none();
        let deadline = self.fence.deadline().filter(|_| is_leading).unwrap_or(next_end);
        // One request that hangs must leave time for another try.
        let patience = deadline.min(Instant::now() + terms.renew_deadline / 2);
        let result = match Instant::now() < deadline {
            true => tokio::time::timeout_at(patience, self.hold_all(candidate)).await.ok(),
            false => None,
        };
        if is_leading && !self.fence.is_open() {
            bail!("lost Lease {}: it was not renewed within {:?}", self.name, terms.renew_deadline);
        }
        let obstacle = match result {
            Some(Ok(None)) if Instant::now() < next_end => {
                self.fence.open_until(next_end);
                self.reported.clear();
                if !is_leading {
                    tracing::info!(lease = self.name, identity = candidate.identity, "leading");
                    METRICS.set_leader(&self.name, true);
                }
                return Ok(self.manager.take());
            }
            Some(Ok(Some((lease, holder)))) if is_leading => {
                self.fence.close();
                return Err(anyhow!("lost Lease {lease} to {holder}"));
            }
            Some(Ok(Some((lease, holder)))) => Ok(format!("Lease {lease} is held by {holder}")),
            Some(Err(WriteError::Stale(_))) => {
                Ok(format!("another candidate wrote Lease {} first", self.name))
            }
            Some(Err(error)) => Err(error.to_string()),
            Some(Ok(None)) | None => Err("the API server did not answer in time".to_owned()),
        };
        self.report(obstacle);
        Ok(None)
    }

    /// The first Lease that another holds, and its holder.
    async fn hold_all(&mut self, candidate: &Candidate) -> Result<Option<(Key, String)>, WriteError> {
        for claim in &mut self.claims {
            if let Standing::HeldBy(holder) = claim.hold(candidate).await? {
                return Ok(Some((claim.key.clone(), holder)));
            }
        }
        Ok(None)
    }

    fn report(&mut self, obstacle: Result<String, String>) {
        match &obstacle {
            Ok(cause) | Err(cause) if *cause == self.reported => return,
            Ok(cause) => tracing::info!(cause, "standing by"),
            Err(error) => tracing::warn!(lease = self.name, error, "cannot hold the Lease"),
        }
        let (Ok(text) | Err(text)) = obstacle;
        self.reported = text;
    }
}
