//! Computes the conditions that report on a control-plane Machine's static Pods, etcd member and Node role.

use std::time::Duration;

use capstan_api::bootstrap::KubeadmConfigSpec;
use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::condition::DELETING;
use capstan_api::{ControlPlane, Machine, MetaExt};
use capstan_runtime::Plan;
use capstan_workload::etcd::Report;
use capstan_workload::{Cause, Component, Outage};

use super::v1beta1;
use crate::control_plane::bootstrap::{Datastore, kubeadm_config};
use crate::control_plane::condition_types::{self, HEALTHY};
use crate::control_plane::observed::{Observed, WorkloadState, machines};
use crate::shared::replica::ObservedMachine;

/// The key of both the label and the taint that kubeadm puts on a control-plane Node.
const ROLE_KEY: &str = "node-role.kubernetes.io/control-plane";
const INSPECTION_FAILED: &str = "InspectionFailed";
/// Connections to etcd go through an API server, so they break for a moment when that API server is replaced.
const ETCD_GRACE_PERIOD: Duration = Duration::from_secs(15);

/// The result of reading something from the workload cluster.
pub(crate) enum Reading<'a, T> {
    Current(&'a T),
    /// The outage began only recently, so the status keeps its last known values.
    InGracePeriod,
    Unavailable(&'a Outage),
}

impl<'a, T> Reading<'a, T> {
    fn during(
        outage: &'a Outage,
        grace: Duration,
        observed: &Observed,
        plan: &mut Plan<ControlPlane>,
    ) -> Self {
        let Some(end) = outage.grace_ends(grace, observed.now) else { return Self::Unavailable(outage) };
        plan.requeue_at(end);
        Self::InGracePeriod
    }

    /// Returns `None` during the grace period, when the condition is to stay as it is.
    fn state(&self, evaluate: impl FnOnce(&T) -> ConditionState) -> Option<ConditionState> {
        match self {
            Self::Current(value) => Some(evaluate(value)),
            Self::InGracePeriod => None,
            Self::Unavailable(outage) => {
                Some(ConditionState::unknown("ConnectionDown").with_message(&outage.message))
            }
        }
    }
}

pub(crate) fn cluster_reading<'a>(
    observed: &'a Observed,
    grace: Duration,
    plan: &mut Plan<ControlPlane>,
) -> Reading<'a, WorkloadState> {
    match &observed.workload {
        Ok(workload) => Reading::Current(workload),
        Err(outage) => Reading::during(outage, grace, observed, plan),
    }
}

/// Returns `None` unless there is a stacked etcd to read.
pub(crate) fn etcd_reading<'a>(
    observed: &'a Observed,
    grace: Duration,
    plan: &mut Plan<ControlPlane>,
) -> Option<Reading<'a, Report>> {
    if observed.datastore != Datastore::Stacked {
        return None;
    }
    Some(match &observed.workload {
        Err(outage) => Reading::during(outage, grace, observed, plan),
        Ok(workload) => match workload.etcd.as_ref()? {
            Ok(report) => Reading::Current(report),
            Err(outage) if outage.cause == Cause::Connecting => {
                Reading::during(outage, grace, observed, plan)
            }
            Err(outage) => Reading::during(outage, grace.min(ETCD_GRACE_PERIOD), observed, plan),
        },
    })
}

