//! Reads and writes in one namespace of a cluster that may not answer, as while its own control plane is replaced.

use std::path::Path;
use std::time::Duration;

use capstan_runtime::client_config;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::support::provider::GROUP;

const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Objects are named `Kind/name`. `None` stands for any failure.
pub struct Api {
    client: kube::Client,
    namespace: String,
    runtime: Runtime,
}

impl Api {
    pub fn new(kubeconfig: &Path, namespace: &str) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let mut config =
            client_config::of_context(&client_config::read(Some(kubeconfig)).unwrap(), None).unwrap();
        config.proxy_url = None;
        let client = runtime.block_on(async { config.try_into().unwrap() });
        Self { client, namespace: namespace.to_owned(), runtime }
    }

    pub fn get(&self, object: &str) -> Option<Value> {
        self.send(http::Request::get(self.path(object)).body(Vec::new()).unwrap())
    }

    pub fn list(&self, kind: &str) -> Option<Vec<Value>> {
        self.get(&format!("{kind}/"))?["items"].as_array().cloned()
    }

    pub fn patch(&self, object: &str, patch: Value) -> Option<Value> {
        let request =
            http::Request::patch(self.path(object)).header("content-type", "application/merge-patch+json");
        self.send(request.body(patch.to_string().into_bytes()).unwrap())
    }

    fn path(&self, object: &str) -> String {
        let (kind, name) = object.split_once('/').unwrap();
        let root = match kind {
            "Secret" => "api/v1".to_owned(),
            "InfraCluster" | "InfraMachine" => format!("apis/{GROUP}/v1"),
            "ControlPlane" => "apis/controlplane.cluster.x-k8s.io/v1alpha1".to_owned(),
            "KubeadmControlPlane" => "apis/controlplane.cluster.x-k8s.io/v1beta2".to_owned(),
            _ => "apis/cluster.x-k8s.io/v1beta2".to_owned(),
        };
        let path = format!("/{root}/namespaces/{}/{}s/{name}", self.namespace, kind.to_lowercase());
        path.trim_end_matches('/').to_owned()
    }

    fn send(&self, request: http::Request<Vec<u8>>) -> Option<Value> {
        self.runtime.block_on(async {
            tokio::time::timeout(TIME_LIMIT, self.client.request(request)).await.ok()?.ok()
        })
    }
}
