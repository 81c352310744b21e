//! Checks a value against one of Capstan's own schemas. It is used for a control plane's inline KubeadmConfig spec, to
//! find early what the API server would refuse in a KubeadmConfig. No message quotes the value.
//!
//! `capstan_topology::variables` has a validator for the schemas that users write. This file cannot use it, because the
//! two must give different results:
//!
//! - Here a null field counts as unset, 2.0 is not an integer, and base64 may be empty or have line breaks.
//! - Here a fault is identified without its list indexes, so that a stored fault is still tolerated after its item
//!   moves. An unknown field is `FieldValueForbidden`, and not `FieldValueInvalid`.
//! - The messages differ, such as `must be one of a, b` here and `must be one of "a", "b"` there.
//! - That validator stops at a step budget and at 100 faults, and starts a thread for the CEL interpreter. This one has
//!   a fixed schema and needs none of that.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::Timestamp;
use regex::Regex;
use serde_json::Value;

use super::field::Field;
use super::findings::Findings;

pub(super) fn validate(field: &Field, schema: &Value, findings: &mut Findings) {
    if let Some(expected) = type_mismatch(field.value, schema) {
        return findings.invalid(field, format!("must be {expected}"));
    }
    match field.value {
        Value::Object(_) => validate_object(field, schema, findings),
        Value::Array(_) => validate_list(field, schema, findings),
        Value::String(text) => validate_text(field, text, schema, findings),
        _ => validate_bounds(field, field.integer(), schema, ["minimum", "maximum"], "must be", findings),
    }
    for rule in schema["x-kubernetes-validations"].as_array().into_iter().flatten() {
        if rule["rule"].as_str().and_then(|rule| evaluate_rule(rule, field)) == Some(false) {
            findings.invalid(field, rule["message"].as_str().unwrap_or_default());
        }
    }
}

/// Describes the expected type, if the value does not have it.
fn type_mismatch(value: &Value, schema: &Value) -> Option<&'static str> {
    let (fits, expected) = match schema["type"].as_str() {
        Some("object") => (value.is_object(), "an object"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string: put it in quotes"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        Some("integer") if schema["format"] == "int32" => (
            value.as_i64().is_some_and(|number| i32::try_from(number).is_ok()),
            "a whole number that fits in 32 bits",
        ),
        _ => (value.is_i64() || value.is_string(), "a whole number or a string"),
    };
    (!fits).then_some(expected)
}

fn validate_object(object: &Field, schema: &Value, findings: &mut Findings) {
    for name in object.names() {
        let (field, rules) = match &schema["additionalProperties"] {
            Value::Null => (object.child(name), &schema["properties"][name]),
            entries => (object.key(name), entries),
        };
        if rules.is_null() {
            findings.forbidden(&field, "is not a known field: correct its name or its place, or remove it");
        } else if field.is_set() {
            validate(&field, rules, findings);
        }
    }
    // The API server drops null fields before it validates, so a null field counts as missing.
    for name in texts(&schema["required"]).filter(|name| !object.child(name).is_set()) {
        findings.required(&object.child(name), "is required: set it");
    }
    if schema["minProperties"] == 1 && !object.names().any(|name| object.child(name).is_set()) {
        findings.invalid(object, "is empty: set one of its fields, or remove it");
    }
}

fn validate_list(list: &Field, schema: &Value, findings: &mut Findings) {
    let length = list.items().count().try_into().ok();
    validate_bounds(list, length, schema, ["minItems", "maxItems"], "the number of items must be", findings);
    for item in list.items() {
        validate(&item, &schema["items"], findings);
    }
}

fn validate_text(field: &Field, text: &str, schema: &Value, findings: &mut Findings) {
    let length = text.chars().count().try_into().ok();
    validate_bounds(field, length, schema, ["minLength", "maxLength"], "the length must be", findings);
    let choices: Vec<&str> = texts(&schema["enum"]).collect();
    if !choices.is_empty() && !choices.contains(&text) {
        findings.invalid(field, format!("must be one of {}", choices.join(", ")));
    }
    if let Some(pattern) = schema["pattern"].as_str().filter(|pattern| !matches(pattern, text)) {
        findings.invalid(field, format!("must match {pattern}"));
    }
    if schema["format"] == "byte" && BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).is_err() {
        findings.invalid(field, "must be in base64");
    }
    if schema["format"] == "date-time" && text.parse::<Timestamp>().is_err() {
        findings.invalid(field, "must be a time such as 2030-01-31T12:00:00Z");
    }
}

fn validate_bounds(
    field: &Field,
    amount: Option<i64>,
    schema: &Value,
    keywords: [&str; 2],
    lead: &str,
    findings: &mut Findings,
) {
    match (amount, keywords.map(|keyword| schema[keyword].as_i64())) {
        (Some(amount), [Some(min), _]) if amount < min => {
            findings.invalid(field, format!("{lead} {min} or more"))
        }
        (Some(amount), [_, Some(max)]) if amount > max => {
            findings.invalid(field, format!("{lead} {max} or less"))
        }
        _ => {}
    }
}

/// Evaluates the few CEL rules that KubeadmConfig's schema has. Returns `None` for any other rule, and a test fails if
/// the schema gains one.
fn evaluate_rule(rule: &str, field: &Field) -> Option<bool> {
    match rule {
        "self.all(x, self.exists_one(y, x.name == y.name))" => {
            let mut names = HashSet::new();
            Some(field.items().all(|item| names.insert(item.at("name").value)))
        }
        "[has(self.layout),has(self.diskLayout)].filter(x,x==true).size() == 1" => {
            Some(field.at("layout").is_set() != field.at("diskLayout").is_set())
        }
        _ => {
            let pattern = rule.strip_prefix("self.matches('")?.strip_suffix("')")?;
            Some(field.text().is_some_and(|text| matches(pattern, text)))
        }
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text))
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

#[cfg(test)]
mod tests {

    use capstan_api::bootstrap::KubeadmConfigSpec;

    use super::*;

    fn assert_understood(schema: &Value) {
        for (keyword, value) in schema.as_object().unwrap() {
            match keyword.as_str() {
                "properties" => value.as_object().unwrap().values().for_each(assert_understood),
                "items" | "additionalProperties" => assert_understood(value),
                "type" => assert_ne!(value, "number"),
                "format" => assert!(["int32", "byte", "date-time"].contains(&value.as_str().unwrap())),
                "minProperties" => assert_eq!(value, 1),
                "pattern" => drop(Regex::new(value.as_str().unwrap()).unwrap()),
                "x-kubernetes-validations" => {
                    for rule in value.as_array().unwrap() {
                        let result =
                            evaluate_rule(rule["rule"].as_str().unwrap(), &Field::root(&Value::Null));
                        assert!(result.is_some(), "{rule}");
                    }
                }
                // Only lists of command-line flags have map keys, and their CEL rule is stricter than unique keys.
                "x-kubernetes-list-map-keys" => assert!(schema["x-kubernetes-validations"].is_array()),
                "x-kubernetes-list-type" => assert_ne!(value, "set"),
                "required"
                | "enum"
                | "minimum"
                | "maximum"
                | "minLength"
                | "maxLength"
                | "minItems"
                | "maxItems"
                | "anyOf"
                | "x-kubernetes-int-or-string" => {}
                "description" | "default" | "x-kubernetes-map-type" => {}
                other => panic!("{other} is not checked"),
            }
        }
    }

    #[test]
    fn every_constraint_of_a_kubeadm_config_is_understood() {
        assert_understood(&capstan_api::schema::of::<KubeadmConfigSpec>());
    }
}
