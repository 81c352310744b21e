//! RKE2 on Metal3. A cluster with no spare host is upgraded, and budgets hold each old Machine in its drain.

mod history;
mod hosts;
mod managers;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use self::history::{History, revision};
use self::hosts::{AGENT, Hosts, SERVERS};
use super::{assert_at_rest, start_capstan};
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{items, text};
use crate::support::{CAPSTAN, Test, condition, output, patiently};

const OLD: &str = "v1.33.5+rke2r1";
const NEW: &str = "v1.34.3+rke2r1";

/// The control plane or the workers.
struct Group {
    hosts: &'static [&'static str],
    kind: &'static str,
    /// Its key in the Cluster's status.
    counters: &'static str,
    /// How the Cluster's conditions about its Machines begin.
    prefix: &'static str,
}

const CONTROL_PLANE: Group = Group {
    hosts: &SERVERS,
    kind: "RKE2ControlPlane",
    counters: "controlPlane",
    prefix: "ControlPlaneMachines",
};
const WORKERS: Group =
    Group { hosts: &[AGENT], kind: "MachineDeployment", counters: "workers", prefix: "WorkerMachines" };

#[test]
#[ignore = "needs the managers of RKE2 and Metal3"]
fn an_upgrade_with_no_surge_does_not_look_finished_while_an_old_machine_drains() {
    live_through("cluster.yaml", |test, group| {
        match group.kind {
            "RKE2ControlPlane" => test.patch("RKE2ControlPlane/demo", json!({"spec": {"version": NEW}})),
            _ => test
                .patch("MachineDeployment/demo", json!({"spec": {"template": {"spec": {"version": NEW}}}})),
        };
    });
}

#[test]
#[ignore = "needs the managers of RKE2 and Metal3"]
fn a_topologys_upgrade_does_not_look_finished_either_and_its_workers_wait() {
    live_through("topology.yaml", |test, _| {
        test.patch("Cluster/demo", json!({"spec": {"topology": {"version": NEW}}}));
    });
}

fn live_through(manifest: &str, upgrade: impl Fn(&Test, &Group)) {
    let site = Site::start();
    let capstan = start_capstan(&site);
    let _managers = managers::start(&site);
    let test = site.namespace("demo");
    let mut hosts = Hosts::enroll(&test);
    let own_secrets = test.names("Secret");
    let [mut clusters, mut machines] = ["clusters", "machines"].map(|it| History::record(&site, it));

    for file in ["templates.yaml", manifest] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/providers/rke2").join(file);
        let objects = (fs::read_to_string(path).unwrap().replace("$VERSION", OLD))
            .replace("$HOST", &hosts.endpoint.ip().to_string())
            .replace("$PORT", &hosts.endpoint.port().to_string());
        // The API server takes a moment to reach new webhooks.
        patiently(|| test.try_apply(&objects).map_err(|(_, message)| message));
    }
    hosts.wait(|| CONTROL_PLANE.has_reached(&test, OLD));
    hosts.wait(|| WORKERS.has_reached(&test, OLD));
    assert_at_rest(&site, &capstan);

    let start = revision(&test.get("Cluster/demo"));
    SERVERS.into_iter().chain([AGENT]).for_each(|host| hosts.hold_drain(host));
    for group in [CONTROL_PLANE, WORKERS] {
        upgrade(&test, &group);
        for remaining in (0..group.hosts.len()).rev() {
            let machine = hosts.wait(|| group.held_machine(&test));
            if remaining == 0 {
                assert_hold_shows(&site, &capstan, &test, &group, &machine);
            }
            hosts.release_drain(text(&machine["status"]["nodeRef"]["name"]));
            let name = format!("Machine/{}", text(&machine["metadata"]["name"]));
            hosts.wait(|| test.try_get(&name).map_or(Ok(()), |_| Err(format!("the end of {name}"))));
        }
        hosts.wait(|| group.has_reached(&test, NEW));
    }
    assert_at_rest(&site, &capstan);
    assert_eq!(condition(&test.get("Cluster/demo"), "RollingOut")["status"], "False");
    assert_eq!(describe(&site)["blocking"], json!([]));
    let (clusters, machines) = (clusters.versions(), machines.versions());

    test.delete("Cluster/demo");
    hosts.wait(|| nothing_is_left(&test, &own_secrets));
    capstan.stop();

    let since_start = Vec::from_iter(clusters.into_iter().filter(|it| revision(it) > start));
    for group in [CONTROL_PLANE, WORKERS] {
        assert_never_looked_finished(&group, &since_start, &machines);
    }
    assert_workers_waited(&machines);
}

