//! The findings. Their JSON form is `-o json`.

use std::collections::BTreeSet;

use capstan_api::{Key, Kind};
use serde::Serialize;
use serde_json::Value;

use super::diff::{self, Field};

#[derive(Serialize)]
pub(super) struct Report {
    /// The objects of the files that would change.
    pub changes: Vec<Change>,
    pub clusters: Vec<Forecast>,
    pub totals: Totals,
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Forecast {
    pub namespace: String,
    pub name: String,
    /// What its topology would change.
    pub changes: Vec<Change>,
    pub rollouts: Vec<Rollout>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Clone, Serialize)]
pub(super) struct Change {
    pub action: Action,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// The template that is deleted once no Machine is to be made from it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Action {
    Create,
    Update,
    Replace,
    Delete,
}

#[derive(Serialize)]
pub(super) struct Rollout {
    pub kind: String,
    pub name: String,
    pub fate: Fate,
    pub count: usize,
    /// Empty where the choice is made later, or a pool has none.
    pub machines: Vec<String>,
    pub reasons: BTreeSet<String>,
    /// For an upgrade in several steps, each of which replaces the Machines.
    pub versions: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Fate {
    Replaced,
    Deleted,
    /// They would go, but a pause, a hold or the strategy OnDelete keeps them.
    Outdated,
    UpToProvider,
}

/// The counts of Machines are `None` if any Cluster's forecast has failed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Totals {
    pub clusters: usize,
    pub replaced: Option<usize>,
    pub deleted: Option<usize>,
    pub outdated: Option<usize>,
    pub up_to_provider: Option<usize>,
    pub errors: usize,
}

impl Report {
    pub(super) fn new(changes: Vec<Change>, mut clusters: Vec<Forecast>, warnings: Vec<String>) -> Self {
        clusters.retain(|it| {
            !(it.changes.is_empty() && it.rollouts.is_empty() && it.notes.is_empty() && it.error.is_none())
        });
        let rollouts = || clusters.iter().flat_map(|cluster| &cluster.rollouts);
        let errors = clusters.iter().filter(|cluster| cluster.error.is_some()).count();
        let count = |fate: Fate| {
            (errors == 0)
                .then(|| rollouts().filter(|rollout| rollout.fate == fate).map(|rollout| rollout.count).sum())
        };
        let totals = Totals {
            clusters: clusters.len(),
            replaced: count(Fate::Replaced),
            deleted: count(Fate::Deleted),
            outdated: count(Fate::Outdated),
            up_to_provider: count(Fate::UpToProvider),
            errors,
        };
        Self { changes, clusters, totals, warnings }
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }
}

impl Change {
    pub(super) fn new(action: Action, kind: &Kind, key: &Key) -> Self {
        let Key { namespace, name } = key.clone();
        Self { action, kind: kind.name.to_string(), namespace, name, replaces: None, fields: Vec::new() }
    }

    /// `None` if nothing differs.
    pub(super) fn update(kind: &Kind, key: &Key, before: &Value, after: &Value) -> Option<Self> {
        let fields = diff::between(before, after);
        (!fields.is_empty()).then(|| Self { fields, ..Self::new(Action::Update, kind, key) })
    }
}

impl Rollout {
    pub(super) fn new(
        kind: &str,
        name: &str,
        fate: Fate,
        machines: Vec<String>,
        reasons: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        let reasons = reasons.into_iter().map(|reason| reason.to_string()).collect();
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            fate,
            count: machines.len(),
            machines,
            reasons,
            versions: Vec::new(),
        }
    }

    pub(super) fn through(self, versions: &[String]) -> Self {
        let is_chain = versions.len() > 1 && self.reasons.iter().any(|reason| reason.ends_with("version"));
        Self { versions: if is_chain { versions.to_vec() } else { Vec::new() }, ..self }
    }
}
