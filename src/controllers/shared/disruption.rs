//! The disruption gate. Every voluntary removal of a Machine, and every rollout, asks it first.
//!
//! A planner calls [`request`] with the cause, and gets a [`Permit`] or a reason to wait. A rollout asks before it adds a
//! Machine or a MachineSet, and again for each removal. Only a permit can delete a Machine whose owner stays, and
//! [`verify`] refuses any plan that deletes one in another way.
//!
//! Before a rollout or an expiry takes its next Machine, the planner also asks [`delay`], which answers for maintenance
//! windows, budgets and waves. What has begun is finished without asking again, and scaling and remediation never ask.

use std::collections::BTreeMap;
use std::sync::Arc;

use capstan_api::conditions::first_cause;
use capstan_api::names::condition;
use capstan_api::{Cluster, Machine, MachineSpec, ObjectMeta, Resource, Time, Timestamp};
use capstan_fleet::{Delay, reason};
use capstan_runtime::telemetry::METRICS;
use capstan_runtime::{Cache, Event, Plan, Reason, ReconcileError, Verb, Wait, WaitingFor, Write};

use super::restrictions::Restrictions;
use crate::history::{self, Action, Entry};

// These are the reasons of events, and metric labels.
pub const SCALE_DOWN: &str = "ScaleDown";
pub const ROLLOUT: &str = "Rollout";
pub const EXPIRY: &str = "Expiry";
pub const REMEDIATION: &str = "Remediation";
pub const HOST_GONE: &str = "HostGone";
pub const OWNER_DELETED: &str = "OwnerDeleted";
pub const ETCD_RESTORE: &str = "EtcdRestore";
const IN_PLACE_UPDATE: &str = "InPlaceUpdate";
const GROUP_REMOVED: &str = "GroupRemoved";

/// Why Machines are to be removed, or taken out of service for a while.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    ScaleDown,
    /// The Machines are outdated.
    Rollout(Changes),
    /// An extension is to update the Machines.
    InPlaceUpdate(Changes),
    /// The Machine has passed the maximum age of a FleetPolicy.
    Expiry,
    /// The Machine is unhealthy. This says which health check failed.
    Remediation(String),
    /// A MachineDeployment or a MachinePool has been taken out of the Cluster's topology.
    GroupRemoved,
    /// A MachinePool's provider has already removed the Machine's host.
    HostGone,
    /// This names the snapshot that is being restored, and says why the Machine cannot stay.
    EtcdRestore(String),
}

impl Cause {
    pub fn remediation_of(machine: &Machine) -> Self {
        const MAX_BYTES: usize = 300;
        let check = machine.status.conditions.state(condition::HEALTH_CHECK_SUCCEEDED);
        let mut text = match first_cause(&check.message) {
            cause if cause.is_empty() => check.reason,
            cause => format!("{}: {cause}", check.reason),
        };
        text.truncate(text.floor_char_boundary(MAX_BYTES));
        Self::Remediation(text)
    }

    fn into_reason(self) -> Reason {
        match self {
            Self::ScaleDown => Reason { code: SCALE_DOWN, detail: None },
            Self::Rollout(changes) => Reason { code: ROLLOUT, detail: changes.into_text() },
            Self::InPlaceUpdate(changes) => Reason { code: IN_PLACE_UPDATE, detail: changes.into_text() },
            Self::Expiry => Reason { code: EXPIRY, detail: None },
            Self::Remediation(check) => Reason { code: REMEDIATION, detail: Some(check) },
            Self::GroupRemoved => Reason { code: GROUP_REMOVED, detail: None },
            Self::EtcdRestore(detail) => Reason { code: ETCD_RESTORE, detail: Some(detail) },
            Self::HostGone => Reason { code: HOST_GONE, detail: None },
        }
    }
}

/// The fields in which Machines are outdated, each with its old and its new value where those are short.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes(Vec<String>);

impl Changes {
    pub fn of_fields(fields: impl IntoIterator<Item = &'static str>) -> Self {
        Self(fields.into_iter().map(str::to_owned).collect())
    }

    /// For Machines that were created from the template `old`.
    pub fn between(fields: &[&'static str], old: &MachineSpec, new: &MachineSpec) -> Self {
        let bootstrap = |spec: &MachineSpec| spec.bootstrap.config_ref.as_ref().map(|it| it.name.clone());
        Self::of_fields(fields.iter().copied())
            .with_values("version", old.version.as_ref(), new.version.as_ref())
            .with_values(
                "infrastructureRef",
                Some(&old.infrastructure_ref.name),
                Some(&new.infrastructure_ref.name),
            )
            .with_values("bootstrap", bootstrap(old).as_ref(), bootstrap(new).as_ref())
            .with_values("failureDomain", old.failure_domain.as_ref(), new.failure_domain.as_ref())
    }

    pub fn with_values(mut self, field: &str, old: Option<&String>, new: Option<&String>) -> Self {
        if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new)
            && let Some(text) = self.0.iter_mut().find(|text| *text == field)
        {
            *text = format!("{field} from {old} to {new}");
        }
        self
    }

