//! A Cluster's `spec.topology`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::health_check::{HealthChecks, HealthRemediation};
use crate::schema::{self, is_default};
use crate::{Gate, IntOrString, Key, MachineDeletion, MachineTaint, TemplateMeta, Time};

/// Builds the cluster's objects from a ClusterClass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Topology {
    pub class_ref: ClassRef,
    /// The Kubernetes version of the whole cluster.
    #[schemars(length(min = 1, max = 256))]
    pub version: String,
    #[serde(skip_serializing_if = "is_default")]
    pub control_plane: ControlPlaneTopology,
    #[serde(skip_serializing_if = "is_default")]
    pub workers: WorkersTopology,
    /// Values for the variables that the class defines.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), transform = schema::list_map_keys(&["name"]))]
    pub variables: Vec<Variable>,
}

/// The ClusterClass to build from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClassRef {
    /// The name of the class.
    #[schemars(transform = schema::dns_subdomain)]
    pub name: String,
    /// The namespace of the class. The default is the Cluster's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::dns_label)]
    pub namespace: Option<String>,
}

impl ClassRef {
    /// The class's key, for a Cluster in `cluster_namespace`.
    pub fn key(&self, cluster_namespace: &str) -> Key {
        Key::new(self.namespace.as_deref().unwrap_or(cluster_namespace), &self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    /// The variable's name in the class.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Any JSON value that the variable's schema accepts.
    pub value: Value,
}

/// Variables that differ for this part of the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct VariableOverrides {
    /// Values that replace the cluster-wide ones.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), transform = schema::list_map_keys(&["name"]))]
    pub overrides: Vec<Variable>,
}

/// What every part of a topology can set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyPart {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    /// How many Machines there should be. If unset, the count is left to others, such as an autoscaler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// Taints for the Nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), transform = schema::list_map_keys(&["key", "effect"]))]
    pub taints: Vec<MachineTaint>,
    #[serde(skip_serializing_if = "is_default")]
    pub variables: VariableOverrides,
}

/// Settings for the control plane, which take precedence over the class's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneTopology {
    #[serde(flatten)]
    pub part: TopologyPart,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: ControlPlaneTopologyRollout,
    #[serde(skip_serializing_if = "is_default")]
    pub health_check: ControlPlaneHealthCheck,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
    /// Further conditions of each Machine that count towards Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
}

/// When Machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneTopologyRollout {
    /// Once this time has passed, Machines older than it are replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub after: Option<Time>,
}

/// The health check of the control plane's Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneHealthCheck {
    /// Whether to check at all. If unset, there is a check when the class or this object defines one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: HealthChecks,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: HealthRemediation,
}

/// The cluster's groups of workers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct WorkersTopology {
    /// The MachineDeployments to keep.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 2000), transform = schema::list_map_keys(&["name"]))]
    pub machine_deployments: Vec<DeploymentTopology>,
    /// The MachinePools to keep.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 2000), transform = schema::list_map_keys(&["name"]))]
    pub machine_pools: Vec<PoolTopology>,
}

/// What both kinds of worker group can set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkerGroup {
    /// The worker class, within the ClusterClass, to build from.
    #[schemars(length(min = 1, max = 256))]
    pub class: String,
    /// The group's name, which is unique within the Cluster. It goes into the names of the group's objects.
    #[schemars(transform = schema::short_dns_subdomain)]
    pub name: String,
    /// How long a Machine must be Ready to count as Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    #[serde(flatten)]
    pub part: TopologyPart,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DeploymentTopology {
    #[serde(flatten)]
    pub group: WorkerGroup,
    /// The failure domain to place the Machines in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub health_check: DeploymentHealthCheck,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: DeploymentDeletion,
    /// Further conditions of each Machine that count towards Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: DeploymentRollout,
}

/// The health check of the deployment's Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentHealthCheck {
    /// Whether to check at all. If unset, there is a check when the class or this object defines one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: HealthChecks,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: DeploymentRemediation,
}

/// What is done about unhealthy Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentRemediation {
    /// How many Machines may be replaced at once, as a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_in_flight: Option<IntOrString>,
    #[serde(flatten)]
    pub remediation: HealthRemediation,
}

/// Which Machines are deleted first, and how long each may take.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentDeletion {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<DeletionOrder>,
    #[serde(flatten)]
    pub timeouts: MachineDeletion,
}

/// When and how Machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentRollout {
    /// Once this time has passed, Machines older than it are replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub after: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<DeploymentStrategy>,
}

/// The strategy for replacing outdated Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentStrategy {
    pub r#type: DeploymentStrategyType,
    #[serde(skip_serializing_if = "is_default")]
    pub rolling_update: DeploymentRollingUpdate,
}

/// The pace of a rolling update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DeploymentRollingUpdate {
    /// How far below the desired count the available Machines may fall, as a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_unavailable: Option<IntOrString>,
    /// How far above the desired count the Machines may rise, as a number or a percentage.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_surge: Option<IntOrString>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PoolTopology {
    #[serde(flatten)]
    pub group: WorkerGroup,
    /// The failure domains to spread the pool over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 256)))]
    pub failure_domains: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
}

/// Which Machines go first in a scale-down.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionOrder {
    #[default]
    Random,
    Newest,
    Oldest,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

/// RollingUpdate replaces Machines by itself. OnDelete replaces each one when someone deletes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DeploymentStrategyType {
    #[default]
    RollingUpdate,
    OnDelete,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl DeploymentStrategyType {
    pub fn as_str(&self) -> &str {
        match self {
            Self::RollingUpdate => "RollingUpdate",
            Self::OnDelete => "OnDelete",
            Self::Other(name) => name,
        }
    }
}
