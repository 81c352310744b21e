//! The sandbox, used as a person would: through `capstan` and kubectl.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::support::{CAPSTAN, Watchdog, eventually, management, signal};

/// A scratch folder with a sandbox in it, which is taken down however the test ends.
struct Scratch {
    root: PathBuf,
    dir: PathBuf,
    _watchdog: Watchdog,
}

impl Scratch {
    fn new() -> Self {
        let root = tempfile::Builder::new().prefix("capstan-test-").tempdir().unwrap().keep();
        let dir = root.join("sand box");
        let script = r#""$1" sandbox down --dir "$2" 2>/dev/null; rm -r "$3""#;
        let watchdog = Watchdog::new(script, &[CAPSTAN.as_ref(), dir.as_os_str(), root.as_os_str()]);
        Self { root, dir, _watchdog: watchdog }
    }

    fn sandbox(&self, arguments: &str) -> Command {
        let mut command = Command::new(CAPSTAN);
        command.arg("sandbox").args(arguments.split(' ')).arg("--dir").arg(&self.dir).current_dir(&self.root);
        command
    }

    fn status(&self) -> Value {
        serde_json::from_str(&succeed(&mut self.sandbox("status -o json"))).unwrap()
    }

    fn kubectl_command(&self, kubeconfig: &Path, arguments: &str) -> Command {
        let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
        kubectl.env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", self.root.join("kubectl"));
        kubectl.args(arguments.split(' '));
        kubectl
    }

    fn kubectl(&self, kubeconfig: &Path, arguments: &str) -> String {
        succeed(&mut self.kubectl_command(kubeconfig, arguments))
    }

    fn manage(&self, arguments: &str) -> String {
        self.kubectl(&self.dir.join("kubeconfig"), arguments)
    }

    /// The command lines that name the sandbox. This asks the kernel, not the sandbox's own records.
    fn processes(&self) -> Vec<String> {
        let lines = fs::read_dir("/proc").unwrap().flatten();
        let lines = lines.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
        let is_ours = |line: &String| line.contains(self.dir.to_str().unwrap()) && !line.contains("watchdog");
        lines.filter(is_ours).map(|line| line.replace('\0', " ")).collect()
    }

