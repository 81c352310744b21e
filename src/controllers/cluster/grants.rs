//! Describes a Cluster's Machines to `capstan_fleet::budget`, which decides which of them may be disrupted next.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_api::fleet::{ClusterRecordSpec, Grant, GrantReason};
use capstan_api::names::{condition, label};
use capstan_api::{
    Cluster, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta, Timestamp,
};
use capstan_fleet::budget::{self, Activity, Deployment, Snapshot, Worker, WorkerState};
use capstan_fleet::reason;

use crate::machine_deployment;
use crate::machine_set::ranking;
use crate::shared::in_place::is_replacement_forbidden;
use crate::shared::restrictions::Restrictions;
use crate::shared::{disruption, machine_summary};

pub(crate) struct Inputs<'a> {
    pub cluster: &'a Cluster,
    pub restrictions: &'a Restrictions,
    pub deployments: &'a [Arc<MachineDeployment>],
    pub sets: &'a [Arc<MachineSet>],
    pub pools: &'a [Arc<MachinePool>],
    pub machines: &'a [Arc<Machine>],
    /// The control plane's metadata, if it is of one of Capstan's kinds and has all the Machines that it wants.
    pub own_control_plane: Option<&'a ObjectMeta>,
    /// When each Node was created, by its name. A Machine's own creation time does not survive a move.
    pub node_creations: Option<&'a HashMap<String, Timestamp>>,
    pub is_reachable: bool,
    pub now: Timestamp,
}

/// Updates the grants and the count of expired Machines. Returns when the next Machine expires.
pub(crate) fn update(inputs: &Inputs<'_>, record: &mut ClusterRecordSpec) -> Option<Timestamp> {
    let policy = &inputs.restrictions.policy;
    if !inputs.restrictions.has_budget && !policy.has_max_age() {
        (record.grants, record.last_granted, record.expired_machines) = (Vec::new(), None, 0);
        return None;
    }
    // Without the Nodes' ages, a grant for an expired Machine would look as if it were no longer due.
    if policy.has_max_age() && inputs.node_creations.is_none() {
        return None;
    }
    let by_owner = machines_by_owner(inputs.machines);
    let deployments = Vec::from_iter(inputs.deployments.iter().map(|it| describe(inputs, it, &by_owner)));
    let (others_disrupted, others_desired) = other_workers(inputs);
    let desired = others_desired + deployments.iter().map(|it| it.desired).sum::<usize>();
    let may_grant = inputs.is_reachable
        && !inputs.cluster.is_take_over_held()
        && disruption::delay(inputs.restrictions).is_none();
    let snapshot = Snapshot {
        deployments: &deployments,
        others_disrupted,
        max_disrupted: policy.max_disrupted(desired).filter(|_| inputs.restrictions.has_budget),
        may_grant,
    };
    let of_control_plane = control_plane_grant(inputs, may_grant);
    record.grants = budget::grants(&snapshot, &record.grants, &mut record.last_granted);
    record.grants.extend(of_control_plane);

    let active = inputs.machines.iter().filter(|machine| !machine.metadata.is_deleting());
    let (expired, ahead): (Vec<Timestamp>, Vec<Timestamp>) =
        active.filter_map(|machine| expiry(inputs, machine)).partition(|time| *time <= inputs.now);
    record.expired_machines = expired.len();
    ahead.into_iter().min()
}

fn machines_by_owner(machines: &[Arc<Machine>]) -> HashMap<&str, Vec<&Machine>> {
    let mut by_owner: HashMap<&str, Vec<&Machine>> = HashMap::new();
    for machine in machines {
        if let Some(owner) = machine.metadata.controller() {
            by_owner.entry(&owner.uid).or_default().push(machine);
        }
    }
    by_owner
}

fn expiry(inputs: &Inputs<'_>, machine: &Machine) -> Option<Timestamp> {
    let created = inputs.node_creations?.get(&machine.status.node_ref.as_ref()?.name)?;
    inputs.restrictions.policy.expiry(machine.metadata.name(), *created)
}

fn expired_at(inputs: &Inputs<'_>, machine: &Machine) -> Option<Timestamp> {
    expiry(inputs, machine).filter(|time| *time <= inputs.now)
}

fn state_of(machine: &Machine) -> WorkerState {
    if machine.metadata.is_deleting() || machine.is_updating() {
        WorkerState::Leaving
    } else if machine_summary::condition_state(machine, condition::AVAILABLE).is_true() {
        WorkerState::Available
    } else if machine.status.node_ref.is_some() {
        WorkerState::Unavailable
    } else {
        WorkerState::Starting
    }
}

fn is_controlled_by(object: &ObjectMeta, owner: &ObjectMeta) -> bool {
    object.controller().is_some_and(|controller| controller.uid == owner.uid())
}

