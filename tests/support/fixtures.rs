//! Objects and steps that tests of several controllers need.

use serde_json::{Value, json};

use super::Test;
use super::provider::reference;

/// The webhooks refuse a Cluster that refers to nothing, so such a `spec` gets infrastructure that is provisioned.
pub fn apply_cluster(test: &Test, name: &str, mut spec: Value) {
    if ["infrastructureRef", "controlPlaneRef", "topology"].iter().all(|field| spec[field].is_null()) {
        let infrastructure = format!("InfraCluster/{name}");
        test.provide(&infrastructure, json!({}));
        test.provision(&infrastructure);
        spec["infrastructureRef"] = reference(&infrastructure);
    }
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name}, "spec": spec,
    }));
}

/// Cluster `demo`, with a hosted control plane, connected.
pub fn hosted_cluster(test: &Test) {
    test.provide("HostedControlPlane/demo", json!({}));
    test.provision("HostedControlPlane/demo");
    test.patch_status("HostedControlPlane/demo", json!({"externalManagedControlPlane": true}));
    test.connect_workload("demo");
    apply_cluster(test, "demo", json!({"controlPlaneRef": reference("HostedControlPlane/demo")}));
}

pub fn workers(kind: &str, replicas: usize, template: &Value) -> Value {
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": kind,
        "metadata": {"name": "workers"},
        "spec": {
            "clusterName": "demo",
            "replicas": replicas,
            "selector": {"matchLabels": {"role": "worker"}},
            "template": template,
        },
    })
}

pub fn boot(test: &Test, name: &str) {
    let (host, config) = (format!("InfraMachine/{name}"), format!("BootstrapConfig/{name}"));
    test.wait(&config, |_| true);
    test.provision(&config);
    test.patch(&host, json!({"spec": {"providerID": test.provider_id(name)}}));
    test.provision(&host);
    test.wait_field(&format!("Machine/{name}"), "/spec/providerID", test.provider_id(name));
}
