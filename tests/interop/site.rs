//! A management cluster that starts empty, and is given upstream by clusterctl or Capstan by Helm.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use serde_json::{Value, json};

use super::cert_manager::{self, INJECT};
use super::pod::Pod;
use super::{given, items, output, repository, text};
use crate::support::{CAPSTAN, Management, Test, eventually, tool};

pub const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
pub const IMAGE: &str = "--set=image.repository=example.com/capstan";
pub const CORE: &str = "capi";
pub const BOOTSTRAP: &str = "capi-kubeadm-bootstrap";
pub const CONTROL_PLANE: &str = "capi-kubeadm-control-plane";
/// In clusterctl's inventory.
pub const REPLACED: [&str; 3] = ["bootstrap-kubeadm", "cluster-api", "control-plane-kubeadm"];
/// For `clusterctl init` and `delete`.
pub const ALL_THREE: &str = "--core cluster-api --bootstrap kubeadm --control-plane kubeadm";

pub struct Site {
    pub cluster: Arc<Management>,
    /// clusterctl's. At first it names upstream's release files.
    pub configuration: PathBuf,
    /// Further flags for the program that issues bootstrap tokens, which is Capstan or upstream's bootstrap provider.
    pub token_flags: Vec<String>,
}

pub struct Upstream {
    pub core: Pod,
    pub bootstrap: Pod,
    pub control_plane: Pod,
}

impl Upstream {
    pub fn stop(self) {
        self.control_plane.stop();
        self.bootstrap.stop();
        self.core.stop();
    }
}

impl Site {
    pub fn start() -> Self {
        let site = Self::empty();
        Self { configuration: repository::upstream(&site.cluster), ..site }
    }

    /// For a test that compares a fleet before and after a step. By default, a MachinePool gets a new token and new
    /// bootstrap data every seven and a half minutes, and that change may fall within the step.
    pub fn start_with_lasting_tokens() -> Self {
        Self { token_flags: vec!["--bootstrap-token-ttl=24h".to_owned()], ..Self::start() }
    }

    /// Upstream will be installed with its feature gates for Runtime Extensions and in-place updates on.
    pub fn start_with_extension_gates() -> Self {
        let site = Self::start();
        let mut settings: Value = serde_json::from_slice(&fs::read(&site.configuration).unwrap()).unwrap();
        for gate in ["EXP_RUNTIME_SDK", "EXP_IN_PLACE_UPDATES"] {
            settings[gate] = "true".into();
        }
        fs::write(&site.configuration, settings.to_string()).unwrap();
        site
    }

    /// Without clusterctl, and so with no need for upstream's files.
    pub fn empty() -> Self {
        // Upstream's webhook servers cannot be told where to listen, and the corpus names real hosts.
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert!(
            routes.lines().count() <= 1,
            "run this through tests/loopback-only.sh, as `make interop` does"
        );
        let cluster = Arc::new(Management::bare());
        cluster.request("DELETE", CRDS, "application/json", &json!({})).unwrap();
        eventually(|| {
            (cluster.get(CRDS).unwrap()["items"] == json!([])).then_some(()).ok_or("no CRDs".to_owned())
        });
        Self { configuration: PathBuf::new(), token_flags: Vec::new(), cluster }
    }

    pub fn namespace(&self, name: &str) -> Test {
        Test::within(&self.cluster, name)
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, program: PathBuf, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(env!("CARGO_MANIFEST_DIR"));
        command.env_clear().env("HOME", &self.cluster.scratch).env("KUBECONFIG", &self.cluster.kubeconfig);
        command
    }

    #[track_caller]
    pub fn clusterctl(&self, arguments: &str) -> String {
        self.clusterctl_with(arguments, &[])
    }

    /// `variables` are for a provider's manifests.
    #[track_caller]
    pub fn clusterctl_with(&self, arguments: &str, variables: &[(&str, &str)]) -> String {
        if arguments.starts_with("init") {
            // Each `init` checks cert-manager in this namespace, and then deletes it. If it vanishes during the next
            // check, clusterctl does not create it again, and gives up after ten minutes.
            self.kubectl("wait namespace/cert-manager-test --for=delete --timeout=2m");
        }
        let mut command = self.command(given("CLUSTERCTL"), arguments);
        output(command.arg("--config").arg(&self.configuration).envs(variables.iter().copied()))
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        output(&mut self.command(self.cluster.bin_dir.join("kubectl"), arguments))
    }

    #[track_caller]
    pub fn helm(&self, arguments: &str) -> String {
        output(self.command(tool("helm"), arguments).arg("--namespace=capi-system"))
    }

    /// With the scripted provider.
    pub fn install_upstream(&self) -> Upstream {
        self.clusterctl(&format!("init {ALL_THREE} --infrastructure scripted"));
        self.run_upstream()
    }

    pub fn run_upstream(&self) -> Upstream {
        let [core, bootstrap, control_plane] =
            [CORE, BOOTSTRAP, CONTROL_PLANE].map(|it| self.run_upstreams(it));
        Upstream { core, bootstrap, control_plane }
    }

