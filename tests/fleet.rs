//! FleetPolicies and RolloutPlans, with the simulated provider. A FleetPolicy has no namespace, so these tests have a
//! management cluster of their own.

mod audited;
mod policies;
mod protection;
mod waves;

use std::sync::{Arc, LazyLock};

use capstan_api::names::label;
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::simulator::{self, Provider, Workload};
use crate::support::{Management, Test, condition, eventually};

const API: &str = "capstan.cluster.x-k8s.io/v1alpha1";
const PLAN: &str = "RolloutPlan/standard";

struct Site {
    management: Arc<Management>,
    provider: Arc<Provider>,
    _runtime: Runtime,
}

static SITE: LazyLock<Site> = LazyLock::new(|| {
    let (management, runtime) = (Arc::new(Management::start()), Runtime::new().unwrap());
    let provider =
        runtime.block_on(async { Provider::start(simulator::connect(&management.kubeconfig).await).await });
    Site { management, provider, _runtime: runtime }
});

/// One namespace with its manager, and the class `standard`.
struct Fleet {
    test: Test,
}

fn class(size: &str) -> String {
    include_str!("fleet/class.yaml").replace("$SIZE", size)
}

fn freeze_until(until: Timestamp) -> Value {
    json!({"timeZone": "UTC", "freezes": [{"name": "test", "from": "2020-01-01T00:00:00Z", "until": until}]})
}

fn in_seconds(seconds: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap() + SignedDuration::from_secs(seconds)
}

fn name_of(object: &Value) -> String {
    object["metadata"]["name"].as_str().unwrap().to_owned()
}

impl Fleet {
    fn start(namespace: &str) -> Self {
        let mut test = Test::prepare_in(&SITE.management, namespace.to_owned(), "*,-extensionconfig", &[]);
        test.manager.start();
        test.apply(class("small"));
        Self { test }
    }

    /// `groups` has the replicas of the groups `a`, `b` and so on.
    fn add_cluster(&self, name: &str, ring: &str, groups: &[usize]) {
        let groups = groups
            .iter()
            .zip('a'..)
            .map(|(replicas, name)| json!({"class": "worker", "name": name, "replicas": replicas}));
        let workers = json!({"machineDeployments": Vec::from_iter(groups)});
        self.test.apply(json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": name, "labels": {"ring": ring}},
            "spec": {"topology": {"classRef": {"name": "standard"}, "version": "v1.34.3", "workers": workers}},
        }));
    }

    fn edit_topology(&self, cluster: &str, patch: Value) {
        self.test.patch(&format!("Cluster/{cluster}"), json!({"spec": {"topology": patch}}));
    }

    fn scale(&self, cluster: &str, replicas: usize) {
        let mut workers = self.test.get(&format!("Cluster/{cluster}"))["spec"]["topology"]["workers"].take();
        workers["machineDeployments"][0]["replicas"] = replicas.into();
        self.edit_topology(cluster, json!({"workers": workers}));
    }

    /// Applies the FleetPolicy of this namespace, and waits until the manager has seen it.
    fn set_policy(&self, mut spec: Value) {
        spec["namespaceSelector"] =
            json!({"matchLabels": {"kubernetes.io/metadata.name": self.test.namespace}});
        self.test.apply(json!({"apiVersion": API, "kind": "FleetPolicy", "metadata": {"name": "$NAMESPACE"}, "spec": spec}));
        self.test.settle();
    }

    /// A Cluster's ring is the name of its wave. Waits until every Cluster is under the plan.
    fn set_plan(&self, [canary, early, rest]: [Value; 3]) {
        let mut waves = [canary, early, rest];
        for (wave, name) in waves.iter_mut().zip(["canary", "early", "rest"]) {
            wave["name"] = name.into();
            if name != "rest" {
                wave["clusterSelector"] = json!({"matchLabels": {"ring": name}});
            }
        }
        let spec = json!({"className": "standard", "settle": "1s", "waves": waves});
        self.test.apply(
            json!({"apiVersion": API, "kind": "RolloutPlan", "metadata": {"name": "standard"}, "spec": spec}),
        );
        for cluster in self.test.names("Cluster") {
            self.test.wait(&format!("ClusterRecord/{cluster}"), |it| {
                it["spec"]["admission"]["succeededAt"].is_string()
            });
        }
    }

    fn workload(&self, cluster: &str) -> Arc<Workload> {
        SITE.provider.server.cluster(&format!("{}.{cluster}", self.test.namespace)).unwrap()
    }

    fn of_cluster(&self, kind: &str, cluster: &str) -> Vec<Value> {
        let mut objects = self.test.list(kind);
        objects.retain(|it| it["metadata"]["labels"][label::CLUSTER_NAME] == cluster);
        objects
    }

    fn machines(&self, cluster: &str) -> Vec<String> {
        self.of_cluster("Machine", cluster).iter().map(name_of).collect()
    }

    /// Waits until the Cluster has exactly these hosts, each as "SIZE IMAGE", and all are Available.
    #[track_caller]
    fn wait_for_hosts(&self, cluster: &str, expected: &[&str]) {
        eventually(|| {
            let describe =
                |it: &Value| format!("{} {}", it["spec"]["size"], it["spec"]["image"]).replace('"', "");
            let mut hosts = Vec::from_iter(self.of_cluster("InfraMachine", cluster).iter().map(describe));
            hosts.sort();
            let machines = self.of_cluster("Machine", cluster);
            let is_up = machines.iter().all(|it| condition(it, "Available")["status"] == "True");
            let is_reached = hosts == expected && is_up && machines.len() == hosts.len();
            is_reached.then_some(()).ok_or_else(|| format!("{cluster} to have {expected:?}, not {hosts:?}"))
        });
    }

    /// Breaks a host, and waits until its Machine is gone.
    fn break_a_host(&self, cluster: &str) {
        let machine = self.machines(cluster).remove(0);
        self.workload(cluster).break_down(&machine);
        self.test.wait_gone(&format!("Machine/{machine}"));
    }

    #[track_caller]
    fn wait_until_converged(&self, cluster: &str) {
        self.test.wait_condition(&format!("Cluster/{cluster}"), "Converged", "True");
    }

    /// Returns the message of RolloutWaiting.
    #[track_caller]
    fn wait_for_delay(&self, cluster: &str, reason: &str) -> String {
        let found = self.test.wait_condition(&format!("Cluster/{cluster}"), "RolloutWaiting", reason);
        found["message"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    fn capstan(&self, arguments: &str) -> String {
        crate::plan::capstan(&self.test, &Vec::from_iter(arguments.split(' '))).1
    }

    fn finish(mut self) {
        self.test.assert_quiet();
        assert_eq!(self.test.manager.errors(), [""; 0]);
    }
}
