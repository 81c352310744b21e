//! The schemas of Kubernetes' own types as Cluster API's CRDs have them, for `#[schemars(with = ...)]`.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};

// The API server supplies the schema of `metadata`, and refuses even a description for it.
#[derive(JsonSchema)]
pub struct ObjectMeta {}

#[derive(JsonSchema)]
#[schemars(extend("format" = "date-time"))]
pub struct Time(pub String);

/// An object that the API server stores as it is, and tracks as one field.
pub struct AnyObject;

impl JsonSchema for AnyObject {
    fn schema_name() -> Cow<'static, str> {
        "AnyObject".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "additionalProperties": true, "x-kubernetes-map-type": "atomic"})
    }
}

pub struct IntOrString;

impl JsonSchema for IntOrString {
    fn schema_name() -> Cow<'static, str> {
        "IntOrString".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"anyOf": [{"type": "integer"}, {"type": "string"}], "x-kubernetes-int-or-string": true})
    }
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct ObjectReference {
    /// The object's group and version.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_version: Option<String>,
    /// The object's kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The object's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    /// The object's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The object's UID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The revision of the object that is meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<String>,
    /// The part of the object that is meant.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field_path: Option<String>,
}

#[derive(JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeSystemInfo {
    /// The processor architecture, such as amd64.
    pub architecture: String,
    /// Changes each time the host boots.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// The container runtime and its version.
    pub container_runtime_version: String,
    /// The kernel's release.
    pub kernel_version: String,
    /// No longer filled in by current kubelets.
    pub kube_proxy_version: String,
    /// The kubelet's version.
    pub kubelet_version: String,
    /// The content of the host's /etc/machine-id.
    #[serde(rename = "machineID")]
    pub machine_id: String,
    /// The family of operating system, such as linux.
    pub operating_system: String,
    /// The distribution and its release.
    pub os_image: String,
    /// The UUID in the host's firmware.
    #[serde(rename = "systemUUID")]
    pub system_uuid: String,
    /// The host's swap space.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub swap: Option<NodeSwapStatus>,
}

#[derive(JsonSchema)]
pub struct NodeSwapStatus {
    /// Its size in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<i64>,
}
