//! Clusters of real nodes: containerd, the kubelet and kubeadm act on Capstan's bootstrap data. `make test-nodes` runs
//! these, one at a time: see docs/contributing/real-nodes.md.

mod api;
mod balancer;
mod chart;
mod cloud_config;
mod machine;
mod provider;
mod restore;
mod rotation;
mod self_hosted;
mod upgrade;

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use self::api::Api;
use self::provider::Provider;
use crate::support::webhooks::{enforce, prepare};
use crate::support::{CAPSTAN, Test, condition, management, output, tool};

const OLD: &str = "v1.33.4";
const NEW: &str = "v1.34.3";
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nodes");
/// The folder of the disks, as `isolate.sh` mounts it.
const FOLDER: &str = "/mnt";
const BRIDGE: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const PATIENCE: Duration = Duration::from_mins(15);

/// The Cluster `demo`, with the deployment `workers`.
struct Demo {
    test: Test,
    /// Of the cluster that has its objects.
    api: Arc<Api>,
    provider: Provider,
    /// As `Kind/name`.
    control_plane: String,
}

impl Demo {
    /// Returns when one control-plane Machine and one worker are available.
    fn found(kind: &str, version: &str) -> Self {
        assert!(
            Path::new("/mnt/run").exists(),
            "run this through tests/nodes/isolate.sh, as `make test-nodes` does"
        );
        let mut test = prepare("*");
        enforce(&mut test);
        let demo = Self::declare(test, kind, version, BRIDGE, false);
        demo.converge("one member and one worker", |_| {});
        demo.save_kubeconfig();
        demo
    }

    fn declare(test: Test, kind: &str, version: &str, endpoint: Ipv4Addr, is_paused: bool) -> Self {
        let api = Arc::new(Api::new(&management().kubeconfig, &test.namespace));
        let provider = Provider::start(api.clone(), endpoint);
        let manifest = include_str!("nodes/cluster.yaml").replace("$VERSION", version).replace("$KIND", kind);
        let manifest =
            manifest.replace("$ENDPOINT", &endpoint.to_string()).replace("$PAUSED", &is_paused.to_string());
        for mut object in serde_saphyr::from_multiple::<Value>(&manifest).unwrap() {
            if object["kind"] == "ControlPlane" {
                let inline = object["spec"].as_object_mut().unwrap().remove("kubeadmConfigSpec");
                let api_version = "controlplane.cluster.x-k8s.io/v1alpha1";
                json_patch::merge(
                    &mut object,
                    &json!({"apiVersion": api_version, "spec": {"bootstrap": {"spec": inline}}}),
                );
            }
            test.apply(object);
        }
        Self { test, api, provider, control_plane: format!("{kind}/demo") }
    }

    /// A client may be reading the file.
    fn save_kubeconfig(&self) {
        let (secret, new) =
            (self.test.get("Secret/demo-kubeconfig"), self.kubeconfig().with_extension("new"));
        fs::write(&new, BASE64_STANDARD.decode(secret["data"]["value"].as_str().unwrap()).unwrap()).unwrap();
        fs::rename(new, self.kubeconfig()).unwrap();
    }

    fn scale(&self, object: &str, replicas: u32) {
        self.test.patch(&format!("{object}/scale"), json!({"spec": {"replicas": replicas}}));
    }

    /// For the management cluster.
    fn capstan(&self, arguments: &str) -> Command {
        let mut command = self.command(CAPSTAN.into(), &format!("{arguments} -n {}", self.test.namespace));
        command.env("KUBECONFIG", &management().kubeconfig);
        command
    }

    /// Waits until the control plane and the workers are as their specs say. `watch` sees the control plane meanwhile.
    fn converge(&self, goal: &str, mut watch: impl FnMut(&Value)) {
        self.wait(goal, || {
            let found = [&self.control_plane, "MachineDeployment/workers"].map(|it| self.api.get(it));
            let [Some(control_plane), Some(workers)] = found else { return false };
            watch(&control_plane);
            let holds = |object: &Value, r#type: &str| {
                let found = condition(object, r#type);
                found["status"] == "True" && found["observedGeneration"] == object["metadata"]["generation"]
            };
            let counters = ["replicas", "availableReplicas", "upToDateReplicas"];
            holds(&control_plane, "Ready")
                && holds(&workers, "Available")
                && counters.iter().all(|counter| workers["status"][counter] == workers["spec"]["replicas"])
        });
    }

    /// Prints what the control plane waits for, as that changes.
    fn wait(&self, goal: &str, mut is_reached: impl FnMut() -> bool) {
        let (start, mut said) = (Instant::now(), Value::Null);
        while !is_reached() {
            let control_plane = self.api.get(&self.control_plane).unwrap_or_default();
            let messages =
                ["Available", "ScalingUp", "RollingOut"].map(|it| &condition(&control_plane, it)["message"]);
            if std::mem::replace(&mut said, json!(messages)) != said {
                println!("  {:.0?} {said}", start.elapsed());
            }
            self.provider.assert_well();
            assert!(
                start.elapsed() < PATIENCE,
                "timed out waiting for {goal}: {:#}",
                control_plane["status"]
            );
            std::thread::sleep(Duration::from_millis(500));
        }
        println!("{}: {goal} after {:.0?}", self.control_plane, start.elapsed());
    }

    /// One for each Machine. The Pods of Nodes that are gone stay for up to a minute, and have no log.
    fn kube_proxy_logs(&self) -> Vec<String> {
        self.kubectl("-n kube-system rollout status daemonset/kube-proxy --timeout=3m");
        let log_on = |node: &String| {
            let pod = self.kubectl(&format!(
                "-n kube-system get pods -l k8s-app=kube-proxy --field-selector=spec.nodeName={node} -o=name"
            ));
            self.kubectl(&format!("-n kube-system logs {}", pod.trim()))
        };
        self.test.names("Machine").iter().map(log_on).collect()
    }

    fn kubeconfig(&self) -> PathBuf {
        management().scratch.join(format!("{}-workload", self.test.namespace))
    }

    /// For the workload cluster. `arguments` are split at spaces.
    fn command(&self, program: PathBuf, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split(' ')).env_clear().current_dir(env!("CARGO_MANIFEST_DIR"));
        command.env("HOME", &management().scratch).env("KUBECONFIG", self.kubeconfig());
        command
    }

    #[track_caller]
    fn kubectl(&self, arguments: &str) -> String {
        output(&mut self.command(management().bin_dir.join("kubectl"), arguments))
    }

    /// The manager must be quiet beside the live cluster, and then take it down to the last host.
    fn finish(mut self) {
        self.test.assert_quiet();
        self.test.delete("Cluster/demo");
        self.wait("deleted", || self.test.try_get("Cluster/demo").is_none());
        assert_eq!(self.provider.running(), 0);
        self.test.finish();
    }
}

/// This one needs the network, so it runs outside the namespaces.
#[test]
#[ignore = "needs root and Debian's packages"]
fn the_disks_are_assembled() {
    let folder = PathBuf::from(std::env::var_os("NODES").expect("set NODES to a folder"));
    tool("helm");
    tool("minio");
    let previous = tool("kubernetes").with_file_name("");
    for (version, binaries) in [(OLD, &previous), (NEW, &management().bin_dir)] {
        output(Command::new(format!("{SCRIPTS}/assemble.sh")).arg(&folder).arg(version).arg(binaries));
        assert_eq!(folder.join(version).join("images").read_dir().unwrap().count(), 6);
    }
}
