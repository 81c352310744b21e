//! Counters and conditions that sum up a group of Machines.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, Reasons, name_some};
use capstan_api::names::{annotation, condition, label};
use capstan_api::{Gate, Machine, MachineSetSpec, MetaExt, Polarity, VersionCount, WorkerCounts};

use super::in_place;

/// The message of the OwnerRemediated condition with which a health check asks a Machine's owner to replace it. It is
/// stored on Machines and compared, so it must not change.
pub const REMEDIATION_REQUESTED: &str = "Waiting for its owner to replace it";

/// How many of the Machines have the condition True, according to [`condition_state`].
pub fn count(machines: &[&Machine], r#type: &str) -> i32 {
    let counted = machines.iter().filter(|machine| condition_state(machine, r#type).is_true());
    counted.count().try_into().unwrap_or(i32::MAX)
}

/// The state of one of a Machine's conditions. A Machine is not ready, available or up to date from the moment that its
/// deletion or an in-place update starts, even if its own status does not say so yet.
pub fn condition_state(machine: &Machine, r#type: &str) -> ConditionState {
    let reported = machine.status.conditions.state(r#type);
    if machine.metadata.is_deleting() && reported.is_true() {
        ConditionState::no(condition::DELETING).with_message("The Machine is being deleted")
    } else if machine.is_updating() && reported.is_true() {
        in_place::not_while_updating()
    } else {
        reported
    }
}

/// The counters of a MachineSet or MachineDeployment.
pub fn worker_counts(machines: &[&Machine], spec: &MachineSetSpec) -> WorkerCounts {
    const MAX_SELECTOR_BYTES: usize = 4096;
    // Another cluster's Machines never count, whatever the selector says.
    let mut selector = spec.selector.clone();
    selector.match_labels.insert(label::CLUSTER_NAME.to_owned(), spec.cluster_name.clone());
    WorkerCounts {
        selector: Some(selector.to_string())
            .filter(|text| text.len() <= MAX_SELECTOR_BYTES && selector.problem().is_none()),
        replicas: machines.len().try_into().ok(),
        ready_replicas: Some(count(machines, condition::READY)),
        available_replicas: Some(count(machines, condition::AVAILABLE)),
        up_to_date_replicas: Some(count(machines, condition::UP_TO_DATE)),
        versions: sum_versions(machines.iter().filter_map(|machine| running_version(machine))),
    }
}

/// Aggregates one condition over all the Machines.
pub fn all(machines: &[&Machine], r#type: &str, reasons: Reasons) -> ConditionState {
    if machines.is_empty() {
        return ConditionState::yes("NoReplicas");
    }
    let states = machines.iter().map(|machine| (machine.metadata.name(), condition_state(machine, r#type)));
    ConditionState::all_objects(reasons, "Machine", states)
}

/// Whether a health check has asked for the Machine to be replaced, and no user has exempted the Machine since.
pub fn needs_remediation(machine: &Machine) -> bool {
    let is_false = |r#type: &str| machine.status.conditions.is_false(r#type);
    is_false(condition::HEALTH_CHECK_SUCCEEDED)
        && is_false(condition::OWNER_REMEDIATED)
        && !is_exempt(machine)
}

/// Whether an annotation tells health checks to leave the Machine alone.
pub fn is_exempt(machine: &Machine) -> bool {
    [annotation::SKIP_REMEDIATION, annotation::PAUSED]
        .iter()
        .any(|key| machine.metadata.annotation(key).is_some())
}

/// The OwnerRemediated condition of an unhealthy Machine, if the owner has written its progress, or its reason to wait,
/// into that condition. `None` while the condition is still the health check's request, or the Machine is being
/// deleted.
fn owner_response(machine: &Machine) -> Option<ConditionState> {
    // An owner may keep the reason and change only the message, so messages are compared. The second message is the one
    // that Cluster API's health check writes.
    const REQUESTS: [&str; 2] = [REMEDIATION_REQUESTED, "Waiting for remediation"];
    let state = machine.status.conditions.state(condition::OWNER_REMEDIATED);
    let is_request = REQUESTS.contains(&state.message.as_str())
        || (state.message.is_empty() && state.reason == "WaitingForRemediation");
    (!is_request && !machine.metadata.is_deleting()).then_some(state)
}

/// The Remediating condition of the Machines' owner.
pub fn remediating(machines: &[&Machine]) -> ConditionState {
    let (mut unanswered, mut answered) = (Vec::new(), Vec::new());
    for machine in machines.iter().filter(|machine| needs_remediation(machine)) {
        match owner_response(machine) {
            Some(response) => answered.push((machine.metadata.name(), response)),
            None => unanswered.push(machine.metadata.name()),
        }
    }
    let mut lines: Vec<String> = Vec::new();
    if !unanswered.is_empty() {
        lines.push(format!("Replacing {}", name_some("Machine", &unanswered)));
    }
    if !answered.is_empty() {
        lines.push(ConditionState::all_objects(Reasons::READY, "Machine", answered).message);
    }
    if lines.is_empty() {
        ConditionState::no("NotRemediating")
    } else {
        ConditionState::yes(condition::REMEDIATING).with_message(lines.join("\n"))
    }
}

/// The version that a Machine's kubelet reports, as a count of one.
pub fn running_version(machine: &Machine) -> Option<VersionCount> {
    let version = machine.status.node_info.as_ref()?.kubelet_version.clone();
    Some(VersionCount { version, replicas: Some(1) })
}

/// Adds up the counts of each version. The oldest version comes first.
pub fn sum_versions(counts: impl IntoIterator<Item = VersionCount>) -> Vec<VersionCount> {
    const MAX_VERSIONS: usize = 32;
    let mut sums: BTreeMap<(Option<semver::Version>, String), i32> = BTreeMap::new();
    for VersionCount { version, replicas } in counts {
        if (1..=256).contains(&version.len()) {
            let sum = sums.entry((version.trim_start_matches('v').parse().ok(), version)).or_default();
            *sum = sum.saturating_add(replicas.unwrap_or_default());
        }
    }
    let counts = sums.into_iter().take(MAX_VERSIONS);
    counts.map(|((_, version), sum)| VersionCount { version, replicas: (sum > 0).then_some(sum) }).collect()
}

/// The type and state of each readiness or availability gate's condition. A condition with negative polarity is
/// negated, so that True is always good. `outputs` are the conditions that the caller computes from the result. A gate
/// on one of those would depend on itself, and is left out.
pub fn gates<'a>(
    gates: &'a [Gate],
    conditions: &capstan_api::conditions::Conditions,
    outputs: &[&str],
) -> Vec<(&'a str, ConditionState)> {
    let gates = gates.iter().filter(|gate| !outputs.contains(&gate.condition_type.as_str()));
    gates
        .map(|gate| {
            let state = conditions.state(&gate.condition_type);
            let is_negative = gate.polarity == Some(Polarity::Negative);
            (gate.condition_type.as_str(), if is_negative { state.negated() } else { state })
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn unhealthy(name: &str, reason: &str, message: &str) -> Machine {
        let mut machine = Machine::default();
        machine.metadata.name = Some(name.to_owned());
        let conditions = [condition::HEALTH_CHECK_SUCCEEDED, condition::OWNER_REMEDIATED].map(|r#type| {
            let time = "2026-01-01T00:00:00Z";
            json!({"type": r#type, "status": "False", "reason": reason, "message": message, "lastTransitionTime": time})
        });
        machine.status.conditions = serde_json::from_value(json!(conditions)).unwrap();
        machine
    }

    #[test]
    fn a_machine_that_its_owner_has_answered_for_is_reported_in_the_owners_words() {
        let waiting = unhealthy("a", "WaitingForRemediation", "Waiting for its owner to replace it");
        let refused = unhealthy("b", "WaitingForRemediation", "It would lose quorum");
        assert_eq!(remediating(&[&waiting]).message, "Replacing Machine a");
        assert_eq!(remediating(&[&refused]).message, "* Machine b: It would lose quorum");
        let both = remediating(&[&waiting, &refused]);
        assert!(both.is_true());
        assert_eq!(both.message, "Replacing Machine a\n* Machine b: It would lose quorum");
    }
}
