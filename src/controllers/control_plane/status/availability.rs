//! Computes whether the control plane is serving with quorum, and whether its etcd is healthy.

use capstan_api::conditions::{ConditionState, Reasons};
use capstan_api::names::condition::AVAILABLE;
use capstan_api::{ControlPlane, Machine, MetaExt};
use capstan_runtime::Plan;
use capstan_workload::Outage;

use super::machine_health::{self, Reading};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types::{self, HEALTHY};
use crate::control_plane::etcd::membership::{EtcdMembership, majority};
use crate::control_plane::observed::Observed;

/// The Machines' share of the Available condition. Returns `None` during the grace period of an outage, when the last
/// known state is kept.
pub(crate) fn machines_state(
    observed: &Observed,
    machines: &[&Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<ConditionState> {
    let unavailable = |message: String| Some(ConditionState::no(Reasons::AVAILABLE.no).with_message(message));
    if machines.iter().all(|machine| machine.status.node_ref.is_none()) {
        return unavailable("None has a Node".to_owned());
    }
    let grace = observed.grace.availability;
    match machine_health::cluster_reading(observed, grace, plan) {
        Reading::Current(_) if observed.datastore == Datastore::Foreign => {
            return Some(state_from_nodes(machines));
        }
        Reading::Current(_) => {}
        Reading::InGracePeriod => return None,
        Reading::Unavailable(outage) => return Some(unreachable("The cluster", outage)),
    }
    match machine_health::etcd_reading(observed, grace, plan) {
        Some(Reading::Current(report)) if !report.alarms.is_empty() => {
            return unavailable(format!("etcd refuses writes, having raised {}", report.alarms.join(", ")));
        }
        Some(Reading::Current(_)) | None => {}
        Some(Reading::InGracePeriod) => return None,
        Some(Reading::Unavailable(outage)) => return Some(unreachable("etcd", outage)),
    }
    let is_missing =
        |r#type: &&str| !machines.iter().any(|machine| machine.status.conditions.is_true(r#type));
    match condition_types::COMPONENTS.map(|(r#type, _)| r#type).into_iter().find(is_missing) {
        Some(r#type) => unavailable(format!("None has {type}")),
        None => Some(ConditionState::yes(AVAILABLE)),
    }
}

/// etcd is reached through an API server, which itself needs etcd. So a loss of quorum cannot be seen directly, and can
/// only be suspected.
fn unreachable(what: &str, outage: &Outage) -> ConditionState {
    let message =
        format!("{what} cannot be reached, and lost quorum is a possible cause. {}", outage.message);
    ConditionState::unknown(Reasons::AVAILABLE.unknown).with_message(message)
}

/// For a bootstrap provider other than kubeadm: a majority of the Nodes must be reporting. A Node that reports that it
/// is not Ready, as it does until a network plugin is installed, counts too. Its kubelet is alive, and has written that
/// through the API server.
fn state_from_nodes(machines: &[&Machine]) -> ConditionState {
    let joined: Vec<&&Machine> =
        machines.iter().filter(|machine| machine.status.node_ref.is_some()).collect();
    let is_alive = |machine: &&&&Machine| {
        let node = machine.status.conditions.state("NodeReady");
        !machine.metadata.is_deleting() && (node.is_true() || node.reason == "NodeNotReady")
    };
    let (alive, active) = (
        joined.iter().filter(is_alive).count(),
        joined.iter().filter(|machine| !machine.metadata.is_deleting()).count(),
    );
    if alive >= majority(active) {
        return ConditionState::yes(AVAILABLE);
    }
    let message = format!("{alive} of {active} Nodes are reporting, so quorum may be lost");
    ConditionState::no(Reasons::AVAILABLE.no).with_message(message)
}

/// The EtcdClusterHealthy condition. Returns `None` during the grace period of an outage, when the last known state is
/// kept.
pub(crate) fn etcd_cluster_state(
    observed: &Observed,
    evaluated: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<ConditionState> {
    let machines: Vec<&Machine> = evaluated.iter().collect();
    let of_machines =
        machine_health::summary(&machines, &[condition_types::ETCD_POD, condition_types::ETCD_MEMBER]);
    let Ok(membership) = EtcdMembership::new(observed, evaluated) else {
        let is_in_grace_period = matches!(
            machine_health::etcd_reading(observed, observed.grace.machines, plan),
            Some(Reading::InGracePeriod)
        );
        return (!is_in_grace_period).then_some(of_machines);
    };
    let alarms = membership
        .etcd
        .iter()
        .flat_map(|report| &report.alarms)
        .map(|alarm| (alarm.clone(), "etcd has this alarm"));
    let orphaned_members = membership
        .orphaned_members()
        .map(|orphan| (format!("etcd member {}", orphan.title()), "It has no Machine"));
    let faults = alarms
        .chain(orphaned_members)
        .map(|(name, fault)| (name, ConditionState::no(HEALTHY.no).with_message(fault)));
    Some(ConditionState::all(HEALTHY, faults).and(of_machines))
}
