//! Reads the Pods and volumes on the Node of a Machine that is being deleted. Each watch is opened only if the current
//! stage needs it, and ends with that stage.

use std::sync::Arc;

use capstan_api::{DeletionStage, Machine, MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{Filter, Plan, View, Wait, WaitingFor};
use capstan_workload::{Connection, Node, Pod, VolumeAttachment, WorkloadClusters};

use super::drain;
use super::rules::{self, NodePods};
use super::stage::{self, StageState};
use super::volumes::NodeVolumes;
use crate::machine::Observed;

/// This leaves out the cause, whose wording varies. The Cluster's RemoteConnectionProbe condition has it.
pub(super) const NO_CONNECTION: &str = "Waiting for a connection to the cluster";
const RETRY_AFTER: SignedDuration = SignedDuration::from_secs(5);

/// What is still on the Node. A field that is `None` was not read: the planner waits for it, and never takes it to mean
/// that the Node is empty.
#[derive(Default)]
pub(in crate::machine) struct NodeContents {
    pub(super) node_pods: Option<NodePods>,
    pub(super) node_volumes: Option<NodeVolumes>,
    /// The error that stopped the reading, if any.
    pub(super) failure: Option<String>,
}

impl NodeContents {
    #[cfg(test)]
    pub(in crate::machine) fn of_empty_node() -> Self {
        Self {
            node_pods: Some(NodePods::default()),
            node_volumes: Some(NodeVolumes::default()),
            failure: None,
        }
    }

    /// Returns the message for a stage whose data was not read. A failed read is retried on a timer, because no watch
    /// event says when it would succeed.
    pub(super) fn wait_for_reading(&self, now: Timestamp, plan: &mut Plan<Machine>) -> String {
        let Some(failure) = &self.failure else { return NO_CONNECTION.to_owned() };
        plan.requeue_at(now.checked_add(RETRY_AFTER).unwrap_or(now));
        failure.clone()
    }
}

pub(in crate::machine) async fn observe(
    view: &View,
    workloads: &WorkloadClusters,
    observed: &Observed,
) -> NodeContents {
    let mut node_contents = NodeContents::default();
    let is_past_pre_drain_hooks = observed.machine.metadata.is_deleting()
        && stage::blocking_hooks(DeletionStage::PreDrainHooks, observed).is_none_or(|hooks| hooks.is_empty());
    if is_past_pre_drain_hooks
        && let Some(cluster) = &observed.cluster
        && let Some(node) = observed.node()
        && let Ok(connection) = workloads.connect(view, cluster)
    {
        let reader = NodeReader { management: view, connection, observed, node };
        node_contents.failure = reader.fill(&mut node_contents).await.err().map(|wait| wait.message);
    }
    node_contents
}

struct NodeReader<'a> {
    management: &'a View,
    connection: Connection,
    observed: &'a Observed,
    node: &'a Node,
}

impl NodeReader<'_> {
    /// Reads what the drain needs once the Node is cordoned, and what the wait for volumes needs once the drain is
    /// over.
    async fn fill(&self, node_contents: &mut NodeContents) -> Result<(), Wait> {
        let (workload, Self { observed, node, .. }) = (self.connection.view(), self);
        let is_active =
            |stage: DeletionStage| matches!(stage::state(stage, observed), StageState::Active { .. });
        let on_node =
            Filter { fields: format!("spec.nodeName={}", node.metadata.name()), ..Filter::default() };
        if is_active(DeletionStage::Drain) {
            if !node.spec.unschedulable {
                return Ok(());
            }
            let mut node_pods = self.read_pods_for_drain(workload.select(&on_node).await?).await?;
            if drain::assess(observed, node, &node_pods).is_over() {
                // The watch may not yet show a Pod that was bound just before the cordon.
                node_pods = self.read_pods_for_drain(workload.select_live(&on_node).await?).await?;
            }
            let progress = drain::assess(observed, node, &node_pods);
            if !progress.writes.is_empty() {
                self.confirm_node().await?;
            }
            node_contents.node_pods = Some(node_pods);
            if !progress.is_over() {
                return Ok(());
            }
        }
        if is_active(DeletionStage::Volumes) && !node.is_unreachable() {
            let mut attachments = workload.select::<VolumeAttachment>(&Filter::default()).await?;
            attachments.retain(|attachment| attachment.is_attached_to(node.metadata.name()));
            let mut node_volumes = NodeVolumes { attachments, volumes: Vec::new() };
            if !node_volumes.attachments.is_empty() || !node.status.volumes_attached.is_empty() {
                node_volumes.volumes = workload.select(&Filter::default()).await?;
                if node_contents.node_pods.is_none() {
                    node_contents.node_pods = Some(self.read_pods(workload.select(&on_node).await?).await?);
                }
            }
            node_contents.node_volumes = Some(node_volumes);
        }
        Ok(())
    }

    /// Reads the rules, DaemonSets and Namespaces that decide what the drain does with `pods`.
    async fn read_pods(&self, mut pods: Vec<Arc<Pod>>) -> Result<NodePods, Wait> {
        // Some API servers apply a field selector to a list, but not to the events of a watch.
        pods.retain(|pod| pod.spec.node_name == self.node.metadata.name());
        let workload = self.connection.view();
        let mut node_pods = NodePods { pods, ..NodePods::default() };
        if !node_pods.pods.is_empty() {
            let namespace = self.observed.machine.metadata.key().namespace;
            node_pods.rules = self.management.select(&Filter::namespace(&namespace)).await?;
        }
        if node_pods.pods.iter().any(|pod| rules::daemon_set_of(pod).is_some()) {
            node_pods.daemon_sets = workload.select(&Filter::default()).await?;
        }
        let mut selectors = node_pods.rules.iter().flat_map(|rule| &rule.spec.pods);
        if selectors.any(|selector| selector.namespace_selector.is_some()) {
            node_pods.namespaces = workload.select(&Filter::default()).await?;
        }
        Ok(node_pods)
    }

    /// Like [`Self::read_pods`], and also reads the PodDisruptionBudgets and the earlier eviction attempts.
    async fn read_pods_for_drain(&self, pods: Vec<Arc<Pod>>) -> Result<NodePods, Wait> {
        let workload = self.connection.view();
        let mut node_pods = self.read_pods(pods).await?;
        if !drain::assess(self.observed, self.node, &node_pods).is_over() {
            node_pods.budgets = workload.select(&Filter::default()).await?;
        }
        let uids = node_pods.pods.iter().map(|pod| pod.metadata.uid());
        node_pods.attempts = uids.filter_map(|uid| Some((uid.to_owned(), workload.eviction(uid)?))).collect();
        let was_not_found = node_pods.attempts.values().any(|attempt| attempt.refusal_code == Some(404));
        if was_not_found && !self.connection.serves_evictions().await? {
            // A cluster with no Eviction API cannot be drained. A 404 alone does not prove that, because a proxy may
            // answer 404 too.
            node_pods.has_no_eviction_api = true;
        }
        Ok(node_pods)
    }

    /// Confirms with a live read that the Node is still the same one, and still cordoned. Pods refer to their Node only
    /// by name, and the watch of Pods may be ahead of the watch of Nodes.
    async fn confirm_node(&self) -> Result<(), Wait> {
        let live = self.connection.live::<Node>(&self.node.metadata.key()).await?;
        if live.is_some_and(|live| live.metadata.uid == self.node.metadata.uid && live.spec.unschedulable) {
            return Ok(());
        }
        Err(Wait::new(WaitingFor::FreshCache, "The Node has changed"))
    }
}
