//! A Cluster's conditions and phase.

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt, Reasons, Severity};
use capstan_api::names::annotation;
use capstan_api::names::condition::{
    self, AVAILABLE, CONTROL_PLANE_INITIALIZED, FIELD_CONFLICT, INFRASTRUCTURE_READY, READY,
    REMOTE_CONNECTION_PROBE, TOPOLOGY_RECONCILED,
};
use capstan_api::{Cluster, ClusterPhase, ClusterStatus, Machine, MetaExt, ReplicaSummary};
use capstan_runtime::{FieldConflict, Plan};
use capstan_workload::Cause;

use super::observed::Observed;
use super::{activity, certificates, converged, replicas, stalled, waiting};
use crate::shared::{external, machine_summary};

pub(super) const CONTROL_PLANE_AVAILABLE: &str = "ControlPlaneAvailable";
pub(super) const WORKERS_AVAILABLE: &str = "WorkersAvailable";
/// The conditions that are computed from the availability gates, and so cannot be gates themselves.
const DEPEND_ON_GATES: [&str; 2] = [AVAILABLE, condition::CONVERGED];
/// The start of the condition's message during an outage. It tells an outage from a cluster that has never been
/// reached, even after a restart of the manager.
const CONNECTION_LOST: &str = "The connection was lost. ";

