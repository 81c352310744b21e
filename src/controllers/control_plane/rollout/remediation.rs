//! Deletes a Machine that a health check has marked, within the limits on retries. Scaling then replaces it.
//!
//! The count of retries passes from the deleted Machine to its replacement through an annotation on the control plane.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, LastRemediation, Machine, MetaExt, ObjectMeta, SignedDuration, Time};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use serde::{Deserialize, Serialize};

use crate::control_plane::observed::Observed;
use crate::control_plane::observed::machines::is_outdated;
use crate::shared::machine_summary;

const DEFAULT_MIN_HEALTHY_SECONDS: i32 = 3600;
const DEFERRED: &str = "RemediationDeferred";

/// The OwnerRemediated conditions of the Machines that have to wait, by name.
pub(crate) type Refusals = BTreeMap<String, ConditionState>;

/// The value of both annotations.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record {
    machine: String,
    timestamp: Time,
    retry_count: i32,
}

impl Record {
    fn on(metadata: &ObjectMeta, key: &str) -> Option<Self> {
        serde_json::from_str(metadata.annotation(key)?).ok()
    }
}

/// Starts on the first of `marked` that can go. `deletion` gives the writes for that, or refuses.
pub(crate) fn plan(
    observed: &Observed,
    marked: &[&Machine],
    deletion: impl Fn(&Machine) -> Result<Vec<Write>, Wait>,
    refusals: &mut Refusals,
    plan: &mut Plan<ControlPlane>,
) -> Option<Result<Wait, Wait>> {
    let mut first_refusal = None;
    for machine in marked {
        let name = machine.metadata.name();
        let permitted = retry_count(observed, machine, plan).and_then(|count| {
            let writes = deletion(machine)
                .and_then(|writes| observed.remediation_readiness.check(plan).map(|()| writes));
            Ok((count, writes.map_err(|wait| (DEFERRED, wait))?))
        });
        match permitted {
            Ok((retry_count, writes)) => {
                // The record is stored first, and the next pass deletes.
                if in_progress(observed).is_some_and(|record| record.machine == name) {
                    plan.write_all(writes);
                } else {
                    let timestamp = ObservedAt::new(&machine.metadata, observed.now).time();
                    let record =
                        serde_json::json!(Record { machine: name.to_owned(), timestamp, retry_count });
                    plan.object
                        .metadata
                        .set_annotation(annotation::REMEDIATION_IN_PROGRESS, &record.to_string());
                }
                return Some(Ok(Wait::new(WaitingFor::Deletion, format!("Deleting Machine {name}"))));
            }
            Err((reason, wait)) => {
                refusals.insert(name.to_owned(), ConditionState::no(reason).with_message(&wait.message));
                first_refusal.get_or_insert(wait);
            }
        }
    }
    first_refusal.map(Err)
}

fn in_progress(observed: &Observed) -> Option<Record> {
    Record::on(&observed.control_plane.metadata, annotation::REMEDIATION_IN_PROGRESS)
}

