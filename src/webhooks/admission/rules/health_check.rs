//! Defaults and validates a MachineHealthCheck, and the health check settings in a class or a topology.

use capstan_api::LabelSelector;
use capstan_api::health_check::{HealthChecks, RemediationTrigger};
use capstan_api::names::label;
use serde::Deserialize;

use super::machine;
use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

const MIN_NODE_STARTUP_SECONDS: i64 = 30;
/// The Node conditions that a kubelet or a cloud provider sets. Other programs can give their conditions any status.
const NODE_CONDITIONS: [&str; 5] =
    ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];
const STATUSES: [&str; 3] = ["True", "False", "Unknown"];

pub(super) fn default(check: &Field, _stored: &Field, defaults: &mut Defaults) {
    machine::default_cluster_label(check, defaults);
    let startup = check.at("spec.checks.nodeStartupTimeoutSeconds");
    if !startup.is_set() {
        defaults.set(&startup, HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
    }
}

pub(super) fn validate(check: &Field, findings: &mut Findings) {
    let (cluster, selector) = (check.at("spec.clusterName"), check.at("spec.selector"));
    metadata::validate_cluster_name(&cluster, findings);
    metadata::validate_whole_selector(&selector, findings);
    if LabelSelector::deserialize(selector.value).is_ok_and(|read| read.is_empty()) {
        let remedy =
            format!("to check all of a Cluster's Machines, select the label {}", label::CLUSTER_NAME);
        findings.required(&selector, format!("must not be empty: {remedy}"));
    }
    let selected = selector.at("matchLabels").key(label::CLUSTER_NAME);
    if selected.is_set() && selected.value != cluster.value {
        findings.invalid(&selected, "differs from spec.clusterName: make them the same");
    }
    // The settings of a topology's check were validated when its class or Cluster was stored. Refusing the check that
    // is built from them would block the topology.
    let is_from_topology = check.at("metadata.labels").key(label::TOPOLOGY_OWNED).is_set();
    if is_from_topology {
        validate_thresholds(&check.at("spec"), findings);
    } else {
        validate_settings(&check.at("spec"), findings);
    }
}

/// `parent` has the fields `checks` and `remediation`.
pub(super) fn validate_settings(parent: &Field, findings: &mut Findings) {
    validate_thresholds(parent, findings);
    for condition in parent.at("checks.unhealthyNodeConditions").items() {
        validate_node_condition(&condition, findings);
    }
}

fn validate_thresholds(parent: &Field, findings: &mut Findings) {
    let startup = parent.at("checks.nodeStartupTimeoutSeconds");
    if startup.integer().is_some_and(|seconds| (1..MIN_NODE_STARTUP_SECONDS).contains(&seconds)) {
        findings.invalid(&startup, format!("must be at least {MIN_NODE_STARTUP_SECONDS}, or 0 for no limit"));
    }
    let trigger = parent.at("remediation.triggerIf");
    if let Ok(Err((field, problem))) =
        RemediationTrigger::deserialize(trigger.value).map(|read| read.bounds(0))
    {
        findings.invalid(&trigger.at(field), problem);
    }
}

/// Types and statuses are compared exactly, so a check that misspells one would never find anything.
fn validate_node_condition(condition: &Field, findings: &mut Findings) {
    let (type_field, status_field) = (condition.at("type"), condition.at("status"));
    let (Some(r#type), Some(status)) = (type_field.text(), status_field.text()) else { return };
    let standard = NODE_CONDITIONS.into_iter().find(|known| known.eq_ignore_ascii_case(r#type));
    if let Some(known) = standard.filter(|known| *known != r#type) {
        findings.warn(&type_field, format!("matches no condition of the kubelet's: write {known}"));
    }
    let remedy = "write \"True\", \"False\" or \"Unknown\"";
    let is_standard_type = standard == Some(r#type);
    let is_standard_status = STATUSES.contains(&status);
    let healthy_status = if r#type == "Ready" { "True" } else { "False" };
    if is_standard_type && !is_standard_status {
        findings.invalid(&status_field, format!("is not a status that {type} can have: {remedy}"));
    } else if !is_standard_status {
        findings.warn(&status_field, format!("is not a usual status, and may never match: {remedy}"));
    } else if is_standard_type && status == healthy_status {
        findings
            .warn(&status_field, "is the status of a healthy Node, so healthy Machines would be remediated");
    }
}
