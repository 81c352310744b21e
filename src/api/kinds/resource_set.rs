//! ClusterResourceSet and ClusterResourceSetBinding.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::health_check::ConditionsDeprecated;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{LabelSelector, ObjectMeta, Time, caching, resource};

/// Applies the manifests from some Secrets and ConfigMaps to each Cluster that it selects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterResourceSet {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClusterResourceSetSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: ClusterResourceSetStatus,
}

/// What is installed, and where.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterResourceSetSpec {
    /// Picks Clusters of this namespace by their labels. It must not be empty, and cannot be changed.
    pub cluster_selector: LabelSelector,
    /// The Secrets and ConfigMaps of this namespace that hold the manifests, in the order of their application.
    #[schemars(length(min = 1, max = 100))]
    pub resources: Vec<PayloadRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<ResourceSetStrategy>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PayloadRef {
    pub kind: PayloadKind,
    /// The name of the Secret or ConfigMap.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

/// The set as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterResourceSetStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ConditionsDeprecated,
}

/// The manager's record of what ClusterResourceSets have applied to one Cluster. It has the Cluster's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterResourceSetBinding {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClusterResourceSetBindingSpec,
}

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterResourceSetBindingSpec {
    /// The Cluster, in the same namespace. It cannot be changed.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// An entry for each set that has selected the Cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub bindings: Vec<BoundSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BoundSet {
    /// The set, in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub cluster_resource_set_name: String,
    /// An entry for each of its Secrets and ConfigMaps that has been tried.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub resources: Vec<BoundPayload>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BoundPayload {
    #[serde(flatten)]
    pub payload: PayloadRef,
    /// Whether all of its objects reached the cluster.
    pub applied: bool,
    /// A digest of the contents that were tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub hash: Option<String>,
    /// When they were tried.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub last_applied_time: Option<Time>,
}

/// ApplyOnce, the default, creates each object once and leaves alone one that exists. Reconcile also overwrites
/// the objects whenever their Secret or ConfigMap changes. It cannot be changed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ResourceSetStrategy {
    #[default]
    ApplyOnce,
    Reconcile,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl ResourceSetStrategy {
    pub fn as_str(&self) -> &str {
        match self {
            Self::ApplyOnce => "ApplyOnce",
            Self::Reconcile => "Reconcile",
            Self::Other(name) => name,
        }
    }
}

/// What holds the manifests. A Secret must have the type addons.cluster.x-k8s.io/resource-set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum PayloadKind {
    #[default]
    Secret,
    ConfigMap,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

resource!(
    ClusterResourceSet,
    group::ADDONS,
    "v1beta2",
    "clusterresourcesets",
    caching = caching::BY_NAMESPACE
);
resource!(
    ClusterResourceSetBinding,
    group::ADDONS,
    "v1beta2",
    "clusterresourcesetbindings",
    caching = caching::BY_NAMESPACE
);

impl PayloadKind {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Secret => "Secret",
            Self::ConfigMap => "ConfigMap",
            Self::Other(name) => name,
        }
    }
}

impl fmt::Display for PayloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.as_str(), self.name)
    }
}

pub(super) fn crds() -> Vec<Value> {
    vec![
        Crd::of::<ClusterResourceSet>(provider::CORE)
            .condition_column("Applied", condition::RESOURCES_APPLIED)
            .paused_column()
            .age_column()
            .build(),
        Crd::of::<ClusterResourceSetBinding>(provider::CORE)
            .column("Cluster", "string", ".spec.clusterName")
            .age_column()
            .build(),
    ]
}
