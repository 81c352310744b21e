//! The Machine controller. It links a Machine to its bootstrap object, its infrastructure object and its Node, and
//! deletes them in order when the Machine is deleted.

mod deletion;
mod in_place;
mod node_identity;
mod node_status;
mod node_sync;
mod parents;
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
use capstan_extensions::Extensions;
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Plan, ReconcileError, View, Wait, parse_duration};
use capstan_workload::{Node, Outage, WorkloadClusters};

use self::node_identity::NodeOwnership;
pub use self::node_sync::SyncPatterns;
use self::parents::Parents;
use crate::history::OwnDeletions;
use crate::shared::etcd_restore;
use crate::shared::{ClusterApiView, Controller, ControllerGroup, external, metrics};
use capstan_api::names::finalizer;

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most Machines that are reconciled at a time.
    #[arg(long, default_value = "100", value_name = "COUNT")]
    machine_concurrency: NonZeroU16,
    /// How long a workload cluster may be unreachable before its Machines' Node conditions turn Unknown.
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    pub remote_conditions_grace_period: Duration,
    /// How long the first status of a MachineSet's new Machine may be delayed, so that its first changes share one
    /// write.
    #[arg(long, default_value = "5s", value_parser = parse_duration, value_name = "DURATION")]
    machine_first_status_delay: Duration,
    #[command(flatten)]
    pub sync_patterns: SyncPatterns,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        let controller = MachineController {
            workloads: workloads.clone(),
            extensions: controllers.extensions.clone(),
            deletions: controllers.deletions.clone(),
            options: Arc::new(self.clone()),
        };
        controllers.add(controller, self.machine_concurrency);
    }
}

struct MachineController {
    workloads: WorkloadClusters,
    extensions: Extensions,
    deletions: OwnDeletions,
    options: Arc<Options>,
}

/// Everything that one reconcile reads. The plan is computed from this alone.
struct Observed {
    machine: Arc<Machine>,
    cluster: Option<Arc<Cluster>>,
    parents: Parents,
    bootstrap: Option<ExternalLookup<BootstrapConfig>>,
    infrastructure: Option<ExternalLookup<InfraMachine>>,
    /// The Nodes that have the Machine's provider ID. If there is none, the Node that `status.nodeRef` names, provided
    /// that it belongs to this Machine. This is an error while the workload cluster cannot be read.
    nodes: Result<Vec<Arc<Node>>, Outage>,
    /// Set if the Node that `status.nodeRef` names may or may not belong to this Machine. The message says why.
    node_ref_ambiguity: Option<String>,
    /// The cluster's other Machines that have the same provider ID, which happens when a host is reused.
    same_provider_id: Vec<Arc<Machine>>,
    /// This field and the next two are read only if the Machine is being deleted and its Cluster is not.
    control_plane: Option<ExternalLookup<ControlPlane>>,
    /// Whether the cluster has a control plane Machine that is not being deleted, or another one that is being deleted
    /// but whose etcd hook keeps it running until it is replaced. For a worker, the one that a restore is about to create
    /// counts too.
    has_control_plane_machine: bool,
    /// Whether the control plane is being deleted, and has no worker Machine or pool left to serve.
    is_control_plane_finished: bool,
    node_contents: deletion::NodeContents,
    update: Option<in_place::Stage>,
    options: Arc<Options>,
    now: Timestamp,
}

impl Observed {
    /// The Machine's Node, if it is certain which one that is. If several Nodes have the provider ID, the name in
    /// `status.nodeRef` decides.
    fn node(&self) -> Option<&Node> {
        let node_ref_name = self.machine.status.node_ref.as_ref().map(|reference| reference.name.as_str());
        let node = match self.nodes.as_deref().ok()? {
            [only] => only,
            several => several.iter().find(|node| Some(node.metadata.name()) == node_ref_name)?,
        };
        self.other_owner_of(node).is_none().then_some(node)
    }

    /// If [`Self::node`] returns nothing although some Node may belong to this Machine, a message that says why.
    fn node_ambiguity(&self) -> Option<String> {
        let nodes = self.nodes.as_deref().ok()?;
        if nodes.len() > 1
            && self.node().is_none()
            && nodes.iter().all(|node| self.other_owner_of(node).is_none())
        {
            return Some(format!("Several Nodes have provider ID {}", nodes[0].spec.provider_id));
        }
        self.node_ref_ambiguity.clone()
    }

    /// The name of another Machine with the same provider ID to which the Node belongs. That Machine is not being
    /// deleted, and either this one is, or the Node's annotation already names the other.
    fn other_owner_of(&self, node: &Node) -> Option<&str> {
        let not_deleting = self.same_provider_id.iter().filter(|other| !other.metadata.is_deleting());
        let annotated_machine = node.metadata.annotation(annotation::MACHINE);
        not_deleting
            .map(|other| other.metadata.name())
            .find(|name| self.machine.metadata.is_deleting() || annotated_machine == Some(name))
    }
}

impl Controller for MachineController {
    type Object = Machine;
    const NAME: &'static str = "machine";
    const HAS_OBJECT_PER_MACHINE: bool = true;

