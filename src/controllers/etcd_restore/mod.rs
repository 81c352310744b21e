//! The EtcdRestore controller. It verifies the snapshot, takes the request from stage to stage, and clears what is stale from the
//! restored cluster. The control plane's controller deletes and creates the Machines, as the stage tells it to.

mod checks;
mod clean_up;
mod plan;
#[cfg(test)]
mod tests;
mod verify;

use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::fleet::{ClusterRecord, EtcdRestore, RestoreStage};
use capstan_api::names::secret;
use capstan_api::pki::CertificateSettings;
use capstan_api::{Cluster, Index, Key, Machine, MetaExt, Namespace, ObjectMeta, Timestamp};
use capstan_bootstrap::restore::Source;
use capstan_runtime::{Plan, ReconcileError, View, Wait, WaitingFor};
use capstan_snapshots::{Failure, SnapshotName};
use capstan_workload::{Node, Pod, SYSTEM_NAMESPACE, WorkloadClusters};
use k8s_openapi::api::core::v1::Secret;

use self::verify::Verified;
use crate::control_plane::KubeadmCluster;
use crate::etcd_snapshot::Limits;
use crate::shared::trust::PublishedTrust;
use crate::shared::{ClusterApiView, Controller, etcd_restore};

pub(crate) struct Restores {
    pub workloads: WorkloadClusters,
    pub limits: Arc<Limits>,
}

/// All the inputs of the planner. Each stage reads only what it needs.
struct Observed {
    request: Arc<EtcdRestore>,
    /// The name of another request of the Cluster that goes first.
    rival: Option<String>,
    cluster: Option<Arc<Cluster>>,
    control_plane: Option<KubeadmCluster>,
    /// All of the cluster's Machines.
    machines: Vec<Arc<Machine>>,
    /// The Secrets of the cluster's CAs and ServiceAccount key that exist.
    keys: Vec<Arc<Secret>>,
    /// The metadata of the Secret from which the new host's bootstrap data is made.
    source: Option<ObjectMeta>,
    /// A Secret that the control plane's files or passwords come from, and that does not exist.
    missing_secret: Option<String>,
    /// The newest snapshot that this very cluster is known to have stored.
    newest_snapshot: Option<SnapshotName>,
    /// `None` while the snapshot is being read.
    verification: Option<Arc<Result<Verified, Failure>>>,
    workload: Result<Workload, Wait>,
    now: Timestamp,
}

/// What is read from the restored cluster.
#[derive(Default)]
struct Workload {
    /// The UID of the namespace kube-system.
    cluster_id: String,
    nodes: Vec<Arc<Node>>,
    component_pods: Vec<Arc<Pod>>,
    trust: PublishedTrust,
}

impl Controller for Restores {
    type Object = EtcdRestore;
    const NAME: &'static str = "etcdrestore";

    async fn reconcile(
        &self,
        view: &View,
        request: &Arc<EtcdRestore>,
    ) -> Result<Plan<EtcdRestore>, ReconcileError> {
        if request.is_finished() || request.metadata.is_deleting() {
            return Ok(Plan::new(&**request));
        }
        let key = request.metadata.key().sibling(&request.spec.cluster_name);
        let current = etcd_restore::current(view, &key).await?;
        let mut observed = Observed {
            request: request.clone(),
            rival: current
                .map(|it| it.metadata.name().to_owned())
                .filter(|name| name != request.metadata.name()),
            cluster: view.cluster(&key).await?,
            control_plane: None,
            machines: view.find(Index::cluster(key.clone())).await?,
            keys: Vec::new(),
            source: view.metadata::<Secret>(&request.source_key()).await?,
            missing_secret: None,
            newest_snapshot: None,
            verification: None,
            workload: Err(Wait::new(WaitingFor::WorkloadCluster, "The cluster has not been read")),
            now: view.now(),
        };
        let Some(cluster) = observed.cluster.clone() else { return Ok(plan::plan(&observed)) };
        observed.control_plane = KubeadmCluster::observe(view, &cluster).await?;
        for purpose in CertificateSettings::default().purposes() {
            observed.keys.extend(view.contents(&key.sibling(purpose.secret_name(&key.name))).await?);
        }
        match request.status.stage {
            RestoreStage::Verifying => {
                let record = view.get::<ClusterRecord>(&key).await?;
                let newest = record.as_ref().and_then(|it| it.spec.etcd_snapshots.as_ref()?.newest.as_ref());
                observed.newest_snapshot = newest.and_then(|it| it.name.parse().ok());
                let specs = observed.control_plane.iter().map(|it| &it.spec);
                for name in Vec::from_iter(specs.flat_map(capstan_bootstrap::secret_names)) {
                    if view.metadata::<Secret>(&key.sibling(name)).await?.is_none() {
                        observed.missing_secret = Some(name.to_owned());
                    }
                }
                observed.verification = verify::observe(view, request, &self.limits).await?;
            }
            RestoreStage::Booting | RestoreStage::CleaningUp | RestoreStage::Growing => {
                if self.workloads.is_connecting(view, &cluster) {
                    return Ok(Plan::new(&**request));
                }
                observed.workload = self.read_workload(view, &cluster, request.status.stage).await;
            }
            _ => {}
        }
        Ok(plan::plan(&observed))
    }

    fn conditions(request: &mut EtcdRestore) -> &mut Conditions {
        &mut request.status.conditions
    }

    fn cluster_name(request: &EtcdRestore) -> Option<&str> {
        Some(&request.spec.cluster_name)
    }
}

impl Restores {
    async fn read_workload(
        &self,
        view: &View,
        cluster: &Cluster,
        stage: RestoreStage,
    ) -> Result<Workload, Wait> {
        let connection = self.workloads.connect(view, cluster)?;
        let mut workload = Workload { nodes: connection.nodes().await?, ..Workload::default() };
        if stage == RestoreStage::Booting {
            let namespace = connection.live::<Namespace>(&Key::cluster_scoped(SYSTEM_NAMESPACE)).await?;
            let missing = || Wait::new(WaitingFor::WorkloadCluster, "The API server is starting");
            workload.cluster_id = namespace.ok_or_else(missing)?.metadata.uid().to_owned();
        } else if stage == RestoreStage::CleaningUp {
            workload.component_pods = connection.component_pods().await?;
            workload.trust = PublishedTrust::read(&connection).await?;
        }
        Ok(workload)
    }
}

/// Where the new host finds its snapshot. `None` unless the request is waiting for that host to boot.
pub(crate) async fn source_for_host(
    view: &View,
    cluster: &Cluster,
    request: &str,
) -> Result<Option<Source>, ReconcileError> {
    let current = etcd_restore::current(view, &cluster.metadata.key()).await?;
    let Some(current) =
        current.filter(|it| it.metadata.name() == request && it.status.stage == RestoreStage::Booting)
    else {
        return Ok(None);
    };
    let stored = view.contents::<Secret>(&current.source_key()).await?;
    Ok(stored.and_then(|it| serde_json::from_slice(&it.data.as_ref()?.get(secret::VALUE)?.0).ok()))
}
