//! The MachinePool kind.

use k8s_openapi::api::core::v1::ObjectReference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::{LegacyStatus, MachineInitialization, MachineTemplate, ObjectMeta, VersionCount, resource};

/// A group of identical workers that the provider creates and replaces itself, such as a cloud's scaling group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePool {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachinePoolSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: MachinePoolStatus,
}

/// The pool as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolSpec {
    /// The Cluster, in the same namespace, that the pool belongs to.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// How many hosts there should be. The default is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// Describes the hosts. Its references name one bootstrap object and one infrastructure object for all.
    pub template: MachineTemplate,
    /// The provider's IDs for the pool's hosts, copied from the infrastructure.
    #[serde(rename = "providerIDList", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10_000), inner(length(min = 1, max = 512)))]
    pub provider_id_list: Vec<String>,
    /// The failure domains to spread the hosts over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(length(min = 1, max = 256)))]
    pub failure_domains: Vec<String>,
}

/// The pool as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachinePoolStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: MachineInitialization,
    /// The pool's Nodes in the workload cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<schema::ObjectReference>", length(max = 10_000))]
    pub node_refs: Vec<ObjectReference>,
    /// How many hosts the provider reports.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// How many hosts are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many hosts have been Ready for minReadySeconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// How many hosts match the template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_date_replicas: Option<i32>,
    /// The Kubernetes versions in use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["version"]))]
    pub versions: Vec<VersionCount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<MachinePoolPhase>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: MachinePoolDeprecated,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: MachinePoolLegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachinePoolLegacyStatus {
    #[serde(flatten)]
    pub common: LegacyStatus,
    /// How many Nodes are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Nodes are available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// How many hosts lack an available Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable_replicas: Option<i32>,
}

/// The pool's lifecycle phase, for display. Programs should read the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MachinePoolPhase {
    #[default]
    Pending,
    Provisioning,
    Provisioned,
    Running,
    ScalingUp,
    ScalingDown,
    Scaling,
    Deleting,
    Failed,
    Unknown,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl MachinePoolPhase {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Pending => "Pending",
            Self::Provisioning => "Provisioning",
            Self::Provisioned => "Provisioned",
            Self::Running => "Running",
            Self::ScalingUp => "ScalingUp",
            Self::ScalingDown => "ScalingDown",
            Self::Scaling => "Scaling",
            Self::Deleting => "Deleting",
            Self::Failed => "Failed",
            Self::Unknown => "Unknown",
            Self::Other(name) => name,
        }
    }
}

resource!(MachinePool, group::CORE, "v1beta2", "machinepools");

impl MachinePool {
    pub fn desired_replicas(&self) -> i32 {
        self.spec.replicas.unwrap_or(1)
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachinePool>(provider::CORE)
        .short_name("mp")
        .scalable()
        .column("Cluster", "string", ".spec.clusterName")
        .replica_columns()
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.template.spec.version")
        .build()
}
