//! Records, by cluster, the fields that do not keep the value that Capstan applies. Conditions and metrics show them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use capstan_meta::conditions::Condition;
use capstan_meta::{Key, SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::subscriptions::Subscribers;
use crate::telemetry::{METRICS, Scrape, Source};

const MAX_FIELD_BYTES: usize = 200;
const MAX_MANAGER_BYTES: usize = 64;
/// A conflict over a label can involve every Node of a cluster.
const MAX_SERIES_PER_CLUSTER: usize = 20;
const MAX_LINES: usize = 5;
/// How long a new process has to detect a conflict again, before the previous process's report of it is removed.
const TIME_TO_REDISCOVER: SignedDuration = SignedDuration::from_secs(15);

/// A field that another field manager keeps reverting, or whose difference is assumed to be its provider's doing and is
/// accepted (drift). Its message is of bounded length, and never includes the field's value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldConflict {
    kind: String,
    name: String,
    field: String,
    /// The field manager that reverts the field, if it is known.
    manager: Option<String>,
    /// False if the field is never written again, because that could replace Machines.
    is_retried: bool,
    pub(crate) is_applied_by_topology: bool,
    is_drift: bool,
}

impl FieldConflict {
    pub fn new(kind: &str, name: &str, field: &str, manager: Option<&str>, is_retried: bool) -> Self {
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            field: bounded(field, MAX_FIELD_BYTES),
            manager: manager.map(|manager| bounded(manager, MAX_MANAGER_BYTES)),
            is_retried,
            is_applied_by_topology: false,
            is_drift: false,
        }
    }

    pub(crate) fn drift(kind: &str, name: &str, field: &str) -> Self {
        Self { is_applied_by_topology: true, is_drift: true, ..Self::new(kind, name, field, None, false) }
    }

    /// Whether the topology controller applies the field.
    pub fn is_applied_by_topology(&self) -> bool {
        self.is_applied_by_topology
    }

    /// Whether the difference is attributed to the object's provider, and so is accepted.
    pub fn is_drift(&self) -> bool {
        self.is_drift
    }

    /// Conflicts are tracked in memory, so a new process does not know them at first. If `condition` is older than this
    /// process's `first_reconcile`, this returns the time until which the report should be kept anyway.
    pub fn keep_condition_until(
        condition: Option<&Condition>,
        first_reconcile: Timestamp,
    ) -> Option<Timestamp> {
        condition
            .filter(|it| it.last_transition_time.0 < first_reconcile)
            .map(|_| first_reconcile + TIME_TO_REDISCOVER)
    }

    /// The name of the object that has the field.
    pub fn object_name(&self) -> &str {
        &self.name
    }

    /// For a condition or an event. It has no times or counts, so it stays the same while the conflicts last.
    pub fn summary(conflicts: &[Self]) -> String {
        let lines = conflicts.iter().take(MAX_LINES).map(|conflict| format!("* {conflict}"));
        let rest = (conflicts.len() > MAX_LINES).then(|| "* and others".to_owned());
        lines.chain(rest).collect::<Vec<String>>().join("\n")
    }
}

impl fmt::Display for FieldConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, field, manager, is_retried, is_drift, .. } = self;
        if *is_drift {
            return write!(
                f,
                "{kind} {name}: {field} is not as declared, and is assumed to be set by its provider"
            );
        }
        match manager {
            Some(manager) => write!(f, "{kind} {name}: field manager {manager:?} keeps reverting {field}")?,
            None => write!(f, "{kind} {name}: an unknown field manager keeps reverting {field}")?,
        }
        if !is_retried {
            f.write_str(". It is left as it is, since a retry could replace Machines")?;
        }
        Ok(())
    }
}

fn bounded(text: &str, max_bytes: usize) -> String {
    let kept: &str = &text[..text.floor_char_boundary(max_bytes)];
    kept.replace(char::is_control, " ") + if kept.len() < text.len() { "…" } else { "" }
}

pub struct ConflictRegistry {
    /// By cluster, and then by the ID of the [`Registration`]. An object that belongs to no cluster is under the empty
    /// name.
    by_cluster: Mutex<BTreeMap<Key, BTreeMap<u64, Vec<FieldConflict>>>>,
    /// These are notified, by the cluster's key, when that cluster's conflicts change.
    pub subscribers: Arc<Subscribers>,
    measured: Once,
}

impl Default for ConflictRegistry {
    fn default() -> Self {
        Self { by_cluster: Mutex::default(), subscribers: Arc::default(), measured: Once::new() }
    }
}

impl ConflictRegistry {
    /// Adds the conflicts to the metrics. Only the first call has an effect, since several groups of controllers may
    /// share the registry.
    pub fn start_measuring(self: &Arc<Self>) {
        self.measured.call_once(|| METRICS.add_source(self));
    }

    pub fn register(self: &Arc<Self>, cluster: Key, conflicts: Vec<FieldConflict>) -> Registration {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        self.by_cluster.lock().entry(cluster.clone()).or_default().insert(id, conflicts.clone());
        self.subscribers.notify(&cluster);
        Registration { conflict_registry: self.clone(), id, cluster, conflicts }
    }

    /// A cluster's conflicts, in order of kind, name and field.
    pub fn of(&self, cluster: &Key) -> Vec<FieldConflict> {
        let by_cluster = self.by_cluster.lock();
        let all: BTreeSet<&FieldConflict> =
            by_cluster.get(cluster).into_iter().flat_map(BTreeMap::values).flatten().collect();
        all.into_iter().cloned().collect()
    }
}

impl Source for ConflictRegistry {
    fn measure(&self, scrape: &mut Scrape) {
        let samples =
            scrape.gauge("capstan_field_conflict", "1 for a field that another manager keeps reverting");
        let clusters: Vec<Key> = self.by_cluster.lock().keys().cloned().collect();
        for cluster in clusters {
            let conflicts = self.of(&cluster);
            let contested = conflicts.iter().filter(|conflict| !conflict.is_drift);
            let series = contested.take(MAX_SERIES_PER_CLUSTER).map(|conflict| {
                [
                    ("cluster_namespace", cluster.namespace.as_str()),
                    ("cluster_name", &cluster.name),
                    ("kind", &conflict.kind),
                    ("name", &conflict.name),
                    ("field", &conflict.field),
                    ("manager", conflict.manager.as_deref().unwrap_or_default()),
                ]
            });
            series.collect::<BTreeSet<_>>().iter().for_each(|labels| samples.add(labels, 1));
        }
    }
}

/// Keeps the conflicts of one reconciled object in the registry, until this is dropped.
pub struct Registration {
    conflict_registry: Arc<ConflictRegistry>,
    id: u64,
    cluster: Key,
    pub conflicts: Vec<FieldConflict>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut by_cluster = self.conflict_registry.by_cluster.lock();
        if by_cluster
            .get_mut(&self.cluster)
            .is_some_and(|all| all.remove(&self.id).is_some() && all.is_empty())
        {
            by_cluster.remove(&self.cluster);
        }
        drop(by_cluster);
        self.conflict_registry.subscribers.notify(&self.cluster);
    }
}
