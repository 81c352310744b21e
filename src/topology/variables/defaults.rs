//! Fills in a value's defaults.

use capstan_limits::weight;
use serde_json::Value;

use super::budget::Budget;
use super::field_schema;

/// So the defaults of one Cluster take about as much memory as its topology may.
const BYTES_PER_STEP: usize = 2;

/// As in a custom resource, null counts as not given, and a default gets the defaults of its own fields.
pub(super) fn fill(value: &mut Value, schema: &Value, budget: &Budget) {
    let default = &schema["default"];
    // Paying for the memory bounds how far a long list of empty objects can grow.
    let affords = |bytes: usize| budget.affords((1 + bytes / BYTES_PER_STEP) as u64);
    if value.is_null() && !default.is_null() && affords(weight::of_value(default)) {
        value.clone_from(default);
    }
    match value {
        Value::Object(fields) => {
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                let is_lacking = !property["default"].is_null() && !fields.contains_key(name);
                let room = if fields.is_empty() { weight::MAP } else { 2 * weight::ENTRY };
                if !affords(if is_lacking { room + weight::of_text(name) } else { 0 }) {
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
