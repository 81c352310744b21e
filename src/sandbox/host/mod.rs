//! One machine of the Local provider: a folder, an address and the processes that run there.
//!
//! The provider writes the host's [`Spec`] and bootstrap data, and starts its agent. The agent does what cloud-init,
//! kubeadm and the kubelet do on a real machine, and answers with a [`Report`].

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

use crate::process::Process;
use crate::site::Site;
use crate::{files, network};

const SPEC: &str = "host.json";
const BOOTSTRAP_DATA: &str = "bootstrap-data";
const REPORT: &str = "report.json";
/// Present while the host's etcd member and API server are both ready.
const SERVING: &str = "serving";
/// Present once the host's Machine is being deleted.
const LEAVING: &str = "leaving";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    dir: PathBuf,
}

/// Fixed when the host is made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Spec {
    pub name: String,
    pub provider_id: String,
    /// Of the kubelet, kubeadm and the Kubernetes servers.
    pub version: String,
    pub failure_domain: Option<String>,
    pub bin_dir: PathBuf,
    pub sockets: Sockets,
}

/// All on the host's one address.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Sockets {
    pub api_server: SocketAddr,
    pub etcd: SocketAddr,
    pub etcd_peer: SocketAddr,
    pub kubelet: SocketAddr,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Report {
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

    pub(super) fn create(&self, spec: &Spec, bootstrap_data: &[u8]) -> Result<()> {
        files::write(&self.dir.join(BOOTSTRAP_DATA), bootstrap_data)?;
        files::write_json(&self.dir.join(SPEC), spec)
    }

    pub(super) fn spec(&self) -> Result<Spec> {
        files::read_json(&self.dir.join(SPEC))
    }

    pub(super) fn agent(&self) -> Process {
        Process::new(&self.dir, "agent")
    }

    /// Starts the agent unless it is running. `capstan` is this program.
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

    pub(super) fn is_off(&self) -> bool {
        self.agent().has_ended()
    }

    pub(super) fn name(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub(super) fn report(&self) -> Report {
        files::read_json(&self.dir.join(REPORT)).unwrap_or_else(|_| Report::Booting("Starting".to_owned()))
    }

    /// The sockets of a healthy control-plane host. Without its agent it is off, whatever it said last.
    pub(super) fn serving(&self) -> Option<Sockets> {
        files::read_json(&self.dir.join(SERVING)).ok().filter(|_| self.agent().is_running())
    }

    pub(super) fn mark_leaving(&self) -> Result<()> {
        files::write(&self.dir.join(LEAVING), "")
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.dir.join(LEAVING).exists()
    }

    pub(super) async fn remove(&self) -> Result<()> {
        files::remove(&self.dir.join(SERVING))?;
        self.power_off().await?;
        files::remove(&self.dir)
    }

    fn site(&self) -> Site {
        Site::at(self.dir.ancestors().nth(2).unwrap_or(&self.dir))
    }

    /// Where a path of the machine is on this computer. `..` stops at the root, as it would on the machine.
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

    fn tell(&self, report: &Report) -> Result<()> {
        if *report != self.report() {
            match report {
                Report::Booting(step) => tracing::info!("{step}"),
                Report::Failing(error) => tracing::warn!("{error}"),
                Report::Running => tracing::info!("Running"),
            }
        }
        files::write_json(&self.dir.join(REPORT), report)
    }

    fn begin(&self, step: &str) -> Result<()> {
        // A step that fails over and over should not make the Machine's status flicker.
        if matches!(self.report(), Report::Booting(_)) {
            self.tell(&Report::Booting(step.to_owned()))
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
