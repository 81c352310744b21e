//! How a request fails, and what that says about the server.

use std::time::Duration;

use serde_json::Value;

const MAX_REFUSAL_BYTES: usize = 2_000;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Refused {
        code: u16,
        message: String,
        /// Tells "no such object" from "no such kind", which are both 404.
        names_object: bool,
    },
    #[error("{0:?} is not a valid name")]
    BadName(String),
    #[error("this manager no longer leads")]
    Deposed,
    #[error("the cluster cannot be reached")]
    CutOff,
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

    /// Whether a write that ended this way may have been stored all the same.
    pub(in crate::runtime) fn is_inconclusive(&self) -> bool {
        match self {
            Self::Refused { code, .. } => *code >= 500,
            Self::BadName(_) | Self::Deposed => false,
            Self::CutOff | Self::TooLarge | Self::TimedOut(_) | Self::Transport(_) => true,
        }
    }

    /// Whether the trouble may be with the whole server, and not with this request.
    pub(in crate::runtime) fn may_be_outage(&self) -> bool {
        matches!(self, Self::Refused { code: 401 | 429 | 500.., .. } | Self::TimedOut(_) | Self::Transport(_))
    }

    pub fn refusal(code: u16, status: &Value) -> Self {
        // Before it names a mistyped field, the server quotes the whole object.
        let text = status["message"].as_str();
        let message =
            text.map(|text| &text[text.rfind("strict decoding error: ").unwrap_or(0)..]).map_or_else(
                || format!("the server answered with status {code}"),
                |text| text[..text.floor_char_boundary(MAX_REFUSAL_BYTES)].to_owned(),
            );
        Self::Refused { code, message, names_object: status["details"]["name"].is_string() }
    }

    /// Keeps the innermost cause: the layers around it only repeat that a request failed.
    pub(in crate::runtime) fn transport(error: &(dyn std::error::Error + 'static)) -> Self {
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        Self::Transport(root.to_string())
    }
}

impl From<http::Error> for ApiError {
    fn from(error: http::Error) -> Self {
        Self::transport(&error)
    }
}
