//! The fields of a Node that Capstan uses. Heartbeats and image lists are left out, so that they trigger no reconcile.

use capstan_api::conditions::ConditionStatus;
use capstan_api::{Caching, Index, ObjectMeta, Time};
use k8s_openapi::api::core::v1::{NodeSystemInfo, Taint};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

capstan_api::resource!(
    Node,
    "",
    "v1",
    "nodes",
    scope = ClusterResourceScope,
    caching = Caching {
        indexes: Index::by_provider_id,
        indexed_spec_fields: &["providerID"],
        ..Caching::KNOWN_FIELDS
    }
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID", skip_serializing_if = "String::is_empty")]
    pub provider_id: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<Taint>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub conditions: Vec<NodeCondition>,
    pub node_info: Option<NodeSystemInfo>,
    pub volumes_attached: Vec<AttachedVolume>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AttachedVolume {
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCondition {
    pub r#type: String,
    pub status: ConditionStatus,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Option<Time>,
}

impl Node {
    pub fn condition(&self, r#type: &str) -> Option<&NodeCondition> {
        self.status.conditions.iter().find(|condition| condition.r#type == r#type)
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|condition| condition.status == ConditionStatus::True)
    }

    /// Whether the kubelet has stopped reporting. It will then confirm neither a Pod's termination nor an unmount.
    pub fn is_unreachable(&self) -> bool {
        self.condition("Ready").is_some_and(|condition| condition.status == ConditionStatus::Unknown)
    }

    pub fn kubelet_version(&self) -> Option<&str> {
        self.status
            .node_info
            .as_ref()
            .map(|info| info.kubelet_version.as_str())
            .filter(|text| !text.is_empty())
    }
}
