//! The objects of one Cluster that the check reads.

use std::sync::Arc;

use capstan_api::{Cluster, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, Timestamp};

/// A Cluster with its objects of Cluster API's own kinds.
pub(super) struct ClusterObjects {
    pub cluster: Arc<Cluster>,
    pub deployments: Vec<Arc<MachineDeployment>>,
    pub sets: Vec<Arc<MachineSet>>,
    pub pools: Vec<Arc<MachinePool>>,
    pub machines: Vec<Arc<Machine>>,
    pub now: Timestamp,
}

impl ClusterObjects {
    /// The Machines that are not being deleted.
    pub(super) fn active_machines(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().map(AsRef::as_ref).filter(|machine: &&Machine| !machine.metadata.is_deleting())
    }
}
