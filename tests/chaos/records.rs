//! What a namespace's audit events and objects must show.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::label;
use serde_json::Value;

use super::judge::Judge;
use crate::support::{Test, audit};

/// Their deletion ends a host or a cluster, so it must be the manager's own, in its order.
const DELETED_IN_ORDER: [&str; 10] = [
    "kubeadmcontrolplanes",
    "machinepools",
    "inframachinepools",
    "machinedeployments",
    "machinesets",
    "machines",
    "inframachines",
    "hostedcontrolplanes",
    "infraclusters",
    "clusters",
];
const GARBAGE_COLLECTOR: &str = "system:serviceaccount:kube-system:generic-garbage-collector";
/// The ends of the names of a cluster's Secrets that cannot be made again.
const KEYS: [&str; 4] = ["ca", "etcd", "sa", "proxy"];
const OF_A_CLUSTER: [&str; 17] = [
    "KubeadmControlPlane",
    "MachinePool",
    "InfraMachinePool",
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
        // In a foreground deletion, a ClusterRecord can be collected before the manager has heard of its Cluster's deletion.
        let may_come_again = ["events", "clusterrecords"].contains(&resource.as_str());
        if code == 201 && !may_come_again && !created.insert(object.clone()) {
            breaches.push(format!("{object} was created twice"));
        }
        let is_collected = event["verb"] == "delete" && event["user"]["username"] == GARBAGE_COLLECTOR;
        if is_collected && code == 200 && DELETED_IN_ORDER.contains(&resource.as_str()) {
            breaches.push(format!("{object} was orphaned, and left to the garbage collector"));
        }
    }
    breaches.extend(keys_deleted_early(events));
    breaches
}

/// A cluster lives until it is being deleted and has no Machine left. A write to a Machine that succeeds shows that the
/// Machine still existed when the write was sent.
fn keys_deleted_early(events: &[Value]) -> impl Iterator<Item = String> {
    let succeeded = |verb: &'static str, resource: &'static str| {
        events.iter().filter(move |event| {
            event["verb"] == verb
                && event["objectRef"]["resource"] == resource
                && event["responseStatus"]["code"] == 200
        })
    };
    succeeded("delete", "secrets").filter_map(move |deletion| {
        let secret = deletion["objectRef"]["name"].as_str()?;
        let (cluster, _) = secret.split_once('-').filter(|(_, purpose)| KEYS.contains(purpose))?;
        let is_later =
            |write: &Value| write["requestReceivedTimestamp"].as_str() > deletion["stageTimestamp"].as_str();
        let is_its = |write: &&Value| {
            write["objectRef"]["name"].as_str().is_some_and(|name| name.starts_with(cluster))
        };
        let has_lived_on = succeeded("delete", "clusters").filter(is_its).all(is_later)
            || succeeded("patch", "machines").filter(is_its).any(is_later);
        has_lived_on.then(|| format!("Secret {secret} was deleted while its Cluster lived"))
    })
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

/// The census of the two clusters at rest, once they have all that the judge has allowed.
pub fn expected(judge: &Judge, has_pool_health_check: bool) -> BTreeMap<&'static str, usize> {
    let [scripted, kubeadm] = judge.clusters.each_ref().map(|cluster| cluster.workers.replicas());
    let members: usize = judge.clusters.iter().map(|cluster| cluster.control_plane.replicas).sum();
    let (pool_hosts, control_planes) = (judge.clusters[0].pool.replicas, members.min(2));
    let pools = pool_hosts.min(1);
    let counts = OF_A_CLUSTER.map(|kind| {
        let count = match kind {
            "Machine" | "InfraMachine" => scripted + kubeadm + members + pool_hosts,
            "BootstrapConfig" => scripted + pools,
            "KubeadmConfig" => kubeadm + members,
            "BootstrapConfigTemplate" | "KubeadmConfigTemplate" => 1,
            "KubeadmControlPlane" => control_planes,
            "HostedControlPlane" => 2 - control_planes,
            "InfraMachineTemplate" => 2 + control_planes,
            "MachineHealthCheck" => 2 + control_planes + usize::from(has_pool_health_check),
            "MachinePool" | "InfraMachinePool" => pools,
            // Bootstrap data, each cluster's CA and kubeconfig, and kubeadm's three other keys.
            "Secret" => kubeadm + members + 4 + 3 * control_planes,
            _ => 2,
        };
        (kind, count)
    });
    counts.into_iter().filter(|(_, count)| *count > 0).collect()
}

/// The revisions that the Machines outside the pool are at: the size of each host, or else what its file says.
pub fn revisions(test: &Test, updates_in_place: bool) -> BTreeSet<String> {
    if !updates_in_place {
        return test
            .list("InfraMachine")
            .iter()
            .filter_map(|host| Some(host["spec"].get("size")?.to_string()))
            .collect();
    }
    let configs = [test.list("BootstrapConfig"), test.list("KubeadmConfig")].concat();
    let files = configs.iter().flat_map(|config| config["spec"]["files"].as_array().into_iter().flatten());
    files
        .filter(|file| file["path"] == "/etc/revision")
        .map(|file| file["content"].as_str().unwrap().to_owned())
        .collect()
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
        event(GARBAGE_COLLECTOR, "delete", "machines", 404),
        event(GARBAGE_COLLECTOR, "delete", "secrets", 200),
    ];
    assert_eq!(breaches(&harmless), [""; 0]);
    for (last, breach) in [
        (event("capstan", "patch", "machines", 201), "machines a was created twice"),
        (
            event(GARBAGE_COLLECTOR, "delete", "inframachines", 200),
            "inframachines a was orphaned, and left to the garbage collector",
        ),
    ] {
        assert_eq!(breaches(&[&harmless[..], &[last]].concat()), [breach]);
    }
}

#[test]
fn the_records_show_a_key_that_went_before_its_cluster() {
    let event = |verb: &str, resource: &str, name: &str, second: u32| {
        serde_json::json!({
            "verb": verb, "requestURI": "/", "objectRef": {"resource": resource, "name": name}, "responseStatus": {"code": 200},
            "requestReceivedTimestamp": format!("0{second}"), "stageTimestamp": format!("0{}", second + 2),
        })
    };
    let (key, cluster) =
        (event("delete", "secrets", "a-ca", 3), |second| event("delete", "clusters", "a", second));
    let machine = |name, second| event("patch", "machines", name, second);
    for (others, is_breach) in [
        (vec![], true),
        (vec![cluster(6)], true),
        (vec![cluster(0), machine("a-1", 6)], true),
        (vec![cluster(0), machine("a-1", 4), machine("b-1", 6)], false),
    ] {
        let expected = Vec::from_iter(is_breach.then_some("Secret a-ca was deleted while its Cluster lived"));
        assert_eq!(breaches(&[vec![key.clone()], others].concat()), expected);
    }
}
