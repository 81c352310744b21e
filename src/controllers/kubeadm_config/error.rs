//! The reasons why a KubeadmConfig has no bootstrap data.

use capstan_api::pki::SecretError;
use capstan_runtime::{Wait, WaitingFor};

/// Why bootstrap data cannot be generated yet.
#[derive(Debug, thiserror::Error)]
pub enum BootstrapDataError {
    #[error("Waiting for the Cluster's infrastructure to be provisioned")]
    Infrastructure,
    #[error("{0}")]
    ControlPlane(String),
    #[error(transparent)]
    Certificates(#[from] SecretError),
    #[error(transparent)]
    Render(#[from] capstan_bootstrap::Error),
    /// Any other reason to wait.
    #[error(transparent)]
    Waiting(Wait),
}

impl BootstrapDataError {
    pub fn waiting_for(&self) -> WaitingFor {
        match self {
            Self::Infrastructure => WaitingFor::Infrastructure,
            Self::ControlPlane(_) => WaitingFor::ControlPlane,
            Self::Render(capstan_bootstrap::Error::Invalid(_)) => WaitingFor::ValidSpec,
            Self::Certificates(_) | Self::Render(_) => WaitingFor::Secret,
            Self::Waiting(wait) => wait.reason,
        }
    }
}
