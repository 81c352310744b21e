//! The simulated kubelet's Pods. No container runs: each Pod is reported as a healthy one would be, until it is deleted.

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

#[derive(Debug, PartialEq)]
enum Step {
    Report(Value),
    Remove,
    WaitUntil(Timestamp),
    Rest,
}

impl Pods<'_> {
    pub async fn run(&self) -> Infallible {
        let mut failures = 0;
        loop {
            let started = Instant::now();
            if let Err(error) = self.follow().await {
                tracing::warn!("cannot watch the Node's Pods: {error:#}");
            }
            failures = if started.elapsed() > RECONNECT.longest { 1 } else { failures + 1 };
            sleep(RECONNECT.after(failures)).await;
        }
    }

    /// Returns when the server ends the watch.
    async fn follow(&self) -> Result<()> {
        // The Node authorizer lets a kubelet list Pods only with this selector.
        let own = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.node);
        let list = self.client.get(&own).await?;
        let mut changes =
            Box::pin(self.client.watch(&own, text(&list["metadata"]["resourceVersion"])).await?);
        let uid = |pod: &Value| text(&pod["metadata"]["uid"]).to_owned();
        // The Pods that need a step, and when.
        let mut agenda: BTreeMap<String, (Timestamp, Value)> =
            items(&list["items"]).map(|pod| (uid(pod), (Timestamp::now(), pod.clone()))).collect();
        loop {
            for (uid, (due, pod)) in std::mem::take(&mut agenda) {
                let due = if due <= Timestamp::now() { self.advance(&pod).await } else { Some(due) };
                agenda.extend(due.map(|due| (uid, (due, pod))));
            }
            let next = agenda.values().map(|(due, _)| *due).min().unwrap_or(Timestamp::MAX);
            let calm = next.duration_since(Timestamp::now()).try_into().unwrap_or_default();
            let Ok(change) = tokio::time::timeout(calm, changes.try_next()).await else { continue };
            let Some(mut change) = change? else { return Ok(()) };
            let pod = change["object"].take();
            if change["type"] == "DELETED" {
                agenda.remove(&uid(&pod));
            } else {
                agenda.insert(uid(&pod), (Timestamp::now(), pod));
            }
        }
    }

    /// Returns when to try again, should the Pod not change before then. One that is refused holds up no other.
    async fn advance(&self, pod: &Value) -> Option<Timestamp> {
        let metadata = &pod["metadata"];
        let path =
            format!("/api/v1/namespaces/{}/pods/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        let now = Timestamp::now();
        let result = match step(pod, &self.address, now) {
            Step::Rest => return None,
            Step::WaitUntil(time) => return Some(time),
            Step::Report(status) => {
                let patch =
                    json!({"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status});
                self.client.patch(&format!("{path}/status"), &patch).await
            }
            Step::Remove => self.client.delete(&path, &removal(pod)).await,
        };
        let error = result.with_context(|| format!("cannot update {path}")).err()?;
        tracing::warn!("{error:#}");
        Some(now + RETRY)
    }
}

/// The options with which a kubelet ends a deletion.
pub(super) fn removal(pod: &Value) -> Value {
    json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}})
}

