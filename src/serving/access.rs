//! Asks the API server whose a token is and whether they may read `/metrics`, and briefly remembers the answer.

use std::collections::HashMap;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use capstan_runtime::{ApiClient, ApiError, Review};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

const ALLOWED_FOR: Duration = Duration::from_secs(60);
const REFUSED_FOR: Duration = Duration::from_secs(5);
/// How long after its verdict has lapsed a token is still known to have been allowed.
const FAMILIAR_FOR: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 256;
/// Anyone who reaches the port can send tokens. They must not use up the controllers' share of the API server.
const REVIEW_INTERVAL: Duration = Duration::from_millis(200);
const TIME_LIMIT: Duration = Duration::from_secs(8);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ConditionState {
    Allowed,
    Unauthenticated,
    Forbidden,
    Unknown,
}

pub(super) struct Gate {
    server: ApiClient,
    memory: Mutex<Memory>,
    /// Held during a review, so a token that arrives many times at once is reviewed once.
    turn: tokio::sync::Mutex<Turn>,
    /// A queue of their own for familiar tokens, so that a flood of others cannot lock a scraper out.
    familiar_turn: tokio::sync::Mutex<Turn>,
}

struct Turn {
    next_review: Instant,
    next_warning: Instant,
}

impl Gate {
    pub(super) fn new(server: ApiClient) -> Self {
        let turn = || Turn { next_review: Instant::now(), next_warning: Instant::now() };
        Self { server, memory: Mutex::default(), turn: turn().into(), familiar_turn: turn().into() }
    }

    pub(super) async fn judge(&self, token: &str) -> ConditionState {
        let remembered = self.memory.lock().recall(token);
        match remembered {
            Some(verdict) => verdict,
            None => timeout(TIME_LIMIT, self.judge_in_turn(token)).await.unwrap_or(ConditionState::Unknown),
        }
    }

    async fn judge_in_turn(&self, token: &str) -> ConditionState {
        let queue = if self.memory.lock().is_familiar(token) { &self.familiar_turn } else { &self.turn };
        let mut turn = queue.lock().await;
        if let Some(verdict) = self.memory.lock().recall(token) {
            return verdict;
        }
        sleep_until(turn.next_review).await;
        turn.next_review = Instant::now() + REVIEW_INTERVAL;
        let verdict = self.ask(token).await.unwrap_or_else(|error| {
            if Instant::now() >= turn.next_warning {
                turn.next_warning = Instant::now() + WARNING_INTERVAL;
                // A refusal could quote the request.
                let error = error.to_string().replace(token, "***");
                tracing::warn!(error, "cannot check access to /metrics");
            }
            ConditionState::Unknown
        });
        self.memory.lock().remember(token, verdict);
        verdict
    }

    async fn ask(&self, token: &str) -> Result<ConditionState, ApiError> {
        let status = self.server.review(Review::Token, json!({"token": token})).await?;
        if status["authenticated"] != true {
            return Ok(ConditionState::Unauthenticated);
        }
        let user: &Value = &status["user"];
        let question = json!({
            "user": user["username"],
            "uid": user["uid"],
            "groups": user["groups"],
            "extra": user["extra"],
            "nonResourceAttributes": {"verb": "get", "path": "/metrics"},
        });
        let status = self.server.review(Review::Access, question).await?;
        Ok(if status["allowed"] == true { ConditionState::Allowed } else { ConditionState::Forbidden })
    }
}

/// Verdicts and when they lapse, by the token's hash.
#[derive(Default)]
struct Memory(HashMap<Vec<u8>, (ConditionState, Instant)>);

impl Memory {
    fn recall(&self, token: &str) -> Option<ConditionState> {
        self.0.get(&hash(token)).filter(|(_, until)| Instant::now() < *until).map(|(verdict, _)| *verdict)
    }

    fn is_familiar(&self, token: &str) -> bool {
        self.0.get(&hash(token)).is_some_and(|(verdict, _)| *verdict == ConditionState::Allowed)
    }

    fn remember(&mut self, token: &str, verdict: ConditionState) {
        let now = Instant::now();
        self.0.remove(&hash(token));
        self.0.retain(|_, (verdict, until)| {
            now < *until || (*verdict == ConditionState::Allowed && now < *until + FAMILIAR_FOR)
        });
        if self.0.len() < MAX_REMEMBERED {
            let time = if verdict == ConditionState::Allowed { ALLOWED_FOR } else { REFUSED_FOR };
            self.0.insert(hash(token), (verdict, now + time));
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
    async fn verdicts_lapse_and_a_flood_of_tokens_pushes_none_out() {
        let mut memory = Memory::default();
        memory.remember("good", ConditionState::Allowed);
        memory.remember("bad", ConditionState::Forbidden);
        (0..1000).for_each(|number| memory.remember(&number.to_string(), ConditionState::Unauthenticated));
        assert_eq!(memory.0.len(), MAX_REMEMBERED);
        let recall = || (memory.recall("good"), memory.recall("bad"));
        assert_eq!(recall(), (Some(ConditionState::Allowed), Some(ConditionState::Forbidden)));
        tokio::time::advance(REFUSED_FOR).await;
        assert_eq!(recall(), (Some(ConditionState::Allowed), None));
        tokio::time::advance(ALLOWED_FOR).await;
        assert_eq!(recall(), (None, None));
        memory.remember("another", ConditionState::Unauthenticated);
        assert!(memory.is_familiar("good") && !memory.is_familiar("bad"));
    }
}
