//! What one reconcile knows of a control plane and of its workload cluster.

pub(super) mod machines;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::contract::{LookupError, ProviderKind};
use capstan_api::fleet::{EtcdRestore, RestoreStage};
use capstan_api::names::{label, secret};
use capstan_api::pki::{KeyPair, SecretError, SecretPurpose};
use capstan_api::{
    Cluster, ControlPlane, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta,
    Resource, Timestamp,
};
use capstan_fleet::Delay;
use capstan_runtime::{ActionResult, Wait};
use capstan_workload::etcd::{EtcdChange, Report};
use capstan_workload::{Cause, Component, Node, Outage, Pod};
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use super::bootstrap::Datastore;
use super::kind::ControlPlaneKind;
use crate::shared::in_place::Method;
use crate::shared::remediation::RemediationReadiness;
use crate::shared::replica::{ObservedMachine, TemplateLookup};
use crate::shared::restrictions::Restrictions;

/// How long the status keeps its last known values while the workload cluster cannot be reached.
#[derive(Clone, Copy)]
pub struct GracePeriods {
    /// For the control plane's Available condition.
    pub availability: Duration,
    /// For the conditions that report on the Machines' static Pods and on etcd.
    pub machines: Duration,
}

/// All the inputs of the planner.
pub(crate) struct Observed {
    pub control_plane: Arc<ControlPlane>,
    pub kind: ControlPlaneKind,
    pub datastore: Datastore,
    pub cluster: Option<Arc<Cluster>>,
    /// The control plane's Machines, with their infrastructure and bootstrap objects, in order of name.
    pub owned_machines: Vec<ObservedMachine>,
    /// The rest of the cluster's Machines.
    pub other_machines: Vec<Arc<Machine>>,
    /// Read only while the control plane is being deleted, or a Machine has another version than the spec.
    pub pools: Vec<Arc<MachinePool>>,
    /// Read only while the control plane is being deleted, as is `sets`.
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    /// The template of the Machines' infrastructure objects.
    pub infrastructure: TemplateLookup,
    pub bootstrap_kind: Result<ProviderKind, LookupError>,
    /// The certificate and kubeconfig Secrets that exist.
    pub secrets: Vec<Arc<Secret>>,
    /// How each outdated Machine is to be brought up to date, by its name. One that is not listed is replaced.
    pub methods: BTreeMap<String, Method>,
    pub restrictions: Restrictions,
    /// Set while the Machines have another version than the spec, and an upgrade to that has yet to get its etcd snapshot.
    pub snapshot_delay: Option<Delay>,
    /// The Cluster's current EtcdRestore, which may have finished.
    pub restore: Option<Arc<EtcdRestore>>,
    pub api_server: ApiServer,
    pub workload: Result<WorkloadState, Outage>,
    pub remediation_readiness: RemediationReadiness,
    pub grace: GracePeriods,
    pub now: Timestamp,
}

impl Observed {
    /// Whether the first attempt to reach the workload cluster, or its etcd, is still in progress.
    pub fn is_connecting(&self) -> bool {
        match &self.workload {
            Err(outage) | Ok(WorkloadState { etcd: Some(Err(outage)), .. }) => {
                outage.cause == Cause::Connecting
            }
            Ok(_) => false,
        }
    }

    /// Whether the cluster has ever served. The status records that permanently, but a restore from backup loses the
    /// status, so every other sign of a running cluster counts too.
    pub fn is_initialized(&self) -> bool {
        let is_recorded = self.control_plane.status.initialization.control_plane_initialized == Some(true)
            || (self.cluster.as_ref())
                .is_some_and(|cluster| cluster.status.initialization.control_plane_initialized == Some(true));
        // A serving API server is enough. On many clouds a Node gets its provider ID from an add-on, which is installed
        // only after initialization, so waiting for a nodeRef would never end.
        let mut active = self.owned_machines.iter().filter(|owned| !owned.machine.metadata.is_deleting());
        is_recorded
            || self.machines().any(|machine| machines::has_served(self, machine))
            || active
                .any(|owned| self.api_server == ApiServer::Serving || owned.machine.status.node_ref.is_some())
    }

    /// The EtcdRestore from whose snapshot the next Machine is to boot.
    pub fn booting_restore(&self) -> Option<&EtcdRestore> {
        self.restore.as_deref().filter(|request| request.status.stage == RestoreStage::Booting)
    }

    pub fn kubeconfig_secret(&self) -> Option<&Secret> {
        self.secret(&secret::kubeconfig(self.cluster.as_ref()?.metadata.name()))
    }

    pub fn key_pair(&self, purpose: SecretPurpose) -> Result<KeyPair, SecretError> {
        let name = purpose.secret_name(self.cluster.as_ref().map_or("", |cluster| cluster.metadata.name()));
        purpose.read(self.secret(&name).ok_or_else(|| SecretError::Missing(name.clone()))?)
    }

    pub fn secret(&self, name: &str) -> Option<&Secret> {
        self.secrets.iter().map(AsRef::as_ref).find(|secret: &&Secret| secret.metadata.name() == name)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.owned_machines.iter().map(|owned| &*owned.machine)
    }
}

/// The state of the workload cluster's API server. It is probed only until the control plane is initialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiServer {
    /// It has not been probed, or the first attempt to connect is still in progress.
    Unknown,
    /// No connection can be made, which includes having no usable kubeconfig.
    Unreachable,
    /// A server with the cluster's certificate answers, but fails the requests.
    Refusing,
    /// It answers, but `kubeadm init` has not yet stored the ConfigMap that joining hosts read.
    Starting,
    Serving,
}

/// What is read from a workload cluster that kubeadm built. It is empty for any other cluster.
#[derive(Default)]
pub(crate) struct WorkloadState {
    /// The Nodes of the Machines, and of etcd's members.
    pub nodes: Vec<Arc<Node>>,
    /// The static Pods of the control plane's components.
    pub pods: Vec<Arc<Pod>>,
    /// `None` unless etcd is stacked.
    pub etcd: Option<Result<Arc<Report>, Outage>>,
    pub last_etcd_change: Option<Arc<ActionResult<EtcdChange>>>,
    /// The objects that `upgrade::objects_to_fetch` lists. `None` if it lists none.
    pub fetched: Option<Result<FetchedObjects, Wait>>,
    /// When each API server's certificate expires, by the name of its Machine. It has the Machines that
    /// `expiry::machines_to_read` lists and whose API server answered.
    pub expiries: BTreeMap<String, Timestamp>,
    /// The Secret of the bootstrap token, by name, of each Machine that `late_join::tokens_to_revoke` lists. The value
    /// is `None` if there is no Secret for Capstan to delete. A Machine has no entry if the read failed.
    pub tokens: BTreeMap<String, Option<ObjectMeta>>,
}

/// The name of the control plane's Cluster, from its owner reference or else from its label.
pub(crate) fn cluster_name(control_plane: &ObjectMeta) -> Option<&str> {
    let owner = control_plane.owner_of_kind(&Cluster::KIND);
    owner.map(|owner| owner.name.as_str()).or_else(|| control_plane.label(label::CLUSTER_NAME))
}

/// Objects of the workload cluster, by kind and name.
pub(crate) type FetchedObjects = BTreeMap<(Cow<'static, str>, String), Value>;

impl WorkloadState {
    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().map(AsRef::as_ref).find(|node| node.metadata.name() == name)
    }

    pub(crate) fn pod(&self, component: Component, node: &str) -> Option<&Pod> {
        let key = component.pod(node);
        self.pods.iter().map(AsRef::as_ref).find(|pod| pod.metadata.name() == key.name)
    }
}
