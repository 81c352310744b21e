//! The Clusters in `fleet.yaml`, and their providers' part. The API server of `hosts` stands in for every workload
//! cluster, so that Nodes stay where they are when the Clusters move.

use std::collections::BTreeMap;

use capstan_api::names::{label, secret};
use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::site::Site;
use super::text;
use super::writes::Writes;
use crate::support::{Test, condition};

pub const NAMESPACE: &str = "fleet";
const VERSION: &str = "v1.34.3";

const KINDS: [&str; 17] = [
    "ClusterClass",
    "Cluster",
    "InfraCluster",
    "HostedControlPlane",
    "KubeadmControlPlane",
    "MachineDeployment",
    "MachineSet",
    "MachinePool",
    "MachineHealthCheck",
    "Machine",
    "InfraMachine",
    "InfraMachinePool",
    "InfraMachineTemplate",
    "KubeadmConfig",
    "KubeadmConfigTemplate",
    "Secret",
    "ConfigMap",
];

pub struct Fleet {
    pub test: Test,
    pub hosts: Test,
    pub writes: Writes,
}

/// Every object by `Kind/name`.
pub type Census = BTreeMap<String, Value>;

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

impl Fleet {
    pub fn at(site: &Site, hosts: &Site) -> Self {
        Self { test: site.namespace(NAMESPACE), hosts: hosts.namespace(NAMESPACE), writes: site.writes() }
    }

    /// The Clusters `plain` and `classy`, running.
    pub fn build(site: &Site) -> Self {
        let fleet = Self::at(site, site);
        fleet.test.connect_workload("plain");
        fleet.test.apply(include_str!("fleet.yaml"));
        fleet.test.wait_condition("ClusterClass/standard", "VariablesReady", "True");
        fleet.add_cluster("classy");
        fleet.converge();
        fleet
    }

