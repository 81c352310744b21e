//! What the user does to the fleet, and how it is known to be done.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use capstan_api::names::label;
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::simulator::{self, Change};
use crate::support::provider::{self, GROUP};
use crate::support::{Management, Process, Test, finished_workers, setting};

const CORE: &str = "/apis/cluster.x-k8s.io/v1beta2/namespaces/fleet";
/// With no change to any Cluster or host for this long, the manager is stuck.
const PATIENCE: Duration = Duration::from_mins(10);

/// The deployment that gets the edit after a restart.
const FIRST_DEPLOYMENT: &str = "main";

#[derive(Clone, Copy)]
pub struct Size {
    pub clusters: usize,
    /// In each cluster.
    pub deployments: usize,
    /// In each deployment.
    pub workers: usize,
    /// Beyond the two in `class.yaml`.
    pub patches: usize,
}

impl Size {
    pub fn from_settings() -> Self {
        let [clusters, deployments, workers, patches] =
            ["CLUSTERS", "DEPLOYMENTS", "WORKERS", "PATCHES"].map(setting);
        Self { clusters, deployments, workers, patches }
    }

    pub fn hosts(self) -> usize {
        self.clusters * self.deployments * self.workers
    }
}

pub struct Fleet {
    /// First, so that it ends before its cluster does.
    _simulator: Process,
    test: Test,
    size: Size,
    client: kube::Client,
    seen: Arc<Mutex<Seen>>,
    runtime: Runtime,
}

#[derive(Default)]
struct Seen {
    /// With their [`finished_workers`].
    clusters: HashMap<String, Option<u64>>,
    /// The size of each.
    hosts: HashMap<String, Value>,
    /// The replicas asked of each cluster's first deployment.
    deployments: HashMap<String, Value>,
    changes: u64,
}

fn note<T>(objects: &mut HashMap<String, T>, change: Change, read: impl Fn(&Value) -> T) {
    let name = |object: &Value| object["metadata"]["name"].as_str().unwrap().to_owned();
    match change {
        Change::Stored(object) => objects.insert(name(&object), read(&object)),
        Change::Deleted(object) => objects.remove(&name(&object)),
        Change::Listed => None,
    };
}

/// It has a condition and a template, and applies to each deployment.
fn further_patch(number: usize) -> Value {
    let resources = json!({"machineDeploymentClass": {"names": ["worker"]}});
    let selector = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "InfraMachineTemplate", "matchResources": resources});
    let template = format!("{{{{ .region }}}}-{{{{ .builtin.machineDeployment.topologyName }}}}-{number}");
    let change = json!({"op": "add", "path": format!("/spec/template/spec/tag{number}"), "valueFrom": {"template": template}});
    json!({
        "name": format!("tag-{number}"),
        "enabledIf": "{{ gt (int .maxPods) 0 }}",
        "definitions": [{"selector": selector, "jsonPatches": [change]}],
    })
}

impl Fleet {
    /// Installs and starts the provider, and applies the class.
    pub fn prepare(management: &Arc<Management>, size: Size) -> Self {
        management.install(&provider::crds());
        let test = Test::within(management, "fleet");
        let mut objects: Vec<Value> = serde_saphyr::from_multiple(include_str!("class.yaml")).unwrap();
        let patches = objects.last_mut().unwrap()["spec"]["patches"].as_array_mut().unwrap();
        patches.extend((0..size.patches).map(further_patch));
        objects.iter().for_each(|object| test.apply(object));
        test.wait_condition("ClusterClass/standard", "VariablesReady", "True");
        let process = Process::spawn(
            Command::new(std::env::current_exe().unwrap())
                .args(["simulator::process", "--exact", "--ignored", "--nocapture"])
                .env("SIMULATOR_KUBECONFIG", &management.kubeconfig)
                .stdout(Stdio::null()),
        );

        let (runtime, seen) = (Runtime::new().unwrap(), Arc::<Mutex<Seen>>::default());
        let client = runtime.block_on(simulator::connect(&management.kubeconfig));
        let (watcher, shared) = (client.clone(), seen.clone());
        runtime.spawn(async move {
            let changed = || {
                let mut seen = shared.lock();
                seen.changes += 1;
                seen
            };
            let (clusters, hosts) = (format!("{CORE}/clusters"), format!("/apis/{GROUP}/v1/inframachines"));
            let deployments = format!("{CORE}/machinedeployments");
            tokio::join!(
                simulator::follow(&watcher, &deployments, |change| {
                    if let Change::Stored(found) = change
                        && found["metadata"]["labels"][label::TOPOLOGY_DEPLOYMENT] == FIRST_DEPLOYMENT
                    {
                        let cluster = found["spec"]["clusterName"].as_str().unwrap().to_owned();
                        shared.lock().deployments.insert(cluster, found["spec"]["replicas"].clone());
                    }
                }),
                simulator::follow(&watcher, &clusters, |change| note(
                    &mut changed().clusters,
                    change,
                    finished_workers
                )),
                simulator::follow(&watcher, &hosts, |change| {
                    note(&mut changed().hosts, change, |host| host["spec"]["size"].clone())
                }),
            );
        });
        Self { _simulator: process, test, size, client, seen, runtime }
    }

