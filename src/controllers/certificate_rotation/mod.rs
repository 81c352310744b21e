//! The CertificateRotation controller. In each stage it rewrites the cluster's Secrets, has the control plane replaced, and then
//! the workers. The replacing is an ordinary rollout, which an annotation starts: see `pki::lacks_certificates`.

mod machines;
mod plan;
mod start;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::conditions::Conditions;
use capstan_api::fleet::{CertificateRotation, RotationStage};
use capstan_api::pki::{self, CertificateSettings};
use capstan_api::{Cluster, Index, Machine, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Timestamp};
use capstan_runtime::{Filter, Plan, ReconcileError, View, Wait, WaitingFor};
use capstan_workload::{Node, WorkloadClusters};
use k8s_openapi::api::core::v1::Secret;

use self::state::State;
use crate::control_plane::KubeadmCluster;
use crate::shared::trust::PublishedTrust;
use crate::shared::{ClusterApiView, Controller, ControllerGroup, etcd_restore};

/// The rollouts are other controllers' work.
const WORKERS: NonZeroU16 = NonZeroU16::MIN.saturating_add(3);

pub fn register(controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
    controllers.add(Rotations { workloads: workloads.clone() }, WORKERS);
}

struct Rotations {
    workloads: WorkloadClusters,
}

/// All the inputs of the planner.
struct Observed {
    request: Arc<CertificateRotation>,
    /// The Secret that has the [`State`].
    stored: Option<Arc<Secret>>,
    /// An error says why nothing can be rotated now.
    subject: Result<Subject, Wait>,
    now: Timestamp,
}

/// The cluster whose certificates are rotated.
struct Subject {
    cluster: Arc<Cluster>,
    control_plane: KubeadmCluster,
    /// Its keys and its kubeconfig, and the Secrets that the request names, by name.
    secrets: BTreeMap<String, Arc<Secret>>,
    /// The KubeadmConfigs of the control plane's Machines, by the name of the Machine.
    configs: BTreeMap<String, ObjectMeta>,
    machines: Vec<Arc<Machine>>,
    sets: Vec<Arc<MachineSet>>,
    deployments: Vec<Arc<MachineDeployment>>,
    workload: Result<Workload, Wait>,
}

#[derive(Default)]
struct Workload {
    nodes: Vec<Arc<Node>>,
    trust: PublishedTrust,
    /// The Secrets that hold a ServiceAccount's token. They are read only while the workers get the stage Sign or UndoSign.
    token_secrets: Vec<ObjectMeta>,
}

impl Controller for Rotations {
    type Object = CertificateRotation;
    const NAME: &'static str = "certificaterotation";

    async fn reconcile(
        &self,
        view: &View,
        request: &Arc<CertificateRotation>,
    ) -> Result<Plan<CertificateRotation>, ReconcileError> {
        if request.metadata.is_deleting() || request.status.stage.is_some_and(RotationStage::is_final) {
            return Ok(Plan::new(&**request));
        }
        let cluster = view.cluster(&request.metadata.key()).await?;
        if cluster.is_some_and(|cluster| self.workloads.is_connecting(view, &cluster)) {
            return Ok(Plan::new(&**request));
        }
        let stored = view.contents::<Secret>(&State::key(request)).await?;
        let subject = self.observe(view, request, stored.as_deref().and_then(State::of)).await?;
        let observed = Observed { request: request.clone(), stored, subject, now: view.now() };
        // Planning may generate RSA keys, which is slow enough to delay every other task on this thread.
        tokio::task::spawn_blocking(move || plan::plan(&observed))
            .await
            .map_err(|error| ReconcileError::Failed(error.to_string()))
    }

    fn conditions(request: &mut CertificateRotation) -> &mut Conditions {
        &mut request.status.conditions
    }

    fn cluster_name(request: &CertificateRotation) -> Option<&str> {
        Some(request.metadata.name())
    }
}

impl Rotations {
    async fn observe(
        &self,
        view: &View,
        request: &CertificateRotation,
        state: Option<State>,
    ) -> Result<Result<Subject, Wait>, ReconcileError> {
        let (key, blocked) =
            (request.metadata.key(), |message: String| Ok(Err(Wait::new(WaitingFor::Cluster, message))));
        let Some(cluster) = view.cluster(&key).await?.filter(|it| !it.metadata.is_deleting()) else {
            return blocked(format!("Cluster {} does not exist, or is being deleted", key.name));
        };
        let Some(control_plane) = KubeadmCluster::observe(view, &cluster).await? else {
            return blocked(format!("A rotation needs {}", KubeadmCluster::REQUIREMENT));
        };
        if etcd_restore::is_under_way(view, &key).await? {
            return blocked("An EtcdRestore is under way".to_owned());
        }
        let supplied =
            CertificateSettings::default().purposes().filter_map(|it| request.spec.new_secret_names.get(it));
        let names = Vec::from_iter(pki::key_secrets(&key.name).chain(supplied.map(str::to_owned)));
        let (mut secrets, mut configs) = (BTreeMap::new(), BTreeMap::new());
        for name in names {
            secrets.extend(view.contents(&key.sibling(&name)).await?.map(|secret| (name, secret)));
        }
        for machine in &control_plane.machines {
            let Some(reference) = &machine.spec.bootstrap.config_ref else { continue };
            let config = view.get::<KubeadmConfig>(&key.sibling(&reference.name)).await?;
            configs.extend(config.map(|it| (machine.metadata.name().to_owned(), it.metadata.clone())));
        }
        let in_cluster = || Index::cluster(key.clone());
        Ok(Ok(Subject {
            machines: view.find(in_cluster()).await?,
            sets: view.find(in_cluster()).await?,
            deployments: view.find(in_cluster()).await?,
            workload: self
                .read_workload(
                    view,
                    &cluster,
                    state.is_some_and(|it| it.changes_signer() && it.workers_since.is_some()),
                )
                .await,
            cluster,
            control_plane,
            secrets,
            configs,
        }))
    }

    async fn read_workload(
        &self,
        view: &View,
        cluster: &Cluster,
        with_tokens: bool,
    ) -> Result<Workload, Wait> {
        let connection = self.workloads.connect(view, cluster)?;
        let mut token_secrets = Vec::new();
        if with_tokens {
            let filter =
                Filter { fields: "type=kubernetes.io/service-account-token".to_owned(), ..Filter::default() };
            let found = connection.view().select::<capstan_workload::Secret>(&filter).await?;
            token_secrets.extend(found.iter().map(|secret| secret.metadata.clone()));
        }
        Ok(Workload {
            nodes: connection.nodes().await?,
            trust: PublishedTrust::read(&connection).await?,
            token_secrets,
        })
    }
}
