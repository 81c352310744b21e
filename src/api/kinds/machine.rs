//! The Machine kind, and the template that other kinds make Machines from.

use k8s_openapi::api::core::v1::NodeSystemInfo;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::hooks::Hook;
use crate::names::{annotation, condition, group, provider};
use crate::schema::{self, is_default};
use crate::{
    Deprecated, Gate, MetaExt, ObjectMeta, ObjectRef, SignedDuration, TemplateMeta, Time, Timestamp, caching,
    resource,
};

/// One host that becomes a Node of a Cluster. Deleting the Machine deletes the host and the Node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Machine {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachineSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: MachineStatus,
}

/// What Machines are made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineTemplate {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    pub spec: MachineSpec,
}

/// The Machine as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineSpec {
    /// The Cluster, in the same namespace, that the Machine belongs to.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    pub bootstrap: Bootstrap,
    /// The object that provides the host.
    pub infrastructure_ref: ObjectRef,
    /// The Kubernetes version to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub version: Option<String>,
    /// The provider's ID for the host, copied from the infrastructure. The Node with the same ID is this Machine's.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,
    /// The failure domain to place the host in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
    /// How long the Machine must be Ready to count as Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_ready_seconds: Option<i32>,
    /// Further conditions of the Machine that count towards Ready.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
    /// Taints for the Node. Taints that others put there are left alone.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), transform = schema::list_map_keys(&["key", "effect"]))]
    pub taints: Vec<MachineTaint>,
}

/// Where the data that turns a host into a Node comes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Bootstrap {
    /// The object that generates the data.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_ref: Option<ObjectRef>,
    /// The Secret that holds the data. It is filled in from configRef; set it yourself to do without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 0, max = 253))]
    pub data_secret_name: Option<String>,
}

/// Time limits for the stages of a Machine's deletion.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineDeletion {
    /// How long draining the Node may take. Unset or 0 means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub node_drain_timeout_seconds: Option<i32>,
    /// How long to wait for the Node's volumes to detach. Unset or 0 means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub node_volume_detach_timeout_seconds: Option<i32>,
    /// How long to keep trying to delete the Node. The default is 10, and 0 means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub node_deletion_timeout_seconds: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineTaint {
    /// The taint's key.
    #[schemars(transform = schema::label_key)]
    pub key: String,
    /// The taint's value.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::label_value)]
    pub value: Option<String>,
    pub effect: TaintEffect,
    pub propagation: TaintPropagation,
}

/// The Machine as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: MachineInitialization,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_ref: Option<NodeRef>,
    /// What the Node reports about its host.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::NodeSystemInfo")]
    pub node_info: Option<NodeSystemInfo>,
    /// When the phase last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub last_updated: Option<Time>,
    /// The host's addresses, copied from the infrastructure.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub addresses: Vec<MachineAddress>,
    /// The failure domain that the host is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<MachinePhase>,
    /// When the certificates of a control-plane Machine expire.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub certificates_expiry_date: Option<Time>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletionStatus,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: Deprecated,
}

/// Milestones of creation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineInitialization {
    /// The provider has created the infrastructure. For a pool, this is false whenever the provider says
    /// that it is not ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub infrastructure_provisioned: Option<bool>,
    /// The bootstrap data is in its Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bootstrap_data_secret_created: Option<bool>,
}

/// The Machine's Node in the workload cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRef {
    /// The Node's name.
    #[schemars(transform = schema::dns_subdomain)]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineAddress {
    pub r#type: AddressType,
    /// An IP address or a name, as the type says.
    #[schemars(length(min = 1, max = 256))]
    pub address: String,
}

/// When each stage of the deletion began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDeletionStatus {
    /// When the wait for pre-drain hooks began.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub wait_for_pre_drain_hook_start_time: Option<Time>,
    /// When the drain began.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub node_drain_start_time: Option<Time>,
    /// When the wait for volumes to detach began.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub wait_for_node_volume_detach_start_time: Option<Time>,
    /// When the wait for pre-terminate hooks began.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub wait_for_pre_terminate_hook_start_time: Option<Time>,
}

/// What happens to Pods that do not tolerate the taint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintEffect {
    #[default]
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl TaintEffect {
    pub fn as_str(&self) -> &str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
            Self::Other(name) => name,
        }
    }
}

/// Always keeps the taint on the Node. OnInitialization sets it once, for someone else to remove.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum TaintPropagation {
    #[default]
    Always,
    OnInitialization,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

/// What sort of address this is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum AddressType {
    #[default]
    Hostname,
    #[serde(rename = "ExternalIP")]
    ExternalIp,
    #[serde(rename = "InternalIP")]
    InternalIp,
    #[serde(rename = "ExternalDNS")]
    ExternalDns,
    #[serde(rename = "InternalDNS")]
    InternalDns,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

/// The Machine's lifecycle phase, for display. Programs should read the conditions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum MachinePhase {
    #[default]
    Pending,
    Provisioning,
    Provisioned,
    Running,
    Updating,
    Deleting,
    Deleted,
    Failed,
    Unknown,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl MachinePhase {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Pending => "Pending",
            Self::Provisioning => "Provisioning",
            Self::Provisioned => "Provisioned",
            Self::Running => "Running",
            Self::Updating => "Updating",
            Self::Deleting => "Deleting",
            Self::Deleted => "Deleted",
            Self::Failed => "Failed",
            Self::Unknown => "Unknown",
            Self::Other(name) => name,
        }
    }
}

resource!(Machine, group::CORE, "v1beta2", "machines", caching = caching::MACHINE);

impl MachineDeletion {
    pub const DEFAULT_NODE_DELETION_SECONDS: i32 = 10;

    /// When to stop trying to delete the Node, if the attempts started at `began`. `None` means never.
    pub fn node_deletion_deadline(&self, began: Timestamp) -> Option<Timestamp> {
        let seconds = self.node_deletion_timeout_seconds.unwrap_or(Self::DEFAULT_NODE_DELETION_SECONDS);
        if seconds <= 0 {
            return None;
        }
        began.checked_add(SignedDuration::from_secs(seconds.into())).ok()
    }
}

impl Machine {
    /// Whether an in-place update has been started, and has not yet been cleaned up.
    pub fn is_updating(&self) -> bool {
        self.metadata.annotation(annotation::UPDATE_IN_PROGRESS).is_some()
            || Hook::UpdateMachine.is_pending_on(&self.metadata)
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<Machine>(provider::CORE)
        .short_name("ma")
        .column("Cluster", "string", ".spec.clusterName")
        .column("Node Name", "string", ".status.nodeRef.name")
        .column("Provider ID", "string", ".spec.providerID")
        .wide()
        .column("Failure domain", "string", ".status.failureDomain")
        .condition_column("Ready", condition::READY)
        .condition_column("Available", condition::AVAILABLE)
        .condition_column("Up-to-date", condition::UP_TO_DATE)
        .column("Internal-IP", "string", r#".status.addresses[?(@.type=="InternalIP")].address"#)
        .wide()
        .column("External-IP", "string", r#".status.addresses[?(@.type=="ExternalIP")].address"#)
        .wide()
        .column("OS-Image", "string", ".status.nodeInfo.osImage")
        .wide()
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.version")
        .build()
}
