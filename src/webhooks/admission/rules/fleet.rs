//! Validates FleetPolicies, RolloutPlans and EtcdSnapshotPolicies, with the code with which the controllers read them.

use capstan_api::fleet::{EtcdSnapshotPolicySpec, FleetPolicy, RolloutPlanSpec};
use capstan_fleet::{policy, snapshots, waves};
use serde::Deserialize;

use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn validate_policy(object: &Field, findings: &mut Findings) {
    for selector in ["spec.namespaceSelector", "spec.clusterSelector"] {
        metadata::validate_whole_selector(&object.at(selector), findings);
    }
    match FleetPolicy::deserialize(object.value) {
        Ok(given) => findings.add_problems(policy::problems(&given)),
        Err(_) => refuse_undecodable(object, findings),
    }
}

pub(super) fn validate_plan(object: &Field, findings: &mut Findings) {
    for wave in object.at("spec.waves").items() {
        metadata::validate_whole_selector(&wave.at("clusterSelector"), findings);
    }
    match RolloutPlanSpec::deserialize(object.at("spec").value) {
        Ok(given) => findings.add_problems(waves::problems(&given)),
        Err(_) => refuse_undecodable(object, findings),
    }
}

pub(super) fn validate_snapshot_policy(object: &Field, findings: &mut Findings) {
    metadata::validate_whole_selector(&object.at("spec.clusterSelector"), findings);
    match EtcdSnapshotPolicySpec::deserialize(object.at("spec").value) {
        Ok(given) => findings.add_problems(snapshots::parse(&given).err().unwrap_or_default()),
        Err(_) => refuse_undecodable(object, findings),
    }
}

fn refuse_undecodable(object: &Field, findings: &mut Findings) {
    findings.forbidden(&object.at("spec"), "holds a number that is out of range: use a smaller one");
}
