//! Why a reconcile cannot go on yet. Waiting is not a failure, and is not logged as one.

use std::time::Duration;

/// The names of these variants are metric labels that the docs show, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitingFor {
    Unpause,
    Owner,
    Cluster,
    Infrastructure,
    Bootstrap,
    ControlPlane,
    Machines,
    Node,
    Secret,
    Hook,
    /// For a Runtime Extension to answer, or to answer without an error.
    Extension,
    /// For Pods to leave a Node, or its volumes to detach.
    Drain,
    Deletion,
    WorkloadCluster,
    /// For etcd to be healthy enough for the next step.
    Etcd,
    /// The user has to correct the object.
    ValidSpec,
    /// A provider's CRD, a working watch, or an object that decodes.
    ReadableObject,
    /// For the management cluster to end an outage, or to stop throttling.
    ApiServer,
    /// The plan was made from something that has changed since.
    FreshCache,
    /// For the next attempt to write a field that another manager keeps reverting.
    FieldConflict,
    /// For a taken-over Cluster to pass its check, or be released.
    TakeOver,
    /// For the children of a restored parent.
    Restore,
    /// For a maintenance window, a budget or a wave to allow a change.
    Permission,
}

impl WaitingFor {
    /// Whether the reconcile has to read from the workload cluster to find out that the wait is over.
    pub(crate) fn is_inside_workload(self) -> bool {
        matches!(self, Self::WorkloadCluster | Self::Node | Self::Drain | Self::Etcd)
    }
}

/// A reason to wait, with a message for the user.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Wait {
    pub reason: WaitingFor,
    pub message: String,
    /// How long the API server has asked the client to wait.
    pub(crate) retry_after: Duration,
}

impl Wait {
    pub fn new(reason: WaitingFor, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), retry_after: Duration::ZERO }
    }
}
