//! The RolloutPlan kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{IntOrString, Key, LabelSelector, MetaExt, ObjectMeta, Time, caching, resource};

/// Takes each edit of a ClusterClass or its templates, and each new Kubernetes version, through the class's Clusters in
/// waves. Until its turn, a Cluster runs from the revision and the version that it has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutPlan {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: RolloutPlanSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: RolloutPlanStatus,
}

/// The plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutPlanSpec {
    /// The ClusterClass, in this namespace. A class can have one plan.
    #[schemars(transform = schema::dns_subdomain, transform = schema::cel_rule("self == oldSelf", "cannot be changed"))]
    pub class_name: String,
    /// How long the class and its templates must stay unchanged before they become a revision, because one commit arrives
    /// as several writes. The default is 1m.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub settle: Option<String>,
    /// The waves, in order. A Cluster belongs to the first that selects it, and the last has no selector.
    #[schemars(length(min = 1, max = 32))]
    pub waves: Vec<Wave>,
    /// The changes that have been approved, each for one wave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub approvals: Vec<Approval>,
    /// Any new value lifts a halt, and accepts the failures so far.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(length(max = 256))]
    pub resume: String,
    /// Admits no more Clusters, and has those that are changing wait between Machines.
    #[serde(skip_serializing_if = "is_default")]
    pub paused: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Wave {
    /// The wave's name, which is unique within the plan.
    #[schemars(transform = schema::dns_label)]
    pub name: String,
    /// Must match the labels of a Cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_selector: LabelSelector,
    /// How many of the wave's Clusters may change at once, as a number or a percentage that is rounded up. The default is
    /// 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_concurrent: Option<IntOrString>,
    /// How many of the wave's Clusters may fail without halting the change, as a number or a percentage that is rounded
    /// down. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_failures: Option<IntOrString>,
    /// How long the wave's Clusters must stay Available with the change before the next wave starts, such as 24h.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub soak: Option<String>,
    /// Whether each change needs an entry in approvals before it reaches this wave.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_approval: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Approval {
    /// The wave's name.
    #[schemars(transform = schema::dns_label)]
    pub wave: String,
    /// The name of a ClassRevision, or a Kubernetes version.
    #[schemars(length(min = 1, max = 256))]
    pub change: String,
}

/// The rollout as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutPlanStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// The ClassRevision that the Clusters are to get.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settling: Option<Settling>,
    /// The progress of each wave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waves: Vec<WaveStatus>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// An edit of the class that has yet to stay unchanged for spec.settle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Settling {
    /// The name that its ClassRevision will have.
    pub revision: String,
    /// When it was first seen.
    #[schemars(with = "schema::Time")]
    pub since: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WaveStatus {
    /// The wave's name.
    pub name: String,
    /// How many Clusters have yet to be admitted to a change.
    pub waiting: usize,
    /// How many are changing.
    pub in_progress: usize,
    /// How many have changed, and have yet to stay Available for the wave's soak.
    pub soaking: usize,
    /// How many have every change.
    pub up_to_date: usize,
    /// How many have failed.
    pub failed: usize,
    /// How many the plan goes on without, because they are paused or unavailable, or their failure was accepted.
    pub skipped: usize,
    /// What keeps each change from reaching this wave.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blockers: Vec<WaveBlocker>,
    /// The first 20 Clusters that have failed, or are changing, skipped or blocking.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<WaveCluster>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WaveBlocker {
    /// The name of a ClassRevision, or a Kubernetes version.
    pub change: String,
    /// The cause, as one word for programs.
    pub reason: String,
    /// The cause, for people.
    pub message: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WaveCluster {
    /// The Cluster, as NAMESPACE/NAME.
    pub name: String,
    /// Failed, InProgress, Skipped, or Blocking if the wave waits for it to be unpaused or released.
    pub state: String,
    /// Why it is in that state.
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
}

resource!(RolloutPlan, group::CAPSTAN, "v1alpha1", "rolloutplans", caching = caching::ROLLOUT_PLAN);

impl RolloutPlan {
    pub fn class_key(&self) -> Key {
        self.metadata.key().sibling(&self.spec.class_name)
    }
}

impl WaveCluster {
    pub const BLOCKING: &str = "Blocking";
}

impl WaveStatus {
    /// Each counter with the name of its state.
    pub fn counts(&self) -> [(&'static str, usize); 6] {
        [
            ("Waiting", self.waiting),
            ("InProgress", self.in_progress),
            ("Soaking", self.soaking),
            ("UpToDate", self.up_to_date),
            ("Failed", self.failed),
            ("Skipped", self.skipped),
        ]
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<RolloutPlan>(provider::CORE)
        .moved_by_clusterctl()
        .column("Class", "string", ".spec.className")
        .column("Revision", "string", ".status.revision")
        .condition_column("Completed", condition::COMPLETED)
        .condition_column("Halted", condition::HALTED)
        .age_column()
        .build()
}
