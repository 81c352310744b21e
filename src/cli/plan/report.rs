//! The report of `capstan plan`. `-o json` prints these types, so their field names are a public interface.

use std::collections::BTreeSet;

use capstan_api::{Key, Kind};
use serde::Serialize;
use serde_json::Value;

use super::diff::{self, Field};
use crate::cli::text::counted;

#[derive(Serialize)]
pub(super) struct Report {
    /// The objects of the files that would change.
    pub changes: Vec<Change>,
    pub clusters: Vec<Forecast>,
    pub totals: Totals,
    pub warnings: Vec<String>,
    #[serde(skip)]
    pub max_replaced: Option<usize>,
}

/// What the apply would cause in one Cluster.
#[derive(Default, Serialize)]
pub(super) struct Forecast {
    pub namespace: String,
    pub name: String,
    /// The changes that the topology controller would make.
    pub changes: Vec<Change>,
    pub rollouts: Vec<Rollout>,
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The kinds and paths into which a patch renders `<no value>`. The report has them as warnings.
    #[serde(skip)]
    pub fields_with_no_value: BTreeSet<String>,
}

#[derive(Clone, Serialize)]
pub(super) struct Change {
    pub action: Action,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// The name of the template that this one replaces. The old template is deleted once no Machine is to be created
    /// from it.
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

/// What would happen to the Machines of one control plane, MachineDeployment, MachineSet or MachinePool.
#[derive(Serialize)]
pub(super) struct Rollout {
    pub kind: String,
    pub name: String,
    #[serde(rename = "fate")]
    pub effect: Effect,
    pub count: usize,
    /// The Machines' names. Empty if the controller chooses them later, or if a MachinePool has no Machine objects.
    pub machines: Vec<String>,
    pub reasons: BTreeSet<String>,
    /// The versions of an upgrade in several steps, each of which replaces the Machines. Otherwise empty.
    pub versions: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Effect {
    Replaced,
    /// A Runtime Extension would change the running hosts.
    UpdatedInPlace,
    Deleted,
    /// The Machines would be replaced or deleted, but a pause, a take-over hold, the OnDelete strategy or the
    /// annotation `in-place-only` keeps them.
    Outdated,
    /// The provider decides whether to replace the Machines.
    UpToProvider,
}

/// The counts of Machines are `None` if any Cluster's forecast has failed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Totals {
    pub clusters: usize,
    pub replaced: Option<usize>,
    pub updated_in_place: Option<usize>,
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
        let count = |effect: Effect| {
            (errors == 0).then(|| {
                rollouts().filter(|rollout| rollout.effect == effect).map(|rollout| rollout.count).sum()
            })
        };
        let totals = Totals {
            clusters: clusters.len(),
            replaced: count(Effect::Replaced),
            updated_in_place: count(Effect::UpdatedInPlace),
            deleted: count(Effect::Deleted),
            outdated: count(Effect::Outdated),
            up_to_provider: count(Effect::UpToProvider),
            errors,
        };
        Self { changes, clusters, totals, warnings, max_replaced: None }
    }

    /// The most Machines that the apply may destroy. That includes the outdated ones, which go when a pause ends, with no
    /// further review.
    fn machines_at_risk(&self) -> usize {
        let Totals { replaced, deleted, outdated, up_to_provider, .. } = self.totals;
        [replaced, deleted, outdated, up_to_provider].into_iter().flatten().sum()
    }

    /// A sentence, if more Machines are at risk than `--max-replaced` allows.
    pub(super) fn excess(&self) -> Option<String> {
        let (count, limit) = (self.machines_at_risk(), self.max_replaced?);
        (count > limit).then(|| {
            format!(
                "The check fails: this puts {} at risk, and --max-replaced is {limit}.",
                counted(count, "Machine")
            )
        })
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
        effect: Effect,
        machines: Vec<String>,
        reasons: impl IntoIterator<Item = impl ToString>,
    ) -> Self {
        let reasons = reasons.into_iter().map(|reason| reason.to_string()).collect();
        Self {
            kind: kind.to_owned(),
            name: name.to_owned(),
            effect,
            count: machines.len(),
            machines,
            reasons,
            versions: Vec::new(),
        }
    }

    /// Records the steps of an upgrade, if there are several and the rollout is caused by a version change.
    pub(super) fn with_upgrade_steps(self, versions: &[String]) -> Self {
        let is_chain = versions.len() > 1 && self.reasons.iter().any(|reason| reason.ends_with("version"));
        Self { versions: if is_chain { versions.to_vec() } else { Vec::new() }, ..self }
    }
}
