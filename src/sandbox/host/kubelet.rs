//! A simulated kubelet. With a real kubelet's credentials it registers a Node and keeps it Ready.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use capstan_api::{Time, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use serde_json::{Value, json};

use super::bootstrap::{Bootstrap, KubeadmRole};
use super::pods::Pods;
use super::{Host, HostSpec};
use crate::client::{Client, condition, items};

pub(super) const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

const NODES: &str = "/api/v1/nodes";
const LEASE_SECONDS: u32 = 40;

pub(super) struct Kubelet<'a> {
    client: Client,
    spec: &'a HostSpec,
    name: &'a str,
}

impl<'a> Kubelet<'a> {
    pub async fn register(host: &Host, spec: &'a HostSpec, bootstrap: &'a Bootstrap) -> Result<Self> {
        let client = Client::from_kubeconfig(&host.rooted(KUBECONFIG)).await?;
        let kubelet = Self { client, spec, name: bootstrap.node_name(&spec.name) };
        let node = match kubelet.client.get(&kubelet.path()).await {
            Ok(node) => node,
            Err(_) => kubelet
                .client
                .create(NODES, &node(spec, bootstrap))
                .await
                .context("cannot register the Node")?,
        };
        ensure!(
            node["spec"]["providerID"] == spec.provider_id,
            "another machine has the Node {}",
            kubelet.name
        );
        kubelet.heartbeat().await?;
        Ok(kubelet)
    }

    /// Renews the Lease, and makes the Node Ready again if it became Unknown while the Lease was expired.
    pub async fn heartbeat(&self) -> Result<()> {
        let node = self.client.get(&self.path()).await.context("cannot read the Node")?;
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {
                "name": self.name,
                "ownerReferences":
                    [{"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": node["metadata"]["uid"]}],
            },
            "spec": {
                "holderIdentity": self.name,
                "leaseDurationSeconds": LEASE_SECONDS,
                "renewTime": MicroTime(Timestamp::now()),
            },
        });
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", self.name);
        self.client.apply(&path, &lease).await.context("cannot renew the Node's Lease")?;
        if condition(&node, "Ready")["status"] != "True" {
            let status = json!({"status": status(self.spec, self.name)});
            self.client
                .patch(&format!("{}/status", self.path()), &status)
                .await
                .context("cannot report status")?;
        }
        Ok(())
    }

    pub fn pods(&self) -> Pods<'_> {
        Pods { client: &self.client, node: self.name, address: self.spec.sockets.address() }
    }

    fn path(&self) -> String {
        format!("{NODES}/{}", self.name)
    }
}

fn node(spec: &HostSpec, bootstrap: &Bootstrap) -> Value {
    let name = bootstrap.node_name(&spec.name);
    let mut labels = BTreeMap::from([("kubernetes.io/os", "linux"), ("kubernetes.io/arch", architecture())]);
    // A Node's name can be longer than a label's value.
    labels.extend((name.len() < 64).then_some(("kubernetes.io/hostname", name)));
    labels.extend(spec.failure_domain.as_deref().map(|zone| ("topology.kubernetes.io/zone", zone)));
    labels.extend(listed(bootstrap, "node-labels").map(|label| label.split_once('=').unwrap_or((label, ""))));

    let mut taints =
        if bootstrap.role == KubeadmRole::Worker { configured_taints(bootstrap) } else { Vec::new() };
    taints.extend(listed(bootstrap, "register-with-taints").map(taint));
    json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"providerID": spec.provider_id, "taints": taints},
        "status": status(spec, name),
    })
}

/// The taints in the kubeadm configuration. A worker registers with them. A control-plane Node gets them later,
/// together with its label `node-role.kubernetes.io/control-plane`.
pub(super) fn configured_taints(bootstrap: &Bootstrap) -> Vec<Value> {
    match &bootstrap.node["nodeRegistration"]["taints"] {
        Value::Null if bootstrap.role != KubeadmRole::Worker => {
            vec![taint("node-role.kubernetes.io/control-plane:NoSchedule")]
        }
        given => items(given).cloned().collect(),
    }
}

