//! A control-plane host's etcd member, API server, controller manager and scheduler, run as kubeadm's manifests say.

use anyhow::{Context, Result};
use serde_json::json;

use super::bootstrap::{Bootstrap, Role};
use super::etcd::Membership;
use super::join::Invitation;
use super::kubeadm::{ADMIN_KUBECONFIG, Flags, Kubeadm};
use super::{Host, SERVING, Sockets, Spec, kubelet};
use crate::sandbox::client::Client;
use crate::sandbox::process::Process;
use crate::sandbox::{files, network};

const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";
const CONTROLLER_MANAGER: &str = "kube-controller-manager";
const SCHEDULER: &str = "kube-scheduler";

pub(super) struct ControlPlane<'a> {
    host: &'a Host,
    spec: &'a Spec,
    node: &'a str,
    kubeadm: Kubeadm<'a>,
}

impl<'a> ControlPlane<'a> {
    pub async fn boot(host: &'a Host, spec: &'a Spec, bootstrap: &'a Bootstrap) -> Result<Self> {
        let kubeadm = Kubeadm { host, spec, bootstrap };
        let this = Self { host, spec, node: bootstrap.node_name(&spec.name), kubeadm };
        if let Role::Founder(cluster) = &bootstrap.role {
            this.once("configured", "Running kubeadm", this.kubeadm.configure(cluster)).await?;
            this.serve().await?;
            this.once("published", "Publishing the cluster's configuration", this.kubeadm.publish(cluster))
                .await?;
        } else {
            let configure = async {
                let cluster = Invitation::accept(&bootstrap.node).await?.cluster_configuration().await?;
                this.kubeadm.configure(&cluster).await
            };
            this.once("configured", "Running kubeadm", configure).await?;
            this.once("joined", "Joining etcd", this.join_etcd()).await?;
            this.serve().await?;
        }
        Ok(this)
    }

    /// Starts whichever component is not running. The balancer uses the API server only while it is ready.
    pub async fn serve(&self) -> Result<()> {
        let Sockets { etcd, .. } = self.spec.sockets;
        let serving = self.host.dir.join(SERVING);
        if !(self.process(ETCD).is_running() && self.process(API_SERVER).is_running()) {
            files::remove(&serving)?;
        }
        if !serving.exists() {
            self.host.begin("Starting etcd and the API server")?;
            self.run(ETCD, self.etcd_flags()?, async || network::knock(etcd).await).await?;
            // Of the kubeconfigs, the kubelet's leads to this host and not to the balancer.
            let own = Client::from_kubeconfig(&self.host.rooted(kubelet::KUBECONFIG)).await?;
            self.run(API_SERVER, self.api_server_flags()?, async || own.ready().await).await?;
            files::write_json(&serving, &self.spec.sockets)?;
        }
        self.run(CONTROLLER_MANAGER, self.controller_manager_flags()?, async || Ok(())).await?;
        self.run(SCHEDULER, self.kubeadm.flags(SCHEDULER)?.with("secure-port", 0), async || Ok(())).await
    }

    /// A kubelet may not give its own Node a role.
    pub async fn mark_node(&self) -> Result<()> {
        let labels = json!({
            "node-role.kubernetes.io/control-plane": "",
            "node.kubernetes.io/exclude-from-external-load-balancers": "",
        });
        let admin = Client::from_kubeconfig(&self.host.rooted(ADMIN_KUBECONFIG)).await?;
        let path = format!("/api/v1/nodes/{}", self.node);
        admin
            .patch(&path, &json!({"metadata": {"labels": labels}}))
            .await
            .map(drop)
            .context("cannot label the Node")
    }

    /// Does a step of the first boot, unless a marker says that it is done.
    async fn once(&self, marker: &str, title: &str, step: impl Future<Output = Result<()>>) -> Result<()> {
        let marker = self.host.dir.join(marker);
        if !marker.exists() {
            self.host.begin(title)?;
            step.await?;
            files::write(&marker, "")?;
        }
        Ok(())
    }

    async fn join_etcd(&self) -> Result<()> {
        let voters: Vec<_> =
            self.host.site().hosts().iter().filter_map(|host| Some(host.serving()?.etcd)).collect();
        let membership =
            Membership::new(&voters, self.spec.sockets.etcd_peer, &self.api_server_flags()?).await?;
        // etcd reads these two only while it has no data.
        let flags = self
            .etcd_flags()?
            .with("initial-cluster", membership.enrol(self.node).await?)
            .with("initial-cluster-state", "existing");
        self.run(ETCD, flags, async || membership.promote().await).await
    }

    fn etcd_flags(&self) -> Result<Flags> {
        let Sockets { etcd, etcd_peer, .. } = self.spec.sockets;
        let (client, peer) = (format!("https://{etcd}"), format!("https://{etcd_peer}"));
        Ok(self
            .kubeadm
            .flags(ETCD)?
            .with("name", self.node)
            .with("listen-client-urls", &client)
            .with("advertise-client-urls", &client)
            .with("listen-peer-urls", &peer)
            .with("initial-advertise-peer-urls", &peer)
            .with("initial-cluster", format!("{}={peer}", self.node))
            .without("listen-metrics-urls")
            // kubeadm writes these for etcd 3.6.
            .without("feature-gates")
            .without("watch-progress-notify-interval"))
    }

    fn api_server_flags(&self) -> Result<Flags> {
        let sockets = self.spec.sockets;
        Ok(self
            .kubeadm
            .flags(API_SERVER)?
            .with("bind-address", sockets.address())
            .with("secure-port", sockets.api_server.port())
            .with("etcd-servers", format!("https://{}", sockets.etcd))
            // Endpoints may not be loopback addresses.
            .with("endpoint-reconciler-type", "none"))
    }

    fn controller_manager_flags(&self) -> Result<Flags> {
        let flags = self.kubeadm.flags(CONTROLLER_MANAGER)?;
        Ok(flags.with("secure-port", 0).with("flex-volume-plugin-dir", self.host.rooted("/flex").display()))
    }

    async fn run(&self, name: &str, flags: Flags, probe: impl AsyncFn() -> Result<()>) -> Result<()> {
        self.process(name).serve(&self.spec.bin_dir.join(name), &flags.0, probe).await
    }

    fn process(&self, name: &str) -> Process {
        Process::new(&self.host.dir, name)
    }
}
