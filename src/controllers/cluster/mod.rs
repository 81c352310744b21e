//! The Cluster controller: connects an infrastructure cluster to a control plane, summarizes their state in the
//! Cluster's status, and deletes the Cluster's objects in order.

mod activity;
mod certificates;
mod converged;
mod deletion;
pub(crate) mod grants;
mod key_secrets;
mod observed;
mod plan;
mod record;
mod replicas;
mod stalled;
mod status;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use capstan_api::ClusterClass;
use capstan_api::conditions::{Conditions, ObservedAt};
use capstan_api::fleet::ClassRevision;
use capstan_api::names::{condition, secret};
use capstan_api::pki::SecretPurpose;
use capstan_api::{Cluster, Index, Machine, MetaExt, Timestamp};
use capstan_extensions::Extensions;
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Cache, Plan, ReconcileError, View, Wait, parse_duration};
use capstan_workload::{Connection, WorkloadClusters};

use self::observed::Observed;
pub(crate) use self::record::{awaits_restored_record, new_record};
use crate::history::Archiver;
use crate::machine::SyncPatterns;
use crate::shared::class_revision;
use crate::shared::restrictions::Restrictions;
use crate::shared::{Controller, ControllerGroup, disruption, external, metrics, progress};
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
    /// How long a drain, a deletion or a rollout may make no progress before its Cluster is reported as Stalled.
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    stall_timeout: Duration,
    /// How often the history of Machines is copied from Events to ConfigMaps. Keep it below a third of the API server's
    /// --event-ttl.
    #[arg(long, default_value = "5m", value_parser = parse_duration, value_name = "DURATION")]
    history_interval: Duration,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        workloads: &WorkloadClusters,
        with_kubeadm_bootstrap: bool,
        sync_patterns: &SyncPatterns,
    ) {
        let controller = ClusterController {
            cache: controllers.manager.cache().clone(),
            workloads: workloads.clone(),
            extensions: controllers.extensions.clone(),
            grace_period: self.remote_connection_grace_period,
            stall_timeout: self.stall_timeout,
            first_reconcile_at: OnceLock::new(),
            direction: Direction::TakeOver { with_kubeadm_bootstrap },
            sync_patterns: sync_patterns.clone(),
        };
        disruption::register_metrics(ClusterController::NAME, &[disruption::OWNER_DELETED]);
        controllers.add(controller, self.cluster_concurrency);
        let archiver = Archiver {
            cache: controllers.manager.cache().clone(),
            watch_filter: controllers.watch_filter.clone(),
            interval: self.history_interval,
        };
        controllers.manager.add_job("history", |fence| archiver.run(fence));
    }
}

struct ClusterController {
    cache: Cache,
    workloads: WorkloadClusters,
    extensions: Extensions,
    grace_period: Duration,
    stall_timeout: Duration,
    first_reconcile_at: OnceLock<Timestamp>,
    direction: Direction,
    sync_patterns: SyncPatterns,
}

