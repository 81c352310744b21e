//! What a planner returns. It is plain data, so planners are tested with no server.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use capstan_meta::{Kind, Timestamp};

use super::error::Outcome;
use crate::wait::{Wait, WaitingFor};
use crate::write::{Precondition, Write};

/// A Kubernetes Event about the reconciled object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    /// True if it announces a change of the status. It is then published as soon as the status is stored, even if another
    /// write has failed, because the next reconcile will no longer see a change.
    pub is_about_status: bool,
    /// True if it is published although the reconcile has changed nothing. The controller must space these out itself.
    pub is_reminder: bool,
    pub reason: &'static str,
    pub message: String,
    pub labels: BTreeMap<&'static str, String>,
    pub annotations: BTreeMap<&'static str, String>,
}

impl Event {
    pub fn normal(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), ..Self::default() }
    }

    pub fn warning(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(reason, message) }
    }
}

/// The runtime carries a plan out in this order:
///
/// 1. It adds new finalizers to `object`, so that nothing is created that could be orphaned.
/// 2. It checks `preconditions`. If one fails, steps 3 and 4 are skipped.
/// 3. It sends `chains`.
/// 4. It patches the rest of `object`'s metadata and its spec, if every write succeeded.
/// 5. It patches `object`'s status, even if a write failed. If step 4 changed the spec, the status is left to the next
///    reconcile, which follows at once. So it is written once, and for the right generation.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan<K> {
    /// The reconciled object as it should be. Only the difference is sent.
    pub object: K,
    /// What must hold for the whole plan. To protect one write, use [`Write::requiring`].
    pub preconditions: Vec<Precondition>,
    /// A chain's writes are sent in order, and the first that fails ends that chain. The other chains are still sent.
    pub chains: Vec<Vec<Write>>,
    /// Set this if the status reports the effect of the writes. It is then not written if one of them fails.
    pub status_depends_on_writes: bool,
    /// Set this if the status only reports progress, and is likely to change again in a moment. It may then be left to a
    /// later reconcile, for a short time. That never happens if a write fails, or if the plan has events.
    pub may_postpone_status: bool,
    /// Apart from reminders, these are published only if the reconcile changed something, so that a restart repeats none.
    pub events: Vec<Event>,
    pub outcome: Outcome,
    /// Use this for real deadlines, never to poll: a change to anything that was read triggers a reconcile by itself.
    pub requeue_at: Option<Timestamp>,
    /// The least time until the next reconcile, unless the object's own spec changes. See [`Self::debounce_for`].
    pub debounce: Duration,
}

impl<K: Clone> Plan<K> {
    /// A plan that changes nothing and is done.
    pub fn new(object: &K) -> Self {
        Self {
            object: object.clone(),
            preconditions: Vec::new(),
            chains: Vec::new(),
            status_depends_on_writes: false,
            may_postpone_status: false,
            events: Vec::new(),
            outcome: Outcome::Done,
            requeue_at: None,
            debounce: Duration::ZERO,
        }
    }

    /// The same plan, for another form of the object.
    pub fn map<T>(self, convert: impl FnOnce(K) -> T) -> Plan<T> {
        Plan {
            object: convert(self.object),
            preconditions: self.preconditions,
            chains: self.chains,
            status_depends_on_writes: self.status_depends_on_writes,
            may_postpone_status: self.may_postpone_status,
            events: self.events,
            outcome: self.outcome,
            requeue_at: self.requeue_at,
            debounce: self.debounce,
        }
    }

    /// Adds preconditions for the whole plan.
    pub fn require(&mut self, preconditions: impl IntoIterator<Item = Precondition>) {
        self.preconditions.extend(preconditions);
    }

    /// Adds a write to the latest chain. It takes an `Option`, since an edit that changes nothing is `None`.
    pub fn write(&mut self, write: impl Into<Option<Write>>) {
        self.write_all(write.into());
    }

    /// Adds writes to the latest chain.
    pub fn write_all(&mut self, writes: impl IntoIterator<Item = Write>) {
        match self.chains.last_mut() {
            Some(chain) => chain.extend(writes),
            None => self.add_write_chain(writes),
        }
    }

    /// Starts a new chain with these writes, unless there are none. They are sent even if an earlier write fails.
    pub fn add_write_chain(&mut self, writes: impl IntoIterator<Item = Write>) {
        let chain = Vec::from_iter(writes);
        if !chain.is_empty() {
            self.chains.push(chain);
        }
    }

    /// All writes, in the order in which they are sent.
    pub fn writes(&self) -> impl Iterator<Item = &Write> {
        self.chains.iter().flatten()
    }

    pub fn has_writes(&self) -> bool {
        !self.chains.is_empty()
    }

    /// A write changes the resource version that a second write to the object would need, so that has to wait.
    pub fn writes_to(&self, kind: &Kind, name: &str) -> bool {
        self.writes().any(|write| write.key.name == name && write.kind == *kind)
    }

    /// Drops the writes, with their preconditions.
    pub fn clear_writes(&mut self) {
        self.preconditions.clear();
        self.chains.clear();
    }

    /// If this is called more than once, the first reason is the one that is reported.
    pub fn wait(&mut self, reason: WaitingFor, message: impl fmt::Display) {
        if self.outcome == Outcome::Done {
            self.outcome = Outcome::Waiting(Wait::new(reason, message.to_string()));
        }
    }

    pub fn waiting_for(&self) -> Option<WaitingFor> {
        match &self.outcome {
            Outcome::Waiting(wait) => Some(wait.reason),
            Outcome::Done | Outcome::Failed(_) => None,
        }
    }

    /// If this is called more than once, the earliest deadline counts.
    pub fn requeue_at(&mut self, deadline: Timestamp) {
        self.requeue_at = Some(self.requeue_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    /// For a parent, which every change to one of its `children` triggers. A short delay lets one reconcile take in many
    /// changes. The delay has a cap, because it also makes the status late.
    pub fn debounce_for(&mut self, children: usize) {
        const PER_CHILD: Duration = Duration::from_millis(10);
        const MAX_CHILDREN: usize = 100;
        self.debounce = PER_CHILD * u32::try_from(children.min(MAX_CHILDREN)).unwrap_or_default();
    }

    pub fn normal_event(&mut self, reason: &'static str, message: impl Into<String>) {
        self.events.push(Event::normal(reason, message));
    }

    pub fn warning_event(&mut self, reason: &'static str, message: impl Into<String>) {
        self.events.push(Event::warning(reason, message));
    }

    /// A warning that a condition has changed in this plan's status.
    pub fn condition_warning(&mut self, reason: &'static str, message: impl Into<String>) {
        self.events.push(Event { is_about_status: true, ..Event::warning(reason, message) });
    }
}
