//! What the user does to the fleet, and how it is known to be done.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use capstan_api::names::label;
use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::workload::Workload;
use crate::interop::site::Site;
use crate::simulator::{self, Change};
use crate::support::{Test, finished_workers, setting};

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

    pub fn all_workers(self) -> usize {
        self.clusters * self.deployments * self.workers
    }
}

pub struct Fleet {
    /// First, so that it ends before its cluster does.
    workload: Workload,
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
    /// With the field that the rollout changes.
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

impl Fleet {
    /// Installs and starts the provider, and applies the class.
    pub fn prepare(site: &Site, size: Size) -> Self {
        let test = site.namespace("fleet");
        let workload = Workload::install(site, &test, size);
        let (runtime, seen) = (Runtime::new().unwrap(), Arc::<Mutex<Seen>>::default());
        let client = runtime.block_on(simulator::connect(&site.cluster.kubeconfig));
        let (watcher, shared) = (client.clone(), seen.clone());
        let (hosts, (marker, _)) = (workload.hosts.clone(), workload.marker);
        runtime.spawn(async move {
            let changed = || {
                let mut seen = shared.lock();
                seen.changes += 1;
                seen
            };
            let (clusters, deployments) = (format!("{CORE}/clusters"), format!("{CORE}/machinedeployments"));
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
                    note(&mut changed().hosts, change, |host| host.pointer(marker).unwrap().clone())
                }),
            );
        });
        Self { workload, test, size, client, seen, runtime }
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
        let deployment =
            |name| json!({"class": self.workload.worker_class, "name": name, "replicas": self.size.workers});
        let deployments =
            Value::from_iter([FIRST_DEPLOYMENT.to_owned()].into_iter().chain(names).map(deployment));
        let workers = json!({"machineDeployments": deployments});
        let mut spec = json!({"topology": {"classRef": {"name": self.workload.class}, "version": "v1.34.3", "workers": workers}});
        if self.workload.control_plane_machines > 0 {
            spec["topology"]["controlPlane"] = json!({"replicas": self.workload.control_plane_machines});
        }
        self.send_all(self.names().map(|name| {
            let cluster =
                json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name}, "spec": spec});
            ("POST", format!("{CORE}/clusters"), cluster)
        }));
        self.wait_for_hosts(false, 0);
    }

    pub fn roll(&self) {
        let class = self.test.path(&format!("ClusterClass/{}", self.workload.class));
        self.test
            .management
            .request("PATCH", &class, "application/json-patch+json", &self.workload.rollout)
            .unwrap();
        self.wait_for_hosts(true, 0);
    }

    /// Adds a worker to the Cluster that is listed last, and then to the one before. Returns the time until each one's
    /// MachineDeployment has the new count.
    pub fn edit_two(&self, has_rolled: bool) -> Vec<Duration> {
        let edit = |name: String| {
            let path = "/spec/topology/workers/machineDeployments/0/replicas";
            let patch = json!([{"op": "replace", "path": path, "value": self.size.workers + 1}]);
            let (cluster, start) = (self.test.path(&format!("Cluster/{name}")), Instant::now());
            self.test.management.request("PATCH", &cluster, "application/json-patch+json", &patch).unwrap();
            self.wait(|seen| seen.deployments[&name] == self.size.workers + 1);
            start.elapsed()
        };
        let took = Vec::from_iter(self.names().rev().take(2).map(edit));
        self.wait_for_hosts(has_rolled, took.len());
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

    fn wait_for_hosts(&self, has_rolled: bool, added_workers: usize) {
        let (workers, marker) =
            (self.size.all_workers() + added_workers, self.workload.marker.1[usize::from(has_rolled)]);
        self.wait(|seen| {
            seen.clusters.values().copied().sum::<Option<u64>>() == Some(workers as u64)
                && seen.hosts.len() == workers + self.size.clusters * self.workload.control_plane_machines
                && seen.hosts.values().all(|own| own == marker)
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
