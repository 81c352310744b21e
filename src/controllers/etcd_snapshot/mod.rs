//! Takes the etcd snapshots that an EtcdSnapshotPolicy asks for. This is a second controller for Clusters. Each snapshot runs in
//! a task of its own, and its end triggers the reconcile that records it.

mod inputs;
mod job;
mod limits;
mod plan;
#[cfg(test)]
mod tests;

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::fleet::{ClusterRecord, EtcdSnapshotPolicy, RestoreStage};
use capstan_api::names::condition;
use capstan_api::{Cluster, Index, Key, MetaExt, contract};
use capstan_fleet::{Delay, reason, snapshots};
use capstan_runtime::telemetry::Scrape;
use capstan_runtime::{Cache, Plan, ReconcileError, View, Wait, parse_duration};
use capstan_snapshots::Reason;
use capstan_workload::WorkloadClusters;
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use self::inputs::Inputs;
use self::job::{Job, Starter};
pub(crate) use self::limits::Limits;
use self::plan::{Observed, Selected};
use crate::etcd_restore;
use crate::shared::digest::digest_of;
use crate::shared::restrictions::{self, Restrictions};
use crate::shared::{ClusterApiView, Controller, ControllerGroup};

/// The reconciles only start snapshots and record them.
const WORKERS: NonZeroU16 = NonZeroU16::MIN.saturating_add(3);

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most etcd snapshots that are taken at a time. One namespace has only one at a time.
    #[arg(long, default_value = "4", value_name = "COUNT")]
    etcd_snapshot_concurrency: NonZeroU16,
    /// How long one etcd snapshot may take, with its upload.
    #[arg(long, default_value = "30m", value_parser = parse_duration, value_name = "DURATION")]
    etcd_snapshot_timeout: Duration,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, cache: &Cache, workloads: &WorkloadClusters) {
        controllers.add(
            Snapshots { cache: cache.clone(), workloads: workloads.clone(), limits: self.limits() },
            WORKERS,
        );
    }

    /// Restores get slots of their own, so that none queues behind a fleet's snapshots.
    pub fn register_restores(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        controllers
            .add(etcd_restore::Restores { workloads: workloads.clone(), limits: self.limits() }, WORKERS);
    }

    fn limits(&self) -> Arc<Limits> {
        Arc::new(Limits::new(self.etcd_snapshot_concurrency, self.etcd_snapshot_timeout))
    }
}

struct Snapshots {
    cache: Cache,
    workloads: WorkloadClusters,
    limits: Arc<Limits>,
}

