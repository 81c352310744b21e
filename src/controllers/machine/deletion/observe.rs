//! Reads what is on a departing Node. Each watch is opened only if the stage at hand needs it, and ends with it.

use std::sync::Arc;

use capstan_api::{DeletionStage, Machine, MetaExt, SignedDuration, Timestamp};
use capstan_runtime::{Filter, Plan, View, Wait, WaitingFor};
use capstan_workload::{Connection, Node, Pod, VolumeAttachment, WorkloadClusters};

use super::drain;
use super::rules::{self, Occupants};
use super::stage::{self, Allowance};
use super::volumes::Storage;
use crate::machine::Observed;

/// The Cluster's RemoteConnectionProbe has the cause, whose wording varies.
pub(super) const NO_CONNECTION: &str = "Waiting for a connection to the cluster";
const RETRY_AFTER: SignedDuration = SignedDuration::from_secs(5);

/// `None` is what was not read. The planner waits for that, and never takes it for an empty Node.
#[derive(Default)]
pub(in crate::machine) struct Evacuation {
    pub(super) occupants: Option<Occupants>,
    pub(super) storage: Option<Storage>,
    /// Why the reading stopped.
    pub(super) failure: Option<String>,
}

impl Evacuation {
    #[cfg(test)]
    pub(in crate::machine) fn of_empty_node() -> Self {
        Self { occupants: Some(Occupants::default()), storage: Some(Storage::default()), failure: None }
    }

    /// No event tells when a live read that failed would succeed, so that takes a timer.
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
) -> Evacuation {
    let mut evacuation = Evacuation::default();
    let is_due = observed.machine.metadata.is_deleting()
        && stage::hooks(DeletionStage::PreDrainHooks, observed).is_none_or(|holding| holding.is_empty());
    if let (true, Some(cluster), Some(node)) = (is_due, &observed.cluster, observed.node())
        && let Ok(connection) = workloads.connect(view, cluster)
    {
        let reader = Reader { management: view, connection, observed, node };
        evacuation.failure = reader.fill(&mut evacuation).await.err().map(|wait| wait.message);
    }
    evacuation
}

struct Reader<'a> {
    management: &'a View,
    connection: Connection,
    observed: &'a Observed,
    node: &'a Node,
}

impl Reader<'_> {
    async fn fill(&self, evacuation: &mut Evacuation) -> Result<(), Wait> {
        let (workload, Self { observed, node, .. }) = (self.connection.view(), self);
        let is_open = |stage: DeletionStage| matches!(stage::allowance(stage, observed), Allowance::Until(_));
        let on_node =
            Filter { fields: format!("spec.nodeName={}", node.metadata.name()), ..Filter::default() };
        if is_open(DeletionStage::Drain) {
            if !node.spec.unschedulable {
                return Ok(());
            }
            let mut occupants = self.drainable(workload.select(&on_node).await?).await?;
            if drain::assess(observed, node, &occupants).is_over() {
                // The watch may not yet show a Pod that was bound just before the cordon.
                occupants = self.drainable(workload.select_live(&on_node).await?).await?;
            }
            let progress = drain::assess(observed, node, &occupants);
            if !progress.writes.is_empty() {
                self.confirm_node().await?;
            }
            evacuation.occupants = Some(occupants);
            if !progress.is_over() {
                return Ok(());
            }
        }
        if is_open(DeletionStage::Volumes) && !node.is_unreachable() {
            let mut attachments = workload.select::<VolumeAttachment>(&Filter::default()).await?;
            attachments.retain(|attachment| attachment.is_attached_to(node.metadata.name()));
            let mut storage = Storage { attachments, volumes: Vec::new() };
            if !storage.attachments.is_empty() || !node.status.volumes_attached.is_empty() {
                storage.volumes = workload.select(&Filter::default()).await?;
                if evacuation.occupants.is_none() {
                    evacuation.occupants = Some(self.occupants(workload.select(&on_node).await?).await?);
                }
            }
            evacuation.storage = Some(storage);
        }
        Ok(())
    }

    /// The Pods, and what decides their treatment.
    async fn occupants(&self, mut pods: Vec<Arc<Pod>>) -> Result<Occupants, Wait> {
        // Some servers apply a selector to a list, and not to the events of a watch.
        pods.retain(|pod| pod.spec.node_name == self.node.metadata.name());
        let workload = self.connection.view();
        let mut occupants = Occupants { pods, ..Occupants::default() };
        if !occupants.pods.is_empty() {
            let namespace = self.observed.machine.metadata.key().namespace;
            occupants.rules = self.management.select(&Filter::namespace(&namespace)).await?;
        }
        if occupants.pods.iter().any(|pod| rules::daemon_set_of(pod).is_some()) {
            occupants.daemon_sets = workload.select(&Filter::default()).await?;
        }
        let mut selectors = occupants.rules.iter().flat_map(|rule| &rule.spec.pods);
        if selectors.any(|selector| selector.namespace_selector.is_some()) {
            occupants.namespaces = workload.select(&Filter::default()).await?;
        }
        Ok(occupants)
    }

    /// [`Self::occupants`], and what stands in the way of evicting them.
    async fn drainable(&self, pods: Vec<Arc<Pod>>) -> Result<Occupants, Wait> {
        let workload = self.connection.view();
        let mut occupants = self.occupants(pods).await?;
        if !drain::assess(self.observed, self.node, &occupants).is_over() {
            occupants.budgets = workload.select(&Filter::default()).await?;
        }
        let uids = occupants.pods.iter().map(|pod| pod.metadata.uid());
        occupants.attempts = uids.filter_map(|uid| Some((uid.to_owned(), workload.eviction(uid)?))).collect();
        let was_not_found = occupants.attempts.values().any(|attempt| attempt.refusal_code == Some(404));
        if was_not_found && !self.connection.serves_evictions().await? {
            // No drain is possible there. A proxy answers 404 too, so that alone is no proof.
            occupants.cannot_be_evicted = true;
        }
        Ok(occupants)
    }

    /// Pods name their Node by name alone, and their watch may be ahead of the Nodes'.
    async fn confirm_node(&self) -> Result<(), Wait> {
        let live = self.connection.live::<Node>(&self.node.metadata.key()).await?;
        if live.is_some_and(|live| live.metadata.uid == self.node.metadata.uid && live.spec.unschedulable) {
            return Ok(());
        }
        Err(Wait::new(WaitingFor::FreshCache, "The Node has changed"))
    }
}
