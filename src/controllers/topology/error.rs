//! The error of a topology whose desired state cannot be computed.

use capstan_api::contract::LookupError;
use capstan_limits::Exceeded;
use capstan_runtime::{Wait, WaitingFor};

use super::status::{FAILED, TEMPLATE_MISSING};

/// Why none of the topology's objects is changed.
#[derive(Debug)]
pub struct TopologyError {
    /// The reason for the TopologyReconciled condition.
    pub reason: &'static str,
    pub wait: Wait,
}

impl TopologyError {
    pub(super) fn missing_template(message: String) -> Self {
        Self { reason: TEMPLATE_MISSING, wait: Wait::new(WaitingFor::ValidSpec, message) }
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
        Self { reason: FAILED, wait }
    }
}

impl From<LookupError> for TopologyError {
    fn from(unusable: LookupError) -> Self {
        Wait::new(WaitingFor::ReadableObject, unusable.message).into()
    }
}
