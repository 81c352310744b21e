//! How a reconcile ends.

use std::time::Duration;

use crate::client::ApiError;
use crate::wait::{Wait, WaitingFor};
use crate::write::writer::WriteError;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Nothing is wrong with the manager. The change that ends the wait triggers the next reconcile.
    Waiting(Wait),
    /// This is logged as an error, and the reconcile is retried with back-off.
    Failed(String),
}

/// Why a reconcile stopped early. In each case it is retried with back-off.
#[derive(Debug, thiserror::Error)]
pub enum ReconcileError {
    #[error(transparent)]
    Waiting(#[from] Wait),
    /// A request to the management cluster failed. `request` says what it was for.
    #[error("{request}: {error}")]
    Api { request: String, error: ApiError },
    #[error("{0}")]
    Failed(String),
}

impl ReconcileError {
    pub fn waiting_for(&self) -> Option<WaitingFor> {
        match self {
            Self::Waiting(wait) => Some(wait.reason),
            Self::Api { error, .. } if error.code() == Some(429) => Some(WaitingFor::ApiServer),
            Self::Api { error, .. } if error.is_namespace_terminating() => Some(WaitingFor::Deletion),
            Self::Api { .. } | Self::Failed(_) => None,
        }
    }

    /// For a caller that reports even a failure as a wait. `otherwise` is the reason that a failure gets.
    pub fn into_wait(self, otherwise: WaitingFor) -> Wait {
        let reason = self.waiting_for().unwrap_or(otherwise);
        Wait { reason, message: self.to_string(), retry_after: self.retry_after() }
    }

    pub(crate) fn is_lost_connection(&self) -> bool {
        matches!(self, Self::Api { error: ApiError::Transport(_), .. })
    }

    /// How long the API server has asked the client to wait.
    pub(crate) fn retry_after(&self) -> Duration {
        match self {
            Self::Api { error, .. } => error.retry_after().unwrap_or_default(),
            Self::Waiting(wait) => wait.retry_after,
            Self::Failed(_) => Duration::ZERO,
        }
    }

    /// `request` describes the write or the precondition that failed.
    pub(crate) fn of_write(request: String, is_for_workload: bool, error: WriteError) -> Self {
        let reason = match error {
            WriteError::Stale(_) | WriteError::UnresolvedOwner(_) => WaitingFor::FreshCache,
            WriteError::Contested => WaitingFor::FieldConflict,
            WriteError::NamespaceTerminating => WaitingFor::Deletion,
            // A workload cluster's outage is not the manager's fault, but an invalid request is.
            WriteError::Api(ref error) if is_for_workload && !matches!(error.code(), Some(400 | 422)) => {
                WaitingFor::WorkloadCluster
            }
            WriteError::Api(error) => return Self::Api { request, error },
        };
        Self::Waiting(Wait::new(reason, format!("{request}: {error}")))
    }
}

impl From<ReconcileError> for Outcome {
    fn from(stopped: ReconcileError) -> Self {
        let message = stopped.to_string();
        match stopped.waiting_for() {
            Some(reason) => Self::Waiting(Wait::new(reason, message)),
            None => Self::Failed(message),
        }
    }
}

impl Outcome {
    /// Combines two outcomes of one reconcile. Every failure is kept. Otherwise the later outcome wins.
    pub(crate) fn followed_by(self, later: Self) -> Self {
        match (self, later) {
            (Self::Failed(first), Self::Failed(second)) => Self::Failed(format!("{first}; then {second}")),
            (failed @ Self::Failed(_), _) => failed,
            (_, later) => later,
        }
    }
}