    /// A Cluster of the class, with the Secrets that its control plane provider would make.
    pub fn add_cluster(&self, name: &str) {
        let workers = json!({
            "machineDeployments": [
                {"class": "worker", "name": "a", "replicas": 2},
                {"class": "worker", "name": "b", "replicas": 1, "failureDomain": "north"},
            ],
            "machinePools": [{"class": "spot", "name": "p", "replicas": 1}],
        });
        self.test.apply(json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name},
            "spec": {"topology": {"classRef": {"name": "standard"}, "version": VERSION, "workers": workers}},
        }));
        self.test.write_kubeconfig(name, &self.hosts.kubeconfig("workload"));
        let day = SignedDuration::from_hours(24);
        let ca = Authority::generate(name, Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        self.test.apply(json!({
            "apiVersion": "v1", "kind": "Secret", "type": secret::TYPE,
            "metadata": {"name": format!("{name}-ca"), "labels": {label::CLUSTER_NAME: name}},
            "stringData": {"tls.crt": ca.certificate, "tls.key": ca.key},
        }));
    }

    /// Sets a field of a Cluster's first group of workers.
    pub fn edit_workers(&self, cluster: &str, field: &str, value: Value) {
        let path = format!("/spec/topology/workers/machineDeployments/0/{field}");
        let (object, patch) =
            (format!("Cluster/{cluster}"), json!([{"op": "add", "path": path, "value": value}]));
        self.test
            .management
            .request("PATCH", &self.test.path(&object), "application/json-patch+json", &patch)
            .unwrap();
    }

    /// Plays the providers until all is up to date and available, and the managers have stopped writing.
    #[track_caller]
    pub fn converge(&self) {
        self.writes.settle(|| {
            self.provide();
            self.unfinished()
        });
    }

    fn unfinished(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (kind, conditions, counters) in [
            ("Cluster", &["InfrastructureReady", "RemoteConnectionProbe", "WorkersAvailable"][..], &[][..]),
            ("Machine", &["Available"], &[]),
            ("MachineDeployment", &["Available"], &["replicas", "availableReplicas", "upToDateReplicas"]),
            ("KubeadmControlPlane", &["Available"], &["replicas", "availableReplicas", "upToDateReplicas"]),
            ("MachineSet", &[], &["replicas", "availableReplicas"]),
            ("MachinePool", &[], &["replicas", "availableReplicas"]),
            ("MachineHealthCheck", &["RemediationAllowed"], &[]),
        ] {
            for object in self.test.list(kind) {
                let (title, status) = (format!("{kind}/{}", name(&object)), &object["status"]);
                // Upstream never calls a Cluster without a control plane provider available.
                let more = object["spec"].get("topology").map(|_| &["TopologyReconciled", "Available"]);
                for r#type in conditions.iter().chain(more.into_iter().flatten()) {
                    let it = condition(&object, r#type);
                    if it["status"] != "True" || it["observedGeneration"] != object["metadata"]["generation"]
                    {
                        found.push(format!("{title} {type}: {it}"));
                    }
                }
                let is_short =
                    |counter: &&&str| object["spec"]["replicas"] != status[counter].as_i64().unwrap_or(0);
                found.extend(counters.iter().filter(is_short).map(|counter| format!("{title} {counter}")));
            }
        }
        found
    }

    /// Takes each of the providers' objects one step on. As in real providers, a host waits for its bootstrap data.
    pub fn provide(&self) {
        let (test, nodes) = (&self.test, self.hosts.names("Node"));
        let boot = |host: &str| {
            if !nodes.contains(&test.node_name(host)) {
                self.hosts.add_node(host);
            }
            test.provider_id(host)
        };
        let report = |object: &Value, spec: Value, status: Value| {
            let path = test.path(&format!("{}/{}", text(&object["kind"]), name(object)));
            let patches = [("", json!({"spec": spec})), ("/status", json!({"status": status}))];
            for (part, patch) in patches.iter().filter(|_| object["status"] != status) {
                let reply = test.management.request(
                    "PATCH",
                    &format!("{path}{part}"),
                    "application/merge-patch+json",
                    patch,
                );
                assert!(matches!(reply, Ok(_) | Err((404, _))), "{reply:?}");
            }
        };
        let provisioned = json!({"initialization": {"provisioned": true}});
        for infrastructure in test.list("InfraCluster") {
            let endpoint = json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 6443}});
            report(&infrastructure, endpoint, provisioned.clone());
        }
        for control_plane in test.list("HostedControlPlane") {
            let status = json!({
                "initialization": {"controlPlaneInitialized": true},
                "externalManagedControlPlane": true,
                "version": control_plane["spec"]["version"],
            });
            report(&control_plane, json!({}), status);
        }
        let (machines, pools) = (test.list("Machine"), test.list("MachinePool"));
        let is_served_by = |spec: &Value, object: &Value| {
            spec["infrastructureRef"]["name"] == name(object)
                && spec["bootstrap"]["dataSecretName"].is_string()
        };
        for host in test.list("InfraMachine") {
            let mut live = machines.iter().filter(|it| it["metadata"]["deletionTimestamp"].is_null());
            let Some(machine) = live.find(|machine| is_served_by(&machine["spec"], &host)) else { continue };
            let is_member = machine["metadata"]["labels"][label::CONTROL_PLANE_NAME].is_string();
            let id = match is_member && !nodes.contains(&test.node_name(name(&host))) {
                true => self.run_kubeadm(machine),
                false => boot(name(&host)),
            };
            report(&host, json!({"providerID": id}), provisioned.clone());
        }
        for group in test.list("InfraMachinePool") {
            if let Some(pool) =
                pools.iter().find(|pool| is_served_by(&pool["spec"]["template"]["spec"], &group))
            {
                let size = pool["spec"]["replicas"].as_u64().unwrap();
                let ids: Vec<String> =
                    (0..size).map(|index| boot(&format!("{}-{index}", name(&group)))).collect();
                let status =
                    json!({"ready": true, "initialization": {"provisioned": true}, "replicas": size});
                report(&group, json!({"providerIDList": ids}), status);
            }
        }
    }

    pub fn census(&self) -> Census {
        let of_kind =
            |kind| self.test.list(kind).into_iter().map(move |it| (format!("{kind}/{}", name(&it)), it));
        KINDS.into_iter().flat_map(of_kind).collect()
    }
}
