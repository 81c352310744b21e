//! The job in which a shard's leader claims the namespaces that it selects, and gives up the others.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use capstan_meta::names::label;
use capstan_meta::{MetaExt, Namespace, Resource};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::{Shard, lease_key};
use crate::backoff::Backoff;
use crate::cache::{Cache, ClaimedNamespaces};
use crate::client::Filter;
use crate::fence::LeaseFence;
use crate::leader::LeaseTiming;
use crate::leader::lease::{Candidate, LeaseLock, LockState};
use crate::reconcile::View;
use crate::write::Write;
use crate::write::writer::{self, WriteError};

const CLAIM_PREFIX: &str = "capstan-namespace-";
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(500), longest: Duration::from_secs(30) };
/// Each pass reads every claim, so changes that come together share one.
const DEBOUNCE: Duration = Duration::from_millis(200);

pub struct Claimant {
    cache: Cache,
    claimed: Arc<ClaimedNamespaces>,
    shard: Shard,
    own_namespace: String,
    timing: LeaseTiming,
    candidate: Candidate,
    /// The UIDs of the claims that this process has given up. The watch may still show them, although another shard
    /// already has their namespaces.
    given_up: HashSet<String>,
    /// The Leases of the shards that have a namespace which this one selects.
    other_shards: HashMap<String, LeaseLock>,
}

impl Claimant {
    /// Limits `cache` to the shard's namespaces, so call this before anything reads from it.
    pub fn new(cache: &Cache, shard: Shard, own_namespace: &str, timing: LeaseTiming) -> Self {
        Self {
            cache: cache.clone(),
            claimed: cache.limit_to_claims(),
            shard,
            own_namespace: own_namespace.to_owned(),
            timing,
            candidate: Candidate::new(cache.client().clone(), timing.lease_duration),
            given_up: HashSet::new(),
            other_shards: HashMap::new(),
        }
    }

    /// Never returns. The watches open only now, so they show all that happened before this process took the Lease.
    pub async fn run(mut self, fence: LeaseFence) {
        let (changed, mut failures) = (Arc::new(Notify::new()), 0_u32);
        // A view keeps its watches open, so each lives until the next has read.
        let mut _last_view: View;
        loop {
            let trigger = changed.clone();
            let view = View::new(&self.cache, Arc::new(move || trigger.notify_one()));
            let result = self.reconcile(&view, &fence).await;
            _last_view = view;
            failures = if result.is_ok() { 0 } else { failures.saturating_add(1) };
            match result {
                Ok(()) if self.other_shards.is_empty() => changed.notified().await,
                Ok(()) => _ = tokio::time::timeout(self.timing.retry_period, changed.notified()).await,
                Err(error) => {
                    if failures.is_power_of_two() {
                        tracing::warn!(error = format!("{error:#}"), "cannot update the shard's claims");
                    }
                    _ = tokio::time::timeout(BACKOFF.after(failures), changed.notified()).await;
                }
            }
            tokio::time::sleep(DEBOUNCE).await;
        }
    }

    async fn reconcile(&mut self, view: &View, fence: &LeaseFence) -> Result<()> {
        let namespaces = view.select::<Namespace>(&self.shard.namespaces()).await?;
        let selected: HashSet<&str> = namespaces.iter().map(|it| it.metadata.name()).collect();
        let filter =
            Filter { labels: label::SHARD_CLAIM.to_owned(), ..Filter::namespace(&self.own_namespace) };
        let leases = view.select::<Lease>(&filter).await?;
        let uids: HashSet<&str> = leases.iter().map(|it| it.metadata.uid()).collect();
        self.given_up.retain(|uid| uids.contains(uid.as_str()));

        let (mut kept, mut unclaimed) = (HashSet::new(), selected.clone());
        let mut to_give_up: Vec<&Lease> = Vec::new();
        let mut awaited: BTreeMap<&str, Vec<&Lease>> = BTreeMap::new();
        for claim in &leases {
            let Some(namespace) = claim.metadata.name().strip_prefix(CLAIM_PREFIX) else { continue };
            let holder = claim.spec.as_ref().and_then(|it| it.holder_identity.as_deref()).unwrap_or_default();
            unclaimed.remove(namespace);
            if holder != self.shard.name {
                if selected.contains(namespace) {
                    awaited.entry(holder).or_default().push(claim);
                }
            } else if selected.contains(namespace) && !self.given_up.contains(claim.metadata.uid()) {
                kept.insert(namespace);
            } else {
                to_give_up.push(claim);
            }
        }

        self.claimed.set(&kept).await;
        self.given_up.extend(to_give_up.iter().map(|claim| claim.metadata.uid().to_owned()));
        // A write that fails holds up no other namespace.
        let mut result: Result<()> = Ok(());
        for claim in to_give_up {
            result = result.and(self.delete(claim, fence).await);
        }
        for namespace in unclaimed {
            result = result.and(self.send(&Write::create(&self.claim_of(namespace)), fence).await);
        }
        self.other_shards.retain(|name, _| awaited.contains_key(name.as_str()));
        for (holder, claims) in awaited {
            result = result.and(self.delete_if_leaderless(holder, &claims).await);
        }
        result
    }

    fn claim_of(&self, namespace: &str) -> Lease {
        let spec = LeaseSpec { holder_identity: Some(self.shard.name.clone()), ..LeaseSpec::default() };
        let mut claim = Lease { spec: Some(spec), ..Lease::default() };
        claim.metadata.namespace = Some(self.own_namespace.clone());
        claim.metadata.name = Some(format!("{CLAIM_PREFIX}{namespace}"));
        claim.metadata.set_label(label::SHARD_CLAIM, "");
        claim
    }

    /// A shard that is down or has been removed cannot give up its claims. Taking its Lease shows that it does not act,
    /// and keeps it from starting until they are deleted.
    async fn delete_if_leaderless(&mut self, shard: &str, claims: &[&Lease]) -> Result<()> {
        let key = lease_key(&self.own_namespace, shard);
        let lock = self.other_shards.entry(shard.to_owned()).or_insert_with(|| LeaseLock::new(key, false));
        let fence = LeaseFence::default();
        fence.open_until(Instant::now() + self.timing.renew_deadline);
        match lock.acquire_or_renew(&self.candidate).await {
            Ok(LockState::Acquired) => {}
            Ok(LockState::HeldBy(_)) | Err(WriteError::Stale(_)) => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("taking Lease {}", lock.key)),
        }
        tracing::info!(shard, count = claims.len(), "taking namespaces from a shard that has no leader");
        let mut result: Result<()> = Ok(());
        for claim in claims.iter().take_while(|_| fence.is_open()) {
            result = result.and(self.delete(claim, &fence).await);
        }
        if let Some(lock) = self.other_shards.get(shard) {
            lock.release(&self.candidate).await.with_context(|| format!("releasing Lease {}", lock.key))?;
        }
        result
    }

    async fn delete(&self, claim: &Lease, fence: &LeaseFence) -> Result<()> {
        match Write::delete(&Lease::KIND, &claim.metadata) {
            Some(write) => self.send(&write, fence).await,
            None => Ok(()),
        }
    }

    /// A write that loses a race is no failure, because the winner's write triggers the next pass.
    async fn send(&self, write: &Write, fence: &LeaseFence) -> Result<()> {
        match writer::send(&self.cache, fence, write).await {
            Ok(_) | Err(WriteError::Stale(_)) => Ok(()),
            Err(error) => Err(error).with_context(|| write.to_string()),
        }
    }
}
