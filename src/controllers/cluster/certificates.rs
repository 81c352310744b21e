//! The CertificatesExpiring condition, which names the cluster's first certificate to expire. It lets `capstan status`
//! show that for a whole fleet without reading a Secret or a Machine.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::condition::CERTIFICATES_EXPIRING;
use capstan_api::pki::FirstExpiry;
use capstan_api::{Cluster, SignedDuration, Timestamp};
use capstan_runtime::Plan;

use super::observed::Observed;

const DAY_SECONDS: i64 = 86_400;
/// The same as in the alert rules.
const WARNING_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

pub(super) fn report(observed: &Observed, plan: &mut Plan<Cluster>) {
    // The Secrets have not been read yet, as after a restart, so the condition stays as it is.
    let Some(secrets) = observed.certificate_expiries else { return };
    let machines = observed.machines.iter().filter_map(|it| it.status.certificates_expiry_date.as_ref());
    // Of those that expire on the same day, the first in this list is named. The kubeconfig is last: it renews itself.
    let expiries = [
        ("ca", secrets.authority),
        ("machines", machines.map(|it| it.0).min()),
        ("kubeconfig", secrets.kubeconfig),
    ];
    let known = expiries.into_iter().filter_map(|(certificate, expiry)| Some((expiry?, certificate)));
    let Some((expiry, certificate)) =
        known.min_by_key(|(expiry, _)| expiry.as_second().div_euclid(DAY_SECONDS))
    else {
        return plan.object.status.conditions.remove(CERTIFICATES_EXPIRING);
    };
    let warn_at = expiry.checked_sub(WARNING_PERIOD).unwrap_or(Timestamp::MIN);
    let state = if observed.now < warn_at {
        plan.requeue_at(warn_at);
        ConditionState::no("NotExpiring")
    } else {
        ConditionState::yes("Expiring")
    };
    let state = state.with_message(FirstExpiry::new(certificate, expiry).message());
    let observed_at = ObservedAt::new(&observed.cluster.metadata, observed.now);
    plan.object.status.conditions.set(CERTIFICATES_EXPIRING, state, observed_at);
}