    /// [`CORE`], [`BOOTSTRAP`] or [`CONTROL_PLANE`].
    pub fn run_upstreams(&self, prefix: &str) -> Pod {
        let certificate = format!("--webhook-cert-dir={}", cert_manager::issue(self, prefix).display());
        // Outside a Pod it cannot learn the namespace of its Lease.
        let mut flags = vec![certificate, "--leader-elect=false".to_owned()];
        if prefix == BOOTSTRAP {
            flags.extend_from_slice(&self.token_flags);
        }
        let program = given(match prefix {
            CORE => "CORE_MANAGER",
            BOOTSTRAP => "BOOTSTRAP_MANAGER",
            _ => "CONTROL_PLANE_MANAGER",
        });
        let pod = Pod::run(&self.cluster, prefix, &program, &flags);
        self.await_webhooks(prefix);
        pod
    }

    /// `flags` are Helm's.
    pub fn install_capstan(&self, flags: &str) -> Pod {
        self.helm(&format!("install capstan charts/capstan --create-namespace {IMAGE} {flags}"));
        self.run_capstan()
    }

    /// By the steps in docs/guides/take-over.md.
    pub fn take_over(&self, upstream: Upstream) -> Pod {
        self.assert_preflight_passes("");
        let capstan = self.replace(upstream);
        self.kubectl("wait clusters --all --all-namespaces --for=condition=TakeOverHeld=false");
        capstan
    }

    /// The steps between the two checks.
    pub fn replace(&self, upstream: Upstream) -> Pod {
        upstream.stop();
        self.clusterctl(&format!("delete {ALL_THREE}"));
        let all_three =
            "cluster.x-k8s.io/provider in (cluster-api, bootstrap-kubeadm, control-plane-kubeadm)";
        let annotate = format!("annotate crd {INJECT}- --selector");
        output(self.command(self.cluster.bin_dir.join("kubectl"), &annotate).arg(all_three));
        self.install_capstan("--take-ownership --force-conflicts")
    }

    pub fn hand_back(&self, capstan: Pod) -> Upstream {
        self.assert_preflight_passes("--hand-back");
        self.reinstall_upstream(capstan)
    }

    /// The steps of a hand-back that follow the check.
    pub fn reinstall_upstream(&self, capstan: Pod) -> Upstream {
        capstan.stop();
        self.helm("uninstall capstan");
        self.clusterctl(&format!("delete {ALL_THREE}"));
        self.install_upstream()
    }

    fn assert_preflight_passes(&self, flags: &str) {
        let said = output(&mut self.command(CAPSTAN.into(), &format!("preflight {flags}")));
        assert!(said.ends_with(" checked: 0 findings.\n") && !said.starts_with('0'), "{said}");
    }

    /// With the scripted provider.
    pub fn install_capstan_and_provider(&self, flags: &str) -> Pod {
        let capstan = self.install_capstan(flags);
        self.await_inventory(&REPLACED);
        self.clusterctl("init --infrastructure scripted");
        capstan
    }

    pub fn run_capstan(&self) -> Pod {
        let mut flags = vec!["--webhook-host=127.0.0.1".to_owned()];
        flags.extend_from_slice(&self.token_flags);
        let pod = Pod::run(&self.cluster, CORE, CAPSTAN.as_ref(), &flags);
        self.await_webhooks(CORE);
        pod
    }

    /// Waits until clusterctl's inventory has these entries and no others.
    #[track_caller]
    pub fn await_inventory(&self, names: &[&str]) {
        eventually(|| {
            let list = self.cluster.get("/apis/clusterctl.cluster.x-k8s.io/v1alpha3/providers");
            let list = list.map_err(|(_, message)| message)?;
            let mut found =
                Vec::from_iter(items(&list["items"]).iter().map(|it| text(&it["metadata"]["name"])));
            found.sort_unstable();
            (found == names).then_some(()).ok_or(format!("{names:?} in place of {found:?}"))
        });
    }

    /// The API server takes a moment to notice a new Service or CA.
    pub fn await_webhooks(&self, prefix: &str) {
        let file =
            json!({"path": "/a", "content": "a", "contentFrom": {"secret": {"name": "a", "key": "a"}}});
        let (group, kind, spec) = match prefix {
            CORE => ("cluster.x-k8s.io", "Cluster", json!({"paused": true})),
            BOOTSTRAP => ("bootstrap.cluster.x-k8s.io", "KubeadmConfig", json!({"files": [file]})),
            _ => {
                let spec = json!({"template": {"spec": {"kubeadmConfigSpec": {"files": [file]}}}});
                ("controlplane.cluster.x-k8s.io", "KubeadmControlPlaneTemplate", spec)
            }
        };
        let invalid = json!({"apiVersion": format!("{group}/v1beta2"), "kind": kind, "metadata": {"name": "a"}, "spec": spec});
        let path = format!("/apis/{group}/v1beta2/namespaces/default/{}s?dryRun=All", kind.to_lowercase());
        eventually(|| match self.cluster.request("POST", &path, "application/json", &invalid) {
            Err((_, message)) if message.contains("denied the request") => Ok(()),
            other => Err(format!("a webhook's refusal, not {other:?}")),
        });
    }
}
