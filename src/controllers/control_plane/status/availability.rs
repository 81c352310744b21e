//! Whether the control plane is serving with quorum, and how its etcd is.

use capstan_api::conditions::{ConditionState, Reasons};
use capstan_api::names::condition::AVAILABLE;
use capstan_api::{ControlPlane, Machine, MetaExt};
use capstan_runtime::Plan;
use capstan_workload::Outage;

use super::machine_health::{self, Sight};
use crate::control_plane::bootstrap::Datastore;
use crate::control_plane::condition_types::{self, HEALTHY};
use crate::control_plane::etcd::membership::{Roster, majority};
use crate::control_plane::observed::Observed;

/// What the Machines add to the Available condition. `None` while what was last known stands.
pub(crate) fn serving(
    observed: &Observed,
    machines: &[&Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<ConditionState> {
    let unavailable = |message: String| Some(ConditionState::no(Reasons::AVAILABLE.no).with_message(message));
    if machines.iter().all(|machine| machine.status.node_ref.is_none()) {
        return unavailable("None has a Node".to_owned());
    }
    let grace = observed.grace.availability;
    match machine_health::cluster(observed, grace, plan) {
        Sight::Clear(_) if observed.datastore == Datastore::Foreign => return Some(by_kubelets(machines)),
        Sight::Clear(_) => {}
        Sight::Blink => return None,
        Sight::Lost(outage) => return Some(out_of_sight("The cluster", outage)),
    }
    match machine_health::etcd(observed, grace, plan) {
        Some(Sight::Clear(report)) if !report.alarms.is_empty() => {
            return unavailable(format!("etcd refuses writes, having raised {}", report.alarms.join(", ")));
        }
        Some(Sight::Clear(_)) | None => {}
        Some(Sight::Blink) => return None,
        Some(Sight::Lost(outage)) => return Some(out_of_sight("etcd", outage)),
    }
    let is_missing =
        |r#type: &&str| !machines.iter().any(|machine| machine.status.conditions.is_true(r#type));
    match condition_types::COMPONENTS.map(|(r#type, _)| r#type).into_iter().find(is_missing) {
        Some(r#type) => unavailable(format!("None has {type}")),
        None => Some(ConditionState::yes(AVAILABLE)),
    }
}

/// etcd is reached through an API server, which needs etcd. So a loss of quorum can only be suspected.
fn out_of_sight(what: &str, outage: &Outage) -> ConditionState {
    let message =
        format!("{what} cannot be reached, and lost quorum is a possible cause. {}", outage.message);
    ConditionState::unknown(Reasons::AVAILABLE.unknown).with_message(message)
}

/// A Node that says it is not Ready, as it does until a network plugin is installed, is alive and has written that
/// through the API server.
fn by_kubelets(machines: &[&Machine]) -> ConditionState {
    let joined: Vec<&&Machine> =
        machines.iter().filter(|machine| machine.status.node_ref.is_some()).collect();
    let is_alive = |machine: &&&&Machine| {
        let node = machine.status.conditions.state("NodeReady");
        !machine.metadata.is_deleting() && (node.is_true() || node.reason == "NodeNotReady")
    };
    let (alive, staying) = (
        joined.iter().filter(is_alive).count(),
        joined.iter().filter(|machine| !machine.metadata.is_deleting()).count(),
    );
    if alive >= majority(staying) {
        return ConditionState::yes(AVAILABLE);
    }
    let message = format!("{alive} of {staying} Nodes are reporting, so quorum may be lost");
    ConditionState::no(Reasons::AVAILABLE.no).with_message(message)
}

/// The EtcdClusterHealthy condition. `None` while what was last known stands.
pub(crate) fn etcd(
    observed: &Observed,
    judged: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<ConditionState> {
    let machines: Vec<&Machine> = judged.iter().collect();
    let of_machines =
        machine_health::sum(&machines, &[condition_types::ETCD_POD, condition_types::ETCD_MEMBER]);
    let Ok(roster) = Roster::new(observed, judged) else {
        let is_blink =
            matches!(machine_health::etcd(observed, observed.grace.machines, plan), Some(Sight::Blink));
        return (!is_blink).then_some(of_machines);
    };
    let alarms = roster
        .etcd
        .iter()
        .flat_map(|report| &report.alarms)
        .map(|alarm| (alarm.clone(), "etcd has this alarm"));
    let strays = roster.strays().map(|stray| (format!("etcd member {}", stray.title()), "It has no Machine"));
    let faults =
        alarms.chain(strays).map(|(name, fault)| (name, ConditionState::no(HEALTHY.no).with_message(fault)));
    Some(ConditionState::all(HEALTHY, faults).and(of_machines))
}
