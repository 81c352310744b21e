//! The disruption gate. Every voluntary removal of a Machine, and every rollout, asks it first.
//!
//! A planner calls [`request`] with the cause, and gets a [`Permit`] or a reason to wait. A rollout asks before it adds a
//! Machine or a MachineSet, and again for each removal. Only a permit can delete a Machine whose owner stays, and
//! [`verify`] refuses any plan that deletes one in another way.

use std::collections::BTreeMap;

use capstan_api::names::condition;
use capstan_api::{Cluster, Machine, ObjectMeta, Resource};
use capstan_runtime::telemetry::METRICS;
use capstan_runtime::{Event, Plan, Reason, ReconcileError, Verb, Wait, WaitingFor, Write};

// These are the reasons of events, and metric labels.
pub const SCALE_DOWN: &str = "ScaleDown";
pub const ROLLOUT: &str = "Rollout";
pub const REMEDIATION: &str = "Remediation";
pub const HOST_GONE: &str = "HostGone";
pub const OWNER_DELETED: &str = "OwnerDeleted";
const IN_PLACE_UPDATE: &str = "InPlaceUpdate";
const GROUP_REMOVED: &str = "GroupRemoved";

/// Why Machines are to be removed, or taken out of service for a while.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    ScaleDown,
    /// The Machines are outdated. This has the fields that have changed.
    Rollout(Vec<&'static str>),
    /// An extension is to update the Machines. This has the fields that have changed.
    InPlaceUpdate(Vec<&'static str>),
    /// The Machine is unhealthy. This has the reason for which its health check failed.
    Remediation(String),
    /// A MachineDeployment or a MachinePool has been taken out of the Cluster's topology.
    GroupRemoved,
    /// A MachinePool's provider has already removed the Machine's host.
    HostGone,
}

impl Cause {
    pub fn remediation_of(machine: &Machine) -> Self {
        Self::Remediation(machine.status.conditions.state(condition::HEALTH_CHECK_SUCCEEDED).reason)
    }

    fn into_reason(self) -> Reason {
        match self {
            Self::ScaleDown => Reason { code: SCALE_DOWN, detail: None },
            Self::Rollout(fields) => Reason { code: ROLLOUT, detail: Some(fields.join(", ")) },
            Self::InPlaceUpdate(fields) => Reason { code: IN_PLACE_UPDATE, detail: Some(fields.join(", ")) },
            Self::Remediation(check) => Reason { code: REMEDIATION, detail: Some(check) },
            Self::GroupRemoved => Reason { code: GROUP_REMOVED, detail: None },
            Self::HostGone => Reason { code: HOST_GONE, detail: None },
        }
    }
}

/// The gate's consent to a disruption. The writes that it makes carry the cause into the log, events and metrics.
#[must_use]
pub struct Permit(Reason);

/// Asks whether the cluster's Machines may be disrupted for this cause now.
pub fn request(cluster: Option<&Cluster>, cause: Cause) -> Result<Permit, Wait> {
    check_take_over_hold(cluster)?;
    Ok(Permit(cause.into_reason()))
}

/// A Cluster that Capstan has inherited is held until it passes a check. The hold closes the gate, and also stops some
/// work that disrupts nothing, for which controllers call this directly.
pub fn check_take_over_hold(cluster: Option<&Cluster>) -> Result<(), Wait> {
    if cluster.is_some_and(Cluster::is_take_over_held) {
        return Err(Wait::new(WaitingFor::TakeOver, "The Cluster is held: see its condition TakeOverHeld"));
    }
    Ok(())
}

impl Permit {
    /// The delete fails if the Machine has changed since it was read, because the choice rests on its owner, annotations
    /// and health. Returns `None` if it is being deleted already.
    pub fn delete_machine(&self, machine: &ObjectMeta) -> Option<Write> {
        Write::delete_unchanged(&Machine::KIND, machine).map(|delete| self.authorize(delete))
    }

    /// For a write that has another controller remove Machines, such as a remediation request or a smaller MachineSet.
    pub fn authorize(&self, write: Write) -> Write {
        Write { reason: Some(self.0.clone()), ..write }
    }
}

/// Deletes a Machine whose Cluster, control plane, MachineSet or MachinePool is being deleted. That needs no permit:
/// whoever deleted the owner has decided.
pub fn delete_with_owner(machine: &ObjectMeta) -> Option<Write> {
    Permit(Reason { code: OWNER_DELETED, detail: None }).delete_machine(machine)
}

/// The last check before a plan is carried out. `cluster` is as it was when the reconcile began.
pub(super) fn verify<K: Clone>(plan: &Plan<K>, cluster: Option<&Cluster>) -> Result<(), ReconcileError> {
    for write in plan.writes().filter(|write| deletes_machine(write)) {
        let Some(reason) = &write.reason else {
            return Err(ReconcileError::Failed(format!("{write} has not passed the disruption gate")));
        };
        // The planner has asked the gate, but it may have read a later version of the Cluster.
        if reason.code != OWNER_DELETED && check_take_over_hold(cluster).is_err() {
            return Err(Wait::new(WaitingFor::FreshCache, "No Machine of a held Cluster is deleted").into());
        }
    }
    Ok(())
}

/// Starts a controller's counters at zero, so that Prometheus's `rate` sees its first deletion.
pub fn register_metrics(controller: &str, reasons: &[&str]) {
    for reason in reasons {
        METRICS.count_disruptions(controller, reason, 0);
    }
}

/// Counts a write that has succeeded, if it has deleted a Machine.
pub(super) fn count(controller: &str, write: &Write) {
    if let Some(reason) = write.reason.as_ref().filter(|_| deletes_machine(write)) {
        METRICS.count_disruptions(controller, reason.code, 1);
    }
}

/// The events for the Machines that `writes` have deleted. Several Machines share an event, so that deleting a fleet does
/// not take twice the writes.
pub(super) fn events(writes: &[&Write]) -> Vec<Event> {
    const NAMES_PER_EVENT: usize = 10;
    let mut deleted: BTreeMap<&'static str, Vec<&str>> = BTreeMap::new();
    for write in writes.iter().filter(|write| deletes_machine(write)) {
        if let Some(reason) = &write.reason {
            deleted.entry(reason.code).or_default().push(&write.key.name);
        }
    }
    let mut events: Vec<Event> = Vec::new();
    for (reason, names) in deleted {
        for names in names.chunks(NAMES_PER_EVENT) {
            let message =
                format!("Deleted Machine{} {}", if names.len() > 1 { "s" } else { "" }, names.join(", "));
            events.push(Event { is_warning: false, is_about_status: false, reason, message });
        }
    }
    events
}

fn deletes_machine(write: &Write) -> bool {
    write.kind == Machine::KIND && matches!(write.verb, Verb::Delete { .. })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::decode;

    #[test]
    fn a_machine_is_deleted_only_with_a_permit_or_with_its_owner() {
        let (open, held): (Cluster, Cluster) =
            (Cluster::default(), decode(json!({"status": {"phase": "Provisioned"}})));
        let machine = ObjectMeta { name: Some("a".to_owned()), ..ObjectMeta::default() };
        let verified = |write: Option<Write>, cluster: &Cluster| {
            let mut plan = Plan::new(&());
            plan.write(write);
            verify(&plan, Some(cluster)).is_ok()
        };
        assert_eq!(request(Some(&held), Cause::ScaleDown).err().unwrap().reason, WaitingFor::TakeOver);
        let permitted =
            request(Some(&open), Cause::Rollout(vec!["version"])).unwrap().delete_machine(&machine);
        assert_eq!(
            permitted.clone().unwrap().reason,
            Some(Reason { code: ROLLOUT, detail: Some("version".to_owned()) })
        );
        assert!(verified(permitted.clone(), &open) && !verified(permitted, &held));
        assert!(verified(delete_with_owner(&machine), &held));
        assert!(!verified(Write::delete(&Machine::KIND, &machine), &open));
    }
}
