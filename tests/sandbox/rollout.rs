//! The samples' MachineDeployment rolls under the samples' workload, and watches see every state on the way.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::recording::{Recording, State};
use crate::support::scratch::{Scratch, succeed};
use crate::support::{condition, eventually};

const DEPLOYMENT: &str = "machinedeployment/demo-web";
const WORKERS: &str = "/apis/cluster.x-k8s.io/v1beta2/namespaces/default/machines?labelSelector=tier%3Dweb";
const PODS: &str = "/api/v1/namespaces/default/pods?labelSelector=app%3Dweb";

fn serving(state: &State) -> usize {
    let serves = |object: &&Value| {
        condition(object, "Ready")["status"] == "True" && object["metadata"]["deletionTimestamp"].is_null()
    };
    state.values().filter(serves).count()
}

/// The names of the objects that were ever so.
fn ever(history: &[State], holds: impl Fn(&Value) -> bool) -> BTreeSet<&String> {
    history.iter().flatten().filter(|(_, object)| holds(object)).map(|(name, _)| name).collect()
}

pub fn keeps_to_the_budget_and_the_surge(scratch: &Scratch, workload: &Path) {
    let management = scratch.dir.join("kubeconfig");
    for (kubeconfig, sample) in [(&*management, "machine-deployment.yaml"), (workload, "workload.yaml")] {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples").join(sample);
        succeed(scratch.kubectl_command(kubeconfig, "apply -f").arg(sample));
        scratch.manage(&format!(
            "wait {DEPLOYMENT} --timeout=4m --for=jsonpath={{.status.availableReplicas}}=5"
        ));
    }
    let wait_for_pods = || scratch.kubectl(workload, "rollout status deployment/web --timeout=2m");
    wait_for_pods();

    let machines = Recording::start(scratch, &management, WORKERS);
    let pods = Recording::start(scratch, workload, PODS);
    let patch = r#"{"spec":{"template":{"spec":{"infrastructureRef":{"name":"demo-web-v2"}}}}}"#;
    scratch.manage(&format!("patch {DEPLOYMENT} --type=merge --patch={patch}"));
    let old: Vec<&str> = machines.first.keys().map(String::as_str).collect();
    scratch.manage(&format!("wait machines {} --for=delete --timeout=8m", old.join(" ")));
    for counter in ["replicas", "upToDateReplicas", "availableReplicas"] {
        scratch.manage(&format!("wait {DEPLOYMENT} --timeout=2m --for=jsonpath={{.status.{counter}}}=5"));
    }
    scratch.manage(&format!("wait {DEPLOYMENT} --timeout=1m --for=condition=RollingOut=False"));
    wait_for_pods();
    let (machines, pods) = (machines.history(), pods.history());

    assert_eq!(pods.iter().map(serving).min(), Some(9), "the fewest Ready Pods");
    assert_eq!(machines.iter().map(State::len).max(), Some(6), "the most Machines");
    assert_eq!(machines.iter().map(serving).min(), Some(5), "the fewest Ready Machines");
    assert_eq!(ever(&machines, |_| true).len(), 10, "each Machine is replaced once");

    // Only the Eviction API gives a Pod this reason.
    let evicted = ever(&pods, |pod| condition(pod, "DisruptionTarget")["reason"] == "EvictionByEvictionAPI");
    let last = pods.last().unwrap();
    let gone: BTreeSet<_> =
        ever(&pods, |_| true).into_iter().filter(|name| !last.contains_key(*name)).collect();
    assert_eq!(gone, evicted);
    assert!(pods[0].keys().all(|name| gone.contains(name)) && serving(last) == 10, "{last:#?}");
    // Ten Pods were on five Nodes, so some drain had to wait between two of them.
    let names_the_budget = |machine: &Value| {
        let message = condition(machine, "Deleting")["message"].as_str().unwrap_or_default();
        message.contains("The disruption budget web needs")
            && evicted.iter().any(|pod| message.contains(*pod))
    };
    assert!(!ever(&machines, names_the_budget).is_empty(), "no drain was held by the budget");

    assert_only_the_new_remain(scratch, workload, &machines);
}

fn assert_only_the_new_remain(scratch: &Scratch, workload: &Path, machines: &[State]) {
    let new: BTreeSet<String> = machines.last().unwrap().keys().cloned().collect();
    let words = |text: String| text.split_whitespace().map(str::to_owned).collect::<BTreeSet<_>>();
    let names = "-l tier=web -o=jsonpath={.items[*].metadata.name}";
    assert_eq!(words(scratch.kubectl(workload, &format!("get nodes {names}"))), new);
    assert_eq!(words(scratch.manage(&format!("get localmachines {names}"))), new);
    assert_eq!(words(scratch.manage(&format!("get kubeadmconfigs {names}"))), new);
    let templates =
        r"get localmachines -l tier=web -o=jsonpath={..annotations.cluster\.x-k8s\.io/cloned-from-name}";
    assert_eq!(scratch.manage(templates), ["demo-web-v2"; 5].join(" "));
    for old in machines[0].keys() {
        assert!(!scratch.processes().iter().any(|line| line.contains(old)), "{old} still runs");
    }
    eventually(|| {
        let sets = words(scratch.manage(&format!("get machinesets {names}")));
        (sets.len() == 1).then_some(()).ok_or(format!("the old one of {sets:?} to go"))
    });
}
