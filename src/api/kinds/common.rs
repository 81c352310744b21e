//! Field types that several kinds share.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::LegacyConditions;
use crate::schema::{self, is_default};

/// Points at a provider's object in the same namespace. The labels on its CRD say which version to use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectRef {
    /// The object's API group, without a version.
    #[schemars(transform = schema::dns_subdomain)]
    pub api_group: String,
    /// The object's kind.
    #[schemars(transform = schema::kind_name)]
    pub kind: String,
    /// The object's name.
    #[schemars(transform = schema::dns_subdomain)]
    pub name: String,
}

/// Points at a template in the same namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateRef {
    /// The template's group and version.
    #[schemars(transform = schema::group_and_version)]
    pub api_version: String,
    /// The template's kind.
    #[schemars(transform = schema::kind_name)]
    pub kind: String,
    /// The template's name.
    #[schemars(transform = schema::dns_subdomain)]
    pub name: String,
}

/// Labels and annotations for the objects that are made from this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct TemplateMeta {
    /// The labels to set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// The annotations to set.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// Where the cluster's API server is reached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ApiEndpoint {
    /// A DNS name or an IP address.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub host: Option<String>,
    /// The TCP port.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65_535))]
    pub port: Option<i32>,
}

/// A zone, rack or other place whose machines may fail together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FailureDomain {
    /// The provider's name for it.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Whether control-plane Machines may be placed here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane: Option<bool>,
    /// Details that only the provider interprets.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub attributes: BTreeMap<String, String>,
}

/// An additional condition that must be in its good state for the summary condition to be True.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Gate {
    /// The type of the condition.
    #[schemars(transform = schema::condition_type)]
    pub condition_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub polarity: Option<Polarity>,
}

/// How many Machines run one Kubernetes version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VersionCount {
    /// The Kubernetes version.
    #[schemars(length(min = 1, max = 256))]
    pub version: String,
    /// The number of Machines that run it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub replicas: Option<i32>,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Deprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: LegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LegacyStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: LegacyConditions,
    /// A provider's code for a failure that it cannot recover from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_reason: Option<String>,
    /// A provider's description of that failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 10_240))]
    pub failure_message: Option<String>,
}

/// Which status is the good one: True for Positive, which is the default, and False for Negative.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Polarity {
    #[default]
    Positive,
    Negative,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl TemplateRef {
    pub fn group(&self) -> &str {
        self.api_version.split('/').next().unwrap_or_default()
    }
}

impl ApiEndpoint {
    /// `host:port`, with an IPv6 address in brackets.
    pub fn address(&self) -> Option<String> {
        let (host, port) = self.host.as_ref().zip(self.port)?;
        Some(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    pub fn is_complete(&self) -> bool {
        self.host.is_some() && self.port.is_some()
    }
}
