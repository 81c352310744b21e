//! A control-plane host's etcd member, API server, controller manager and scheduler, run as kubeadm's manifests say.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::bootstrap::{Bootstrap, KubeadmRole};
use super::component::Component;
use super::etcd::{self, JoiningMember};
use super::join::BootstrapClient;
use super::kubeadm::{ADMIN_KUBECONFIG, Flags, Kubeadm};
use super::{Host, HostSpec, SERVING, Sockets, kubelet};
use crate::client::{Client, cluster_of, items, text};
use crate::process::Process;
use crate::{binaries, files};

pub(super) struct ControlPlane<'a> {
    host: &'a Host,
    pub spec: &'a HostSpec,
    pub node: &'a str,
    pub kubeadm: Kubeadm<'a>,
    /// Clients for the health probes. They are created on first use, because their credentials exist only once kubeadm
    /// has run.
    etcd: OnceCell<Client>,
    api_server: OnceCell<Client>,
}

impl<'a> ControlPlane<'a> {
    pub async fn boot(host: &'a Host, spec: &'a HostSpec, bootstrap: &'a Bootstrap) -> Result<Self> {
        let announce = |_: &_| host.begin_step(&format!("Installing Kubernetes {}", spec.version));
        let programs = binaries::of_version(&spec.version, &spec.bin_dir, announce).await?;
        let this = Self {
            host,
            spec,
            node: bootstrap.node_name(&spec.name),
            kubeadm: Kubeadm { host, spec, bootstrap, programs },
            etcd: OnceCell::new(),
            api_server: OnceCell::new(),
        };
        this.ensure_member()?;
        if let KubeadmRole::Init(cluster) = &bootstrap.role {
            this.once("configured", "Running kubeadm", this.kubeadm.configure(cluster)).await?;
        } else {
            let configure = async {
                let cluster =
                    BootstrapClient::discover(&bootstrap.node).await?.cluster_configuration().await?;
                let stored = text(&cluster["kubernetesVersion"]);
                // A real kubeadm would run the images of the stored version, but this host has only the programs of its
                // own version.
                ensure!(
                    stored == spec.version,
                    "cannot join at {}: the ConfigMap kubeadm-config has kubernetesVersion {stored:?}",
                    spec.version
                );
                this.kubeadm.configure(&cluster).await
            };
            this.once("configured", "Running kubeadm", configure).await?;
            this.once("joined", "Joining etcd", this.join_etcd()).await?;
        }
        this.serve().await?;
        Ok(this)
    }

    /// Runs the steps of kubeadm that need the Node to be registered.
    pub async fn finish(&self) -> Result<()> {
        let admin = Client::from_kubeconfig(&self.host.rooted(ADMIN_KUBECONFIG)).await?;
        if let KubeadmRole::Init(cluster) = &self.kubeadm.bootstrap.role {
            let publish = self.kubeadm.publish(cluster, &admin);
            self.once("published", "Publishing the cluster's configuration", publish).await?;
        }
        self.once("marked", "Marking the Node", self.mark_node(&admin)).await
    }

    pub fn process(&self, component: Component) -> Process {
        Process::new(&self.host.dir, component.name())
    }

    pub fn start(&self, component: Component) -> Result<()> {
        self.process(component).start(&self.program(component), &self.flags(component)?.0)
    }

    /// Checks a component's health. The controller manager and the scheduler have no port, so they are healthy if they
    /// run.
    pub async fn probe(&self, component: Component) -> Result<()> {
        let sockets = self.spec.sockets;
        match component {
            Component::Etcd => {
                let connect = async || etcd::connect(sockets.etcd, &self.api_server_flags()?).await;
                etcd::probe(self.etcd.get_or_try_init(connect).await?).await
            }
            Component::ApiServer => {
                let connect = async || self.kubelet_at(&format!("https://{}", sockets.api_server)).await;
                self.api_server.get_or_try_init(connect).await?.ready().await
            }
            Component::ControllerManager | Component::Scheduler => {
                self.process(component).id().map(drop).context("it has not started")
            }
        }
    }

    /// Adds this host's API server to the load balancer, or takes it out.
    pub fn set_serving(&self, is_healthy: bool) -> Result<()> {
        let serving = self.host.dir.join(SERVING);
        if is_healthy { files::write_json(&serving, &self.spec.sockets) } else { files::remove(&serving) }
    }

    /// Fails if this host's etcd member has been removed from the cluster.
    pub fn ensure_member(&self) -> Result<()> {
        ensure!(
            !etcd::was_removed(&self.process(Component::Etcd).log()),
            "this machine's etcd member was removed from the cluster, and does not join again"
        );
        Ok(())
    }

