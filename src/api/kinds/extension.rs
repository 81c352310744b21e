//! The ExtensionConfig kind.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::health_check::ConditionsDeprecated;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{LabelSelector, ObjectMeta, resource};

/// Registers a Runtime Extension.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtensionConfig {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ExtensionConfigSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: ExtensionConfigStatus,
}

/// The registration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtensionConfigSpec {
    pub client_config: ExtensionEndpoint,
    /// Picks the namespaces whose objects the extension is for. The default is all of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// Values for the extension to interpret.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
}

/// Where the extension listens: a URL or a Service, but not both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ExtensionEndpoint {
    /// An https URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<ExtensionService>,
    /// The CA certificates with which to verify the extension's certificate, as PEM in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 51_200), extend("format" = "byte"))]
    pub ca_bundle: Option<String>,
}

/// A Service of the management cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtensionService {
    /// The Service's namespace.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// The Service's name.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// What the paths of all requests start with.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub path: Option<String>,
    /// The Service's port. The default is 443.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<i32>,
}

/// What is known of the extension.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ExtensionConfigStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// What the extension offered at the last successful discovery.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 512), transform = schema::list_map_keys(&["name"]))]
    pub handlers: Vec<ExtensionHandler>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ConditionsDeprecated,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtensionHandler {
    /// Unique among all extensions' handlers.
    #[schemars(length(min = 1, max = 512))]
    pub name: String,
    pub request_hook: ExtensionHook,
    /// The longest that a call may take.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub timeout_seconds: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_policy: Option<FailurePolicy>,
}

/// The hook that the handler answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ExtensionHook {
    /// The hook's group and version.
    #[schemars(length(min = 1, max = 512))]
    pub api_version: String,
    /// The hook's name.
    #[schemars(length(min = 1, max = 256))]
    pub hook: String,
}

/// Whether the caller carries on after a call has failed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    #[default]
    Ignore,
    Fail,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

resource!(ExtensionConfig, group::RUNTIME, "v1beta2", "extensionconfigs", scope = ClusterResourceScope);

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<ExtensionConfig>(provider::CORE)
        .short_name("ext")
        .paused_column()
        .condition_column("Discovered", condition::DISCOVERED)
        .age_column()
        .build()
}
