//! A pool that keeps an InfraMachine for each host. It scales down by deleting a Machine, so that the host is drained
//! first. When its own object is deleted, it destroys all its hosts at once, as a cloud's scaling group does.

use std::sync::Arc;

use capstan_api::names::label;
use serde_json::{Value, json};

use super::provider::{Key, cluster_of, key, text};
use super::{Change, Provider, follow, get, send};
use crate::support::provider::{GROUP, reported};

const CORE: &str = "/apis/cluster.x-k8s.io/v1beta2";
const KIND: &str = "InfraMachinePool";

fn owner<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object["metadata"]["ownerReferences"].as_array()?.iter().find(|owner| owner["kind"] == kind)
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

impl Provider {
    pub(super) async fn follow_pools(self: Arc<Self>) {
        follow(&self.client, &format!("{CORE}/machinepools"), |change| {
            if let Change::Stored(pool) = change {
                self.wake(key(KIND, &pool, &pool["spec"]["template"]["spec"]["infrastructureRef"]["name"]));
            }
        })
        .await
    }

    pub(super) fn wake_pool_of(&self, host: &Value) {
        owner(host, KIND).inspect(|pool| self.wake(key(KIND, host, &pool["name"])));
    }

    /// It reads everything from the API server, so that it never acts twice on one need.
    pub(super) async fn reconcile_pool(&self, key: &Key, group: &Value) -> kube::Result<()> {
        let Some(pool) = owner(group, "MachinePool").map(|owner| text(&owner["name"])) else { return Ok(()) };
        let (core, own) =
            (format!("{CORE}/namespaces/{}", key.1), format!("/apis/{GROUP}/v1/namespaces/{}", key.1));
        let list = async |collection: String| {
            let mut list =
                get(&self.client, &format!("{collection}?labelSelector={}%3D{pool}", label::POOL_NAME))
                    .await?;
            Ok::<_, kube::Error>(serde_json::from_value::<Vec<Value>>(list["items"].take()).unwrap())
        };
        let hosts = list(format!("{own}/inframachines")).await?;
        if is_deleting(group) {
            for host in &hosts {
                self.server.cluster(&cluster_of(host)).inspect(|cluster| cluster.power_off(name(host)));
                send(&self.client, "DELETE", &format!("{own}/inframachines/{}", name(host)), &json!({}))
                    .await?;
            }
            if hosts.is_empty() {
                self.patch(key, "", json!({"metadata": {"finalizers": null}})).await?;
            }
            return Ok(());
        }

        let ids = Value::from_iter(hosts.iter().map(|host| host["spec"]["providerID"].clone()));
        if group["spec"]["providerIDList"] != ids {
            let metadata = json!({"finalizers": [format!("{GROUP}/pool")]});
            return self.patch(key, "", json!({"metadata": metadata, "spec": {"providerIDList": ids}})).await;
        }
        if group["status"]["replicas"] != hosts.len() {
            let status = json!({
                "initialization": {"provisioned": true}, "ready": true, "replicas": hosts.len(),
                "infrastructureMachineKind": "InfraMachine", "conditions": [reported("Ready", "True", "Ready", "")],
            });
            return self.patch(key, "/status", json!({"status": status})).await;
        }

        let wanted = get(&self.client, &format!("{core}/machinepools/{pool}")).await?;
        let replicas = wanted["spec"]["replicas"].as_u64().unwrap_or_default() as usize;
        if is_deleting(&wanted) || wanted["spec"]["template"]["spec"]["bootstrap"]["dataSecretName"].is_null()
        {
            return Ok(());
        }
        let mut machines = list(format!("{core}/machines")).await?;
        machines.retain(|machine| !is_deleting(machine));
        if hosts.len() < replicas {
            send(&self.client, "POST", &format!("{own}/inframachines"), &new_host(group, pool)).await?;
        } else if let Some(surplus) = machines.get(replicas) {
            send(&self.client, "DELETE", &format!("{core}/machines/{}", name(surplus)), &json!({})).await?;
        }
        Ok(())
    }
}

fn new_host(group: &Value, pool: &str) -> Value {
    let (api_version, metadata) = (format!("{GROUP}/v1"), &group["metadata"]);
    let name = format!("{pool}-{:08x}", rand::random::<u32>());
    json!({
        "apiVersion": api_version,
        "kind": "InfraMachine",
        "metadata": {
            "name": name,
            "labels": {label::CLUSTER_NAME: metadata["labels"][label::CLUSTER_NAME], label::POOL_NAME: pool},
            "ownerReferences": [{"apiVersion": api_version, "kind": KIND, "name": metadata["name"], "uid": metadata["uid"]}],
            "finalizers": [format!("{GROUP}/host")],
        },
        "spec": {"providerID": format!("simulated://{name}")},
    })
}
