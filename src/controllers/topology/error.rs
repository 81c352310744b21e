//! The error of a topology whose desired state cannot be computed.

use capstan_api::contract::LookupError;
use capstan_extensions::QueryError;
use capstan_limits::Exceeded;
use capstan_runtime::{Wait, WaitingFor};

use super::status::{AWAITING_EXTENSION, FAILED, TEMPLATE_MISSING};

/// Why none of the topology's objects is changed.
#[derive(Debug)]
pub struct TopologyError {
    /// The reason for the TopologyReconciled condition.
    pub reason: &'static str,
    pub wait: Wait,
    /// True if an extension has yet to give its first reply. Nothing is known to be wrong then.
    pub is_pending: bool,
}

impl TopologyError {
    pub(super) fn new(reason: &'static str, wait: Wait) -> Self {
        Self { reason, wait, is_pending: false }
    }

    pub(super) fn missing_template(message: String) -> Self {
        Self::new(TEMPLATE_MISSING, Wait::new(WaitingFor::ValidSpec, message))
    }
}

impl From<String> for TopologyError {
    fn from(message: String) -> Self {
        Wait::new(WaitingFor::ValidSpec, message).into()
    }
}

impl From<Exceeded> for TopologyError {
    fn from(exceeded: Exceeded) -> Self {
        format!("The topology cannot be built: {exceeded}").into()
    }
}

impl From<Wait> for TopologyError {
    fn from(wait: Wait) -> Self {
        Self::new(FAILED, wait)
    }
}

impl From<LookupError> for TopologyError {
    fn from(unusable: LookupError) -> Self {
        Wait::new(WaitingFor::ReadableObject, unusable.message).into()
    }
}

impl From<QueryError> for TopologyError {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::Pending(wait) => Self { reason: AWAITING_EXTENSION, wait, is_pending: true },
            QueryError::Failed(wait) => wait.into(),
        }
    }
}
