//! MachineHealthCheck.

use serde::Deserialize;

use super::defaults::Defaults;
use super::field::Field;
use super::findings::Findings;
use super::{machine, metadata};
use crate::api::LabelSelector;
use crate::api::health_check::{HealthChecks, RemediationTrigger};
use crate::api::names::label;

const MIN_NODE_STARTUP_SECONDS: i64 = 30;

pub(super) fn default(check: &Field, _stored: &Field, defaults: &mut Defaults) {
    machine::default_cluster_label(check, defaults);
    let startup = check.at("spec.checks.nodeStartupTimeoutSeconds");
    if !startup.is_set() {
        defaults.set(&startup, HealthChecks::DEFAULT_NODE_STARTUP_SECONDS);
    }
}

pub(super) fn validate(check: &Field, found: &mut Findings) {
    let (cluster, selector) = (check.at("spec.clusterName"), check.at("spec.selector"));
    metadata::validate_cluster_name(&cluster, found);
    metadata::validate_whole_selector(&selector, found);
    if LabelSelector::deserialize(selector.value).is_ok_and(|read| read.is_empty()) {
        let remedy =
            format!("to check all of a Cluster's Machines, select the label {}", label::CLUSTER_NAME);
        found.required(&selector, format!("must not be empty: {remedy}"));
    }
    let selected = selector.at("matchLabels").key(label::CLUSTER_NAME);
    if selected.is_set() && selected.value != cluster.value {
        found.invalid(&selected, "differs from spec.clusterName: make them the same");
    }
    validate_settings(&check.at("spec"), found);
}

/// `parent` has the fields `checks` and `remediation`.
pub(super) fn validate_settings(parent: &Field, found: &mut Findings) {
    let startup = parent.at("checks.nodeStartupTimeoutSeconds");
    if startup.integer().is_some_and(|seconds| (1..MIN_NODE_STARTUP_SECONDS).contains(&seconds)) {
        found.invalid(&startup, format!("must be at least {MIN_NODE_STARTUP_SECONDS}, or 0 for no limit"));
    }
    let trigger = parent.at("remediation.triggerIf");
    if let Ok(Err((field, problem))) =
        RemediationTrigger::deserialize(trigger.value).map(|read| read.bounds(0))
    {
        found.invalid(&trigger.at(field), problem);
    }
}
