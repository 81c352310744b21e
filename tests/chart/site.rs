//! A management cluster that starts with no CRDs, Helm, and a stand-in for the kubelet.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{CHART, CRDS, IMAGE};
use crate::support::{CAPSTAN, Management, Process, eventually, http_get, own_address, tool};

pub const HOME: &str = "capi-system";
const MANAGER: &str = "capi-controller-manager";

pub struct Site(pub Arc<Management>);

impl Site {
    pub fn start() -> Self {
        let site = Self(Arc::new(Management::bare()));
        site.delete(CRDS);
        eventually(|| (site.get(CRDS)["items"] == json!([])).then_some(()).ok_or("no CRDs".to_owned()));
        let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
        site.create("/api/v1/namespaces", &json!({"metadata": {"name": HOME, "labels": labels}})).unwrap();
        site
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.0.get(path).unwrap()
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Value, String> {
        self.0.request("POST", path, "application/json", object).map_err(|(_, message)| message)
    }

    pub fn try_get(&self, path: &str) -> Result<Value, String> {
        self.0.get(path).map_err(|(_, message)| message)
    }

    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value, String> {
        self.0.request("PATCH", path, "application/merge-patch+json", patch).map_err(|(_, message)| message)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.0.request("DELETE", path, "application/json", &json!({})).unwrap();
    }

    #[track_caller]
    pub fn helm(&self, namespace: &str, arguments: &[&str]) {
        let mut helm = Command::new(tool("helm"));
        helm.args(arguments).args(["--namespace", namespace, "--kubeconfig"]).arg(&self.0.kubeconfig);
        if matches!(arguments[0], "install" | "upgrade") {
            // No proxy stands between the Service's port and the manager's.
            helm.args([IMAGE, "--set=webhooks.servicePort=9443"]);
        }
        let output = helm.env_clear().env("HOME", &self.0.scratch).output().unwrap();
        assert!(output.status.success(), "helm {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// The path of a copy of the chart in which the Machine CRD is edited.
    pub fn chart_with(&self, edit: impl Fn(&mut Value)) -> String {
        let copy = self.0.scratch.join("chart");
        assert!(Command::new("cp").args(["-RL", CHART]).arg(&copy).status().unwrap().success());
        let file = copy.join("files/crds/machines.cluster.x-k8s.io.yaml");
        let mut crd = serde_saphyr::from_str(&fs::read_to_string(&file).unwrap()).unwrap();
        edit(&mut crd);
        fs::write(file, crd.to_string()).unwrap();
        copy.display().to_string()
    }

    pub fn pod_template(&self, namespace: &str) -> Value {
        self.pod_template_of(namespace, MANAGER)
    }

    fn pod_template_of(&self, namespace: &str, deployment: &str) -> Value {
        self.get(&format!("/apis/apps/v1/namespaces/{namespace}/deployments/{deployment}"))["spec"]["template"].take()
    }

    /// Runs the Deployment's arguments as its ServiceAccount, until it is ready. Where a Pod would listen on every
    /// address, this listens on its Service's, which is on loopback.
    pub fn run_manager(&self, namespace: &str) -> Pod {
        self.run_manager_with(namespace, &[])
    }

    pub fn run_manager_with(&self, namespace: &str, flags: &[&str]) -> Pod {
        let service = |name| self.0.get(&format!("/api/v1/namespaces/{namespace}/services/{name}"));
        let service =
            service("capi-webhook-service").or_else(|_| service("capi-controller-manager-metrics-service"));
        let address: Ipv4Addr = service.unwrap()["spec"]["clusterIP"].as_str().unwrap().parse().unwrap();
        self.run_pod(namespace, MANAGER, address, flags)
    }

    pub fn run_shard(&self, name: &str, flags: &[&str]) -> Pod {
        self.run_pod(HOME, &format!("capstan-shard-{name}"), own_address(), flags)
    }

    fn run_pod(&self, namespace: &str, deployment: &str, address: Ipv4Addr, flags: &[&str]) -> Pod {
        assert!(address.is_loopback());
        let spec = &self.pod_template_of(namespace, deployment)["spec"];
        let [kubeconfig, log] =
            ["kubeconfig", "log"].map(|kind| self.0.scratch.join(format!("{namespace}.{deployment}.{kind}")));
        fs::write(&kubeconfig, self.0.kubeconfig_of(namespace, spec["serviceAccountName"].as_str().unwrap()))
            .unwrap();
        let container = &spec["containers"][0];
        let arguments =
            container["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap());
        let process = Process::spawn(
            Command::new(CAPSTAN)
                .args(arguments.map(|argument| argument.replace("=:", &format!("={address}:"))))
                .arg(format!("--webhook-host={address}"))
                .args(flags)
                .env("KUBECONFIG", kubeconfig)
                .stderr(File::create(&log).unwrap()),
        );
        let mut pod = Pod { process, log, address };

        for probe in ["livenessProbe", "readinessProbe"].map(|name| &container[name]["httpGet"]) {
            let port =
                container["ports"].as_array().unwrap().iter().find(|port| port["name"] == probe["port"]);
            let port = port.unwrap()["containerPort"].as_u64().unwrap().try_into().unwrap();
            eventually(|| {
                pod.process.assert_running();
                http_get((address, port), probe["path"].as_str().unwrap()).ok_or_else(|| probe.to_string())
            });
        }
        pod
    }
}

pub struct Pod {
    process: Process,
    log: PathBuf,
    address: Ipv4Addr,
}

impl Pod {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    /// The release must have `metrics.insecure`.
    pub fn metrics(&self) -> String {
        http_get((self.address, 8443), "/metrics").unwrap()
    }

    pub fn wait_for_exit(mut self) -> ExitStatus {
        self.process.wait_for_exit()
    }

    pub fn wait_for_log(&self, words: &str) {
        eventually(|| self.log().contains(words).then_some(()).ok_or(words.to_owned()));
    }

    /// It must exit cleanly, and have been refused nothing.
    pub fn stop(mut self) {
        let exit = self.process.terminate();
        let log = self.log();
        assert!(exit.success() && !log.contains("ERROR") && !log.contains("forbidden"));
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The manager's log:\n{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}
