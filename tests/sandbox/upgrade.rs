//! A real control plane is upgraded and broken while a client writes to it, and watches see every state on the way.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::recording::{Recording, State, list, revision};
use crate::support::scratch::{Scratch, succeed};
use crate::support::{Client, condition, management, poll_until, signal};

const OLD: &str = "v1.33.4";
pub(super) const NEW: &str = "v1.34.3";
const MACHINES: &str =
    "/apis/cluster.x-k8s.io/v1beta2/namespaces/default/machines?labelSelector=cluster.x-k8s.io/control-plane";
const CONTROL_PLANES: &str = "/apis/controlplane.cluster.x-k8s.io/v1alpha1/namespaces/default/controlplanes?fieldSelector=metadata.name%3Ddemo";

/// The example with a ControlPlane and without its workers, at the older version.
pub(super) fn found(replicas: usize) -> (Scratch, PathBuf) {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    let sample =
        fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples/control-plane.yaml"))
            .unwrap();
    let documents: Vec<&str> = sample.split("---\n").filter(|text| !text.contains("demo-workers")).collect();
    let manifest =
        documents.join("---\n").replace(NEW, OLD).replace("replicas: 1", &format!("replicas: {replicas}"));
    fs::write(scratch.root.join("demo.yaml"), manifest).unwrap();
    scratch.manage(&format!("apply -f {}", scratch.root.join("demo.yaml").display()));
    wait_until_ready(&scratch);
    let kubeconfig = scratch.kubeconfig_of("demo");
    (scratch, kubeconfig)
}

/// The example's control plane, which is of either kind.
fn reference(scratch: &Scratch) -> String {
    scratch.manage("get cluster/demo -o=jsonpath={.spec.controlPlaneRef.kind}/demo")
}

pub(super) fn edit(scratch: &Scratch, spec: Value) {
    scratch.manage(&format!("patch {} --type=merge --patch={}", reference(scratch), json!({"spec": spec})));
}

pub(super) fn machines(scratch: &Scratch) -> State {
    list(scratch, &scratch.dir.join("kubeconfig"), MACHINES).0
}

pub(super) fn control_plane(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.manage(&format!("get {} -o json", reference(scratch)))).unwrap()
}

fn wait_until_ready(scratch: &Scratch) {
    wait_long(scratch, is_ready);
}

/// For what takes longer than the harness's patience.
#[track_caller]
fn wait_long(scratch: &Scratch, mut is_done: impl FnMut(&Value) -> bool) {
    poll_until(Instant::now() + Duration::from_mins(20), Duration::from_millis(200), || {
        let found = control_plane(scratch);
        is_done(&found)
            .then_some(())
            .ok_or_else(|| format!("a control plane whose status is {:#}", found["status"]))
    });
}

fn is_ready(control_plane: &Value) -> bool {
    if control_plane["kind"] == "KubeadmControlPlane" {
        // This kind has no one condition for it.
        let are = |status: &str, types: &[&str]| {
            types.iter().all(|it| condition(control_plane, it)["status"] == status)
        };
        return control_plane["status"]["observedGeneration"] == control_plane["metadata"]["generation"]
            && are("True", &["Available", "MachinesReady", "EtcdClusterHealthy"])
            && are("False", &["RollingOut", "ScalingUp", "ScalingDown", "Remediating"]);
    }
    let ready = condition(control_plane, "Ready");
    ready["status"] == "True" && ready["observedGeneration"] == control_plane["metadata"]["generation"]
}

/// As a health check does.
/// A health check that has no conditions to check marks only the Machines that ask for it.
fn mark(scratch: &Scratch, machine: &str) {
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/control-plane": ""}});
    let check = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "on-request"},
        "spec": {"clusterName": "demo", "selector": selector},
    });
    let file = scratch.root.join("health-check.json");
    fs::write(&file, check.to_string()).unwrap();
    succeed(scratch.kubectl_command(&scratch.dir.join("kubeconfig"), "apply -f").arg(file));
    scratch.manage(&format!("annotate machine/{machine} cluster.x-k8s.io/remediate-machine="));
}

