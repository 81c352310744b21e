//! The indexes of Cluster API's kinds, and which changes to their objects trigger a reconcile.

use std::collections::BTreeSet;

use capstan_meta::fingerprint::{self, digest};
use serde_json::Value;

use crate::large_topology::without_large_topology;
use crate::names::{TAKE_OVER_MARK, annotation, condition, label};
use crate::{Caching, Index, Key};

pub(crate) const CLUSTER: Caching = Caching {
    trim: without_large_topology,
    indexes: cluster_indexes,
    spec_fingerprint: cluster_spec,
    topology_fingerprint: Some(cluster_topology),
    ..Caching::WHOLE
};

pub(crate) const MACHINE: Caching = Caching {
    indexes: machine_indexes,
    indexed_spec_fields: &["providerID"],
    topology_fingerprint: Some(machine_topology),
    ..Caching::WHOLE
};

pub(crate) const MACHINE_SET: Caching = Caching {
    indexes: set_indexes,
    spec_fingerprint: machine_template,
    topology_fingerprint: Some(|set| digest(&(machine_template(set), &set["metadata"]["finalizers"]))),
    ..Caching::WHOLE
};

pub(crate) const MACHINE_DEPLOYMENT: Caching = Caching {
    spec_fingerprint: machine_template,
    topology_fingerprint: Some(fingerprint::of_applied_fields),
    ..Caching::WHOLE
};

pub(crate) const HEALTH_CHECK: Caching = Caching {
    indexes: health_check_indexes,
    topology_fingerprint: Some(fingerprint::of_applied_fields),
    ..Caching::WHOLE
};

pub(crate) const ROLLOUT_PLAN: Caching = Caching {
    indexes: Index::by_namespace,
    spec_fingerprint: rollout_plan,
    topology_fingerprint: Some(rollout_plan),
    ..Caching::WHOLE
};

pub(crate) const CLUSTER_RECORD: Caching = Caching {
    indexes: |key, record| Vec::from_iter(class_index(key, &record["spec"]["admission"]["topology"])),
    topology_fingerprint: Some(|record| {
        digest(&(&record["metadata"]["ownerReferences"], &record["spec"]["admission"]))
    }),
    ..Caching::WHOLE
};

pub(crate) const CLASS_REVISION: Caching = Caching {
    indexes: |key, _| {
        Vec::from_iter(key.name.rsplit_once('-').map(|(prefix, _)| revisions_named(key.sibling(prefix))))
    },
    ..Caching::WHOLE
};

pub(crate) const BY_NAMESPACE: Caching = Caching { indexes: Index::by_namespace, ..Caching::WHOLE };

/// The index of the Machines in `label`'s namespace whose set-name label equals `label`'s name.
pub fn machines_with_set_label(label: Key) -> Index {
    Index::new("setName", label)
}

/// The index of a cluster's Machines, or of its MachineSets, that have no controller.
pub fn orphans(cluster: Key) -> Index {
    Index::new("orphaned", cluster)
}

/// The index of a cluster's MachineSets that have `name` as that of their controller, as their deployment-name label, or
/// as their own name up to its last hyphen.
pub fn sets_named_after(cluster: &Key, name: &str) -> Index {
    Index::new("deployment", cluster.sibling(format!("{}/{name}", cluster.name)))
}

/// The index of the Machines of one MachineDeployment in a cluster's topology, and of the health checks that select
/// only those. The checks that may select any Machine have an empty `group`.
pub fn of_topology_group(cluster: &Key, group: &str) -> Index {
    Index::new("topologyGroup", cluster.sibling(format!("{}/{group}", cluster.name)))
}

/// The index of a cluster's Machines that have the control-plane label.
pub fn control_plane_machines(cluster: Key) -> Index {
    Index::new("controlPlane", cluster)
}

/// The index of the Clusters that use a ClusterClass, and of the ClusterRecords that have an admission for it.
pub fn of_class(class: Key) -> Index {
    Index::new("class", class)
}

/// The index of the ClassRevisions that have `prefix` as their name up to its last hyphen.
pub fn revisions_named(prefix: Key) -> Index {
    Index::new("revisions", prefix)
}

