//! Runs Kamaji's control plane provider, and stands in for Kamaji's operator, which would serve a TenantControlPlane
//! from Pods.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use kube::config::Kubeconfig;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::{crd, owned_by};
use crate::interop::pod::Pod;
use crate::interop::site::Site;
use crate::interop::{given, text};
use crate::providers::controller::{self, Release};
use crate::support::{Management, Test};

const KIND: &str = "TenantControlPlane";

pub struct Kamaji {
    /// The workload cluster's `kube-system`.
    pub tenant: Test,
    pub endpoint: SocketAddr,
    kubeconfig: String,
    _provider: Pod,
    _balancer: Runtime,
}

impl Kamaji {
    pub fn start(site: &Site) -> Self {
        // The provider watches this kind only if it is served when the provider starts.
        let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        site.cluster.install(&[crd("kamaji.clastix.io", "v1alpha1", KIND, &open)]);
        let manifests = given("KAMAJI_SOURCE").join("config/default");
        Release::build(site, "control-plane-kamaji", &manifests).install(site, &[]);
        let provider =
            controller::run(site, "kamaji-system", &given("KAMAJI_MANAGER"), |command, ports, _| {
                command.arg(format!("--health-probe-bind-address=127.0.0.1:{}", ports.health));
                command.args(["--metrics-bind-address=0", "--leader-elect=false"]);
            });

        let tenant = Arc::new(Management::bare());
        let server = Kubeconfig::read_from(&tenant.kubeconfig).unwrap().clusters.remove(0).cluster;
        let server: SocketAddr =
            server.unwrap().server.unwrap().trim_start_matches("https://").parse().unwrap();
        // The provider cannot parse a port over 32767, such as the API server's own.
        let endpoint = SocketAddr::new(server.ip(), 6443);
        let kubeconfig = fs::read_to_string(&tenant.kubeconfig).unwrap();
        Self {
            kubeconfig: kubeconfig.replace(&server.to_string(), &endpoint.to_string()),
            tenant: Test::within(&tenant, "kube-system"),
            endpoint,
            _provider: provider,
            _balancer: balancer(endpoint, server),
        }
    }

    /// Takes each TenantControlPlane one step on: to Provisioning or Upgrading, and from there to Ready.
    pub fn step(&self, test: &Test) {
        for plane in test.list(KIND) {
            let resources = &plane["status"]["kubernetesResources"];
            let (wanted, running) =
                (&plane["spec"]["kubernetes"]["version"], &resources["version"]["version"]);
            let replicas = &plane["spec"]["controlPlane"]["deployment"]["replicas"];
            let status = match resources["version"]["status"].as_str() {
                None => self.provision(test, &plane),
                Some("Ready") if running == wanted => continue,
                // The old version is reported until the last old Pod has gone.
                Some("Ready") => json!({"kubernetesResources": {
                    "version": {"status": "Upgrading"},
                    "deployment": {"updatedReplicas": 0},
                }}),
                Some(_) => json!({"kubernetesResources": {
                    "version": {"status": "Ready", "version": wanted},
                    "deployment": {"replicas": replicas, "readyReplicas": replicas, "updatedReplicas": replicas},
                }}),
            };
            test.patch_status(&format!("{KIND}/{}", text(&plane["metadata"]["name"])), status);
        }
    }

    /// Writes the Secrets that the provider copies, and returns the first status.
    fn provision(&self, test: &Test, plane: &Value) -> Value {
        let secret = |suffix: &str, data: Value| {
            let name = format!("{}-{suffix}", text(&plane["metadata"]["name"]));
            let metadata = owned_by(plane, &name);
            test.apply(
                json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
            );
            json!({"secretName": name})
        };
        let pki = self.tenant.management.scratch.join("sandbox/management/pki");
        let [certificate, key] = ["ca.crt", "ca.key"].map(|file| fs::read_to_string(pki.join(file)).unwrap());
        json!({
            "controlPlaneEndpoint": self.endpoint,
            "certificates": {"ca": secret("ca", json!({"ca.crt": certificate, "ca.key": key}))},
            "kubeconfig": {"admin": secret("admin-kubeconfig", json!({"admin.conf": self.kubeconfig}))},
            "kubernetesResources": {"version": {"status": "Provisioning"}},
        })
    }
}

fn balancer(endpoint: SocketAddr, server: SocketAddr) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind(endpoint)).unwrap();
    runtime.spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            tokio::spawn(async move {
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(server).await?).await
            });
        }
    });
    runtime
}
