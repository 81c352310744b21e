//! Deletes a Machine that needs remediation, within the limits on retries. A scale-up then replaces it.
//!
//! A record with the retry count is kept in an annotation on the control plane, until the replacement is created with a
//! copy of it.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::names::{annotation, condition};
use capstan_api::{ControlPlane, LastRemediation, Machine, MetaExt, ObjectMeta, SignedDuration, Time};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use crate::control_plane::observed::Observed;
use crate::control_plane::observed::machines::is_outdated;
use crate::shared::machine_summary;

const DEFAULT_MIN_HEALTHY_SECONDS: i32 = 3600;
const DEFERRED: &str = "RemediationDeferred";

/// The OwnerRemediated condition of each Machine whose remediation has to wait, by the Machine's name.
pub(crate) type Refusals = BTreeMap<String, ConditionState>;

/// The JSON in the control plane's annotation `REMEDIATION_IN_PROGRESS`, and in a replacement's `REMEDIATION_FOR`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RemediationRecord {
    /// The name of the Machine that is remediated.
    machine: String,
    timestamp: Time,
    retry_count: i32,
}

impl RemediationRecord {
    fn read(metadata: &ObjectMeta, key: &str) -> Option<Self> {
        serde_json::from_str(metadata.annotation(key)?).ok()
    }
}

/// Why a Machine is not remediated yet.
struct Refusal {
    /// The reason for the Machine's OwnerRemediated condition.
    reason: &'static str,
    wait: Wait,
}

/// A remediation that has passed every check.
struct Remediation {
    retry_count: i32,
    writes: Vec<Write>,
}

/// Starts to remediate the first of `candidates` that may be deleted, and adds those before it to `refusals`.
/// `deletion_writes` returns the writes that delete a Machine, or the reason why that is not safe.
pub(super) fn plan(
    observed: &Observed,
    candidates: &[&Machine],
    deletion_writes: impl Fn(&Machine) -> Result<Vec<Write>, Wait>,
    refusals: &mut Refusals,
    plan: &mut Plan<ControlPlane>,
) -> Attempt {
    let mut first_refusal = None;
    for machine in candidates {
        let name = machine.metadata.name();
        match check(observed, machine, &deletion_writes, plan) {
            Ok(remediation) => {
                record_or_delete(observed, machine, remediation, plan);
                return Attempt::Started(Wait::new(WaitingFor::Deletion, format!("Deleting Machine {name}")));
            }
            Err(Refusal { reason, wait }) => {
                refusals.insert(name.to_owned(), ConditionState::no(reason).with_message(&wait.message));
                first_refusal.get_or_insert(wait);
            }
        }
    }
    first_refusal.map_or(Attempt::NotDue, Attempt::Blocked)
}

