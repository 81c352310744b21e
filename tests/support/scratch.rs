//! A sandbox of a test's own, and the commands that reach it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{CAPSTAN, Watchdog, eventually, management, signal};

/// A scratch folder with a sandbox in it, which is taken down however the test ends.
pub struct Scratch {
    pub root: PathBuf,
    pub dir: PathBuf,
    _watchdog: Watchdog,
}

impl Scratch {
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("capstan-test-").tempdir().unwrap().keep();
        let dir = root.join("sand box");
        let script = r#""$1" sandbox down --dir "$2" 2>/dev/null; rm -r "$3""#;
        let watchdog = Watchdog::new(script, &[CAPSTAN.as_ref(), dir.as_os_str(), root.as_os_str()]);
        Self { root, dir, _watchdog: watchdog }
    }

    pub fn sandbox(&self, arguments: &str) -> Command {
        let mut command = Command::new(CAPSTAN);
        command.arg("sandbox").args(arguments.split(' ')).arg("--dir").arg(&self.dir).current_dir(&self.root);
        command
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&succeed(&mut self.sandbox("status -o json"))).unwrap()
    }

    pub fn kubectl_command(&self, kubeconfig: &Path, arguments: &str) -> Command {
        let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
        kubectl.env("KUBECONFIG", kubeconfig).env("KUBECACHEDIR", self.root.join("kubectl"));
        kubectl.args(arguments.split(' '));
        kubectl
    }

    pub fn kubectl(&self, kubeconfig: &Path, arguments: &str) -> String {
        succeed(&mut self.kubectl_command(kubeconfig, arguments))
    }

    pub fn manage(&self, arguments: &str) -> String {
        self.kubectl(&self.dir.join("kubeconfig"), arguments)
    }

    /// Writes the kubeconfig of a Cluster in `default` to a file.
    pub fn kubeconfig_of(&self, cluster: &str) -> PathBuf {
        let (kubeconfig, new) =
            (self.root.join(format!("{cluster}.kubeconfig")), self.root.join("new.kubeconfig"));
        fs::write(&new, succeed(&mut self.capstan(&format!("kubeconfig {cluster}")))).unwrap();
        // A client may be reading the file.
        fs::rename(new, &kubeconfig).unwrap();
        kubeconfig
    }

    /// For the management cluster.
    pub fn capstan(&self, arguments: &str) -> Command {
        let mut command = Command::new(CAPSTAN);
        command
            .args(arguments.split(' '))
            .env("KUBECONFIG", self.dir.join("kubeconfig"))
            .current_dir(&self.root);
        command
    }

    pub fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.manage(&format!("get {object} -o json"))).unwrap()
    }

    /// The IDs of a LocalMachine's running processes, by names such as `agent` and `etcd`.
    pub fn host_processes(&self, machine: &str) -> BTreeMap<String, u64> {
        let folder = format!("/machines/{machine}/");
        let own =
            |(path, id): (&String, &Value)| Some((path.split_once(&folder)?.1.to_owned(), id.as_u64()?));
        self.status()["processes"].as_object().unwrap().iter().filter_map(own).collect()
    }

    /// Sends SIGKILL to each of the host's processes, and waits for them to end.
    pub fn kill_host(&self, machine: &str) {
        // The agent goes first, or it could start another.
        signal("KILL", self.host_processes(machine)["agent"]);
        for (_, id) in self.host_processes(machine).into_iter().filter(|(name, _)| name != "agent") {
            signal("KILL", id);
        }
        eventually(|| {
            let left = self.host_processes(machine);
            left.is_empty().then_some(()).ok_or(format!("{left:?} to end"))
        });
    }

    /// Returns as the boot begins.
    pub fn power_on(&self, machine: &str) {
        succeed(&mut self.sandbox(&format!("power-on {machine}")));
    }

    /// The command lines that name the sandbox. This asks the kernel, not the sandbox's own records.
    pub fn processes(&self) -> Vec<String> {
        let lines = fs::read_dir("/proc").unwrap().flatten();
        let lines = lines.filter_map(|process| fs::read_to_string(process.path().join("cmdline")).ok());
        let is_ours = |line: &String| line.contains(self.dir.to_str().unwrap()) && !line.contains("watchdog");
        lines.filter(is_ours).map(|line| line.replace('\0', " ")).collect()
    }

    pub fn manager_errors(&self) -> Vec<String> {
        let log = fs::read_to_string(self.dir.join("management/manager.log")).unwrap();
        log.lines().filter(|line| line.contains(r#""level":"ERROR""#)).map(str::to_owned).collect()
    }

    pub fn script(&self, path: &str, body: &str) -> PathBuf {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        // Written by another process: a file that one of our forks holds open for writing cannot be run.
        succeed(Command::new("sh").args(["-c", r#"printf '#!/bin/sh\n%s\n' "$0" > "$1""#, body]).arg(&path));
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    }
}

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples").join(name)
}

#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{command:?}");
    String::from_utf8(output.stderr).unwrap()
}
