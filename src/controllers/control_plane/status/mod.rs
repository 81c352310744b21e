//! A ControlPlane's counters and conditions.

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
use super::rollout::remediation;
use crate::shared::machine_summary;

/// The name of the Machines' bullet in a message.
const MACHINES: &str = "Machines";

/// What planning found out.
pub(crate) struct Findings {
    pub certificates: ConditionState,
    /// The members' Machines, with fresh conditions.
    pub machines: Vec<Machine>,
    /// What the next change of Machines waits for, or would wait for.
    pub blocker: Option<Wait>,
    pub is_change_due: bool,
    /// Work that is left, and needs no other Machine.
    pub chores: Vec<Wait>,
    pub deleting: Option<ConditionState>,
}

pub(crate) fn report(observed: &Observed, findings: Findings, plan: &mut Plan<ControlPlane>) {
    let observed_at = ObservedAt::new(&observed.control_plane.metadata, observed.now);
    let machines: Vec<&Machine> = findings.machines.iter().collect();
    let current = i32::try_from(machines.len()).unwrap_or(i32::MAX);
    let is_leaving = findings.deleting.is_some();
    let desired = if is_leaving { 0 } else { observed.control_plane.desired_replicas() };
    let blocker = findings.blocker.as_ref();
    let deleting = findings.deleting.clone().unwrap_or_else(|| ConditionState::no("NotDeleting"));
    let initialized = match (observed.is_initialized(), blocker.filter(|_| current == 0)) {
        (true, _) => ConditionState::yes(INITIALIZED),
        (false, Some(wait)) => ConditionState::no("NotInitialized").with_message(&wait.message),
        (false, None) => {
            ConditionState::no("NotInitialized").with_message("Waiting for the first Machine's API server")
        }
    };

    let mut needs = vec![(DELETING, deleting.clone().negated()), (INITIALIZED, initialized.clone())];
    if initialized.is_true() || !machines.is_empty() {
        needs.push((CERTIFICATES_AVAILABLE, findings.certificates.clone()));
    }
    if initialized.is_true() {
        let serving = availability::serving(observed, &machines, plan);
        needs.push((MACHINES, serving.unwrap_or_else(|| last_serving(&observed.control_plane))));
    }
    let available = ConditionState::all(Reasons::AVAILABLE, needs);
    let has_components = observed.datastore.is_kubeadm() && !machines.is_empty();
    let etcd = (has_components && observed.datastore == Datastore::Stacked)
        .then(|| availability::etcd(observed, &findings.machines, plan));
    let components = has_components
        .then(|| machine_health::sum(&machines, &condition_types::COMPONENTS.map(|(r#type, _)| r#type)));

    let status = &mut plan.object.status;
    count(observed, &machines, status);
    let ready = ready(status, desired, &available, &findings);
    let conditions = [
        (AVAILABLE, available.clone()),
        (READY, ready),
        (INITIALIZED, initialized.clone()),
        (CERTIFICATES_AVAILABLE, findings.certificates.clone()),
        (MACHINES_READY, machine_summary::all(&machines, READY, Reasons::READY)),
        (MACHINES_UP_TO_DATE, machine_summary::all(&machines, UP_TO_DATE, Reasons::UP_TO_DATE)),
        (ROLLING_OUT, rolling_out(&machines, is_leaving, blocker)),
        (SCALING_UP, scaling_up(observed, &machines, desired, blocker)),
        (SCALING_DOWN, scaling_down(current, desired, blocker)),
        (REMEDIATING, remediation::verdict(observed, &machines, blocker)),
        (DELETING, deleting),
    ];
    for (r#type, verdict) in conditions {
        // A restart must not reword what a change is waiting for.
        let is_same = |old: &Condition| {
            (old.status, &old.reason, old.observed_generation)
                == (verdict.status, &verdict.reason, observed_at.generation)
        };
        if !(observed.is_connecting() && status.conditions.get(r#type).is_some_and(is_same)) {
            status.conditions.set(r#type, verdict, observed_at);
        }
    }
    for (r#type, verdict) in [(ETCD_HEALTHY, etcd), (COMPONENTS_HEALTHY, components.map(Some))] {
        match verdict {
            Some(Some(verdict)) => status.conditions.set(r#type, verdict, observed_at),
            Some(None) => {}
            None => status.conditions.remove(r#type),
        }
    }
    if observed.face.is_upstreams() {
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
    if !available.is_true() && !is_leaving {
        plan.wait(WaitingFor::Machines, available.message);
    }
}

/// What the Machines added to the stored Available condition. Their bullet is its last, unless another is Unknown.
fn last_serving(control_plane: &ControlPlane) -> ConditionState {
    let last = control_plane.status.conditions.state(AVAILABLE);
    match last.message.strip_prefix(&format!("* {MACHINES}: ")) {
        _ if last.is_true() => last,
        Some(message) => last.clone().with_message(message),
        None => ConditionState::unknown(Reasons::AVAILABLE.unknown).with_message("Connecting to the cluster"),
    }
}

fn count(observed: &Observed, machines: &[&Machine], status: &mut ControlPlaneStatus) {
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

/// Workers must not outrun the control plane, so a Machine counts even before its kubelet has reported. But one that
/// is ahead of all that have joined does not, since its version can still be taken back.
fn versions(observed: &Observed, machines: &[&Machine]) -> Vec<VersionCount> {
    let newest = machines
        .iter()
        .filter(|it| machines::has_run(observed, it))
        .filter_map(|it| machines::version(it))
        .max();
    let counted = machines.iter().filter(|machine| newest.is_none() || machines::version(machine) <= newest);
    machine_summary::sum_versions(counted.filter_map(|machine| {
        let asked =
            || machine.spec.version.clone().map(|version| VersionCount { version, replicas: Some(1) });
        machine_summary::running_version(machine).or_else(asked)
    }))
}

/// The counters leave out a Machine that is being deleted, so they cannot all be right while there is one.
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
    // The counters are from before this pass, which may be deleting a Machine that has only just been marked.
    let change = findings.blocker.iter().filter(|_| findings.is_change_due && gaps.is_empty());
    let work = change
        .chain(&findings.chores)
        .map(|wait| ("Work left", ConditionState::no("").with_message(&wait.message)));
    gaps.extend(work.collect::<Vec<_>>());
    ConditionState::all(Reasons::READY, [(AVAILABLE, available.clone())].into_iter().chain(gaps))
}

fn at_work(r#type: &str, work: String, blocker: Option<&Wait>) -> ConditionState {
    ConditionState::yes(r#type).with_message(blocker.map_or(work.clone(), |wait| format!("{work}. {wait}")))
}

fn rolling_out(machines: &[&Machine], is_leaving: bool, blocker: Option<&Wait>) -> ConditionState {
    match machines.iter().filter(|machine| is_outdated(machine) && !is_leaving).count() {
        0 => ConditionState::no("NotRollingOut"),
        count => at_work(ROLLING_OUT, format!("Machines left to replace: {count}"), blocker),
    }
}

fn scaling_up(
    observed: &Observed,
    machines: &[&Machine],
    desired: i32,
    blocker: Option<&Wait>,
) -> ConditionState {
    let staying = machines.iter().filter(|machine| !machine.metadata.is_deleting()).count();
    let unfinished = observed.members.iter().find(|member| !member.unmade_parts().is_empty());
    let work = match unfinished.filter(|_| desired > 0) {
        Some(member) => format!("Completing Machine {}", member.machine.metadata.name()),
        None if i32::try_from(staying).is_ok_and(|count| count < desired) => {
            format!("Scaling up from {staying} to {desired} replicas")
        }
        None => {
            let is_at_rest = i32::try_from(machines.len()) == Ok(desired)
                && !machines.iter().any(|it| is_outdated(it) || machine_summary::needs_remediation(it));
            let warning =
                blocker.filter(|_| is_at_rest).map(|wait| format!("No Machine could be added. {wait}"));
            return ConditionState::no("NotScalingUp").with_message(warning.unwrap_or_default());
        }
    };
    at_work(SCALING_UP, work, blocker)
}

fn scaling_down(current: i32, desired: i32, blocker: Option<&Wait>) -> ConditionState {
    match current > desired {
        true => at_work(SCALING_DOWN, format!("Scaling down from {current} to {desired} replicas"), blocker),
        false => ConditionState::no("NotScalingDown"),
    }
}
