//! A host is one simulated machine of the Local provider: a folder, a loopback address and the processes that run
//! there.
//!
//! The provider writes the host's [`HostSpec`] and bootstrap data, and starts its agent. The agent does what
//! cloud-init, kubeadm and the kubelet do on a real machine, and answers with a [`BootStatus`].

mod agent;
mod bootstrap;
mod component;
mod control_plane;
mod etcd;
mod join;
mod kubeadm;
mod kubelet;
mod mirror;
mod pods;
mod port_forward;
mod supervisor;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::cluster_dir::ClusterDir;
use crate::process::Process;
use crate::{files, network};

const SPEC: &str = "host.json";
const BOOTSTRAP_DATA: &str = "bootstrap-data";
const REPORT: &str = "report.json";
/// This file exists while the host's etcd member and API server are both ready. The load balancer reads it.
const SERVING: &str = "serving";
/// This file exists once the host's Machine is being deleted.
const DELETING: &str = "leaving";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    dir: PathBuf,
}

/// A host's settings. They are stored when the host is created, and never change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HostSpec {
    pub name: String,
    pub provider_id: String,
    /// The Kubernetes version of the kubelet, kubeadm and the control-plane components.
    pub version: String,
    pub failure_domain: Option<String>,
    pub bin_dir: PathBuf,
    pub sockets: Sockets,
}

/// The sockets on which a host listens. They all have the same IP address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Sockets {
    pub api_server: SocketAddr,
    pub etcd: SocketAddr,
    pub etcd_peer: SocketAddr,
    pub kubelet: SocketAddr,
}

/// How far a host has booted. The agent stores this in a file, and the provider reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum BootStatus {
    /// What the agent is doing.
    Booting(String),
    /// What went wrong. The agent keeps trying.
    Failing(String),
    /// The Node is registered.
    Running,
}

impl Sockets {
    pub fn reserve() -> Result<Self> {
        let [api_server, etcd, etcd_peer, kubelet] = network::reserve()?;
        Ok(Self { api_server, etcd, etcd_peer, kubelet })
    }

    pub fn address(&self) -> String {
        self.api_server.ip().to_string()
    }
}

impl Host {
    pub fn at(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    pub(super) fn exists(&self) -> bool {
        self.dir.join(SPEC).exists()
    }

    pub(super) fn create(&self, spec: &HostSpec, bootstrap_data: &[u8]) -> Result<()> {
        files::write(&self.dir.join(BOOTSTRAP_DATA), bootstrap_data)?;
        files::write_json(&self.dir.join(SPEC), spec)
    }

    pub(super) fn spec(&self) -> Result<HostSpec> {
        files::read_json(&self.dir.join(SPEC))
    }

    pub(super) fn agent(&self) -> Process {
        Process::new(&self.dir, "agent")
    }

    /// Starts the agent unless it is running. `capstan` is the path of this executable.
    pub(super) fn power_on(&self, capstan: &Path) -> Result<()> {
        if !self.agent().is_running() {
            files::remove(&self.dir.join(REPORT))?;
            files::remove(&self.dir.join(SERVING))?;
        }
        self.agent().start(capstan, &["sandbox".as_ref(), "host".as_ref(), self.dir.as_os_str()])
    }

    pub(super) async fn power_off(&self) -> Result<()> {
        Process::stop_all(|| Process::running_under(&self.dir)).await
    }

    /// Whether the agent has run and then stopped. A host that has never been started is not off.
    pub(super) fn is_off(&self) -> bool {
        self.agent().has_ended()
    }

    pub(super) fn name(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(super) fn boot_status(&self) -> BootStatus {
        files::read_json(&self.dir.join(REPORT))
            .unwrap_or_else(|_| BootStatus::Booting("Starting".to_owned()))
    }

    /// The host's sockets, if it is a healthy control-plane host. If the agent is not running, the `serving` file is
    /// stale and is ignored.
    pub(super) fn serving(&self) -> Option<Sockets> {
        files::read_json(&self.dir.join(SERVING)).ok().filter(|_| self.agent().is_running())
    }

    pub(super) fn mark_deleting(&self) -> Result<()> {
        files::write(&self.dir.join(DELETING), "")
    }

    pub(super) fn is_deleting(&self) -> bool {
        self.dir.join(DELETING).exists()
    }

    pub(super) async fn remove(&self) -> Result<()> {
        files::remove(&self.dir.join(SERVING))?;
        self.power_off().await?;
        files::remove(&self.dir)
    }

    fn cluster_dir(&self) -> ClusterDir {
        ClusterDir::at(self.dir.ancestors().nth(2).unwrap_or(&self.dir))
    }

    /// Maps a path on the simulated machine to a path in the host's folder. `..` stops at the root, as it would on the
    /// machine.
    fn rooted(&self, path: impl AsRef<Path>) -> PathBuf {
        let mut inside = PathBuf::new();
        for part in path.as_ref().components() {
            match part {
                std::path::Component::Normal(name) => inside.push(name),
                std::path::Component::ParentDir => drop(inside.pop()),
                _ => {}
            }
        }
        self.dir.join("root").join(inside)
    }

    fn set_boot_status(&self, report: &BootStatus) -> Result<()> {
        if *report != self.boot_status() {
            match report {
                BootStatus::Booting(step) => tracing::info!("{step}"),
                BootStatus::Failing(error) => tracing::warn!("{error}"),
                BootStatus::Running => tracing::info!("Running"),
            }
        }
        files::write_json(&self.dir.join(REPORT), report)
    }

    fn begin_step(&self, step: &str) -> Result<()> {
        // Keep a `Failing` report while a step is retried, so that the Machine's status does not flicker.
        if matches!(self.boot_status(), BootStatus::Booting(_)) {
            self.set_boot_status(&BootStatus::Booting(step.to_owned()))
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machines_paths_stay_in_its_folder() {
        let host = Host::at(Path::new("/host"));
        for path in ["/etc/a", "etc/a", "/../../etc/a", "//etc/./b/../a"] {
            assert_eq!(host.rooted(path), Path::new("/host/root/etc/a"));
        }
    }
}