fn class_index(key: &Key, topology: &Value) -> Option<Index> {
    let reference = &topology["classRef"];
    let namespace = Index::text(&reference["namespace"]).unwrap_or(&key.namespace);
    Some(of_class(Key::new(namespace, Index::text(&reference["name"])?)))
}

fn cluster_indexes(key: &Key, cluster: &Value) -> Vec<Index> {
    let mut indexes = Index::by_namespace(key, cluster);
    indexes.extend(class_index(key, &cluster["spec"]["topology"]));
    indexes
}

/// Covers what a RolloutPlan's Clusters read of it. Its counters are left out, so that progress in one Cluster triggers no
/// other.
fn rollout_plan(plan: &Value) -> u64 {
    let status = &plan["status"];
    let blockers =
        Vec::from_iter(status["waves"].as_array().into_iter().flatten().map(|wave| &wave["blockers"]));
    digest(&(fingerprint::of_spec(plan), &status["revision"], status["settling"].is_null(), blockers))
}

fn machine_indexes(key: &Key, machine: &Value) -> Vec<Index> {
    let metadata = &machine["metadata"];
    let mut indexes = Index::by_provider_id(key, machine);
    if let Some(set) = Index::text(&metadata["labels"][label::SET_NAME]) {
        indexes.push(machines_with_set_label(key.sibling(set)));
    }
    let Some(cluster) = Index::cluster_of(key, machine) else { return indexes };
    if controller_of(machine).is_none() {
        indexes.push(orphans(cluster.clone()));
    }
    if let Some(group) = Index::text(&metadata["labels"][label::TOPOLOGY_DEPLOYMENT]) {
        indexes.push(of_topology_group(&cluster, group));
    }
    if metadata["labels"][label::CONTROL_PLANE].is_string() {
        indexes.push(control_plane_machines(cluster));
    }
    indexes
}

fn set_indexes(key: &Key, set: &Value) -> Vec<Index> {
    let Some(cluster) = Index::cluster_of(key, set) else { return Vec::new() };
    let controller = controller_of(set);
    let names = [
        controller.and_then(|owner| Index::text(&owner["name"])),
        Index::text(&set["metadata"]["labels"][label::DEPLOYMENT_NAME]),
        key.name.rsplit_once('-').map(|(prefix, _)| prefix),
    ];
    let names: BTreeSet<&str> = names.into_iter().flatten().collect();
    let mut indexes = Vec::from_iter(names.into_iter().map(|name| sets_named_after(&cluster, name)));
    indexes.extend(controller.is_none().then(|| orphans(cluster)));
    indexes
}

fn health_check_indexes(key: &Key, check: &Value) -> Vec<Index> {
    let group = Index::text(&check["spec"]["selector"]["matchLabels"][label::TOPOLOGY_DEPLOYMENT]);
    Vec::from_iter(
        Index::cluster_of(key, check).map(|cluster| of_topology_group(&cluster, group.unwrap_or_default())),
    )
}

