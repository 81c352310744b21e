//! Chooses the failure domain of the next Machine, and the Machine to delete next.

use std::cmp::Reverse;

use capstan_api::names::annotation;
use capstan_api::{Cluster, Machine, MetaExt, Time};

use crate::control_plane::etcd::membership::EtcdMembership;
use crate::control_plane::observed::machines::is_outdated;

fn domains(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let all = cluster.status.failure_domains.iter();
    all.filter(|domain| domain.control_plane == Some(true)).map(|domain| domain.name.as_str())
}

fn machines_in<'a>(machines: &[&'a Machine], domain: Option<&str>) -> impl Iterator<Item = &'a Machine> {
    machines.iter().copied().filter(move |machine| machine.spec.failure_domain.as_deref() == domain)
}

/// The failure domain with the fewest Machines. Up-to-date Machines are compared first, because they are the ones that
/// will be left.
pub(crate) fn failure_domain_for_next<'a>(cluster: &'a Cluster, active: &[&Machine]) -> Option<&'a str> {
    domains(cluster).min_by_key(|name| {
        let up_to_date = machines_in(active, Some(name)).filter(|machine| !is_outdated(machine));
        (up_to_date.count(), machines_in(active, Some(name)).count(), *name)
    })
}

/// `is_surplus` says that there are too many Machines even for a rollout.
pub(crate) fn machine_to_delete<'a>(
    membership: &EtcdMembership<'a>,
    cluster: &Cluster,
    is_surplus: bool,
) -> Option<&'a Machine> {
    membership.active.iter().copied().max_by_key(|machine| {
        let (metadata, domain) = (&machine.metadata, machine.spec.failure_domain.as_deref());
        let is_annotated = metadata.annotation(annotation::DELETE_MACHINE).is_some();
        let is_eligible = is_surplus || is_outdated(machine);
        DeletionPriority {
            is_surplus_without_node: is_surplus && machine.status.node_ref.is_none(),
            is_annotated_and_outdated: is_annotated && is_outdated(machine),
            is_annotated,
            is_unhealthy: is_eligible && membership.is_unhealthy(machine),
            is_not_fully_healthy: is_eligible && !membership.is_fully_healthy(machine),
            is_outdated: is_outdated(machine),
            is_outside_failure_domains: domains(cluster).all(|name| Some(name) != domain),
            machines_in_its_domain: machines_in(&membership.active, domain).count(),
            age: Reverse(&metadata.creation_timestamp),
            name: Reverse(&metadata.name),
        }
    })
}

/// The Machine with the greatest priority is deleted. The fields are compared in the order in which they are declared.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DeletionPriority<'a> {
    /// This comes first, because no other Machine could be deleted until this one has joined.
    is_surplus_without_node: bool,
    is_annotated_and_outdated: bool,
    /// Whether the Machine has the `delete-machine` annotation.
    is_annotated: bool,
    // In a rollout, these two are true only of outdated Machines.
    is_unhealthy: bool,
    is_not_fully_healthy: bool,
    is_outdated: bool,
    is_outside_failure_domains: bool,
    machines_in_its_domain: usize,
    age: Reverse<&'a Option<Time>>,
    name: Reverse<&'a Option<String>>,
}
