//! What a namespace's audit events and objects must show.

use std::collections::{BTreeMap, BTreeSet};

use capstan::api::names::label;
use serde_json::Value;

use crate::support::{Test, audit};

/// Their deletion ends a host or a cluster, so it must be the manager's own, in its order.
const DELETED_IN_ORDER: [&str; 7] = [
    "machinedeployments",
    "machinesets",
    "machines",
    "inframachines",
    "hostedcontrolplanes",
    "infraclusters",
    "clusters",
];
const OF_A_CLUSTER: [&str; 14] = [
    "Cluster",
    "MachineDeployment",
    "MachineSet",
    "MachineHealthCheck",
    "Machine",
    "InfraCluster",
    "HostedControlPlane",
    "InfraMachine",
    "InfraMachineTemplate",
    "BootstrapConfig",
    "BootstrapConfigTemplate",
    "KubeadmConfig",
    "KubeadmConfigTemplate",
    "Secret",
];

pub fn breaches(events: &[Value]) -> Vec<String> {
    let (mut breaches, mut created) = (Vec::new(), BTreeSet::new());
    for event in events.iter().filter(|event| !audit::is_dry_run(event)) {
        let (resource, code) = (audit::resource(event), &event["responseStatus"]["code"]);
        let object = format!("{resource} {}", event["objectRef"]["name"].as_str().unwrap_or_default());
        if code == 201 && resource != "events" && !created.insert(object.clone()) {
            breaches.push(format!("{object} was created twice"));
        }
        let is_collected =
            event["verb"] == "delete" && event["user"]["username"] == "kube-controller-manager";
        if is_collected && code == 200 && DELETED_IN_ORDER.contains(&resource.as_str()) {
            breaches.push(format!("{object} was orphaned, and left to the garbage collector"));
        }
    }
    breaches
}

/// How many objects of each kind belong to a cluster. Kinds that have none are left out.
pub fn census(test: &Test) -> BTreeMap<&'static str, usize> {
    let is_of_a_cluster = |object: &&Value| {
        object["metadata"]["labels"][label::CLUSTER_NAME].is_string()
            || !object["kind"].to_string().contains("Template")
    };
    let counts = OF_A_CLUSTER.map(|kind| (kind, test.list(kind).iter().filter(is_of_a_cluster).count()));
    counts.into_iter().filter(|(_, count)| *count > 0).collect()
}

/// The census of the two clusters at rest, with these numbers of workers.
pub fn expected(scripted: usize, kubeadm: usize) -> BTreeMap<&'static str, usize> {
    BTreeMap::from(OF_A_CLUSTER.map(|kind| {
        let count = match kind {
            "Machine" | "InfraMachine" => scripted + kubeadm,
            "BootstrapConfig" => scripted,
            "KubeadmConfig" => kubeadm,
            "BootstrapConfigTemplate" | "KubeadmConfigTemplate" => 1,
            // Bootstrap data, and each cluster's CA and kubeconfig.
            "Secret" => kubeadm + 4,
            _ => 2,
        };
        (kind, count)
    }))
}
