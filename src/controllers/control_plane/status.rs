//! A ControlPlane's counters and conditions.

use super::{Observed, bootstrap, members, plan};
use crate::api::conditions::{Reasons, Severity, Stamp, Truth, Verdict, name_some};
use crate::api::names::condition::{
    AVAILABLE, DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, ROLLING_OUT, SCALING_DOWN,
    SCALING_UP, UP_TO_DATE,
};
use crate::api::names::label;
use crate::api::{ControlPlane, Machine, MetaExt, VersionCount};
use crate::controllers::rollup;
use crate::runtime::{Hold, Plan, WaitingFor};

const INITIALIZED: &str = "Initialized";
const CERTIFICATES_AVAILABLE: &str = "CertificatesAvailable";
/// The reason for work that is due, and that nothing will do.
const NOT_SUPPORTED: &str = "NotSupported";

/// What planning found out.
pub(super) struct Findings {
    pub certificates: Verdict,
    /// The members' Machines, each with a fresh UpToDate condition.
    pub machines: Vec<Machine>,
    /// What keeps the next Machine from being made.
    pub blocker: Option<Hold>,
    pub deleting: Option<Verdict>,
}

pub(super) fn report(observed: &Observed, findings: Findings, plan: &mut Plan<ControlPlane>) {
    let stamp = Stamp::new(&observed.control_plane.metadata, observed.now);
    let machines: Vec<&Machine> = findings.machines.iter().collect();
    let current = i32::try_from(machines.len()).unwrap_or(i32::MAX);
    let is_leaving = findings.deleting.is_some();
    let desired = if is_leaving { 0 } else { observed.control_plane.desired_replicas() };
    let blocker = findings.blocker.as_ref().map(|hold| hold.message.as_str());
    let deleting = findings.deleting.unwrap_or_else(|| Verdict::no("NotDeleting"));
    let initialized = match plan::is_initialized(observed) {
        true => Verdict::yes(INITIALIZED),
        false => Verdict::no("NotInitialized")
            .saying(blocker.filter(|_| current == 0).unwrap_or("Waiting for the first Machine's API server")),
    };

    let mut needs = vec![(DELETING, deleting.clone().negated()), (INITIALIZED, initialized.clone())];
    if initialized.is_true() || !machines.is_empty() {
        needs.push((CERTIFICATES_AVAILABLE, findings.certificates.clone()));
    }
    if initialized.is_true() {
        needs.push(("Machines", quorum(observed, &machines)));
    }
    let available = Verdict::all(Reasons::AVAILABLE, needs);

    let status = &mut plan.object.status;
    let conditions = [
        (AVAILABLE, available.clone()),
        (INITIALIZED, initialized.clone()),
        (CERTIFICATES_AVAILABLE, findings.certificates),
        (MACHINES_READY, rollup::all(&machines, READY, Reasons::READY)),
        (MACHINES_UP_TO_DATE, rollup::all(&machines, UP_TO_DATE, Reasons::UP_TO_DATE)),
        (ROLLING_OUT, rolling_out(&machines, is_leaving)),
        (SCALING_UP, scaling_up(observed, current, desired, blocker)),
        (SCALING_DOWN, scaling_down(current, desired, is_leaving)),
        (REMEDIATING, remediating(&machines)),
        (DELETING, deleting),
    ];
    for (r#type, verdict) in &conditions {
        status.conditions.set(r#type, verdict.clone(), stamp);
    }
    // The Cluster's old ControlPlaneReady condition mirrors this one.
    status.deprecated.v1beta1.conditions.set(READY, available.clone(), Severity::Info, stamp);
    status.replicas = Some(current);
    status.ready_replicas = Some(rollup::count(&machines, READY));
    status.available_replicas = Some(rollup::count(&machines, AVAILABLE));
    status.up_to_date_replicas = Some(rollup::count(&machines, UP_TO_DATE));
    status.versions = rollup::sum_versions(machines.iter().filter_map(|machine| version(machine)));
    status.version = status.versions.first().map(|oldest| oldest.version.clone());
    status.selector = observed.cluster.as_ref().map(|cluster| {
        let (cluster, name) = (cluster.metadata.name(), members::name_label(&observed.control_plane));
        format!("{}={cluster},{}={name}", label::CLUSTER_NAME, label::CONTROL_PLANE_NAME)
    });
    status.observed_generation = stamp.generation;
    if initialized.is_true() && status.initialization.control_plane_initialized.replace(true) != Some(true) {
        plan.note(INITIALIZED, "The API server is serving");
    }

    if let Some((_, undone)) = conditions.iter().find(|(_, verdict)| verdict.reason == NOT_SUPPORTED) {
        plan.wait(WaitingFor::ValidSpec, &undone.message);
    } else if !available.is_true() && !is_leaving {
        plan.wait(WaitingFor::Machines, available.message);
    }
}

/// Workers must not outrun the control plane, so a Machine counts even before its kubelet has reported.
fn version(machine: &Machine) -> Option<VersionCount> {
    let asked = || machine.spec.version.clone().map(|version| VersionCount { version, replicas: Some(1) });
    rollup::running_version(machine).or_else(asked)
}

/// Judged by kubelets, not by etcd itself. A Node that says it is not Ready, as it does until a network plugin is
/// installed, is alive and has written that through the API server.
fn quorum(observed: &Observed, machines: &[&Machine]) -> Verdict {
    let joined: Vec<&&Machine> =
        machines.iter().filter(|machine| machine.status.node_ref.is_some()).collect();
    let settings = bootstrap::certificate_settings(&observed.control_plane.spec.bootstrap);
    let needed =
        if settings.is_ok_and(|settings| settings.has_external_etcd) { 1 } else { joined.len() / 2 + 1 };
    let (mut alive, mut unseen) = (0, 0);
    for machine in joined.iter().filter(|machine| !machine.metadata.is_deleting()) {
        let node = machine.status.conditions.verdict("NodeReady");
        alive += usize::from(node.is_true() || node.reason == "NodeNotReady");
        unseen += usize::from(node.reason == "ConnectionDown");
    }
    if alive >= needed {
        Verdict::yes(AVAILABLE)
    } else if joined.is_empty() {
        Verdict::no("NotAvailable").saying("None has a Node")
    } else if alive + unseen >= needed {
        Verdict::unknown("ConnectionDown").saying("The cluster cannot be reached")
    } else {
        let message = format!("{alive} of {} Nodes are reporting, so quorum may be lost", joined.len());
        Verdict::no("NotAvailable").saying(message)
    }
}

fn rolling_out(machines: &[&Machine], is_leaving: bool) -> Verdict {
    let is_outdated =
        |machine: &&&Machine| machine.status.conditions.verdict(UP_TO_DATE).status == Truth::False;
    let outdated: Vec<&str> =
        machines.iter().filter(is_outdated).map(|machine| machine.metadata.name()).collect();
    if outdated.is_empty() || is_leaving {
        return Verdict::no("NotRollingOut");
    }
    let machines = name_some("Machine", &outdated);
    not_supported(format!("Not up to date: {machines}"), "update or replace control-plane Machines")
}

fn scaling_up(observed: &Observed, current: i32, desired: i32, blocker: Option<&str>) -> Verdict {
    let unfinished = observed.members.iter().find(|member| !member.unmade_parts().is_empty());
    let work = match unfinished.filter(|_| desired > 0) {
        Some(member) => format!("Completing Machine {}", member.machine.metadata.name()),
        None if current < desired => format!("Scaling up from {current} to {desired} replicas"),
        None => {
            let warning = blocker.map(|blocker| format!("No Machine could be added. {blocker}"));
            return Verdict::no("NotScalingUp").saying(warning.unwrap_or_default());
        }
    };
    Verdict::yes(SCALING_UP).saying(blocker.map_or(work.clone(), |blocker| format!("{work}. {blocker}")))
}

fn scaling_down(current: i32, desired: i32, is_leaving: bool) -> Verdict {
    if current <= desired {
        Verdict::no("NotScalingDown")
    } else if is_leaving {
        Verdict::yes(SCALING_DOWN).saying(format!("Scaling down from {current} to 0 replicas"))
    } else {
        not_supported(format!("There are {current} Machines, not {desired}"), "scale a control plane down")
    }
}

fn remediating(machines: &[&Machine]) -> Verdict {
    let marked = machines.iter().filter(|machine| rollup::remediating(&[machine]).is_true());
    let names: Vec<&str> = marked.map(|machine| machine.metadata.name()).collect();
    if names.is_empty() {
        return Verdict::no("NotRemediating");
    }
    not_supported(format!("Unhealthy: {}", name_some("Machine", &names)), "remediate control-plane Machines")
}

/// True, since False would tell those who wait that the work is finished.
fn not_supported(state: String, work: &str) -> Verdict {
    Verdict::yes(NOT_SUPPORTED).saying(format!("{state}. This release of Capstan does not {work} yet"))
}