/// One of the Pod's conditions as it should be, which is the one that it has unless the status changes.
pub(super) fn condition_at(pod: &Value, r#type: &str, holds: bool, now: Timestamp) -> Value {
    let (live, status) = (condition(pod, r#type), if holds { "True" } else { "False" });
    if live["status"] == status {
        return live.clone();
    }
    // The nulls clear what the scheduler or the Node controller said.
    json!({"type": r#type, "status": status, "lastTransitionTime": Time(now), "reason": null, "message": null})
}

fn step(pod: &Value, address: &str, now: Timestamp) -> Step {
    let (metadata, live) = (&pod["metadata"], &pod["status"]);
    if metadata["annotations"][mirror::ANNOTATION].is_string() {
        return Step::Rest;
    }
    let is_leaving = !metadata["deletionTimestamp"].is_null();
    if matches!(text(&live["phase"]), "Succeeded" | "Failed") {
        // With no grace left, only finalizers hold the Pod.
        let is_held = is_leaving && metadata["deletionGracePeriodSeconds"] != 0;
        return if is_held { Step::Remove } else { Step::Rest };
    }
    let life = Life { pod, started: text(&live["startTime"]).parse().unwrap_or(now), now, is_leaving };
    let wanted = life.status(address);
    let is_news = |new: &Value| condition(pod, text(&new["type"]))["status"] != new["status"];
    if wanted["phase"] != live["phase"] || items(&wanted["conditions"]).any(is_news) {
        return Step::Report(wanted);
    }
    life.lasting()
        .map(|container| life.ready_at(container))
        .max()
        .filter(|time| now < *time)
        .map_or(Step::Rest, Step::WaitUntil)
}

/// A Pod whose init containers take no time, and whose probes pass at the first try.
struct Life<'a> {
    pod: &'a Value,
    started: Timestamp,
    now: Timestamp,
    is_leaving: bool,
}

impl Life<'_> {
    fn status(&self, address: &str) -> Value {
        let spec = &self.pod["spec"];
        let are_containers_ready = self.lasting().all(|container| self.is_ready(container));
        let is_open = |gate: &Value| condition(self.pod, text(&gate["conditionType"]))["status"] == "True";
        let conditions = [
            ("PodScheduled", true),
            ("PodReadyToStartContainers", !self.is_leaving),
            ("Initialized", true),
            ("ContainersReady", are_containers_ready),
            ("Ready", are_containers_ready && items(&spec["readinessGates"]).all(is_open)),
        ];
        let init =
            items(&spec["initContainers"]).map(|container| self.container(container, is_sidecar(container)));
        let main = items(&spec["containers"]).map(|container| self.container(container, true));
        json!({
            "phase": match (self.is_leaving, self.exit_code()) {
                (false, _) => "Running",
                (true, 0) => "Succeeded",
                (true, _) => "Failed",
            },
            "startTime": Time(self.started),
            "hostIP": address,
            "hostIPs": [{"ip": address}],
            "conditions": conditions.map(|(r#type, holds)| condition_at(self.pod, r#type, holds, self.now)),
            "initContainerStatuses": init.collect::<Vec<_>>(),
            "containerStatuses": main.collect::<Vec<_>>(),
        })
    }

    fn container(&self, container: &Value, is_lasting: bool) -> Value {
        let ended = |code: i32, time: Timestamp| {
            let reason = if code == 0 { "Completed" } else { "Error" };
            json!({"terminated":
                {"exitCode": code, "reason": reason, "startedAt": Time(self.started), "finishedAt": Time(time)}})
        };
        let state = match (is_lasting, self.is_leaving) {
            (false, _) => ended(0, self.started),
            (true, true) => ended(self.exit_code(), self.now),
            (true, false) => json!({"running": {"startedAt": Time(self.started)}}),
        };
        json!({
            "name": container["name"],
            "image": container["image"],
            "imageID": "",
            "restartCount": 0,
            "started": is_lasting && !self.is_leaving,
            "ready": !is_lasting || self.is_ready(container),
            "state": state,
        })
    }

    /// A server stops cleanly. A Job's Pod dies of SIGTERM, or the Job would count it as done.
    fn exit_code(&self) -> i32 {
        if self.pod["spec"]["restartPolicy"] == "Always" { 0 } else { 143 }
    }

    fn lasting(&self) -> impl Iterator<Item = &Value> {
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
        !self.is_leaving && self.ready_at(container) <= self.now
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
    fn report(pod: &mut Value, second: i64) -> Step {
        let Step::Report(status) = step(pod, "127.64.0.1", at(second)) else { panic!("no report for {pod}") };
        pod["status"] = status;
        step(pod, "127.64.0.1", at(second))
    }

    fn delete(pod: &mut Value, grace: i32) {
        pod["metadata"] = json!({"deletionTimestamp": Time(at(30)), "deletionGracePeriodSeconds": grace});
    }

    #[test]
    fn init_containers_complete_and_sidecars_keep_running() {
        let mut pod =
            pod(json!({"initContainers": [{"name": "setup"}, {"name": "proxy", "restartPolicy": "Always"}]}));
        assert_eq!(report(&mut pod, 0), Step::Rest);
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
        assert_eq!((report(&mut pod, 10), readiness(&pod)), (Step::WaitUntil(at(15)), [false, false]));
        assert_eq!((report(&mut pod, 15), readiness(&pod)), (Step::Rest, [true, false]));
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
            assert_eq!(report(&mut pod, 1), Step::Remove);
            assert_eq!([&pod["status"]["phase"], &condition(&pod, "Ready")["status"]], [phase, "False"]);
            delete(&mut pod, 0);
            assert_eq!(step(&pod, "", at(2)), Step::Rest);
        }
    }

    #[test]
    fn a_mirror_pod_is_left_alone() {
        let mut pod = pod(json!({}));
        pod["metadata"]["annotations"][mirror::ANNOTATION] = json!("hash");
        assert_eq!(step(&pod, "", at(0)), Step::Rest);
    }

    #[test]
    fn a_pod_that_was_marked_finished_stays_so() {
        let mut pod = pod(json!({"restartPolicy": "Never"}));
        pod["status"]["phase"] = json!("Succeeded");
        assert_eq!(step(&pod, "", at(0)), Step::Rest);
    }
}
