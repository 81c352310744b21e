//! A summary of a kind's current schema: the type of each field, and what an empty value means for it.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::Kind;

/// The summary for one field, or for a whole object.
#[derive(Default)]
pub(super) struct SchemaSummary {
    shape: Shape,
    /// Whether an empty value only means "unset" in the old versions, and so is dropped in a conversion to the current
    /// one.
    drops_empty: bool,
    /// Whether the field may be left out, but may not be an empty list or object.
    refuses_empty: bool,
}

#[derive(Default)]
enum Shape {
    /// Anything that is not looked into: free-form JSON, an integer-or-string, or metadata.
    #[default]
    Opaque,
    Text,
    Integer,
    Boolean,
    List(Box<SchemaSummary>),
    Map(Box<SchemaSummary>),
    Fields(Vec<(String, SchemaSummary)>),
}

impl SchemaSummary {
    /// The summary for a kind at its current version. For any other kind it is opaque, so it changes and refuses
    /// nothing.
    pub(super) fn of(kind: &Kind) -> &'static Self {
        static ALL: LazyLock<Vec<([Value; 3], SchemaSummary)>> = LazyLock::new(|| {
            let summary = |crd: &Value| {
                let (spec, version) = (&crd["spec"], &crd["spec"]["versions"][0]);
                let name = [&spec["group"], &version["name"], &spec["names"]["kind"]].map(Value::clone);
                (name, SchemaSummary::from_schema(&version["schema"]["openAPIV3Schema"], true))
            };
            crate::current_crds().iter().map(summary).collect()
        });
        static NONE: SchemaSummary =
            SchemaSummary { shape: Shape::Opaque, drops_empty: false, refuses_empty: false };
        let key = [&*kind.group, &*kind.version, &*kind.name];
        ALL.iter().find(|(name, _)| *name == key).map_or(&NONE, |(_, summary)| summary)
    }

    fn from_schema(schema: &Value, is_required: bool) -> Self {
        let inner = |keyword: &str| Box::new(Self::from_schema(&schema[keyword], true));
        let has = |keyword: &str| schema.get(keyword).is_some();
        let (shape, drops_empty) = match (schema["type"].as_str(), schema["properties"].as_object()) {
            (Some("string"), _) => (Shape::Text, !is_required && schema["minLength"] != 0),
            (Some("integer"), _) => (Shape::Integer, schema["minimum"].as_i64() > Some(0)),
            (Some("boolean"), _) => (Shape::Boolean, false),
            (Some("array"), _) => (Shape::List(inner("items")), schema["minItems"] != 0),
            (_, Some(properties)) => {
                let required: &[Value] = schema["required"].as_array().map_or(&[], Vec::as_slice);
                let field = |(name, schema): (&String, &Value)| {
                    (name.clone(), Self::from_schema(schema, required.iter().any(|other| other == name)))
                };
                (
                    Shape::Fields(properties.iter().map(field).collect()),
                    has("minProperties") || has("required"),
                )
            }
            _ if has("additionalProperties") => (Shape::Map(inner("additionalProperties")), true),
            _ => (Shape::Opaque, false),
        };
        let has_minimum =
            ["minItems", "minProperties"].iter().any(|keyword| schema[keyword].as_u64() > Some(0));
        Self { shape, drops_empty, refuses_empty: has_minimum && !is_required }
    }

    /// Removes the optional fields whose value is an empty list or object that the schema refuses.
    pub(super) fn drop_refused_empties(&self, value: &mut Value) {
        match (&self.shape, value) {
            (Shape::List(item), Value::Array(items)) => {
                for value in items {
                    item.drop_refused_empties(value);
                }
            }
            (Shape::Fields(known), Value::Object(fields)) => fields.retain(|name, value| {
                let Some((_, summary)) = known.iter().find(|(known, _)| known == name) else { return true };
                summary.drop_refused_empties(value);
                let is_empty = value.as_array().is_some_and(Vec::is_empty)
                    || value.as_object().is_some_and(Map::is_empty);
                !(is_empty && summary.refuses_empty)
            }),
            _ => {}
        }
    }

    /// Removes the empty fields that the old versions allow, and the current one refuses or never writes.
    pub(super) fn drop_unset_fields(&self, value: &mut Value) {
        match (&self.shape, value) {
            (Shape::List(item), Value::Array(items)) => {
                items.iter_mut().for_each(|value| item.drop_unset_fields(value))
            }
            (Shape::Fields(known), Value::Object(fields)) => fields.retain(|name, value| {
                let Some((_, summary)) = known.iter().find(|(known, _)| known == name) else { return true };
                summary.drop_unset_fields(value);
                let is_empty = match &*value {
                    Value::Array(items) => items.is_empty(),
                    Value::Object(fields) => fields.is_empty(),
                    scalar => *scalar == "" || *scalar == 0,
                };
                !(value.is_null() || (is_empty && summary.drops_empty))
            }),
            _ => {}
        }
    }

    /// Whether every known field of `value` has the schema's type. The `conversion-data` annotation needs this check,
    /// because anyone may edit an annotation and the API server does not validate the result of a conversion.
    pub(super) fn matches_types(&self, value: &Value) -> bool {
        match (&self.shape, value) {
            (Shape::Opaque, _) | (Shape::Text, Value::String(_)) | (Shape::Boolean, Value::Bool(_)) => true,
            (Shape::Integer, number) => number.is_i64(),
            (Shape::List(item), Value::Array(items)) => items.iter().all(|value| item.matches_types(value)),
            (Shape::Map(item), Value::Object(map)) => map.values().all(|value| item.matches_types(value)),
            (Shape::Fields(known), Value::Object(fields)) => known.iter().all(|(name, summary)| {
                fields.get(name).is_none_or(|value| value.is_null() || summary.matches_types(value))
            }),
            _ => false,
        }
    }
}
