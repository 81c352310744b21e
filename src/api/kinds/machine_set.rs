//! MachineSet, and what a MachineDeployment has in common with it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{annotation, group, provider};
use crate::schema::{self, is_default};
use crate::topology::DeletionOrder;
use crate::{
    LabelSelector, LegacyStatus, MachineNaming, MachineTemplate, MetaExt, ObjectMeta, VersionCount, caching,
    resource,
};

/// Maintains a number of identical Machines. It does not replace them when its template changes: a MachineDeployment
/// does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSet {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachineSetSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: MachineSetStatus,
}

/// The set as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSetSpec {
    /// The Cluster, in the same namespace, that the Machines belong to.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// How many Machines there should be. The default is 1. If the autoscaler's minimum and maximum size annotations
    /// are both set, the default is the current count, limited to that range.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// Picks the Machines to adopt. It must match the template's labels.
    pub selector: LabelSelector,
    /// What new Machines are made from. Its references name templates, which are copied for each Machine.
    pub template: MachineTemplate,
    #[serde(skip_serializing_if = "is_default")]
    pub machine_naming: MachineNaming,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineSetDeletion,
}

/// How a scale-down picks Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineSetDeletion {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<DeletionOrder>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerCounts {
    /// The selector as a string, for the scale subresource.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub selector: Option<String>,
    /// How many Machines there are, with those that are being deleted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// How many Machines are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Machines have been Ready for minReadySeconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// How many Machines match their MachineDeployment's template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_date_replicas: Option<i32>,
    /// The Kubernetes versions in use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["version"]))]
    pub versions: Vec<VersionCount>,
}

/// The set as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineSetStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(flatten)]
    pub counts: WorkerCounts,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: MachineSetDeprecated,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSetDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: MachineSetLegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSetLegacyStatus {
    #[serde(flatten)]
    pub common: LegacyStatus,
    /// How many Machines have all of the template's labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fully_labeled_replicas: Option<i32>,
    /// How many Nodes are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Nodes have been Ready for minReadySeconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
}

resource!(MachineSet, group::CORE, "v1beta2", "machinesets", caching = caching::MACHINE_SET);

impl MachineSet {
    /// The revision annotation, which orders a MachineDeployment's sets. It is 0 if the set has none.
    pub fn revision(&self) -> u64 {
        revision(&self.metadata)
    }
}

pub(super) fn revision(metadata: &ObjectMeta) -> u64 {
    metadata.annotation(annotation::REVISION).and_then(|text| text.parse().ok()).unwrap_or_default()
}

impl MachineSetSpec {
    /// Twice the number of Nodes that Kubernetes supports. The limit keeps a typing mistake from filling etcd.
    pub const MAX_REPLICAS: i32 = 10_000;

    pub fn desired_replicas(&self) -> usize {
        self.replicas.unwrap_or(1).clamp(0, Self::MAX_REPLICAS).try_into().unwrap_or_default()
    }

    /// The path of the first invalid field, and what is wrong with it. The webhook refuses such a spec. If one is
    /// stored anyway, the controller touches no Machine.
    pub fn problem(&self) -> Option<(&'static str, String)> {
        if self.replicas.is_some_and(|replicas| !(0..=Self::MAX_REPLICAS).contains(&replicas)) {
            return Some(("spec.replicas", format!("must be between 0 and {}", Self::MAX_REPLICAS)));
        }
        if let Some(problem) = self.selector.problem() {
            return Some(("spec.selector", format!("is not valid: {problem}")));
        }
        if !self.selector.matches(Some(&self.template.metadata.labels)) {
            let problem =
                format!("must match spec.selector ({}): add the labels that it asks for", self.selector);
            return Some(("spec.template.metadata.labels", problem));
        }
        let cluster = &self.cluster_name;
        (self.template.spec.cluster_name != *cluster)
            .then(|| ("spec.template.spec.clusterName", format!("must equal spec.clusterName, {cluster:?}")))
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineSet>(provider::CORE)
        .short_name("ms")
        .scalable()
        .column("Cluster", "string", ".spec.clusterName")
        .replica_columns()
        .paused_column()
        .age_column()
        .column("Version", "string", ".spec.template.spec.version")
        .build()
}