/// `machines` must be in the order of `observed.owned_machines`.
pub(crate) fn set_conditions(observed: &Observed, machines: &mut [Machine], plan: &mut Plan<ControlPlane>) {
    if !observed.datastore.is_kubeadm() || machines.is_empty() {
        return;
    }
    let grace = observed.grace.machines;
    let (workload, report) = (cluster_reading(observed, grace, plan), etcd_reading(observed, grace, plan));
    for (machine, owned) in machines.iter_mut().zip(&observed.owned_machines) {
        let states: Vec<(&str, Option<ConditionState>)> = match machines::node_name(machine) {
            _ if machines::is_released(observed, machine) => {
                same_for_all(observed, &ConditionState::no(DELETING))
            }
            None => same_for_all(
                observed,
                &ConditionState::unknown(INSPECTION_FAILED).with_message("Waiting for a Node"),
            ),
            Some(node) => (condition_types::static_pods(observed.datastore))
                .map(|(r#type, component)| {
                    (r#type, workload.state(|workload| pod_state(workload, component, node)))
                })
                .chain(report.iter().map(|reading| {
                    (condition_types::ETCD_MEMBER, reading.state(|report| etcd_member_state(report, node)))
                }))
                .chain(
                    condition_types::node_role(&observed.kind)
                        .map(|r#type| (r#type, workload.state(|it| node_role_state(it, node, owned)))),
                )
                .collect(),
        };
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        for (r#type, state) in states {
            if let Some(state) = state {
                machine.status.conditions.set(r#type, state, observed_at);
            }
        }
        if observed.kind.is_kubeadm_control_plane() {
            v1beta1::report_components(
                machine,
                condition_types::machine_health(observed.datastore),
                observed_at,
            );
        }
    }
}

/// kubeadm labels and taints the Node in its last phase, so a Node that lacks either has not finished its join.
fn node_role_state(workload: &WorkloadState, node: &str, owned: &ObservedMachine) -> ConditionState {
    let Some(node) = workload.node(node) else {
        return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node does not exist");
    };
    let is_role = |key: &str, effect: &str| key == ROLE_KEY && effect == "NoSchedule";
    let is_registered_with_taint = |config: KubeadmConfigSpec| {
        let joins = kubeadm_config::joins(&config);
        let run = if joins { config.join_configuration.run } else { config.init_configuration.run };
        run.node_registration.taints.is_none_or(|taints| taints.iter().any(|it| is_role(&it.key, &it.effect)))
    };
    let lacks_taint = !node.spec.taints.iter().any(|it| is_role(&it.key, &it.effect))
        && (owned.machine.spec.taints.iter().any(|it| is_role(&it.key, it.effect.as_str()))
            || machines::kubeadm_spec(owned).is_some_and(is_registered_with_taint));
    match (node.metadata.label(ROLE_KEY), lacks_taint) {
        (None, _) => {
            ConditionState::no("NotSet").with_message(format!("The Node lacks the label {ROLE_KEY}"))
        }
        (_, true) => ConditionState::no("NotSet")
            .with_message(format!("The Node lacks the taint {ROLE_KEY}:NoSchedule")),
        _ => ConditionState::yes("Set"),
    }
}

fn same_for_all(observed: &Observed, state: &ConditionState) -> Vec<(&'static str, Option<ConditionState>)> {
    let types =
        condition_types::machine_health(observed.datastore).chain(condition_types::node_role(&observed.kind));
    types.map(|r#type| (r#type, Some(state.clone()))).collect()
}

fn pod_state(workload: &WorkloadState, component: Component, node: &str) -> ConditionState {
    // A Pod's status can be trusted only while its kubelet is reporting.
    match workload.node(node) {
        None => return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node does not exist"),
        Some(found) if found.is_unreachable() => {
            return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node is unreachable");
        }
        Some(_) => {}
    }
    let Some(pod) = workload.pod(component, node) else {
        return ConditionState::no("DoesNotExist").with_message("The Pod does not exist");
    };
    match pod.waiting_reason() {
        _ if pod.is_ready() => ConditionState::yes("Running"),
        _ if pod.is_finished() => ConditionState::no("Failed").with_message("The Pod has ended"),
        None | Some("ContainerCreating" | "PodInitializing") => {
            ConditionState::no("Provisioning").with_message("The Pod is not Ready")
        }
        Some(reason) => ConditionState::no("Failed").with_message(format!("The Pod cannot run: {reason}")),
    }
}

fn etcd_member_state(report: &Report, node: &str) -> ConditionState {
    let problem = match report.member_on(node) {
        Some(member) => member.problem(),
        None => Some(format!("etcd has no member {node}")),
    };
    match problem {
        None => ConditionState::yes(HEALTHY.yes),
        Some(problem) => ConditionState::no(HEALTHY.no).with_message(problem),
    }
}

/// Combines the conditions of these types, of all the Machines that are not being deleted, into one state.
pub(crate) fn summary(machines: &[&Machine], types: &[&str]) -> ConditionState {
    let active = machines.iter().filter(|machine| !machine.metadata.is_deleting());
    let states = active
        .map(|machine| (machine.metadata.name(), machines::combined_health(machine, types.iter().copied())));
    ConditionState::all_objects(HEALTHY, "Machine", states)
}
