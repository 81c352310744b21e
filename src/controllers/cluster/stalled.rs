//! The Stalled condition, which a Cluster has while a drain, a deletion or a rollout has made no progress for too long.
//!
//! Progress is read from the times in the objects, so a restart of the manager does not reset the clock.

use capstan_api::conditions::{ConditionState, ConditionStatus, Conditions, ObservedAt, first_cause};
use capstan_api::contract::ExternalLookup;
use capstan_api::names::{condition, finalizer, label};
use capstan_api::{Cluster, DeletionStage, Key, Machine, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::Plan;

use super::converged;
use super::observed::Observed;
use capstan_runtime::telemetry::Scrape;

const DRAIN_STALLED: &str = "DrainStalled";
const DELETION_STALLED: &str = "DeletionStalled";
const ROLLOUT_STALLED: &str = "RolloutStalled";

/// Something that is under way, and what to report if it stalls.
struct Operation {
    last_progress: Timestamp,
    /// Since when no window, budget or wave has delayed it. `None` while one does.
    permitted_since: Option<Timestamp>,
    reason: &'static str,
    message: String,
}

/// The plan must have the rest of the new status already.
pub(super) fn report(observed: &Observed, plan: &mut Plan<Cluster>) {
    let resumed = resumed_at(observed);
    let mut stalled: Option<Operation> = None;
    for operation in operations(observed, plan) {
        let since = resumed.map_or(operation.last_progress, |resumed| resumed.max(operation.last_progress));
        if has_stalled_before_its_wait(observed, &operation, since) {
            stalled = Some(operation);
            break;
        }
        let Some(permitted_since) = operation.permitted_since else { continue };
        let Ok(deadline) = since.max(permitted_since).checked_add(observed.stall_timeout) else { continue };
        if observed.now >= deadline {
            stalled = Some(operation);
            break;
        }
        plan.requeue_at(deadline);
    }
    let Some(Operation { reason, message, .. }) = stalled else {
        return plan.object.status.conditions.remove(condition::STALLED);
    };
    if observed.cluster.status.conditions.state(condition::STALLED).reason != reason {
        plan.condition_warning(reason, format!("Cluster {}: {message}", observed.cluster.metadata.name()));
    }
    let observed_at = ObservedAt::new(&observed.cluster.metadata, observed.now);
    let state = ConditionState::yes(reason).with_message(message);
    plan.object.status.conditions.set(condition::STALLED, state, observed_at);
}

/// A window that closes, or the halt that the stall itself causes, mends nothing. So only progress ends such a stall.
fn has_stalled_before_its_wait(observed: &Observed, operation: &Operation, last_progress: Timestamp) -> bool {
    let Some(reported) = observed.cluster.status.conditions.get(condition::STALLED) else { return false };
    let stalled_at = reported.last_transition_time.0;
    reported.message.split(':').next() == operation.message.split(':').next()
        && last_progress < stalled_at
        && operation.permitted_since.is_none_or(|since| since >= stalled_at)
}

pub(super) fn measure(cluster: &Cluster, scrape: &mut Scrape) {
    let reported = cluster.status.conditions.state(condition::STALLED).reason;
    let reason =
        [DRAIN_STALLED, DELETION_STALLED, ROLLOUT_STALLED].into_iter().find(|known| *known == reported);
    let Key { namespace, name } = cluster.metadata.key();
    let labels = [
        ("cluster_namespace", &*namespace),
        ("cluster_name", &*name),
        ("reason", reason.unwrap_or_default()),
    ];
    let help = "1 while a drain, a deletion or a rollout has stalled";
    scrape.gauge("capstan_cluster_stalled", help).add(&labels, reason.is_some());
}

/// When the Cluster was last unpaused, released from the take-over hold, or admitted to a change. The time before that does
/// not count.
fn resumed_at(observed: &Observed) -> Option<Timestamp> {
    let conditions = &observed.cluster.status.conditions;
    let ends = [condition::PAUSED, condition::TAKE_OVER_HELD].into_iter().filter_map(|r#type| {
        let found = conditions.get(r#type)?;
        Some(if found.status == ConditionStatus::False { found.last_transition_time.0 } else { observed.now })
    });
    let admission = observed.restrictions.admission(&observed.cluster).filter(|it| !it.changes.is_empty());
    ends.chain(admission.and_then(|it| Some(it.admitted_at.as_ref()?.0))).max()
}

/// The most specific come first: a drain that has stalled also stalls its rollout.
fn operations(observed: &Observed, plan: &Plan<Cluster>) -> Vec<Operation> {
    let cluster = &plan.object;
    if cluster.is_take_over_held() {
        return Vec::new();
    }
    let mut operations: Vec<Operation> =
        observed.machines.iter().filter_map(|it| machine_deletion(it)).collect();
    operations.sort_by_key(|operation| (operation.reason != DRAIN_STALLED, operation.last_progress));
    match &cluster.metadata.deletion_timestamp {
        Some(deleted) => {
            let cause = first_cause(&cluster.status.conditions.state(condition::DELETING).message);
            operations.push(Operation {
                last_progress: deletion_progress(observed, plan).fold(deleted.0, Timestamp::max),
                permitted_since: Some(Timestamp::MIN),
                reason: DELETION_STALLED,
                message: format!("The Cluster's deletion has stalled: {cause}"),
            });
        }
        None => operations.extend(rollouts(observed, cluster)),
    }
    operations
}

/// When each part of a Cluster that is being deleted was deleted in turn.
fn deletion_progress<'a>(
    observed: &'a Observed,
    plan: &Plan<Cluster>,
) -> impl Iterator<Item = Timestamp> + use<'a> {
    let control_plane =
        observed.control_plane.as_ref().and_then(ExternalLookup::found).map(|it| &it.metadata);
    let infrastructure =
        observed.infrastructure.as_ref().and_then(ExternalLookup::found).map(|it| &it.metadata);
    let parts = observed.machines.iter().map(|it| &it.metadata).chain(control_plane).chain(infrastructure);
    // When one step has ended and this reconcile starts the next, or ends the deletion, no object shows that yet.
    let is_advancing = plan.has_writes() || !plan.object.metadata.has_finalizer(finalizer::CLUSTER);
    parts.filter_map(|it| Some(it.deletion_timestamp.as_ref()?.0)).chain(is_advancing.then_some(observed.now))
}