/// A change to the spec may be the cure, so an outdated Machine starts the count again.
fn retry_count(
    observed: &Observed,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> Result<i32, (&'static str, Wait)> {
    let last = Record::on(&machine.metadata, annotation::REMEDIATION_FOR);
    let Some(last) = last.filter(|_| !is_outdated(machine)) else { return Ok(0) };
    let (limits, name) = (&observed.control_plane.spec.remediation, machine.metadata.name());
    let after = |seconds: i32| {
        last.timestamp.0.checked_add(SignedDuration::from_secs(seconds.into())).unwrap_or(last.timestamp.0)
    };
    let next_try = after(limits.retry_period_seconds.unwrap_or_default());
    let forgotten =
        after(limits.min_healthy_period_seconds.unwrap_or(DEFAULT_MIN_HEALTHY_SECONDS)).max(next_try);
    let (reason, until, field) = if forgotten <= observed.now {
        return Ok(0);
    } else if limits.max_retry.is_some_and(|most| last.retry_count >= most) {
        ("CannotBeRemediated", forgotten, "maxRetry")
    } else if observed.now < next_try {
        (DEFERRED, next_try, "retryPeriodSeconds")
    } else {
        return Ok(last.retry_count.saturating_add(1));
    };
    plan.requeue_at(until);
    let message = format!(
        "Machine {name} is itself a replacement, and spec.remediation.{field} keeps it until {until}"
    );
    Err((reason, Wait::new(WaitingFor::Machines, message)))
}

/// The annotation for a Machine that is made now, if it takes the place of a remediated one.
pub(crate) fn inheritance(observed: &Observed) -> Option<&str> {
    let (record, text) = (
        in_progress(observed)?,
        observed.control_plane.metadata.annotation(annotation::REMEDIATION_IN_PROGRESS)?,
    );
    let is_open = observed.machines().all(|machine| {
        machine.metadata.name() != record.machine
            && machine.metadata.annotation(annotation::REMEDIATION_FOR) != Some(text)
    });
    is_open.then_some(text)
}

/// Drops the record once it is passed on, or its Machine has recovered or needs no replacement.
pub(crate) fn close(observed: &Observed, is_change_due: bool, plan: &mut Plan<ControlPlane>) {
    const KEY: &str = annotation::REMEDIATION_IN_PROGRESS;
    let subject = in_progress(observed)
        .and_then(|record| observed.machines().find(|machine| machine.metadata.name() == record.machine));
    let is_open = match subject {
        Some(machine) => machine_summary::needs_remediation(machine) || machine.metadata.is_deleting(),
        None => is_change_due && inheritance(observed).is_some(),
    };
    if !is_open && plan.object.metadata.annotation(KEY) == observed.control_plane.metadata.annotation(KEY) {
        plan.object.metadata.remove_annotation(KEY);
    }
}

/// Says on each marked Machine what is being done about it.
pub(crate) fn explain(
    observed: &Observed,
    machines: &mut [Machine],
    refusals: &Refusals,
    blocker: Option<&Wait>,
) {
    for machine in machines.iter_mut().filter(|machine| machine_summary::needs_remediation(machine)) {
        let verdict = match (refusals.get(machine.metadata.name()), blocker) {
            _ if machine.metadata.is_deleting() => {
                ConditionState::no("MachineDeleting").with_message("It is being deleted")
            }
            (Some(refusal), _) => refusal.clone(),
            (None, Some(wait)) if !observed.is_connecting() => {
                ConditionState::no(DEFERRED).with_message(&wait.message)
            }
            (None, _) => continue,
        };
        let observed_at = ObservedAt::new(&machine.metadata, observed.now);
        machine.status.conditions.set(condition::OWNER_REMEDIATED, verdict, observed_at);
    }
}

pub(crate) fn latest(observed: &Observed) -> Option<LastRemediation> {
    let inherited =
        observed.machines().filter_map(|it| Record::on(&it.metadata, annotation::REMEDIATION_FOR));
    let Record { machine, timestamp, retry_count } =
        inherited.chain(in_progress(observed)).max_by_key(|record| record.timestamp.0)?;
    // Anyone can write an annotation, and a status that breaks the schema would be refused whole.
    ((1..=253).contains(&machine.len()) && retry_count >= 0).then_some(LastRemediation {
        machine,
        time: Some(timestamp),
        retry_count,
    })
}

/// The Remediating condition.
pub(crate) fn verdict(observed: &Observed, machines: &[&Machine], blocker: Option<&Wait>) -> ConditionState {
    let marked =
        machines.iter().filter(|machine| machine_summary::needs_remediation(machine)).map(|machine| {
            let detail = machine.status.conditions.state(condition::OWNER_REMEDIATED).message;
            format!("* Machine {}: {detail}", machine.metadata.name())
        });
    let owed = blocker.zip(inheritance(observed).and(in_progress(observed)));
    let owed = owed.map(|(wait, record)| format!("* The replacement of Machine {}: {wait}", record.machine));
    let lines: Vec<String> = marked.chain(owed).collect();
    match lines.is_empty() {
        true => ConditionState::no("NotRemediating"),
        false => ConditionState::yes(condition::REMEDIATING).with_message(lines.join("\n")),
    }
}
