//! Asks the hooks that change nothing, and keeps their replies.

use std::hash::Hash;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use capstan_limits::{Slot, Slots, weight};
use capstan_runtime::{Background, Backoff, LeaseFence, View, Wait, WaitingFor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::request::{MAX_REPLY_BYTES, Request};
use crate::{Extensions, Handler};

/// No watch reports that an extension would answer differently now, so each question is repeated after about this time.
const REFRESH: Duration = Duration::from_secs(600);
/// How long a reconcile waits for a first reply. Most come sooner, which saves a second reconcile.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// The bytes of all the replies that are kept.
static KEPT_BYTES: LazyLock<Slots> = LazyLock::new(|| Slots::new(64 << 20, 48 << 20));

/// Why there is no reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum QueryError {
    /// The first call is under way. Nothing new is known, so a status that is current should stay as it is.
    Pending(Wait),
    Failed(Wait),
}

impl QueryError {
    pub fn wait(&self) -> &Wait {
        match self {
            Self::Pending(wait) | Self::Failed(wait) => wait,
        }
    }
}

impl From<Wait> for QueryError {
    fn from(wait: Wait) -> Self {
        Self::Failed(wait)
    }
}

struct Answer {
    body: String,
    /// False if there was no room to keep the reply. It is then read only once. Until then it counts as a call in
    /// flight, so that such replies cannot pile up.
    is_kept: bool,
    _slot: Slot,
}

/// A handler's decoded reply.
pub struct Answered<R> {
    pub reply: R,
    title: String,
    query: Arc<Background<Answer>>,
}

impl<R> Answered<R> {
    /// For a reply that cannot be used. The handler will be asked again soon, as after a failed call.
    pub fn reject(&self, problem: &str) -> QueryError {
        reject(&self.title, &self.query, problem)
    }
}

fn reject(title: &str, query: &Background<Answer>, problem: &str) -> QueryError {
    query.reject();
    QueryError::Failed(Wait::new(
        WaitingFor::Extension,
        format!("{title} gave a reply that is not valid: {problem}"),
    ))
}

impl Extensions {
    /// The handler's reply to a request with these fields. The reply is reused for as long as each reconcile of the
    /// object asks the same.
    pub async fn ask<R: DeserializeOwned>(
        &self,
        view: &View,
        handler: &Handler,
        fields: &Value,
    ) -> Result<Answered<R>, QueryError> {
        self.ask_about(view, handler, fields, || fields.clone()).await
    }

    /// [`Self::ask`], for a request with fields that change without changing the question. The reply is reused while
    /// `subject` stays the same.
    pub async fn ask_about<R: DeserializeOwned>(
        &self,
        view: &View,
        handler: &Handler,
        subject: &(impl Hash + Sync),
        fields: impl FnOnce() -> Value,
    ) -> Result<Answered<R>, QueryError> {
        let query = view.memo::<Background<Answer>>(&(handler.identity(), subject));
        let (is_due, is_first) = {
            let progress = query.progress();
            (progress.is_due(), progress.last.is_none())
        };
        if is_due {
            query.start(run(Request::new(&self.endpoints, handler, fields()), handler.namespace.clone()));
        }
        if is_first && self.waits_for_replies {
            query.first_result().await;
        } else if is_first && is_due {
            // Replies that are not kept must all arrive within one reconcile, or it would ask for the first again.
            let has_room = KEPT_BYTES.try_take(&handler.namespace, MAX_REPLY_BYTES).is_some();
            let patience = if has_room { BRIEF_WAIT } else { handler.timeout };
            _ = view.without_worker(tokio::time::timeout(patience, query.first_result())).await;
        }
        query.subscribe(view);
        let last = query.progress().last.clone();
        let last = last.ok_or_else(|| {
            QueryError::Pending(Wait::new(
                WaitingFor::Extension,
                format!("{} has not answered yet", handler.title()),
            ))
        })?;
        let answer = last?;
        if !answer.is_kept {
            query.forget();
        }
        let reserved = capstan_limits::reserve(weight::of_json(&answer.body)).await;
        let title = handler.title();
        reserved.map_err(|exceeded| reject(&title, &query, &exceeded.to_string()))?;
        let reply = serde_json::from_str(&answer.body)
            .map_err(|_| reject(&title, &query, "a field has the wrong type"))?;
        Ok(Answered { reply, title, query })
    }
}

async fn run(request: Request, namespace: String) -> Result<(Answer, Duration), Wait> {
    let (reply, turn) = request.send(&LeaseFence::always_open()).await?;
    let room = KEPT_BYTES.try_take(&namespace, reply.body.len());
    // The back-off's jitter keeps a fleet that was asked about together from being asked about together again.
    let delay = Backoff { first: REFRESH, longest: REFRESH }.after(1);
    Ok((Answer { body: reply.body, is_kept: room.is_some(), _slot: room.unwrap_or(turn) }, delay))
}