impl Group {
    fn has(&self, machine: &Value) -> bool {
        let is_server = machine["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_string();
        is_server == (self.kind == CONTROL_PLANE.kind)
    }

    fn is_complete(&self, cluster: &Value) -> bool {
        ["desiredReplicas", "replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"]
            .iter()
            .all(|counter| cluster["status"][self.counters][counter] == self.hosts.len())
    }

    fn has_reached(&self, test: &Test, version: &str) -> Result<(), String> {
        let cluster = test.get("Cluster/demo");
        if !self.is_complete(&cluster) || condition(&cluster, "Available")["status"] != "True" {
            return Err(format!("{} at {version}, with {:#}", self.kind, cluster["status"]));
        }
        let machines = test.list("Machine").into_iter().filter(|it| self.has(it));
        let running = Vec::from_iter(machines.map(|it| it["status"]["nodeInfo"]["kubeletVersion"].clone()));
        assert_eq!(running, vec![version; self.hosts.len()], "{} looks finished too soon", self.kind);
        Ok(())
    }

    fn held_machine(&self, test: &Test) -> Result<Value, String> {
        let is_held = |machine: &Value| {
            let deleting = condition(machine, "Deleting");
            deleting["reason"] == "DrainingNode"
                && text(&deleting["message"]).contains("The disruption budget")
        };
        let held = test.list("Machine").into_iter().find(is_held).ok_or("a budget to hold a drain")?;
        assert!(self.has(&held), "{} is drained out of turn", held["metadata"]["name"]);
        Ok(held)
    }
}

fn describe(site: &Site) -> Value {
    let printed = output(&mut site.command(CAPSTAN.into(), "describe demo --namespace demo --output json"));
    serde_json::from_str(&printed).unwrap()
}

/// `machine` is the last old one of its group. All controllers are first given the time to come to a wrong conclusion.
fn assert_hold_shows(site: &Site, capstan: &Pod, test: &Test, group: &Group, machine: &Value) {
    assert_at_rest(site, capstan);
    let name = text(&machine["metadata"]["name"]);
    let machine = test.get(&format!("Machine/{name}"));
    for r#type in ["Ready", "Available", "UpToDate"] {
        assert_eq!(condition(&machine, r#type)["status"], "False", "{type}");
    }
    // Providers that follow the old contract count Machines by this one.
    let old_view = json!({"status": machine["status"]["deprecated"]["v1beta1"]});
    assert_eq!(condition(&old_view, "Ready")["status"], "False");

    let cluster = test.get("Cluster/demo");
    for counter in ["readyReplicas", "availableReplicas", "upToDateReplicas"] {
        assert_eq!(cluster["status"][group.counters][counter], group.hosts.len() - 1, "{counter}");
    }
    assert_eq!(condition(&cluster, "RollingOut")["status"], "True");
    for suffix in ["Ready", "UpToDate"] {
        let said = condition(&cluster, &format!("{}{suffix}", group.prefix));
        assert!(said["status"] == "False" && text(&said["message"]).contains(name), "{said}");
    }

    let report = describe(site);
    let row = items(&report["cluster"]["children"]).iter().find(|it| it["kind"] == group.kind).unwrap();
    assert!(report["cluster"]["state"] != "Ready" && row["state"] != "Ready", "{report:#}");
    let blames_the_drain = |it: &Value| it["names"] == json!([name]) && it["reason"] == "DrainingNode";
    assert!(items(&report["blocking"]).iter().any(blames_the_drain), "{report:#}");
}

/// Checks every status of the Cluster, from the first that knows of an outdated Machine until the last such is gone.
fn assert_never_looked_finished(group: &Group, clusters: &[Value], machines: &[Value]) {
    let old = machines.iter().filter(|it| group.has(it) && it["spec"]["version"] == OLD);
    let end = old.map(revision).max().unwrap();
    let is_false =
        |it: &Value, suffix: &str| condition(it, &format!("{}{suffix}", group.prefix))["status"] == "False";
    let during =
        clusters.iter().skip_while(|it| !is_false(it, "UpToDate")).take_while(|it| revision(it) < end);
    let during = Vec::from_iter(during);
    assert!(during.iter().any(|it| is_false(it, "Ready")), "the watch missed the drains of {}", group.kind);
    for cluster in during {
        let is_short = |counter: &str| cluster["status"][group.counters][counter] != group.hosts.len();
        let is_truthful = is_false(cluster, "UpToDate")
            && is_short("upToDateReplicas")
            && condition(cluster, "RollingOut")["status"] != "False"
            && (!is_false(cluster, "Ready") || is_short("readyReplicas"));
        assert!(is_truthful, "{} had an old Machine at {:#}", group.kind, cluster["status"]);
    }
}

/// With no surge, there is a time when no old server is left and the last new one is not up.
fn assert_workers_waited(machines: &[Value]) {
    let before =
        machines.iter().take_while(|it| !WORKERS.has(it) || it["metadata"]["deletionTimestamp"].is_null());
    let ready =
        before.filter(|it| it["spec"]["version"] == NEW && condition(it, "Ready")["status"] == "True");
    let hosts = BTreeSet::from_iter(ready.map(|it| text(&it["status"]["nodeRef"]["name"])));
    assert_eq!(hosts, BTreeSet::from(SERVERS));
}

fn nothing_is_left(test: &Test, own_secrets: &[String]) -> Result<(), String> {
    const KINDS: [&str; 10] = [
        "Cluster",
        "Machine",
        "MachineDeployment",
        "MachineHealthCheck",
        "MachineSet",
        "Metal3Cluster",
        "Metal3Machine",
        "RKE2Config",
        "RKE2ControlPlane",
        "Secret",
    ];
    let left = KINDS.iter().flat_map(|kind| test.list(kind).into_iter().map(move |it| (*kind, it)));
    let mut left: Vec<String> = left
        .map(|(kind, it)| (kind, text(&it["metadata"]["name"]).to_owned()))
        .filter(|(kind, name)| *kind != "Secret" || !own_secrets.contains(name))
        .map(|(kind, name)| format!("{kind} {name}"))
        .collect();
    for host in test.list("BareMetalHost") {
        if host["spec"]["consumerRef"].is_object() || host["status"]["provisioning"]["state"] != "available" {
            left.push(format!("the use of host {}", host["metadata"]["name"]));
        }
    }
    left.is_empty().then_some(()).ok_or(format!("the end of {left:?}"))
}
