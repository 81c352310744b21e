//! How far each resource has been applied in each cluster. This is kept in memory, because a Binding has no field for
//! it, nor for the cause of a refusal.
//!
//! If it is lost in a restart, the resources that are not recorded as applied are simply applied once more.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use capstan_api::{ClusterResourceSet, MetaExt, PayloadRef, SignedDuration, Timestamp};
use capstan_runtime::Subscribers;
use parking_lot::Mutex;

const FIRST_DELAY: SignedDuration = SignedDuration::from_secs(1);
const LONGEST_DELAY: SignedDuration = SignedDuration::from_mins(2);
/// This is far longer than the longest delay, so only attempts that are no longer retried are forgotten.
const KEPT_FOR: SignedDuration = SignedDuration::from_mins(10);

/// Identifies one resource of one ClusterResourceSet.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ResourceId(String);

impl ResourceId {
    pub(super) fn new(set: &ClusterResourceSet, resource: &PayloadRef) -> Self {
        Self(format!("{} {resource}", set.metadata.uid()))
    }
}

/// The attempt to apply one version of a resource, in rounds. The first round tries all of its objects, and each later
/// round tries those that were refused.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Attempt {
    pub hash: Option<String>,
    /// The positions of the objects that this round has yet to try. Some are left if a reconcile is interrupted.
    pub remaining: VecDeque<usize>,
    /// The message for each object that was refused, by the object's position.
    pub refusals: BTreeMap<usize, String>,
    pub rounds: u32,
    pub last_tried_at: Timestamp,
}

impl Attempt {
    pub(super) fn is_complete(&self) -> bool {
        self.remaining.is_empty() && self.refusals.is_empty()
    }

    /// When the next round is due, with exponential back-off. `None` in the middle of a round.
    pub(super) fn next_round(&self) -> Option<Timestamp> {
        let doubled = FIRST_DELAY.saturating_mul(2_i32.saturating_pow(self.rounds.saturating_sub(1)));
        self.last_tried_at.checked_add(doubled.min(LONGEST_DELAY)).ok().filter(|_| self.remaining.is_empty())
    }

    pub(super) fn refusal(&self) -> Option<String> {
        let first = self.refusals.values().next()?;
        Some(match self.refusals.len() {
            1 => first.clone(),
            count => format!("{first} (the first of {count} objects)"),
        })
    }
}

/// The attempts in one cluster.
#[derive(Clone, Debug, Default)]
pub(super) struct Attempts {
    pub by_resource: BTreeMap<ResourceId, Attempt>,
    /// When a CRD was last sent.
    pub crd_sent_at: Option<Timestamp>,
}

impl Attempts {
    pub(super) fn for_hash(&self, resource_id: &ResourceId, hash: &Option<String>) -> Option<&Attempt> {
        self.by_resource.get(resource_id).filter(|attempt| attempt.hash == *hash)
    }
}

#[derive(Default)]
pub(super) struct ApplyProgress {
    /// The key is the UID of the Binding, so that deleting a Binding discards its cluster's progress.
    clusters: Mutex<HashMap<String, Attempts>>,
    /// The reconciles to trigger when the refusals change.
    pub subscribers: Arc<Subscribers>,
}

impl ApplyProgress {
    pub(super) fn of(&self, binding_uid: &str) -> Attempts {
        self.clusters.lock().get(binding_uid).cloned().unwrap_or_default()
    }

    pub(super) fn edit<T>(&self, binding_uid: &str, edit: impl FnOnce(&mut Attempts) -> T) -> T {
        let mut clusters = self.clusters.lock();
        let attempts = clusters.entry(binding_uid.to_owned()).or_default();
        let result = edit(attempts);
        if attempts.by_resource.is_empty() {
            clusters.remove(binding_uid);
        }
        result
    }

    pub(super) fn forget_abandoned(&self, now: Timestamp) {
        self.clusters.lock().retain(|_, attempts| {
            attempts.by_resource.retain(|_, attempt| now.duration_since(attempt.last_tried_at) < KEPT_FOR);
            !attempts.by_resource.is_empty()
        });
    }
}
