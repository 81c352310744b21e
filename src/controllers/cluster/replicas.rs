//! The groups of machines that a Cluster counts: its control plane, its pools, and Machines that stand alone.

use super::Observed;
use crate::api::conditions::{Reasons, Truth, Verdict};
use crate::api::names::{condition, label};
use crate::api::{Machine, MachinePool, MetaExt, ReplicaSummary, Resource};
use crate::contract::Referent;
use crate::controllers::rollup;

pub(super) fn control_plane(observed: &Observed) -> ReplicaSummary {
    match &observed.control_plane {
        None => of_machines(&observed.machines_by_role().0),
        Some(Referent::Found(found)) => ReplicaSummary {
            desired_replicas: found.fields.desired_replicas,
            replicas: found.fields.replicas,
            up_to_date_replicas: found.fields.up_to_date_replicas,
            ready_replicas: found.fields.ready_replicas,
            available_replicas: found.fields.available_replicas,
            versions: rollup::sum_versions(found.fields.versions.clone()),
            upgrade_plan: Vec::new(),
        },
        Some(_) => ReplicaSummary::default(),
    }
}

pub(super) fn workers(observed: &Observed) -> ReplicaSummary {
    let (_, mut alone) = observed.machines_by_role();
    alone.retain(|machine| {
        machine.metadata.label(label::POOL_NAME).is_none()
            && machine.metadata.owner_of_kind(&MachinePool::KIND).is_none()
    });
    let groups: Vec<ReplicaSummary> =
        observed.pools.iter().map(|pool| of_pool(pool)).chain([of_machines(&alone)]).collect();
    let sum = |counter: fn(&ReplicaSummary) -> Option<i32>| {
        groups.iter().filter_map(counter).reduce(i32::saturating_add)
    };
    ReplicaSummary {
        desired_replicas: sum(|group| group.desired_replicas),
        replicas: sum(|group| group.replicas),
        up_to_date_replicas: sum(|group| group.up_to_date_replicas),
        ready_replicas: sum(|group| group.ready_replicas),
        available_replicas: sum(|group| group.available_replicas),
        versions: rollup::sum_versions(groups.iter().flat_map(|group| group.versions.clone())),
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
    let staying = machines.iter().filter(|machine| !machine.metadata.is_deleting());
    ReplicaSummary {
        desired_replicas: staying.count().try_into().ok(),
        replicas: machines.len().try_into().ok(),
        up_to_date_replicas: Some(rollup::count(machines, condition::UP_TO_DATE)),
        ready_replicas: Some(rollup::count(machines, condition::READY)),
        available_replicas: Some(rollup::count(machines, condition::AVAILABLE)),
        versions: rollup::sum_versions(
            machines.iter().filter_map(|machine| rollup::running_version(machine)),
        ),
        upgrade_plan: Vec::new(),
    }
}

/// RollingOut, ScalingUp or ScalingDown: True if any group says so. A group whose status describes an earlier spec
/// cannot vouch that it is not.
pub(super) fn any_group_is(observed: &Observed, activity: &str) -> Verdict {
    let mut groups: Vec<(String, Verdict)> = Vec::new();
    let mut add = |title: String, reported: Option<Verdict>, is_behind: bool| match reported {
        Some(verdict) if verdict.status == Truth::False && is_behind => {
            groups.push((title, Verdict::unknown("").saying("Its latest spec has not been acted on yet")));
        }
        reported => groups.extend(reported.map(|verdict| (title, verdict.negated()))),
    };
    if let Some(found) = observed.control_plane.as_ref().and_then(Referent::found) {
        add(found.title(), found.condition(activity), found.is_status_behind);
    }
    for pool in &observed.pools {
        let reported = pool.status.conditions.get(activity).map(|_| pool.status.conditions.verdict(activity));
        let is_behind = pool.status.observed_generation < pool.metadata.generation;
        add(format!("MachinePool {}", pool.metadata.name()), reported, is_behind);
    }
    let merged = Verdict::all(Reasons::READY, groups).negated();
    let reason = match merged.status {
        Truth::True => activity.to_owned(),
        Truth::False => format!("Not{activity}"),
        Truth::Unknown => format!("{activity}Unknown"),
    };
    Verdict { reason, ..merged }
}
