//! Decides one replica's next step towards serving a trusted certificate.
//!
//! The Secret says which certificate is current, and whoever writes it first wins. A rotation is nothing more than a
//! new certificate there, so a Secret that was deleted, damaged or replaced by someone else takes the same steps: add
//! its CA to the bundles, wait, serve it, wait, drop the other CAs. Each replica times the waits by its own clock,
//! from what it has seen itself, so a restart or an outage can only make them longer.

use std::time::Duration;

use capstan_api::{Key, Timestamp};
use capstan_runtime::Write;
use k8s_openapi::api::core::v1::Secret;

use super::Timing;
use super::configuration::Configuration;
use super::issued::{Certificate, Issued, is_unexpired};

/// Bounds a bundle if something replaces the Secret again and again.
pub(super) const MAX_OLD_AUTHORITIES: usize = 8;

pub(super) struct Snapshot<'a> {
    pub service: &'a Key,
    /// Those that exist. They must have been read before the Secret: then a CA in them is never newer than the
    /// Secret's, and cannot be taken for an old one.
    pub configurations: &'a [Configuration],
    pub secret: Option<&'a Secret>,
    pub served: Option<&'a Issued>,
    /// How long the Secret, the bundles and `served` have been seen as they are.
    pub steady_for: Duration,
    pub now: Timestamp,
}

#[derive(Debug)]
pub(super) enum Step {
    /// Put a new certificate in the Secret.
    Issue,
    Publish(Vec<Write>),
    Serve(Issued),
    Rest,
}

pub(super) fn next_step(snapshot: &Snapshot<'_>, timing: Timing) -> Step {
    let Snapshot { service, configurations, secret, served, steady_for, now } = *snapshot;
    let current = secret.and_then(|secret| Issued::read(secret, service, now));
    let Some(current) = current.filter(|current| !current.is_due(now)) else { return Step::Issue };

    let is_switched = served == Some(&current);
    let change = |bundle: &[Certificate]| {
        if !current.authorities.iter().all(|ca| bundle.contains(ca)) {
            return Some(widened(bundle, &current, served, now));
        }
        let has_others = bundle.iter().any(|ca| !current.authorities.contains(ca));
        (has_others && is_switched && steady_for >= timing.drop_after).then(|| current.authorities.clone())
    };
    let writes: Vec<Write> = configurations.iter().filter_map(|each| each.edit(service, change)).collect();
    if !writes.is_empty() {
        return Step::Publish(writes);
    }

    let still_works = |served: &Issued| {
        let mut bundles = configurations.iter().flat_map(|each| each.bundles(service));
        bundles.all(|bundle| served.is_trusted_by(&bundle, service, now))
    };
    if is_switched || (steady_for < timing.switch_after && served.is_some_and(still_works)) {
        Step::Rest
    } else {
        Step::Serve(current)
    }
}

/// The current CA, then those that this replica and others may still depend on.
fn widened(
    bundle: &[Certificate],
    current: &Issued,
    served: Option<&Issued>,
    now: Timestamp,
) -> Vec<Certificate> {
    let mut wanted = current.authorities.clone();
    for ca in served.into_iter().flat_map(|served| &served.authorities).chain(bundle) {
        if is_unexpired(ca, now) && !wanted.contains(ca) {
            wanted.push(ca.clone());
        }
    }
    wanted.truncate(current.authorities.len() + MAX_OLD_AUTHORITIES);
    wanted
}