    fn script(&self, path: &str, body: &str) -> PathBuf {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Written by another process: a file that one of our forks holds open for writing cannot be run.
        succeed(Command::new("sh").args(["-c", r#"printf '#!/bin/sh\n%s\n' "$0" > "$1""#, body]).arg(&path));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// The example cluster of a running sandbox.
struct Demo<'a> {
    scratch: &'a Scratch,
    kubeconfig: PathBuf,
}

impl<'a> Demo<'a> {
    fn of(scratch: &'a Scratch) -> Self {
        let mut print = Command::new(CAPSTAN);
        print.args(["kubeconfig", "demo"]).env("KUBECONFIG", scratch.dir.join("kubeconfig"));
        let kubeconfig = scratch.root.join("demo.kubeconfig");
        fs::write(&kubeconfig, succeed(&mut print)).unwrap();
        Self { scratch, kubeconfig }
    }

    /// The number of Nodes, if they are all Ready and are those of the Machines.
    fn ready_nodes(&self) -> Result<usize, String> {
        let ready = r#"get nodes -o=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;
        let ready = self.scratch.kubectl(&self.kubeconfig, ready);
        let ids = |listed: String| listed.split_whitespace().map(str::to_owned).collect::<BTreeSet<_>>();
        let nodes = ids(self.scratch.kubectl(&self.kubeconfig, "get nodes -o=jsonpath={..spec.providerID}"));
        let machines = ids(self.scratch.manage("get machines -o=jsonpath={..spec.providerID}"));
        let is_settled = nodes == machines && ready.matches("True").count() == nodes.len();
        is_settled
            .then_some(nodes.len())
            .ok_or(format!("Nodes {nodes:?} ({ready}) to match Machines {machines:?}"))
    }

    fn scale(&self, object: &str, replicas: usize, nodes: usize) {
        self.scratch.manage(&format!("scale {object} --replicas={replicas}"));
        self.scratch.manage(&format!(
            "wait {object} --timeout=4m --for=jsonpath={{.status.readyReplicas}}={replicas}"
        ));
        eventually(|| {
            self.ready_nodes()
                .and_then(|count| (count == nodes).then_some(()).ok_or(format!("{nodes} Nodes")))
        });
    }

    fn etcd_voters(&self) -> usize {
        let name = "get machines -l cluster.x-k8s.io/control-plane -o=jsonpath={.items[0].metadata.name}";
        let host = self.scratch.dir.join("clusters/default.demo/machines").join(self.scratch.manage(name));
        let spec: Value = serde_json::from_slice(&fs::read(host.join("host.json")).unwrap()).unwrap();
        let etcdctl = |arguments: &str| {
            let mut etcdctl = Command::new(management().bin_dir.join("etcdctl"));
            etcdctl.current_dir(host.join("root/etc/kubernetes/pki/etcd"));
            etcdctl.args([
                "--cacert=ca.crt",
                "--cert=healthcheck-client.crt",
                "--key=healthcheck-client.key",
            ]);
            etcdctl.args(["--command-timeout=1m", "--endpoints", spec["sockets"]["etcd"].as_str().unwrap()]);
            succeed(etcdctl.args(arguments.split(' ')))
        };
        etcdctl("endpoint health --cluster");
        let list: Value = serde_json::from_str(&etcdctl("member list -w json")).unwrap();
        list["members"].as_array().unwrap().iter().filter(|member| member["isLearner"] != true).count()
    }

    /// The audit log's lines for the manager and the provider, once there has been no new one for `calm`.
    fn writes_at_rest(&self, calm: Duration) -> Vec<String> {
        let read = || -> Vec<String> {
            let log = fs::read_to_string(self.scratch.dir.join("management/audit.log")).unwrap();
            let users = ["system:serviceaccount:capi-system:capi-manager", "capstan-local-provider"];
            let is_theirs =
                |line: &&str| users.iter().any(|user| line.contains(&format!(r#""username":"{user}""#)));
            log.lines().filter(is_theirs).map(str::to_owned).collect()
        };
        eventually(|| {
            let before = read();
            std::thread::sleep(calm);
            let after = read();
            (after.len() == before.len())
                .then_some(before)
                .ok_or(format!("writes to stop: {:?}", after.last()))
        })
    }
}

#[test]
fn the_example_is_created_survives_restarts_scales_and_is_deleted() {
    // The other tests' sandbox runs beside this one.
    management();
    let scratch = Scratch::new();
    assert!(succeed(&mut scratch.sandbox("up")).contains("capstan kubeconfig demo"));
    scratch.manage("wait cluster/demo --for=condition=Available --timeout=0");
    let demo = Demo::of(&scratch);
    assert_eq!(demo.ready_nodes(), Ok(3));
    let labelled = |label: &str| scratch.kubectl(&demo.kubeconfig, &format!("get nodes -o name -l {label}"));
    assert_eq!(labelled("pool=demo-workers").lines().count(), 2);
    assert_eq!(labelled("node-role.kubernetes.io/control-plane").lines().count(), 1);

    let converged = demo.writes_at_rest(Duration::from_secs(3));
    assert!(converged.iter().any(|line| line.contains("capi-manager")));
    let skip = r#"patch controlplane/demo --type=merge --patch={"spec":{"version":"v1.36.0"}}"#;
    let refusal = fail(&mut scratch.kubectl_command(&scratch.dir.join("kubeconfig"), skip));
    assert!(refusal.contains("spec.version"), "{refusal}");
    let before = scratch.status()["processes"].take();
    let controllers = ["management/manager", "management/provider"];
    controllers.iter().for_each(|name| signal("KILL", before[name].as_u64().unwrap()));
    assert_eq!(labelled("pool=demo-workers").lines().count(), 2);
    succeed(&mut scratch.sandbox("up"));
    let after = scratch.status()["processes"].take();
    for (name, id) in before.as_object().unwrap() {
        assert_eq!(after[name].as_u64().unwrap() != *id, controllers.contains(&name.as_str()), "{name}");
    }
    // Longer than a kubelet's heartbeat and a probe of the workload cluster.
    assert_eq!(demo.writes_at_rest(Duration::from_secs(11))[converged.len()..], [""; 0]);

    let is_helper = |name: &str| name.ends_with("/agent") || name.ends_with("/balancer");
    for (_, id) in after.as_object().unwrap().iter().filter(|(name, _)| is_helper(name)) {
        signal("KILL", id.as_u64().unwrap());
    }
    eventually(|| {
        let now = scratch.status()["processes"].take();
        let mut all = after.as_object().unwrap().iter();
        let lagging = all.find(|(name, id)| now[name].is_null() || (now[name] != **id) != is_helper(name));
        lagging.map_or(Ok(()), |(name, _)| Err(format!("agents and the balancer alone to restart: {name}")))
    });

    demo.scale("machinepool/demo-workers", 4, 5);
    demo.scale("machinepool/demo-workers", 1, 2);
    demo.scale("controlplane/demo", 3, 4);
    assert_eq!(demo.etcd_voters(), 3);
    let zones =
        scratch.manage("get machines -l cluster.x-k8s.io/control-plane -o=jsonpath={..status.failureDomain}");
    assert_eq!(zones.split(' ').collect::<BTreeSet<_>>(), ["zone-a", "zone-b", "zone-c"].into());

    scratch.manage("delete cluster demo --timeout=2m");
    assert_eq!(fs::read_dir(scratch.dir.join("clusters")).unwrap().count(), 0);
    assert_eq!(scratch.processes().len(), 5, "{:#?}", scratch.processes());
    eventually(|| {
        let left = scratch.manage("get cluster-api,secrets,configmaps -o name");
        left.is_empty().then_some(()).ok_or(format!("these to go: {left}"))
    });

    for log in controllers {
        let log = fs::read_to_string(scratch.dir.join(format!("{log}.log"))).unwrap();
        assert!(!log.is_empty());
        for line in log.lines() {
            assert_ne!(serde_json::from_str::<Value>(line).unwrap()["level"], "ERROR", "{line}");
        }
    }
    succeed(&mut scratch.sandbox("down"));
    assert_eq!(scratch.processes(), [""; 0]);
    assert!(!scratch.dir.exists());
}

#[test]
fn an_interrupted_up_leaves_no_process() {
    // It installs the programs.
    management();
    let scratch = Scratch::new();
    for name in ["INT", "TERM"] {
        let up = scratch.sandbox("up").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        eventually(|| {
            let is_under_way = scratch.processes().iter().any(|line| line.contains("kube-apiserver"));
            is_under_way.then_some(()).ok_or("the API server to start".to_owned())
        });
        signal(name, up.id().into());
        let output = up.wait_with_output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).ends_with("error: interrupted\n"), "{output:?}");
        assert_eq!(scratch.processes(), [""; 0]);
    }
}

#[test]
fn a_failed_up_says_why_and_leaves_no_process_and_down_spares_the_users_files() {
    let scratch = Scratch::new();
    let bin_dir = scratch.script("bin/kube-apiserver", "echo out of luck; exit 1").with_file_name("");
    for program in ["etcd", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl"] {
        symlink(management().bin_dir.join(program), bin_dir.join(program)).unwrap();
    }
    scratch.script("sand box/notes", "");
    let error = fail(scratch.sandbox("up").env("CAPSTAN_SANDBOX_BIN_DIR", &bin_dir));
    assert!(error.contains("error: kube-apiserver stopped (out of luck). Its log is "), "{error}");
    assert_eq!(scratch.processes(), [""; 0]);

    succeed(&mut scratch.sandbox("down"));
    let left: Vec<_> = fs::read_dir(&scratch.dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert_eq!(left, ["notes"]);
}

#[test]
fn a_folder_that_is_not_a_sandbox_is_left_alone() {
    let scratch = Scratch::new();
    assert!(succeed(&mut scratch.sandbox("down")).starts_with("There is no sandbox"));
    let precious = scratch.script("sand box/clusters/production.yaml", "");
    assert!(fail(&mut scratch.sandbox("down")).contains("is not a sandbox, so nothing was removed"));
    assert!(fail(&mut scratch.sandbox("status")).contains("there is no sandbox"));
    assert!(fail(&mut scratch.sandbox("up")).contains("its `clusters` is in the way"));
    assert!(precious.exists());
}

#[test]
fn installing_needs_a_package_manager_and_starts_afresh_after_a_failure() {
    let scratch = Scratch::new();
    let up = || {
        let mut up = scratch.sandbox("up");
        up.env_remove("CAPSTAN_SANDBOX_BIN_DIR").env("XDG_CACHE_HOME", scratch.root.join("cache"));
        fail(up.env("PATH", scratch.root.join("bin")))
    };
    let error = up();
    assert!(error.contains("micromamba or conda") && error.contains("https://"), "{error}");
    assert_eq!(error.lines().count(), 1);

    // Like the real one, it will not install over what is there.
    let installer =
        r#"until [ "$1" = --prefix ]; do shift; done; /bin/mkdir "$2" && echo offline >&2; exit 1"#;
    scratch.script("bin/conda", installer);
    for _ in 0..2 {
        let error = up();
        assert!(error.ends_with("conda failed: offline\n"), "{error}");
    }
    assert!(!scratch.dir.exists());
}