fn machine_deletion(machine: &Machine) -> Option<Operation> {
    let deleted = machine.metadata.deletion_timestamp.as_ref()?;
    let (name, deleting) = (machine.metadata.name(), machine.status.conditions.state(condition::DELETING));
    let (reason, task) = if deleting.reason == DeletionStage::Drain.reason() {
        (DRAIN_STALLED, "drain")
    } else {
        (DELETION_STALLED, "deletion")
    };
    let message = format!("The {task} of Machine {name} has stalled: {}", deleting.message);
    Some(Operation { last_progress: deleted.0, permitted_since: Some(Timestamp::MIN), reason, message })
}

/// Each group has its own clock, so that progress in one does not hide a stall in another.
fn rollouts(observed: &Observed, cluster: &Cluster) -> Vec<Operation> {
    let control_plane = control_plane_group(observed);
    let mut workers = worker_groups(observed);
    // Workers may wait for the control plane. So its progress is theirs too, and its stall is reported as its own.
    let is_control_plane_behind = converged::old_control_plane_version(observed).is_some();
    let control_plane_machines = observed.control_plane_machines();
    let control_plane_progress = control_plane_machines.iter().filter_map(|it| progress_of(it)).max();
    for group in &mut workers {
        let progress = control_plane.iter().map(|it| it.since).chain(control_plane_progress);
        group.since = progress.fold(group.since, Timestamp::max);
        group.is_meant_to_wait |= is_control_plane_behind;
    }
    let groups: Vec<Group<'_>> = control_plane.into_iter().chain(workers).collect();
    // Without Machines there is nothing that would show progress.
    if groups.iter().any(|group| group.rolling_out.is_true()) {
        return groups.iter().filter(|group| !group.machines.is_empty()).filter_map(Group::rollout).collect();
    }
    if is_control_plane_behind && control_plane_machines.is_empty() {
        return Vec::new();
    }
    // A topology's upgrade can also wait between two groups' rollouts, as for a lifecycle hook.
    let conditions = &cluster.status.conditions;
    let Some(mut upgrade) = Group::new("the topology".to_owned(), conditions, control_plane_machines) else {
        return Vec::new();
    };
    let topology = conditions.state(condition::TOPOLOGY_RECONCILED);
    upgrade.since = groups.iter().map(|group| group.since).fold(upgrade.since, Timestamp::max);
    upgrade.is_meant_to_wait =
        topology.reason == "ClusterClassPaused" || groups.iter().any(|group| group.is_paused);
    upgrade.is_paused = false;
    upgrade.rolling_out.message = topology.message;
    Vec::from_iter(upgrade.rollout())
}

/// `None` if the control plane does not report its rollouts.
fn control_plane_group(observed: &Observed) -> Option<Group<'_>> {
    let found = observed.control_plane.as_ref().and_then(ExternalLookup::found)?;
    let started = found.transition_time(condition::ROLLING_OUT)?;
    Some(Group {
        title: found.title(),
        rolling_out: found.condition(condition::ROLLING_OUT)?,
        since: found.transition_time(condition::PAUSED).map_or(started, |unpaused| started.max(unpaused)),
        is_paused: found.condition(condition::PAUSED).is_some_and(|it| it.is_true()),
        is_meant_to_wait: false,
        permitted_since: permitted_since(
            found.condition(condition::ROLLOUT_WAITING).is_some_and(|it| it.is_true()),
            found.transition_time(condition::ROLLOUT_WAITING),
        ),
        machines: observed.control_plane_machines(),
    })
}