    fn into_text(self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0.join(", "))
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

/// Why no rollout or expiry may take another of the Cluster's Machines now, if none may.
pub fn delay(restrictions: &Restrictions) -> Option<&Delay> {
    restrictions.delay.as_ref()
}

/// [`delay`] for the rollout of one MachineDeployment, which also needs a share of the Cluster's budget.
pub fn delay_of_deployment(restrictions: &Restrictions, deployment: &str) -> Option<Delay> {
    let lacks_grant = restrictions.has_budget && restrictions.grants(Some(deployment)).next().is_none();
    let for_budget = || Delay::new(reason::BUDGET, "Waiting for a share of the Cluster's disruption budget");
    delay(restrictions).cloned().or(lacks_grant.then(for_budget))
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

/// If the write deletes a Machine, its reason and the Machine's UID.
pub(super) fn deleted_machine(write: &Write) -> Option<(&Reason, &str)> {
    match &write.verb {
        Verb::Delete { uid, .. } if write.kind == Machine::KIND => Some((write.reason.as_ref()?, uid)),
        _ => None,
    }
}

/// The Events for the Machines that one reconcile's `writes` have deleted or marked for an update in place. They carry
/// the Cluster's history. Machines with the same cause share an Event, so that deleting a fleet does not take twice the
/// writes.
pub(super) fn events(cache: &Cache, cluster: Option<&Cluster>, writes: &[&Write]) -> Vec<Event> {
    const MACHINES_PER_EVENT: usize = 10;
    let mut by_cause: BTreeMap<(Action, &'static str, Option<&str>), Vec<&Write>> = BTreeMap::new();
    for write in writes.iter().filter(|write| write.kind == Machine::KIND) {
        let Some(Reason { code, detail }) = &write.reason else { continue };
        let action = if deletes_machine(write) { Action::Deleted } else { Action::UpdatedInPlace };
        by_cause.entry((action, code, detail.as_deref())).or_default().push(write);
    }
    let mut events: Vec<Event> = Vec::new();
    for ((action, reason, cause), writes) in by_cause {
        for writes in writes.chunks(MACHINES_PER_EVENT) {
            let mut event = Event::normal(reason, event_message(action, writes, cause));
            if let Some(cluster) = cluster {
                let entry = |it: &&Write| {
                    Entry::new(&machine_of(cache, it), Time(Timestamp::now()), action, reason, cause)
                };
                history::attach(&Vec::from_iter(writes.iter().map(entry)), cluster, &mut event);
            }
            events.push(event);
        }
    }
    events
}

/// A deleted Machine may have left the cache already. Only its name and UID are known then.
fn machine_of(cache: &Cache, write: &Write) -> Arc<Machine> {
    cache.cached(&write.key).unwrap_or_else(|| {
        let (name, uid) =
            (Some(write.key.name.clone()), deleted_machine(write).map(|(_, uid)| uid.to_owned()));
        Arc::new(Machine {
            metadata: ObjectMeta { name, uid, ..ObjectMeta::default() },
            ..Machine::default()
        })
    })
}

fn event_message(action: Action, machines: &[&Write], cause: Option<&str>) -> String {
    let names = Vec::from_iter(machines.iter().map(|write| write.key.name.as_str())).join(", ");
    let machines = format!("Machine{} {names}", if machines.len() > 1 { "s" } else { "" });
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    match action {
        Action::Deleted => format!("Deleted {machines}{cause}"),
        Action::UpdatedInPlace => format!("Updating {machines} in place{cause}"),
    }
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
        let permitted = request(Some(&open), Cause::Rollout(Changes::of_fields(["version"])))
            .unwrap()
            .delete_machine(&machine);
        assert_eq!(
            permitted.clone().unwrap().reason,
            Some(Reason { code: ROLLOUT, detail: Some("version".to_owned()) })
        );
        assert!(verified(permitted.clone(), &open) && !verified(permitted, &held));
        assert!(verified(delete_with_owner(&machine), &held));
        assert!(!verified(Write::delete(&Machine::KIND, &machine), &open));
    }
}
