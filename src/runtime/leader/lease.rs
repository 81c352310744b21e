//! Acquires, renews and releases one Lease, in a way that is compatible with client-go's leader election.

use std::time::Duration;

use capstan_meta::{Key, Namespace, Resource, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use tokio::time::Instant;

use crate::cache::{Cache, ObjectHeader};
use crate::client::ApiClient;
use crate::fence::LeaseFence;
use crate::write::Write;
use crate::write::writer::{self, WriteError};

/// This process, as a candidate for Leases.
pub(crate) struct Candidate {
    /// The writer needs a cache. This one watches nothing, so every read goes to the API server.
    pub cache: Cache,
    pub identity: String,
    pub duration: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum LockState {
    /// This process holds the Lease, or the Lease is optional and its namespace is missing or being deleted.
    Acquired,
    HeldBy(String),
}

pub(crate) struct LeaseLock {
    pub key: Key,
    /// Whether the Lease counts only while its namespace exists.
    pub is_optional: bool,
    /// The record as last seen, and since when by our own clock. Other hosts' timestamps are never trusted.
    seen: Option<(LeaseSpec, Instant)>,
}

impl LeaseLock {
    pub(crate) fn new(key: Key, is_optional: bool) -> Self {
        Self { key, is_optional, seen: None }
    }

    /// Acquires or renews the Lease, unless another candidate holds it. Every write is conditional, so if two
    /// candidates try at once, one fails.
    pub(crate) async fn acquire_or_renew(&mut self, candidate: &Candidate) -> Result<LockState, WriteError> {
        let Some(live) = self.read(candidate).await? else {
            // Deleting a Lease does not stop its holder, so the duration of the last renewal still has to expire.
            let last = self.seen.as_ref().map(|(record, _)| record.clone());
            if let Some(holder) =
                last.and_then(|last| self.other_holder(&last, &candidate.identity, Instant::now()))
            {
                return Ok(LockState::HeldBy(holder));
            }
            if !self.is_optional || self.is_namespace_open(candidate).await? {
                let metadata = json!({"namespace": self.key.namespace, "name": self.key.name});
                let lease = json!({"metadata": metadata, "spec": candidate.record(None)});
                // Unlike a POST, an apply names its object, so RBAC can allow this one Lease alone.
                writer::send(
                    &candidate.cache,
                    &LeaseFence::always_open(),
                    &Write::apply_new("capstan", &Lease::KIND, lease),
                )
                .await?;
            }
            return Ok(LockState::Acquired);
        };
        let record = live.spec.clone().unwrap_or_default();
        if let Some(holder) = self.other_holder(&record, &candidate.identity, Instant::now()) {
            return Ok(LockState::HeldBy(holder));
        }
        candidate.replace(&live, candidate.record(Some(record))).await.map(|()| LockState::Acquired)
    }

    /// Notes the Lease's record without trying to acquire it. So when a leader dies, all its Leases expire together, and not
    /// one after the other. If the read fails, the wait is only longer.
    pub(crate) async fn observe(&mut self, candidate: &Candidate) {
        if let Ok(Some(Lease { spec: Some(record), .. })) = self.read(candidate).await {
            self.other_holder(&record, &candidate.identity, Instant::now());
        }
    }

    /// Releases the Lease, so that the next candidate does not have to wait for it to expire.
    pub(crate) async fn release(&self, candidate: &Candidate) -> Result<(), WriteError> {
        let Some(live) = self.read(candidate).await? else { return Ok(()) };
        let ours =
            live.spec.clone().filter(|record| record.holder_identity.as_ref() == Some(&candidate.identity));
        let Some(record) = ours else { return Ok(()) };
        let vacant =
            LeaseSpec { holder_identity: Some(String::new()), lease_duration_seconds: Some(1), ..record };
        candidate.replace(&live, vacant).await
    }

    /// Who last took the Lease and has not released it, even if it has expired.
    pub(crate) async fn last_holder(&self, candidate: &Candidate) -> Result<Option<String>, WriteError> {
        let holder = self.read(candidate).await?.and_then(|lease| lease.spec?.holder_identity);
        Ok(holder.filter(|holder| !holder.is_empty()))
    }

    /// The Lease's holder, if that is another candidate. The Lease expires once its record has stayed unchanged for its
    /// duration.
    fn other_holder(&mut self, record: &LeaseSpec, identity: &str, now: Instant) -> Option<String> {
        let unchanged = self.seen.take().filter(|(seen, _)| seen == record);
        let (_, since) = self.seen.insert(unchanged.unwrap_or_else(|| (record.clone(), now)));
        let duration =
            Duration::from_secs(record.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0));
        let holder = record.holder_identity.clone().filter(|holder| !holder.is_empty() && holder != identity);
        holder.filter(|_| now < *since + duration)
    }

    async fn read(&self, candidate: &Candidate) -> Result<Option<Lease>, WriteError> {
        let json = candidate.cache.client().get(&Lease::KIND, &self.key).await?;
        json.map(|json| serde_json::from_str(&json))
            .transpose()
            .map_err(|error| WriteError::Api(error.into()))
    }

    /// Nothing can be created in a namespace that is being deleted.
    async fn is_namespace_open(&self, candidate: &Candidate) -> Result<bool, WriteError> {
        let json =
            candidate.cache.client().get(&Namespace::KIND, &Key::cluster_scoped(&self.key.namespace)).await?;
        Ok(json.is_some_and(|json| {
            !ObjectHeader::of(&json).is_ok_and(|found| found.deletion_timestamp.is_some())
        }))
    }
}

impl Candidate {
    pub(crate) fn new(client: ApiClient, duration: Duration) -> Self {
        let host = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME"));
        let identity = format!("{}_{:016x}", host.as_deref().unwrap_or("capstan"), rand::random::<u64>());
        Self { cache: Cache::new(client, ""), identity, duration }
    }

    /// The Lease's spec after this candidate has renewed `last`, or has taken it over.
    fn record(&self, last: Option<LeaseSpec>) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        let transitions =
            last.as_ref().map_or(0, |last| last.lease_transitions.unwrap_or(0).saturating_add(1));
        let taken = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            acquire_time: now.clone(),
            lease_transitions: Some(transitions),
            ..LeaseSpec::default()
        };
        LeaseSpec {
            renew_time: now,
            lease_duration_seconds: Some(self.duration.as_secs_f64().ceil() as i32),
            ..last.filter(|last| last.holder_identity == taken.holder_identity).unwrap_or(taken)
        }
    }

    async fn replace(&self, live: &Lease, record: LeaseSpec) -> Result<(), WriteError> {
        match Write::edit(live, &Lease { spec: Some(record), ..live.clone() }) {
            Some(write) => writer::send(&self.cache, &LeaseFence::always_open(), &write).await.map(drop),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(holder: &str, renewed: &str) -> LeaseSpec {
        let record = json!({"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": renewed});
        serde_json::from_value(record).unwrap()
    }

    #[test]
    fn a_lease_expires_by_our_clock_from_its_last_change_whatever_time_it_shows() {
        let (mut lock, start) = (LeaseLock::new(Key::new("a", "a"), false), Instant::now());
        let mut is_held = |renewed, seconds| {
            lock.other_holder(&record("them", renewed), "us", start + Duration::from_secs(seconds)).is_some()
        };
        let (past, future) = ("1999-01-01T00:00:00.000000Z", "2999-01-01T00:00:00.000000Z");
        assert!(is_held(past, 0) && is_held(past, 14));
        assert!(is_held(future, 14) && is_held(future, 28));
        assert!(!is_held(future, 29));
    }

    #[test]
    fn a_vacant_lease_and_our_own_have_no_other_holder() {
        for holder in ["", "us"] {
            let record = record(holder, "2026-01-01T00:00:00.000000Z");
            assert_eq!(
                LeaseLock::new(Key::new("a", "a"), false).other_holder(&record, "us", Instant::now()),
                None
            );
        }
    }
}
