//! The Local provider's controllers. They meet the rest of Capstan only through the provider contract.
//!
//! A cloud's API is played by the sandbox's folder: a [`Site`](crate::site::Site) for each LocalCluster and a
//! [`Host`] for each LocalMachine.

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
struct Cloud {
    sandbox: Sandbox,
    /// This program. Found once, because the kernel's answer changes when the file is rebuilt.
    capstan: PathBuf,
    bin_dir: PathBuf,
    /// Woken when a balancer or agent starts or stops, or an agent has news.
    changes: Arc<Subscribers>,
}

impl Sandbox {
    pub async fn run_provider(&self) -> Result<()> {
        let stop = termination()?;
        let settings = self.settings()?;
        let (server, _) = ApiClient::locate(Some(&self.kubeconfig_of(PROVIDER)), None).await?;
        let cloud = Arc::new(Cloud {
            sandbox: self.clone(),
            capstan: std::env::current_exe()?,
            bin_dir: settings.bin_dir,
            changes: Arc::default(),
        });
        let _watch = AbortOnDropHandle::new(tokio::spawn(cloud.clone().watch()));

        let mut controllers =
            ControllerGroup::new(Manager::new(&Cache::new(server, ""), ReconcileOptions::default()));
        controllers.add(cluster::Clusters(cloud.clone()), CONCURRENCY);
        controllers.add(machine::Machines(cloud), CONCURRENCY);
        controllers.add(pool::Pools, CONCURRENCY);
        let health = settings.provider_health.to_string().parse().map_err(anyhow::Error::msg)?;
        telemetry::serve_health(&health, controllers.manager.readiness()).await?;
        controllers.manager.run(stop).await;
        Ok(())
    }
}

impl Cloud {
    /// The processes are not our children after a restart, so no signal tells of their end.
    async fn watch(self: Arc<Self>) {
        let mut seen = Vec::new();
        loop {
            let mut state = Vec::new();
            for site in self.sandbox.sites() {
                state.push((site.balancer().id(), None));
                let of_host = |host: Host| (host.agent().id(), Some((host.is_off(), host.report())));
                state.extend(site.hosts().into_iter().map(of_host));
            }
            if state != seen {
                seen = state;
                self.changes.notify_all();
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}

/// For a failure of this computer's files or processes.
fn failed(error: impl Into<anyhow::Error>) -> ReconcileError {
    ReconcileError::Failed(format!("{:#}", error.into()))
}

async fn owner<K: Resource>(view: &View, owned: &ObjectMeta) -> Result<Option<Arc<K>>, Wait> {
    match owned.owner_of_kind(&K::KIND) {
        Some(reference) => view.get(&owned.key().sibling(&reference.name)).await,
        None => Ok(None),
    }
}
