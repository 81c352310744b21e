//! The webhook server's certificate: `keeper` issues one, and `mounted` follows someone else's.

mod configuration;
mod issued;
mod keeper;
mod mounted;
mod plan;
#[cfg(test)]
mod tests;

use std::time::Duration;

use capstan_api::pki::{KeyPair, validity};
use capstan_runtime::telemetry::METRICS;
use capstan_serving::Identity;

pub(super) use self::keeper::{Keeper, Names};
pub(super) use self::mounted::Mounted;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// How often the Secret and the configurations, or the mounted files, are read.
    pub poll: Duration,
    /// How long API servers get to learn of a new CA before its certificate is served.
    pub switch_after: Duration,
    /// How long the other replicas then get to switch before the old CA is dropped.
    pub drop_after: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let seconds = Duration::from_secs;
        Self { poll: seconds(5), switch_after: seconds(30), drop_after: seconds(600) }
    }
}

fn present(identity: &Identity, pair: &KeyPair) -> anyhow::Result<()> {
    let expires = validity(&pair.certificate)?.not_after;
    identity.set(pair)?;
    METRICS.set_webhook_certificate_expiry(expires);
    tracing::info!(%expires, "loaded the webhook certificate");
    Ok(())
}
