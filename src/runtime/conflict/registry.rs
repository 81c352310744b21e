//! The conflicts of all controllers in this process, by cluster.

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
/// A fight over a label can involve every Node of a cluster.
const MAX_SERIES_PER_CLUSTER: usize = 20;
const MAX_LINES: usize = 5;
/// How long a new process has to run into a fight again, before its predecessor's report is taken back.
const TIME_TO_REDISCOVER: SignedDuration = SignedDuration::from_secs(15);

/// A field that someone keeps reverting, or that has drifted. Its text is of bounded length, and has no values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FieldConflict {
    kind: String,
    name: String,
    field: String,
    manager: Option<String>,
    is_retried: bool,
    pub(crate) is_of_topology: bool,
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
            is_of_topology: false,
            is_drift: false,
        }
    }

    pub(crate) fn drift(kind: &str, name: &str, field: &str) -> Self {
        Self { is_of_topology: true, is_drift: true, ..Self::new(kind, name, field, None, false) }
    }

    /// Whether it is a topology that declares the field.
    pub fn is_of_topology(&self) -> bool {
        self.is_of_topology
    }

    /// Whether the difference is taken for a provider's doing, and so is not fought over.
    pub fn is_drift(&self) -> bool {
        self.is_drift
    }

    /// Until when a report stands by itself, if it is from before this process took over at `first_pass`.
    pub fn rediscovered_by(report: Option<&Condition>, first_pass: Timestamp) -> Option<Timestamp> {
        report.filter(|it| it.last_transition_time.0 < first_pass).map(|_| first_pass + TIME_TO_REDISCOVER)
    }

    /// The name of the object that has the field.
    pub fn object_name(&self) -> &str {
        &self.name
    }

    /// For a condition or an event. It has no times or counts, so it stays the same while the fights last.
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
                "{kind} {name}: {field} is not as declared, and is taken for its provider's doing"
            );
        }
        match manager {
            Some(manager) => write!(f, "{kind} {name}: field manager {manager:?} keeps reverting {field}")?,
            None => write!(f, "{kind} {name}: an unknown field manager keeps reverting {field}")?,
        }
        f.write_str(if *is_retried {
            ""
        } else {
            ". It is left as it is, since a retry could replace Machines"
        })
    }
}

fn bounded(text: &str, max_bytes: usize) -> String {
    let kept: &str = &text[..text.floor_char_boundary(max_bytes)];
    kept.replace(char::is_control, " ") + if kept.len() < text.len() { "…" } else { "" }
}

pub struct ConflictRegistry {
    /// By cluster, and then by posting. An object of no cluster is under the empty name.
    posted: Mutex<BTreeMap<Key, BTreeMap<u64, Vec<FieldConflict>>>>,
    /// Their topic is the cluster's key.
    pub subscribers: Arc<Subscribers>,
    measured: Once,
}

impl Default for ConflictRegistry {
    fn default() -> Self {
        Self { posted: Mutex::default(), subscribers: Arc::default(), measured: Once::new() }
    }
}

impl ConflictRegistry {
    /// Adds the conflicts to scrapes, once however many managers share the board.
    pub fn start_measuring(self: &Arc<Self>) {
        self.measured.call_once(|| METRICS.add_source(self));
    }

    pub fn post(self: &Arc<Self>, cluster: Key, conflicts: Vec<FieldConflict>) -> Registration {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        self.posted.lock().entry(cluster.clone()).or_default().insert(id, conflicts.clone());
        self.subscribers.wake(&cluster);
        Registration { conflict_registry: self.clone(), id, cluster, conflicts }
    }

    /// In order of kind, name and field.
    pub fn of(&self, cluster: &Key) -> Vec<FieldConflict> {
        let posted = self.posted.lock();
        let all: BTreeSet<&FieldConflict> =
            posted.get(cluster).into_iter().flat_map(BTreeMap::values).flatten().collect();
        all.into_iter().cloned().collect()
    }
}

impl Source for ConflictRegistry {
    fn measure(&self, scrape: &mut Scrape) {
        let samples =
            scrape.gauge("capstan_field_conflict", "1 for a field that another manager keeps reverting");
        let clusters: Vec<Key> = self.posted.lock().keys().cloned().collect();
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

/// Keeps the conflicts of one reconciled object on the board, until it is dropped.
pub struct Registration {
    conflict_registry: Arc<ConflictRegistry>,
    id: u64,
    cluster: Key,
    pub conflicts: Vec<FieldConflict>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut posted = self.conflict_registry.posted.lock();
        if posted.get_mut(&self.cluster).is_some_and(|all| all.remove(&self.id).is_some() && all.is_empty()) {
            posted.remove(&self.cluster);
        }
        drop(posted);
        self.conflict_registry.subscribers.wake(&self.cluster);
    }
}
