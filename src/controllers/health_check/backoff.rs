//! Tracks the remediations that have not produced a healthy Machine yet, and computes the back-off from them.
//!
//! They are stored in an annotation on the MachineHealthCheck. An entry is stored before the remediation that it allows
//! begins, so a crash cannot leave a remediation uncounted.

use std::time::Duration;

use capstan_api::conditions::ObservedAt;
use capstan_api::names::annotation;
use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::{Machine, MachineHealthCheck, MetaExt, ObjectMeta, ObjectRef, Time, Timestamp};
use capstan_runtime::Plan;
use serde::{Deserialize, Serialize};

use super::nodes::NodeIndex;
use super::owners::{RetryAt, created_at, newest_creation_time, owner_of};
use super::{Observed, Options};
use crate::shared::remediation::later;

/// An entry whose Machine is gone and has no replacement is dropped after this long. After a scale-down, no replacement
/// ever comes.
const LONGEST_WAIT_FOR_REPLACEMENT: Duration = Duration::from_hours(1);

/// The JSON in the MachineHealthCheck's annotation. It has at most one entry for each owner of Machines.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct OpenRemediations(Vec<OpenRemediation>);

/// An owner's run of remediations that have not produced a healthy Machine yet.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct OpenRemediation {
    owner: ObjectRef,
    /// The digest of the owner's template when the run began.
    template: String,
    /// The owner's Machines that were created after this time are replacements.
    replacements_after: Time,
    failed_replacements: u32,
    /// The name of the last Machine whose remediation was allowed.
    machine: String,
    /// That Machine's UID, because a MachinePool's provider may reuse a name.
    uid: String,
    /// When that Machine's remediation was allowed.
    time: Time,
}

impl OpenRemediation {
    fn is_replacement(&self, machine: &Machine) -> bool {
        created_at(machine) > self.replacements_after.0 && owner_of(machine) == self.owner
    }

    /// Whether the Machine is the last one that was remediated, or is a replacement.
    fn involves(&self, machine: &Machine) -> bool {
        self.uid == machine.metadata.uid() || self.is_replacement(machine)
    }
}

/// How long a failed replacement must wait for its own remediation.
pub(super) struct Backoff {
    pub until: Timestamp,
    pub message: String,
}

impl OpenRemediations {
    pub(super) fn of(check: &MachineHealthCheck) -> Self {
        let text = check.metadata.annotation(annotation::REPAIRS);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    pub(super) fn store(&self, check: &mut ObjectMeta) {
        if self.0.is_empty() {
            check.remove_annotation(annotation::REPAIRS);
        } else {
            check.set_annotation(annotation::REPAIRS, &serde_json::json!(self).to_string());
        }
    }

    pub(super) fn owners(self) -> impl Iterator<Item = ObjectRef> {
        self.0.into_iter().map(|entry| entry.owner)
    }

    /// Drops an entry, and so resets its back-off, if the remediation has worked, if the owner has a new template that
    /// may fix the problem, or if no replacement has come in time.
    pub(super) fn remove_finished(
        &mut self,
        observed: &Observed,
        nodes: &NodeIndex,
        plan: &mut Plan<MachineHealthCheck>,
    ) {
        self.0.retain(|entry| {
            let involved: Vec<&Machine> = observed
                .machines
                .iter()
                .map(AsRef::as_ref)
                .filter(|machine| entry.involves(machine))
                .collect();
            let give_up_at = later(entry.time.0, LONGEST_WAIT_FOR_REPLACEMENT);
            if involved.is_empty() && observed.now < give_up_at {
                plan.requeue_at(give_up_at);
            }
            let is_template_unchanged =
                observed.templates.of(&entry.owner).is_none_or(|template| template == entry.template);
            let is_abandoned = involved.is_empty() && observed.now >= give_up_at;
            let has_worked = involved.iter().any(|machine| nodes.is_in_service(machine));
            is_template_unchanged && !is_abandoned && !has_worked
        });
    }

    /// For remediating one Machine at a time: the name of the Machine whose open remediation `machine` must wait for.
    /// Returns `None` if no remediation is open, or if `machine` is itself part of one.
    pub(super) fn blocking_machine(&self, machine: &Machine) -> Option<&str> {
        let is_involved = self.0.iter().any(|entry| entry.involves(machine));
        self.0.first().filter(|_| !is_involved).map(|entry| entry.machine.as_str())
    }

    /// The back-off of a replacement that has failed, or `None` if it need not wait. The delay runs from its failure,
    /// or from the owner's last remediation if that is later.
    pub(super) fn backoff(&self, observed: &Observed, machine: &Machine) -> Option<Backoff> {
        let options = &observed.settings.options;
        let entry = self
            .0
            .iter()
            .find(|entry| is_uncounted_replacement(entry, machine))
            .filter(|_| options.remediation_backoff)?;
        let failed_at = machine.status.conditions.get(HEALTH_CHECK_SUCCEEDED)?.last_transition_time.0;
        let until = later(failed_at.max(entry.time.0), delay(options, entry.failed_replacements));
        let (ObjectRef { kind, name, .. }, count) =
            (&entry.owner, entry.failed_replacements.saturating_add(1));
        let failures = match count {
            1 => "A replacement".to_owned(),
            _ => format!("{count} replacements in a row"),
        };
        let message = format!(
            "{failures} in {kind} {name} failed without ever being healthy, so the next one waits until {until}"
        );
        (observed.now < until).then_some(Backoff { until, message })
    }

    /// Whether the Machine's owner has an entry.
    pub(super) fn is_open_for(&self, machine: &Machine) -> bool {
        let owner = owner_of(machine);
        self.0.iter().any(|entry| entry.owner == owner)
    }

    /// Whether the Machine's remediation needs no further recording: its owner has an entry, and it is not a
    /// replacement that has yet to be counted.
    pub(super) fn is_recorded(&self, machine: &Machine) -> bool {
        self.is_open_for(machine) && !self.0.iter().any(|entry| is_uncounted_replacement(entry, machine))
    }

    /// Records the Machine's remediation. If its owner has an entry already, this counts one more failed replacement.
    pub(super) fn record(&mut self, observed: &Observed, machine: &Machine) -> Result<(), RetryAt> {
        let (owner, name) = (owner_of(machine), machine.metadata.name().to_owned());
        let uid = machine.metadata.uid().to_owned();
        let time = ObservedAt::new(&machine.metadata, observed.now).time();
        match self.0.iter_mut().find(|entry| entry.owner == owner) {
            Some(entry) => {
                entry.failed_replacements = entry.failed_replacements.saturating_add(1);
                (entry.machine, entry.uid, entry.time) = (name, uid, time);
            }
            None => self.0.push(OpenRemediation {
                template: observed.templates.of(&owner).unwrap_or_default().to_owned(),
                replacements_after: Time(newest_creation_time(observed, &owner)?),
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

/// Whether the Machine is a replacement whose failure the entry has not counted yet.
fn is_uncounted_replacement(entry: &OpenRemediation, machine: &Machine) -> bool {
    entry.is_replacement(machine) && entry.uid != machine.metadata.uid()
}

fn delay(options: &Options, earlier_failures: u32) -> Duration {
    let doubled = options.remediation_min_backoff.saturating_mul(2_u32.saturating_pow(earlier_failures));
    doubled.min(options.remediation_max_backoff)
}
