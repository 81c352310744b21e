//! Fills in a value's defaults.

use capstan_limits::weight;
use serde_json::Value;

use super::budget::StepBudget;
use super::field_schema;

/// At this rate, the defaults of one Cluster can take about as much memory as its topology is allowed to.
const BYTES_PER_STEP: usize = 2;

/// As in a custom resource, null counts as unset, and a default value gets the defaults of its own fields.
pub(super) fn fill(value: &mut Value, schema: &Value, budget: &StepBudget) {
    let default = &schema["default"];
    // Charging for memory limits how much defaults can grow a long list of empty objects.
    let try_spend = |bytes: usize| budget.try_spend((1 + bytes / BYTES_PER_STEP) as u64);
    if value.is_null() && !default.is_null() && try_spend(weight::of_value(default)) {
        value.clone_from(default);
    }
    match value {
        Value::Object(fields) => {
            for (name, property) in schema["properties"].as_object().into_iter().flatten() {
                let is_lacking = !property["default"].is_null() && !fields.contains_key(name);
                let room = if fields.is_empty() { weight::MAP } else { 2 * weight::ENTRY };
                if !try_spend(if is_lacking { room + weight::of_text(name) } else { 0 }) {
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
            for item in items {
                fill(item, &schema["items"], budget);
            }
        }
        _ => {}
    }
}
