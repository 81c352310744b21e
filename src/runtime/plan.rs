//! What a planner returns. It is plain data, so planners are tested with no server.

use std::fmt;
use std::time::Duration;

use super::server::ApiError;
use super::write::Write;
use crate::api::Timestamp;

/// How a pass ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Nothing is wrong with the manager. The event that ends the wait starts the next pass.
    Waiting(Hold),
    /// Logged as an error, and retried with back-off.
    Failed(String),
}

/// A fixed set, since these are metric labels.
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
    /// For the next try at a field that another manager keeps reverting.
    FieldConflict,
    /// For an inherited Cluster to pass its check, or be released.
    TakeOver,
    /// For the children of a restored parent.
    Restore,
}

impl WaitingFor {
    /// Whether only a look into the workload cluster can end the wait.
    pub(super) fn is_inside_workload(self) -> bool {
        matches!(self, Self::WorkloadCluster | Self::Node | Self::Drain | Self::Etcd)
    }
}

/// A reason to wait. Returned as an error, it ends the pass as waiting, not as failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Hold {
    pub reason: WaitingFor,
    pub message: String,
}

impl Hold {
    pub fn new(reason: WaitingFor, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

impl From<anyhow::Error> for Outcome {
    fn from(error: anyhow::Error) -> Self {
        match error.downcast_ref::<Hold>() {
            Some(hold) => Self::Waiting(Hold::new(hold.reason, format!("{error:#}"))),
            None if error.downcast_ref().and_then(ApiError::code) == Some(429) => {
                Self::Waiting(Hold::new(WaitingFor::ApiServer, format!("{error:#}")))
            }
            None if error.downcast_ref().is_some_and(ApiError::is_namespace_terminating) => {
                Self::Waiting(Hold::new(WaitingFor::Deletion, format!("{error:#}")))
            }
            None => Self::Failed(format!("{error:#}")),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub note: String,
}

/// The runtime carries a plan out in this order:
///
/// 1. new finalizers on `object`, so that nothing is made that could be orphaned;
/// 2. `writes`, stopping at the first that fails, but see [`Self::write_apart`];
/// 3. the rest of `object`'s metadata and spec, only if all writes succeeded;
/// 4. `object`'s status, even if one did not. After a change to the spec it is left to the next pass, which
///    follows at once, so that it is written once and for the right generation.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan<K> {
    /// The reconciled object as it should be. Only the difference is sent.
    pub object: K,
    pub writes: Vec<Write>,
    /// Set this when the status reports the effect of `writes`. It is then withheld if one fails.
    pub status_presumes_writes: bool,
    /// Published only if the pass changed something, so that a restart repeats none.
    pub events: Vec<Event>,
    pub outcome: Outcome,
    /// A real deadline. Never a poll: changes to what was read start a pass by themselves.
    pub wake_at: Option<Timestamp>,
    /// The least time until the next pass, unless the object's own spec changes. See [`Self::sums_up`].
    pub rest: Duration,
}

impl<K: Clone> Plan<K> {
    /// A plan that changes nothing and is done.
    pub fn new(object: &K) -> Self {
        Self {
            object: object.clone(),
            writes: Vec::new(),
            status_presumes_writes: false,
            events: Vec::new(),
            outcome: Outcome::Done,
            wake_at: None,
            rest: Duration::ZERO,
        }
    }

    /// The same plan, for another form of the object.
    pub fn map<T>(self, convert: impl FnOnce(K) -> T) -> Plan<T> {
        let Self { object, writes, status_presumes_writes, events, outcome, wake_at, rest } = self;
        Plan { object: convert(object), writes, status_presumes_writes, events, outcome, wake_at, rest }
    }

    /// Adds writes. The constructors that compare give `None` when there is nothing to change.
    pub fn write(&mut self, write: impl Into<Option<Write>>) {
        self.writes.extend(write.into());
    }

    /// Adds a chain of writes that is tried even if an earlier one fails. The pass still counts as failed.
    pub fn write_apart(&mut self, chain: impl IntoIterator<Item = Write>) {
        let chain = chain.into_iter().enumerate();
        self.writes.extend(chain.map(|(position, write)| Write { starts_chain: position == 0, ..write }));
    }

    /// The first reason given is the one reported.
    pub fn wait(&mut self, reason: WaitingFor, message: impl fmt::Display) {
        if self.outcome == Outcome::Done {
            self.outcome = Outcome::Waiting(Hold::new(reason, message.to_string()));
        }
    }

    pub fn waiting_for(&self) -> Option<WaitingFor> {
        match &self.outcome {
            Outcome::Waiting(hold) => Some(hold.reason),
            _ => None,
        }
    }

    /// The earliest deadline wins.
    pub fn wake_by(&mut self, deadline: Timestamp) {
        self.wake_at = Some(self.wake_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// For an object that a change to any of `sources` others wakes, as its Machines wake a parent. It then takes in
    /// many changes with one pass. The rest has a cap, since it makes the status late.
    pub fn sums_up(&mut self, sources: usize) {
        const PER_SOURCE: Duration = Duration::from_millis(10);
        const MAX_SOURCES: usize = 100;
        self.rest = PER_SOURCE * u32::try_from(sources.min(MAX_SOURCES)).unwrap_or_default();
    }

    pub fn note(&mut self, reason: &'static str, note: impl Into<String>) {
        self.events.push(Event { is_warning: false, reason, note: note.into() });
    }

    pub fn warn(&mut self, reason: &'static str, note: impl Into<String>) {
        self.events.push(Event { is_warning: true, reason, note: note.into() });
    }
}
