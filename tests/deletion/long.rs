//! Deletions in the sandbox's real clusters.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::scratch::{Scratch, sample, succeed};
use crate::support::{condition, eventually, management};

fn items(scratch: &Scratch, kinds: &str) -> Vec<Value> {
    let mut list: Value = serde_json::from_str(&scratch.manage(&format!("get {kinds} -o json"))).unwrap();
    serde_json::from_value(list["items"].take()).unwrap()
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn apply(scratch: &Scratch, kubeconfig: &Path, objects: Vec<Value>) {
    let file = scratch.root.join("objects.json");
    fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string()).unwrap();
    succeed(scratch.kubectl_command(kubeconfig, "apply -f").arg(file));
}

/// Ten deployments of one Machine, and the deployment `many` with ten.
fn add_twenty_workers(scratch: &Scratch) {
    let mut objects: Vec<Value> =
        serde_saphyr::from_multiple(&fs::read_to_string(sample("machine-deployment.yaml")).unwrap()).unwrap();
    let model = objects.pop().unwrap();
    for (name, replicas) in (0..10).map(|index| (format!("one-{index}"), 1)).chain([("many".to_owned(), 10)])
    {
        let mut deployment = model.clone();
        deployment["metadata"]["name"] = name.into();
        deployment["spec"]["replicas"] = replicas.into();
        objects.push(deployment);
    }
    apply(scratch, &scratch.dir.join("kubeconfig"), objects);
    scratch.manage("wait cluster/demo --timeout=8m --for=jsonpath={.status.workers.availableReplicas}=22");
}

#[test]
#[ignore = "slow"]
fn foreground_deletions_wait_for_a_budget_and_a_deleted_control_plane_keeps_serving() {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up"));
    let workload = scratch.kubeconfig_of("demo");
    add_twenty_workers(&scratch);
    let workers = items(&scratch, "machines -l tier=web");
    assert_eq!(workers.len(), 20);

    let pod = |machine: &Value| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name(machine), "labels": {"app": "web"}},
            "spec": {"nodeName": machine["status"]["nodeRef"]["name"], "containers": [{"name": "web", "image": "none"}]},
        })
    };
    let budget = json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
        "spec": {"minAvailable": 20, "selector": {"matchLabels": {"app": "web"}}},
    });
    apply(&scratch, &workload, workers.iter().map(pod).chain([budget]).collect());
    scratch.kubectl(&workload, "wait pdb/web --timeout=2m --for=jsonpath={.status.currentHealthy}=20");

    let targets: Vec<String> = Vec::from_iter(workers.iter().map(|machine| {
        match machine["metadata"]["labels"]["cluster.x-k8s.io/deployment-name"].as_str().unwrap() {
            "many" => format!("machine/{}", name(machine)),
            deployment => format!("machinedeployment/{deployment}"),
        }
    }));
    for target in &targets {
        scratch.manage(&format!("delete {target} --cascade=foreground --wait=false"));
    }
    eventually(|| {
        let is_blocked = |machine: &&Value| {
            condition(machine, "Deleting")["message"].to_string().contains("can spare none")
        };
        let blocked = items(&scratch, "machines").iter().filter(is_blocked).count();
        (blocked == 20).then_some(()).ok_or(format!("20 blocked drains, not {blocked}"))
    });
    let hosts = items(&scratch, "localmachines");
    assert!(workers.iter().all(|machine| hosts.iter().any(|host| name(host) == name(machine))));
    assert!(hosts.iter().all(|host| host["metadata"]["deletionTimestamp"].is_null()), "{hosts:#?}");

    scratch.kubectl(&workload, r#"patch pdb/web --type=merge --patch={"spec":{"minAvailable":0}}"#);
    scratch.manage(&format!("wait {} --for=delete --timeout=4m", targets.join(" ")));
    assert_eq!(scratch.kubectl(&workload, "get pods -o name"), "");

    let keys = || scratch.manage("get secrets demo-ca demo-etcd demo-proxy demo-sa -o=jsonpath={..data}");
    let before = keys();
    for policy in ["background", "foreground"] {
        scratch.manage(&format!("delete kubeadmcontrolplane demo --cascade={policy} --wait=false"));
        let reason = r#"{.status.conditions[?(@.type=="Deleting")].reason}=WaitingForWorkersDeletion"#;
        scratch.manage(&format!("wait kubeadmcontrolplane/demo --timeout=1m --for=jsonpath={reason}"));
    }
    // A new Node proves that the control plane still works, and gives the garbage collector time to do harm.
    scratch.manage("scale machinepool demo-workers --replicas=3");
    scratch.manage("wait machinepool/demo-workers --timeout=3m --for=jsonpath={.status.readyReplicas}=3");
    let control_plane = items(&scratch, "machines -l cluster.x-k8s.io/control-plane");
    assert!(matches!(&control_plane[..], [only] if only["metadata"]["deletionTimestamp"].is_null()));
    assert_eq!(scratch.kubectl(&workload, "get --raw /readyz"), "ok");
    assert_eq!(keys(), before);

    let management = scratch.dir.join("kubeconfig");
    // The Cluster comes first in the file, and its deletion can remove the other objects before kubectl does.
    succeed(
        scratch
            .kubectl_command(&management, "delete --timeout=5m --ignore-not-found -f")
            .arg(sample("demo.yaml")),
    );
    assert_nothing_is_left(&scratch);
}

#[test]
#[ignore = "slow"]
fn deleting_a_namespace_ends_its_clusters() {
    management();
    let scratch = Scratch::new();
    succeed(&mut scratch.sandbox("up --no-example"));
    scratch.manage("create namespace shop");
    succeed(
        scratch.kubectl_command(&scratch.dir.join("kubeconfig"), "apply -n shop -f").arg(sample("demo.yaml")),
    );
    scratch.manage("wait -n shop cluster/demo --timeout=5m --for=condition=Available");
    scratch.manage("delete namespace shop --timeout=5m");
    assert_nothing_is_left(&scratch);
}

fn assert_nothing_is_left(scratch: &Scratch) {
    eventually(|| {
        let left =
            scratch.manage("get machines,localmachines,secrets -A -l cluster.x-k8s.io/cluster-name -o name");
        left.is_empty().then_some(()).ok_or(format!("the end of {left}"))
    });
    let status = scratch.status();
    assert!(
        status["processes"].as_object().unwrap().keys().all(|name| name.starts_with("management/")),
        "{status}"
    );
    assert_eq!(scratch.manager_errors(), [""; 0]);
}
