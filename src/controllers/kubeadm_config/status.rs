//! A KubeadmConfig's status, including the deprecated v1beta1 conditions.

use capstan_api::bootstrap::KubeadmConfigStatus;
use capstan_api::conditions::{ConditionState, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::READY;
use capstan_api::pki::SecretError;

use super::error::BootstrapDataError;

pub const DATA_SECRET_AVAILABLE: &str = "DataSecretAvailable";
pub const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";

/// `result` is the name of the data Secret, or why there is none.
pub fn report(
    status: &mut KubeadmConfigStatus,
    result: &Result<&str, BootstrapDataError>,
    observed_at: ObservedAt,
) {
    status.observed_generation = observed_at.generation;
    let (data, legacy, severity) = match result {
        Ok(name) => {
            status.data_secret_name = Some((*name).to_owned());
            status.initialization.data_secret_created = Some(true);
            (ConditionState::yes("Available"), ConditionState::yes("Available"), Severity::Info)
        }
        Err(error) => {
            let with_message = |reason| ConditionState::no(reason).with_message(error.to_string());
            let (legacy_reason, severity) = legacy_reason(error);
            (with_message("NotAvailable"), with_message(legacy_reason), severity)
        }
    };

    let legacy_list = &mut status.deprecated.v1beta1.conditions;
    status.conditions.set(
        READY,
        ConditionState::all(Reasons::READY, [(DATA_SECRET_AVAILABLE, data.clone())]),
        observed_at,
    );
    status.conditions.set(DATA_SECRET_AVAILABLE, data.clone(), observed_at);
    legacy_list.set(READY, legacy.clone(), severity, observed_at);
    legacy_list.set(DATA_SECRET_AVAILABLE, legacy.clone(), severity, observed_at);
    if matches!(result, Ok(_) | Err(BootstrapDataError::Certificates(_))) {
        status.conditions.set(CERTIFICATES_AVAILABLE, data, observed_at);
        legacy_list.set(CERTIFICATES_AVAILABLE, legacy, severity, observed_at);
    } else {
        // The reconcile may have stopped before it read the certificates, so the previous condition may be out of date.
        status.conditions.remove(CERTIFICATES_AVAILABLE);
        legacy_list.0.retain(|condition| condition.r#type != CERTIFICATES_AVAILABLE);
    }
}

fn legacy_reason(error: &BootstrapDataError) -> (&'static str, Severity) {
    match error {
        BootstrapDataError::Infrastructure => ("WaitingForClusterInfrastructure", Severity::Info),
        BootstrapDataError::ControlPlane(_) => ("WaitingForControlPlaneAvailable", Severity::Info),
        BootstrapDataError::Certificates(SecretError::Missing(_)) => {
            ("WaitingForCertificates", Severity::Info)
        }
        BootstrapDataError::Certificates(SecretError::Unusable(..)) => {
            ("CertificatesCorrupted", Severity::Error)
        }
        BootstrapDataError::Render(_) | BootstrapDataError::Waiting(_) => {
            ("DataSecretGenerationFailed", Severity::Warning)
        }
    }
}
