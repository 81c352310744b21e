//! Validates the control plane and worker settings that both a ClusterClass and a Cluster's topology can have.

use std::collections::HashSet;

use capstan_api::{IntOrPercent, IntOrString, MachineDeploymentSpec};
use serde::Deserialize;
use serde_json::json;

use super::health_check;
use super::machine::{self, NodeRole};
use crate::admission::field::{Field, clipped, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) const WORKER_LISTS: [&str; 2] = ["workers.machineDeployments", "workers.machinePools"];

/// `parent` is a class's spec or a topology. `identity` is the field that must be unique in each list of workers.
pub(super) fn validate(parent: &Field, identity: &'static str, findings: &mut Findings) {
    validate_machine_settings(&parent.at("controlPlane"), NodeRole::ControlPlane, findings);
    for list in WORKER_LISTS {
        validate_unique(&parent.at(list), identity, findings);
        for workers in parent.at(list).items() {
            validate_machine_settings(&workers, NodeRole::Worker, findings);
            validate_rollout_limits(&workers, findings);
        }
    }
}

pub(super) fn validate_unique(list: &Field, identity: &'static str, findings: &mut Findings) {
    let mut seen = HashSet::new();
    for field in list.items().map(|item| item.at(identity)) {
        if let Some(name) = field.text().filter(|name| !seen.insert(*name)) {
            findings.invalid(&field, format!("{} is used twice: choose another name", quoted(name)));
        }
    }
}

/// Whether the settings define a health check, as opposed to only setting `enabled`.
pub(super) fn defines_health_check(settings: &Field) -> bool {
    ["checks", "remediation"].iter().any(|name| settings.at("healthCheck").at(name).is_set())
}

fn validate_machine_settings(settings: &Field, role: NodeRole, findings: &mut Findings) {
    metadata::validate(&settings.at("metadata"), findings);
    machine::validate_taints(&settings.at("taints"), role, findings);
    health_check::validate_settings(&settings.at("healthCheck"), findings);
}

/// Checks the rollout strategy and `maxInFlight` with the same code that checks the resulting MachineDeployment.
fn validate_rollout_limits(workers: &Field, findings: &mut Findings) {
    const OUT_OF_RANGE: &str = "holds a number that is out of range: use a smaller one";
    let strategy = workers.at("rollout.strategy");
    if strategy.is_set() {
        let spec = MachineDeploymentSpec::deserialize(json!({"rollout": {"strategy": strategy.value}}));
        match spec.map(|spec| spec.rolling_update_bounds()) {
            Ok(Ok(_)) => {}
            Ok(Err((path, problem))) => {
                findings.invalid(&workers.at(path.trim_start_matches("spec.")), clipped(&problem))
            }
            Err(_) => findings.invalid(&strategy, OUT_OF_RANGE),
        }
    }
    let in_flight = workers.at("healthCheck.remediation.maxInFlight");
    if in_flight.is_set() {
        let read = IntOrString::deserialize(in_flight.value).map_err(|_| OUT_OF_RANGE);
        if let Err(problem) = read.and_then(|share| IntOrPercent::parse(&share)) {
            findings.invalid(&in_flight, problem);
        }
    }
}
