//! The folder of one workload cluster, and its load balancer.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rand::seq::SliceRandom;
use tokio::net::TcpStream;

use super::host::Host;
use super::process::Process;
use super::{CLUSTERS, Sandbox, files, network};
use crate::api::Key;

const ENDPOINT: &str = "endpoint.json";
const MACHINES: &str = "machines";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Site {
    dir: PathBuf,
}

impl Sandbox {
    pub(super) fn site(&self, cluster: &Key) -> Site {
        // No namespace has a dot in its name.
        Site::at(&self.dir.join(CLUSTERS).join(format!("{}.{}", cluster.namespace, cluster.name)))
    }

    pub(super) fn sites(&self) -> Vec<Site> {
        entries(&self.dir.join(CLUSTERS)).iter().map(|dir| Site::at(dir)).collect()
    }
}

impl Site {
    pub(crate) fn at(dir: &Path) -> Self {
        Self { dir: dir.to_owned() }
    }

    pub(super) fn host(&self, name: &str) -> Host {
        Host::at(&self.dir.join(MACHINES).join(name))
    }

    pub(super) fn hosts(&self) -> Vec<Host> {
        entries(&self.dir.join(MACHINES)).iter().map(|dir| Host::at(dir)).collect()
    }

    pub(super) fn balancer(&self) -> Process {
        Process::new(&self.dir, "balancer")
    }

    /// Starts the balancer unless it is running, and says where it listens. `capstan` is this program.
    pub(super) async fn open(&self, capstan: &Path, wanted: Option<SocketAddr>) -> Result<SocketAddr> {
        let recorded = files::read_json(&self.dir.join(ENDPOINT)).ok();
        let endpoint = match wanted.or(recorded) {
            Some(endpoint) => endpoint,
            None => network::reserve::<1>()?[0],
        };
        if recorded != Some(endpoint) {
            Process::stop_all(|| self.balancer().is_running().then(|| self.balancer()).into_iter().collect())
                .await?;
            // Another program's listener would pass the probe below.
            TcpListener::bind(endpoint).with_context(|| format!("cannot listen on {endpoint}"))?;
            files::write_json(&self.dir.join(ENDPOINT), &endpoint)?;
        }
        let arguments = ["sandbox".as_ref(), "balancer".as_ref(), self.dir.as_os_str()];
        self.balancer().serve(capstan, &arguments, async move || network::knock(endpoint).await).await?;
        Ok(endpoint)
    }

    pub(super) async fn remove(&self) -> Result<()> {
        Process::stop_all(|| Process::running_under(&self.dir)).await?;
        files::remove(&self.dir)
    }

    /// The balancer: hands each connection to any API server that is serving.
    pub(crate) async fn balance(self) -> Result<()> {
        let endpoint: SocketAddr = files::read_json(&self.dir.join(ENDPOINT))?;
        let listener = tokio::net::TcpListener::bind(endpoint)
            .await
            .with_context(|| format!("cannot listen on {endpoint}"))?;
        tracing::info!(%endpoint, "listening");
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(self.clone().forward(client))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// With no server to take it, the connection is closed.
    async fn forward(self, mut client: TcpStream) -> std::io::Result<()> {
        let mut servers: Vec<_> = self.hosts().iter().filter_map(Host::serving).collect();
        servers.shuffle(&mut rand::rng());
        for sockets in servers {
            if let Ok(mut server) = TcpStream::connect(sockets.api_server).await {
                client.set_nodelay(true)?;
                server.set_nodelay(true)?;
                return tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop);
            }
        }
        Ok(())
    }
}

/// In order of name. A folder that is missing has none.
fn entries(dir: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
