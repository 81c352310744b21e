//! Which failure domain gets the next Machine, and which Machine goes next.

use std::cmp::Reverse;

use capstan_api::names::annotation;
use capstan_api::{Cluster, Machine, MetaExt};

use crate::control_plane::etcd::membership::Roster;
use crate::control_plane::observed::machines::is_outdated;

fn domains(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let all = cluster.status.failure_domains.iter();
    all.filter(|domain| domain.control_plane == Some(true)).map(|domain| domain.name.as_str())
}

fn residents<'a>(machines: &[&'a Machine], domain: Option<&str>) -> impl Iterator<Item = &'a Machine> {
    machines.iter().copied().filter(move |machine| machine.spec.failure_domain.as_deref() == domain)
}

/// The up-to-date Machines count first, since they are the ones that will be left.
pub(crate) fn emptiest_domain<'a>(cluster: &'a Cluster, staying: &[&Machine]) -> Option<&'a str> {
    domains(cluster).min_by_key(|name| {
        let lasting = residents(staying, Some(name)).filter(|machine| !is_outdated(machine));
        (lasting.count(), residents(staying, Some(name)).count(), *name)
    })
}

/// `is_surplus` says that there are too many Machines even for a rollout.
pub(crate) fn victim<'a>(roster: &Roster<'a>, cluster: &Cluster, is_surplus: bool) -> Option<&'a Machine> {
    roster.staying.iter().copied().max_by_key(|machine| {
        let (metadata, domain) = (&machine.metadata, machine.spec.failure_domain.as_deref());
        let is_marked = metadata.annotation(annotation::DELETE_MACHINE).is_some();
        let is_spare = is_surplus || is_outdated(machine);
        let urgency = [
            // Nothing else could go until this one has joined.
            is_surplus && machine.status.node_ref.is_none(),
            is_marked && is_outdated(machine),
            is_marked,
            is_spare && roster.is_ailing(machine),
            is_spare && !roster.is_healthy(machine),
            is_outdated(machine),
            domains(cluster).all(|name| Some(name) != domain),
        ];
        (
            urgency,
            residents(&roster.staying, domain).count(),
            Reverse((&metadata.creation_timestamp, &metadata.name)),
        )
    })
}
