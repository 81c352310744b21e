//! Reads the Machines and the other health checks that a check has to know.
//!
//! A topology has a check for each MachineDeployment. If each read the whole cluster, a change to one Machine would
//! trigger them all. So while its own Machines are well, such a check reads only its group.

use std::sync::Arc;

use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::names::label;
use capstan_api::{Cluster, Index, Key, Machine, MachineHealthCheck, MetaExt, caching};
use capstan_runtime::{View, Wait};

use super::backoff::OpenRemediations;
use super::outage::OutageRecord;

pub(super) struct Neighbours {
    pub machines: Vec<Arc<Machine>>,
    pub other_checks: Vec<Arc<MachineHealthCheck>>,
}

impl Neighbours {
    pub(super) async fn of_cluster(view: &View, check: &MachineHealthCheck) -> Result<Self, Wait> {
        let in_cluster = || Index::cluster(cluster_of(check));
        Self::read(view, check, in_cluster(), vec![in_cluster()]).await
    }

    /// `None` if the check is not for one group, or if it may have to look at Machines outside that. It does for an
    /// outage, for a remediation, and for a Machine that has left the group.
    pub(super) async fn of_group(
        view: &View,
        check: &MachineHealthCheck,
        cluster: Option<&Cluster>,
    ) -> Result<Option<Self>, Wait> {
        let Some(group) = check.spec.selector.match_labels.get(label::TOPOLOGY_DEPLOYMENT) else {
            return Ok(None);
        };
        if group.is_empty()
            || cluster.and_then(OutageRecord::of).is_some()
            || OpenRemediations::of(check).owners().next().is_some()
        {
            return Ok(None);
        }
        let key = cluster_of(check);
        let (own, of_no_group) =
            (caching::of_topology_group(&key, group), caching::of_topology_group(&key, ""));
        let found = Self::read(view, check, own.clone(), vec![own, of_no_group]).await?;
        if found.machines.iter().any(|machine| machine.status.conditions.is_false(HEALTH_CHECK_SUCCEEDED)) {
            return Ok(None);
        }
        for name in &check.status.targets {
            let is_in_group = found.machines.binary_search_by(|it| it.metadata.name().cmp(name)).is_ok();
            if !is_in_group && !matches!(view.get::<Machine>(&key.sibling(name)).await, Ok(None)) {
                return Ok(None);
            }
        }
        Ok(Some(found))
    }

    async fn read(
        view: &View,
        check: &MachineHealthCheck,
        machines: Index,
        checks: Vec<Index>,
    ) -> Result<Self, Wait> {
        let mut other_checks = Vec::new();
        for index in checks {
            other_checks.extend(view.find_partial::<MachineHealthCheck>(index).await?.objects);
        }
        other_checks.retain(|other| other.metadata.name != check.metadata.name && other.is_active());
        let machines = view.find_partial(machines).await?.requiring(|machine| check.selects(machine))?;
        Ok(Self { machines, other_checks })
    }
}

fn cluster_of(check: &MachineHealthCheck) -> Key {
    check.metadata.key().sibling(&check.spec.cluster_name)
}
