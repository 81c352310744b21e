//! The mirror Pods of a control-plane host: kubeadm's manifests, with the state of the processes as their status.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use capstan_api::{Time, Timestamp};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::component::{Component, ComponentState, ComponentStates};
use super::control_plane::ControlPlane;
use super::pods;
use crate::client::{Client, condition, items, text};

pub(super) const ANNOTATION: &str = "kubernetes.io/config.mirror";
const PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// The Pods are polled, because a watch goes silent on an API server that has lost its etcd member.
const PERIOD: Duration = Duration::from_secs(2);
const ROUND_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Mirrors<'a> {
    pub control_plane: &'a ControlPlane<'a>,
    pub states: watch::Receiver<ComponentStates>,
}

impl Mirrors<'_> {
    pub async fn run(mut self) -> Infallible {
        let (mut connection, mut last_error) = (None, None);
        loop {
            let states = self.states.borrow_and_update().clone();
            let mut changes = self.states.clone();
            let round = async {
                let result = timeout(ROUND_LIMIT, self.publish(&mut connection, &states)).await;
                let error = result.context("the server did not answer").flatten().err();
                let error = error.map(|error| format!("cannot publish the mirror Pods: {error:#}"));
                if error != last_error
                    && let Some(error) = &error
                {
                    tracing::warn!("{error}");
                }
                last_error = error;
                tokio::time::sleep(PERIOD).await;
            };
            tokio::select! {
                () = round => {}
                // Reconnect, because the connection may lead to the API server that has just failed.
                Ok(()) = changes.changed() => connection = None,
            }
        }
    }

    /// Creates the mirror Pods and updates their status. `connection` is kept only on success, so that after a failure
    /// the load balancer can choose another API server.
    async fn publish(&self, connection: &mut Option<Client>, states: &ComponentStates) -> Result<()> {
        let client = match connection.take() {
            Some(client) => client,
            None => self.control_plane.kubelet_through_balancer().await?,
        };
        let node = self.control_plane.node;
        let list = client.get(&format!("{PODS}?fieldSelector=spec.nodeName%3D{node}")).await?;
        for (&component, &state) in states {
            let name = component.pod(node);
            let path = format!("{PODS}/{name}");
            let pod = match items(&list["items"]).find(|pod| pod["metadata"]["name"] == name) {
                Some(pod) if pod["metadata"]["deletionTimestamp"].is_null() => pod.clone(),
                // The Pod is deleted, and only finalizers keep it.
                Some(pod) if pod["metadata"]["deletionGracePeriodSeconds"] == 0 => continue,
                Some(pod) => {
                    client.delete(&path, &pods::removal(pod)).await?;
                    self.create(&client, component).await?
                }
                None => self.create(&client, component).await?,
            };
            let address = self.control_plane.spec.sockets.address();
            if let Some(status) = status_update(&pod, state, &address, Timestamp::now()) {
                let patch = json!({"metadata": {"uid": pod["metadata"]["uid"]}, "status": status});
                client.patch(&format!("{path}/status"), &patch).await?;
            }
        }
        *connection = Some(client);
        Ok(())
    }

    async fn create(&self, client: &Client, component: Component) -> Result<Value> {
        let node = client.get(&format!("/api/v1/nodes/{}", self.control_plane.node)).await?;
        let manifest = self.control_plane.kubeadm.manifest(component)?;
        client.create(PODS, &mirror(manifest, component, &node["metadata"])).await
    }
}

fn mirror(mut pod: Value, component: Component, node: &Value) -> Value {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, pod.to_string().as_bytes());
    let hash: String = digest.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect();
    let metadata = &mut pod["metadata"];
    metadata["name"] = json!(component.pod(text(&node["name"])));
    metadata["annotations"][ANNOTATION] = json!(hash);
    metadata["annotations"]["kubernetes.io/config.hash"] = json!(hash);
    metadata["annotations"]["kubernetes.io/config.source"] = json!("file");
    metadata["ownerReferences"] = json!([
        {"apiVersion": "v1", "kind": "Node", "name": node["name"], "uid": node["uid"], "controller": true},
    ]);
    let spec = &mut pod["spec"];
    spec["nodeName"] = node["name"].clone();
    // No taint can evict a static Pod.
    let any_taint = json!({"operator": "Exists", "effect": "NoExecute"});
    spec["tolerations"] = items(&spec["tolerations"]).cloned().chain([any_taint]).collect();
    pod
}

/// The status to write, or `None` if the Pod already has it. As on a real Node, the phase stays Running between
/// restarts.
fn status_update(pod: &Value, state: ComponentState, address: &str, now: Timestamp) -> Option<Value> {
    let (live, declared) = (&pod["status"], &pod["spec"]["containers"][0]);
    let before = &live["containerStatuses"][0];
    let mut restarts = before["restartCount"].as_i64().unwrap_or(0);
    let (id, container_state) = match state {
        ComponentState::Stopped => {
            (before["containerID"].clone(), json!({"waiting": {"reason": "CrashLoopBackOff"}}))
        }
        ComponentState::Running { process, .. } => {
            let id = json!(format!("process://{process}"));
            if id == before["containerID"] && before["state"]["running"].is_object() {
                (id, before["state"].clone())
            } else {
                restarts += i64::from(before["containerID"].is_string());
                (id, json!({"running": {"startedAt": Time(now)}}))
            }
        }
    };
    let is_ready = state.is_ready();
    let conditions = [
        ("PodScheduled", true),
        ("PodReadyToStartContainers", true),
        ("Initialized", true),
        ("ContainersReady", is_ready),
        ("Ready", is_ready),
    ]
    .map(|(r#type, is_true)| pods::condition_at(pod, r#type, is_true, now));
    let is_up_to_date = live["phase"] == "Running"
        && (&id, &container_state) == (&before["containerID"], &before["state"])
        && conditions.iter().all(|desired| desired == condition(pod, text(&desired["type"])));
    (!is_up_to_date).then(|| {
        json!({
            "phase": "Running",
            "startTime": Time(text(&live["startTime"]).parse().unwrap_or(now)),
            "hostIP": address,
            "hostIPs": [{"ip": address}],
            "conditions": conditions,
            "containerStatuses": [{
                "name": declared["name"],
                "image": declared["image"],
                "imageID": "",
                "containerID": id,
                "restartCount": restarts,
                "started": state != ComponentState::Stopped,
                "ready": is_ready,
                "state": container_state,
            }],
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_change_of_a_process_is_reported_once() {
        let mut pod = json!({"spec": {"containers": [{"name": "etcd"}]}, "status": {"phase": "Pending"}});
        let running = |process, is_ready| ComponentState::Running { process, is_ready };
        for (state, ready, container_state, restarts) in [
            (running(7, true), "True", "running", 0),
            (running(7, false), "False", "running", 0),
            (ComponentState::Stopped, "False", "waiting", 0),
            (running(8, true), "True", "running", 1),
            (running(9, true), "True", "running", 2),
        ] {
            pod["status"] = status_update(&pod, state, "127.64.0.1", Timestamp::UNIX_EPOCH).unwrap();
            let container = &pod["status"]["containerStatuses"][0];
            assert_eq!(condition(&pod, "Ready")["status"], ready);
            assert!(container["state"][container_state].is_object(), "{container}");
            assert_eq!(container["restartCount"], restarts);
            assert_eq!(status_update(&pod, state, "127.64.0.1", Timestamp::now()), None);
        }
    }
}
