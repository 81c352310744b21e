//! A provider that can keep up with thousands of Machines. It serves each workload cluster's API itself, and has
//! hosted control planes, hosts for a KubeadmControlPlane, and pools. Its kinds are those of `support::provider`.

mod control_plane;
mod follower;
mod pool;
mod provider;
mod server;
mod workload;

use std::path::Path;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::Value;

pub use self::follower::{Change, follow};
pub use self::provider::Provider;
pub use self::workload::Workload;

pub async fn connect(kubeconfig: &Path) -> kube::Client {
    let given = Kubeconfig::read_from(kubeconfig).unwrap();
    kube::Config::from_custom_kubeconfig(given, &KubeConfigOptions::default())
        .await
        .unwrap()
        .try_into()
        .unwrap()
}

pub async fn get(client: &kube::Client, path: &str) -> kube::Result<Value> {
    client.request(http::Request::get(path).body(Vec::new()).unwrap()).await
}

/// A body is JSON, or for PATCH a merge patch.
pub async fn send(client: &kube::Client, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
    let r#type = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header("content-type", r#type);
    client.request(request.body(body.to_string().into_bytes()).unwrap()).await
}

/// Not a test: the benchmark starts the test binary again, to have the provider in a process of its own.
#[test]
#[ignore = "started by the benchmark"]
fn process() {
    let kubeconfig = std::env::var_os("SIMULATOR_KUBECONFIG").expect("only the benchmark runs this");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let _provider = Provider::start(connect(kubeconfig.as_ref()).await).await;
        std::future::pending::<()>().await
    });
}
