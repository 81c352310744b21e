//! Decides whether a control plane's rollout has to wait for a window, a wave or an etcd snapshot.

use capstan_api::names::annotation;
use capstan_api::{Machine, MetaExt, ObjectRef, SignedDuration, Timestamp, version};
use capstan_fleet::{Delay, snapshots};

use crate::control_plane::observed::Observed;
use crate::shared::disruption;

/// Certificates that expire this soon are renewed at once, because the cluster would stop with them.
const URGENT_RENEWAL: SignedDuration = SignedDuration::from_hours(72);

/// Why the rollout may not take another Machine now.
///
/// An upgrade that has begun runs to its end. No worker can join while the API servers have different versions, so the
/// workers could not scale or heal meanwhile.
pub(crate) fn delay(observed: &Observed) -> Option<&Delay> {
    let is_urgent = urgent_from(observed).is_some_and(|time| time <= observed.now);
    let has_begun = running_version(observed).is_none()
        || active(observed).any(|it| has_kubelet_of_upgrade(observed, it));
    // A Machine that has been marked for an update in place has yet to get its new version. It may have been marked before
    // the version was raised, so that is no reason to do without the snapshot.
    let of_restrictions =
        disruption::delay(&observed.restrictions).filter(|_| !active(observed).any(Machine::is_updating));
    of_restrictions
        .or(observed.snapshot_delay.as_ref())
        .filter(|_| observed.is_initialized() && !is_urgent && !has_begun)
}

/// Whether no Machine has the declared version yet.
pub(crate) fn has_upgrade_ahead(observed: &Observed) -> bool {
    running_version(observed).is_some_and(|running| running != observed.control_plane.spec.version)
}

/// The version of the next Machine. While an upgrade waits, a Machine that is added by scaling or remediation gets the
/// running version, or it would start the upgrade.
pub(crate) fn next_version(observed: &Observed) -> &str {
    delay(observed).and(running_version(observed)).unwrap_or(&observed.control_plane.spec.version)
}

/// The infrastructure template of the next Machine, if that is not the declared one. While a rollout waits, scaling and
/// remediation use the template of the running Machines, because the new one is untried and may have a newer kubelet.
pub(crate) fn running_template(observed: &Observed) -> Option<ObjectRef> {
    delay(observed)?;
    let owned = observed.owned_machines.iter().filter(|it| !it.machine.metadata.is_deleting());
    let mut origins = owned.filter_map(|it| {
        it.infrastructure.as_ref()?.found()?.metadata.annotation(annotation::CLONED_FROM_NAME)
    });
    let (declared, first) =
        (&observed.control_plane.spec.machine_template.spec.infrastructure_ref, origins.next()?);
    (first != declared.name && origins.all(|other| other == first))
        .then(|| ObjectRef { name: first.to_owned(), ..declared.clone() })
}

/// When [`delay`] may next change by itself.
pub(crate) fn changes_at(observed: &Observed) -> Option<Timestamp> {
    let urgent = urgent_from(observed).filter(|time| *time > observed.now && delay(observed).is_some());
    let newest = observed.restrictions.newest_snapshot().filter(|_| has_upgrade_ahead(observed));
    let lapse = newest.map(snapshots::valid_for_upgrade_until).filter(|time| *time > observed.now);
    observed.restrictions.changes_at.into_iter().chain(urgent).chain(lapse).min()
}

fn active(observed: &Observed) -> impl Iterator<Item = &Machine> {
    observed.machines().filter(|machine| !machine.metadata.is_deleting())
}

/// A Machine that had to be created from the new template may have got the new version with its image.
fn has_kubelet_of_upgrade(observed: &Observed, machine: &Machine) -> bool {
    let (Some(info), Some(own)) = (&machine.status.node_info, &machine.spec.version) else { return false };
    let runs = |it: &str| version::reported_matches(&info.kubelet_version, it);
    !runs(own) && runs(&observed.control_plane.spec.version)
}

/// `None` unless all Machines have the same.
fn running_version(observed: &Observed) -> Option<&str> {
    let mut versions = active(observed).map(|machine| machine.spec.version.as_deref());
    let first = versions.next()?;
    versions.all(|other| other == first).then_some(first)?
}

fn urgent_from(observed: &Observed) -> Option<Timestamp> {
    observed.control_plane.spec.rollout.before.certificates_expiry_days?;
    let expiries = active(observed).filter_map(|machine| machine.status.certificates_expiry_date.as_ref());
    expiries.min()?.0.checked_sub(URGENT_RENEWAL).ok()
}
