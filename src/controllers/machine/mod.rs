//! Machine: ties bootstrap data, an infrastructure machine and a Node together, and takes them down in order.

mod deletion;
mod lineage;
mod node_identity;
mod node_status;
mod node_sync;
mod plan;
mod status;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::contract::{BootstrapConfig, ControlPlane, ExternalLookup, ExternalObject, InfraMachine};
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Index, Machine, MachinePool, MetaExt, ObjectMeta, Timestamp, caching};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, Wait, parse_duration};
use capstan_workload::{Node, Outage, WorkloadClusters};

use self::lineage::Lineage;
use self::node_identity::Identity;
pub use self::node_sync::SyncPatterns;
use crate::shared::{ClusterApiView, Controller, ControllerGroup, external, metrics};

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Machines that are reconciled at a time.
    #[arg(long, default_value = "100", value_name = "COUNT")]
    machine_concurrency: NonZeroU16,
    /// How long a workload cluster may be unreachable before its Machines' Node conditions turn Unknown.
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    pub remote_conditions_grace_period: Duration,
    /// How long a MachineSet's new Machine may go without a status, so that its first steps share one write.
    #[arg(long, default_value = "5s", value_parser = parse_duration, value_name = "DURATION")]
    machine_first_status_delay: Duration,
    #[command(flatten)]
    pub sync_patterns: SyncPatterns,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        let controller = Machines { workloads: workloads.clone(), options: Arc::new(self.clone()) };
        controllers.add(controller, self.machine_concurrency);
    }
}

struct Machines {
    workloads: WorkloadClusters,
    options: Arc<Options>,
}

struct Observed {
    machine: Arc<Machine>,
    cluster: Option<Arc<Cluster>>,
    lineage: Lineage,
    bootstrap: Option<ExternalLookup<BootstrapConfig>>,
    infrastructure: Option<ExternalLookup<InfraMachine>>,
    /// The Nodes that have the Machine's provider ID, or else the one of the recorded name, if it is this Machine's.
    nodes: Result<Vec<Arc<Node>>, Outage>,
    /// Why it cannot be told whether the Node of the recorded name is this Machine's.
    doubt_about_name: Option<String>,
    /// The other Machines of the cluster that have this one's provider ID, as when a host is used again.
    namesakes: Vec<Arc<Machine>>,
    /// This and the next two are read only for a Machine that is leaving a cluster which is not.
    control_plane: Option<ExternalLookup<ControlPlane>>,
    /// Counts those that are not being deleted, and others that their control plane holds until they are replaced.
    has_control_plane_machine: bool,
    /// Whether the control plane is being deleted, and has no worker Machine or pool left to serve.
    is_control_plane_finished: bool,
    evacuation: deletion::Evacuation,
    options: Arc<Options>,
    now: Timestamp,
}

impl Observed {
    /// The recorded name breaks a tie between Nodes that have the same provider ID.
    fn node(&self) -> Option<&Node> {
        let known = self.machine.status.node_ref.as_ref().map(|reference| reference.name.as_str());
        let node = match self.nodes.as_deref().ok()? {
            [only] => only,
            several => several.iter().find(|node| Some(node.metadata.name()) == known)?,
        };
        self.rival(node).is_none().then_some(node)
    }

    /// Why a Node may be this Machine's, although [`Self::node`] gives none.
    fn doubt(&self) -> Option<String> {
        let nodes = self.nodes.as_deref().ok()?;
        if nodes.len() > 1 && self.node().is_none() && nodes.iter().all(|node| self.rival(node).is_none()) {
            return Some(format!("Several Nodes have provider ID {}", nodes[0].spec.provider_id));
        }
        self.doubt_about_name.clone()
    }

    /// The Machine that has a better claim to the Node than this one: it is staying, and either this one is not,
    /// or the Node already names it.
    fn rival(&self, node: &Node) -> Option<&str> {
        let staying = self.namesakes.iter().filter(|other| !other.metadata.is_deleting());
        let named = node.metadata.annotation(annotation::MACHINE);
        staying
            .map(|other| other.metadata.name())
            .find(|name| self.machine.metadata.is_deleting() || named == Some(name))
    }
}

impl Controller for Machines {
    type Object = Machine;
    const NAME: &'static str = "machine";
    const HAS_OBJECT_PER_MACHINE: bool = true;

