//! The Cluster kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{TAKE_OVER_MARK, annotation, condition, finalizer, group, provider};
use crate::schema::{self, is_default};
use crate::topology::Topology;
use crate::{
    ApiEndpoint, Deprecated, FailureDomain, Gate, Key, MetaExt, ObjectMeta, ObjectRef, VersionCount, caching,
    resource,
};

/// A Kubernetes cluster. It ties together infrastructure, a control plane and workers, and deleting it deletes
/// them all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Cluster {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClusterSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: ClusterStatus,
}

/// The cluster as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterSpec {
    /// Stops all work on the Cluster and on the objects that belong to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_network: ClusterNetwork,
    /// Where the API server is reached. If unset, it is copied from the infrastructure or the control plane.
    #[serde(skip_serializing_if = "is_default")]
    pub control_plane_endpoint: ApiEndpoint,
    /// The object that runs the control plane.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_ref: Option<ObjectRef>,
    /// The object that provides what all Machines share, such as a network and a load balancer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_ref: Option<ObjectRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology: Option<Topology>,
    /// Further conditions of this Cluster that count towards Available.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub availability_gates: Vec<Gate>,
}

/// Addresses and names inside the cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterNetwork {
    /// The port that each API server listens on. The default is 6443.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65_535))]
    pub api_server_port: Option<i32>,
    /// Where Services get their addresses.
    #[serde(skip_serializing_if = "is_default")]
    pub services: NetworkRanges,
    /// Where Pods get their addresses.
    #[serde(skip_serializing_if = "is_default")]
    pub pods: NetworkRanges,
    /// The DNS suffix of Services, such as cluster.local.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub service_domain: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkRanges {
    /// Address ranges in CIDR notation.
    #[schemars(length(min = 1, max = 100), inner(length(min = 1, max = 43)))]
    pub cidr_blocks: Vec<String>,
}

/// The cluster as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: ClusterInitialization,
    /// Counts of control-plane Machines.
    #[serde(skip_serializing_if = "is_default")]
    pub control_plane: ReplicaSummary,
    /// Counts of worker Machines: those of all MachinePools and MachineDeployments, and stand-alone ones.
    #[serde(skip_serializing_if = "is_default")]
    pub workers: ReplicaSummary,
    /// The failure domains that the infrastructure offers.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["name"]))]
    pub failure_domains: Vec<FailureDomain>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<ClusterPhase>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: Deprecated,
}

/// Milestones of the cluster's creation. Once true, each stays true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ClusterInitialization {
    /// The shared infrastructure exists.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_provisioned: Option<bool>,
    /// The API server has begun to take requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_initialized: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaSummary {
    /// How many there should be.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desired_replicas: Option<i32>,
    /// How many there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// How many match their current template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_date_replicas: Option<i32>,
    /// How many are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many are Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// The Kubernetes versions in use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    pub versions: Vec<VersionCount>,
    /// The versions that an upgrade has yet to pass through, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    pub upgrade_plan: Vec<UpgradeStep>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UpgradeStep {
    /// The Kubernetes version of this step.
    #[schemars(length(min = 1, max = 256))]
    pub version: String,
}

/// The cluster's lifecycle phase, for display. Programs should read the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClusterPhase {
    #[default]
    Pending,
    Provisioning,
    Provisioned,
    Deleting,
    Failed,
    Unknown,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl ClusterPhase {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Pending => "Pending",
            Self::Provisioning => "Provisioning",
            Self::Provisioned => "Provisioned",
            Self::Deleting => "Deleting",
            Self::Failed => "Failed",
            Self::Unknown => "Unknown",
            Self::Other(name) => name,
        }
    }
}

resource!(Cluster, group::CORE, "v1beta2", "clusters", caching = caching::CLUSTER);

impl Cluster {
    /// The key of the Cluster's ClusterClass, if it has a topology.
    pub fn class_key(&self) -> Option<Key> {
        Some(self.spec.topology.as_ref()?.class_ref.key(self.metadata.namespace.as_ref()?))
    }

    /// Whether the Deleting condition has the message with which Capstan marks the Clusters that it manages.
    pub fn has_take_over_mark(&self) -> bool {
        self.status
            .conditions
            .get(condition::DELETING)
            .is_some_and(|deleting| deleting.message == TAKE_OVER_MARK)
    }

    /// Whether the Cluster was managed by another manager or was restored, and has yet to pass Capstan's take-over
    /// check.
    pub fn is_inherited(&self) -> bool {
        (self.metadata.has_finalizer(finalizer::CLUSTER) || self.status.phase.is_some())
            && !self.has_take_over_mark()
    }

    /// Whether the take-over hold applies, so that the Cluster's Machines and topology must be left as they are. This
    /// depends on no write, so it is true from the manager's first reconcile.
    pub fn is_take_over_held(&self) -> bool {
        self.is_inherited()
            && !self.metadata.is_deleting()
            && self.metadata.annotation(annotation::RELEASE_HOLD) != Some("true")
    }
}

pub(super) fn crd() -> serde_json::Value {
    let counts = |crd: Crd, title: &str, field: &str| {
        let count = |crd: Crd, name: &str, counter: &str| {
            crd.column(&format!("{title} {name}"), "integer", &format!(".status.{field}.{counter}"))
        };
        let crd = count(crd, "Desired", "desiredReplicas");
        let crd = count(crd, "Current", "replicas").wide();
        let crd = count(crd, "Ready", "readyReplicas").wide();
        let crd = count(crd, "Available", "availableReplicas");
        count(crd, "Up-to-date", "upToDateReplicas")
    };
    let crd = Crd::of::<Cluster>(provider::CORE)
        .short_name("cl")
        .column("ClusterClass", "string", ".spec.topology.classRef.name")
        .condition_column("Available", condition::AVAILABLE);
    counts(counts(crd, "CP", "controlPlane"), "W", "workers")
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.topology.version")
        .build()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_take_over_mark_of_format_version_1_is_recognised() {
        let stored = |message: &str| -> Cluster {
            let deleting = json!({
                "type": "Deleting", "status": "False", "reason": "NotDeleting", "message": message,
                "lastTransitionTime": "2026-01-01T00:00:00Z",
            });
            serde_json::from_value(json!({"status": {"phase": "Provisioned", "conditions": [deleting]}}))
                .unwrap()
        };
        assert!(!stored("Capstan manages this Cluster").is_take_over_held());
        assert!(stored("").is_take_over_held());
    }
}
