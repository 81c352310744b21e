//! Defaults, as a JSON Patch that touches nothing else.

use capstan_api::version;
use serde_json::{Value, json};

use super::field::Field;

pub(super) struct Defaults {
    /// With the patch so far applied.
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

    /// `field` is in no list.
    pub(super) fn set(&mut self, field: &Field, value: impl Into<Value>) {
        let value = value.into();
        if *field.value != value {
            self.put(&field.route(), value);
        }
    }

    /// Makes the objects on the way. If something else is in the place of one, nothing is set, and the API server
    /// refuses the object by its schema.
    pub(super) fn put(&mut self, route: &[&str], value: Value) {
        let (mut place, mut pointer) = (&mut self.object, String::new());
        for (depth, name) in route.iter().enumerate() {
            let Value::Object(fields) = place else { return };
            place = fields.entry(*name).or_insert(Value::Null);
            pointer += &format!("/{}", name.replace('~', "~0").replace('/', "~1"));
            let rest = &route[depth + 1..];
            if place.is_null() || rest.is_empty() {
                *place = rest.iter().rfold(value, |inner, name| json!({ *name: inner }));
                self.patch.push(json!({"op": "add", "path": pointer, "value": place}));
                return;
            }
        }
    }

    /// What is no version stays as it is: a stored one would otherwise count as changed, and be refused.
    pub(super) fn prefix_version(&mut self, field: &Field) {
        if let Some(version) = field.text().and_then(version::normalized) {
            self.set(field, version);
        }
    }
}
