//! How a request fails, and what that says about the server.

use std::time::Duration;

use serde_json::Value;

use crate::client::redact;

/// A server that asks for a longer wait is asked again after this one.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        /// Tells "no such object" from "no such kind", which are both 404.
        names_object: bool,
        /// How long the server asks the client to wait.
        retry_after: Option<Duration>,
        is_namespace_terminating: bool,
    },
    #[error("{0:?} is not a valid name")]
    BadName(String),
    #[error("this manager no longer leads")]
    NotLeader,
    #[error("the cluster cannot be reached")]
    Disconnected,
    #[error("the reply is too large")]
    TooLarge,
    #[error("no reply within {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("{0}")]
    Transport(String),
}

impl ApiError {
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_object_gone(&self) -> bool {
        matches!(self, Self::Refused { code: 404, names_object: true, .. })
    }

    /// Whether a create was refused because its namespace is being deleted.
    pub fn is_namespace_terminating(&self) -> bool {
        matches!(self, Self::Refused { is_namespace_terminating: true, .. })
    }

    pub fn retry_after(&self) -> Option<Duration> {
        match self {
            Self::Refused { retry_after, .. } => *retry_after,
            _ => None,
        }
    }

    /// Whether the server only wants the same request later.
    pub(crate) fn is_throttling(&self) -> bool {
        self.code() == Some(429) || self.retry_after().is_some()
    }

    /// Whether a write that ended this way may have been stored nevertheless.
    pub(crate) fn is_inconclusive(&self) -> bool {
        match self {
            Self::Refused { code, .. } => *code >= 500,
            Self::BadName(_) | Self::NotLeader => false,
            Self::Disconnected | Self::TooLarge | Self::TimedOut(_) | Self::Transport(_) => true,
        }
    }

    /// Whether the cause may be an outage of the server, rather than this request.
    pub(crate) fn may_be_outage(&self) -> bool {
        matches!(self, Self::Refused { code: 401 | 429 | 500.., .. } | Self::TimedOut(_) | Self::Transport(_))
    }

    /// `status` is the Status object in the reply.
    pub fn refusal(code: u16, status: &Value) -> Self {
        Self::refusal_with_delay(code, status, None)
    }

    /// `seconds` is from the Retry-After header, which a proxy may send with no Status.
    pub(crate) fn refusal_with_delay(code: u16, status: &Value, seconds: Option<u64>) -> Self {
        // A server written in Go may send its whole error value, which has the Status in this field.
        let status = status.get("ErrStatus").unwrap_or(status);
        let message = match status["message"].as_str() {
            // Before it names a mistyped field, the server quotes the whole object.
            Some(text) => redact::without_values(&text[text.rfind("strict decoding error: ").unwrap_or(0)..]),
            None => format!("the server answered with status {code}"),
        };
        let details = &status["details"];
        let seconds =
            seconds.or_else(|| details["retryAfterSeconds"].as_u64()).filter(|seconds| *seconds > 0);
        let mut causes = details["causes"].as_array().into_iter().flatten();
        Self::Refused {
            code,
            message,
            names_object: details["name"].is_string(),
            retry_after: seconds.map(|seconds| Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER)),
            is_namespace_terminating: causes.any(|cause| cause["reason"] == "NamespaceTerminating"),
        }
    }

    /// Redacts from the message any text that it repeats from `object`.
    pub(crate) fn without_text_of(mut self, object: &Value) -> Self {
        if let Self::Refused { message, .. } = &mut self {
            *message = redact::without_text_of(object, message);
        }
        self
    }

    /// Keeps the innermost cause: the layers around it only repeat that a request failed.
    pub(crate) fn transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Transport(root.to_string())
    }
}

impl From<http::Error> for ApiError {
    fn from(error: http::Error) -> Self {
        Self::transport(&error)
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::transport(&error)
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Transport(format!("the reply is not what an API server sends ({:?} error)", error.classify()))
    }
}
