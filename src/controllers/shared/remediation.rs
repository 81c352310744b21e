//! Whether enough is known of a cluster to destroy one of its Machines for ill health.
//!
//! A mark can outlast what it was based on, so owners ask too, and not only the health check that sets it.

use std::time::Duration;

use capstan_api::names::condition;
use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt, Timestamp};
use capstan_runtime::{Plan, View, Wait, WaitingFor, parse_duration};
use capstan_workload::{Connection, WorkloadClusters};

use super::machine_summary;
use crate::health_check;

#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Remediate nothing while a cluster cannot be read, or just after it comes back.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_needs_connection: bool,
    /// How long Nodes get to report in after a reconnect, or a start of the manager.
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    remediation_settle_time: Duration,
}

#[derive(Clone)]
pub struct RemediationGuard {
    pub workloads: WorkloadClusters,
    pub options: Options,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemediationReadiness {
    Given,
    Unreachable,
    /// Nodes have until then to report in.
    From(Timestamp),
    /// A Machine has a mark that no health check is keeping up to date. It is about to be confirmed or removed.
    Unchecked,
}

impl RemediationGuard {
    pub fn remediation_readiness(&self, view: &View, cluster: Option<&Cluster>) -> RemediationReadiness {
        match cluster.filter(|cluster| is_initialized(cluster)) {
            Some(cluster) => self.over(self.workloads.connect(view, cluster).ok().as_ref(), view.now()),
            None => RemediationReadiness::Given,
        }
    }

    /// For a cluster that is initialized.
    pub fn over(&self, connection: Option<&Connection>, now: Timestamp) -> RemediationReadiness {
        match connection.map(|connection| later(connection.since(), self.options.remediation_settle_time)) {
            _ if !self.options.remediation_needs_connection => RemediationReadiness::Given,
            Some(end) if now < end => RemediationReadiness::From(end),
            Some(_) => RemediationReadiness::Given,
            None => RemediationReadiness::Unreachable,
        }
    }
}

impl RemediationReadiness {
    /// Withholds the clearance while one of an owner's Machines has a mark that may be out of date.
    pub async fn for_marks(self, view: &View, mut machines: Vec<&Machine>) -> Result<Self, Wait> {
        machines
            .retain(|machine| machine_summary::needs_remediation(machine) && !machine.metadata.is_deleting());
        let Some(first) = machines.first() else { return Ok(self) };
        let cluster = first.metadata.key().sibling(&first.spec.cluster_name);
        let checks = view.find_partial::<MachineHealthCheck>(Index::cluster(cluster)).await?.objects;
        let is_checked =
            |machine: &&Machine| checks.iter().any(|check| health_check::is_checking(check, machine));
        Ok(if machines.iter().all(is_checked) { self } else { Self::Unchecked })
    }

    pub fn check<K: Clone>(self, plan: &mut Plan<K>) -> Result<(), Wait> {
        let message = match self {
            Self::Given => return Ok(()),
            Self::Unchecked => {
                let message = "Nothing is remediated until a working MachineHealthCheck confirms every mark";
                return Err(Wait::new(WaitingFor::Machines, message));
            }
            Self::Unreachable => "Nothing is remediated while the cluster cannot be reached",
            Self::From(end) => {
                plan.requeue_at(end);
                "The connection to the cluster is new, so its Nodes get time to report in"
            }
        };
        Err(Wait::new(WaitingFor::WorkloadCluster, message))
    }
}

pub fn is_initialized(cluster: &Cluster) -> bool {
    cluster.status.initialization.control_plane_initialized == Some(true)
        || cluster.status.conditions.is_true(condition::CONTROL_PLANE_INITIALIZED)
}

/// Times come from users' objects, so a sum that is out of range means never.
pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
