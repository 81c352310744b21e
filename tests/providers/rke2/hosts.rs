//! What RKE2 would do on the hosts that Metal3 provisions. No command of their user data is run.
//!
//! The workload cluster has a real API server, which runs while a host is an RKE2 server. Its etcd is what RKE2 calls
//! an external datastore.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::kubeconfig_server;
use serde_json::{Value, json};

use crate::interop::text;
use crate::support::{Management, Test, patiently};

pub const SERVERS: [&str; 3] = ["server-1", "server-2", "server-3"];
pub const AGENT: &str = "agent-1";

pub struct Hosts<'a> {
    test: &'a Test,
    workload: Test,
    /// Whether each host that is up is a server.
    running: BTreeMap<String, bool>,
    pub endpoint: SocketAddr,
}

impl<'a> Hosts<'a> {
    /// There is no spare host, which is why people on bare metal roll out with no surge.
    pub fn enroll(test: &'a Test) -> Self {
        let cluster = Arc::new(Management::bare());
        let workload = Test::within(&cluster, "app");
        let server = kubeconfig_server(&fs::read(&cluster.kubeconfig).unwrap()).unwrap();
        cluster.kill("kube-apiserver");

        // RKE2 makes the kubeconfig from these, and has one authority for servers and another for clients.
        let read = |name| fs::read_to_string(cluster.scratch.join("sandbox/management/pki").join(name));
        let authority = json!({"tls.crt": read("ca.crt").unwrap(), "tls.key": read("ca.key").unwrap()});
        for name in ["demo-ca", "demo-cca"] {
            test.apply(secret(name, &authority));
        }
        test.apply(secret("datastore", &json!({"endpoint": "https://127.0.0.1:1"})));

        for (index, name) in SERVERS.into_iter().chain([AGENT]).enumerate() {
            test.apply(secret(name, &json!({"username": "test", "password": "test"})));
            let labels = json!({"role": if name == AGENT { "agent" } else { "server" }});
            let spec = json!({
                "online": true,
                "bootMACAddress": format!("02:00:00:00:00:0{index}"),
                "bmc": {"address": format!("redfish://127.0.0.1:1/{name}"), "credentialsName": name},
            });
            let metadata = json!({"name": name, "labels": labels});
            let host = json!({"apiVersion": "metal3.io/v1alpha1", "kind": "BareMetalHost", "metadata": metadata, "spec": spec});
            patiently(|| test.try_apply(&host).map_err(|(_, message)| message));
        }
        let endpoint = server.trim_start_matches("https://").parse().unwrap();
        Self { test, workload, running: BTreeMap::new(), endpoint }
    }

    /// The hosts act only while the test waits here.
    #[track_caller]
    pub fn wait<T>(&mut self, mut attempt: impl FnMut() -> Result<T, String>) -> T {
        patiently(|| {
            self.act();
            attempt()
        })
    }

    fn act(&mut self) {
        for host in self.test.list("BareMetalHost") {
            let name = text(&host["metadata"]["name"]);
            let is_up = host["status"]["provisioning"]["state"] == "provisioned"
                && host["spec"]["userData"].is_object();
            if is_up && !self.running.contains_key(name) {
                self.boot(&host);
            } else if !is_up && self.running.remove(name) == Some(true) && !self.has_server() {
                self.workload.management.kill("kube-apiserver");
            }
        }
        if self.has_server() {
            for pod in self.workload.list("Pod") {
                if pod["metadata"]["deletionTimestamp"].is_string() {
                    let path = self.workload.path(&format!("Pod/{}", text(&pod["metadata"]["name"])));
                    self.send("DELETE", &path, &json!({"gracePeriodSeconds": 0}));
                }
            }
        }
    }

    fn has_server(&self) -> bool {
        self.running.values().any(|is_server| *is_server)
    }

    fn boot(&mut self, host: &Value) {
        let data = self.test.get(&format!("Secret/{}", text(&host["spec"]["userData"]["name"])));
        let data = String::from_utf8(BASE64_STANDARD.decode(text(&data["data"]["value"])).unwrap()).unwrap();
        let is_server = data.contains("rke2-server.service");
        let (_, rest) = data.split_once("INSTALL_RKE2_VERSION=").expect("the user data installs no RKE2");
        let version = rest.split_whitespace().next().unwrap();
        if !self.has_server() {
            assert!(is_server, "an agent was provisioned before any server");
            self.workload.management.revive();
            // RKE2's control plane takes this for the sign that the first server is up.
            self.send("POST", "/api/v1/namespaces/kube-system/secrets", &secret("rke2-serving", &json!({})));
        }

        // Metal3 finds the Node by this label, and gives it its provider ID.
        let mut labels = json!({"metal3.io/uuid": host["metadata"]["uid"]});
        if is_server {
            labels["node-role.kubernetes.io/control-plane"] = "true".into();
        }
        // A host keeps its name, so this is refused if the Node of its last Machine was left behind.
        let name = text(&host["metadata"]["name"]);
        let status = json!({"nodeInfo": {"kubeletVersion": version}});
        self.send(
            "POST",
            "/api/v1/nodes",
            &json!({"metadata": {"name": name, "labels": labels}, "status": status}),
        );
        self.workload.set_node_ready(&format!("Node/{name}"), true);
        self.running.insert(name.to_owned(), is_server);
    }

    /// Runs a Pod on the host that its PodDisruptionBudget will not let go.
    pub fn hold_drain(&self, host: &str) {
        self.workload.apply(format!(
            "
            apiVersion: v1
            kind: Pod
            metadata: {{name: {host}, labels: {{app: {host}}}}}
            spec: {{nodeName: {host}, containers: [{{name: app, image: app}}]}}
            ---
            apiVersion: policy/v1
            kind: PodDisruptionBudget
            metadata: {{name: {host}}}
            spec: {{minAvailable: 1, selector: {{matchLabels: {{app: {host}}}}}}}
            "
        ));
        let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        self.workload.patch_status(&format!("Pod/{host}"), running);
        let spent = json!({
            "observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1,
        });
        self.workload.patch_status(&format!("PodDisruptionBudget/{host}"), spent);
    }

    pub fn release_drain(&self, host: &str) {
        assert!(self.running.contains_key(host), "{host} was deprovisioned before it was drained");
        self.workload.delete(&format!("PodDisruptionBudget/{host}"));
    }

    #[track_caller]
    fn send(&self, method: &str, path: &str, body: &Value) {
        self.workload.management.request(method, path, "application/json", body).unwrap();
    }
}

fn secret(name: &str, data: &Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data})
}
