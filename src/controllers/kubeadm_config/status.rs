//! A KubeadmConfig's status, with both condition lists.

use super::plan::Obstacle;
use crate::api::bootstrap::KubeadmConfigStatus;
use crate::api::conditions::{Reasons, Severity, Stamp, Verdict};
use crate::api::names::condition::READY;
use crate::pki::SecretError;

pub const DATA_SECRET_AVAILABLE: &str = "DataSecretAvailable";
pub const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";

/// `result` is the name of the data Secret, or why there is none.
pub fn report(status: &mut KubeadmConfigStatus, result: &Result<&str, Obstacle>, stamp: Stamp) {
    status.observed_generation = stamp.generation;
    let (data, legacy, severity) = match result {
        Ok(name) => {
            status.data_secret_name = Some((*name).to_owned());
            status.initialization.data_secret_created = Some(true);
            (Verdict::yes("Available"), Verdict::yes("Available"), Severity::Info)
        }
        Err(obstacle) => {
            let saying = |reason| Verdict::no(reason).saying(obstacle.to_string());
            let (legacy_reason, severity) = legacy_reason(obstacle);
            (saying("NotAvailable"), saying(legacy_reason), severity)
        }
    };

    let legacy_list = &mut status.deprecated.v1beta1.conditions;
    status.conditions.set(
        READY,
        Verdict::all(Reasons::READY, [(DATA_SECRET_AVAILABLE, data.clone())]),
        stamp,
    );
    status.conditions.set(DATA_SECRET_AVAILABLE, data.clone(), stamp);
    legacy_list.set(READY, legacy.clone(), severity, stamp);
    legacy_list.set(DATA_SECRET_AVAILABLE, legacy.clone(), severity, stamp);
    if matches!(result, Ok(_) | Err(Obstacle::Certificates(_))) {
        status.conditions.set(CERTIFICATES_AVAILABLE, data, stamp);
        legacy_list.set(CERTIFICATES_AVAILABLE, legacy, severity, stamp);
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
