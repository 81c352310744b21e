//! The replica counters in a Cluster's status, for its control plane and for its workers.

use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, label};
use capstan_api::{
    Machine, MachinePool, MachineSet, MachineSetSpec, MetaExt, ReplicaSummary, Resource, WorkerCounts,
};

use super::observed::Observed;
use crate::shared::machine_summary;

pub(super) fn control_plane(observed: &Observed) -> ReplicaSummary {
    let machines = observed.control_plane_machines();
    let reported = match &observed.control_plane {
        None => of_machines(&machines),
        Some(ExternalLookup::Found(found)) => ReplicaSummary {
            desired_replicas: found.fields.desired_replicas,
            replicas: found.fields.replicas,
            up_to_date_replicas: found.fields.up_to_date_replicas,
            ready_replicas: found.fields.ready_replicas,
            available_replicas: found.fields.available_replicas,
            versions: machine_summary::sum_versions(found.fields.versions.clone()),
            upgrade_plan: Vec::new(),
        },
        Some(_) => ReplicaSummary::default(),
    };
    corrected_by_machines(&machines, reported)
}

pub(super) fn workers(observed: &Observed) -> ReplicaSummary {
    let machines = observed.worker_machines();
    let mut standalone = machines.clone();
    standalone.retain(|machine| {
        machine.metadata.label(label::POOL_NAME).is_none()
            && [MachinePool::KIND, MachineSet::KIND]
                .iter()
                .all(|kind| machine.metadata.owner_of_kind(kind).is_none())
    });
    let deployments = observed.deployments.iter().map(|found| of_set(&found.spec.set, &found.status.counts));
    let sets = observed.standalone_sets().map(|set| of_set(&set.spec, &set.status.counts));
    let pools = observed.pools.iter().map(|pool| of_pool(pool));
    let groups: Vec<ReplicaSummary> =
        deployments.chain(sets).chain(pools).chain([of_machines(&standalone)]).collect();
    let sum = |counter: fn(&ReplicaSummary) -> Option<i32>| {
        groups.iter().filter_map(counter).reduce(i32::saturating_add)
    };
    let reported = ReplicaSummary {
        desired_replicas: sum(|group| group.desired_replicas),
        replicas: sum(|group| group.replicas),
        up_to_date_replicas: sum(|group| group.up_to_date_replicas),
        ready_replicas: sum(|group| group.ready_replicas),
        available_replicas: sum(|group| group.available_replicas),
        versions: machine_summary::sum_versions(groups.iter().flat_map(|group| group.versions.clone())),
        upgrade_plan: Vec::new(),
    };
    corrected_by_machines(&machines, reported)
}

/// Lowers the counters where the Machines contradict them. A group's counters lag behind its Machines, and a provider's
/// may include a Machine that is being deleted. The group's count stands for replicas that have no Machine, or whose
/// Machine does not report the condition as False.
fn corrected_by_machines(machines: &[&Machine], mut summary: ReplicaSummary) -> ReplicaSummary {
    let total = machines.len().max(summary.replicas.and_then(|it| it.try_into().ok()).unwrap_or_default());
    for (counter, r#type) in [
        (&mut summary.ready_replicas, condition::READY),
        (&mut summary.available_replicas, condition::AVAILABLE),
        (&mut summary.up_to_date_replicas, condition::UP_TO_DATE),
    ] {
        let is_excluded = |it: &Machine| it.metadata.is_deleting() || it.status.conditions.is_false(r#type);
        let excluded = machines.iter().filter(|machine| is_excluded(machine)).count();
        if excluded > 0 {
            *counter = counter.map(|count| count.min((total - excluded).try_into().unwrap_or(i32::MAX)));
        }
    }
    summary
}

fn of_set(spec: &MachineSetSpec, counts: &WorkerCounts) -> ReplicaSummary {
    ReplicaSummary {
        desired_replicas: spec.desired_replicas().try_into().ok(),
        replicas: counts.replicas,
        up_to_date_replicas: counts.up_to_date_replicas,
        ready_replicas: counts.ready_replicas,
        available_replicas: counts.available_replicas,
        versions: counts.versions.clone(),
        upgrade_plan: Vec::new(),
    }
}

fn of_pool(pool: &MachinePool) -> ReplicaSummary {
    ReplicaSummary {
        desired_replicas: Some(pool.desired_replicas()),
        replicas: pool.status.replicas,
        up_to_date_replicas: pool.status.up_to_date_replicas,
        ready_replicas: pool.status.ready_replicas,
        available_replicas: pool.status.available_replicas,
        versions: pool.status.versions.clone(),
        upgrade_plan: Vec::new(),
    }
}

fn of_machines(machines: &[&Machine]) -> ReplicaSummary {
    if machines.is_empty() {
        return ReplicaSummary::default();
    }
    let not_deleting = machines.iter().filter(|machine| !machine.metadata.is_deleting());
    ReplicaSummary {
        desired_replicas: not_deleting.count().try_into().ok(),
        replicas: machines.len().try_into().ok(),
        up_to_date_replicas: Some(machine_summary::count(machines, condition::UP_TO_DATE)),
        ready_replicas: Some(machine_summary::count(machines, condition::READY)),
        available_replicas: Some(machine_summary::count(machines, condition::AVAILABLE)),
        versions: machine_summary::sum_versions(
            machines.iter().filter_map(|machine| machine_summary::running_version(machine)),
        ),
        upgrade_plan: Vec::new(),
    }
}
