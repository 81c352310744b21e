//! A Cluster's conditions and phase.

use super::{Observed, replicas};
use crate::api::conditions::{Conditions, Reasons, Severity, Stamp, Verdict};
use crate::api::names::annotation;
use crate::api::names::condition::{
    self, AVAILABLE, CONTROL_PLANE_INITIALIZED, FIELD_CONFLICT, INFRASTRUCTURE_READY, READY,
    TOPOLOGY_RECONCILED,
};
use crate::api::{Cluster, ClusterPhase, ClusterStatus, Machine, MetaExt, ReplicaSummary};
use crate::controllers::{provided, rollup};
use crate::runtime::{FieldConflict, Plan};
use crate::workload::Cause;

pub(super) const CONTROL_PLANE_AVAILABLE: &str = "ControlPlaneAvailable";
pub(super) const WORKERS_AVAILABLE: &str = "WorkersAvailable";
pub(super) const REMOTE_CONNECTION_PROBE: &str = "RemoteConnectionProbe";
/// Tells an outage from a cluster that has yet to come up, also after a restart.
const LOST: &str = "The connection was lost. ";

pub(super) fn report(observed: &Observed, deleting: Option<Verdict>, plan: &mut Plan<Cluster>) {
    let stamp = Stamp::new(&observed.cluster.metadata, observed.now);
    let probe = probe(observed, plan);
    announce_connection(observed, &probe, plan);
    let conflict = field_conflict(observed, plan);
    let Cluster { spec, status, .. } = &mut plan.object;
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let is_initialized = status.initialization.control_plane_initialized == Some(true);
    let initialized = match is_initialized {
        true => Verdict::yes("Initialized"),
        false => Verdict::no("NotInitialized").saying("The control plane has not started yet"),
    };

    let mut parts: Vec<(&str, Verdict)> = vec![
        (INFRASTRUCTURE_READY, infrastructure_ready(observed, is_provisioned)),
        (CONTROL_PLANE_AVAILABLE, control_plane_available(observed, is_initialized)),
        (WORKERS_AVAILABLE, workers_available(observed)),
        (REMOTE_CONNECTION_PROBE, probe),
    ];
    for (r#type, verdict) in parts.iter().cloned().chain(details(observed)) {
        status.conditions.set(r#type, verdict, stamp);
    }
    status.conditions.set(CONTROL_PLANE_INITIALIZED, initialized.clone(), stamp);
    status.conditions.set(FIELD_CONFLICT, conflict, stamp);
    let deleting = deleting.unwrap_or_else(|| Verdict::no("NotDeleting"));
    status.conditions.set(condition::DELETING, deleting.clone(), stamp);
    parts.insert(0, (condition::DELETING, deleting.negated()));
    if spec.topology.is_some() {
        parts.extend(topology_fault(&status.conditions).map(|fault| (TOPOLOGY_RECONCILED, fault)));
    } else {
        status.conditions.remove(TOPOLOGY_RECONCILED);
        status.deprecated.v1beta1.conditions.remove(TOPOLOGY_RECONCILED);
    }
    parts.extend(gates(observed, &status.conditions));
    status.conditions.set(AVAILABLE, Verdict::all(Reasons::AVAILABLE, parts), stamp);

    for (summary, counted) in [
        (&mut status.control_plane, replicas::control_plane(observed)),
        (&mut status.workers, replicas::workers(observed)),
    ] {
        // The topology controller keeps the upgrade plans.
        *summary = ReplicaSummary { upgrade_plan: std::mem::take(&mut summary.upgrade_plan), ..counted };
    }
    status.observed_generation = stamp.generation;
    status.phase = Some(if observed.cluster.metadata.is_deleting() {
        ClusterPhase::Deleting
    } else if is_provisioned && spec.control_plane_endpoint.is_complete() {
        ClusterPhase::Provisioned
    } else if spec.infrastructure_ref.is_some() || spec.control_plane_ref.is_some() {
        ClusterPhase::Provisioning
    } else {
        ClusterPhase::Pending
    });
    report_legacy(observed, initialized, status, stamp);
}

/// The condition is also False during an upgrade, a pause of the class or the loss of a template. None of those stops a
/// cluster from serving.
fn topology_fault(conditions: &Conditions) -> Option<Verdict> {
    let verdict = conditions.verdict(TOPOLOGY_RECONCILED);
    let is_fault = matches!(verdict.reason.as_str(), "ReconcileFailed" | "ClusterClassNotReconciled");
    (is_fault || conditions.get(TOPOLOGY_RECONCILED).is_none()).then_some(verdict)
}

fn gates<'a>(observed: &'a Observed, conditions: &Conditions) -> Vec<(&'a str, Verdict)> {
    let own = &observed.cluster.spec.availability_gates;
    match &observed.class {
        Ok(Some(class)) if own.is_empty() => {
            // A paused class may have gained a gate together with the patch that is to satisfy it.
            let is_paused = class.metadata.annotation(annotation::PAUSED).is_some();
            let mut gates = rollup::gates(&class.spec.availability_gates, conditions, &[AVAILABLE]);
            gates.retain(|(r#type, _)| !is_paused || conditions.get(r#type).is_some());
            gates
        }
        Err(hold) => vec![("ClusterClass", Verdict::unknown("ObjectUnreadable").saying(&hold.message))],
        Ok(_) => rollup::gates(own, conditions, &[AVAILABLE]),
    }
}

fn infrastructure_ready(observed: &Observed, is_provisioned: bool) -> Verdict {
    match &observed.infrastructure {
        Some(referent) => provided::mirror(referent, READY, is_provisioned),
        None if is_provisioned => Verdict::yes(READY),
        None => Verdict::no("ObjectDoesNotExist").saying("spec.infrastructureRef is not set"),
    }
}

fn control_plane_available(observed: &Observed, is_initialized: bool) -> Verdict {
    if let Some(referent) = &observed.control_plane {
        return provided::mirror(referent, AVAILABLE, is_initialized);
    }
    match rollup::count(&observed.machines_by_role().0, AVAILABLE) {
        0 => Verdict::no("NotAvailable")
            .saying("spec.controlPlaneRef is not set, and no control plane Machine is available"),
        _ => Verdict::yes(AVAILABLE),
    }
}

fn workers_available(observed: &Observed) -> Verdict {
    if observed.deployments.is_empty() && observed.pools.is_empty() {
        return Verdict::yes("NoWorkers");
    }
    let deployments = (observed.deployments.iter())
        .map(|deployment| (deployment.metadata.name(), deployment.status.conditions.verdict(AVAILABLE)));
    let pools =
        observed.pools.iter().map(|pool| (pool.metadata.name(), pool.status.conditions.verdict(AVAILABLE)));
    Verdict::all_objects(Reasons::AVAILABLE, "MachineDeployment", deployments).and(Verdict::all_objects(
        Reasons::AVAILABLE,
        "MachinePool",
        pools,
    ))
}

/// Neither a short outage nor a restart of the manager changes what was last known.
fn probe(observed: &Observed, plan: &mut Plan<Cluster>) -> Verdict {
    let Some(outage) = &observed.outage else { return Verdict::yes("ProbeSucceeded") };
    let conditions = &observed.cluster.status.conditions;
    let is_last_word_good = match outage.cause {
        Cause::Connecting => conditions.get(REMOTE_CONNECTION_PROBE).is_some(),
        Cause::Unreachable | Cause::Refusing | Cause::NoKubeconfig => {
            conditions.is_true(REMOTE_CONNECTION_PROBE)
        }
        Cause::KubeconfigRefused => false,
    };
    if let Some(end) = outage.grace_ends(observed.grace, observed.now).filter(|_| is_last_word_good) {
        plan.wake_by(end);
        return conditions.verdict(REMOTE_CONNECTION_PROBE);
    }
    let reason = if outage.cause == Cause::KubeconfigRefused { "KubeconfigRefused" } else { "ProbeFailed" };
    let last = conditions.verdict(REMOTE_CONNECTION_PROBE);
    let preface = if last.is_true() || last.message.starts_with(LOST) { LOST } else { "" };
    Verdict::no(reason).saying(format!("{preface}{}", outage.message))
}

/// One event each way, with the condition. A Cluster's first connection, and its last, are no news.
fn announce_connection(observed: &Observed, probe: &Verdict, plan: &mut Plan<Cluster>) {
    // A pass that changes the spec leaves the status to the next.
    if observed.cluster.metadata.is_deleting() || plan.object.spec != observed.cluster.spec {
        return;
    }
    let last = observed.cluster.status.conditions.verdict(REMOTE_CONNECTION_PROBE);
    if last.is_true() && !probe.is_true() {
        plan.warn("ConnectionLost", &probe.message);
    } else if last.message.starts_with(LOST) && probe.is_true() {
        plan.note("ConnectionRestored", "The cluster can be read again");
    }
}

fn field_conflict(observed: &Observed, plan: &mut Plan<Cluster>) -> Verdict {
    let contested: Vec<FieldConflict> =
        observed.conflicts.iter().filter(|it| !it.is_drift()).cloned().collect();
    if !contested.is_empty() {
        return Verdict::yes("FieldReverted").saying(FieldConflict::summary(&contested));
    }
    let conditions = &observed.cluster.status.conditions;
    if let Some(deadline) =
        FieldConflict::rediscovered_by(conditions.get(FIELD_CONFLICT), observed.first_pass)
        && conditions.is_true(FIELD_CONFLICT)
        && observed.now < deadline
    {
        plan.wake_by(deadline);
        return conditions.verdict(FIELD_CONFLICT);
    }
    Verdict::no("NoConflict")
}

/// The conditions that Available does not depend on.
fn details(observed: &Observed) -> Vec<(&'static str, Verdict)> {
    let (control_plane, workers) = observed.machines_by_role();
    let up_to_date = |machines: &[&Machine]| {
        // A Machine that nothing controls has no template to be up to date with.
        let managed = machines.iter().filter(|machine| machine.metadata.controller().is_some());
        rollup::all(&managed.copied().collect::<Vec<&Machine>>(), condition::UP_TO_DATE, Reasons::UP_TO_DATE)
    };
    let activities = [condition::ROLLING_OUT, condition::SCALING_UP, condition::SCALING_DOWN];
    let mut details = vec![
        ("ControlPlaneMachinesReady", rollup::all(&control_plane, READY, Reasons::READY)),
        ("ControlPlaneMachinesUpToDate", up_to_date(&control_plane)),
        ("WorkerMachinesReady", rollup::all(&workers, READY, Reasons::READY)),
        ("WorkerMachinesUpToDate", up_to_date(&workers)),
        (condition::REMEDIATING, rollup::remediating(&[control_plane, workers].concat())),
    ];
    details.extend(activities.map(|activity| (activity, replicas::any_group_is(observed, activity))));
    details
}

fn report_legacy(observed: &Observed, initialized: Verdict, status: &mut ClusterStatus, stamp: Stamp) {
    let is_provisioned = status.initialization.infrastructure_provisioned == Some(true);
    let infrastructure = match &observed.infrastructure {
        Some(referent) => provided::legacy_mirror(referent, is_provisioned, "WaitingForInfrastructure"),
        None => (infrastructure_ready(observed, is_provisioned), Severity::Info),
    };
    let control_plane = (observed.control_plane.as_ref())
        .map(|referent| provided::legacy_mirror(referent, initialized.is_true(), "WaitingForControlPlane"));
    let deleting = observed.cluster.metadata.is_deleting().then(|| (Verdict::no("Deleting"), Severity::Info));
    let ready = provided::legacy_summary(
        [deleting, Some(infrastructure.clone()), control_plane.clone()].into_iter().flatten(),
    );
    let reason =
        if control_plane.is_some() { "WaitingForControlPlaneProviderInitialized" } else { "MissingNodeRef" };
    let initialized = (Verdict { reason: reason.to_owned(), ..initialized }, Severity::Info);

    let legacy = &mut status.deprecated.v1beta1;
    for (r#type, part) in [
        (READY, Some(ready)),
        (CONTROL_PLANE_INITIALIZED, Some(initialized)),
        ("ControlPlaneReady", control_plane),
        (INFRASTRUCTURE_READY, Some(infrastructure)),
    ] {
        match part {
            Some((verdict, severity)) => legacy.conditions.set(r#type, verdict, severity, stamp),
            None => legacy.conditions.remove(r#type),
        }
    }
    provided::copy_failure(observed.infrastructure.as_ref(), observed.control_plane.as_ref(), legacy);
}
