//! Why a write, or one of its preconditions, has failed.

use crate::client::ApiError;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// The plan was made from something that has changed since. The next reconcile plans again.
    #[error("{0}")]
    Stale(String),
    #[error("owner {0} does not exist")]
    UnresolvedOwner(String),
    /// A patch was skipped because of a field conflict, and the rest of the plan may depend on it.
    #[error("another field manager keeps undoing it")]
    Contested,
    #[error("its namespace is being deleted")]
    NamespaceTerminating,
    #[error(transparent)]
    Api(ApiError),
}

impl From<ApiError> for WriteError {
    fn from(error: ApiError) -> Self {
        if error.code() == Some(409) || matches!(error, ApiError::NotLeader) || error.is_object_gone() {
            Self::Stale(error.to_string())
        } else if error.is_namespace_terminating() {
            Self::NamespaceTerminating
        } else {
            Self::Api(error)
        }
    }
}
