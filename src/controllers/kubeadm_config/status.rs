//! A KubeadmConfig's status, with both condition lists.

use capstan_api::bootstrap::KubeadmConfigStatus;
use capstan_api::conditions::{ConditionState, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::READY;
use capstan_api::pki::SecretError;

use super::plan::Obstacle;

pub const DATA_SECRET_AVAILABLE: &str = "DataSecretAvailable";
pub const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";

/// `result` is the name of the data Secret, or why there is none.
pub fn report(status: &mut KubeadmConfigStatus, result: &Result<&str, Obstacle>, observed_at: ObservedAt) {
    status.observed_generation = observed_at.generation;
    let (data, legacy, severity) = match result {
        Ok(name) => {
            status.data_secret_name = Some((*name).to_owned());
            status.initialization.data_secret_created = Some(true);
            (ConditionState::yes("Available"), ConditionState::yes("Available"), Severity::Info)
        }
        Err(obstacle) => {
            let with_message = |reason| ConditionState::no(reason).with_message(obstacle.to_string());
            let (legacy_reason, severity) = legacy_reason(obstacle);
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
    if matches!(result, Ok(_) | Err(Obstacle::Certificates(_))) {
        status.conditions.set(CERTIFICATES_AVAILABLE, data, observed_at);
        legacy_list.set(CERTIFICATES_AVAILABLE, legacy, severity, observed_at);
    } else {
        // The pass may have stopped before it looked at them, so what was said earlier is no longer known.
        status.conditions.remove(CERTIFICATES_AVAILABLE);
        legacy_list.0.retain(|condition| condition.r#type != CERTIFICATES_AVAILABLE);
    }
}

fn legacy_reason(obstacle: &Obstacle) -> (&'static str, Severity) {
    match obstacle {
        Obstacle::Infrastructure => ("WaitingForClusterInfrastructure", Severity::Info),
        Obstacle::ControlPlane(_) => ("WaitingForControlPlaneAvailable", Severity::Info),
        Obstacle::Certificates(SecretError::Missing(_)) => ("WaitingForCertificates", Severity::Info),
        Obstacle::Certificates(SecretError::Unusable(..)) => ("CertificatesCorrupted", Severity::Error),
        Obstacle::Render(_) | Obstacle::Held(_) => ("DataSecretGenerationFailed", Severity::Warning),
    }
}
