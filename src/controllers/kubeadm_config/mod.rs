//! The KubeadmConfig controller: gives each Machine and MachinePool the data with which its hosts run kubeadm.

mod consumer;
mod data;
mod generate;
mod lock;
mod plan;
mod status;
pub mod token;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::bootstrap::{ContentFormat, KubeadmConfig};
use capstan_api::conditions::Conditions;
use capstan_api::contract::{self, ExternalLookup};
use capstan_api::pki::{Purpose, Settings};
use capstan_api::{Cluster, Index, MetaExt, SignedDuration};
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};
use capstan_workload::WorkloadClusters;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use self::consumer::Consumer;
use self::plan::{Snapshot, Sources};
use self::token::{Lifetime, Token};
use crate::shared::{ClusterApiView, Controller, ControllerGroup};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most KubeadmConfigs that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    kubeadmconfig_concurrency: NonZeroU16,
    /// How long a bootstrap token lasts. It is extended until the Node has joined.
    #[arg(long, default_value = "15m", value_name = "DURATION", value_parser = token_lifetime)]
    bootstrap_token_ttl: SignedDuration,
}

/// Expiry is kept in whole seconds, so a shorter token would be due for renewal as soon as it was written.
fn token_lifetime(text: &str) -> anyhow::Result<SignedDuration> {
    let lifetime = text.parse()?;
    let allowed = SignedDuration::from_secs(5)..=SignedDuration::from_hours(8760);
    anyhow::ensure!(allowed.contains(&lifetime), "it must be from 5s to 8760h");
    Ok(lifetime)
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        let controller =
            KubeadmConfigs { workloads: workloads.clone(), lifetime: Lifetime(self.bootstrap_token_ttl) };
        controllers.add(controller, self.kubeadmconfig_concurrency);
    }
}

struct KubeadmConfigs {
    workloads: WorkloadClusters,
    lifetime: Lifetime,
}

impl Controller for KubeadmConfigs {
    type Object = KubeadmConfig;
    const NAME: &'static str = "kubeadmconfig";
    const HAS_OBJECT_PER_MACHINE: bool = true;

    async fn reconcile(
        &self,
        view: &View,
        config: &Arc<KubeadmConfig>,
    ) -> Result<Plan<KubeadmConfig>, ReconcileError> {
        let idle = |reason, message: &str| {
            let mut plan = Plan::new(&**config);
            plan.wait(reason, message);
            Ok(plan)
        };
        let key = config.metadata.key();
        let Some(consumer) = Consumer::observe(view, config).await? else {
            return idle(WaitingFor::Owner, "No Machine or MachinePool uses this KubeadmConfig");
        };
        let Some(cluster) = view.cluster(&key.sibling(&consumer.cluster_name)).await? else {
            return idle(WaitingFor::Cluster, &format!("Cluster {} does not exist", consumer.cluster_name));
        };
        // The runtime finds the Cluster by a label, which the config may not have yet.
        if cluster.spec.paused == Some(true) {
            return idle(WaitingFor::Unpause, "The Cluster has spec.paused set");
        }

        let mut snapshot = Snapshot {
            lock_metadata: match consumer.is_control_plane {
                true => view.metadata::<ConfigMap>(&lock::key(&cluster)).await?,
                false => None,
            },
            config: config.clone(),
            consumer,
            cluster,
            data_metadata: view.metadata::<Secret>(&key).await?,
            sources: Sources::default(),
            token_secret: Ok(None),
            spare_token: Token::random(),
            lifetime: self.lifetime,
            now: view.now(),
        };
        if snapshot.may_generate() {
            snapshot.sources = sources(view, &snapshot).await?;
        }
        if snapshot.manages_token() {
            // One read now and then costs less than a watch on every workload cluster's Secrets.
            snapshot.token_secret = match (self.workloads.connect(view, &snapshot.cluster), snapshot.token())
            {
                (Ok(workload), Some(token)) => Ok(workload.live(&token.key()).await?),
                (Ok(_), None) => Ok(None),
                (Err(outage), _) => Err(outage.into()),
            };
        }
        Ok(plan::plan(&snapshot))
    }

    fn conditions(config: &mut KubeadmConfig) -> &mut Conditions {
        &mut config.status.conditions
    }
}

async fn sources(view: &View, snapshot: &Snapshot) -> Result<Sources, ReconcileError> {
    let Snapshot { config, consumer, cluster, .. } = snapshot;
    let key = config.metadata.key();
    let mut sources = Sources { lock: view.contents(&lock::key(cluster)).await?, ..Sources::default() };

    let certificates = Settings::from(&config.spec.cluster_configuration)
        .purposes()
        .filter(|&purpose| consumer.is_control_plane || purpose == Purpose::ClusterCa)
        .map(|purpose| purpose.secret_name(&consumer.cluster_name));
    let names: Vec<String> = certificates
        .chain(capstan_bootstrap::secret_names(&config.spec).map(str::to_owned))
        .chain([key.name.clone()])
        .collect();
    for name in names {
        if let Some(secret) = view.contents(&key.sibling(&name)).await? {
            sources.secrets.insert(name, secret);
        }
    }
    if config.spec.files.iter().any(|file| file.content_format == Some(ContentFormat::Template)) {
        sources.control_plane_version = control_plane_version(view, cluster).await.transpose();
    }
    if consumer.is_control_plane && !snapshot.is_cluster_initialized() {
        sources.machines = view.find(Index::cluster(cluster.metadata.key())).await?;
    }
    Ok(sources)
}

async fn control_plane_version(view: &View, cluster: &Cluster) -> Result<Option<String>, Wait> {
    let Some(reference) = &cluster.spec.control_plane_ref else { return Ok(None) };
    let unread = |cause: &str| {
        Wait::new(
            WaitingFor::ControlPlane,
            format!("A file's template needs the control plane's version: {cause}"),
        )
    };
    match view.external::<contract::ControlPlane>(&cluster.metadata.key().namespace, reference).await? {
        ExternalLookup::Found(control_plane) => Ok(control_plane.fields.desired_version),
        ExternalLookup::Absent(..) => {
            Err(unread(&format!("{} {} does not exist", reference.kind, reference.name)))
        }
        ExternalLookup::Unusable(unusable) => Err(unread(&unusable.message)),
    }
}
