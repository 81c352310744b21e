//! Computes a control plane's status: its counters and conditions.

mod availability;
pub(super) mod machine_health;
mod v1beta1;

use capstan_api::conditions::{Condition, ConditionState, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::{
    AVAILABLE, DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, ROLLING_OUT, SCALING_DOWN,
    SCALING_UP, UP_TO_DATE,
};
use capstan_api::names::label;
use capstan_api::{ControlPlane, ControlPlaneStatus, Machine, MetaExt, VersionCount};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::bootstrap::Datastore;
use super::certificates::expiry;
use super::condition_types::{self, CERTIFICATES_AVAILABLE, COMPONENTS_HEALTHY, ETCD_HEALTHY, INITIALIZED};
use super::observed::Observed;
use super::observed::machines::{self, is_outdated};
use super::rollout::{remediation, waiting};
use crate::shared::machine_summary;

/// The label of the Machines' bullet in the message of the Available condition.
const MACHINES: &str = "Machines";

/// The results of planning that the status reports.
pub(crate) struct Findings {
    /// The CertificatesAvailable condition.
    pub certificates: ConditionState,
    /// The control plane's Machines, with the conditions that this reconcile has computed.
    pub machines: Vec<Machine>,
    /// What the next change to the Machines waits for. If no change is due, what would block one.
    pub blocker: Option<Wait>,
    pub is_change_due: bool,
    /// Unfinished work that creates or deletes no Machine, such as add-ons and in-place updates.
    pub other_work: Vec<Wait>,
    /// The Deleting condition, if the control plane is being deleted.
    pub deleting: Option<ConditionState>,
}

pub(crate) fn report(observed: &Observed, findings: Findings, plan: &mut Plan<ControlPlane>) {
    let observed_at = ObservedAt::new(&observed.control_plane.metadata, observed.now);
    let machines: Vec<&Machine> = findings.machines.iter().collect();
    let current = i32::try_from(machines.len()).unwrap_or(i32::MAX);
    let is_deleting = findings.deleting.is_some();
    let desired = if is_deleting { 0 } else { observed.control_plane.desired_replicas() };
    let blocker = findings.blocker.as_ref();
    let deleting = findings.deleting.clone().unwrap_or_else(|| ConditionState::no("NotDeleting"));
    let initialized = initialized(observed, blocker.filter(|_| current == 0));

    let mut requirements = vec![(DELETING, deleting.clone().negated()), (INITIALIZED, initialized.clone())];
    if initialized.is_true() || !machines.is_empty() {
        requirements.push((CERTIFICATES_AVAILABLE, findings.certificates.clone()));
    }
    if initialized.is_true() {
        let serving = availability::machines_state(observed, &machines, plan);
        requirements
            .push((MACHINES, serving.unwrap_or_else(|| last_machines_state(&observed.control_plane))));
    }
    let available = ConditionState::all(Reasons::AVAILABLE, requirements);
    let has_components = observed.datastore.is_kubeadm() && !machines.is_empty();
    let has_etcd = has_components && observed.datastore == Datastore::Stacked;
    let etcd =
        if has_etcd { availability::etcd_cluster_state(observed, &findings.machines, plan) } else { None };
    let components = has_components
        .then(|| machine_health::summary(&machines, &condition_types::COMPONENTS.map(|(r#type, _)| r#type)));

    let status = &mut plan.object.status;
    set_counters(observed, &machines, status);
    let ready = ready(status, desired, &available, &findings);
    let conditions = [
        (AVAILABLE, available.clone()),
        (READY, ready),
        (INITIALIZED, initialized.clone()),
        (CERTIFICATES_AVAILABLE, findings.certificates.clone()),
        (MACHINES_READY, machine_summary::all(&machines, READY, Reasons::READY)),
        (MACHINES_UP_TO_DATE, machine_summary::all(&machines, UP_TO_DATE, Reasons::UP_TO_DATE)),
        (ROLLING_OUT, rolling_out(&machines, is_deleting, blocker)),
        (SCALING_UP, scaling_up(observed, &machines, desired, blocker)),
        (SCALING_DOWN, scaling_down(current, desired, blocker)),
        (REMEDIATING, remediation::remediating_condition(observed, &machines, blocker)),
        (DELETING, deleting),
    ];
    for (r#type, state) in conditions {
        // After a restart, the message must not change to "connecting" and back. So it is kept until the connection is
        // made, if nothing else about the condition changes.
        let is_same = |old: &Condition| {
            (old.status, &old.reason, old.observed_generation)
                == (state.status, &state.reason, observed_at.generation)
        };
        if !(observed.is_connecting() && status.conditions.get(r#type).is_some_and(is_same)) {
            status.conditions.set(r#type, state, observed_at);
        }
    }
    let is_rolling_out = !is_deleting && machines.iter().any(|machine| is_outdated(machine));
    let delay = waiting::delay(observed).filter(|_| is_rolling_out);
    observed.restrictions.report(delay, &mut status.conditions, observed_at);
    match etcd {
        Some(state) => status.conditions.set(ETCD_HEALTHY, state, observed_at),
        // During the grace period of an outage, the condition stays as it is.
        None if has_etcd => {}
        None => status.conditions.remove(ETCD_HEALTHY),
    }
    match components {
        Some(state) => status.conditions.set(COMPONENTS_HEALTHY, state, observed_at),
        None => status.conditions.remove(COMPONENTS_HEALTHY),
    }
    if observed.kind.is_kubeadm_control_plane() {
        v1beta1::report(status, &machines, blocker, observed_at);
    } else {
        // The Cluster's old ControlPlaneReady condition mirrors this one.
        status.deprecated.v1beta1.conditions.set(READY, available.clone(), Severity::Info, observed_at);
    }
    status.certificates_expiry = expiry::status(observed);
    status.last_remediation = remediation::latest(observed).or(status.last_remediation.take());
    status.observed_generation = observed_at.generation;
    if initialized.is_true() && status.initialization.control_plane_initialized.replace(true) != Some(true) {
        plan.normal_event(INITIALIZED, "The API server is serving");
    }
    if let Some(time) = waiting::changes_at(observed).filter(|_| is_rolling_out) {
        plan.requeue_at(time);
    }
    if !available.is_true() && !is_deleting {
        plan.wait(WaitingFor::Machines, available.message);
    }
}

/// `blocker` is what keeps the first Machine from being created.
fn initialized(observed: &Observed, blocker: Option<&Wait>) -> ConditionState {
    if observed.is_initialized() {
        return ConditionState::yes(INITIALIZED);
    }
    let message = blocker.map_or("Waiting for the first Machine's API server", |wait| wait.message.as_str());
    ConditionState::no("NotInitialized").with_message(message)
}

/// Recovers the Machines' share of the stored Available condition, for use during a grace period. Their bullet is the
/// last in its message, unless another bullet is Unknown.
fn last_machines_state(control_plane: &ControlPlane) -> ConditionState {
    let last = control_plane.status.conditions.state(AVAILABLE);
    match last.message.strip_prefix(&format!("* {MACHINES}: ")) {
        _ if last.is_true() => last,
        Some(message) => last.clone().with_message(message),
        None => ConditionState::unknown(Reasons::AVAILABLE.unknown).with_message("Connecting to the cluster"),
    }
}

fn set_counters(observed: &Observed, machines: &[&Machine], status: &mut ControlPlaneStatus) {
    status.replicas = machines.len().try_into().ok();
    status.ready_replicas = Some(machine_summary::count(machines, READY));
    status.available_replicas = Some(machine_summary::count(machines, AVAILABLE));
    status.up_to_date_replicas = Some(machine_summary::count(machines, UP_TO_DATE));
    status.versions = versions(observed, machines);
    status.version = status.versions.first().map(|oldest| oldest.version.clone());
    status.selector = observed.cluster.as_ref().map(|cluster| {
        let (cluster, name) = (cluster.metadata.name(), machines::name_label(&observed.control_plane));
        format!("{}={cluster},{}={name}", label::CLUSTER_NAME, label::CONTROL_PLANE_NAME)
    });
}

/// Workers must not be upgraded past the control plane, so a Machine counts even before its kubelet has reported a
/// version. But a Machine that is newer than all that have joined does not count, because its version can still be
/// reverted.
fn versions(observed: &Observed, machines: &[&Machine]) -> Vec<VersionCount> {
    let newest = machines
        .iter()
        .filter(|it| machines::has_joined(observed, it))
        .filter_map(|it| machines::version(it))
        .max();
    let counted = machines.iter().filter(|machine| newest.is_none() || machines::version(machine) <= newest);
    machine_summary::sum_versions(counted.filter_map(|machine| {
        let from_spec =
            || machine.spec.version.clone().map(|version| VersionCount { version, replicas: Some(1) });
        machine_summary::running_version(machine).or_else(from_spec)
    }))
}

/// The Ready condition: Available is true, every counter equals `desired`, and no work is left. A Machine that is being
/// deleted counts only in `replicas`, so the counters cannot all be right while there is one.
fn ready(
    status: &ControlPlaneStatus,
    desired: i32,
    available: &ConditionState,
    findings: &Findings,
) -> ConditionState {
    let counters = [
        ("replicas", status.replicas),
        ("readyReplicas", status.ready_replicas),
        ("availableReplicas", status.available_replicas),
        ("upToDateReplicas", status.up_to_date_replicas),
    ];
    let mut gaps: Vec<(&str, ConditionState)> = (counters.into_iter())
        .filter_map(|(name, count)| {
            let count = count.filter(|count| *count != desired)?;
            Some((name, ConditionState::no("").with_message(format!("{count}, not {desired}"))))
        })
        .collect();
    // The counters do not reflect this reconcile's writes, which may delete a Machine that has only just failed its
    // health check.
    let change = findings.blocker.iter().filter(|_| findings.is_change_due && gaps.is_empty());
    let work = change
        .chain(&findings.other_work)
        .map(|wait| ("Work left", ConditionState::no("").with_message(&wait.message)));
    gaps.extend(work.collect::<Vec<_>>());
    ConditionState::all(Reasons::READY, [(AVAILABLE, available.clone())].into_iter().chain(gaps))
}

/// A true condition that describes the work, and what the work waits for.
fn in_progress(r#type: &str, work: String, blocker: Option<&Wait>) -> ConditionState {
    ConditionState::yes(r#type).with_message(blocker.map_or(work.clone(), |wait| format!("{work}. {wait}")))
}

fn rolling_out(machines: &[&Machine], is_deleting: bool, blocker: Option<&Wait>) -> ConditionState {
    match machines.iter().filter(|machine| is_outdated(machine) && !is_deleting).count() {
        0 => ConditionState::no("NotRollingOut"),
        count => in_progress(ROLLING_OUT, format!("Machines left to replace: {count}"), blocker),
    }
}

fn scaling_up(
    observed: &Observed,
    machines: &[&Machine],
    desired: i32,
    blocker: Option<&Wait>,
) -> ConditionState {
    let active = machines.iter().filter(|machine| !machine.metadata.is_deleting()).count();
    let unfinished = observed.owned_machines.iter().find(|owned| !owned.missing_objects().is_empty());
    let work = match unfinished.filter(|_| desired > 0) {
        Some(owned) => format!("Completing Machine {}", owned.machine.metadata.name()),
        None if i32::try_from(active).is_ok_and(|count| count < desired) => {
            format!("Scaling up from {active} to {desired} replicas")
        }
        None => {
            let is_settled = i32::try_from(machines.len()) == Ok(desired)
                && !machines.iter().any(|it| is_outdated(it) || machine_summary::needs_remediation(it));
            let warning =
                blocker.filter(|_| is_settled).map(|wait| format!("No Machine could be added. {wait}"));
            return ConditionState::no("NotScalingUp").with_message(warning.unwrap_or_default());
        }
    };
    in_progress(SCALING_UP, work, blocker)
}

fn scaling_down(current: i32, desired: i32, blocker: Option<&Wait>) -> ConditionState {
    if current > desired {
        in_progress(SCALING_DOWN, format!("Scaling down from {current} to {desired} replicas"), blocker)
    } else {
        ConditionState::no("NotScalingDown")
    }
}
