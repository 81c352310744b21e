//! The sample class makes a real cluster, and one edit upgrades it.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::recording::{Recording, State};
use crate::support::scratch::{Scratch, succeed};
use crate::support::{CAPSTAN, eventually, management};

const MACHINES: &str = "/apis/cluster.x-k8s.io/v1beta2/namespaces/default/machines?labelSelector=cluster.x-k8s.io/cluster-name=classy";

fn versions(state: &State, is_control_plane: bool) -> Vec<&str> {
    let is_chosen = |it: &&Value| {
        it["metadata"]["labels"]["cluster.x-k8s.io/control-plane"].is_string() == is_control_plane
    };
    state.values().filter(is_chosen).filter_map(|machine| machine["spec"]["version"].as_str()).collect()
}

fn wait_until_done(scratch: &Scratch, version: &str) {
    let summary = |role: &str| format!("{{.status.{role}.versions[0].version}}={version}");
    for awaited in [
        format!("jsonpath={}", summary("controlPlane")),
        format!("jsonpath={}", summary("workers")),
        "condition=TopologyReconciled".to_owned(),
        "jsonpath={.status.workers.availableReplicas}=3".to_owned(),
        "jsonpath={.status.workers.replicas}=3".to_owned(),
        "condition=Available".to_owned(),
    ] {
        scratch.manage(&format!("wait cluster/classy --timeout=8m --for={awaited}"));
    }
}

#[test]
fn one_edit_upgrades_the_control_plane_and_then_the_workers_as_the_plan_said() {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    let management = scratch.dir.join("kubeconfig");
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples/cluster-class.yaml");
    succeed(scratch.kubectl_command(&management, "apply -f").arg(&sample));
    wait_until_done(&scratch, "v1.33.4");
    let workload = scratch.kubeconfig_of("classy");
    let nodes = |label: &str| {
        scratch.kubectl(&workload, &format!("get nodes -l {label} -o=jsonpath={{..kubeletVersion}}"))
    };
    assert_eq!([nodes("tier=web"), nodes("tier=batch")], ["v1.33.4 v1.33.4", "v1.33.4"]);

    let edited = scratch.root.join("edited.yaml");
    fs::write(&edited, fs::read_to_string(&sample).unwrap().replace("version: v1.33.4", "version: v1.34.3"))
        .unwrap();
    let plan = |file: &Path| {
        Command::new(CAPSTAN).args(["plan", "-f"]).arg(file).env("KUBECONFIG", &management).output().unwrap()
    };
    assert_eq!(plan(&sample).status.code(), Some(0), "{:?}", plan(&sample));
    let foreseen = String::from_utf8(plan(&edited).stdout).unwrap();
    assert!(
        foreseen.ends_with("3 Machines replaced; 1 left for the provider to replace or keep.\n"),
        "{foreseen}"
    );

    let recording = Recording::start(&scratch, &management, MACHINES);
    succeed(scratch.kubectl_command(&management, "apply -f").arg(&edited));
    wait_until_done(&scratch, "v1.34.3");
    let history = recording.history();
    for state in history.iter().filter(|state| versions(state, false).contains(&"v1.34.3")) {
        assert_eq!(versions(state, true), ["v1.34.3"], "a worker is ahead of the control plane");
    }
    let ever: std::collections::BTreeSet<&String> = history.iter().flat_map(State::keys).collect();
    assert_eq!(ever.len(), 8, "each Machine is replaced once");
    // A pool's Node is deleted after its host has gone.
    eventually(|| {
        let found = [nodes("tier=web"), nodes("tier=batch")];
        (found == ["v1.34.3 v1.34.3", "v1.34.3"])
            .then_some(())
            .ok_or(format!("new Nodes alone, not {found:?}"))
    });

    scratch.manage("delete cluster classy --timeout=3m");
    let log = fs::read_to_string(scratch.dir.join("management/manager.log")).unwrap();
    assert_eq!(log.lines().find(|line| line.contains(r#""level":"ERROR""#)), None);
}
