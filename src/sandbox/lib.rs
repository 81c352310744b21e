//! The sandbox: a management cluster that runs as local processes, and the Local infrastructure provider, whose
//! machines are local processes too.
//!
//! All of a sandbox's state is in its folder, so any of its processes can be killed and started again. The names and
//! contents of those files are a stored format.

mod balancer;
mod binaries;
mod client;
mod cluster_dir;
mod example;
mod extension;
mod files;
mod host;
mod install;
mod management;
mod network;
mod power;
mod process;
mod progress;
mod provider;
mod up;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::cluster_dir::ClusterDir;
pub use self::extension::answer as answer_as_example_extension;
pub use self::host::Host;
pub use self::install::{admission_webhooks, guard_webhooks};
use self::process::Process;
pub use self::up::UpTo;

/// The file that makes a folder a sandbox.
const SETTINGS: &str = "capstan-sandbox.json";
const KUBECONFIG: &str = "kubeconfig";
const MANAGEMENT: &str = "management";
const CLUSTERS: &str = "clusters";
/// Everything that a sandbox puts in its folder, in the order of removal. The settings are removed last, so that an
/// interrupted `down` can be repeated.
const ENTRIES: [&str; 4] = [CLUSTERS, MANAGEMENT, KUBECONFIG, SETTINGS];

const MANAGER: &str = "manager";
const PROVIDER: &str = "provider";

/// A sandbox's folder. The sandbox need not exist yet.
#[derive(Clone, Debug)]
pub struct Sandbox {
    dir: PathBuf,
}

/// The contents of [`SETTINGS`]: where the programs are, and where the management cluster's processes listen.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    bin_dir: PathBuf,
    api_server: SocketAddr,
    etcd: SocketAddr,
    etcd_peer: SocketAddr,
    health: SocketAddr,
    metrics: SocketAddr,
    webhooks: SocketAddr,
    provider_health: SocketAddr,
}

/// What `capstan sandbox status` prints.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub dir: PathBuf,
    pub kubeconfig: PathBuf,
    pub bin_dir: PathBuf,
    pub audit_log: PathBuf,
    pub manager_log: PathBuf,
    pub manager_pid: Option<i32>,
    pub metrics_url: String,
    /// The ID of each running process, by the path of its log within the sandbox, less `.log`.
    pub processes: BTreeMap<String, i32>,
}

impl Sandbox {
    pub fn at(dir: Option<&Path>) -> Result<Self> {
        let dir = match dir {
            Some(dir) => path::absolute(dir)?,
            None => user_dir("XDG_STATE_HOME", ".local/state")?.join("sandbox"),
        };
        // Paths go into YAML and JSON, and Kubernetes splits some of its flags at commas.
        ensure!(
            dir.to_str().is_some_and(|text| !text.contains(',')),
            "the path of a sandbox must be UTF-8 and have no comma, unlike {}",
            dir.display()
        );
        Ok(Self { dir })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn status(&self) -> Result<Status> {
        let settings = self.settings()?;
        let named = |process: Process| {
            let name = process.log().with_extension("");
            Some((name.strip_prefix(&self.dir).ok()?.display().to_string(), process.id()?))
        };
        Ok(Status {
            dir: self.dir.clone(),
            kubeconfig: self.dir.join(KUBECONFIG),
            bin_dir: settings.bin_dir,
            audit_log: self.management().join(management::AUDIT_LOG),
            manager_log: self.process(MANAGER).log(),
            manager_pid: self.process(MANAGER).id(),
            metrics_url: format!("http://{}/metrics", settings.metrics),
            processes: self.running().into_iter().filter_map(named).collect(),
        })
    }

    /// Stops the sandbox's processes and removes its files, but no other files. Returns false if the folder is missing
    /// or empty.
    pub async fn down(&self) -> Result<bool> {
        if !self.dir.exists() || fs::read_dir(&self.dir).is_ok_and(|mut entries| entries.next().is_none()) {
            return Ok(false);
        }
        let _lock = files::lock(&self.dir).await?;
        ensure!(self.exists(), "{} is not a sandbox, so nothing was removed", self.dir.display());
        Process::stop_all(|| self.running()).await?;
        for entry in ENTRIES {
            files::remove(&self.dir.join(entry))?;
        }
        // The folder stays if it contains anything of the user's.
        fs::remove_dir(&self.dir).ok();
        Ok(true)
    }

    fn exists(&self) -> bool {
        self.dir.join(SETTINGS).is_file()
    }

    fn settings(&self) -> Result<Settings> {
        ensure!(
            self.exists(),
            "there is no sandbox in {}: `capstan sandbox up` starts one",
            self.dir.display()
        );
        files::read_json(&self.dir.join(SETTINGS))
    }

    /// Makes the folder a sandbox if it is not one yet, and returns its settings.
    fn initialize(&self, bin_dir: PathBuf) -> Result<Settings> {
        let settings = if self.exists() {
            Settings { bin_dir, ..self.settings()? }
        } else {
            for entry in ENTRIES {
                let is_free = self.dir.join(entry).symlink_metadata().is_err();
                ensure!(is_free, "{} is not a sandbox, and its `{entry}` is in the way", self.dir.display());
            }
            let [api_server, etcd, etcd_peer, health, metrics, webhooks, provider_health] =
                network::reserve()?;
            Settings { bin_dir, api_server, etcd, etcd_peer, health, metrics, webhooks, provider_health }
        };
        files::write_json(&self.dir.join(SETTINGS), &settings)?;
        Ok(settings)
    }

    fn management(&self) -> PathBuf {
        self.dir.join(MANAGEMENT)
    }

    /// Each program authenticates as a user of its own, so that the audit log shows which program made each write.
    fn kubeconfig_of(&self, program: &str) -> PathBuf {
        self.management().join(format!("{program}.kubeconfig"))
    }

    fn process(&self, name: &str) -> Process {
        Process::new(&self.management(), name)
    }

    fn running(&self) -> Vec<Process> {
        [MANAGEMENT, CLUSTERS].iter().flat_map(|part| Process::running_under(&self.dir.join(part))).collect()
    }
}

/// Capstan's folder in one of the XDG base directories.
fn user_dir(variable: &str, default: &str) -> Result<PathBuf> {
    let base = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(default)));
    Ok(base.with_context(|| format!("set HOME or {variable}"))?.join("capstan"))
}