    /// A client with the kubelet's credentials that goes through the load balancer. The kubelet's own kubeconfig points
    /// at this host's API server, so it could not be used to report that this server is down.
    pub async fn kubelet_through_balancer(&self) -> Result<Client> {
        self.kubelet_at(text(&cluster_of(&self.host.rooted(ADMIN_KUBECONFIG))?["server"])).await
    }

    /// Gives the Node its control-plane labels and taints. This needs the administrator's client, because a kubelet may
    /// not give its own Node a role.
    async fn mark_node(&self, admin: &Client) -> Result<()> {
        let labels = json!({
            "node-role.kubernetes.io/control-plane": "",
            "node.kubernetes.io/exclude-from-external-load-balancers": "",
        });
        let path = format!("/api/v1/nodes/{}", self.node);
        loop {
            let node = admin.get(&path).await.context("cannot read the Node")?;
            let mut taints = kubelet::configured_taints(self.kubeadm.bootstrap);
            let is_given = |own: &Value| {
                taints.iter().any(|it| it["key"] == own["key"] && it["effect"] == own["effect"])
            };
            let others: Vec<Value> =
                items(&node["spec"]["taints"]).filter(|own| !is_given(own)).cloned().collect();
            taints.extend(others);
            let version = &node["metadata"]["resourceVersion"];
            let patch = json!({"metadata": {"labels": labels, "resourceVersion": version}, "spec": {"taints": taints}});
            match admin.patch(&path, &patch).await {
                // The node lifecycle controller edits the taints too, so retry if the Node has changed meanwhile.
                Err(_) if admin.get(&path).await?["metadata"]["resourceVersion"] != *version => {}
                result => return result.map(drop).context("cannot mark the Node"),
            }
        }
    }

    async fn kubelet_at(&self, server: &str) -> Result<Client> {
        Client::redirected(&self.host.rooted(kubelet::KUBECONFIG), server).await
    }

    /// Starts the components that are not running, each after the previous one is ready.
    async fn serve(&self) -> Result<()> {
        self.host.begin_step("Starting etcd and the API server")?;
        for component in Component::ALL {
            self.run(component, self.flags(component)?, async || self.probe(component).await).await?;
        }
        self.set_serving(true)
    }

    /// Runs a step of the first boot, unless its marker file shows that it is done.
    async fn once(&self, marker: &str, title: &str, step: impl Future<Output = Result<()>>) -> Result<()> {
        let marker = self.host.dir.join(marker);
        if !marker.exists() {
            self.host.begin_step(title)?;
            step.await?;
            files::write(&marker, "")?;
        }
        Ok(())
    }

    async fn join_etcd(&self) -> Result<()> {
        let voters: Vec<_> =
            self.host.cluster_dir().serving().iter().map(|(_, sockets)| sockets.etcd).collect();
        let membership =
            JoiningMember::new(&voters, self.spec.sockets.etcd_peer, &self.api_server_flags()?).await?;
        // etcd reads these two flags only while it has no data.
        let flags = self
            .etcd_flags()?
            .with("initial-cluster", membership.add_learner(self.node).await?)
            .with("initial-cluster-state", "existing");
        self.run(Component::Etcd, flags, async || membership.promote().await).await
    }

    fn flags(&self, component: Component) -> Result<Flags> {
        let without_port = || anyhow::Ok(self.kubeadm.flags(component)?.with("secure-port", 0));
        match component {
            Component::Etcd => self.etcd_flags(),
            Component::ApiServer => self.api_server_flags(),
            Component::ControllerManager => {
                Ok(without_port()?.with("flex-volume-plugin-dir", self.host.rooted("/flex").display()))
            }
            Component::Scheduler => without_port(),
        }
    }

    fn etcd_flags(&self) -> Result<Flags> {
        let Sockets { etcd, etcd_peer, .. } = self.spec.sockets;
        let (client, peer) = (format!("https://{etcd}"), format!("https://{etcd_peer}"));
        Ok(self
            .kubeadm
            .flags(Component::Etcd)?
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
            .flags(Component::ApiServer)?
            .with("bind-address", sockets.address())
            .with("secure-port", sockets.api_server.port())
            .with("etcd-servers", format!("https://{}", sockets.etcd))
            // Endpoints may not be loopback addresses.
            .with("endpoint-reconciler-type", "none"))
    }

    fn program(&self, component: Component) -> PathBuf {
        // Every version of Kubernetes gets the same etcd.
        let dir = if component == Component::Etcd { &self.spec.bin_dir } else { &self.kubeadm.programs };
        dir.join(component.name())
    }

    async fn run(
        &self,
        component: Component,
        flags: Flags,
        probe: impl AsyncFn() -> Result<()>,
    ) -> Result<()> {
        self.process(component).serve(&self.program(component), &flags.0, probe).await
    }
}