impl Controller for Snapshots {
    type Object = Cluster;
    const NAME: &'static str = "etcdsnapshot";
    const IS_PRIMARY: bool = false;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        let policy = policy_of(view, cluster).await?.filter(|_| !cluster.metadata.is_deleting());
        if policy.is_none() && cluster.status.conditions.get(condition::ETCD_SNAPSHOT_READY).is_none() {
            return Ok(Plan::new(&**cluster));
        }
        // Pruning could delete the snapshot that is being restored.
        let restore = crate::shared::etcd_restore::current(view, &cluster.metadata.key()).await?;
        if restore.is_some_and(|it| !it.is_finished() && it.status.stage != RestoreStage::Growing) {
            return Ok(Plan::new(&**cluster));
        }
        let selected = match policy {
            Some(policy) => Some(self.observe(view, cluster, policy).await?),
            None => None,
        };
        let record = view.get::<ClusterRecord>(&cluster.metadata.key()).await?;
        Ok(plan::plan(&Observed { cluster: cluster.clone(), record, selected, now: view.now() }))
    }

    fn measure(&self, clusters: impl Iterator<Item = Arc<Cluster>>, scrape: &mut Scrape) {
        for cluster in
            clusters.filter(|it| it.status.conditions.get(condition::ETCD_SNAPSHOT_READY).is_some())
        {
            let key = cluster.metadata.key();
            let record = self.cache.cached::<ClusterRecord>(&key);
            let Some(snapshots) = record.as_ref().and_then(|it| it.spec.etcd_snapshots.as_ref()) else {
                continue;
            };
            let Key { namespace, name } = &key;
            let labels = [("cluster_namespace", namespace.as_str()), ("cluster_name", name.as_str())];
            let taken_at = snapshots.newest.as_ref().map_or(0, |newest| newest.taken_at.0.as_second());
            let help = "When the newest etcd snapshot was taken, or 0 if there is none";
            scrape
                .gauge("capstan_cluster_etcd_snapshot_timestamp_seconds", help)
                .add(&labels, taken_at as f64);
            let help = "The time from one etcd snapshot to the next";
            scrape
                .gauge("capstan_cluster_etcd_snapshot_interval_seconds", help)
                .add(&labels, snapshots.interval_seconds as f64);
        }
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

impl Snapshots {
    async fn observe(
        &self,
        view: &View,
        cluster: &Cluster,
        policy: Arc<EtcdSnapshotPolicy>,
    ) -> Result<Selected, ReconcileError> {
        let key = cluster.metadata.key();
        let job = view.memo::<Job>(&policy.metadata.uid());
        let mut secrets: Vec<Arc<Secret>> = Vec::new();
        for name in inputs::secret_names(&policy, &key) {
            secrets.extend(view.contents(&key.sibling(name)).await?);
        }
        let contents = Vec::from_iter(secrets.iter().map(|it| &it.data));
        let progress = job.progress(view, digest_of(json!([policy.spec, contents])));
        let inputs = Inputs::new(&policy, cluster, &secrets);
        let schedule = inputs.as_ref().map(|it| it.schedule).map_err(Clone::clone);
        let keys_digest = inputs.as_ref().ok().map(Inputs::keys_digest);
        let connection = self.workloads.connect(view, cluster);
        if let (Ok(inputs), Ok(connection)) = (inputs, &connection) {
            let (client, limits) = (connection.view().client().clone(), self.limits.clone());
            view.set_executor(Arc::new(Starter { job, inputs: Arc::new(inputs), client, limits }));
        }
        let upgrade = awaited_upgrade(view, cluster).await?;
        Ok(Selected { policy, schedule, keys_digest, progress, outage: connection.err(), upgrade })
    }
}

/// The version of the upgrade for which the Cluster's control plane is waiting to have a snapshot.
async fn awaited_upgrade(view: &View, cluster: &Cluster) -> Result<Option<String>, Wait> {
    let Some(reference) = &cluster.spec.control_plane_ref else { return Ok(None) };
    let lookup =
        view.external::<contract::ControlPlane>(&cluster.metadata.key().namespace, reference).await?;
    let waiting = lookup.found().filter(|it| {
        it.condition(condition::ROLLOUT_WAITING).is_some_and(|it| it.reason == reason::SNAPSHOT)
    });
    Ok(waiting.and_then(|found| found.fields.desired_version.clone()))
}

pub(crate) async fn policy_of(
    view: &View,
    cluster: &Cluster,
) -> Result<Option<Arc<EtcdSnapshotPolicy>>, Wait> {
    if !restrictions::is_installed::<EtcdSnapshotPolicy>(view).await? {
        return Ok(None);
    }
    let policies =
        view.find::<EtcdSnapshotPolicy>(Index::namespace(cluster.metadata.key().namespace)).await?;
    Ok(snapshots::policy_of(policies.iter().map(AsRef::as_ref), &cluster.metadata).cloned().map(Arc::new))
}

/// Whether the Cluster reports that Capstan cannot take snapshots of it, as with a managed control plane.
pub(crate) fn is_unsupported(cluster: &Cluster) -> bool {
    cluster.status.conditions.state(condition::ETCD_SNAPSHOT_READY).reason
        == format!("{:?}", Reason::NotSupported)
}

/// Why the control plane may not begin an upgrade to `version`. Its report of this is what asks for the snapshot.
pub(crate) async fn delay_of_upgrade(
    view: &View,
    cluster: &Cluster,
    restrictions: &Restrictions,
    version: &str,
) -> Option<Delay> {
    let message = match policy_of(view, cluster).await {
        Ok(None) => return None,
        Ok(Some(_)) if snapshots::covers_upgrade(restrictions.newest_snapshot(), version, view.now()) => {
            return None;
        }
        Ok(Some(policy)) => format!(
            "The upgrade to {version} waits for a snapshot under EtcdSnapshotPolicy {}: see the Cluster's condition {}",
            policy.metadata.name(),
            condition::ETCD_SNAPSHOT_READY
        ),
        Err(wait) => {
            format!("It is not known whether the upgrade to {version} needs an etcd snapshot first: {wait}")
        }
    };
    Some(Delay::new(reason::SNAPSHOT, message))
}
