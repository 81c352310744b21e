//! What one reconcile of a Cluster has read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::contract::{ControlPlane, ExternalLookup, InfraCluster};
use capstan_api::names::label;
use capstan_api::{
    Cluster, ClusterClass, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, ObjectMeta,
    Timestamp,
};
use capstan_extensions::HookState;
use capstan_runtime::{FieldConflict, Wait};
use capstan_workload::{CertificateExpiries, Outage};
use k8s_openapi::api::core::v1::Secret;

use crate::shared::restrictions::Restrictions;

pub(super) struct Observed {
    pub cluster: Arc<Cluster>,
    /// The ClusterClass is read only for its availability gates. An error is kept here and not returned, because an
    /// unreadable class must not block the rest of the reconcile, and especially not a deletion.
    pub class: Result<Option<Arc<ClusterClass>>, Wait>,
    /// This and `control_plane` are `None` if the Cluster has no such reference.
    pub infrastructure: Option<ExternalLookup<InfraCluster>>,
    pub control_plane: Option<ExternalLookup<ControlPlane>>,
    pub machines: Vec<Arc<Machine>>,
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub pools: Vec<Arc<MachinePool>>,
    /// This and `kubeconfig_signer` are read only if there is no control plane provider to manage the kubeconfig.
    pub kubeconfig: Option<Arc<Secret>>,
    /// The Secret of the cluster's CA.
    pub kubeconfig_signer: Option<Arc<Secret>>,
    /// The Secrets with the cluster's keys, if their owners could be deleted before the Cluster is.
    pub keys_at_risk: Vec<ObjectMeta>,
    /// Why the workload cluster cannot be reached. `None` if it can.
    pub outage: Option<Outage>,
    /// How long an outage may last before RemoteConnectionProbe turns False.
    pub grace_period: Duration,
    pub stall_timeout: Duration,
    pub restrictions: Restrictions,
    /// When each Node was created, by its name. `None` if there is no maximum age, or the Nodes cannot be read.
    pub node_creations: Option<HashMap<String, Timestamp>>,
    /// `None` until the cluster's Secrets have been read.
    pub certificate_expiries: Option<CertificateExpiries>,
    pub conflicts: Vec<FieldConflict>,
    /// A message, if a lifecycle hook blocks the Cluster's deletion.
    pub deletion_hook: Option<HookState>,
    /// When this process first reconciled a Cluster. Conflicts are kept in memory, so earlier ones are unknown.
    pub first_reconcile_at: Timestamp,
    pub now: Timestamp,
}

impl Observed {
    pub(super) fn control_plane_machines(&self) -> Vec<&Machine> {
        self.machines.iter().map(AsRef::as_ref).filter(|machine| is_control_plane(machine)).collect()
    }

    pub(super) fn worker_machines(&self) -> Vec<&Machine> {
        self.machines.iter().map(AsRef::as_ref).filter(|machine| !is_control_plane(machine)).collect()
    }

    /// The MachineSets that none of the Cluster's MachineDeployments controls.
    pub(super) fn standalone_sets(&self) -> impl Iterator<Item = &MachineSet> {
        let is_deployed = |set: &MachineSet| {
            let controller = set.metadata.controller().map(|owner| owner.uid.as_str());
            self.deployments.iter().any(|deployment| controller == Some(deployment.metadata.uid()))
        };
        self.sets.iter().map(AsRef::as_ref).filter(move |set| !is_deployed(set))
    }
}

fn is_control_plane(machine: &Machine) -> bool {
    machine.metadata.label(label::CONTROL_PLANE).is_some()
}
