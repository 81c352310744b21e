//! The real cluster autoscaler and kube-scheduler, set up from the text of docs/concepts/machine-deployments.md. The hosts are
//! scripted, and the management cluster stands in for the workload cluster.

use std::fs::{self, File};
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use capstan_api::names::annotation;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::interop::pod::free_port;
use crate::interop::{given, text};
use crate::support::fixtures::{hosted_cluster, workers};
use crate::support::provider::GROUP;
use crate::support::webhooks::{enforce, prepare};
use crate::support::{Process, Test, eventually, patiently};

const WORKERS: &str = "MachineDeployment/workers";
const ACCOUNT: &str = "autoscaler";
/// These only shorten its waits, which are up to 10 minutes.
const HASTE: [&str; 5] = [
    "--scan-interval=1s",
    "--scale-down-unneeded-time=2s",
    "--scale-down-delay-after-add=2s",
    "--unremovable-node-recheck-timeout=1s",
    "--node-delete-delay-after-taint=1s",
];
const SEVERAL_SCANS: Duration = Duration::from_secs(6);

/// The code block of the docs' section that contains `words`.
fn documented(words: &str) -> &'static str {
    let page = include_str!("../../docs/concepts/machine-deployments.md");
    let mut blocks = page.split_once("## The cluster autoscaler").unwrap().1.split("```").skip(1).step_by(2);
    blocks.find(|block| block.contains(words)).unwrap().split_once('\n').unwrap().1
}

struct Autoscaler {
    process: Process,
    folder: TempDir,
}

impl Autoscaler {
    fn start(test: &Test) -> Self {
        test.apply(documented("kind: Role").replace("infrastructure.cluster.x-k8s.io", GROUP));
        test.apply(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": ACCOUNT}}));
        test.apply(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": ACCOUNT},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "cluster-autoscaler"},
            "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": test.namespace}],
        }));
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str| folder.path().join(name);
        fs::write(file("management.kubeconfig"), test.management.kubeconfig_of(&test.namespace, ACCOUNT))
            .unwrap();
        fs::copy(&test.management.kubeconfig, file("workload.kubeconfig")).unwrap();

        let line = documented("--cloud-provider")
            .replace("namespace=default", &format!("namespace={}", test.namespace));
        let mut command = Command::new(fs::canonicalize(given("AUTOSCALER")).unwrap());
        command.args(line.split_whitespace().filter(|word| word.starts_with("--"))).args(HASTE);
        command.arg(format!("--address=127.0.0.1:{}", free_port())).env_clear().current_dir(folder.path());
        Self { process: Process::spawn(command.stderr(File::create(file("log")).unwrap())), folder }
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }
}

impl Drop for Autoscaler {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines = Vec::from_iter(log.lines());
            eprintln!("The autoscaler's log ends:\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
        }
    }
}

fn start_scheduler(test: &Test) -> Process {
    let mut scheduler = Command::new(test.management.bin_dir.join("kube-scheduler"));
    scheduler
        .args(["--secure-port=0", "--leader-elect=false", "--kubeconfig"])
        .arg(&test.management.kubeconfig);
    Process::spawn(scheduler.stderr(File::create(test.management.scratch.join("scheduler.log")).unwrap()))
}

fn replicas(test: &Test) -> Value {
    test.get(WORKERS)["spec"]["replicas"].take()
}

/// Adds a Pod that needs a Node of its own, and boots the Machine that the autoscaler asks for. Returns that Machine.
fn grow(test: &Test, pod: &str, count: usize) -> String {
    let container = json!({"name": "a", "image": "a", "resources": {"requests": {"cpu": "1500m"}}});
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 0});
    let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod}, "spec": spec});
    eventually(|| test.try_apply(&manifest).map_err(|(_, why)| why));
    let name = patiently(|| {
        let new = test.list("Machine").into_iter().find(|machine| machine["spec"]["providerID"].is_null());
        Ok(text(&new.ok_or("a new Machine")?["metadata"]["name"]).to_owned())
    });
    let machine = format!("Machine/{name}");
    crate::support::fixtures::boot(test, &name);

    // The pause stretches the moment in which the Node is Ready and still has its start-up taint.
    test.patch(&machine, json!({"metadata": {"annotations": {annotation::PAUSED: ""}}}));
    test.wait_condition(&machine, "Paused", "True");
    let (node, size) = (test.add_node(&name), json!({"cpu": "2", "memory": "4Gi", "pods": "110"}));
    test.patch_status(&node, json!({"capacity": size, "allocatable": size}));
    sleep(SEVERAL_SCANS);
    assert_eq!(replicas(test), count, "while the Node has its start-up taint");
    test.patch(&machine, json!({"metadata": {"annotations": {annotation::PAUSED: null}}}));

    test.wait_field(&format!("Pod/{pod}"), "/spec/nodeName", test.node_name(&name));
    sleep(SEVERAL_SCANS);
    assert_eq!(replicas(test), count);
    name
}

fn shrink(test: &Test, pod: &str, machine: &str, kept: &[&str]) {
    test.delete(&format!("Pod/{pod}"));
    patiently(|| (test.names("Machine") == kept).then_some(()).ok_or(format!("Machine {machine} to go")));
    test.wait_gone(&format!("Node/{}", test.node_name(machine)));
    assert_eq!(replicas(test), kept.len());
}

#[test]
#[ignore = "needs the cluster autoscaler"]
fn it_scales_from_and_to_zero_and_asks_for_no_machine_too_many() {
    let mut test = prepare("cluster,machine,machineset,machinedeployment");
    enforce(&mut test);
    hosted_cluster(&test);
    let mut deployment = workers("MachineDeployment", 0, &test.worker_template("demo", "small"));
    json_patch::merge(&mut deployment, &json!({"spec": {"replicas": null}}));
    json_patch::merge(&mut deployment, &serde_saphyr::from_str(documented("min-size")).unwrap());
    test.apply(&deployment);
    assert_eq!(replicas(&test), 0);
    let (_scheduler, mut autoscaler) = (start_scheduler(&test), Autoscaler::start(&test));

    let (first, second) = (grow(&test, "first", 1), grow(&test, "second", 2));
    test.apply(&deployment);
    assert_eq!(replicas(&test), 2);
    shrink(&test, "first", &first, &[&second]);
    shrink(&test, "second", &second, &[]);
    // By now it goes by the Nodes that it has seen, and not by the annotations.
    let third = grow(&test, "third", 1);
    shrink(&test, "third", &third, &[]);

    let is_birth = |write: &&String| write.starts_with("patch machines ") && write.ends_with(" 201");
    assert_eq!(test.writes().iter().filter(is_birth).count(), 3);
    autoscaler.process.assert_running();
    assert!(!autoscaler.log().contains("forbidden"));
    drop(autoscaler);
    test.finish();
}