fn describe(
    inputs: &Inputs<'_>,
    deployment: &MachineDeployment,
    by_owner: &HashMap<&str, Vec<&Machine>>,
) -> Deployment {
    let MachineDeployment { metadata, spec, .. } = deployment;
    let mut sets: Vec<&MachineSet> = inputs.sets.iter().map(AsRef::as_ref).collect();
    sets.retain(|set| is_controlled_by(&set.metadata, metadata));
    sets.sort_by_key(|set| set.revision());
    let current = machine_deployment::current_set(deployment, sets.iter().copied(), inputs.now);
    let may_expire = !is_replacement_forbidden(metadata, Some(inputs.cluster));
    let mut workers: Vec<Worker> = Vec::new();
    for (index, set) in sets.into_iter().enumerate() {
        let machines = by_owner.get(set.metadata.uid()).into_iter().flatten().copied();
        let machines = ranking::in_deletion_order(set, machines);
        let surplus = machines.len().saturating_sub(set.spec.desired_replicas());
        workers.extend(machines.into_iter().enumerate().map(|(position, machine)| Worker {
            name: machine.metadata.name().to_owned(),
            state: if position < surplus { WorkerState::Leaving } else { state_of(machine) },
            is_outdated: Some(index) != current,
            expired_at: expired_at(inputs, machine).filter(|_| may_expire),
        }));
    }
    let bounds = spec.rolling_update_bounds().unwrap_or_default();
    Deployment {
        name: metadata.name().to_owned(),
        desired: spec.set.desired_replicas(),
        max_in_flight: bounds.surge + bounds.unavailable,
        activity: activity_of(inputs, deployment),
        workers,
    }
}

fn activity_of(inputs: &Inputs<'_>, deployment: &MachineDeployment) -> Activity {
    let MachineDeployment { metadata, spec, status } = deployment;
    if status.conditions.is_true(condition::PAUSED) || metadata.is_deleting() {
        Activity::Idle
    } else if status.observed_generation != metadata.generation {
        Activity::Unknown
    } else if spec.paused == Some(true)
        || spec.is_on_delete()
        || status.conditions.is_true(condition::BLOCKED)
        || status.conditions.state(condition::ROLLOUT_WAITING).reason == reason::PREFLIGHT_FAILED
        || machine_deployment::waits_for_other_groups(inputs.cluster, deployment, inputs.deployments)
    {
        Activity::Idle
    } else {
        Activity::Active
    }
}

/// How many of the workers of MachinePools, stand-alone MachineSets and stand-alone Machines are disrupted, and how many
/// are desired. Capstan does not roll those out, but they are part of the Cluster's capacity.
fn other_workers(inputs: &Inputs<'_>) -> (usize, usize) {
    let is_other = |metadata: &ObjectMeta| {
        metadata.label(label::CONTROL_PLANE).is_none() && metadata.label(label::DEPLOYMENT_NAME).is_none()
    };
    let machines = Vec::from_iter(inputs.machines.iter().filter(|machine| is_other(&machine.metadata)));
    let disrupted =
        machines.iter().filter(|it| matches!(state_of(it), WorkerState::Leaving | WorkerState::Unavailable));
    let of_pools =
        inputs.pools.iter().map(|pool| usize::try_from(pool.desired_replicas()).unwrap_or_default());
    let of_sets =
        inputs.sets.iter().filter(|set| is_other(&set.metadata)).map(|set| set.spec.desired_replicas());
    let alone = machines.iter().filter(|machine| machine.metadata.controller().is_none()).count();
    (disrupted.count(), of_pools.chain(of_sets).sum::<usize>() + alone)
}

/// The control plane replaces one Machine at a time by its own rules, so it takes no share of the budget. A grant only
/// tells it which Machine has expired.
fn control_plane_grant(inputs: &Inputs<'_>, may_grant: bool) -> Option<Grant> {
    let machines = inputs.machines.iter().filter(|it| it.metadata.label(label::CONTROL_PLANE).is_some());
    let expired = || machines.clone().filter_map(|it| Some((expired_at(inputs, it)?, it.metadata.name())));
    if let Some(grant) = inputs.restrictions.grants(None).next() {
        return expired().any(|(_, name)| name == grant.machine).then(|| grant.clone());
    }
    let is_at_rest = machines.clone().all(|it| {
        state_of(it) == WorkerState::Available && it.status.conditions.is_true(condition::UP_TO_DATE)
    });
    if !may_grant || !is_at_rest || is_replacement_forbidden(inputs.own_control_plane?, Some(inputs.cluster))
    {
        return None;
    }
    let (_, oldest) = expired().min()?;
    Some(Grant { machine: oldest.to_owned(), deployment: None, reason: GrantReason::Expiry })
}
