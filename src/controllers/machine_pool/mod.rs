//! The MachinePool controller. The infrastructure provider creates and removes a pool's hosts, for example through an
//! autoscaling group. This controller finds their Nodes, and keeps a Machine for each host if the provider has an
//! object for each.

mod bootstrap;
mod deletion;
mod hosts;
mod infrastructure;
mod machines;
mod membership;
mod nodes;
mod plan;
mod remediation;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::contract::{
    BootstrapConfig, ExternalLookup, ExternalObject, InfraMachine, InfraMachinePool,
};
use capstan_api::names::label;
use capstan_api::{Cluster, Index, Machine, MachinePool, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, Wait};
use capstan_workload::{Node, Outage};

use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::{
    ClusterApiView, Controller, ControllerGroup, disruption, external, machine_summary, metrics, restore,
};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most MachinePools that are reconciled at a time.
    #[arg(long, default_value = "50", value_name = "COUNT")]
    machinepool_concurrency: NonZeroU16,
}

impl Options {
    /// For as long as `grace_period`, the pools of an unreachable cluster keep their last known status. `remediates`
    /// says whether unhealthy Machines are deleted.
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace_period: Duration,
        remediates: bool,
    ) {
        disruption::register_metrics(
            MachinePoolController::NAME,
            &[disruption::HOST_GONE, disruption::REMEDIATION, disruption::OWNER_DELETED],
        );
        controllers.add(
            MachinePoolController { remediation_guard: remediation_guard.clone(), grace_period, remediates },
            self.machinepool_concurrency,
        );
    }
}

struct MachinePoolController {
    remediation_guard: RemediationGuard,
    grace_period: Duration,
    remediates: bool,
}

/// Everything that one reconcile reads. The plan is computed from this alone.
struct Observed {
    pool: Arc<MachinePool>,
    cluster: Option<Arc<Cluster>>,
    bootstrap: Option<ExternalLookup<BootstrapConfig>>,
    infrastructure: ExternalLookup<InfraMachinePool>,
    /// The cluster's infrastructure machines of the kind that [`Self::machine_kind`] names. Some may belong to other
    /// pools.
    infra_machines: Vec<ExternalLookup<InfraMachine>>,
    /// The Machines that the pool owns. If the provider supports Machines, or the pool is being deleted, all of the
    /// cluster's.
    cluster_machines: Vec<Arc<Machine>>,
    /// The infrastructure object of each of the pool's Machines whose provider ID the provider does not list, by
    /// Machine name.
    unlisted_hosts: BTreeMap<String, ExternalLookup<InfraMachine>>,
    /// All of the cluster's pools. They are read only if this pool is being deleted.
    cluster_pools: Vec<Arc<MachinePool>>,
    /// The Nodes that the provider's list, the pool's spec or its status refers to, sorted by name. This is an error
    /// while the workload cluster cannot be read.
    nodes: Result<Vec<Arc<Node>>, Outage>,
    /// `None` if no Machine needs remediation, or if the remediation of pools is turned off.
    remediation_readiness: Option<RemediationReadiness>,
    grace_period: Duration,
    now: Timestamp,
}

impl Observed {
    fn infra_pool(&self) -> Option<&ExternalObject<InfraMachinePool>> {
        self.infrastructure.found()
    }

    /// The provider IDs that the infrastructure pool lists now, without any that the MachinePool's schema would refuse.
    fn reported_ids(&self) -> impl Iterator<Item = &str> {
        let listed = self.infra_pool().into_iter().flat_map(|provider| &provider.fields.provider_ids);
        listed.map(String::as_str).filter(|id| (1..=512).contains(&id.len()))
    }

    /// The kind of the provider's object for each host, or `None` if it does not support Machines. Some providers give
    /// the infrastructure pool's own kind. That is ignored, because deleting such a Machine would delete the whole
    /// pool.
    fn machine_kind(&self) -> Option<&str> {
        let provider = self.infra_pool()?;
        provider.fields.machine_kind.as_deref().filter(|kind| *kind != provider.kind.name)
    }

    /// Whether the Cluster exists and is not being deleted.
    fn is_cluster_active(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| !cluster.metadata.is_deleting())
    }
}

impl Controller for MachinePoolController {
    type Object = MachinePool;
    const NAME: &'static str = "machinepool";