    async fn reconcile(&self, view: &View, machine: &Arc<Machine>) -> Result<Plan<Machine>, ReconcileError> {
        let spec = &machine.spec;
        let cluster = view.cluster(&machine.metadata.key().sibling(&spec.cluster_name)).await?;
        let infrastructure = external::exclusive_one(view, &**machine, &spec.infrastructure_ref).await?;
        // A Machine that is deleted early may have a Node before the provider ID has been copied to its spec.
        let provider_id = spec.provider_id.clone().or_else(|| {
            let found: &ExternalObject<InfraMachine> =
                infrastructure.found().filter(|_| machine.metadata.is_deleting())?;
            found.fields.provider_id.clone()
        });
        let mut observed = Observed {
            machine: machine.clone(),
            cluster: cluster.clone(),
            parents: Parents::observe(view, machine).await,
            bootstrap: external::exclusive(view, &**machine, spec.bootstrap.config_ref.as_ref()).await?,
            infrastructure: Some(infrastructure),
            nodes: Ok(Vec::new()),
            node_ref_ambiguity: None,
            same_provider_id: Vec::new(),
            control_plane: None,
            has_control_plane_machine: false,
            is_control_plane_finished: false,
            node_contents: deletion::NodeContents::default(),
            update: in_place::observe(view, &self.extensions, machine).await?,
            options: self.options.clone(),
            now: view.now(),
        };
        if let Some((cluster, id)) = cluster.as_ref().zip(provider_id) {
            observed.nodes = async { self.workloads.connect(view, cluster)?.nodes_with(&id).await }.await;
            observed.same_provider_id = machines_with_provider_id(view, machine, id).await?;
            if observed.nodes.as_ref().is_ok_and(Vec::is_empty) {
                self.find_node_by_name(view, cluster, &mut observed).await?;
            }
        }
        if let Some(cluster) =
            cluster.filter(|cluster| machine.metadata.is_deleting() && !cluster.metadata.is_deleting())
        {
            observe_control_plane(view, machine, &cluster, &mut observed).await?;
        }
        observed.node_contents = deletion::observe(view, &self.workloads, &observed).await;
        let mut plan = plan::plan(&observed);
        let is_finalized = |machine: &Machine| !machine.metadata.has_finalizer(finalizer::MACHINE);
        if let Some(cluster) = &observed.cluster
            && is_finalized(&plan.object)
            && !is_finalized(machine)
        {
            plan.events.extend(self.deletions.event_for(machine, cluster));
        }
        Ok(plan)
    }

    fn while_blocked(machine: &mut Machine, observed_at: ObservedAt) {
        deletion::set_not_ready(machine, observed_at);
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

impl MachineController {
    /// For when no Node has the Machine's provider ID: looks at the Node that `status.nodeRef` names, and records in
    /// `observed` whether it belongs to this Machine.
    async fn find_node_by_name(
        &self,
        view: &View,
        cluster: &Cluster,
        observed: &mut Observed,
    ) -> Result<(), Wait> {
        let Some(node_ref) = &observed.machine.status.node_ref else { return Ok(()) };
        let node = match async { self.workloads.connect(view, cluster)?.node(&node_ref.name).await }.await {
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
            NodeOwnership::ThisMachine => observed.nodes = Ok(vec![node]),
            NodeOwnership::OtherHost => {}
            NodeOwnership::Ambiguous(why) => observed.node_ref_ambiguity = Some(why),
        }
        Ok(())
    }
}

/// Reads whether the cluster will still have a control plane, which decides whether a deleted Machine's Node is
/// drained.
async fn observe_control_plane(
    view: &View,
    machine: &Machine,
    cluster: &Cluster,
    observed: &mut Observed,
) -> Result<(), Wait> {
    observed.control_plane =
        external::exclusive(view, cluster, cluster.spec.control_plane_ref.as_ref()).await?;
    let machines =
        view.find_partial::<Machine>(caching::control_plane_machines(cluster.metadata.key())).await?;
    let is_kept_by_etcd_hook = |other: &ObjectMeta| {
        other.name != machine.metadata.name
            && annotation::ETCD_HOOKS.iter().any(|hook| other.annotation(hook).is_some())
    };
    observed.has_control_plane_machine =
        machines.metadata().any(|other| !other.is_deleting() || is_kept_by_etcd_hook(other));
    if !observed.has_control_plane_machine && machine.metadata.label(label::CONTROL_PLANE).is_none() {
        observed.has_control_plane_machine =
            etcd_restore::is_under_way(view, &cluster.metadata.key()).await?;
    }
    let control_plane = observed.control_plane.as_ref().and_then(ExternalLookup::found);
    observed.is_control_plane_finished =
        control_plane.is_some_and(|it| it.metadata.is_deleting()) && !has_workers(view, cluster).await?;
    Ok(())
}

async fn has_workers(view: &View, cluster: &Cluster) -> Result<bool, Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let machines = view.find_partial::<Machine>(in_cluster()).await?;
    let pools = view.find_partial::<MachinePool>(in_cluster()).await?;
    Ok(machines.metadata().any(|machine| machine.label(label::CONTROL_PLANE).is_none())
        || pools.metadata().next().is_some())
}

async fn machines_with_provider_id(
    view: &View,
    machine: &Machine,
    id: String,
) -> Result<Vec<Arc<Machine>>, Wait> {
    let mut found = view.find::<Machine>(Index::provider_id(id)).await?;
    found.retain(|other| {
        other.metadata.namespace == machine.metadata.namespace
            && other.spec.cluster_name == machine.spec.cluster_name
            && other.metadata.name != machine.metadata.name
    });
    Ok(found)
}
