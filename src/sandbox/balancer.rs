//! A workload cluster's load balancer: a TCP proxy to its healthy API servers.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::ClusterDir;

const HEALTH_PERIOD: Duration = Duration::from_millis(250);

impl ClusterDir {
    /// Runs the load balancer. Returns only if it cannot start listening.
    pub async fn run_balancer(self) -> Result<()> {
        let endpoint = self.endpoint()?;
        let listener =
            TcpListener::bind(endpoint).await.with_context(|| format!("cannot listen on {endpoint}"))?;
        tracing::info!(%endpoint, "listening");
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(self.clone().forward(client))),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Proxies one connection to a healthy API server. If there is none, the connection is closed.
    async fn forward(self, mut client: TcpStream) -> std::io::Result<()> {
        for (host, sockets) in self.serving() {
            let Ok(mut server) = TcpStream::connect(sockets.api_server).await else { continue };
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            // An API server that has lost its etcd member keeps its connections open without answering, so close the
            // connection when the host stops being healthy.
            let failure = async {
                while host.serving().is_some() {
                    sleep(HEALTH_PERIOD).await;
                }
            };
            return tokio::select! {
                result = copy_bidirectional(&mut client, &mut server) => result.map(drop),
                () = failure => Ok(()),
            };
        }
        Ok(())
    }
}
