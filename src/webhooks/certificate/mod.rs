//! Provides the webhook server's certificate. `rotator` issues and rotates one, and `mounted` loads one from files.

mod configuration;
mod issued;
mod mounted;
mod plan;
mod rotator;
#[cfg(test)]
mod tests;

use std::time::Duration;

use capstan_api::pki::{KeyPair, validity};
use capstan_runtime::telemetry::METRICS;
use capstan_serving::ServerCertificate;

pub(super) use self::mounted::MountedCertificate;
pub(super) use self::rotator::{CertificateRotator, ObjectNames};

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How often the Secret and the configurations, or the mounted files, are read.
    pub poll: Duration,
    /// How long API servers get to learn of a new CA before its certificate is served.
    pub switch_after: Duration,
    /// How long the other replicas then get to switch to the new certificate before the old CA is dropped.
    pub drop_after: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { poll: seconds(5), switch_after: seconds(30), drop_after: seconds(600) }
    }
}

/// Makes the server use this certificate from now on.
fn start_serving(identity: &ServerCertificate, pair: &KeyPair) -> anyhow::Result<()> {
    let expires = validity(&pair.certificate)?.not_after;
    identity.set(pair)?;
    METRICS.set_webhook_certificate_expiry(expires);
    tracing::info!(%expires, "loaded the webhook certificate");
    Ok(())
}
