//! Digests of parts of an object, by which a reader of one part sleeps through changes to the rest.

use serde_json::Value;

use super::wake::digest;
use crate::api::names::{TAKEN_UP, annotation, condition, label};
use crate::api::{Cluster, Machine, MachineDeployment, MachineHealthCheck, MachineSet, Resource};

/// Of all that an apply can declare.
pub(super) fn content(object: &Value) -> u64 {
    let names = ["uid", "generation", "labels", "annotations", "ownerReferences", "finalizers"];
    digest(&names.map(|name| &object["metadata"][name]))
}

/// See `View::outline`.
pub(super) fn outline(object: &Value) -> u64 {
    let (metadata, spec, status) = (&object["metadata"], &object["spec"], &object["status"]);
    if [MachineDeployment::KIND.name, MachineSet::KIND.name].iter().any(|kind| object["kind"] == **kind) {
        return digest(&(
            ["uid", "deletionTimestamp", "ownerReferences"].map(|name| &metadata[name]),
            [annotation::REVISION, annotation::ROLLOUT_AFTER].map(|name| &metadata["annotations"][name]),
            ["template", "rollout", "remediation", "paused"].map(|name| &spec[name]),
        ));
    }
    let said = |r#type: &str, field: &str| find_condition(status, r#type).map(|found| &found[field]);
    digest(&(
        ["uid", "generation", "deletionTimestamp", "labels", "annotations", "finalizers"]
            .map(|name| &metadata[name]),
        ["initialization", "failureDomains"].map(|name| &status[name]),
        [condition::CONTROL_PLANE_INITIALIZED, condition::TAKE_OVER_HELD]
            .map(|r#type| said(r#type, "status")),
        said(condition::DELETING, "message").is_some_and(|message| message == TAKEN_UP),
    ))
}

/// Of what a topology is built from, which leaves out the progress of a rollout. `None` for a kind that it reads whole.
pub(super) fn gist(object: &Value) -> Option<u64> {
    let (kind, metadata, status) = (object["kind"].as_str()?, &object["metadata"], &object["status"]);
    if kind == Machine::KIND.name {
        let is_member = metadata["labels"][label::CONTROL_PLANE].is_string() && !status["nodeRef"].is_null();
        Some(digest(&(&metadata["labels"], &object["spec"]["version"], is_member)))
    } else if kind == MachineSet::KIND.name {
        Some(digest(&(outline(object), &metadata["finalizers"])))
    } else if kind == MachineDeployment::KIND.name || kind == MachineHealthCheck::KIND.name {
        Some(content(object))
    } else if kind == Cluster::KIND.name {
        let conditions =
            [condition::TOPOLOGY_RECONCILED, condition::TAKE_OVER_HELD].map(|it| find_condition(status, it));
        let old = find_condition(&status["deprecated"]["v1beta1"], condition::TOPOLOGY_RECONCILED);
        let plans = ["controlPlane", "workers"].map(|name| &status[name]["upgradePlan"]);
        Some(digest(&(content(object), outline(object), conditions, old, plans)))
    } else {
        None
    }
}

fn find_condition<'a>(status: &'a Value, r#type: &str) -> Option<&'a Value> {
    status["conditions"].as_array()?.iter().find(|found| found["type"] == r#type)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_gist_follows_what_a_topology_reads_and_no_counter() {
        let reconciled = json!([{"type": condition::TOPOLOGY_RECONCILED}]);
        for (kind, change, is_gist) in [
            ("Cluster", json!({"status": {"workers": {"replicas": 1}}}), false),
            ("Cluster", json!({"status": {"conditions": reconciled}}), true),
            ("Cluster", json!({"status": {"initialization": {"controlPlaneInitialized": true}}}), true),
            ("MachineDeployment", json!({"status": {"replicas": 1}}), false),
            ("MachineDeployment", json!({"metadata": {"generation": 2}}), true),
            ("MachineSet", json!({"spec": {"replicas": 1}}), false),
            ("MachineSet", json!({"metadata": {"deletionTimestamp": "now"}}), true),
            ("Machine", json!({"status": {"phase": "Running"}}), false),
            ("Machine", json!({"status": {"nodeRef": {"name": "a"}}}), true),
            ("Machine", json!({"spec": {"version": "v1.34.3"}}), true),
        ] {
            let mut object = json!({"kind": kind, "metadata": {"labels": {label::CONTROL_PLANE: ""}}});
            let before = gist(&object);
            json_patch::merge(&mut object, &change);
            assert_eq!(gist(&object) != before, is_gist, "{kind} {change}");
        }
    }
}
