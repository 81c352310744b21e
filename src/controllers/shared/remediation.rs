//! Decides whether enough is known about a workload cluster to remediate its unhealthy Machines.
//!
//! A MachineHealthCheck marks a Machine for remediation with conditions, which can stay after their cause has gone. So
//! the Machine's owner asks too before it deletes the Machine, and not only the health check before it marks it.

use std::time::Duration;

use capstan_api::names::condition;
use capstan_api::{Cluster, Index, Machine, MachineHealthCheck, MetaExt, Timestamp};
use capstan_runtime::{Plan, View, Wait, WaitingFor, parse_duration};
use capstan_workload::{Connection, WorkloadClusters};

use super::{etcd_restore, machine_summary};

#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Remediate nothing while a cluster cannot be read, or just after it comes back. If this is off, owners also
    /// delete Machines that are already marked during an outage, and there is no settle time.
    #[arg(long, num_args = 0..=1, require_equals = true, default_value = "true", default_missing_value = "true")]
    #[arg(action = clap::ArgAction::Set, value_name = "BOOL")]
    remediation_needs_connection: bool,
    /// How long Nodes get to report in after a reconnect, or a start of the manager.
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "DURATION")]
    remediation_settle_time: Duration,
}

/// Works out [`RemediationReadiness`] from the connections to the workload clusters.
#[derive(Clone)]
pub struct RemediationGuard {
    pub workloads: WorkloadClusters,
    pub options: Options,
}

/// Whether a cluster's Machines may be remediated now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemediationReadiness {
    Ready,
    /// There is no connection to the workload cluster, so the state of its Nodes is unknown.
    Unreachable,
    /// The connection is new, and the Nodes have until this time to report their status.
    SettlingUntil(Timestamp),
    /// A Machine is marked for remediation, but no working MachineHealthCheck keeps that mark up to date. The mark is
    /// about to be confirmed or removed.
    Unchecked,
    /// The cluster is being restored from a snapshot, in which its Nodes are as they were then.
    Restoring,
}

impl RemediationGuard {
    /// A cluster whose control plane is not initialized yet cannot have a connection, so none is required.
    pub fn readiness(&self, view: &View, cluster: Option<&Cluster>) -> RemediationReadiness {
        match cluster.filter(|cluster| is_initialized(cluster)) {
            Some(cluster) => {
                self.readiness_for_connection(self.workloads.connect(view, cluster).ok().as_ref(), view.now())
            }
            None => RemediationReadiness::Ready,
        }
    }

    /// For a caller that already has the connection, or has failed to get it. The cluster must be initialized.
    pub fn readiness_for_connection(
        &self,
        connection: Option<&Connection>,
        now: Timestamp,
    ) -> RemediationReadiness {
        if !self.options.remediation_needs_connection {
            return RemediationReadiness::Ready;
        }
        let Some(connection) = connection else { return RemediationReadiness::Unreachable };
        let settled_at = later(connection.since(), self.options.remediation_settle_time);
        if now < settled_at {
            RemediationReadiness::SettlingUntil(settled_at)
        } else {
            RemediationReadiness::Ready
        }
    }
}

impl RemediationReadiness {
    /// Returns [`Self::Unchecked`] if one of `machines` needs remediation and no working MachineHealthCheck covers it,
    /// and [`Self::Restoring`] if it has to wait for a restore. Otherwise returns `self`.
    pub async fn require_health_checks(self, view: &View, mut machines: Vec<&Machine>) -> Result<Self, Wait> {
        machines
            .retain(|machine| machine_summary::needs_remediation(machine) && !machine.metadata.is_deleting());
        let Some(first) = machines.first() else { return Ok(self) };
        let cluster = first.metadata.key().sibling(&first.spec.cluster_name);
        if etcd_restore::is_under_way(view, &cluster).await? {
            return Ok(Self::Restoring);
        }
        let checks = view.find_partial::<MachineHealthCheck>(Index::cluster(cluster)).await?.objects;
        let is_checked = |machine: &&Machine| checks.iter().any(|check| check.is_checking(machine));
        Ok(if machines.iter().all(is_checked) { self } else { Self::Unchecked })
    }

    /// Fails unless remediation may go ahead. If the wait has a known end, this requeues the plan for that time.
    pub fn check<K: Clone>(self, plan: &mut Plan<K>) -> Result<(), Wait> {
        let message = match self {
            Self::Ready => return Ok(()),
            Self::Unchecked => {
                let message = "Nothing is remediated until a working MachineHealthCheck confirms every unhealthy Machine";
                return Err(Wait::new(WaitingFor::Machines, message));
            }
            Self::Restoring => "Nothing is remediated while an EtcdRestore is under way",
            Self::Unreachable => "Nothing is remediated while the cluster cannot be reached",
            Self::SettlingUntil(end) => {
                plan.requeue_at(end);
                "The connection to the cluster is new, so its Nodes get time to report in"
            }
        };
        Err(Wait::new(WaitingFor::WorkloadCluster, message))
    }
}

/// Whether the cluster's control plane has been initialized.
pub fn is_initialized(cluster: &Cluster) -> bool {
    cluster.status.initialization.control_plane_initialized == Some(true)
        || cluster.status.conditions.is_true(condition::CONTROL_PLANE_INITIALIZED)
}

/// Adds a duration to a time. Both may come from users' objects, so a sum that is out of range is taken to mean never.
pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}
