//! The variables that a ClusterClass defines.

use serde_json::Value;

use super::TemplateMeta;
use super::schema::{choice, object};

object! {
    pub struct VariableDefinition {
        /// The name by which Clusters and patches know it. It has no dot, and is not `builtin`.
        required name: String [len(1, 256)],
        ..terms: VariableTerms,
    }

    pub struct VariableTerms {
        /// Whether every Cluster must have a value for it. A default counts as one.
        required required: bool,
        /// Kept for clients of v1beta1. Use the schema's `x-metadata`.
        deprecated_v1beta1_metadata as "deprecatedV1Beta1Metadata": TemplateMeta,
        required schema: VariableSchema,
    }

    /// The values that it can have.
    pub struct VariableSchema {
        required open_api as "openAPIV3Schema": ValueSchema,
    }

    /// The part of OpenAPI v3 that a CustomResourceDefinition may use.
    pub struct ValueSchema [non_empty] {
        /// What the value is for.
        description: Option<String> [len(1, 4096)],
        /// A value that would do.
        example: Option<Value>,
        r#type: Option<ValueType>,
        /// For an object: the schema of each field.
        properties: Option<Value>,
        /// For an object that is a map: the schema of its values.
        additional_properties: Option<Value>,
        /// For an object: the most fields.
        max_properties: Option<i64>,
        /// For an object: the fewest fields.
        min_properties: Option<i64>,
        /// For an object: the fields that it must have.
        required_fields as "required": Vec<String> [items(1, 1000), each(|name| name.len(1, 256))],
        /// For an array: the schema of its items.
        items: Option<Value>,
        /// For an array: the most items.
        max_items: Option<i64>,
        /// For an array: the fewest items.
        min_items: Option<i64>,
        /// For an array: whether its items must all differ.
        unique_items: Option<bool>,
        /// For a string: a format that Kubernetes knows, such as `cidr`. Others are ignored.
        format: Option<String> [len(1, 32)],
        /// For a string: the most characters.
        max_length: Option<i64>,
        /// For a string: the fewest characters.
        min_length: Option<i64>,
        /// For a string: a regular expression that it must match.
        pattern: Option<String> [len(1, 512)],
        /// For a number: the highest.
        maximum: Option<i64>,
        /// Whether the maximum itself is refused.
        exclusive_maximum: Option<bool>,
        /// For a number: the lowest.
        minimum: Option<i64>,
        /// Whether the minimum itself is refused.
        exclusive_minimum: Option<bool>,
        /// For an object: whether it may have fields that the schema does not name.
        preserve_unknown_fields as "x-kubernetes-preserve-unknown-fields": Option<bool>,
        /// The only values that are allowed.
        r#enum: Vec<Value> [max_items(100)],
        /// The value if a Cluster gives none.
        default: Option<Value>,
        /// Rules in CEL, over `self` and, on an update, `oldSelf`.
        validations as "x-kubernetes-validations": Vec<ValidationRule> [items(1, 100), keyed(&["rule"])],
        /// For tools. It has no effect.
        metadata as "x-metadata": TemplateMeta,
        /// Whether the value may be an integer or a string.
        int_or_string as "x-kubernetes-int-or-string": Option<bool>,
        /// Schemas that must all hold.
        all_of: Option<Value>,
        /// Schemas of which exactly one must hold.
        one_of: Option<Value>,
        /// Schemas of which at least one must hold.
        any_of: Option<Value>,
        /// A schema that must not hold.
        not: Option<Value>,
    }

    pub struct ValidationRule {
        /// It must give true.
        required rule: String [len(1, 4096)],
        /// What to say if it does not.
        message: Option<String> [len(1, 512)],
        /// CEL that gives the message.
        message_expression: Option<String> [len(1, 1024)],
        reason: Option<RefusalReason> [defaults_to("FieldValueInvalid")],
        /// The field to blame, below the one that has the rule, such as `.size`.
        field_path: Option<String> [len(1, 512)],
    }

    pub struct VariableStatus {
        /// The variable's name.
        required name: String [len(1, 256)],
        /// Whether its definitions differ.
        definitions_conflict: Option<bool>,
        /// Where it is defined, and how.
        required definitions: Vec<VariableSource> [items(1, 100)],
    }

    pub struct VariableSource {
        /// `inline`, for a variable of the class's own.
        required from: String [len(1, 256)],
        ..terms: VariableTerms,
    }
}

choice! {
    /// The value's type in JSON.
    pub enum ValueType {
        Object = "object", Array = "array", String = "string", Integer = "integer", Number = "number", Boolean = "boolean",
    }

    /// The kind of refusal, for programs.
    pub enum RefusalReason { FieldValueInvalid, FieldValueForbidden, FieldValueRequired, FieldValueDuplicate }
}
