//! The management cluster that all tests share, and an administrator's requests to it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, mpsc};

use http_body_util::BodyExt;
use kube::config::{KubeConfigOptions, Kubeconfig};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::watchdog::Watchdog;
use super::{PATIENCE, eventually, provider};

pub const CAPSTAN: &str = env!("CARGO_BIN_EXE_capstan");

pub struct Management {
    /// Removed when the tests end.
    pub scratch: PathBuf,
    /// An administrator's.
    pub kubeconfig: PathBuf,
    /// Holds kubectl and kubeadm.
    pub bin_dir: PathBuf,
    pub audit_log: PathBuf,
    /// The address and CA, as a kubeconfig has them.
    pub(super) server: Value,
    client: kube::Client,
    runtime: tokio::runtime::Runtime,
    kinds: Mutex<HashMap<String, Served>>,
    _watchdog: Watchdog,
}

/// Where a kind is served.
#[derive(Clone)]
pub(super) struct Served {
    pub api_version: String,
    pub plural: String,
    pub is_namespaced: bool,
}

/// The status code and message of a refusal.
pub type Refusal = (u16, String);

/// Starts the cluster on first use.
pub fn management() -> &'static Arc<Management> {
    static SHARED: LazyLock<Arc<Management>> = LazyLock::new(|| Arc::new(Management::start()));
    &SHARED
}

impl Management {
    /// With the scripted provider's kinds, and the roles of tests' managers.
    pub fn start() -> Self {
        let management = Self::bare();
        management.install(&provider::crds());
        management.install_roles();
        // Left alone, its garbage collector would notice the provider's kinds only after 30 seconds.
        management.kill("kube-controller-manager");
        management.revive();
        management
    }

    /// A cluster with Capstan's CRDs, for a test that must change what all would share. It ends when dropped.
    pub fn bare() -> Self {
        let scratch = tempfile::Builder::new().prefix("capstan-test-").tempdir().unwrap().keep();
        let script = r#""$1" sandbox down --dir "$2/sandbox" && rm -r "$2""#;
        let watchdog = Watchdog::new(script, &[CAPSTAN.as_ref(), scratch.as_os_str()]);
        sandbox(&scratch, &["up", "--bare"]);
        let status = sandbox_status(&scratch);
        let path = |key: &str| PathBuf::from(status[key].as_str().unwrap());

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let kubeconfig = Kubeconfig::read_from(path("kubeconfig")).unwrap();
        let server = json!(kubeconfig.clusters[0].cluster);
        let client = run_on(&runtime, async {
            let config =
                kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
            kube::Client::try_from(config.unwrap()).unwrap()
        });
        Self {
            kubeconfig: path("kubeconfig"),
            bin_dir: path("binDir"),
            audit_log: path("auditLog"),
            scratch,
            server,
            client,
            runtime,
            kinds: Mutex::default(),
            _watchdog: watchdog,
        }
    }