    async fn reconcile(
        &self,
        view: &View,
        pool: &Arc<MachinePool>,
    ) -> Result<Plan<MachinePool>, ReconcileError> {
        let template = &pool.spec.template.spec;
        let cluster = pool.metadata.key().sibling(&pool.spec.cluster_name);
        let in_cluster = || Index::cluster(cluster.clone());
        let mut observed = Observed {
            pool: pool.clone(),
            cluster: view.cluster(&cluster).await?,
            bootstrap: match &template.bootstrap.config_ref {
                Some(reference) => Some(view.external(&cluster.namespace, reference).await?),
                None => None,
            },
            infrastructure: external::exclusive_one(view, &**pool, &template.infrastructure_ref).await?,
            infra_machines: Vec::new(),
            cluster_machines: view.find(Index::owner(pool.metadata.uid().to_owned())).await?,
            unlisted_hosts: BTreeMap::new(),
            cluster_pools: if pool.metadata.is_deleting() {
                view.find(in_cluster()).await?
            } else {
                Vec::new()
            },
            nodes: Ok(Vec::new()),
            remediation_readiness: None,
            grace_period: self.grace_period,
            now: view.now(),
        };
        if let Some(kind) = observed.machine_kind() {
            observed.infra_machines =
                read_infra_machines(view, &template.infrastructure_ref.api_group, kind, in_cluster()).await?;
        }
        if observed.machine_kind().is_some() || pool.metadata.is_deleting() {
            // After a restore the pool's Machines have no owner reference yet, so they are found by their label.
            let is_pool_machine = |machine: &ObjectMeta| machine.label(label::POOL_NAME).is_some();
            observed.cluster_machines = view.find_partial(in_cluster()).await?.requiring(is_pool_machine)?;
            observed.unlisted_hosts = read_unlisted_hosts(view, &observed).await?;
        }
        observed.nodes = self.read_nodes(view, &observed).await;
        if self.remediates && machines::of_pool(&observed).into_iter().any(machine_summary::needs_remediation)
        {
            let remediation_readiness = self.remediation_guard.readiness(view, observed.cluster.as_deref());
            observed.remediation_readiness =
                Some(remediation_readiness.require_health_checks(view, machines::of_pool(&observed)).await?);
        }
        Ok(restore::status_first(&**pool, plan::plan(&observed)))
    }

    fn measure(&self, pools: impl Iterator<Item = Arc<MachinePool>>, scrape: &mut Scrape) {
        for pool in pools {
            metrics::pool(&pool, scrape);
        }
    }

    fn conditions(pool: &mut MachinePool) -> &mut Conditions {
        &mut pool.status.conditions
    }

    fn cluster_name(pool: &MachinePool) -> Option<&str> {
        Some(&pool.spec.cluster_name)
    }
}

impl MachinePoolController {
    async fn read_nodes(&self, view: &View, observed: &Observed) -> Result<Vec<Arc<Node>>, Outage> {
        let MachinePool { spec, status, .. } = &*observed.pool;
        let ids: BTreeSet<&str> =
            spec.provider_id_list.iter().map(String::as_str).chain(observed.reported_ids()).collect();
        let may_have_nodes = !ids.is_empty() || !status.node_refs.is_empty();
        let Some(cluster) = observed.cluster.as_ref().filter(|_| may_have_nodes) else {
            return Ok(Vec::new());
        };
        let connection = self.remediation_guard.workloads.connect(view, cluster)?;
        let mut nodes = BTreeMap::new();
        for id in ids {
            nodes
                .extend(connection.nodes_with(id).await?.into_iter().map(|node| (node.metadata.key(), node)));
        }
        for name in status.node_refs.iter().filter_map(|reference| reference.name.as_deref()) {
            nodes.extend(connection.node(name).await?.map(|node| (node.metadata.key(), node)));
        }
        Ok(nodes.into_values().collect())
    }
}

async fn read_infra_machines(
    view: &View,
    group: &str,
    kind: &str,
    index: Index,
) -> Result<Vec<ExternalLookup<InfraMachine>>, Wait> {
    match view.provider_kind(group, kind).await? {
        Ok(provider) => view.find_external(&provider, index).await,
        Err(unusable) => Ok(vec![ExternalLookup::Unusable(unusable)]),
    }
}

async fn read_unlisted_hosts(
    view: &View,
    observed: &Observed,
) -> Result<BTreeMap<String, ExternalLookup<InfraMachine>>, Wait> {
    let listed: BTreeSet<&str> = observed.reported_ids().collect();
    let mut hosts = BTreeMap::new();
    for Machine { metadata, spec, .. } in machines::of_pool(observed) {
        if !spec.provider_id.as_deref().is_some_and(|id| listed.contains(id)) {
            let key = metadata.key();
            hosts.insert(key.name, view.external(&key.namespace, &spec.infrastructure_ref).await?);
        }
    }
    Ok(hosts)
}
