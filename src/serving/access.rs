//! Authenticates and authorizes requests for `/metrics` through the API server, and briefly caches each decision.

use std::collections::HashMap;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use capstan_runtime::{ApiClient, ApiError, Review};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

const ALLOWED_FOR: Duration = Duration::from_secs(60);
const REFUSED_FOR: Duration = Duration::from_secs(5);
/// How long a token that was allowed still gets the priority queue after its decision has expired.
const PRIORITY_FOR: Duration = Duration::from_secs(600);
const MAX_CACHED: usize = 256;
/// The least time between two reviews in one queue. Anyone who reaches the port can send tokens, and those must not use
/// up the controllers' share of the API server.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);
const TIME_LIMIT: Duration = Duration::from_secs(8);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Allowed,
    Unauthenticated,
    Forbidden,
    Unknown,
}

pub(super) struct Authorizer {
    client: ApiClient,
    /// What a caller must be allowed: a verb, and a non-resource URL.
    pub permission: (&'static str, &'static str),
    decisions: Mutex<DecisionCache>,
    /// Locked during a review, so that a token which arrives many times at once is reviewed once.
    queue: tokio::sync::Mutex<ReviewQueue>,
    /// A separate queue for tokens that were allowed recently, so that a flood of other tokens cannot lock a scraper
    /// out.
    priority_queue: tokio::sync::Mutex<ReviewQueue>,
}

struct ReviewQueue {
    next_review: Instant,
    next_warning: Instant,
}

impl Authorizer {
    pub(super) fn new(client: ApiClient, permission: (&'static str, &'static str)) -> Self {
        let queue = || ReviewQueue { next_review: Instant::now(), next_warning: Instant::now() };
        Self {
            client,
            permission,
            decisions: Mutex::default(),
            queue: queue().into(),
            priority_queue: queue().into(),
        }
    }

    pub(super) async fn authorize(&self, token: &str) -> Decision {
        let cached = self.decisions.lock().get(token);
        match cached {
            Some(decision) => decision,
            None => timeout(TIME_LIMIT, self.authorize_in_queue(token)).await.unwrap_or(Decision::Unknown),
        }
    }

    async fn authorize_in_queue(&self, token: &str) -> Decision {
        let lock = if self.decisions.lock().was_allowed_recently(token) {
            &self.priority_queue
        } else {
            &self.queue
        };
        let mut queue = lock.lock().await;
        if let Some(decision) = self.decisions.lock().get(token) {
            return decision;
        }
        sleep_until(queue.next_review).await;
        queue.next_review = Instant::now() + REVIEW_INTERVAL;
        let decision = self.review(token).await.unwrap_or_else(|error| {
            if Instant::now() >= queue.next_warning {
                queue.next_warning = Instant::now() + WARNING_INTERVAL;
                // The API server's error could quote the request.
                let error = error.to_string().replace(token, "***");
                tracing::warn!(error, "cannot check access to {}", self.permission.1);
            }
            Decision::Unknown
        });
        self.decisions.lock().insert(token, decision);
        decision
    }

    async fn review(&self, token: &str) -> Result<Decision, ApiError> {
        let status = self.client.review(Review::Token, json!({"token": token})).await?;
        if status["authenticated"] != true {
            return Ok(Decision::Unauthenticated);
        }
        let user: &Value = &status["user"];
        let access_review = json!({
            "user": user["username"],
            "uid": user["uid"],
            "groups": user["groups"],
            "extra": user["extra"],
            "nonResourceAttributes": {"verb": self.permission.0, "path": self.permission.1},
        });
        let status = self.client.review(Review::Access, access_review).await?;
        Ok(if status["allowed"] == true { Decision::Allowed } else { Decision::Forbidden })
    }
}

/// Decisions and their expiry times, by the token's hash.
#[derive(Default)]
struct DecisionCache(HashMap<Vec<u8>, (Decision, Instant)>);

impl DecisionCache {
    fn get(&self, token: &str) -> Option<Decision> {
        self.0.get(&hash(token)).filter(|(_, until)| Instant::now() < *until).map(|(decision, _)| *decision)
    }

    fn was_allowed_recently(&self, token: &str) -> bool {
        self.0.get(&hash(token)).is_some_and(|(decision, _)| *decision == Decision::Allowed)
    }

    fn insert(&mut self, token: &str, decision: Decision) {
        let now = Instant::now();
        self.0.remove(&hash(token));
        self.0.retain(|_, (decision, until)| {
            now < *until || (*decision == Decision::Allowed && now < *until + PRIORITY_FOR)
        });
        if self.0.len() < MAX_CACHED {
            let time = if decision == Decision::Allowed { ALLOWED_FOR } else { REFUSED_FOR };
            self.0.insert(hash(token), (decision, now + time));
        }
    }
}

fn hash(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn decisions_expire_and_a_flood_of_tokens_pushes_none_out() {
        let mut decisions = DecisionCache::default();
        decisions.insert("good", Decision::Allowed);
        decisions.insert("bad", Decision::Forbidden);
        (0..1000).for_each(|number| decisions.insert(&number.to_string(), Decision::Unauthenticated));
        assert_eq!(decisions.0.len(), MAX_CACHED);
        let get = || (decisions.get("good"), decisions.get("bad"));
        assert_eq!(get(), (Some(Decision::Allowed), Some(Decision::Forbidden)));
        tokio::time::advance(REFUSED_FOR).await;
        assert_eq!(get(), (Some(Decision::Allowed), None));
        tokio::time::advance(ALLOWED_FOR).await;
        assert_eq!(get(), (None, None));
        decisions.insert("another", Decision::Unauthenticated);
        assert!(decisions.was_allowed_recently("good") && !decisions.was_allowed_recently("bad"));
    }
}