fn controller_of(object: &Value) -> Option<&Value> {
    object["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["controller"] == true)
}

/// Covers a Cluster's spec and metadata, its initialization, its failure domains and its take-over hold, and since when
/// its infrastructure has been ready.
fn cluster_spec(cluster: &Value) -> u64 {
    let status = &cluster["status"];
    let transition = |r#type: &str| {
        let condition = find_condition(status, r#type);
        (&condition["status"], &condition["lastTransitionTime"])
    };
    digest(&(
        fingerprint::of_spec(cluster),
        &status["initialization"],
        &status["failureDomains"],
        transition(condition::INFRASTRUCTURE_READY),
        transition(condition::CONTROL_PLANE_INITIALIZED),
        &find_condition(status, condition::TAKE_OVER_HELD)["status"],
        find_condition(status, condition::DELETING)["message"] == TAKE_OVER_MARK,
    ))
}

/// Covers what [`cluster_spec`] does, the applied fields, and the parts of the status that the topology controller
/// reads or writes. The progress of a rollout is left out.
fn cluster_topology(cluster: &Value) -> u64 {
    let status = &cluster["status"];
    digest(&(
        fingerprint::of_applied_fields(cluster),
        cluster_spec(cluster),
        find_condition(status, condition::TOPOLOGY_RECONCILED),
        find_condition(status, condition::TAKE_OVER_HELD),
        find_condition(&status["deprecated"]["v1beta1"], condition::TOPOLOGY_RECONCILED),
        &status["controlPlane"]["upgradePlan"],
        &status["workers"]["upgradePlan"],
    ))
}

/// Covers what Machines need to know of their MachineSet or MachineDeployment: its template, its rollout and
/// remediation settings, its revision, its owners and its deletion. Its replica count is left out.
fn machine_template(group: &Value) -> u64 {
    digest(&(
        fingerprint::of_metadata(group, &["uid", "deletionTimestamp", "ownerReferences"]),
        [annotation::REVISION, annotation::ROLLOUT_AFTER, annotation::CERTIFICATES]
            .map(|key| &group["metadata"]["annotations"][key]),
        ["template", "rollout", "remediation", "paused"].map(|field| &group["spec"][field]),
    ))
}

/// Covers a Machine's labels, its version, whether it is being updated in place, and whether it is a control-plane Machine
/// with a Node.
fn machine_topology(machine: &Value) -> u64 {
    let labels = &machine["metadata"]["labels"];
    let has_joined_control_plane =
        labels[label::CONTROL_PLANE].is_string() && !machine["status"]["nodeRef"].is_null();
    let update = [annotation::UPDATE_IN_PROGRESS, annotation::PENDING_HOOKS]
        .map(|key| &machine["metadata"]["annotations"][key]);
    digest(&(labels, &machine["spec"]["version"], update, has_joined_control_plane))
}

/// Null if the status has no such condition.
fn find_condition<'a>(status: &'a Value, r#type: &str) -> &'a Value {
    let mut conditions = status["conditions"].as_array().into_iter().flatten();
    conditions.find(|found| found["type"] == r#type).unwrap_or(&Value::Null)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_topology_fingerprint_covers_what_a_topology_reads_and_no_counter() {
        let reconciled = json!([{"type": condition::TOPOLOGY_RECONCILED}]);
        for (caching, change, is_covered) in [
            (CLUSTER, json!({"status": {"workers": {"replicas": 1}}}), false),
            (CLUSTER, json!({"status": {"conditions": reconciled}}), true),
            (CLUSTER, json!({"status": {"initialization": {"controlPlaneInitialized": true}}}), true),
            (MACHINE_DEPLOYMENT, json!({"status": {"replicas": 1}}), false),
            (MACHINE_DEPLOYMENT, json!({"metadata": {"generation": 2}}), true),
            (MACHINE_SET, json!({"spec": {"replicas": 1}}), false),
            (MACHINE_SET, json!({"metadata": {"deletionTimestamp": "now"}}), true),
            (MACHINE, json!({"status": {"phase": "Running"}}), false),
            (MACHINE, json!({"status": {"nodeRef": {"name": "a"}}}), true),
            (MACHINE, json!({"spec": {"version": "v1.34.3"}}), true),
        ] {
            let fingerprint = caching.topology_fingerprint.unwrap();
            let mut object = json!({"metadata": {"labels": {label::CONTROL_PLANE: ""}}});
            let before = fingerprint(&object);
            json_patch::merge(&mut object, &change);
            assert_eq!(fingerprint(&object) != before, is_covered, "{change}");
        }
    }

    #[test]
    fn only_a_labelled_machine_is_indexed_as_part_of_the_control_plane() {
        let (key, index) = (Key::new("a", "b"), control_plane_machines(Key::new("a", "demo")));
        for (labels, expected) in [(json!({label::CONTROL_PLANE: ""}), true), (json!({}), false)] {
            let machine = json!({"metadata": {"labels": labels}, "spec": {"clusterName": "demo"}});
            assert_eq!(machine_indexes(&key, &machine).contains(&index), expected, "{machine}");
        }
    }
}
