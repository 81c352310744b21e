//! The repairs that have not led to a healthy Machine yet, and the back-off that follows from them.
//!
//! An entry is stored before the repair that it allows, so no crash can lose count of one.

use std::time::Duration;

use capstan_api::conditions::ObservedAt;
use capstan_api::names::annotation;
use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::{Machine, MachineHealthCheck, MetaExt, ObjectMeta, ObjectRef, Time, Timestamp};
use capstan_runtime::Plan;
use serde::{Deserialize, Serialize};

use super::health::Nodes;
use super::owners::{born, last_birth, owner_of};
use super::{Observed, Options};
use crate::shared::remediation::later;

/// After a scale-down, none comes.
const LONGEST_WAIT_FOR_REPLACEMENT: Duration = Duration::from_hours(1);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Ledger(Vec<Entry>);

/// One for each owner.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    owner: ObjectRef,
    template: String,
    /// The owner's Machines that were made later are replacements.
    replacements_after: Time,
    failed_replacements: u32,
    /// The last Machine whose repair was allowed, and when.
    machine: String,
    /// A pool's provider may use a name again.
    uid: String,
    time: Time,
}

impl Entry {
    fn is_replacement(&self, machine: &Machine) -> bool {
        born(machine) > self.replacements_after.0 && owner_of(machine) == self.owner
    }

    fn concerns(&self, machine: &Machine) -> bool {
        self.uid == machine.metadata.uid() || self.is_replacement(machine)
    }
}

pub(super) struct Wait {
    pub until: Timestamp,
    pub message: String,
}

impl Ledger {
    pub(super) fn of(check: &MachineHealthCheck) -> Self {
        let text = check.metadata.annotation(annotation::REPAIRS);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub(super) fn store(&self, check: &mut ObjectMeta) {
        match self.0.is_empty() {
            true => check.remove_annotation(annotation::REPAIRS),
            false => check.set_annotation(annotation::REPAIRS, &serde_json::json!(self).to_string()),
        }
    }

    pub(super) fn owners(self) -> impl Iterator<Item = ObjectRef> {
        self.0.into_iter().map(|entry| entry.owner)
    }

    /// A repair that has worked ends the count. So does a new template, which may be the cure.
    pub(super) fn close_settled(
        &mut self,
        observed: &Observed,
        nodes: &Nodes,
        plan: &mut Plan<MachineHealthCheck>,
    ) {
        self.0.retain(|entry| {
            let concerned: Vec<&Machine> = observed
                .machines
                .iter()
                .map(AsRef::as_ref)
                .filter(|machine| entry.concerns(machine))
                .collect();
            let given_up_at = later(entry.time.0, LONGEST_WAIT_FOR_REPLACEMENT);
            if concerned.is_empty() && observed.now < given_up_at {
                plan.requeue_at(given_up_at);
            }
            observed.templates.of(&entry.owner).is_none_or(|template| template == entry.template)
                && (!concerned.is_empty() || observed.now < given_up_at)
                && !concerned.iter().any(|machine| nodes.is_in_service(machine))
        });
    }

    /// The last Machine of a repair that is still open, and that `machine` has no part in.
    pub(super) fn open_besides(&self, machine: &Machine) -> Option<&str> {
        let is_involved = self.0.iter().any(|entry| entry.concerns(machine));
        self.0.first().filter(|_| !is_involved).map(|entry| entry.machine.as_str())
    }

    /// For a replacement that has failed: the wait runs from then, or from the last repair if that is later.
    pub(super) fn wait(&self, observed: &Observed, machine: &Machine) -> Option<Wait> {
        let options = &observed.policy.options;
        let entry =
            self.0.iter().find(|entry| is_next(entry, machine)).filter(|_| options.remediation_backoff)?;
        let failed = machine.status.conditions.get(HEALTH_CHECK_SUCCEEDED)?.last_transition_time.0;
        let until = later(failed.max(entry.time.0), delay(options, entry.failed_replacements));
        let (ObjectRef { kind, name, .. }, count) =
            (&entry.owner, entry.failed_replacements.saturating_add(1));
        let failures = match count {
            1 => "A replacement".to_owned(),
            _ => format!("{count} replacements in a row"),
        };
        let message = format!(
            "{failures} in {kind} {name} failed without ever being healthy, so the next one waits until {until}"
        );
        (observed.now < until).then_some(Wait { until, message })
    }

    /// Whether the machine's owner has an entry.
    pub(super) fn is_open_for(&self, machine: &Machine) -> bool {
        let owner = owner_of(machine);
        self.0.iter().any(|entry| entry.owner == owner)
    }

    /// Whether the repair is covered already.
    pub(super) fn allows(&self, machine: &Machine) -> bool {
        self.is_open_for(machine) && !self.0.iter().any(|entry| is_next(entry, machine))
    }

    /// The error gives the time at which it can be done.
    pub(super) fn enter(&mut self, observed: &Observed, machine: &Machine) -> Result<(), Timestamp> {
        let (owner, name) = (owner_of(machine), machine.metadata.name().to_owned());
        let uid = machine.metadata.uid().to_owned();
        let time = ObservedAt::new(&machine.metadata, observed.now).time();
        match self.0.iter_mut().find(|entry| entry.owner == owner) {
            Some(entry) => {
                entry.failed_replacements = entry.failed_replacements.saturating_add(1);
                (entry.machine, entry.uid, entry.time) = (name, uid, time);
            }
            None => self.0.push(Entry {
                template: observed.templates.of(&owner).unwrap_or_default().to_owned(),
                replacements_after: Time(last_birth(observed, &owner)?),
                failed_replacements: 0,
                machine: name,
                uid,
                owner,
                time,
            }),
        }
        Ok(())
    }
}

/// A replacement that has not been counted.
fn is_next(entry: &Entry, machine: &Machine) -> bool {
    entry.is_replacement(machine) && entry.uid != machine.metadata.uid()
}

fn delay(options: &Options, earlier_failures: u32) -> Duration {
    let doubled = options.remediation_min_backoff.saturating_mul(2_u32.saturating_pow(earlier_failures));
    doubled.min(options.remediation_max_backoff)
}