pub(super) fn report(observed: &Observed, deleting: Option<ConditionState>, plan: &mut Plan<Cluster>) {
    let observed_at = ObservedAt::new(&observed.cluster.metadata, observed.now);
    let probe = probe(observed, plan);
    announce_connection(observed, &probe, plan);
    let conflict = field_conflict(observed, plan);
    let Cluster { spec, status, .. } = &mut plan.object;
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let is_initialized = status.initialization.control_plane_initialized == Some(true);
    let initialized = if is_initialized {
        ConditionState::yes("Initialized")
    } else {
        ConditionState::no("NotInitialized").with_message("The control plane has not started yet")
    };

    // These are the conditions that Available summarizes.
    let mut availability: Vec<(&str, ConditionState)> = vec![
        (INFRASTRUCTURE_READY, infrastructure_ready(observed, is_provisioned)),
        (CONTROL_PLANE_AVAILABLE, control_plane_available(observed, is_initialized)),
        (WORKERS_AVAILABLE, workers_available(observed)),
        (REMOTE_CONNECTION_PROBE, probe),
    ];
    for (r#type, state) in availability.iter().cloned().chain(informational_conditions(observed)) {
        status.conditions.set(r#type, state, observed_at);
    }
    status.conditions.set(CONTROL_PLANE_INITIALIZED, initialized.clone(), observed_at);
    status.conditions.set(FIELD_CONFLICT, conflict, observed_at);
    let deleting = deleting.unwrap_or_else(|| ConditionState::no("NotDeleting"));
    status.conditions.set(condition::DELETING, deleting.clone(), observed_at);
    availability.insert(0, (condition::DELETING, deleting.negated()));
    if spec.topology.is_some() {
        availability
            .extend(topology_failure(&status.conditions).map(|failure| (TOPOLOGY_RECONCILED, failure)));
    } else {
        status.conditions.remove(TOPOLOGY_RECONCILED);
        status.deprecated.v1beta1.conditions.remove(TOPOLOGY_RECONCILED);
    }
    availability.extend(gates(observed, &status.conditions));
    status.conditions.set(AVAILABLE, ConditionState::all(Reasons::AVAILABLE, availability), observed_at);

    for (summary, counted) in [
        (&mut status.control_plane, replicas::control_plane(observed)),
        (&mut status.workers, replicas::workers(observed)),
    ] {
        // The topology controller keeps the upgrade plans.
        *summary = ReplicaSummary { upgrade_plan: std::mem::take(&mut summary.upgrade_plan), ..counted };
    }
    status.observed_generation = observed_at.generation;
    status.phase = Some(if observed.cluster.metadata.is_deleting() {
        ClusterPhase::Deleting
    } else if is_provisioned && spec.control_plane_endpoint.is_complete() {
        ClusterPhase::Provisioned
    } else if spec.infrastructure_ref.is_some() || spec.control_plane_ref.is_some() {
        ClusterPhase::Provisioning
    } else {
        ClusterPhase::Pending
    });
    report_legacy(observed, initialized, status, observed_at);
    certificates::report(observed, plan);
}

/// Sets RolloutWaiting, Converged and Stalled. They are computed from the rest of the status, so this comes last.
pub(super) fn report_progress(observed: &Observed, plan: &mut Plan<Cluster>) {
    waiting::report(observed, plan);
    let state = converged::condition_of(observed, &plan.object);
    let observed_at = ObservedAt::new(&observed.cluster.metadata, observed.now);
    plan.object.status.conditions.set(condition::CONVERGED, state, observed_at);
    stalled::report(observed, plan);
}

/// For a Cluster whose objects are not being observed. They can still be edited, so Converged must not stay True.
pub(super) fn withdraw_progress(cluster: &mut Cluster, reason: &str, message: &str, observed_at: ObservedAt) {
    let conditions = &mut cluster.status.conditions;
    if conditions.get(condition::CONVERGED).is_some() {
        conditions.set(
            condition::CONVERGED,
            ConditionState::unknown(reason).with_message(message),
            observed_at,
        );
    }
    conditions.remove(condition::STALLED);
}

/// TopologyReconciled, if it is missing or reports a failure. The condition is also False during an upgrade, while the
/// ClusterClass is paused, and when a template is missing, but none of those makes a cluster unavailable.
fn topology_failure(conditions: &Conditions) -> Option<ConditionState> {
    let state = conditions.state(TOPOLOGY_RECONCILED);
    let is_failure = matches!(state.reason.as_str(), "ReconcileFailed" | "ClusterClassNotReconciled");
    (is_failure || conditions.get(TOPOLOGY_RECONCILED).is_none()).then_some(state)
}

/// The states of the availability gates. A Cluster that has none uses those of its ClusterClass.
fn gates<'a>(observed: &'a Observed, conditions: &Conditions) -> Vec<(&'a str, ConditionState)> {
    let own = &observed.cluster.spec.availability_gates;
    match &observed.class {
        Ok(Some(class)) if own.is_empty() => {
            // While the class is paused, a gate with no condition is ignored. The gate may have been added together
            // with a patch that satisfies it, and that patch is not applied until the pause ends.
            let is_paused = class.metadata.annotation(annotation::PAUSED).is_some();
            let mut gates =
                machine_summary::gates(&class.spec.availability_gates, conditions, &DEPEND_ON_GATES);
            gates.retain(|(r#type, _)| !is_paused || conditions.get(r#type).is_some());
            gates
        }
        Err(wait) => {
            vec![("ClusterClass", ConditionState::unknown("ObjectUnreadable").with_message(&wait.message))]
        }
        Ok(_) => machine_summary::gates(own, conditions, &DEPEND_ON_GATES),
    }
}

fn infrastructure_ready(observed: &Observed, is_provisioned: bool) -> ConditionState {
    match &observed.infrastructure {
        Some(lookup) => external::mirror(lookup, READY, is_provisioned),
        None if is_provisioned => ConditionState::yes(READY),
        None => ConditionState::no("ObjectDoesNotExist").with_message("spec.infrastructureRef is not set"),
    }
}

fn control_plane_available(observed: &Observed, is_initialized: bool) -> ConditionState {
    if let Some(lookup) = &observed.control_plane {
        return external::mirror(lookup, AVAILABLE, is_initialized);
    }
    match machine_summary::count(&observed.control_plane_machines(), AVAILABLE) {
        0 => ConditionState::no("NotAvailable")
            .with_message("spec.controlPlaneRef is not set, and no control plane Machine is available"),
        _ => ConditionState::yes(AVAILABLE),
    }
}

fn workers_available(observed: &Observed) -> ConditionState {
    if observed.deployments.is_empty() && observed.pools.is_empty() {
        return ConditionState::yes("NoWorkers");
    }
    let deployments = (observed.deployments.iter())
        .map(|deployment| (deployment.metadata.name(), deployment.status.conditions.state(AVAILABLE)));
    let pools =
        observed.pools.iter().map(|pool| (pool.metadata.name(), pool.status.conditions.state(AVAILABLE)));
    ConditionState::all_objects(Reasons::AVAILABLE, "MachineDeployment", deployments)
        .and(ConditionState::all_objects(Reasons::AVAILABLE, "MachinePool", pools))
}

/// The RemoteConnectionProbe condition. It keeps its previous state during the grace period, so that neither a short
/// outage nor a restart of the manager changes it.
fn probe(observed: &Observed, plan: &mut Plan<Cluster>) -> ConditionState {
    let Some(outage) = &observed.outage else { return ConditionState::yes("ProbeSucceeded") };
    let conditions = &observed.cluster.status.conditions;
    let may_keep_previous = match outage.cause {
        Cause::Connecting => conditions.get(REMOTE_CONNECTION_PROBE).is_some(),
        Cause::Unreachable | Cause::Refusing | Cause::NoKubeconfig => {
            conditions.is_true(REMOTE_CONNECTION_PROBE)
        }
        Cause::KubeconfigRefused => false,
    };
    if let Some(end) = outage.grace_ends(observed.grace_period, observed.now).filter(|_| may_keep_previous) {
        plan.requeue_at(end);
        return conditions.state(REMOTE_CONNECTION_PROBE);
    }
    let reason = if outage.cause == Cause::KubeconfigRefused { "KubeconfigRefused" } else { "ProbeFailed" };
    let previous = conditions.state(REMOTE_CONNECTION_PROBE);
    let prefix = if previous.is_true() || previous.message.starts_with(CONNECTION_LOST) {
        CONNECTION_LOST
    } else {
        ""
    };
    ConditionState::no(reason).with_message(format!("{prefix}{}", outage.message))
}

/// Publishes one event when the condition reports that the connection is lost, and one when it is restored. There is no
/// event for a Cluster's first connection, or while it is being deleted.
fn announce_connection(observed: &Observed, probe: &ConditionState, plan: &mut Plan<Cluster>) {
    // A reconcile that changes the spec leaves the status to the next reconcile.
    if observed.cluster.metadata.is_deleting() || plan.object.spec != observed.cluster.spec {
        return;
    }
    let previous = observed.cluster.status.conditions.state(REMOTE_CONNECTION_PROBE);
    if previous.is_true() && !probe.is_true() {
        plan.condition_warning("ConnectionLost", &probe.message);
    } else if previous.message.starts_with(CONNECTION_LOST) && probe.is_true() {
        plan.normal_event("ConnectionRestored", "The cluster can be read again");
    }
}

/// The FieldConflict condition. After a restart, a reported conflict stays until there has been time to detect it
/// again.
fn field_conflict(observed: &Observed, plan: &mut Plan<Cluster>) -> ConditionState {
    let contested: Vec<FieldConflict> =
        observed.conflicts.iter().filter(|it| !it.is_drift()).cloned().collect();
    if !contested.is_empty() {
        return ConditionState::yes("FieldReverted").with_message(FieldConflict::summary(&contested));
    }
    let conditions = &observed.cluster.status.conditions;
    if let Some(deadline) =
        FieldConflict::keep_condition_until(conditions.get(FIELD_CONFLICT), observed.first_reconcile_at)
        && conditions.is_true(FIELD_CONFLICT)
        && observed.now < deadline
    {
        plan.requeue_at(deadline);
        return conditions.state(FIELD_CONFLICT);
    }
    ConditionState::no("NoConflict")
}

/// The conditions that Available does not depend on.
fn informational_conditions(observed: &Observed) -> Vec<(&'static str, ConditionState)> {
    let (control_plane, workers) = (observed.control_plane_machines(), observed.worker_machines());
    let up_to_date = |machines: &[&Machine]| {
        // A Machine that nothing controls has no template to be up to date with.
        let managed = machines.iter().filter(|machine| machine.metadata.controller().is_some());
        machine_summary::all(
            &managed.copied().collect::<Vec<&Machine>>(),
            condition::UP_TO_DATE,
            Reasons::UP_TO_DATE,
        )
    };
    let activities = [condition::ROLLING_OUT, condition::SCALING_UP, condition::SCALING_DOWN];
    let mut conditions = vec![
        (
            condition::CONTROL_PLANE_MACHINES_READY,
            machine_summary::all(&control_plane, READY, Reasons::READY),
        ),
        ("ControlPlaneMachinesUpToDate", up_to_date(&control_plane)),
        (condition::WORKER_MACHINES_READY, machine_summary::all(&workers, READY, Reasons::READY)),
        ("WorkerMachinesUpToDate", up_to_date(&workers)),
        (condition::REMEDIATING, machine_summary::remediating(&[control_plane, workers].concat())),
    ];
    conditions.extend(activities.map(|activity| (activity, activity::condition_of(observed, activity))));
    conditions
}

/// Sets the deprecated v1beta1 conditions and failure fields.
fn report_legacy(
    observed: &Observed,
    initialized: ConditionState,
    status: &mut ClusterStatus,
    observed_at: ObservedAt,
) {
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let infrastructure = match &observed.infrastructure {
        Some(lookup) => external::legacy_mirror(lookup, is_provisioned, "WaitingForInfrastructure"),
        None => (infrastructure_ready(observed, is_provisioned), Severity::Info),
    };
    let control_plane = (observed.control_plane.as_ref())
        .map(|lookup| external::legacy_mirror(lookup, initialized.is_true(), "WaitingForControlPlane"));
    let deleting =
        observed.cluster.metadata.is_deleting().then(|| (ConditionState::no("Deleting"), Severity::Info));
    let ready = external::legacy_summary(
        [deleting, Some(infrastructure.clone()), control_plane.clone()].into_iter().flatten(),
    );
    let reason =
        if control_plane.is_some() { "WaitingForControlPlaneProviderInitialized" } else { "MissingNodeRef" };
    let initialized = (ConditionState { reason: reason.to_owned(), ..initialized }, Severity::Info);

    let legacy = &mut status.deprecated.v1beta1;
    for (r#type, condition) in [
        (READY, Some(ready)),
        (CONTROL_PLANE_INITIALIZED, Some(initialized)),
        ("ControlPlaneReady", control_plane),
        (INFRASTRUCTURE_READY, Some(infrastructure)),
    ] {
        match condition {
            Some((state, severity)) => legacy.conditions.set(r#type, state, severity, observed_at),
            None => legacy.conditions.remove(r#type),
        }
    }
    external::copy_failure(observed.infrastructure.as_ref(), observed.control_plane.as_ref(), legacy);
}
