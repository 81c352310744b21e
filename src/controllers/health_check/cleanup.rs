//! Removes health check conditions from the Machines that no active health check selects.
//!
//! A check that is deleted or paused is not reconciled, so it cannot do this itself, and a finalizer would not cover a
//! pause. This controller reconciles the Cluster instead, and needs no connection to the workload cluster.

use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt};
use capstan_runtime::{Plan, ReconcileError, View};

use super::machine_conditions;
use crate::shared::Controller;

pub(super) struct Cleanup;

impl Controller for Cleanup {
    type Object = Cluster;
    const NAME: &'static str = "machinehealthcheckcleanup";
    const IS_PRIMARY: bool = false;

    async fn reconcile(&self, view: &View, cluster: &Arc<Cluster>) -> Result<Plan<Cluster>, ReconcileError> {
        if cluster.metadata.is_deleting() {
            return Ok(Plan::new(&**cluster));
        }
        let in_cluster = Index::cluster(cluster.metadata.key());
        let machines = view.find_partial::<Machine>(in_cluster.clone()).await?.objects;
        // A check that cannot be decoded is left out of this list, and so counts as inactive.
        let checks = view.find_partial::<MachineHealthCheck>(in_cluster).await?.objects;
        Ok(plan(cluster, checks, &machines))
    }

    fn conditions(cluster: &mut Cluster) -> &mut Conditions {
        &mut cluster.status.conditions
    }

    fn cluster_name(cluster: &Cluster) -> Option<&str> {
        Some(cluster.metadata.name())
    }
}

fn plan(
    cluster: &Cluster,
    mut checks: Vec<Arc<MachineHealthCheck>>,
    machines: &[Arc<Machine>],
) -> Plan<Cluster> {
    let mut plan = Plan::new(cluster);
    plan.debounce_for(machines.len());
    checks.retain(|check| check.is_active());
    let unchecked =
        machines.iter().filter(|machine| !checks.iter().any(|check| check.selects(&machine.metadata)));
    for write in unchecked
        .filter_map(|machine| machine_conditions::remove_all(machine))
        .take(machine_conditions::MAX_MACHINES_PER_RECONCILE)
    {
        plan.add_write_chain([write]);
    }
    plan
}
