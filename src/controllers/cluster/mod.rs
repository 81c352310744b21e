//! Cluster: ties an infrastructure cluster to a control plane, sums up their state, and takes them down in order.

mod deletion;
mod keys;
mod plan;
mod replicas;
mod status;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::contract::{ControlPlane, ExternalLookup, InfraCluster};
use capstan_api::names::{label, secret};
use capstan_api::pki::Purpose;
use capstan_api::{
    Cluster, ClusterClass, Index, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta,
    Timestamp,
};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{FieldConflict, Plan, ReconcileError, View, Wait, parse_duration};
use capstan_workload::{Outage, WorkloadClusters};
use k8s_openapi::api::core::v1::Secret;

use crate::machine::SyncPatterns;
use crate::shared::{Controller, ControllerGroup, disruption, external, metrics};
use crate::take_over::{self, Direction};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Clusters that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    cluster_concurrency: NonZeroU16,
    /// How long a workload cluster may be unreachable before RemoteConnectionProbe turns False.
    #[arg(long, default_value = "50s", value_parser = parse_duration, value_name = "DURATION")]
    pub remote_connection_grace_period: Duration,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        workloads: &WorkloadClusters,
        with_kubeadm_bootstrap: bool,
        sync_patterns: &SyncPatterns,
    ) {
        let controller = Clusters {
            workloads: workloads.clone(),
            grace: self.remote_connection_grace_period,
            first_pass: OnceLock::new(),
            direction: Direction::TakeOver { with_kubeadm_bootstrap },
            sync_patterns: sync_patterns.clone(),
        };
        disruption::register_metrics(Clusters::NAME, &[disruption::OWNER_DELETED]);
        controllers.add(controller, self.cluster_concurrency);
    }
}

struct Clusters {
    workloads: WorkloadClusters,
    grace: Duration,
    first_pass: OnceLock<Timestamp>,
    direction: Direction,
    sync_patterns: SyncPatterns,
}

struct Observed {
    cluster: Arc<Cluster>,
    /// Read only for its gates. A class that cannot be read must not hold up the rest, least of all a deletion.
    class: Result<Option<Arc<ClusterClass>>, Wait>,
    /// `None` when the Cluster refers to none.
    infrastructure: Option<ExternalLookup<InfraCluster>>,
    control_plane: Option<ExternalLookup<ControlPlane>>,
    machines: Vec<Arc<Machine>>,
    deployments: Vec<Arc<MachineDeployment>>,
    sets: Vec<Arc<MachineSet>>,
    pools: Vec<Arc<MachinePool>>,
    /// This and the next are read only when there is no control plane provider to look after the kubeconfig.
    kubeconfig: Option<Arc<Secret>>,
    /// The cluster's CA.
    kubeconfig_signer: Option<Arc<Secret>>,
    /// The Secrets with keys that could lose their owners before the Cluster is gone.
    keys_at_risk: Vec<ObjectMeta>,
    outage: Option<Outage>,
    grace: Duration,
    conflicts: Vec<FieldConflict>,
    /// Why its deletion may not begin.
    deletion_hook: Option<String>,
    /// When this process took over. It knows of no conflict from before.
    first_pass: Timestamp,
    now: Timestamp,
}

impl Observed {
    /// The control plane's Machines, and the workers.
    fn machines_by_role(&self) -> (Vec<&Machine>, Vec<&Machine>) {
        let machines = self.machines.iter().map(AsRef::as_ref);
        machines.partition(|machine: &&Machine| machine.metadata.label(label::CONTROL_PLANE).is_some())
    }

    /// The sets that no deployment speaks for.
    fn lone_sets(&self) -> impl Iterator<Item = &MachineSet> {
        let is_deployed = |set: &MachineSet| {
            let controller = set.metadata.controller().map(|owner| owner.uid.as_str());
            self.deployments.iter().any(|deployment| controller == Some(deployment.metadata.uid()))
        };
        self.sets.iter().map(AsRef::as_ref).filter(move |set| !is_deployed(set))
    }
}

impl Controller for Clusters {
    type Object = Cluster;
    const NAME: &'static str = "cluster";

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let (key, spec) = (cluster.metadata.key(), &cluster.spec);
        let (mut kubeconfig, mut kubeconfig_signer) = (None, None);
        if spec.control_plane_ref.is_none() {
            kubeconfig = view.contents(&key.sibling(secret::kubeconfig(&key.name))).await?;
            kubeconfig_signer =
                view.contents(&key.sibling(Purpose::ClusterCa.secret_name(&key.name))).await?;
        }
        let control_plane = external::exclusive(view, &**cluster, spec.control_plane_ref.as_ref()).await?;
        let observed = Observed {
            cluster: cluster.clone(),
            class: match cluster.class_key().filter(|_| spec.availability_gates.is_empty()) {
                Some(class) => view.get_parent(&class).await,
                None => Ok(None),
            },
            infrastructure: external::exclusive(view, &**cluster, spec.infrastructure_ref.as_ref()).await?,
            keys_at_risk: keys::at_risk(view, cluster, control_plane.as_ref()).await?,
            control_plane,
            machines: {
                // An undecodable Machine counts as one of which nothing is known, so it is neither ready nor gone.
                let survey = view.find_partial::<Machine>(Index::cluster(key.clone())).await?;
                let unknown = survey.undecodable.iter().map(|broken| broken.metadata.clone());
                let unknown = unknown.map(|metadata| Arc::new(Machine { metadata, ..Machine::default() }));
                survey.objects.into_iter().chain(unknown).collect()
            },
            deployments: view.find(Index::cluster(key.clone())).await?,
            sets: view.find(Index::cluster(key.clone())).await?,
            pools: view.find(Index::cluster(key.clone())).await?,
            kubeconfig,
            kubeconfig_signer,
            outage: self.workloads.connect(view, cluster).err(),
            grace: self.grace,
            conflicts: view.conflicts(&key),
            deletion_hook: crate::topology::deletion_hook(view, cluster).await,
            first_pass: *self.first_pass.get_or_init(|| view.now()),
            now: view.now(),
        };
        let findings = match cluster.is_take_over_held() {
            true => {
                take_over::check(view, &self.workloads, cluster, self.direction, &self.sync_patterns).await
            }
            false => Vec::new(),
        };
        let mut plan = plan::plan(&observed);
        take_over::report(cluster, &findings, observed.now, &mut plan);
        Ok(plan)
    }

    fn measure(&self, clusters: impl Iterator<Item = Arc<Cluster>>, scrape: &mut Scrape) {
        for cluster in clusters {
            metrics::cluster(&cluster, scrape);
            self.workloads.measure(&cluster, scrape);
        }
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}
