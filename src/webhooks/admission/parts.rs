//! The settings of a control plane or of workers, which a class and a topology can both have.

use std::collections::HashSet;

use capstan_api::{IntOrPercent, IntOrString, MachineDeploymentSpec};
use serde::Deserialize;
use serde_json::json;

use super::field::{Field, clipped, quoted};
use super::findings::Findings;
use super::machine::{self, Role};
use super::{health_check, metadata};

pub(super) const WORKER_LISTS: [&str; 2] = ["workers.machineDeployments", "workers.machinePools"];

/// `parent` is a class's spec or a topology. `identity` is the field that tells its workers apart.
pub(super) fn validate(parent: &Field, identity: &'static str, found: &mut Findings) {
    validate_part(&parent.at("controlPlane"), Role::ControlPlane, found);
    for list in WORKER_LISTS {
        validate_unique(&parent.at(list), identity, found);
        for workers in parent.at(list).items() {
            validate_part(&workers, Role::Worker, found);
            validate_pace(&workers, found);
        }
    }
}

pub(super) fn validate_unique(list: &Field, identity: &'static str, found: &mut Findings) {
    let mut seen = HashSet::new();
    for field in list.items().map(|item| item.at(identity)) {
        if let Some(name) = field.text().filter(|name| !seen.insert(*name)) {
            found.invalid(&field, format!("{} is used twice: choose another name", quoted(name)));
        }
    }
}

/// Whether the part says what to check, and not only whether to.
pub(super) fn defines_health_check(part: &Field) -> bool {
    ["checks", "remediation"].iter().any(|name| part.at("healthCheck").at(name).is_set())
}

fn validate_part(part: &Field, role: Role, found: &mut Findings) {
    metadata::validate(&part.at("metadata"), found);
    machine::validate_taints(&part.at("taints"), role, found);
    health_check::validate_settings(&part.at("healthCheck"), found);
}

/// By the test that the MachineDeployment will have to pass.
fn validate_pace(workers: &Field, found: &mut Findings) {
    const OUT_OF_RANGE: &str = "holds a number that is out of range: use a smaller one";
    let strategy = workers.at("rollout.strategy");
    if strategy.is_set() {
        let spec = MachineDeploymentSpec::deserialize(json!({"rollout": {"strategy": strategy.value}}));
        match spec.map(|spec| spec.rolling_update_bounds()) {
            Ok(Ok(_)) => {}
            Ok(Err((path, problem))) => {
                found.invalid(&workers.at(path.trim_start_matches("spec.")), clipped(&problem))
            }
            Err(_) => found.invalid(&strategy, OUT_OF_RANGE),
        }
    }
    let in_flight = workers.at("healthCheck.remediation.maxInFlight");
    if in_flight.is_set() {
        let read = IntOrString::deserialize(in_flight.value).map_err(|_| OUT_OF_RANGE);
        if let Err(problem) = read.and_then(|share| IntOrPercent::parse(&share)) {
            found.invalid(&in_flight, problem);
        }
    }
}
