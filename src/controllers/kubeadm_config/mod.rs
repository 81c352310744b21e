//! The KubeadmConfig controller: generates the bootstrap data with which the hosts of a Machine or a MachinePool run
//! kubeadm.

mod config_owner;
mod data;
mod error;
mod generate;
mod lock;
mod observed;
mod plan;
mod status;
pub mod token;

use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::bootstrap::{ContentFormat, KubeadmConfig};
use capstan_api::conditions::Conditions;
use capstan_api::contract::{self, ExternalLookup};
use capstan_api::pki::{CertificateSettings, SecretPurpose};
use capstan_api::{Cluster, Index, MetaExt, SignedDuration};
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};
use capstan_workload::WorkloadClusters;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use self::config_owner::ConfigOwner;
use self::observed::{Observed, Sources};
use self::token::{Lifetime, Token};
use crate::etcd_restore;
use crate::shared::{ClusterApiView, Controller, ControllerGroup};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most KubeadmConfigs that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    kubeadmconfig_concurrency: NonZeroU16,
    /// How long a bootstrap token lasts, from 5s to 8760h. It is extended until the Node has joined.
    #[arg(long, default_value = "15m", value_name = "DURATION", value_parser = token_lifetime)]
    bootstrap_token_ttl: SignedDuration,
}

/// Parses `--bootstrap-token-ttl`. A token's expiry is stored in whole seconds, so a token with a shorter lifetime than
/// the minimum would be due for renewal as soon as it was written.
fn token_lifetime(text: &str) -> anyhow::Result<SignedDuration> {
    let lifetime = text.parse()?;
    let allowed = SignedDuration::from_secs(5)..=SignedDuration::from_hours(8760);
    anyhow::ensure!(allowed.contains(&lifetime), "it must be from 5s to 8760h");
    Ok(lifetime)
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        let controller = KubeadmConfigController {
            workloads: workloads.clone(),
            lifetime: Lifetime(self.bootstrap_token_ttl),
        };
        controllers.add(controller, self.kubeadmconfig_concurrency);
    }
}

struct KubeadmConfigController {
    workloads: WorkloadClusters,
    lifetime: Lifetime,
}

impl Controller for KubeadmConfigController {
    type Object = KubeadmConfig;
    const NAME: &'static str = "kubeadmconfig";
    const HAS_OBJECT_PER_MACHINE: bool = true;

    async fn reconcile(
        &self,
        view: &View,
        config: &Arc<KubeadmConfig>,
    ) -> Result<Plan<KubeadmConfig>, ReconcileError> {
        let wait = |reason, message: &str| {
            let mut plan = Plan::new(&**config);
            plan.wait(reason, message);
            Ok(plan)
        };
        let key = config.metadata.key();
        let Some(config_owner) = ConfigOwner::observe(view, config).await? else {
            return wait(WaitingFor::Owner, "No Machine or MachinePool uses this KubeadmConfig");
        };
        let Some(cluster) = view.cluster(&key.sibling(&config_owner.cluster_name)).await? else {
            return wait(
                WaitingFor::Cluster,
                &format!("Cluster {} does not exist", config_owner.cluster_name),
            );
        };
        // The runtime's own check for a pause finds the Cluster by a label, which the KubeadmConfig may not have yet.
        if cluster.spec.paused == Some(true) {
            return wait(WaitingFor::Unpause, "The Cluster has spec.paused set");
        }

        let mut observed = Observed {
            lock_metadata: if config_owner.is_control_plane {
                view.metadata::<ConfigMap>(&lock::key(&cluster)).await?
            } else {
                None
            },
            config: config.clone(),
            config_owner,
            cluster,
            data_metadata: view.metadata::<Secret>(&key).await?,
            sources: Sources::default(),
            token_secret: Ok(None),
            new_token: Token::random(),
            lifetime: self.lifetime,
            now: view.now(),
        };
        if observed.may_generate() {
            observed.sources = read_sources(view, &observed).await?;
        }
        if observed.manages_token() {
            // The Secret is read directly, because an occasional read costs less than a watch on the Secrets of every
            // workload cluster.
            observed.token_secret = match (self.workloads.connect(view, &observed.cluster), observed.token())
            {
                (Ok(workload), Some(token)) => Ok(workload.live(&token.key()).await?),
                (Ok(_), None) => Ok(None),
                (Err(outage), _) => Err(outage.into()),
            };
        }
        Ok(plan::plan(&observed))
    }

    fn conditions(config: &mut KubeadmConfig) -> &mut Conditions {
        &mut config.status.conditions
    }
}

async fn read_sources(view: &View, observed: &Observed) -> Result<Sources, ReconcileError> {
    let Observed { config, config_owner, cluster, .. } = observed;
    let key = config.metadata.key();
    let mut sources = Sources { lock: view.contents(&lock::key(cluster)).await?, ..Sources::default() };

    let certificates = CertificateSettings::from(&config.spec.cluster_configuration)
        .purposes()
        .filter(|&purpose| config_owner.is_control_plane || purpose == SecretPurpose::ClusterCa)
        .map(|purpose| purpose.secret_name(&config_owner.cluster_name));
    let names: Vec<String> = certificates
        .chain(capstan_bootstrap::secret_names(&config.spec).map(str::to_owned))
        .chain([key.name.clone()])
        .collect();
    for name in names {
        let mut secret = view.contents::<Secret>(&key.sibling(&name)).await?;
        if observed.is_rotating() {
            // The rotation will take this Machine to have its stage's certificates, which the cache may not show yet.
            secret = view.live(&key.sibling(&name)).await?.map(Arc::new);
        }
        sources.secrets.extend(secret.map(|secret| (name, secret)));
    }
    if let Some(request) = observed.restore() {
        sources.snapshot = etcd_restore::source_for_host(view, cluster, request).await?;
    }
    if config.spec.files.iter().any(|file| file.content_format == Some(ContentFormat::Template)) {
        sources.control_plane_version = control_plane_version(view, cluster).await.transpose();
    }
    if config_owner.is_control_plane && !observed.is_cluster_initialized() {
        sources.machines = view.find(Index::cluster(cluster.metadata.key())).await?;
    }
    Ok(sources)
}

async fn control_plane_version(view: &View, cluster: &Cluster) -> Result<Option<String>, Wait> {
    let Some(reference) = &cluster.spec.control_plane_ref else { return Ok(None) };
    let unavailable = |cause: &str| {
        Wait::new(
            WaitingFor::ControlPlane,
            format!("A file's template needs the control plane's version: {cause}"),
        )
    };
    match view.external::<contract::ControlPlane>(&cluster.metadata.key().namespace, reference).await? {
        ExternalLookup::Found(control_plane) => Ok(control_plane.fields.desired_version),
        ExternalLookup::Absent(..) => {
            Err(unavailable(&format!("{} {} does not exist", reference.kind, reference.name)))
        }
        ExternalLookup::Unusable(unusable) => Err(unavailable(&unusable.message)),
    }
}