/// The items of a kubelet flag that takes a list.
fn listed<'a>(bootstrap: &'a Bootstrap, flag: &str) -> impl Iterator<Item = &'a str> {
    bootstrap
        .kubelet_flag(flag)
        .into_iter()
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Parses `key=value:Effect` or `key:Effect`.
fn taint(text: &str) -> Value {
    let (pair, effect) = text.rsplit_once(':').unwrap_or((text, ""));
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    json!({"key": key, "value": value, "effect": effect})
}

fn status(spec: &HostSpec, name: &str) -> Value {
    let now = Time(Timestamp::now());
    let conditions = [
        ("Ready", "True", "KubeletReady"),
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
    ]
    .map(|(r#type, status, reason)| {
        json!({
            "type": r#type, "status": status, "reason": reason, "message": "The kubelet is simulated",
            "lastHeartbeatTime": now, "lastTransitionTime": now,
        })
    });
    let capacity = json!({"cpu": "2", "memory": "4Gi", "pods": "110"});
    json!({
        "conditions": conditions,
        "addresses": [{"type": "InternalIP", "address": spec.sockets.address()}, {"type": "Hostname", "address": name}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": spec.sockets.kubelet.port()}},
        "capacity": capacity,
        "allocatable": capacity,
        "nodeInfo": {
            "kubeletVersion": spec.version,
            "operatingSystem": "linux",
            "architecture": architecture(),
            "osImage": "Capstan sandbox",
        },
    })
}

/// This computer's architecture, as Go and Kubernetes name it.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Sockets;

    fn registered(role: KubeadmRole, registration: Value) -> Value {
        let socket = "127.64.0.1:1".parse().unwrap();
        let spec = HostSpec {
            name: "m".into(),
            provider_id: "local://default/m".into(),
            version: "v1.33.0".into(),
            failure_domain: Some("a".into()),
            bin_dir: "/".into(),
            sockets: Sockets { api_server: socket, etcd: socket, etcd_peer: socket, kubelet: socket },
        };
        node(
            &spec,
            &Bootstrap { files: BTreeMap::new(), node: json!({"nodeRegistration": registration}), role },
        )
    }

    #[test]
    fn a_node_has_the_labels_and_taints_of_its_kubeadm_configuration() {
        let node = registered(
            KubeadmRole::Worker,
            json!({
                "taints": [{"key": "a", "effect": "NoSchedule"}],
                "kubeletExtraArgs": {"node-labels": "tier=web, bare", "register-with-taints": "b=c:NoExecute"},
            }),
        );
        let labels = &node["metadata"]["labels"];
        assert_eq!(
            [&labels["tier"], &labels["bare"], &labels["topology.kubernetes.io/zone"]],
            ["web", "", "a"]
        );
        assert_eq!(
            node["spec"]["taints"],
            json!([{"key": "a", "effect": "NoSchedule"}, {"key": "b", "value": "c", "effect": "NoExecute"}])
        );
        assert_eq!(node["status"]["addresses"][1], json!({"type": "Hostname", "address": "m"}));
        assert_eq!(node["status"]["nodeInfo"]["kubeletVersion"], "v1.33.0");
    }

    #[test]
    fn a_control_plane_node_is_tainted_after_it_registers_unless_its_list_is_empty() {
        assert_eq!(registered(KubeadmRole::ControlPlane, json!({}))["spec"]["taints"], json!([]));
        let taints = |registration: Value| {
            let node = json!({"nodeRegistration": registration});
            json!(configured_taints(&Bootstrap {
                files: BTreeMap::new(),
                node,
                role: KubeadmRole::ControlPlane
            }))
        };
        assert_eq!(taints(json!({}))[0]["key"], "node-role.kubernetes.io/control-plane");
        assert_eq!(taints(json!({"taints": []})), json!([]));
    }
}
