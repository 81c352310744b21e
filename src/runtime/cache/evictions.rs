//! The API server's recent answers to evictions. A refusal changes no object, so it cannot be read from anywhere else.
//!
//! Losing this in a restart costs one early retry for each Pod.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_meta::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::client::ApiError;
use crate::subscriptions::Subscribers;

/// Far longer than the time between two attempts, so only Pods that are no longer being evicted are forgotten.
const KEPT_FOR: SignedDuration = SignedDuration::from_mins(10);

/// The latest attempt to evict one Pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EvictionAttempt {
    pub at: Timestamp,
    /// The number of attempts so far, including this one.
    pub count: u32,
    /// What the planner gave to [`crate::Write::evict`].
    pub budget_version: Option<String>,
    /// The error's message, if the attempt failed.
    pub refusal: Option<String>,
    pub refusal_code: Option<u16>,
}

#[derive(Default)]
pub(crate) struct Evictions {
    /// By the Pod's UID, which is also the topic that readers subscribe to.
    attempts: Mutex<HashMap<String, EvictionAttempt>>,
    pub subscribers: Arc<Subscribers>,
}

impl Evictions {
    pub(crate) fn latest(&self, uid: &str) -> Option<EvictionAttempt> {
        self.attempts.lock().get(uid).cloned()
    }

    pub(crate) fn record(&self, uid: &str, budget_version: Option<String>, error: Option<&ApiError>) {
        let (refusal, refusal_code) = (error.map(ToString::to_string), error.and_then(ApiError::code));
        let at = Timestamp::now();
        let mut attempts = self.attempts.lock();
        attempts.retain(|_, attempt| at.duration_since(attempt.at) < KEPT_FOR);
        let count = attempts.get(uid).map_or(1, |before| before.count.saturating_add(1));
        attempts.insert(uid.to_owned(), EvictionAttempt { at, count, budget_version, refusal, refusal_code });
        drop(attempts);
        self.subscribers.notify(&uid);
    }
}