    /// Of patches to objects as large as a Machine, from 16 clients, with no webhook and no watcher.
    pub fn write_rate(&self) -> f64 {
        const WRITES: usize = 2000;
        let fields: Value =
            (0..40).map(|number| (format!("field{number}"), "a value of some length")).collect();
        (0..16).for_each(|number| self.test.provide(&format!("InfraMachinePool/{number}"), fields.clone()));
        let start = Instant::now();
        self.send_all((0..WRITES).map(|count| {
            (
                "PATCH",
                self.test.path(&format!("InfraMachinePool/{}", count % 16)),
                json!({"spec": {"count": count}}),
            )
        }));
        WRITES as f64 / start.elapsed().as_secs_f64()
    }

    pub fn create(&self) {
        let names = (1..self.size.deployments).map(|number| format!("group-{number}"));
        let deployment = |name| json!({"class": "worker", "name": name, "replicas": self.size.workers});
        let deployments =
            Value::from_iter([FIRST_DEPLOYMENT.to_owned()].into_iter().chain(names).map(deployment));
        let workers = json!({"machineDeployments": deployments});
        let spec =
            json!({"topology": {"classRef": {"name": "standard"}, "version": "v1.34.3", "workers": workers}});
        self.send_all(self.names().map(|name| {
            let cluster =
                json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name}, "spec": spec});
            ("POST", format!("{CORE}/clusters"), cluster)
        }));
        self.wait_for_hosts("small", self.size.hosts());
    }

    pub fn roll(&self) {
        let path = "/spec/workers/machineDeployments/0/infrastructure/templateRef/name";
        let patch = json!([{"op": "replace", "path": path, "value": "large"}]);
        let class = self.test.path("ClusterClass/standard");
        self.test.management.request("PATCH", &class, "application/json-patch+json", &patch).unwrap();
        self.wait_for_hosts("large", self.size.hosts());
    }

    /// Adds a worker to the Cluster that is listed last, and then to the one before. Returns the time until each one's
    /// MachineDeployment has the new count.
    pub fn edit_two(&self, size: &str) -> Vec<Duration> {
        let edit = |name: String| {
            let path = "/spec/topology/workers/machineDeployments/0/replicas";
            let patch = json!([{"op": "replace", "path": path, "value": self.size.workers + 1}]);
            let (cluster, start) = (self.test.path(&format!("Cluster/{name}")), Instant::now());
            self.test.management.request("PATCH", &cluster, "application/json-patch+json", &patch).unwrap();
            self.wait(|seen| seen.deployments[&name] == self.size.workers + 1);
            start.elapsed()
        };
        let took = Vec::from_iter(self.names().rev().take(2).map(edit));
        self.wait_for_hosts(size, self.size.hosts() + took.len());
        took
    }

    pub fn delete(&self) {
        self.send_all(self.names().map(|name| ("DELETE", format!("{CORE}/clusters/{name}"), json!({}))));
        self.wait(|seen| seen.clusters.is_empty() && seen.hosts.is_empty());
    }

    fn names(&self) -> impl DoubleEndedIterator<Item = String> {
        (0..self.size.clusters).map(|number| format!("cluster-{number:04}"))
    }

    fn send_all(&self, requests: impl Iterator<Item = (&'static str, String, Value)>) {
        self.runtime.block_on(futures::stream::iter(requests).for_each_concurrent(
            16,
            async |(method, path, body)| {
                simulator::send(&self.client, method, &path, &body).await.unwrap();
            },
        ));
    }

    fn wait_for_hosts(&self, size: &str, count: usize) {
        self.wait(|seen| {
            seen.clusters.values().copied().sum::<Option<u64>>() == Some(count as u64)
                && seen.hosts.len() == count
                && seen.hosts.values().all(|own| own == size)
        });
    }

    fn wait(&self, is_reached: impl Fn(&Seen) -> bool) {
        let mut last = (0, Instant::now());
        while !is_reached(&self.seen.lock()) {
            let changes = self.seen.lock().changes;
            if changes != last.0 {
                last = (changes, Instant::now());
            }
            assert!(
                last.1.elapsed() < PATIENCE,
                "nothing moves: {:#}",
                self.test.list("Cluster")[0]["status"]
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}
