//! Reads Cluster `demo` through `WorkloadClusters` as a reconcile would, with no manager.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::Cluster;
use capstan_runtime::{ApiClient, Cache, Rate, View, client_config};
use capstan_workload::{Connection, InClusterEndpoint, Outage, WorkloadClusters};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::support::fixtures::apply_cluster;
use crate::support::{Test, eventually};

pub struct Reader {
    pub cluster: Cluster,
    pub workloads: WorkloadClusters,
    cache: Cache,
    pub runtime: Runtime,
}

impl Reader {
    pub fn start(test: &Test, kubeconfig: &str) -> Self {
        test.write_kubeconfig("demo", kubeconfig);
        apply_cluster(test, "demo", json!({"paused": false}));
        let cluster = serde_json::from_value(test.get("Cluster/demo")).unwrap();
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (server, _) = runtime.block_on(ApiClient::locate(Some(&test.manager.kubeconfig), None)).unwrap();
        let (cache, rate) = (Cache::new(server, &test.namespace), Rate { per_second: 200.0, burst: 200 });
        let workloads = WorkloadClusters::new(&cache, Duration::from_millis(200), rate);
        Self { cluster, workloads, cache, runtime }
    }

    /// As if in a Pod of the management cluster. Call it before the first connection.
    pub fn at_home(mut self, test: &Test) -> Self {
        let file = client_config::read(Some(&test.manager.kubeconfig)).unwrap();
        let config = client_config::of_context(&file, None).unwrap();
        let home = InClusterEndpoint { address: config.cluster_url, authorities: config.root_cert.unwrap() };
        self.workloads = self.workloads.with_in_cluster_endpoint(Some(home));
        self
    }

    pub fn view(&self) -> View {
        View::new(&self.cache, Arc::new(|| {}))
    }

    pub fn connect(&self) -> Result<Connection, Outage> {
        let _context = self.runtime.enter();
        self.workloads.connect(&self.view(), &self.cluster)
    }

    pub fn await_connection(&self) -> Connection {
        eventually(|| self.connect().map_err(|outage| outage.message))
    }
}
