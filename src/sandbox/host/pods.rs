//! The simulated kubelet's Pods. No container runs: each Pod is reported as a healthy one would be, until it is
//! deleted.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use capstan_api::{SignedDuration, Time, Timestamp};
use capstan_runtime::Backoff;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::mirror;
use crate::client::{Client, condition, items, text};

const RECONNECT: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(10) };
const RETRY: SignedDuration = SignedDuration::from_secs(1);

pub(super) struct Pods<'a> {
    pub client: &'a Client,
    pub node: &'a str,
    pub address: String,
}

/// What the kubelet does next for a Pod.
#[derive(Debug, PartialEq)]
enum PodAction {
    WriteStatus(Value),
    Remove,
    WaitUntil(Timestamp),
    Nothing,
}

impl Pods<'_> {
    pub async fn run(&self) -> Infallible {
        let mut failures = 0;
        loop {
            let started = Instant::now();
            if let Err(error) = self.watch_pods().await {
                tracing::warn!("cannot watch the Node's Pods: {error:#}");
            }
            failures = if started.elapsed() > RECONNECT.longest { 1 } else { failures + 1 };
            sleep(RECONNECT.after(failures)).await;
        }
    }

    /// Lists and watches the Node's Pods, and acts on them. Returns when the server ends the watch.
    async fn watch_pods(&self) -> Result<()> {
        // The Node authorizer lets a kubelet list Pods only with this selector.
        let own = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.node);
        let list = self.client.get(&own).await?;
        let mut changes =
            Box::pin(self.client.watch(&own, text(&list["metadata"]["resourceVersion"])).await?);
        let uid = |pod: &Value| text(&pod["metadata"]["uid"]).to_owned();
        // The Pods that need an action, by UID, each with the time when it is due.
        let mut pending: BTreeMap<String, (Timestamp, Value)> =
            items(&list["items"]).map(|pod| (uid(pod), (Timestamp::now(), pod.clone()))).collect();
        loop {
            for (uid, (due, pod)) in std::mem::take(&mut pending) {
                let due = if due <= Timestamp::now() { self.advance(&pod).await } else { Some(due) };
                if let Some(due) = due {
                    pending.insert(uid, (due, pod));
                }
            }
            let next = pending.values().map(|(due, _)| *due).min().unwrap_or(Timestamp::MAX);
            let idle = next.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            let Ok(change) = tokio::time::timeout(idle, changes.try_next()).await else { continue };
            let Some(mut change) = change? else { return Ok(()) };
            let pod = change["object"].take();
            if change["type"] == "DELETED" {
                pending.remove(&uid(&pod));
            } else {
                pending.insert(uid(&pod), (Timestamp::now(), pod));
            }
        }
    }

    /// Takes the next action for a Pod. Returns when to look at the Pod again if it does not change before then. A
    /// failed write is only logged and retried, so that it does not block other Pods.
    async fn advance(&self, pod: &Value) -> Option<Timestamp> {
        let metadata = &pod["metadata"];
        let path =
            format!("/api/v1/namespaces/{}/pods/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        let now = Timestamp::now();
        let result = match next_action(pod, &self.address, now) {
            PodAction::Nothing => return None,
            PodAction::WaitUntil(time) => return Some(time),
            PodAction::WriteStatus(status) => {
                let patch =
                    json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status});
                self.client.patch(&format!("{path}/status"), &patch).await
            }
            PodAction::Remove => self.client.delete(&path, &removal(pod)).await,
        };
        let error = result.with_context(|| format!("cannot update {path}")).err()?;
        tracing::warn!("{error:#}");
        Some(now + RETRY)
    }
}

/// The DeleteOptions with which a kubelet completes a deletion.
pub(super) fn removal(pod: &Value) -> Value {
    json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}})
}