fn check(
    observed: &Observed,
    machine: &Machine,
    deletion_writes: impl Fn(&Machine) -> Result<Vec<Write>, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> Result<Remediation, Refusal> {
    let deferred = |wait: Wait| Refusal { reason: DEFERRED, wait };
    let retry_count = retry_count(observed, machine, plan)?;
    let writes = deletion_writes(machine).map_err(deferred)?;
    observed.remediation_readiness.check(plan).map_err(deferred)?;
    Ok(Remediation { retry_count, writes })
}

/// One reconcile stores the record, and the next deletes the Machine. So a crash cannot lose the retry count.
fn record_or_delete(
    observed: &Observed,
    machine: &Machine,
    remediation: Remediation,
    plan: &mut Plan<ControlPlane>,
) {
    let name = machine.metadata.name();
    if in_progress(observed).is_some_and(|record| record.machine == name) {
        plan.write_all(remediation.writes);
    } else {
        let timestamp = ObservedAt::new(&machine.metadata, observed.now).time();
        let record =
            RemediationRecord { machine: name.to_owned(), timestamp, retry_count: remediation.retry_count };
        let text = serde_json::json!(record).to_string();
        plan.object.metadata.set_annotation(annotation::REMEDIATION_IN_PROGRESS, &text);
    }
}

fn in_progress(observed: &Observed) -> Option<RemediationRecord> {
    RemediationRecord::read(&observed.control_plane.metadata, annotation::REMEDIATION_IN_PROGRESS)
}

/// The retry count that a remediation of this Machine would have, if `spec.remediation` allows one now. A change to the
/// spec may have fixed the fault, so the count starts again for an outdated Machine.
fn retry_count(
    observed: &Observed,
    machine: &Machine,
    plan: &mut Plan<ControlPlane>,
) -> Result<i32, Refusal> {
    let last = RemediationRecord::read(&machine.metadata, annotation::REMEDIATION_FOR);
    let Some(last) = last.filter(|_| !is_outdated(machine)) else { return Ok(0) };
    let (limits, name) = (&observed.control_plane.spec.remediation, machine.metadata.name());
    let after = |seconds: i32| {
        last.timestamp.0.checked_add(SignedDuration::from_secs(seconds.into())).unwrap_or(last.timestamp.0)
    };
    let next_try = after(limits.retry_period_seconds.unwrap_or_default());
    let count_resets_at =
        after(limits.min_healthy_period_seconds.unwrap_or(DEFAULT_MIN_HEALTHY_SECONDS)).max(next_try);
    let (reason, until, field) = if count_resets_at <= observed.now {
        return Ok(0);
    } else if limits.max_retry.is_some_and(|max_retry| last.retry_count >= max_retry) {
        ("CannotBeRemediated", count_resets_at, "maxRetry")
    } else if observed.now < next_try {
        (DEFERRED, next_try, "retryPeriodSeconds")
    } else {
        return Ok(last.retry_count.saturating_add(1));
    };
    plan.requeue_at(until);
    let message = format!(
        "Machine {name} is itself a replacement, and spec.remediation.{field} keeps it until {until}"
    );
    Err(Refusal { reason, wait: Wait::new(WaitingFor::Machines, message) })
}

/// The record to put on a Machine that is created now, if the remediated Machine is gone and has no replacement yet.
pub(crate) fn record_for_replacement(observed: &Observed) -> Option<&str> {
    let (record, text) = (
        in_progress(observed)?,
        observed.control_plane.metadata.annotation(annotation::REMEDIATION_IN_PROGRESS)?,
    );
    let is_pending = observed.machines().all(|machine| {
        machine.metadata.name() != record.machine
            && machine.metadata.annotation(annotation::REMEDIATION_FOR) != Some(text)
    });
    is_pending.then_some(text)
}

/// Removes the control plane's record once a replacement has it, or its Machine has recovered or needs no replacement.
/// A record that this reconcile has just set is kept.
pub(crate) fn clear_finished_record(observed: &Observed, is_change_due: bool, plan: &mut Plan<ControlPlane>) {
    const KEY: &str = annotation::REMEDIATION_IN_PROGRESS;
    let remediated = in_progress(observed)
        .and_then(|record| observed.machines().find(|machine| machine.metadata.name() == record.machine));
    let is_pending = match remediated {
        Some(machine) => machine_summary::needs_remediation(machine) || machine.metadata.is_deleting(),
        None => is_change_due && record_for_replacement(observed).is_some(),
    };
    if !is_pending && plan.object.metadata.annotation(KEY) == observed.control_plane.metadata.annotation(KEY)
    {
        plan.object.metadata.remove_annotation(KEY);
    }
}

/// Sets the OwnerRemediated condition of each Machine that needs remediation, to say what is being done about it.
pub(crate) fn set_owner_remediated(
    observed: &Observed,
    machines: &mut [Machine],
    refusals: &Refusals,
    blocker: Option<&Wait>,
) {
    for machine in machines.iter_mut().filter(|machine| machine_summary::needs_remediation(machine)) {
        let state = match (refusals.get(machine.metadata.name()), blocker) {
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
        machine.status.conditions.set(condition::OWNER_REMEDIATED, state, observed_at);
    }
}

/// The value of `status.lastRemediation`.
pub(crate) fn latest(observed: &Observed) -> Option<LastRemediation> {
    let inherited = observed
        .machines()
        .filter_map(|it| RemediationRecord::read(&it.metadata, annotation::REMEDIATION_FOR));
    let RemediationRecord { machine, timestamp, retry_count } =
        inherited.chain(in_progress(observed)).max_by_key(|record| record.timestamp.0)?;
    // Anyone can write an annotation, and a status that breaks the schema would be refused whole.
    ((1..=253).contains(&machine.len()) && retry_count >= 0).then_some(LastRemediation {
        machine,
        time: Some(timestamp),
        retry_count,
    })
}

/// The Remediating condition.
pub(crate) fn remediating_condition(
    observed: &Observed,
    machines: &[&Machine],
    blocker: Option<&Wait>,
) -> ConditionState {
    let remediating =
        machines.iter().filter(|machine| machine_summary::needs_remediation(machine)).map(|machine| {
            let detail = machine.status.conditions.state(condition::OWNER_REMEDIATED).message;
            format!("* Machine {}: {detail}", machine.metadata.name())
        });
    let replacement = blocker.zip(record_for_replacement(observed).and(in_progress(observed)));
    let replacement =
        replacement.map(|(wait, record)| format!("* The replacement of Machine {}: {wait}", record.machine));
    let lines: Vec<String> = remediating.chain(replacement).collect();
    if lines.is_empty() {
        ConditionState::no("NotRemediating")
    } else {
        ConditionState::yes(condition::REMEDIATING).with_message(lines.join("\n"))
    }
}
