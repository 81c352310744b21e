//! Fills in a value's defaults.

use serde_json::Value;

use super::budget::Budget;
use super::field_schema;

/// As in a custom resource, null counts as not given, and a default gets the defaults of its own fields.
pub(super) fn fill(value: &mut Value, schema: &Value, budget: &Budget) {
    let default = &schema["default"];
    // A step for each byte bounds how far a long list of empty objects can grow.
    if value.is_null() && !default.is_null() && budget.affords(default.to_string().len() as u64) {
        value.clone_from(default);
    }
    match value {
        Value::Object(fields) => {
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                let is_lacking = !property["default"].is_null() && !fields.contains_key(name);
                if !budget.affords(if is_lacking { name.len() as u64 } else { 1 }) {
                    return;
                }
                if is_lacking {
                    fields.insert(name.clone(), Value::Null);
                }
            }
            fields.retain(|name, field| {
                let Some(schema) = field_schema(schema, name) else { return true };
                fill(field, schema, budget);
                !field.is_null()
            });
        }
        Value::Array(items) if schema["items"].is_object() => {
            items.iter_mut().for_each(|item| fill(item, &schema["items"], budget));
        }
        _ => {}
    }
}
