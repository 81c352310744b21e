//! What one reconcile knows of a control plane and of its workload cluster.

pub(super) mod machines;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::contract::{ProviderKind, Unusable};
use capstan_api::names::{label, secret};
use capstan_api::pki::{KeyPair, Purpose, SecretError};
use capstan_api::{
    Cluster, ControlPlane, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta,
    Resource, Timestamp,
};
use capstan_runtime::Wait;
use capstan_workload::etcd::Report;
use capstan_workload::{Cause, Component, Node, Outage, Pod};
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;

use super::bootstrap::Datastore;
use super::kind::Face;
use crate::shared::remediation::RemediationReadiness;
use crate::shared::replica::{Member, Source};

/// How long the status keeps what was last known of a cluster that cannot be reached.
#[derive(Clone, Copy)]
pub struct Grace {
    pub availability: Duration,
    pub machines: Duration,
}

pub(crate) struct Observed {
    pub control_plane: Arc<ControlPlane>,
    pub face: Face,
    pub datastore: Datastore,
    pub cluster: Option<Arc<Cluster>>,
    /// In order of name.
    pub members: Vec<Member>,
    /// The rest of the cluster's Machines.
    pub other_machines: Vec<Arc<Machine>>,
    /// Read only while the control plane is being deleted, or a Machine has another version than the spec.
    pub pools: Vec<Arc<MachinePool>>,
    /// These two are read only while the control plane is being deleted.
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub infrastructure: Source,
    pub bootstrap_kind: Result<ProviderKind, Unusable>,
    /// Those of `secrets::names` that exist.
    pub secrets: Vec<Arc<Secret>>,
    pub api_server: ApiServer,
    pub inside: Result<Inside, Outage>,
    pub remediation_readiness: RemediationReadiness,
    pub grace: Grace,
    pub now: Timestamp,
}

impl Observed {
    /// The first attempt to reach the cluster or its etcd is under way.
    pub fn is_connecting(&self) -> bool {
        let outage = self.inside.as_ref().map_or_else(Some, |inside| inside.etcd.as_ref()?.as_ref().err());
        outage.is_some_and(|outage| outage.cause == Cause::Connecting)
    }

    /// A latch. A restore loses it, so every other witness counts too.
    pub fn is_initialized(&self) -> bool {
        let is_latched = self.control_plane.status.initialization.control_plane_initialized == Some(true)
            || (self.cluster.as_ref())
                .is_some_and(|cluster| cluster.status.initialization.control_plane_initialized == Some(true));
        // A Node is not required: on many clouds it gets its provider ID from an add-on, which waits for this.
        let mut staying = self.members.iter().filter(|member| !member.machine.metadata.is_deleting());
        is_latched
            || self.machines().any(|machine| machines::has_served(self, machine))
            || staying.any(|member| {
                self.api_server == ApiServer::Serving || member.machine.status.node_ref.is_some()
            })
    }

    pub fn kubeconfig_secret(&self) -> Option<&Secret> {
        self.secret(&secret::kubeconfig(self.cluster.as_ref()?.metadata.name()))
    }

    pub fn key_pair(&self, purpose: Purpose) -> Result<KeyPair, SecretError> {
        let name = purpose.secret_name(self.cluster.as_ref().map_or("", |cluster| cluster.metadata.name()));
        purpose.read(self.secret(&name).ok_or_else(|| SecretError::Missing(name.clone()))?)
    }

    pub fn secret(&self, name: &str) -> Option<&Secret> {
        self.secrets.iter().map(AsRef::as_ref).find(|secret: &&Secret| secret.metadata.name() == name)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.members.iter().map(|member| &*member.machine)
    }
}

/// The workload cluster's API server. It is looked at only until the control plane is initialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ApiServer {
    Unknown,
    Silent,
    /// It is there, and of no use to us.
    Refusing,
    /// It answers, but `kubeadm init` has not yet stored what joining hosts read.
    Starting,
    Serving,
}

/// What is read from a workload cluster that kubeadm built. It is empty for any other.
#[derive(Default)]
pub(crate) struct Inside {
    /// The Nodes of the Machines, and of etcd's members.
    pub nodes: Vec<Arc<Node>>,
    /// Their static Pods.
    pub pods: Vec<Arc<Pod>>,
    /// Only for a stacked etcd.
    pub etcd: Option<Result<Arc<Report>, Outage>>,
    /// The objects that `upgrade::wanted_reads` lists, when it lists any.
    pub stored: Option<Result<Stored, Wait>>,
    /// By Machine, for those that `expiry::unread` lists and whose API server answered.
    pub expiries: BTreeMap<String, Timestamp>,
    /// By Machine, for those that `late_join::unrevoked` lists, unless the read failed: the token's Secret, if there is
    /// one to delete.
    pub tokens: BTreeMap<String, Option<ObjectMeta>>,
}

pub(crate) fn cluster_name(control_plane: &ObjectMeta) -> Option<&str> {
    let owner = control_plane.owner_of_kind(&Cluster::KIND);
    owner.map(|owner| owner.name.as_str()).or_else(|| control_plane.label(label::CLUSTER_NAME))
}

/// Objects of the workload cluster, by kind and name.
pub(crate) type Stored = BTreeMap<(Cow<'static, str>, String), Value>;

impl Inside {
    pub(crate) fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().map(AsRef::as_ref).find(|node| node.metadata.name() == name)
    }

    pub(crate) fn pod(&self, component: Component, node: &str) -> Option<&Pod> {
        let key = component.pod(node);
        self.pods.iter().map(AsRef::as_ref).find(|pod| pod.metadata.name() == key.name)
    }
}
