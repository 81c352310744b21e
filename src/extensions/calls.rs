//! Calls the hooks that may have effects. A controller reads a [`HookState`] while it observes, and its planner adds the
//! call to the plan if one is due.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::hooks::Hook;
use capstan_api::{ExtensionConfig, Resource};
use capstan_runtime::{Action, Background, Executor, LeaseFence, View, Wait, WaitingFor, Write};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;

use crate::request::Request;
use crate::{Extensions, Handler};

/// How long a handler's consent counts. If another handler blocks for longer, it is asked again afterwards, so that all
/// of them have agreed at about the same time.
const CONSENT_LASTS: Duration = Duration::from_secs(60);

/// What is known of a hook, over all its handlers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HookState {
    pub hook: Hook,
    pub outcome: HookOutcome,
    /// Whether the plan should have the call.
    pub is_due: bool,
}

/// Each message names the handlers that it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HookOutcome {
    /// Every handler has agreed, or there is none.
    Passed,
    /// No reply has come yet. A status that already reports on this hook should stay as it is.
    Pending(String),
    Blocked(String),
    Failed(String),
}

impl HookState {
    pub fn passed(hook: Hook) -> Self {
        Self { hook, outcome: HookOutcome::Passed, is_due: false }
    }

    /// `None` if the hook has passed.
    pub fn wait(&self) -> Option<Wait> {
        match &self.outcome {
            HookOutcome::Passed => None,
            HookOutcome::Pending(message) | HookOutcome::Blocked(message) => {
                Some(Wait::new(WaitingFor::Hook, message))
            }
            HookOutcome::Failed(message) => Some(Wait::new(WaitingFor::Extension, message)),
        }
    }

    /// Whether a condition with this message should stay as it is. After a restart the replies are lost, and until the
    /// next one comes, the stored message is the latest news of this hook.
    pub fn is_reported_in(&self, message: &str) -> bool {
        matches!(self.outcome, HookOutcome::Pending(_)) && message.contains(&format!("{} handler", self.hook))
    }

    /// The action that calls the handlers that are due, if there are any. `fields` are the request's own fields.
    pub fn call(&self, fields: impl FnOnce() -> Value) -> Option<Write> {
        let hook = self.hook;
        self.is_due.then(|| {
            Write::external(&ExtensionConfig::KIND, &hook.to_string(), HookCall { hook, fields: fields() })
        })
    }
}

/// Starts a call, and does not wait for it. Its reply triggers the next reconcile.
#[derive(Clone, Debug, PartialEq)]
pub struct HookCall {
    pub hook: Hook,
    pub fields: Value,
}

impl Action for HookCall {
    type Output = ();

    fn verb(&self) -> &'static str {
        "call"
    }

    fn is_routine(&self) -> bool {
        true
    }
}

/// A handler's message if it blocks, and `None` if it agrees.
type Call = Background<Option<String>>;

/// The hooks of one reconcile.
pub struct HookCalls {
    extensions: Extensions,
    due: Mutex<Vec<(Handler, Arc<Call>)>>,
}

impl Extensions {
    /// Call this once in a reconcile. It also sets the executor of the plan's [`HookCall`]s.
    pub fn calls(&self, view: &View) -> Arc<HookCalls> {
        let calls = Arc::new(HookCalls { extensions: self.clone(), due: Mutex::default() });
        view.set_executor(calls.clone());
        calls
    }
}

impl HookCalls {
    /// The state of a hook that goes to every handler. Replies are kept for as long as each reconcile reads the state
    /// with the same `subject`.
    pub async fn state(
        &self,
        view: &View,
        hook: Hook,
        namespace: &str,
        subject: &(impl Hash + Sync),
    ) -> HookState {
        match self.extensions.handlers(view, hook, namespace).await {
            Ok(handlers) => self.state_of(view, hook, handlers, subject),
            Err(wait) => HookState { hook, outcome: HookOutcome::Failed(wait.message), is_due: false },
        }
    }

    /// [`Self::state`], for these handlers.
    pub fn state_of(
        &self,
        view: &View,
        hook: Hook,
        handlers: Vec<Handler>,
        subject: &impl Hash,
    ) -> HookState {
        let (mut failed, mut blocked, mut pending): (Vec<String>, Vec<String>, Vec<String>) =
            Default::default();
        let (mut due, mut lapsed) = (Vec::new(), Vec::new());
        for handler in handlers {
            let call = view.memo::<Call>(&(handler.identity(), subject));
            call.subscribe(view);
            let (last, is_due, is_running) = {
                let progress = call.progress();
                (progress.last.clone(), progress.is_due(), progress.is_running())
            };
            let unanswered = format!("{} has not answered yet", handler.title());
            match last.map(|result| result.map(Arc::unwrap_or_clone)) {
                Some(Ok(None)) if is_due => {
                    lapsed.push((unanswered, (handler, call)));
                    continue;
                }
                Some(Ok(None)) if !is_running => {}
                Some(Ok(None)) | None => pending.push(unanswered),
                Some(Ok(Some(message))) => blocked.push(message),
                Some(Err(wait)) => failed.push(wait.message),
            }
            if is_due {
                due.push((handler, call));
            }
        }
        if failed.is_empty() && blocked.is_empty() {
            for (unanswered, call) in lapsed {
                pending.push(unanswered);
                due.push(call);
            }
        }
        let outcome = if !failed.is_empty() {
            HookOutcome::Failed([failed, blocked].concat().join(". "))
        } else if !blocked.is_empty() {
            HookOutcome::Blocked(blocked.join(". "))
        } else if !pending.is_empty() {
            HookOutcome::Pending(pending.join(". "))
        } else {
            HookOutcome::Passed
        };
        let is_due = !due.is_empty();
        self.due.lock().extend(due);
        HookState { hook, outcome, is_due }
    }
}

impl Executor<HookCall> for HookCalls {
    fn execute<'a>(&'a self, action: &'a HookCall, fence: &'a LeaseFence) -> BoxFuture<'a, Result<(), Wait>> {
        for (handler, call) in self.due.lock().extract_if(.., |(handler, _)| handler.hook == action.hook) {
            let (request, fence) =
                (Request::new(&self.extensions.endpoints, &handler, action.fields.clone()), fence.clone());
            call.start(async move {
                let (reply, _) = request.send(&fence).await?;
                let Some(delay) =
                    reply.retry_after.filter(|_| handler.hook != Hook::AfterControlPlaneInitialized)
                else {
                    return Ok((None, CONSENT_LASTS));
                };
                let verb = if handler.hook == Hook::UpdateMachine { "is at work" } else { "is blocking" };
                let message = format!("{} {verb}: {}", handler.title(), reply.message);
                Ok((Some(message.trim_end_matches([':', ' ']).to_owned()), delay))
            });
        }
        Box::pin(std::future::ready(Ok(())))
    }
}
