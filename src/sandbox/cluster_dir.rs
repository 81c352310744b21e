//! The folder of one workload cluster, which contains its load balancer's files and a folder for each host.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use capstan_api::Key;
use rand::seq::SliceRandom;

use crate::host::{Host, Sockets};
use crate::process::Process;
use crate::{CLUSTERS, Sandbox, files, network};

const ENDPOINT: &str = "endpoint.json";
const MACHINES: &str = "machines";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterDir {
    dir: PathBuf,
}

impl Sandbox {
    pub(super) fn cluster_dir(&self, cluster: &Key) -> ClusterDir {
        // A namespace cannot contain a dot, so the name is unambiguous.
        ClusterDir::at(&self.dir.join(CLUSTERS).join(format!("{}.{}", cluster.namespace, cluster.name)))
    }

    pub(super) fn cluster_dirs(&self) -> Vec<ClusterDir> {
        entries(&self.dir.join(CLUSTERS)).iter().map(|dir| ClusterDir::at(dir)).collect()
    }

    pub(super) fn hosts(&self) -> Vec<Host> {
        self.cluster_dirs().iter().flat_map(ClusterDir::hosts).collect()
    }
}

impl ClusterDir {
    pub fn at(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    pub(super) fn is_in(&self, namespace: &str) -> bool {
        let name = self.dir.file_name().unwrap_or_default().to_string_lossy();
        name.split_once('.').is_some_and(|(own, _)| own == namespace)
    }

    pub(super) fn host(&self, name: &str) -> Host {
        Host::at(&self.dir.join(MACHINES).join(name))
    }

    pub(super) fn hosts(&self) -> Vec<Host> {
        entries(&self.dir.join(MACHINES)).iter().map(|dir| Host::at(dir)).collect()
    }

    /// The healthy control-plane hosts in random order, except that those whose Machines are being deleted come last.
    pub(super) fn serving(&self) -> Vec<(Host, Sockets)> {
        let healthy = |host: Host| host.serving().map(|sockets| (host, sockets));
        let mut serving: Vec<_> = self.hosts().into_iter().filter_map(healthy).collect();
        serving.shuffle(&mut rand::rng());
        serving.sort_by_cached_key(|(host, _)| host.is_deleting());
        serving
    }

    pub(super) fn endpoint(&self) -> Result<SocketAddr> {
        files::read_json(&self.dir.join(ENDPOINT))
    }

    pub(super) fn balancer(&self) -> Process {
        Process::new(&self.dir, "balancer")
    }

    /// Starts the load balancer unless it is running, and returns where it listens: at `desired`, else where it
    /// listened before, else at a new address. `capstan` is the path of this executable.
    pub(super) async fn start_balancer(
        &self,
        capstan: &Path,
        desired: Option<SocketAddr>,
    ) -> Result<SocketAddr> {
        let recorded = self.endpoint().ok();
        let endpoint = match desired.or(recorded) {
            Some(endpoint) => endpoint,
            None => network::reserve::<1>()?[0],
        };
        if recorded != Some(endpoint) {
            Process::stop_all(|| self.balancer().is_running().then(|| self.balancer()).into_iter().collect())
                .await?;
            // Check that the socket is free, because another program's listener would pass the probe below.
            TcpListener::bind(endpoint).with_context(|| format!("cannot listen on {endpoint}"))?;
            files::write_json(&self.dir.join(ENDPOINT), &endpoint)?;
        }
        let arguments = ["sandbox".as_ref(), "balancer".as_ref(), self.dir.as_os_str()];
        self.balancer()
            .serve(capstan, &arguments, async move || network::check_listening(endpoint).await)
            .await?;
        Ok(endpoint)
    }

    pub(super) async fn remove(&self) -> Result<()> {
        Process::stop_all(|| Process::running_under(&self.dir)).await?;
        files::remove(&self.dir)
    }
}

/// The folder's entries, sorted by name. A missing folder has none.
fn entries(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
