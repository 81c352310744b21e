//! Collects an object's defaults as a JSON Patch that changes no other field.

use capstan_api::version;
use serde_json::{Value, json};

use super::field::Field;

pub(super) struct Defaults {
    /// The object with the patch so far applied.
    object: Value,
    patch: Vec<Value>,
}

impl Defaults {
    pub(super) fn new(object: &Field) -> Self {
        Self { object: object.value.clone(), patch: Vec::new() }
    }

    pub(super) fn into_patch(self) -> Vec<Value> {
        self.patch
    }

    pub(super) fn into_object(self) -> Value {
        self.object
    }

    /// Sets the field unless it has this value already. The field must not be inside a list.
    pub(super) fn set(&mut self, field: &Field, value: impl Into<Value>) {
        let value = value.into();
        if *field.value != value {
            self.put(&field.path_names(), value);
        }
    }

    /// Sets the field at `path`, and creates any missing parents. If a parent is not an object, nothing is set, and
    /// the API server's schema check refuses the request.
    pub(super) fn put(&mut self, path: &[&str], value: Value) {
        let (mut place, mut pointer) = (&mut self.object, String::new());
        for (depth, name) in path.iter().enumerate() {
            let Value::Object(fields) = place else { return };
            place = fields.entry(*name).or_insert(Value::Null);
            pointer += &format!("/{}", name.replace('~', "~0").replace('/', "~1"));
            let rest = &path[depth + 1..];
            if place.is_null() || rest.is_empty() {
                *place = rest.iter().rfold(value, |inner, name| json!({ *name: inner }));
                self.patch.push(json!({"op": "add", "path": pointer, "value": place}));
                return;
            }
        }
    }

    /// Adds the leading `v` to a version. Text that is not a version is left alone. Otherwise an invalid version that
    /// is already stored would count as changed, and be refused.
    pub(super) fn prefix_version(&mut self, field: &Field) {
        if let Some(version) = field.text().and_then(version::normalized) {
            self.set(field, version);
        }
    }
}
