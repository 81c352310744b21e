//! A provider whose part the test plays, and the Nodes of its hosts.
//!
//! Its kinds are in [`KINDS`], with open schemas, at `test.cluster.x-k8s.io/v1`. They follow contract v1beta2, and
//! each has a twin with the prefix `Old`, such as `OldInfraMachine`, that follows v1beta1.

use capstan_api::names::{label, secret, taint};
use capstan_api::{Time, Timestamp};
use serde_json::{Value, json};

use super::Test;
use super::fixtures::apply_cluster;

pub const GROUP: &str = "test.cluster.x-k8s.io";
const KINDS: [&str; 10] = [
    "InfraCluster",
    "InfraClusterTemplate",
    "InfraMachinePoolTemplate",
    "HostedControlPlaneTemplate",
    "InfraMachine",
    "InfraMachineTemplate",
    "InfraMachinePool",
    "BootstrapConfig",
    "BootstrapConfigTemplate",
    "HostedControlPlane",
];

pub fn crds() -> Vec<Value> {
    KINDS.iter().flat_map(|kind| [crd(kind), crd(&format!("Old{kind}"))]).collect()
}

/// Also for a kind of a test's own, to install late with `management().install`.
pub fn crd(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let contract = if is_old(kind) { label::CONTRACT_V1BETA1 } else { label::CONTRACT_V1BETA2 };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{GROUP}"), "labels": {contract: "v1"}},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{
                "name": "v1",
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            }],
        },
    })
}

fn is_old(kind: &str) -> bool {
    kind.starts_with("Old")
}

/// What goes in an `infrastructureRef` or the like.
pub fn reference(object: &str) -> Value {
    let (kind, name) = object.split_once('/').unwrap();
    json!({"apiGroup": GROUP, "kind": kind, "name": name})
}

impl Test {
    /// Applies one of the provider's objects.
    #[track_caller]
    pub fn provide(&self, object: &str, spec: Value) {
        let (kind, name) = object.split_once('/').unwrap();
        self.apply(json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"name": name}, "spec": spec}));
    }

    /// Reports the object as provisioned or initialized, in its contract's terms. A bootstrap object names a Secret
    /// that is called as it is.
    #[track_caller]
    pub fn provision(&self, object: &str) {
        let (kind, name) = object.split_once('/').unwrap();
        let status = match (kind.trim_start_matches("Old"), is_old(kind)) {
            ("BootstrapConfig", true) => json!({"ready": true, "dataSecretName": name}),
            ("BootstrapConfig", false) => {
                json!({"initialization": {"dataSecretCreated": true}, "dataSecretName": name})
            }
            ("HostedControlPlane", true) => json!({"ready": true, "initialized": true}),
            ("HostedControlPlane", false) => json!({"initialization": {"controlPlaneInitialized": true}}),
            (_, true) => json!({"ready": true}),
            (_, false) => json!({"initialization": {"provisioned": true}}),
        };
        self.patch_status(object, status);
    }

    /// Writes a Cluster's kubeconfig Secret, so that the management cluster stands in for its workload cluster.
    pub fn connect_workload(&self, cluster: &str) {
        self.write_kubeconfig(cluster, &self.kubeconfig("workload"));
    }

    pub fn write_kubeconfig(&self, cluster: &str, kubeconfig: &str) {
        self.apply(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": secret::kubeconfig(cluster), "labels": {label::CLUSTER_NAME: cluster}},
            "type": secret::TYPE,
            "stringData": {secret::VALUE: kubeconfig},
        }));
    }

    /// A connected Cluster whose status says that it is up, for tests that do not run the Cluster controller.
    pub fn running_cluster(&self, name: &str) {
        self.connect_workload(name);
        apply_cluster(self, name, json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 6443}}));
        let status = json!({
            "initialization": {"infrastructureProvisioned": true, "controlPlaneInitialized": true},
            "conditions": [reported("ControlPlaneInitialized", "True", "Initialized", "")],
        });
        self.patch_status(&format!("Cluster/{name}"), status);
    }

    /// All tests share the Nodes, so a host's name and ID include the namespace.
    pub fn node_name(&self, host: &str) -> String {
        format!("{}-{host}", self.namespace)
    }

    pub fn provider_id(&self, host: &str) -> String {
        format!("test://{}", self.node_name(host))
    }

    /// Registers a Ready Node of v1.34.3 with the start-up taint, as a worker's kubelet does. Returns `Node/name`.
    pub fn add_node(&self, host: &str) -> String {
        self.add_node_at(host, "v1.34.3")
    }

    pub fn add_node_at(&self, host: &str, version: &str) -> String {
        let name = self.node_name(host);
        self.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}));
        let node = format!("Node/{name}");
        self.patch_status(&node, json!({"nodeInfo": {"kubeletVersion": version}}));
        self.set_node_ready(&node, true);
        // This also drops the not-ready taint that the API server adds, and that nothing here would remove.
        let taints = json!([{"key": taint::UNINITIALIZED, "effect": "NoSchedule"}]);
        self.patch(&node, json!({"spec": {"providerID": self.provider_id(host), "taints": taints}}));
        node
    }

    pub fn set_node_ready(&self, node: &str, is_ready: bool) {
        let mut conditions = vec![match is_ready {
            true => reported("Ready", "True", "KubeletReady", ""),
            false => reported("Ready", "False", "KubeletNotReady", "the runtime is down"),
        }];
        let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"];
        conditions.extend(pressures.map(|pressure| reported(pressure, "False", "NoPressure", "")));
        self.patch_status(node, json!({"conditions": conditions}));
    }
}

/// A condition that has just changed.
pub fn reported(r#type: &str, status: &str, reason: &str, message: &str) -> Value {
    let now = Time(Timestamp::now());
    json!({"type": r#type, "status": status, "reason": reason, "message": message, "lastTransitionTime": now})
}
