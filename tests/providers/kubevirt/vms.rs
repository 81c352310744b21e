//! Stands in for KubeVirt, and for cloud-init, kubeadm and the kubelet in its VMs.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::kamaji::Kamaji;
use super::{crd, owned_by};
use crate::interop::{items, text};
use crate::support::{Test, eventually};

const INSTANCE: &str = "VirtualMachineInstance";

/// KubeVirt's operator makes its CRDs when it runs. The provider's own CRD embeds their schemas for `spec`.
pub fn install(test: &Test) {
    let provided = test.get("CustomResourceDefinition/kubevirtmachines.infrastructure.cluster.x-k8s.io");
    let machine = &provided["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    let vm = &machine["properties"]["virtualMachineTemplate"]["properties"]["spec"];
    let instance = &vm["properties"]["template"]["properties"]["spec"];
    let kinds = [("VirtualMachine", vm), (INSTANCE, instance)];
    test.management.install(&kinds.map(|(kind, spec)| crd("kubevirt.io", "v1", kind, spec)));
}

/// Boots each new VirtualMachine as a worker.
pub fn step(test: &Test, kamaji: &Kamaji) {
    let running = test.names(INSTANCE);
    for vm in test.list("VirtualMachine") {
        let (name, spec) = (text(&vm["metadata"]["name"]), &vm["spec"]["template"]["spec"]);
        if running.iter().any(|it| it == name) {
            continue;
        }
        let metadata = owned_by(&vm, name);
        test.apply(
            json!({"apiVersion": "kubevirt.io/v1", "kind": INSTANCE, "metadata": metadata, "spec": spec}),
        );
        let status = json!({
            "phase": "Running",
            "interfaces": [{"ipAddress": "127.0.0.1", "ipAddresses": ["127.0.0.1"]}],
            "conditions": [{"type": "Ready", "status": "True"}, {"type": "LiveMigratable", "status": "True"}],
        });
        test.patch_status(&format!("{INSTANCE}/{name}"), status);

        let volume =
            |pointer| text(items(&spec["volumes"]).iter().find_map(|it| it.pointer(pointer)).unwrap());
        let secret = test.get(&format!("Secret/{}", volume("/cloudInitConfigDrive/secretRef/name")));
        let (_, version) = volume("/containerDisk/image").rsplit_once(':').unwrap();
        join(kamaji, name, version, &join_configuration(&decoded(&secret, "userdata")));
    }
}

fn decoded(secret: &Value, key: &str) -> String {
    String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

/// The provider may have parsed Capstan's cloud-config, added a user and written it out again.
fn join_configuration(user_data: &str) -> Value {
    assert!(user_data.starts_with("## template: jinja\n#cloud-config\n"), "{user_data}");
    let config: Value = serde_saphyr::from_str(user_data).unwrap();
    let is_for_kubeadm = |file: &&Value| file["path"] == "/run/kubeadm/kubeadm-join-config.yaml";
    let file = items(&config["write_files"]).iter().find(is_for_kubeadm).unwrap();
    serde_saphyr::from_str(text(&file["content"])).unwrap()
}

/// The Node has no provider ID: the provider adds that.
fn join(Kamaji { tenant, endpoint, .. }: &Kamaji, name: &str, version: &str, configuration: &Value) {
    let discovery = &configuration["discovery"]["bootstrapToken"];
    assert_eq!(discovery["apiServerEndpoint"], endpoint.to_string());
    let (id, secret) = text(&discovery["token"]).split_once('.').unwrap();
    assert_eq!(decoded(&tenant.get(&format!("Secret/bootstrap-token-{id}")), "token-secret"), secret);

    let node = format!("Node/{name}");
    let taints = json!({"taints": configuration["nodeRegistration"]["taints"]});
    tenant.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": taints}));
    tenant.patch_status(&node, json!({"nodeInfo": {"kubeletVersion": version}}));
    tenant.set_node_ready(&node, true);
    // The API server adds a not-ready taint, which nothing here would remove.
    let untaint = |live: Value| {
        let kept =
            items(&live["spec"]["taints"]).iter().filter(|it| it["key"] != "node.kubernetes.io/not-ready");
        let version = json!({"resourceVersion": live["metadata"]["resourceVersion"]});
        let patch = json!({"metadata": version, "spec": {"taints": Vec::from_iter(kept)}});
        tenant.management.request("PATCH", &tenant.path(&node), "application/merge-patch+json", &patch)
    };
    eventually(|| untaint(tenant.get(&node)).map_err(|(_, message)| message));
}