    async fn reconcile(&self, view: &View, machine: &Arc<Machine>) -> Result<Plan<Machine>, ReconcileError> {
        let spec = &machine.spec;
        let cluster = view.cluster(&machine.metadata.key().sibling(&spec.cluster_name)).await?;
        let infrastructure = external::exclusive_one(view, &**machine, &spec.infrastructure_ref).await?;
        // A Machine that is deleted early may have a Node before it has copied the ID.
        let provider_id = spec.provider_id.clone().or_else(|| {
            let found: &ExternalObject<InfraMachine> =
                infrastructure.found().filter(|_| machine.metadata.is_deleting())?;
            found.fields.provider_id.clone()
        });
        let mut observed = Observed {
            machine: machine.clone(),
            cluster: cluster.clone(),
            lineage: Lineage::observe(view, machine).await,
            bootstrap: external::exclusive(view, &**machine, spec.bootstrap.config_ref.as_ref()).await?,
            infrastructure: Some(infrastructure),
            nodes: Ok(Vec::new()),
            doubt_about_name: None,
            namesakes: Vec::new(),
            control_plane: None,
            has_control_plane_machine: false,
            is_control_plane_finished: false,
            evacuation: deletion::Evacuation::default(),
            options: self.options.clone(),
            now: view.now(),
        };
        if let Some((cluster, id)) = cluster.as_ref().zip(provider_id) {
            observed.nodes = async { self.workloads.connect(view, cluster)?.nodes_with(&id).await }.await;
            observed.namesakes = namesakes(view, machine, id).await?;
            if observed.nodes.as_ref().is_ok_and(Vec::is_empty) {
                self.find_node_by_name(view, cluster, &mut observed).await?;
            }
        }
        if let Some(cluster) =
            cluster.filter(|cluster| machine.metadata.is_deleting() && !cluster.metadata.is_deleting())
        {
            observed.control_plane =
                external::exclusive(view, &*cluster, cluster.spec.control_plane_ref.as_ref()).await?;
            let machines =
                view.find_partial::<Machine>(caching::control_plane_machines(cluster.metadata.key())).await?;
            let is_held = |other: &ObjectMeta| {
                other.name != machine.metadata.name
                    && annotation::ETCD_HOOKS.iter().any(|hook| other.annotation(hook).is_some())
            };
            observed.has_control_plane_machine =
                machines.metadata().any(|other| !other.is_deleting() || is_held(other));
            let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
            observed.is_control_plane_finished = control_plane.is_some_and(|it| it.metadata.is_deleting())
                && !has_workers(view, &cluster).await?;
        }
        observed.evacuation = deletion::observe(view, &self.workloads, &observed).await;
        Ok(plan::plan(&observed))
    }

    fn while_blocked(machine: &mut Machine, observed_at: ObservedAt) {
        deletion::withdraw_readiness(machine, observed_at);
    }

    fn measure(&self, machines: impl Iterator<Item = Arc<Machine>>, scrape: &mut Scrape) {
        metrics::machines(machines, scrape);
    }

    fn conditions(machine: &mut Machine) -> &mut Conditions {
        &mut machine.status.conditions
    }

    fn cluster_name(machine: &Machine) -> Option<&str> {
        Some(&machine.spec.cluster_name)
    }
}

impl Machines {
    async fn find_node_by_name(
        &self,
        view: &View,
        cluster: &Cluster,
        observed: &mut Observed,
    ) -> Result<(), Wait> {
        let Some(recorded) = &observed.machine.status.node_ref else { return Ok(()) };
        let node = match async { self.workloads.connect(view, cluster)?.node(&recorded.name).await }.await {
            Ok(Some(node)) => node,
            Ok(None) => return Ok(()),
            Err(outage) => {
                observed.nodes = Err(outage);
                return Ok(());
            }
        };
        let in_cluster = || Index::cluster(cluster.metadata.key());
        let (machines, pools) = (view.find(in_cluster()).await?, view.find(in_cluster()).await?);
        match node_identity::identify(&observed.machine, &node, &machines, &pools) {
            Identity::Own => observed.nodes = Ok(vec![node]),
            Identity::Anothers => {}
            Identity::InDoubt(why) => observed.doubt_about_name = Some(why),
        }
        Ok(())
    }
}

async fn has_workers(view: &View, cluster: &Cluster) -> Result<bool, Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let machines = view.find_partial::<Machine>(in_cluster()).await?;
    let pools = view.find_partial::<MachinePool>(in_cluster()).await?;
    Ok(machines.metadata().any(|machine| machine.label(label::CONTROL_PLANE).is_none())
        || pools.metadata().next().is_some())
}

async fn namesakes(view: &View, machine: &Machine, id: String) -> Result<Vec<Arc<Machine>>, Wait> {
    let mut found = view.find::<Machine>(Index::provider_id(id)).await?;
    found.retain(|other| {
        other.metadata.namespace == machine.metadata.namespace
            && other.spec.cluster_name == machine.spec.cluster_name
            && other.metadata.name != machine.metadata.name
    });
    Ok(found)
}
