//! What a namespace's audit events and objects must show.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::label;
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

#[test]
fn the_records_show_a_second_creation_and_an_orphan() {
    let event = |user: &str, verb: &str, resource: &str, code: u16| {
        serde_json::json!({
            "verb": verb, "requestURI": "/", "user": {"username": user},
            "objectRef": {"resource": resource, "name": "a"}, "responseStatus": {"code": code},
        })
    };
    let harmless = [
        event("capstan", "create", "machines", 201),
        event("capstan", "create", "machines", 409),
        event("capstan", "create", "inframachines", 201),
        event("capstan", "delete", "machines", 200),
        event("kube-controller-manager", "delete", "machines", 404),
        event("kube-controller-manager", "delete", "secrets", 200),
    ];
    assert_eq!(breaches(&harmless), [""; 0]);
    for (last, breach) in [
        (event("capstan", "patch", "machines", 201), "machines a was created twice"),
        (
            event("kube-controller-manager", "delete", "inframachines", 200),
            "inframachines a was orphaned, and left to the garbage collector",
        ),
    ] {
        assert_eq!(breaches(&[&harmless[..], &[last]].concat()), [breach]);
    }
}
