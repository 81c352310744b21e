//! The groups of machines that a Cluster counts: its control plane, its groups of workers, and Machines that stand alone.

use std::collections::HashSet;

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions, Reasons};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, label};
use capstan_api::topology::Topology;
use capstan_api::{
    Machine, MachinePool, MachineSet, MachineSetSpec, MachineSpec, MetaExt, ObjectMeta, ReplicaSummary,
    Resource, WorkerCounts, version,
};
use capstan_topology::upgrade;

use super::Observed;
use crate::shared::machine_summary;

pub(super) fn control_plane(observed: &Observed) -> ReplicaSummary {
    let (machines, _) = observed.machines_by_role();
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
    checked_against(&machines, reported)
}

pub(super) fn workers(observed: &Observed) -> ReplicaSummary {
    let (_, machines) = observed.machines_by_role();
    let mut alone = machines.clone();
    alone.retain(|machine| {
        machine.metadata.label(label::POOL_NAME).is_none()
            && [MachinePool::KIND, MachineSet::KIND]
                .iter()
                .all(|kind| machine.metadata.owner_of_kind(kind).is_none())
    });
    let deployments = observed.deployments.iter().map(|found| of_set(&found.spec.set, &found.status.counts));
    let sets = observed.lone_sets().map(|set| of_set(&set.spec, &set.status.counts));
    let pools = observed.pools.iter().map(|pool| of_pool(pool));
    let groups: Vec<ReplicaSummary> =
        deployments.chain(sets).chain(pools).chain([of_machines(&alone)]).collect();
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
    checked_against(&machines, reported)
}

/// A group's counters lag behind its Machines, and a provider's may include one that is being deleted. Replicas that
/// have no Machine, or whose Machine does not say, are taken at the group's word.
fn checked_against(machines: &[&Machine], mut summary: ReplicaSummary) -> ReplicaSummary {
    let total = machines.len().max(summary.replicas.and_then(|it| it.try_into().ok()).unwrap_or_default());
    for (counter, r#type) in [
        (&mut summary.ready_replicas, condition::READY),
        (&mut summary.available_replicas, condition::AVAILABLE),
        (&mut summary.up_to_date_replicas, condition::UP_TO_DATE),
    ] {
        let is_not = |it: &Machine| it.metadata.is_deleting() || it.status.conditions.is_false(r#type);
        let excluded = machines.iter().filter(|machine| is_not(machine)).count();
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
    let staying = machines.iter().filter(|machine| !machine.metadata.is_deleting());
    ReplicaSummary {
        desired_replicas: staying.count().try_into().ok(),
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

/// RollingOut, ScalingUp or ScalingDown: True if any group says so. A group whose status describes an earlier spec
/// cannot vouch that it is not.
pub(super) fn any_group_is(observed: &Observed, activity: &str) -> ConditionState {
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    let control_plane = control_plane.map(|found| Claim {
        title: found.title(),
        reported: found.condition(activity),
        is_behind: found.is_status_behind,
    });
    let deployments = (observed.deployments.iter()).map(|found| {
        Claim::of(&**found, &found.status.conditions, found.status.observed_generation, activity)
    });
    // A set never rolls out.
    let sets = (observed.lone_sets().filter(|_| activity != condition::ROLLING_OUT))
        .map(|found| Claim::of(found, &found.status.conditions, found.status.observed_generation, activity));
    let pools = (observed.pools.iter()).map(|found| {
        Claim::of(&**found, &found.status.conditions, found.status.observed_generation, activity)
    });
    let topology = topology_claim(observed).filter(|_| activity == condition::ROLLING_OUT);
    let groups = topology.into_iter().chain(control_plane).chain(deployments).chain(sets).chain(pools);
    let groups = groups.filter_map(Claim::denial);
    let merged = ConditionState::all(Reasons::READY, groups).negated();
    let reason = match merged.status {
        ConditionStatus::True => activity.to_owned(),
        ConditionStatus::False => format!("Not{activity}"),
        ConditionStatus::Unknown => format!("{activity}Unknown"),
    };
    ConditionState { reason, ..merged }
}

/// Between two steps of an upgrade no group is rolling out, and the topology is.
fn topology_claim(observed: &Observed) -> Option<Claim> {
    let cluster = &*observed.cluster;
    let topology = cluster.spec.topology.as_ref().filter(|_| !cluster.metadata.is_deleting())?;
    let reconciled = cluster.status.conditions.get(condition::TOPOLOGY_RECONCILED)?;
    let is_upgrading = reconciled.reason == upgrade::UPGRADING || has_version_to_reach(observed, topology);
    Some(Claim {
        title: "Topology".to_owned(),
        reported: Some(match is_upgrading {
            true => ConditionState::yes("").with_message(format!("Upgrading to {}", topology.version)),
            false => ConditionState::no(""),
        }),
        is_behind: reconciled.observed_generation < cluster.metadata.generation
            && !cluster.is_take_over_held(),
    })
}

/// This shows from the edit on, before the topology controller has seen it. A deferred group is not waited for.
fn has_version_to_reach(observed: &Observed, topology: &Topology) -> bool {
    let is_off_target =
        |own: Option<&String>| own.is_some_and(|own| !upgrade::is_same(own, &topology.version));
    let is_behind = |running: &str| version::lags(running, &topology.version) == Ok(true);
    let is_due = |group: &ObjectMeta, key: &str, deferred: &HashSet<&str>, spec: &MachineSpec| {
        group.label(key).is_some_and(|name| !deferred.contains(name)) && is_off_target(spec.version.as_ref())
    };
    let (deferred_deployments, deferred_pools) = upgrade::deferred_groups(topology);
    let control_plane =
        observed.control_plane.as_ref().and_then(ExternalLookup::found).map(|found| &found.fields);
    control_plane.is_some_and(|it| {
        is_off_target(it.desired_version.as_ref())
            || it.versions.iter().any(|count| is_behind(&count.version))
    }) || observed.deployments.iter().any(|it| {
        is_due(&it.metadata, label::TOPOLOGY_DEPLOYMENT, &deferred_deployments, &it.spec.set.template.spec)
    }) || observed
        .pools
        .iter()
        .any(|it| is_due(&it.metadata, label::TOPOLOGY_POOL, &deferred_pools, &it.spec.template.spec))
}

/// What one group says of an activity.
struct Claim {
    title: String,
    reported: Option<ConditionState>,
    is_behind: bool,
}

impl Claim {
    /// A group that has no status yet is behind too.
    fn of<K: Resource>(group: &K, conditions: &Conditions, observed: Option<i64>, activity: &str) -> Self {
        let is_reported = conditions.get(activity).is_some() || observed.is_none();
        Self {
            title: format!("{} {}", K::KIND.name, group.meta().name()),
            reported: is_reported.then(|| conditions.state(activity)),
            is_behind: observed < group.meta().generation,
        }
    }

    /// True if the group is not at it. A provider may report a condition only from the first time that it is True.
    fn denial(self) -> Option<(String, ConditionState)> {
        let verdict = match self.is_behind && !self.reported.as_ref().is_some_and(ConditionState::is_true) {
            true => ConditionState::unknown("").with_message("Its latest spec has not been acted on yet"),
            false => self.reported?.negated(),
        };
        Some((self.title, verdict))
    }
}
