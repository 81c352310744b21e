//! One machine: its own disk, and its own user, network, mount and PID namespaces.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};

use super::{FOLDER, SCRIPTS, cloud_config};
use crate::support::{eventually, output};

/// Every machine that boots while this exists gets it.
pub const EXTRA_IMAGE: &str = "/mnt/run/capstan.tar";

pub struct Machine {
    pub address: Ipv4Addr,
    disk: PathBuf,
    process: Child,
}

impl Machine {
    pub fn boot(name: &str, version: &str, bootstrap_data: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let disk = Path::new(FOLDER).join(format!("run/{number}-{name}"));
        output(Command::new("cp").arg("-al").arg(Path::new(FOLDER).join(version)).arg(&disk));
        if let Ok(true) = fs::exists(EXTRA_IMAGE) {
            fs::hard_link(EXTRA_IMAGE, disk.join("images/capstan.tar")).unwrap();
        }
        cloud_config::apply(bootstrap_data, name, &disk);
        let console = File::create(disk.join("console")).unwrap();
        let process = Command::new(format!("{SCRIPTS}/power-on.sh"))
            .arg(&disk)
            .args([name, &number.to_string()])
            .stdin(Stdio::null())
            .stdout(console.try_clone().unwrap())
            .stderr(console)
            .spawn()
            .unwrap();
        Self { address: Ipv4Addr::new(10, 77, 0, number), disk, process }
    }

    /// The end of its console, if it has stopped, or has run its commands without success.
    pub fn failure(&mut self) -> Option<String> {
        let has = |path: &str| self.disk.join(path).exists();
        let has_failed = has("var/lib/cloud/finished") && !has("run/cluster-api/bootstrap-success.complete");
        (has_failed || self.process.try_wait().unwrap().is_some()).then(|| {
            let tail = |file: &str| {
                let text = fs::read_to_string(self.disk.join(file)).unwrap_or_default();
                let lines: Vec<&str> = text.lines().collect();
                format!(
                    "{}/{file}:\n{}\n",
                    self.disk.display(),
                    lines[lines.len().saturating_sub(25)..].join("\n")
                )
            };
            tail("var/log/kubelet.log") + &tail("console")
        })
    }
}

/// As when a cloud destroys it: nothing on it is told.
impl Drop for Machine {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        // Each disk grows to about a gigabyte, and the tests boot dozens. Its processes may take a moment to end.
        eventually(|| fs::remove_dir_all(&self.disk).map_err(|error| error.to_string()));
    }
}
