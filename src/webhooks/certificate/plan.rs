//! Decides one replica's next action towards serving a certificate that the API server trusts.
//!
//! The certificate in the Secret is the current one. If several replicas issue one, the first write wins. A rotation is
//! simply a new certificate in the Secret, so a Secret that was deleted, damaged or replaced leads to the same steps:
//! add the new CA to the bundles, wait, serve the new certificate, wait, and drop the other CAs.
//!
//! Each replica times the waits by its own clock, from when it saw the state itself. So a restart or an outage can only
//! make the waits longer.

use std::time::Duration;

use capstan_api::{Key, Timestamp};
use capstan_runtime::Write;
use k8s_openapi::api::core::v1::Secret;

use super::Timing;
use super::configuration::WebhookConfiguration;
use super::issued::{Certificate, IssuedCertificate, is_unexpired};

/// Limits the size of a CA bundle if something keeps replacing the Secret.
pub(super) const MAX_OLD_AUTHORITIES: usize = 8;

/// What one replica has observed.
pub(super) struct Snapshot<'a> {
    pub service: &'a Key,
    /// The configurations that exist. They must be read before the Secret. Then no CA in them is newer than the
    /// Secret's, so a new CA cannot be mistaken for an old one and dropped.
    pub configurations: &'a [WebhookConfiguration],
    pub secret: Option<&'a Secret>,
    pub served: Option<&'a IssuedCertificate>,
    /// How long the Secret, the bundles and `served` have been unchanged.
    pub unchanged_for: Duration,
    pub now: Timestamp,
}

#[derive(Debug)]
pub(super) enum Action {
    /// Put a new certificate in the Secret.
    Issue,
    /// Update the CA bundles.
    Publish(Vec<Write>),
    /// Switch this replica to this certificate.
    Serve(IssuedCertificate),
    /// Do nothing until the next poll.
    Wait,
}

pub(super) fn next_action(snapshot: &Snapshot<'_>, timing: Timing) -> Action {
    let Snapshot { service, configurations, secret, served, unchanged_for, now } = *snapshot;
    let current = secret.and_then(|secret| IssuedCertificate::read(secret, service, now));
    let Some(current) = current.filter(|current| !current.needs_renewal(now)) else { return Action::Issue };

    let is_switched = served == Some(&current);
    let change = |bundle: &[Certificate]| {
        if !current.authorities.iter().all(|ca| bundle.contains(ca)) {
            return Some(with_current_ca(bundle, &current, served, now));
        }
        let has_others = bundle.iter().any(|ca| !current.authorities.contains(ca));
        (has_others && is_switched && unchanged_for >= timing.drop_after).then(|| current.authorities.clone())
    };
    let writes: Vec<Write> = configurations.iter().filter_map(|each| each.edit(service, change)).collect();
    if !writes.is_empty() {
        return Action::Publish(writes);
    }

    let still_works = |served: &IssuedCertificate| {
        let mut bundles = configurations.iter().flat_map(|each| each.bundles(service));
        bundles.all(|bundle| served.is_trusted_by(&bundle, service, now))
    };
    if is_switched || (unchanged_for < timing.switch_after && served.is_some_and(still_works)) {
        Action::Wait
    } else {
        Action::Serve(current)
    }
}

/// A bundle with the current CA, followed by the unexpired CAs that this replica or others may still depend on.
fn with_current_ca(
    bundle: &[Certificate],
    current: &IssuedCertificate,
    served: Option<&IssuedCertificate>,
    now: Timestamp,
) -> Vec<Certificate> {
    let mut desired = current.authorities.clone();
    for ca in served.into_iter().flat_map(|served| &served.authorities).chain(bundle) {
        if is_unexpired(ca, now) && !desired.contains(ca) {
            desired.push(ca.clone());
        }
    }
    desired.truncate(current.authorities.len() + MAX_OLD_AUTHORITIES);
    desired
}
