//! MachinePool: follows a group of hosts that the provider runs, and ties them to Nodes and Machines.

mod bootstrap;
mod deletion;
mod hosts;
mod machines;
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
    /// For as long as `grace_period`, the pools of an unreachable cluster keep their last known status.
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace_period: Duration,
        remediates: bool,
    ) {
        disruption::register_metrics(
            Pools::NAME,
            &[disruption::HOST_GONE, disruption::REMEDIATION, disruption::OWNER_DELETED],
        );
        controllers.add(
            Pools { remediation_guard: remediation_guard.clone(), grace_period, remediates },
            self.machinepool_concurrency,
        );
    }
}

struct Pools {
    remediation_guard: RemediationGuard,
    grace_period: Duration,
    remediates: bool,
}

struct Observed {
    pool: Arc<MachinePool>,
    cluster: Option<Arc<Cluster>>,
    bootstrap: Option<ExternalLookup<BootstrapConfig>>,
    infrastructure: ExternalLookup<InfraMachinePool>,
    /// The cluster's objects of the kind that the provider names for the pool's hosts, if it names one.
    infra_machines: Vec<ExternalLookup<InfraMachine>>,
    /// The cluster's Machines, if any of them can be this pool's.
    cluster_machines: Vec<Arc<Machine>>,
    /// By Machine name: the infrastructure of the pool's Machines whose IDs the provider does not list.
    unlisted_hosts: BTreeMap<String, ExternalLookup<InfraMachine>>,
    /// For a pool being deleted: the cluster's pools.
    cluster_pools: Vec<Arc<MachinePool>>,
    /// In order of name: the Nodes that the provider, the pool's spec or its status points at.
    nodes: Result<Vec<Arc<Node>>, Outage>,
    /// `None` if no Machine is to be deleted for ill health.
    remediation_readiness: Option<RemediationReadiness>,
    grace_period: Duration,
    now: Timestamp,
}

impl Observed {
    fn provider(&self) -> Option<&ExternalObject<InfraMachinePool>> {
        self.infrastructure.found()
    }

    /// The IDs that the provider lists now, less any that a pool's schema would refuse.
    fn reported_ids(&self) -> impl Iterator<Item = &str> {
        let listed = self.provider().into_iter().flat_map(|provider| &provider.fields.provider_ids);
        listed.map(String::as_str).filter(|id| (1..=512).contains(&id.len()))
    }

    /// Some providers name the pool's own kind. A Machine for such an object would delete the whole pool with itself.
    fn machine_kind(&self) -> Option<&str> {
        let provider = self.provider()?;
        provider.fields.machine_kind.as_deref().filter(|kind| *kind != provider.kind.name)
    }

    fn is_cluster_staying(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| !cluster.metadata.is_deleting())
    }
}

impl Controller for Pools {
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
                infra_machines(view, &template.infrastructure_ref.api_group, kind, in_cluster()).await?;
        }
        if observed.machine_kind().is_some() || pool.metadata.is_deleting() {
            // After a restore, the pool's own have no owner yet.
            let matters = |machine: &ObjectMeta| machine.label(label::POOL_NAME).is_some();
            observed.cluster_machines = view.find_partial(in_cluster()).await?.requiring(matters)?;
            observed.unlisted_hosts = unlisted_hosts(view, &observed).await?;
        }
        observed.nodes = self.nodes(view, &observed).await;
        if self.remediates && machines::of_pool(&observed).into_iter().any(machine_summary::needs_remediation)
        {
            let remediation_readiness =
                self.remediation_guard.remediation_readiness(view, observed.cluster.as_deref());
            observed.remediation_readiness =
                Some(remediation_readiness.for_marks(view, machines::of_pool(&observed)).await?);
        }
        Ok(restore::status_first(&**pool, plan::plan(&observed)))
    }

    fn measure(&self, pools: impl Iterator<Item = Arc<MachinePool>>, scrape: &mut Scrape) {
        pools.for_each(|pool| metrics::pool(&pool, scrape));
    }

    fn conditions(pool: &mut MachinePool) -> &mut Conditions {
        &mut pool.status.conditions
    }

    fn cluster_name(pool: &MachinePool) -> Option<&str> {
        Some(&pool.spec.cluster_name)
    }
}

impl Pools {
    async fn nodes(&self, view: &View, observed: &Observed) -> Result<Vec<Arc<Node>>, Outage> {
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

async fn infra_machines(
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

async fn unlisted_hosts(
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
