//! The agent: the process that boots a host and keeps it running. Every step can be repeated, so the agent may be
//! killed at any point.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::time::sleep;

use super::bootstrap::{Bootstrap, KubeadmRole};
use super::control_plane::ControlPlane;
use super::join::BootstrapClient;
use super::kubelet::{self, Kubelet};
use super::mirror::Mirrors;
use super::port_forward::{PortForward, Route};
use super::supervisor::Supervisor;
use super::{BOOTSTRAP_DATA, BootStatus, Host, HostSpec};
use crate::client::{cluster_of, text};
use crate::files;

/// The heartbeat interval of a real kubelet, which is a quarter of its Lease's duration.
const HEARTBEAT: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(250);

impl Host {
    pub async fn run_agent(&self) -> Result<()> {
        let spec = self.spec()?;
        let mut pause = FIRST_RETRY;
        loop {
            let Err(error) = self.boot_and_run(&spec).await;
            self.set_boot_status(&BootStatus::Failing(format!("{error:#}")))?;
            sleep(pause).await;
            pause = HEARTBEAT.min(pause * 2);
        }
    }

    async fn boot_and_run(&self, spec: &HostSpec) -> Result<Infallible> {
        let data = files::read(&self.dir.join(BOOTSTRAP_DATA))?;
        let bootstrap = Bootstrap::parse(&data, &spec.name, &spec.sockets.address())?;
        for (path, content) in &bootstrap.files {
            files::write(&self.rooted(path), content)?;
        }

        let control_plane = if bootstrap.role == KubeadmRole::Worker {
            self.join_as_worker(bootstrap.node_name(&spec.name), &bootstrap).await?;
            None
        } else {
            Some(ControlPlane::boot(self, spec, &bootstrap).await?)
        };
        self.begin_step("Registering the Node")?;
        let port_forward = self.open_kubelet_port(spec, control_plane.as_ref()).await?;
        let kubelet = Kubelet::register(self, spec, &bootstrap).await?;
        if let Some(control_plane) = &control_plane {
            control_plane.finish().await?;
        }
        self.set_boot_status(&BootStatus::Running)?;

        // From here on, problems show only on the Node, just as a cloud would still report the machine as running.
        let static_pods = async {
            let Some(control_plane) = &control_plane else { return };
            let supervisor = Supervisor::new(control_plane);
            tokio::join!(supervisor.run(), Mirrors { control_plane, states: supervisor.states() }.run());
        };
        let pods = kubelet.pods();
        let (never, ..) = tokio::join!(keep_alive(&kubelet), pods.run(), port_forward.run(), static_pods);
        Ok(never)
    }

    async fn open_kubelet_port(
        &self,
        spec: &HostSpec,
        control_plane: Option<&ControlPlane<'_>>,
    ) -> Result<PortForward> {
        let cluster = cluster_of(&self.rooted(kubelet::KUBECONFIG))?;
        let authorities = BASE64_STANDARD.decode(text(&cluster["certificate-authority-data"]))?;
        let routes = control_plane.map(|own| Route::of_control_plane(own.node, spec.sockets));
        PortForward::listen(spec.sockets.kubelet, &authorities, routes.unwrap_or_default()).await
    }

    async fn join_as_worker(&self, node: &str, bootstrap: &Bootstrap) -> Result<()> {
        let kubeconfig = self.rooted(kubelet::KUBECONFIG);
        if !kubeconfig.exists() {
            self.begin_step("Joining with the bootstrap token")?;
            let bootstrap_client = BootstrapClient::discover(&bootstrap.node).await?;
            files::write(&kubeconfig, bootstrap_client.kubelet_kubeconfig(node).await?)?;
        }
        Ok(())
    }
}

async fn keep_alive(kubelet: &Kubelet<'_>) -> Infallible {
    loop {
        if let Err(error) = kubelet.heartbeat().await {
            tracing::warn!("{error:#}");
        }
        sleep(HEARTBEAT).await;
    }
}
