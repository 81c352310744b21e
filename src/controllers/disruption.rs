//! The one gate for deleting a Machine. The runtime refuses a deletion that has not come through here.

use crate::api::{Cluster, Machine, ObjectMeta, Resource};
use crate::runtime::{Hold, WaitingFor, Write};
use crate::telemetry::METRICS;

/// A fixed set, since these are metric labels and the reasons of events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    ScaleDown,
    Rollout,
    Remediation,
    /// The Machine's Cluster, control plane, deployment, set or pool is being deleted.
    OwnerDeleted,
    /// A pool's provider has removed the host already.
    HostGone,
}

impl Reason {
    fn as_str(self) -> &'static str {
        match self {
            Self::ScaleDown => "ScaleDown",
            Self::Rollout => "Rollout",
            Self::Remediation => "Remediation",
            Self::OwnerDeleted => Write::OWNER_DELETED,
            Self::HostGone => "HostGone",
        }
    }
}

/// Starts a controller's counters at zero, so that `rate` sees its first deletion.
pub fn announce(controller: &str, reasons: &[Reason]) {
    reasons.iter().for_each(|reason| METRICS.count_disruptions(controller, reason.as_str(), 0));
}

/// In a Cluster that is held, a Machine is deleted only with its owner, and none is made for a rollout.
pub fn check_hold(cluster: Option<&Cluster>) -> Result<(), Hold> {
    match cluster.is_some_and(Cluster::is_held) {
        true => Err(Hold::new(WaitingFor::TakeOver, "The Cluster is held: see its condition TakeOverHeld")),
        false => Ok(()),
    }
}

/// Deletes the Machine only as it was read, since the choice rests on its owner, marks and health. Once the server has
/// accepted that, the reason goes into an event on the reconciled object and into a metric.
///
/// `None` if it is being deleted already.
pub fn delete_machine(machine: &ObjectMeta, reason: Reason) -> Option<Write> {
    let write = Write::delete_unchanged(&Machine::KIND, machine)?;
    Some(Write { disruption: Some(reason.as_str()), ..write })
}