impl Controller for ClusterController {
    type Object = Cluster;
    const NAME: &'static str = "cluster";

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let (key, spec) = (cluster.metadata.key(), &cluster.spec);
        let (mut kubeconfig, mut kubeconfig_signer) = (None, None);
        if spec.control_plane_ref.is_none() {
            kubeconfig = view.contents(&key.sibling(secret::kubeconfig(&key.name))).await?;
            kubeconfig_signer =
                view.contents(&key.sibling(SecretPurpose::ClusterCa.secret_name(&key.name))).await?;
        }
        let control_plane = external::exclusive(view, &**cluster, spec.control_plane_ref.as_ref()).await?;
        let restrictions = Restrictions::observe(view, Some(cluster)).await;
        let connection = self.workloads.connect(view, cluster);
        let node_creations = match &connection {
            Ok(connection) if restrictions.policy.has_max_age() => read_node_creations(connection).await,
            _ => None,
        };
        let observed = Observed {
            cluster: cluster.clone(),
            class: read_class_for_gates(view, cluster, &restrictions).await,
            infrastructure: external::exclusive(view, &**cluster, spec.infrastructure_ref.as_ref()).await?,
            keys_at_risk: key_secrets::at_risk(view, cluster, control_plane.as_ref()).await?,
            control_plane,
            machines: read_machines(view, cluster).await?,
            deployments: view.find(Index::cluster(key.clone())).await?,
            sets: view.find(Index::cluster(key.clone())).await?,
            pools: view.find(Index::cluster(key.clone())).await?,
            kubeconfig,
            kubeconfig_signer,
            outage: connection.err(),
            node_creations,
            grace_period: self.grace_period,
            stall_timeout: restrictions
                .policy
                .progress_deadline
                .map_or(self.stall_timeout, |it| it.unsigned_abs()),
            restrictions,
            certificate_expiries: self.workloads.certificate_expiries(view, cluster),
            conflicts: view.conflicts(&key),
            deletion_hook: deletion::observe_hook(view, &self.extensions, cluster).await,
            first_reconcile_at: view.managed_since(&self.first_reconcile_at),
            now: view.now(),
        };
        let findings = if cluster.is_take_over_held() {
            take_over::check(
                view,
                &self.workloads,
                &self.extensions,
                cluster,
                self.direction,
                &self.sync_patterns,
            )
            .await
        } else {
            Vec::new()
        };
        let mut plan = plan::plan(&observed);
        take_over::report(cluster, &findings, observed.now, &mut plan);
        status::report_progress(&observed, &mut plan);
        record::plan(&observed, &mut plan);
        plan.may_postpone_status = progress::may_postpone_cluster(&cluster.status, &plan.object.status);
        Ok(plan)
    }

    fn while_paused(cluster: &mut Cluster, observed_at: ObservedAt) {
        status::withdraw_progress(cluster, condition::PAUSED, "The Cluster is paused", observed_at);
    }

    fn while_blocked(cluster: &mut Cluster, observed_at: ObservedAt) {
        let message = "Some of the Cluster's objects cannot be read";
        status::withdraw_progress(cluster, condition::BLOCKED, message, observed_at);
    }

    fn measure(&self, clusters: impl Iterator<Item = Arc<Cluster>>, scrape: &mut Scrape) {
        for cluster in clusters {
            metrics::cluster(&cluster, scrape);
            stalled::measure(&cluster, scrape);
            waiting::measure(&cluster, scrape);
            record::measure(&self.cache, &cluster, scrape);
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

/// A Machine that does not decode is returned with only its metadata, so that it counts as neither ready nor deleted.
async fn read_machines(view: &View, cluster: &Cluster) -> Result<Vec<Arc<Machine>>, Wait> {
    let listed = view.find_partial::<Machine>(Index::cluster(cluster.metadata.key())).await?;
    let undecodable = listed.undecodable.iter().map(|broken| broken.metadata.clone());
    let undecodable = undecodable.map(|metadata| Arc::new(Machine { metadata, ..Machine::default() }));
    Ok(listed.objects.into_iter().chain(undecodable).collect())
}

async fn read_node_creations(connection: &Connection) -> Option<HashMap<String, Timestamp>> {
    let nodes = connection.nodes().await.ok()?;
    let created = nodes
        .iter()
        .filter_map(|it| Some((it.metadata.name.clone()?, it.metadata.creation_timestamp.as_ref()?.0)));
    Some(created.collect())
}

/// Under a RolloutPlan this is the Cluster's own revision, because a new gate may come with the patch that satisfies it.
async fn read_class_for_gates(
    view: &View,
    cluster: &Cluster,
    restrictions: &Restrictions,
) -> Result<Option<Arc<ClusterClass>>, Wait> {
    let Some(key) = cluster.class_key().filter(|_| cluster.spec.availability_gates.is_empty()) else {
        return Ok(None);
    };
    let Some(admission) = restrictions.admission(cluster) else { return view.get_parent(&key).await };
    let revision = view.get::<ClassRevision>(&key.sibling(&admission.revision)).await?;
    Ok(revision.map(|revision| Arc::new(class_revision::class(&revision, &key))))
}
