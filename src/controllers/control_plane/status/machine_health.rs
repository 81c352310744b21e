//! The conditions that a control-plane Machine has for its static Pods and its etcd member.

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
use crate::control_plane::observed::{Inside, Observed, machines};
use crate::shared::replica::Member;

/// The key of the label and of the taint.
const ROLE: &str = "node-role.kubernetes.io/control-plane";
const INSPECTION_FAILED: &str = "InspectionFailed";
/// Connections to etcd run through an API server, and break when that one is replaced.
const ETCD_GRACE: Duration = Duration::from_secs(15);

/// What can be said of something in the workload cluster.
pub(crate) enum Sight<'a, T> {
    Clear(&'a T),
    /// It went out of sight a moment ago, so what was last known stands.
    Blink,
    Lost(&'a Outage),
}

impl<'a, T> Sight<'a, T> {
    fn out(outage: &'a Outage, grace: Duration, observed: &Observed, plan: &mut Plan<ControlPlane>) -> Self {
        let Some(end) = outage.grace_ends(grace, observed.now) else { return Self::Lost(outage) };
        plan.requeue_at(end);
        Self::Blink
    }

    /// `None` keeps the condition as it is.
    fn state(&self, judge: impl FnOnce(&T) -> ConditionState) -> Option<ConditionState> {
        match self {
            Self::Clear(seen) => Some(judge(seen)),
            Self::Blink => None,
            Self::Lost(outage) => {
                Some(ConditionState::unknown("ConnectionDown").with_message(&outage.message))
            }
        }
    }
}

pub(crate) fn cluster<'a>(
    observed: &'a Observed,
    grace: Duration,
    plan: &mut Plan<ControlPlane>,
) -> Sight<'a, Inside> {
    observed.inside.as_ref().map_or_else(|outage| Sight::out(outage, grace, observed, plan), Sight::Clear)
}

/// `None` unless there is a stacked etcd to look at.
pub(crate) fn etcd<'a>(
    observed: &'a Observed,
    grace: Duration,
    plan: &mut Plan<ControlPlane>,
) -> Option<Sight<'a, Report>> {
    Some(match &observed.inside {
        _ if observed.datastore != Datastore::Stacked => return None,
        Err(outage) => Sight::out(outage, grace, observed, plan),
        Ok(inside) => match inside.etcd.as_ref()? {
            Ok(report) => Sight::Clear(report),
            Err(outage) if outage.cause == Cause::Connecting => Sight::out(outage, grace, observed, plan),
            Err(outage) => Sight::out(outage, grace.min(ETCD_GRACE), observed, plan),
        },
    })
}

pub(crate) fn judge(observed: &Observed, machines: &mut [Machine], plan: &mut Plan<ControlPlane>) {
    if !observed.datastore.is_kubeadm() || machines.is_empty() {
        return;
    }
    let grace = observed.grace.machines;
    let (inside, report) = (cluster(observed, grace, plan), etcd(observed, grace, plan));
    for (machine, parts) in machines.iter_mut().zip(&observed.members) {
        let verdicts: Vec<(&str, Option<ConditionState>)> = match machines::node_name(machine) {
            _ if machines::is_let_go(observed, machine) => all(observed, &ConditionState::no(DELETING)),
            None => {
                all(observed, &ConditionState::unknown(INSPECTION_FAILED).with_message("Waiting for a Node"))
            }
            Some(node) => {
                (condition_types::pods(observed.datastore))
                    .map(|(r#type, component)| (r#type, inside.state(|inside| pod(inside, component, node))))
                    .chain(report.iter().map(|seen| {
                        (condition_types::ETCD_MEMBER, seen.state(|report| member(report, node)))
                    }))
                    .chain(
                        condition_types::role_type(&observed.face)
                            .map(|r#type| (r#type, inside.state(|it| role(it, node, parts)))),
                    )
                    .collect()
            }
        };
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        for (r#type, verdict) in verdicts {
            verdict
                .into_iter()
                .for_each(|verdict| machine.status.conditions.set(r#type, verdict, observed_at));
        }
        if observed.face.is_upstreams() {
            v1beta1::report_components(machine, condition_types::types(observed.datastore), observed_at);
        }
    }
}

/// kubeadm marks the Node in its last phase, so a Node without the marks is one whose join did not finish.
fn role(inside: &Inside, node: &str, member: &Member) -> ConditionState {
    let Some(node) = inside.node(node) else {
        return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node does not exist");
    };
    let is_role = |key: &str, effect: &str| key == ROLE && effect == "NoSchedule";
    let is_registered_with_taint = |config: KubeadmConfigSpec| {
        let joins = kubeadm_config::joins(&config);
        let run = if joins { config.join_configuration.run } else { config.init_configuration.run };
        run.node_registration.taints.is_none_or(|taints| taints.iter().any(|it| is_role(&it.key, &it.effect)))
    };
    let lacks_taint = !node.spec.taints.iter().any(|it| is_role(&it.key, &it.effect))
        && (member.machine.spec.taints.iter().any(|it| is_role(&it.key, it.effect.as_str()))
            || machines::kubeadm_spec(member).is_some_and(is_registered_with_taint));
    match (node.metadata.label(ROLE), lacks_taint) {
        (None, _) => ConditionState::no("NotSet").with_message(format!("The Node lacks the label {ROLE}")),
        (_, true) => {
            ConditionState::no("NotSet").with_message(format!("The Node lacks the taint {ROLE}:NoSchedule"))
        }
        _ => ConditionState::yes("Set"),
    }
}

fn all(observed: &Observed, verdict: &ConditionState) -> Vec<(&'static str, Option<ConditionState>)> {
    let types = condition_types::types(observed.datastore).chain(condition_types::role_type(&observed.face));
    types.map(|r#type| (r#type, Some(verdict.clone()))).collect()
}

fn pod(inside: &Inside, component: Component, node: &str) -> ConditionState {
    // Only a kubelet that reports keeps its Pods' statuses true.
    match inside.node(node) {
        None => return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node does not exist"),
        Some(found) if found.is_unreachable() => {
            return ConditionState::unknown(INSPECTION_FAILED).with_message("The Node is unreachable");
        }
        Some(_) => {}
    }
    let Some(pod) = inside.pod(component, node) else {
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

fn member(report: &Report, node: &str) -> ConditionState {
    let trouble = match report.member_on(node) {
        Some(member) => member.trouble(),
        None => Some(format!("etcd has no member {node}")),
    };
    trouble.map_or_else(
        || ConditionState::yes(HEALTHY.yes),
        |trouble| ConditionState::no(HEALTHY.no).with_message(trouble),
    )
}

/// Some conditions of every Machine that is not on its way out, as one.
pub(crate) fn sum(machines: &[&Machine], types: &[&str]) -> ConditionState {
    let staying = machines.iter().filter(|machine| !machine.metadata.is_deleting());
    let verdicts = staying
        .map(|machine| (machine.metadata.name(), machines::combined_health(machine, types.iter().copied())));
    ConditionState::all_objects(HEALTHY, "Machine", verdicts)
}