/// The desired condition of this type. If the Pod already has the condition with this status, it is returned unchanged.
pub(super) fn condition_at(pod: &Value, r#type: &str, is_true: bool, now: Timestamp) -> Value {
    let (live, status) = (condition(pod, r#type), if is_true { "True" } else { "False" });
    if live["status"] == status {
        return live.clone();
    }
    // The nulls clear the reason and message that the scheduler or the Node controller set.
    json!({"type": r#type, "status": status, "lastTransitionTime": Time(now), "reason": null, "message": null})
}

fn next_action(pod: &Value, address: &str, now: Timestamp) -> PodAction {
    let (metadata, live) = (&pod["metadata"], &pod["status"]);
    if metadata["annotations"][mirror::ANNOTATION].is_string() {
        return PodAction::Nothing;
    }
    let is_deleting = !metadata["deletionTimestamp"].is_null();
    if matches!(text(&live["phase"]), "Succeeded" | "Failed") {
        // Once the grace period is 0, the kubelet has done its part, and only finalizers keep the Pod.
        let needs_final_delete = is_deleting && metadata["deletionGracePeriodSeconds"] != 0;
        return if needs_final_delete { PodAction::Remove } else { PodAction::Nothing };
    }
    let simulated =
        SimulatedPod { pod, started: text(&live["startTime"]).parse().unwrap_or(now), now, is_deleting };
    let desired = simulated.status(address);
    let has_changed = |new: &Value| condition(pod, text(&new["type"]))["status"] != new["status"];
    if desired["phase"] != live["phase"] || items(&desired["conditions"]).any(has_changed) {
        return PodAction::WriteStatus(desired);
    }
    simulated
        .long_running()
        .map(|container| simulated.ready_at(container))
        .max()
        .filter(|time| now < *time)
        .map_or(PodAction::Nothing, PodAction::WaitUntil)
}

/// A simulated Pod, whose init containers finish at once and whose probes succeed at the first attempt.
struct SimulatedPod<'a> {
    pod: &'a Value,
    started: Timestamp,
    now: Timestamp,
    is_deleting: bool,
}

impl SimulatedPod<'_> {
    fn status(&self, address: &str) -> Value {
        let spec = &self.pod["spec"];
        let are_containers_ready = self.long_running().all(|container| self.is_ready(container));
        let is_open = |gate: &Value| condition(self.pod, text(&gate["conditionType"]))["status"] == "True";
        let conditions = [
            ("PodScheduled", true),
            ("PodReadyToStartContainers", !self.is_deleting),
            ("Initialized", true),
            ("ContainersReady", are_containers_ready),
            ("Ready", are_containers_ready && items(&spec["readinessGates"]).all(is_open)),
        ];
        let init =
            items(&spec["initContainers"]).map(|container| self.container(container, is_sidecar(container)));
        let main = items(&spec["containers"]).map(|container| self.container(container, true));
        json!({
            "phase": match (self.is_deleting, self.exit_code()) {
                (false, _) => "Running",
                (true, 0) => "Succeeded",
                (true, _) => "Failed",
            },
            "startTime": Time(self.started),
            "hostIP": address,
            "hostIPs": [{"ip": address}],
            "conditions": conditions.map(|(r#type, is_true)| condition_at(self.pod, r#type, is_true, self.now)),
            "initContainerStatuses": init.collect::<Vec<_>>(),
            "containerStatuses": main.collect::<Vec<_>>(),
        })
    }

    fn container(&self, container: &Value, is_long_running: bool) -> Value {
        let ended = |code: i32, time: Timestamp| {
            let reason = if code == 0 { "Completed" } else { "Error" };
            json!({"terminated":
                {"exitCode": code, "reason": reason, "startedAt": Time(self.started), "finishedAt": Time(time)}})
        };
        let state = match (is_long_running, self.is_deleting) {
            (false, _) => ended(0, self.started),
            (true, true) => ended(self.exit_code(), self.now),
            (true, false) => json!({"running": {"startedAt": Time(self.started)}}),
        };
        json!({
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "restartCount": 0,
            "started": is_long_running && !self.is_deleting,
            "ready": !is_long_running || self.is_ready(container),
            "state": state,
        })
    }

    /// The containers' exit code on deletion. A server stops cleanly. A Job's Pod must die of SIGTERM, or the Job would
    /// count it as done.
    fn exit_code(&self) -> i32 {
        if self.pod["spec"]["restartPolicy"] == "Always" { 0 } else { 143 }
    }

    /// The containers that keep running: the sidecars and the main containers.
    fn long_running(&self) -> impl Iterator<Item = &Value> {
        let spec = &self.pod["spec"];
        items(&spec["initContainers"])
            .filter(|container| is_sidecar(container))
            .chain(items(&spec["containers"]))
    }

    fn ready_at(&self, container: &Value) -> Timestamp {
        let delay = container["readinessProbe"]["initialDelaySeconds"].as_i64().unwrap_or(0);
        self.started.checked_add(SignedDuration::from_secs(delay)).unwrap_or(Timestamp::MAX)
    }

    fn is_ready(&self, container: &Value) -> bool {
        !self.is_deleting && self.ready_at(container) <= self.now
    }
}

fn is_sidecar(init_container: &Value) -> bool {
    init_container["restartPolicy"] == "Always"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn pod(mut spec: Value) -> Value {
        let fields = spec.as_object_mut().unwrap();
        fields.entry("restartPolicy").or_insert(json!("Always"));
        fields.entry("containers").or_insert(json!([{"name": "main", "image": "web"}]));
        json!({"metadata": {}, "spec": spec, "status": {"phase": "Pending"}})
    }

    /// Stores the report that must be due, and returns the step after it.
    fn report(pod: &mut Value, second: i64) -> PodAction {
        let PodAction::WriteStatus(status) = next_action(pod, "127.64.0.1", at(second)) else {
            panic!("no report for {pod}")
        };
        pod["status"] = status;
        next_action(pod, "127.64.0.1", at(second))
    }

    fn delete(pod: &mut Value, grace: i32) {
        pod["metadata"] = json!({"deletionTimestamp": Time(at(30)), "deletionGracePeriodSeconds": grace});
    }

    #[test]
    fn init_containers_complete_and_sidecars_keep_running() {
        let mut pod =
            pod(json!({"initContainers": [{"name": "setup"}, {"name": "proxy", "restartPolicy": "Always"}]}));
        assert_eq!(report(&mut pod, 0), PodAction::Nothing);
        let status = &pod["status"];
        assert_eq!([&status["phase"], &condition(&pod, "Ready")["status"]], ["Running", "True"]);
        assert_eq!(status["initContainerStatuses"][0]["state"]["terminated"]["reason"], "Completed");
        for running in [&status["initContainerStatuses"][1], &status["containerStatuses"][0]] {
            assert!(running["ready"] == true && running["state"]["running"].is_object(), "{running}");
        }
    }

    #[test]
    fn readiness_waits_for_the_probes_delay_and_for_gates() {
        let containers = json!([{"name": "main", "readinessProbe": {"initialDelaySeconds": 5}}]);
        let mut pod = pod(json!({"containers": containers, "readinessGates": [{"conditionType": "Listed"}]}));
        let readiness =
            |pod: &Value| ["ContainersReady", "Ready"].map(|name| condition(pod, name)["status"] == "True");
        assert_eq!((report(&mut pod, 10), readiness(&pod)), (PodAction::WaitUntil(at(15)), [false, false]));
        assert_eq!((report(&mut pod, 15), readiness(&pod)), (PodAction::Nothing, [true, false]));
        pod["status"]["conditions"].as_array_mut().unwrap().push(json!({"type": "Listed", "status": "True"}));
        report(&mut pod, 20);
        assert_eq!(readiness(&pod), [true, true]);
        assert_eq!(condition(&pod, "ContainersReady")["lastTransitionTime"], json!(Time(at(15))));
    }

    #[test]
    fn a_deleted_pod_is_stopped_and_then_removed_once() {
        for (policy, phase) in [("Always", "Succeeded"), ("Never", "Failed")] {
            let mut pod = pod(json!({"restartPolicy": policy}));
            report(&mut pod, 0);
            delete(&mut pod, 30);
            assert_eq!(report(&mut pod, 1), PodAction::Remove);
            assert_eq!([&pod["status"]["phase"], &condition(&pod, "Ready")["status"]], [phase, "False"]);
            delete(&mut pod, 0);
            assert_eq!(next_action(&pod, "", at(2)), PodAction::Nothing);
        }
    }

    #[test]
    fn a_mirror_pod_is_left_alone() {
        let mut pod = pod(json!({}));
        pod["metadata"]["annotations"][mirror::ANNOTATION] = json!("hash");
        assert_eq!(next_action(&pod, "", at(0)), PodAction::Nothing);
    }

    #[test]
    fn a_pod_that_was_marked_finished_stays_so() {
        let mut pod = pod(json!({"restartPolicy": "Never"}));
        pod["status"]["phase"] = json!("Succeeded");
        assert_eq!(next_action(&pod, "", at(0)), PodAction::Nothing);
    }
}
