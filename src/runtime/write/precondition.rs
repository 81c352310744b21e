//! What must be true just before a write is sent.
//!
//! The cache can lag behind the API server, so an object that it lacks may still exist. A planner that acts on
//! something being gone, as when it removes a finalizer, has the server confirm that first.

use std::fmt;

use capstan_meta::{Key, Kind, MetaExt, Resource};

use super::action::{Action, AnyAction};
use super::error::WriteError;
use crate::cache::Cache;

#[derive(Clone, PartialEq)]
pub enum Precondition {
    /// The object does not exist.
    Absent { kind: Kind, key: Key, is_for_workload: bool },
    /// The object is still at this resource version.
    Unchanged { kind: Kind, key: Key, version: String },
    /// No object of the namespace has this label value, except those whose UID is in `besides`.
    NoneLabelled { kind: Kind, namespace: String, label: &'static str, value: String, besides: Vec<String> },
    /// A check outside the Kubernetes API succeeds, such as that etcd is still as it was reported. It must change nothing.
    External(AnyAction),
}

impl Precondition {
    pub fn absent(kind: &Kind, key: Key) -> Self {
        Self::Absent { kind: kind.clone(), key, is_for_workload: false }
    }

    /// [`Self::absent`], for the workload cluster that the reconcile has connected to.
    pub fn absent_in_workload(kind: &Kind, key: Key) -> Self {
        Self::Absent { kind: kind.clone(), key, is_for_workload: true }
    }

    /// For a write to one object that rests on what another object says.
    pub fn unchanged<K: Resource>(live: &K) -> Self {
        let version = live.meta().resource_version.clone().unwrap_or_default();
        Self::Unchanged { kind: K::KIND, key: live.meta().key(), version }
    }

    pub fn none_labelled(kind: &Kind, namespace: &str, label: &'static str, value: &str) -> Self {
        Self::none_labelled_besides(kind, namespace, label, value, Vec::new())
    }

    /// `besides` has the UIDs of the objects that the planner has seen and taken into account.
    pub fn none_labelled_besides(
        kind: &Kind,
        namespace: &str,
        label: &'static str,
        value: &str,
        besides: Vec<String>,
    ) -> Self {
        Self::NoneLabelled {
            kind: kind.clone(),
            namespace: namespace.to_owned(),
            label,
            value: value.to_owned(),
            besides,
        }
    }

    pub fn external(action: impl Action) -> Self {
        Self::External(AnyAction::new(action))
    }

    pub(crate) fn is_for_workload(&self) -> bool {
        matches!(self, Self::Absent { is_for_workload: true, .. })
    }

    /// Asks the API server. If the precondition does not hold, the error is [`WriteError::Stale`].
    pub async fn check(&self, cache: &Cache) -> Result<(), WriteError> {
        let problem = match self {
            Self::Absent { kind, key, .. } => match cache.refresh(kind, key).await? {
                None => return Ok(()),
                Some(_) => "it exists".to_owned(),
            },
            Self::Unchanged { kind, key, version } => match cache.refresh(kind, key).await? {
                Some((header, _)) if header.resource_version == *version => return Ok(()),
                _ => "it has changed".to_owned(),
            },
            Self::NoneLabelled { kind, namespace, label, value, besides } => {
                let uids =
                    cache.batched_lists().labelled(cache.client(), kind, namespace, label, value).await?;
                match uids.iter().filter(|uid| !besides.contains(uid)).count() {
                    0 => return Ok(()),
                    count => format!("{count} exist"),
                }
            }
            // A reconcile runs this kind with its executor, and never passes it here.
            Self::External(_) => "only a reconcile can check it".to_owned(),
        };
        Err(WriteError::Stale(problem))
    }
}

impl fmt::Display for Precondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent { kind, key, .. } => write!(f, "confirm-absent {} {}", kind.name, key.name),
            Self::Unchanged { kind, key, .. } => write!(f, "confirm-unchanged {} {}", kind.name, key.name),
            Self::NoneLabelled { kind, .. } => write!(f, "confirm-none {}", kind.name),
            Self::External(action) => f.write_str(action.verb()),
        }
    }
}

impl fmt::Debug for Precondition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
