//! The current and the desired state of a Cluster's topology.

use std::sync::Arc;

use capstan_api::contract::{ExternalObject, WholeObject};
use capstan_api::topology::Topology;
use capstan_api::{
    Cluster, Kind, MachineDeployment, MachineHealthCheck, MachinePool, MachineSet, MetaExt, ObjectMeta,
    ObjectRef, Resource, Timestamp,
};
use capstan_extensions::Extensions;
use capstan_runtime::{View, Write};
use capstan_topology::upgrade::UpgradePlan;
use capstan_topology::{DesiredObject, ExistingUnit, MissingLists, UnitRole};

use super::error::TopologyError;
use super::hooks::Lifecycle;
use super::scaling::Resize;
use crate::shared::restrictions::Restrictions;

/// How far ahead the desired state is computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookahead {
    /// No desired state is computed. This is for a Cluster whose topology must not change.
    CurrentOnly,
    /// The state that the next reconcile would apply. During an upgrade, this is only the next step.
    NextStep,
    /// The state once every window has opened, every wave has passed, and every upgrade that is not deferred has finished.
    FinalState,
}

/// What the desired state is computed from, apart from the class.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    pub view: &'a View,
    pub extensions: &'a Extensions,
    pub cluster: &'a Cluster,
    pub current: &'a CurrentState,
    pub restrictions: &'a Restrictions,
    pub lookahead: Lookahead,
    pub missing_lists: MissingLists,
}

pub struct Observed {
    pub cluster: Arc<Cluster>,
    pub(super) current: CurrentState,
    /// `None` if the Cluster is being deleted, has no topology, or was observed with [`Lookahead::CurrentOnly`].
    pub desired_state: Option<Result<DesiredState, TopologyError>>,
    pub(super) lifecycle: Lifecycle,
    /// Empty unless rollouts are waiting, a revision is missing, or a Runtime Extension is failing or slow.
    pub(super) resizes: Vec<Resize>,
    /// When a maintenance window next opens or closes.
    pub(super) window_changes_at: Option<Timestamp>,
    pub(super) now: Timestamp,
}

/// The Cluster's existing objects of Cluster API's own kinds, whether or not the topology owns them.
pub(super) struct CurrentState {
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub pools: Vec<Arc<MachinePool>>,
    pub health_checks: Vec<Arc<MachineHealthCheck>>,
}

impl CurrentState {
    /// Whether there is a MachineDeployment or a MachinePool with this object's kind and name.
    pub(super) fn has_group(&self, desired: &DesiredObject) -> bool {
        let deployments = self.deployments.iter().map(|it| (MachineDeployment::KIND, it.metadata.name()));
        let pools = self.pools.iter().map(|it| (MachinePool::KIND, it.metadata.name()));
        deployments.chain(pools).any(|(kind, name)| kind == desired.kind && name == desired.name())
    }
}

/// One unit of the topology, with the objects that exist for it now.
pub(super) struct CurrentUnit<'a> {
    pub role: UnitRole<'a>,
    pub existing: ExistingUnit,
}

pub struct DesiredState {
    /// The Cluster's `spec.topology`, with the defaults of its variables filled in.
    pub topology: Topology,
    pub infrastructure_ref: ObjectRef,
    pub control_plane_ref: ObjectRef,
    /// Each chain is written in order, and independently of the others. A chain is either a MachineHealthCheck alone,
    /// or a unit's main object preceded by the objects that it refers to.
    pub chains: Vec<Vec<Change>>,
    /// The objects to delete: the topology created them, and no longer needs them.
    pub surplus: Vec<(Kind, ObjectMeta)>,
    pub upgrade_plan: UpgradePlan,
    /// `None` if the topology is built from the class itself.
    pub(super) admitted: Option<Admitted>,
}

/// How a topology stands with its RolloutPlan.
pub(super) struct Admitted {
    /// The message with which TopologyReconciled names the admission.
    pub built_from: String,
    /// Whether the class, the declared version or the variables are newer than the admission.
    pub is_waiting: bool,
    pub is_version_waiting: bool,
    /// When an edit of the variables will apply.
    pub settles_at: Option<Timestamp>,
    /// This must succeed before anything is built. Otherwise the next change that waits would bring back older variables.
    pub record_update: Option<Write>,
}

/// An object as the topology declares it, together with the object as it is now. The two may be equal.
pub struct Change {
    pub desired: DesiredObject,
    /// `None` if the object does not exist.
    pub live: Option<ExternalObject<WholeObject>>,
    /// For a new template, the name of the template that it replaces.
    pub replaces: Option<String>,
}
