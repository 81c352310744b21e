//! How far each resource has got in each cluster. A Binding has no place for that, nor for the cause of a refusal.
//!
//! Losing this in a restart costs one more round over the resources that are not recorded as applied.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use capstan_api::{ClusterResourceSet, MetaExt, PayloadRef, SignedDuration, Timestamp};
use capstan_runtime::Subscribers;
use parking_lot::Mutex;

const FIRST_DELAY: SignedDuration = SignedDuration::from_secs(1);
const LONGEST_DELAY: SignedDuration = SignedDuration::from_mins(2);
/// Far longer than the longest delay, so only what nobody tries any more is forgotten.
const KEPT_FOR: SignedDuration = SignedDuration::from_mins(10);

/// One resource of one set.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot(String);

impl Slot {
    pub(super) fn new(set: &ClusterResourceSet, resource: &PayloadRef) -> Self {
        Self(format!("{} {resource}", set.metadata.uid()))
    }
}

/// The work on one version of a resource. The first round tries all its objects, and each later one those refused.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Attempt {
    pub hash: Option<String>,
    /// The positions of the objects that this round has yet to try. A pass that is cut short leaves some.
    pub ahead: VecDeque<usize>,
    pub refusals: BTreeMap<usize, String>,
    pub rounds: u32,
    /// When an object was last tried.
    pub at: Timestamp,
}

impl Attempt {
    pub(super) fn is_complete(&self) -> bool {
        self.ahead.is_empty() && self.refusals.is_empty()
    }

    /// `None` in the middle of a round.
    pub(super) fn next_round(&self) -> Option<Timestamp> {
        let doubled = FIRST_DELAY.saturating_mul(2_i32.saturating_pow(self.rounds.saturating_sub(1)));
        self.at.checked_add(doubled.min(LONGEST_DELAY)).ok().filter(|_| self.ahead.is_empty())
    }

    pub(super) fn refusal(&self) -> Option<String> {
        let first = self.refusals.values().next()?;
        Some(match self.refusals.len() {
            1 => first.clone(),
            count => format!("{first} (the first of {count} objects)"),
        })
    }
}

/// Those of one cluster.
#[derive(Clone, Debug, Default)]
pub(super) struct Attempts {
    pub by_slot: BTreeMap<Slot, Attempt>,
    /// When a CRD was last sent.
    pub defined_at: Option<Timestamp>,
}

impl Attempts {
    pub(super) fn at_version(&self, slot: &Slot, hash: &Option<String>) -> Option<&Attempt> {
        self.by_slot.get(slot).filter(|attempt| attempt.hash == *hash)
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// By the UID of the Binding, so that deleting one starts afresh.
    clusters: Mutex<HashMap<String, Attempts>>,
    /// Woken when the refusals change.
    pub readers: Arc<Subscribers>,
}

impl Ledger {
    pub(super) fn of(&self, binding: &str) -> Attempts {
        self.clusters.lock().get(binding).cloned().unwrap_or_default()
    }

    pub(super) fn edit<T>(&self, binding: &str, edit: impl FnOnce(&mut Attempts) -> T) -> T {
        let mut clusters = self.clusters.lock();
        let attempts = clusters.entry(binding.to_owned()).or_default();
        let result = edit(attempts);
        if attempts.by_slot.is_empty() {
            clusters.remove(binding);
        }
        result
    }

    pub(super) fn forget_abandoned(&self, now: Timestamp) {
        self.clusters.lock().retain(|_, attempts| {
            attempts.by_slot.retain(|_, attempt| now.duration_since(attempt.at) < KEPT_FOR);
            !attempts.by_slot.is_empty()
        });
    }
}
