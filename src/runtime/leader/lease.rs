//! Takes, renews and gives up one Lease, in a way that client-go's elector respects and is respected by.

use std::time::Duration;

use capstan_meta::{Key, Kind, Resource, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::json;
use tokio::time::Instant;

use crate::cache::{Cache, Identity};
use crate::fence::LeaseFence;
use crate::write::Write;
use crate::write::writer::{self, WriteError};

const NAMESPACE: Kind = Kind::new("", "v1", "Namespace", "namespaces");

/// Who contends, and on which terms.
pub(crate) struct Candidate {
    /// Watches nothing: every read is live.
    pub cache: Cache,
    pub identity: String,
    pub duration: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Ours, or in a namespace where nobody can hold it.
    Clear,
    HeldBy(String),
}

pub(crate) struct Claim {
    pub key: Key,
    /// Whether the Lease counts only while its namespace exists.
    is_optional: bool,
    /// The record as last seen, and since when by our own clock. Other hosts' timestamps are never trusted.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Claim {
    pub(crate) fn new(key: Key, is_optional: bool) -> Self {
        Self { key, is_optional, seen: None }
    }

    /// Takes or renews the Lease if it may. Every write is conditional, so of two that try, one fails.
    pub(crate) async fn hold(&mut self, candidate: &Candidate) -> Result<Standing, WriteError> {
        let Some(live) = self.read(candidate).await? else {
            // Deleting a Lease does not stop its holder, whose last term still has to run out.
            let last = self.seen.as_ref().map(|(record, _)| record.clone());
            if let Some(holder) = last.and_then(|last| self.rival(&last, &candidate.identity, Instant::now()))
            {
                return Ok(Standing::HeldBy(holder));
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
            return Ok(Standing::Clear);
        };
        let record = live.spec.clone().unwrap_or_default();
        if let Some(holder) = self.rival(&record, &candidate.identity, Instant::now()) {
            return Ok(Standing::HeldBy(holder));
        }
        candidate.replace(&live, candidate.record(Some(record))).await.map(|()| Standing::Clear)
    }

    /// Lets the next candidate in at once.
    pub(crate) async fn release(&self, candidate: &Candidate) -> Result<(), WriteError> {
        let Some(live) = self.read(candidate).await? else { return Ok(()) };
        let ours =
            live.spec.clone().filter(|record| record.holder_identity.as_ref() == Some(&candidate.identity));
        let Some(record) = ours else { return Ok(()) };
        let vacant =
            LeaseSpec { holder_identity: Some(String::new()), lease_duration_seconds: Some(1), ..record };
        candidate.replace(&live, vacant).await
    }

    /// The other holder, until its record has stood unchanged for the time that it asked for.
    fn rival(&mut self, record: &LeaseSpec, identity: &str, now: Instant) -> Option<String> {
        let unchanged = self.seen.take().filter(|(seen, _)| seen == record);
        let (_, since) = self.seen.insert(unchanged.unwrap_or_else(|| (record.clone(), now)));
        let term = Duration::from_secs(record.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0));
        let holder = record.holder_identity.clone().filter(|holder| !holder.is_empty() && holder != identity);
        holder.filter(|_| now < *since + term)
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
            candidate.cache.client().get(&NAMESPACE, &Key::cluster_scoped(&self.key.namespace)).await?;
        Ok(json
            .is_some_and(|json| !Identity::of(&json).is_ok_and(|found| found.deletion_timestamp.is_some())))
    }
}

impl Candidate {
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
        let (mut claim, start) = (Claim::new(Key::new("a", "a"), false), Instant::now());
        let mut is_held = |renewed, seconds| {
            claim.rival(&record("them", renewed), "us", start + Duration::from_secs(seconds)).is_some()
        };
        let (past, future) = ("1999-01-01T00:00:00.000000Z", "2999-01-01T00:00:00.000000Z");
        assert!(is_held(past, 0) && is_held(past, 14));
        assert!(is_held(future, 14) && is_held(future, 28));
        assert!(!is_held(future, 29));
    }

    #[test]
    fn a_vacant_lease_and_our_own_have_no_rival() {
        for holder in ["", "us"] {
            let record = record(holder, "2026-01-01T00:00:00.000000Z");
            assert_eq!(Claim::new(Key::new("a", "a"), false).rival(&record, "us", Instant::now()), None);
        }
    }
}
