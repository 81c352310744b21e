//! The variables that a ClusterClass defines.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::TemplateMeta;
use crate::schema::{self, is_default};

/// The source of the variables in a class's own `spec.variables`, as its status names it.
pub const INLINE: &str = "inline";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableDefinition {
    /// The name that Clusters and patches use for the variable. It must have no dot, and must not be `builtin`.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    #[serde(flatten)]
    pub terms: VariableTerms,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableTerms {
    /// Whether every Cluster must have a value for it. A default counts as one.
    pub required: bool,
    /// Kept for clients of v1beta1. Use the schema's `x-metadata`.
    #[serde(rename = "deprecatedV1Beta1Metadata", skip_serializing_if = "is_default")]
    pub deprecated_v1beta1_metadata: TemplateMeta,
    pub schema: VariableSchema,
}

/// The schema of the variable's value.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableSchema {
    #[serde(rename = "openAPIV3Schema")]
    pub open_api: ValueSchema,
}

/// The part of OpenAPI v3 that a CustomResourceDefinition may use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ValueSchema {
    /// What the value is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub description: Option<String>,
    /// An example of a valid value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub example: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<ValueType>,
    /// For an object: the schema of each field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub properties: Option<Value>,
    /// For an object that is a map: the schema of its values.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub additional_properties: Option<Value>,
    /// For an object: the most fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_properties: Option<i64>,
    /// For an object: the fewest fields.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_properties: Option<i64>,
    /// For an object: the fields that it must have.
    #[serde(rename = "required", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 1000), inner(length(min = 1, max = 256)))]
    pub required_fields: Vec<String>,
    /// For an array: the schema of its items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub items: Option<Value>,
    /// For an array: the most items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_items: Option<i64>,
    /// For an array: the fewest items.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_items: Option<i64>,
    /// For an array: whether its items must all differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique_items: Option<bool>,
    /// For a string: a format that Kubernetes knows, such as `cidr`. Others are ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub format: Option<String>,
    /// For a string: the most characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_length: Option<i64>,
    /// For a string: the fewest characters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_length: Option<i64>,
    /// For a string: a regular expression that it must match.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub pattern: Option<String>,
    /// For a number: the highest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maximum: Option<i64>,
    /// Whether the maximum itself is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive_maximum: Option<bool>,
    /// For a number: the lowest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub minimum: Option<i64>,
    /// Whether the minimum itself is refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive_minimum: Option<bool>,
    /// For an object: whether it may have fields that the schema does not name.
    #[serde(rename = "x-kubernetes-preserve-unknown-fields", skip_serializing_if = "Option::is_none")]
    pub preserve_unknown_fields: Option<bool>,
    /// The only values that are allowed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100))]
    pub r#enum: Vec<Value>,
    /// The value if a Cluster gives none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
    /// Rules in CEL, over `self` and, on an update, `oldSelf`.
    #[serde(rename = "x-kubernetes-validations", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["rule"]))]
    pub validations: Vec<ValidationRule>,
    /// For tools. It has no effect.
    #[serde(rename = "x-metadata", skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    /// Whether the value may be an integer or a string.
    #[serde(rename = "x-kubernetes-int-or-string", skip_serializing_if = "Option::is_none")]
    pub int_or_string: Option<bool>,
    /// Schemas that must all hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub all_of: Option<Value>,
    /// Schemas of which exactly one must hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub one_of: Option<Value>,
    /// Schemas of which at least one must hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub any_of: Option<Value>,
    /// A schema that must not hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub not: Option<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ValidationRule {
    /// A CEL expression that is true for a valid value.
    #[schemars(length(min = 1, max = 4096))]
    pub rule: String,
    /// The error message if the rule is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub message: Option<String>,
    /// A CEL expression that produces the error message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 1024))]
    pub message_expression: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "FieldValueInvalid"))]
    pub reason: Option<RefusalReason>,
    /// The field to report the error on, relative to the one that has the rule, such as `.size`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub field_path: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableStatus {
    /// The variable's name.
    #[schemars(length(min = 1, max = 256))]
    pub name: String,
    /// Whether its definitions differ.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub definitions_conflict: Option<bool>,
    /// Where it is defined, and how.
    #[schemars(length(min = 1, max = 100))]
    pub definitions: Vec<VariableSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct VariableSource {
    /// Where the definition comes from: `inline` if it is in the class itself.
    #[schemars(length(min = 1, max = 256))]
    pub from: String,
    #[serde(flatten)]
    pub terms: VariableTerms,
}

/// The value's type in JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ValueType {
    #[default]
    #[serde(rename = "object")]
    Object,
    #[serde(rename = "array")]
    Array,
    #[serde(rename = "string")]
    String,
    #[serde(rename = "integer")]
    Integer,
    #[serde(rename = "number")]
    Number,
    #[serde(rename = "boolean")]
    Boolean,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

/// The machine-readable reason of the error.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RefusalReason {
    #[default]
    FieldValueInvalid,
    FieldValueForbidden,
    FieldValueRequired,
    FieldValueDuplicate,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}
