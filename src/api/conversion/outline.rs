//! The little of a current schema that it takes to convert an object, or to leave out its empty fields.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use crate::Kind;

#[derive(Default)]
pub(super) struct Outline {
    shape: Shape,
    /// Whether an empty value is just the old versions' way of leaving the field out.
    drops_empty: bool,
    /// Whether the field may be left out, but may not be an empty list or object.
    refuses_empty: bool,
}

#[derive(Default)]
enum Shape {
    /// Users' own JSON, an integer or string, or metadata.
    #[default]
    Opaque,
    Text,
    Integer,
    Boolean,
    List(Box<Outline>),
    Map(Box<Outline>),
    Fields(Vec<(String, Outline)>),
}

impl Outline {
    pub(super) fn of(kind: &Kind) -> &'static Self {
        static ALL: LazyLock<Vec<([Value; 3], Outline)>> = LazyLock::new(|| {
            let outline = |crd: &Value| {
                let (spec, version) = (&crd["spec"], &crd["spec"]["versions"][0]);
                let name = [&spec["group"], &version["name"], &spec["names"]["kind"]].map(Value::clone);
                (name, Outline::from(&version["schema"]["openAPIV3Schema"], true))
            };
            crate::current_crds().iter().map(outline).collect()
        });
        static NONE: Outline = Outline { shape: Shape::Opaque, drops_empty: false, refuses_empty: false };
        let wanted = [&*kind.group, &*kind.version, &*kind.name];
        ALL.iter().find(|(name, _)| *name == wanted).map_or(&NONE, |(_, outline)| outline)
    }

    fn from(schema: &Value, is_required: bool) -> Self {
        let inner = |keyword: &str| Box::new(Self::from(&schema[keyword], true));
        let has = |keyword: &str| schema.get(keyword).is_some();
        let (shape, drops_empty) = match (schema["type"].as_str(), schema["properties"].as_object()) {
            (Some("string"), _) => (Shape::Text, !is_required && schema["minLength"] != 0),
            (Some("integer"), _) => (Shape::Integer, schema["minimum"].as_i64() > Some(0)),
            (Some("boolean"), _) => (Shape::Boolean, false),
            (Some("array"), _) => (Shape::List(inner("items")), schema["minItems"] != 0),
            (_, Some(properties)) => {
                let required: &[Value] = schema["required"].as_array().map_or(&[], Vec::as_slice);
                let field = |(name, schema): (&String, &Value)| {
                    (name.clone(), Self::from(schema, required.iter().any(|other| other == name)))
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

    pub(super) fn drop_refused_empties(&self, value: &mut Value) {
        match (&self.shape, value) {
            (Shape::List(item), Value::Array(items)) => {
                items.iter_mut().for_each(|value| item.drop_refused_empties(value));
            }
            (Shape::Fields(known), Value::Object(fields)) => fields.retain(|name, value| {
                let Some((_, outline)) = known.iter().find(|(known, _)| known == name) else { return true };
                outline.drop_refused_empties(value);
                let is_empty = value.as_array().is_some_and(Vec::is_empty)
                    || value.as_object().is_some_and(Map::is_empty);
                !(is_empty && outline.refuses_empty)
            }),
            _ => {}
        }
    }

    /// Removes the empty fields that the old versions allow, and the current one refuses or never writes.
    pub(super) fn tidy(&self, value: &mut Value) {
        match (&self.shape, value) {
            (Shape::List(item), Value::Array(items)) => items.iter_mut().for_each(|value| item.tidy(value)),
            (Shape::Fields(known), Value::Object(fields)) => fields.retain(|name, value| {
                let Some((_, outline)) = known.iter().find(|(known, _)| known == name) else { return true };
                outline.tidy(value);
                let is_empty = match &*value {
                    Value::Array(items) => items.is_empty(),
                    Value::Object(fields) => fields.is_empty(),
                    scalar => *scalar == "" || *scalar == 0,
                };
                !(value.is_null() || (is_empty && outline.drops_empty))
            }),
            _ => {}
        }
    }

    /// The API server does not check what conversion gives it, and anyone may edit an annotation.
    pub(super) fn has_types_of(&self, value: &Value) -> bool {
        match (&self.shape, value) {
            (Shape::Opaque, _) | (Shape::Text, Value::String(_)) | (Shape::Boolean, Value::Bool(_)) => true,
            (Shape::Integer, number) => number.is_i64(),
            (Shape::List(item), Value::Array(items)) => items.iter().all(|value| item.has_types_of(value)),
            (Shape::Map(item), Value::Object(map)) => map.values().all(|value| item.has_types_of(value)),
            (Shape::Fields(known), Value::Object(fields)) => known.iter().all(|(name, outline)| {
                fields.get(name).is_none_or(|value| value.is_null() || outline.has_types_of(value))
            }),
            _ => false,
        }
    }
}