    /// A kubeconfig with a fresh token of a ServiceAccount.
    pub fn kubeconfig_of(&self, namespace: &str, account: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token");
        // By default a token lasts for an hour, and the long suites run for longer.
        let request = json!({"spec": {"expirationSeconds": 7 * 24 * 60 * 60}});
        let granted = self.request("POST", &path, "application/json", &request).unwrap();
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "clusters": [{"name": "test", "cluster": self.server}],
            "users": [{"name": "test", "user": {"token": granted["status"]["token"]}}],
        });
        kubeconfig.to_string()
    }

    /// Applies CRDs, and waits until they are served.
    pub fn install(&self, crds: &[Value]) {
        for crd in crds {
            let name = crd["metadata"]["name"].as_str().unwrap();
            self.apply(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"), crd)
                .unwrap();
        }
        for crd in crds {
            self.served(crd["spec"]["names"]["kind"].as_str().unwrap());
        }
    }

    /// The ID of a component's process, while that runs.
    pub fn process(&self, component: &str) -> Option<u64> {
        sandbox_status(&self.scratch)["processes"][format!("management/{component}")].as_u64()
    }

    /// `kill -9`. Returns once the process is gone.
    pub fn kill(&self, component: &str) {
        let id = || self.process(component);
        signal("KILL", id().unwrap());
        eventually(|| id().map_or(Ok(()), |id| Err(format!("process {id} to end"))));
    }

    /// The custom resources that etcd holds under a key prefix, read with the API server's own certificate.
    pub fn stored_under(&self, prefix: &str) -> Vec<Value> {
        let id = self.process("kube-apiserver").unwrap();
        let arguments = std::fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap();
        let mut etcdctl = Command::new(self.bin_dir.join("etcdctl"));
        for (theirs, ours) in
            [("servers", "endpoints"), ("cafile", "cacert"), ("certfile", "cert"), ("keyfile", "key")]
        {
            let value = arguments.split('\0').find_map(|it| it.strip_prefix(&format!("--etcd-{theirs}=")));
            etcdctl.arg(format!("--{ours}={}", value.unwrap()));
        }
        let values = super::output(etcdctl.args(["get", "--prefix", "--print-value-only", prefix]));
        serde_json::Deserializer::from_str(&values).into_iter().map(Result::unwrap).collect()
    }

    /// Starts what was killed, and returns once it is ready.
    pub fn revive(&self) {
        sandbox(&self.scratch, &["up", "--bare"]);
    }

    pub fn get(&self, path: &str) -> Result<Value, Refusal> {
        self.send(http::Request::get(path).body(Vec::new()).unwrap())
    }

    pub(super) fn apply(&self, path: &str, object: &Value) -> Result<Value, Refusal> {
        let path = format!("{path}?fieldManager=test&force=true&fieldValidation=Strict");
        self.request("PATCH", &path, "application/apply-patch+yaml", object)
    }

    pub fn request(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &Value,
    ) -> Result<Value, Refusal> {
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        self.send(request.body(body.to_string().into_bytes()).unwrap())
    }

    fn send(&self, request: http::Request<Vec<u8>>) -> Result<Value, Refusal> {
        let client = self.client.clone();
        let (status, body) = run_on(&self.runtime, async move {
            let reply = client.send(request.map(Into::into)).await.unwrap();
            (reply.status(), reply.into_body().collect().await.unwrap().to_bytes())
        });
        match serde_json::from_slice::<Value>(&body) {
            Ok(reply) if status.is_success() => Ok(reply),
            Ok(reply) => Err((status.as_u16(), reply["message"].as_str().unwrap_or_default().to_owned())),
            Err(_) => Err((status.as_u16(), String::from_utf8_lossy(&body).into_owned())),
        }
    }

    /// Waits for a kind whose CRD is new.
    pub(super) fn served(&self, kind: &str) -> Served {
        eventually(|| {
            if !self.kinds.lock().contains_key(kind) {
                self.discover("/api");
                self.discover("/apis");
            }
            self.kinds.lock().get(kind).cloned().ok_or_else(|| format!("kind {kind} to be served"))
        })
    }

    fn discover(&self, root: &str) {
        const ALL_AT_ONCE: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";
        let groups =
            self.send(http::Request::get(root).header("accept", ALL_AT_ONCE).body(Vec::new()).unwrap());
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        for group in groups.unwrap()["items"].as_array().unwrap() {
            // The preferred version comes first.
            for version in group["versions"].as_array().into_iter().flatten() {
                let api_version =
                    format!("{}/{}", text(&group["metadata"]["name"]), text(&version["version"]));
                for resource in version["resources"].as_array().into_iter().flatten() {
                    self.kinds.lock().entry(text(&resource["responseKind"]["kind"])).or_insert(Served {
                        api_version: api_version.trim_start_matches('/').to_owned(),
                        plural: text(&resource["resource"]),
                        is_namespaced: resource["scope"] == "Namespaced",
                    });
                }
            }
        }
    }
}

/// Unlike `block_on`, this also works inside an async test.
fn run_on<T: Send + 'static>(
    runtime: &tokio::runtime::Runtime,
    task: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, receiver) = mpsc::channel();
    runtime.spawn(async move { sender.send(task.await).ok() });
    receiver.recv_timeout(PATIENCE).expect("the API server did not answer")
}

fn sandbox(scratch: &Path, arguments: &[&str]) -> Vec<u8> {
    let dir = scratch.join("sandbox");
    let output = Command::new(CAPSTAN).arg("sandbox").args(arguments).arg("--dir").arg(dir).output().unwrap();
    assert!(output.status.success(), "sandbox {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn sandbox_status(scratch: &Path) -> Value {
    serde_json::from_slice(&sandbox(scratch, &["status", "-o", "json"])).unwrap()
}

pub fn signal(name: &str, process: u64) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -s {name} {process}")]).status().unwrap().success()
    );
}
