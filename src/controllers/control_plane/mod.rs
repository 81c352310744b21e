//! ControlPlane and KubeadmControlPlane: makes a cluster's certificates and kubeconfig, and keeps up the Machines that
//! serve its API.

mod availability;
mod blueprint;
mod bootstrap;
mod deletion;
mod departure;
mod drift;
mod expiry;
mod face;
mod forecast;
mod health;
mod kubeadm_config;
mod late_join;
mod members;
mod observe;
mod old_status;
mod placement;
mod plan;
mod remediation;
mod roster;
mod scale;
mod secrets;
mod status;
#[cfg(test)]
mod tests;
mod trusted_keys;
mod upgrade;

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::conditions::Conditions;
use capstan_api::contract::{ProviderKind, Unusable};
use capstan_api::names::label;
use capstan_api::{
    Cluster, ControlPlane, KubeadmControlPlane, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt,
    ObjectMeta, Resource, Timestamp,
};
use capstan_runtime::{Plan, ReconcileError, View, Wait, parse_duration};
use capstan_workload::etcd::{Report, Timeouts};
use capstan_workload::{Cause, Node, Outage, Pod};
use k8s_openapi::api::core::v1::Secret;

use self::bootstrap::Datastore;
pub(super) use self::face::has_face;
use self::face::{Face, Faced};
pub use self::forecast::{Keeper, certificate_flaw, forecast};
use crate::shared::remediation::{RemediationGuard, RemediationReadiness};
use crate::shared::replica::{Member, Source};
use crate::shared::{Controller, ControllerGroup, disruption};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ControlPlanes that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    controlplane_concurrency: NonZeroU16,
    /// The most KubeadmControlPlanes that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    kubeadmcontrolplane_concurrency: NonZeroU16,
    /// The longest wait for a connection to an etcd member.
    #[arg(long, default_value = "10s", value_parser = parse_duration, value_name = "DURATION")]
    etcd_dial_timeout_duration: Duration,
    /// The longest wait for an etcd member's reply.
    #[arg(long, default_value = "15s", value_parser = parse_duration, value_name = "DURATION")]
    etcd_call_timeout_duration: Duration,
}

impl Options {
    pub fn register(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace: Grace,
    ) {
        controllers
            .add(self.controller::<ControlPlane>(remediation_guard, grace), self.controlplane_concurrency);
    }

    pub fn register_kubeadm(
        &self,
        controllers: &mut ControllerGroup,
        remediation_guard: &RemediationGuard,
        grace: Grace,
    ) {
        controllers.add(
            self.controller::<KubeadmControlPlane>(remediation_guard, grace),
            self.kubeadmcontrolplane_concurrency,
        );
    }

    fn controller<K: Faced>(&self, remediation_guard: &RemediationGuard, grace: Grace) -> ControlPlanes<K> {
        let reasons =
            [disruption::SCALE_DOWN, disruption::ROLLOUT, disruption::REMEDIATION, disruption::OWNER_DELETED];
        disruption::register_metrics(K::CONTROLLER, &reasons);
        let timeouts =
            Timeouts { dial: self.etcd_dial_timeout_duration, call: self.etcd_call_timeout_duration };
        ControlPlanes(Observer { remediation_guard: remediation_guard.clone(), timeouts, grace }, PhantomData)
    }
}

/// How long the status keeps what was last known of a cluster that cannot be reached.
#[derive(Clone, Copy)]
pub struct Grace {
    pub availability: Duration,
    pub machines: Duration,
}

struct ControlPlanes<K>(Observer, PhantomData<K>);

struct Observer {
    remediation_guard: RemediationGuard,
    timeouts: Timeouts,
    grace: Grace,
}

struct Observed {
    control_plane: Arc<ControlPlane>,
    face: Face,
    datastore: Datastore,
    cluster: Option<Arc<Cluster>>,
    /// In order of name.
    members: Vec<Member>,
    /// The rest of the cluster's Machines.
    other_machines: Vec<Arc<Machine>>,
    /// Read only while the control plane is being deleted, or a Machine has another version than the spec.
    pools: Vec<Arc<MachinePool>>,
    /// These two are read only while the control plane is being deleted.
    deployments: Vec<Arc<MachineDeployment>>,
    sets: Vec<Arc<MachineSet>>,
    infrastructure: Source,
    bootstrap_kind: Result<ProviderKind, Unusable>,
    /// Those of `secrets::names` that exist.
    secrets: Vec<Arc<Secret>>,
    api_server: ApiServer,
    inside: Result<Inside, Outage>,
    remediation_readiness: RemediationReadiness,
    grace: Grace,
    now: Timestamp,
}

impl Observed {
    /// The first attempt to reach the cluster or its etcd is under way.
    fn is_connecting(&self) -> bool {
        let outage = self.inside.as_ref().map_or_else(Some, |inside| inside.etcd.as_ref()?.as_ref().err());
        outage.is_some_and(|outage| outage.cause == Cause::Connecting)
    }

    fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.members.iter().map(|member| &*member.machine)
    }
}

/// The workload cluster's API server. It is looked at only until the control plane is initialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ApiServer {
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
struct Inside {
    /// The Nodes of the Machines, and of etcd's members.
    nodes: Vec<Arc<Node>>,
    /// Their static Pods.
    pods: Vec<Arc<Pod>>,
    /// Only for a stacked etcd.
    etcd: Option<Result<Arc<Report>, Outage>>,
    /// The objects that `upgrade::wanted_reads` lists, when it lists any.
    stored: Option<Result<upgrade::Stored, Wait>>,
    /// By Machine, for those that `expiry::unread` lists and whose API server answered.
    expiries: BTreeMap<String, Timestamp>,
    /// By Machine, for those that `late_join::unrevoked` lists, unless the read failed: the token's Secret, if there is
    /// one to delete.
    tokens: BTreeMap<String, Option<ObjectMeta>>,
}

impl<K: Faced> Controller for ControlPlanes<K> {
    type Object = K;
    const NAME: &'static str = K::CONTROLLER;

    async fn reconcile(&self, view: &View, object: &Arc<K>) -> Result<Plan<K>, ReconcileError> {
        let observed = self.0.observe(view, K::for_planner(object), object.face()).await?;
        // Planning may generate RSA keys, which takes long enough to hold up every other task.
        let plan = tokio::task::spawn_blocking(move || plan::plan(&observed))
            .await
            .map_err(|error| ReconcileError::Failed(error.to_string()))?;
        Ok(crate::shared::restore::status_first(&**object, plan.map(|planned| object.as_planned(planned))))
    }

    fn conditions(control_plane: &mut K) -> &mut Conditions {
        control_plane.status_mut().0
    }

    fn cluster_name(control_plane: &K) -> Option<&str> {
        cluster_name(control_plane.meta())
    }
}

fn cluster_name(control_plane: &ObjectMeta) -> Option<&str> {
    let owner = control_plane.owner_of_kind(&Cluster::KIND);
    owner.map(|owner| owner.name.as_str()).or_else(|| control_plane.label(label::CLUSTER_NAME))
}
