//! The Local provider's controllers. They interact with the rest of Capstan only through the provider contract.
//!
//! The sandbox's folder takes the place of a cloud's API. It has a [`ClusterDir`](crate::ClusterDir) for each
//! LocalCluster and a [`Host`] for each LocalMachine.

mod cluster;
mod machine;
mod pool;

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use capstan_api::{MetaExt, ObjectMeta, Resource, SignedDuration};
use capstan_controllers::shared::ControllerGroup;
use capstan_runtime::{
    ApiClient, Cache, Manager, ReconcileError, ReconcileOptions, Subscribers, View, Wait, telemetry,
    termination,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{Host, PROVIDER, Sandbox};

const FINALIZER: &str = "capstan.cluster.x-k8s.io/local";
const CONCURRENCY: NonZeroU16 = NonZeroU16::new(8).unwrap();
/// When to look again at a process that was just started, or would not start.
const RESTART_DELAY: SignedDuration = SignedDuration::from_secs(5);

/// What the controllers share.
struct ProviderState {
    sandbox: Sandbox,
    /// The path of this executable. It is read once, because the path that the kernel reports changes when the file is
    /// rebuilt.
    capstan: PathBuf,
    bin_dir: PathBuf,
    /// Notified when a load balancer or an agent starts or stops, or an agent's report changes.
    changes: Arc<Subscribers>,
}

impl Sandbox {
    pub async fn run_provider(&self) -> Result<()> {
        let stop = termination()?;
        let settings = self.settings()?;
        let (client, _) = ApiClient::locate(Some(&self.kubeconfig_of(PROVIDER)), None).await?;
        let provider = Arc::new(ProviderState {
            sandbox: self.clone(),
            capstan: std::env::current_exe()?,
            bin_dir: settings.bin_dir,
            changes: Arc::default(),
        });
        let _watch = AbortOnDropHandle::new(tokio::spawn(provider.clone().watch()));

        let mut controllers =
            ControllerGroup::new(Manager::new(&Cache::new(client, ""), ReconcileOptions::default()));
        controllers.add(cluster::LocalClusterController(provider.clone()), CONCURRENCY);
        controllers.add(machine::LocalMachineController(provider), CONCURRENCY);
        controllers.add(pool::LocalMachinePoolController, CONCURRENCY);
        let health = settings.provider_health.to_string().parse().map_err(anyhow::Error::msg)?;
        telemetry::serve_health(&health, controllers.manager.readiness()).await?;
        controllers.manager.run(stop).await;
        Ok(())
    }
}

impl ProviderState {
    /// Polls the processes and reports for changes. After the provider restarts, the processes are not its children, so
    /// it gets no signal when they end.
    async fn watch(self: Arc<Self>) {
        let mut seen = Vec::new();
        loop {
            let mut state = Vec::new();
            for cluster_dir in self.sandbox.cluster_dirs() {
                state.push((cluster_dir.balancer().id(), None));
                let of_host = |host: Host| (host.agent().id(), Some((host.is_off(), host.boot_status())));
                state.extend(cluster_dir.hosts().into_iter().map(of_host));
            }
            if state != seen {
                seen = state;
                self.changes.notify_all();
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

/// Converts an error from this computer's files or processes into a failed reconcile.
fn failed(error: impl Into<anyhow::Error>) -> ReconcileError {
    ReconcileError::Failed(format!("{:#}", error.into()))
}

async fn owner<K: Resource>(view: &View, owned: &ObjectMeta) -> Result<Option<Arc<K>>, Wait> {
    match owned.owner_of_kind(&K::KIND) {
        Some(reference) => view.get(&owned.key().sibling(&reference.name)).await,
        None => Ok(None),
    }
}