fn worker_groups(observed: &Observed) -> Vec<Group<'_>> {
    let deployments = observed.deployments.iter().filter_map(|it| {
        let machines = machines_of(observed, label::DEPLOYMENT_NAME, &it.metadata);
        let group =
            Group::new(format!("MachineDeployment {}", it.metadata.name()), &it.status.conditions, machines)?;
        Some(Group { is_meant_to_wait: it.spec.paused == Some(true) || it.spec.is_on_delete(), ..group })
    });
    let pools = observed.pools.iter().filter_map(|it| {
        let machines = machines_of(observed, label::POOL_NAME, &it.metadata);
        Group::new(format!("MachinePool {}", it.metadata.name()), &it.status.conditions, machines)
    });
    deployments.chain(pools).collect()
}

fn machines_of<'a>(observed: &'a Observed, name_label: &str, parent: &ObjectMeta) -> Vec<&'a Machine> {
    let name = label::value_for(parent.name());
    observed
        .machines
        .iter()
        .map(AsRef::as_ref)
        .filter(|it| it.metadata.label(name_label) == Some(&name))
        .collect()
}

/// A control plane, a MachineDeployment or a MachinePool.
struct Group<'a> {
    title: String,
    rolling_out: ConditionState,
    /// When the clock last started: at a change of RollingOut, or at the end of a pause.
    since: Timestamp,
    is_paused: bool,
    /// Whether the rollout rests on purpose, until the user acts or the control plane has been upgraded.
    is_meant_to_wait: bool,
    /// See [`Operation::permitted_since`].
    permitted_since: Option<Timestamp>,
    machines: Vec<&'a Machine>,
}

impl<'a> Group<'a> {
    fn new(title: String, conditions: &Conditions, machines: Vec<&'a Machine>) -> Option<Self> {
        let paused = conditions.get(condition::PAUSED);
        let started = conditions.get(condition::ROLLING_OUT)?.last_transition_time.0;
        Some(Self {
            title,
            rolling_out: conditions.state(condition::ROLLING_OUT),
            since: paused.map_or(started, |paused| started.max(paused.last_transition_time.0)),
            is_paused: conditions.is_true(condition::PAUSED),
            is_meant_to_wait: false,
            permitted_since: permitted_since(
                conditions.is_true(condition::ROLLOUT_WAITING),
                conditions.get(condition::ROLLOUT_WAITING).map(|it| it.last_transition_time.0),
            ),
            machines,
        })
    }

    fn rollout(&self) -> Option<Operation> {
        if !self.rolling_out.is_true() || self.is_paused || self.is_meant_to_wait {
            return None;
        }
        let unready = self.machines.iter().find(|it| !it.status.conditions.is_true(condition::READY));
        let cause = match unready {
            Some(machine) => {
                let cause = first_cause(&machine.status.conditions.state(condition::READY).message);
                format!("Machine {} is not Ready: {cause}", machine.metadata.name())
            }
            None => self.rolling_out.message.clone(),
        };
        Some(Operation {
            last_progress: self
                .machines
                .iter()
                .filter_map(|it| progress_of(it))
                .fold(self.since, Timestamp::max),
            permitted_since: self.permitted_since,
            reason: ROLLOUT_STALLED,
            message: format!("The rollout of {} has stalled: {cause}", self.title),
        })
    }
}

/// From the status and the transition time of a RolloutWaiting condition.
fn permitted_since(is_waiting: bool, transition: Option<Timestamp>) -> Option<Timestamp> {
    (!is_waiting).then(|| transition.unwrap_or(Timestamp::MIN))
}

/// When the Machine brought its rollout forward: an outdated one by being deleted, and a new one by becoming Available.
/// Creating a Machine is not progress, or else new Machines that fail and are remediated would look like it.
fn progress_of(machine: &Machine) -> Option<Timestamp> {
    let conditions = &machine.status.conditions;
    if conditions.is_false(condition::UP_TO_DATE) {
        return machine.metadata.deletion_timestamp.as_ref().map(|time| time.0);
    }
    let available = conditions.get(condition::AVAILABLE).filter(|it| it.status == ConditionStatus::True)?;
    let up_to_date = conditions.get(condition::UP_TO_DATE).unwrap_or(available);
    Some(available.last_transition_time.0.max(up_to_date.last_transition_time.0))
}