/// Kills the manager whenever a Machine is seen to have reached another stage. Returns how often that was.
fn kill_at_every_stage(scratch: &Scratch) -> usize {
    let (mut last, mut kills) = (Value::Null, 0);
    wait_long(scratch, |found| {
        let stage = |machine: &Value| {
            json!([
                machine["status"]["phase"],
                condition(machine, "Deleting")["reason"],
                condition(machine, "EtcdMemberHealthy")["status"]
            ])
        };
        let stages: Value = machines(scratch).values().map(stage).collect();
        if std::mem::replace(&mut last, stages) != last && !is_ready(found) {
            signal("KILL", scratch.status()["managerPid"].as_u64().unwrap());
            succeed(&mut scratch.sandbox("up --no-example"));
            kills += 1;
        }
        is_ready(found)
    });
    kills
}

fn upgrade(scratch: &Scratch, workload: &Path, surge: usize, wait: impl FnOnce(&Scratch)) {
    let management = scratch.dir.join("kubeconfig");
    let (recorded, statuses) = (
        Recording::start(scratch, &management, MACHINES),
        Recording::start(scratch, &management, CONTROL_PLANES),
    );
    let (old, began, writer) = (recorded.first.clone(), Instant::now(), Client::start(workload));
    let strategy = json!({"rollingUpdate": {"maxSurge": surge}});
    let dns = json!({"spec": {"clusterConfiguration": {"dns": {"imageTag": "v1.12.1"}}}});
    edit(scratch, json!({"version": NEW, "rollout": {"strategy": strategy}, "bootstrap": dns}));
    wait(scratch);
    let (left, took, written) = (machines(scratch), began.elapsed(), writer.finish());
    println!("maxSurge {surge}: {took:.0?}, {written}");
    assert!(
        left.len() == old.len() && left.values().all(|machine| machine["spec"]["version"] == NEW),
        "{left:#?}"
    );

    written
        .assert_all_among(&scratch.kubectl(workload, "get configmaps -o=jsonpath={.items[*].metadata.name}"));

    let (history, statuses) = (recorded.history(), statuses.history());
    assert_eq!(history.iter().map(State::len).max(), Some(old.len() + surge), "the most Machines");
    let ever: BTreeSet<&String> = history.iter().flat_map(State::keys).collect();
    assert_eq!(ever.len(), 2 * old.len(), "each Machine is replaced once");
    // Both kinds are in one etcd, so their versions tell which write came first.
    let last_old = recorded.end_of_the_first();
    let generation = statuses[0]["demo"]["metadata"]["generation"].as_u64();
    for status in statuses.iter().map(|state| &state["demo"]) {
        let ready = condition(status, "Ready");
        if ready["status"] == "True" && ready["observedGeneration"].as_u64() > generation {
            assert!(revision(status) > last_old, "Ready while an old Machine was left: {status:#}");
            assert_eq!(status["status"]["versions"], json!([{"version": NEW, "replicas": old.len()}]));
        }
        assert_eq!(condition(status, "Available")["status"], "True", "{status:#}");
    }

    let images =
        "-n kube-system get daemonset/kube-proxy deployment/coredns -o=jsonpath={..containers[0].image}";
    assert_eq!(
        scratch.kubectl(workload, images),
        format!("registry.k8s.io/kube-proxy:{NEW} registry.k8s.io/coredns/coredns:v1.12.1")
    );
    assert!(scratch.kubectl(workload, "version").contains(&format!("Server Version: {NEW}")));
    assert_eq!(scratch.kubectl(workload, "get nodes -o name").lines().count(), old.len());
    let finished = control_plane(scratch);
    assert_eq!(condition(&finished, "EtcdClusterHealthy")["status"], "True");
    wait_long(scratch, |found| found["status"]["certificatesExpiry"]["machines"].is_string());
    let log = |name: &str| fs::read_to_string(scratch.dir.join(format!("management/{name}.log"))).unwrap();
    assert!(!log("provider").contains("cannot join at"), "a Machine came before its settings");
    assert_eq!(log("manager").lines().find(|line| line.contains(r#""level":"ERROR""#)), None);
}

pub fn a_dead_member_is_replaced_once_it_is_marked(scratch: &Scratch) {
    wait_until_ready(scratch);
    let before = machines(scratch);
    let dead = before.keys().next().unwrap();
    // A Node that has only just died is drained until it is known to be unreachable.
    edit(scratch, json!({"machineTemplate": {"spec": {"deletion": {"nodeDrainTimeoutSeconds": 5}}}}));
    wait_until_ready(scratch);
    scratch.kill_host(dead);
    wait_long(scratch, |found| {
        condition(found, "EtcdClusterHealthy")["status"] == "False" && !is_ready(found)
    });
    assert!(machines(scratch).values().all(|machine| machine["metadata"]["deletionTimestamp"].is_null()));
    assert_eq!(condition(&control_plane(scratch), "Available")["status"], "True");

    mark(scratch, dead);
    wait_until_ready(scratch);
    let after = machines(scratch);
    assert_eq!(before.keys().filter(|name| !after.contains_key(*name)).collect::<Vec<_>>(), [dead]);
    assert_eq!(control_plane(scratch)["status"]["lastRemediation"]["machine"], *dead);
}

mod long {
    use super::*;

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn a_mistyped_version_is_corrected_and_one_member_hands_over_to_the_next() {
        let (scratch, workload) = found(1);
        edit(&scratch, json!({"version": "v1.34.33"}));
        wait_long(&scratch, |found| found["status"]["replicas"] == 2);
        edit(&scratch, json!({"version": OLD}));
        wait_until_ready(&scratch);
        upgrade(&scratch, &workload, 1, wait_until_ready);
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn three_members_are_upgraded_with_a_surge_then_all_deleted_at_once_and_scaled_down() {
        let (scratch, workload) = found(3);
        upgrade(&scratch, &workload, 1, wait_until_ready);
        scratch.manage("delete machines --all --timeout=15m");
        wait_until_ready(&scratch);
        let nodes = scratch.kubectl(&workload, "get nodes -o=jsonpath={.items[*].metadata.name}");
        assert!(nodes.split(' ').eq(machines(&scratch).keys()), "{nodes}");
        edit(&scratch, json!({"replicas": 1}));
        wait_until_ready(&scratch);
        assert_eq!(scratch.kubectl(&workload, "get nodes -o name").lines().count(), 1);
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn three_members_are_upgraded_with_no_spare_host_and_then_lose_quorum() {
        let (scratch, workload) = found(3);
        upgrade(&scratch, &workload, 0, wait_until_ready);
        a_dead_member_is_replaced_once_it_is_marked(&scratch);

        let before = machines(&scratch);
        let dead: Vec<&String> = before.keys().take(2).collect();
        let killed = Instant::now();
        dead.iter().for_each(|name| scratch.kill_host(name));
        dead.iter().for_each(|name| mark(&scratch, name));
        edit(&scratch, json!({"bootstrap": {"spec": {"verbosity": 1}}}));
        wait_long(&scratch, |found| condition(found, "Available")["status"] != "True");
        println!("Available was True for {:.0?} after quorum was lost", killed.elapsed());
        let message = condition(&control_plane(&scratch), "Available")["message"].to_string();
        assert!(message.contains("lost quorum is a possible cause"), "{message}");
        signal("KILL", scratch.status()["managerPid"].as_u64().unwrap());
        succeed(&mut scratch.sandbox("up --no-example"));
        // Longer than an outdated Machine is allowed to ail.
        std::thread::sleep(Duration::from_secs(70));
        let after = machines(&scratch);
        assert!(
            after.keys().eq(before.keys())
                && after.values().all(|it| it["metadata"]["deletionTimestamp"].is_null())
        );
        assert_ne!(condition(&control_plane(&scratch), "Available")["status"], "True");

        // One host coming back is enough.
        edit(&scratch, json!({"bootstrap": {"spec": {"verbosity": null}}}));
        scratch.power_on(dead[0]);
        wait_until_ready(&scratch);
        assert!(dead.iter().all(|name| !machines(&scratch).contains_key(*name)));
    }

    #[test]
    #[ignore = "slow: part of make test-long"]
    fn an_upgrade_survives_its_manager_being_killed_at_every_stage() {
        for surge in [1, 0] {
            let (scratch, workload) = found(3);
            upgrade(&scratch, &workload, surge, |scratch| {
                let kills = kill_at_every_stage(scratch);
                println!("the manager was killed {kills} times");
                assert!(kills >= 6);
            });
        }
    }
}
