//! Checks a variable's value against the OpenAPI keywords of its schema. `rules` checks the CEL rules.
//!
//! The webhooks have a smaller validator for inline KubeadmConfig specs, in `admission/schema.rs`. Its header says why
//! the two are separate.

use std::cmp::Ordering;
use std::collections::HashSet;

use capstan_api::variable::RefusalReason;
use serde_json::{Map, Number, Value};

use super::report::Report;
use super::{budget, field_schema, formats, items, pattern};

pub(super) const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
pub(super) const PRESERVE_UNKNOWN: &str = "x-kubernetes-preserve-unknown-fields";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum UnknownFields {
    Refused,
    /// For a schema that describes only some fields, as one under `anyOf` does.
    Ignored,
}

pub(super) fn check(value: &Value, schema: &Value, unknown: UnknownFields, report: &mut Report) {
    if !report.budget.try_spend(1) {
        return;
    }
    if let Some(expected) = type_mismatch(value, schema) {
        return report.invalid(value, format!("must be {expected}"));
    }
    match value {
        Value::Object(fields) => check_object(value, fields, schema, unknown, report),
        Value::Array(list) => check_list(value, list, schema, unknown, report),
        Value::String(text) => check_text(value, text, schema, report),
        Value::Number(number) => check_number(value, number, schema, report),
        Value::Bool(_) | Value::Null => {}
    }
    check_choices(value, items(&schema["enum"]), report);
    check_combinations(value, schema, report);
}

/// The number as an integer, if it is whole. JSON does not distinguish 2 from 2.0.
pub(super) fn whole(number: &Number) -> Option<i64> {
    const MAX_EXACT: f64 = (1_u64 << 53) as f64;
    let exact = number.as_f64().filter(|real| real.fract() == 0.0 && real.abs() <= MAX_EXACT);
    number.as_i64().or(exact.map(|real| real as i64))
}

/// Describes the expected type, if the value does not have it.
fn type_mismatch(value: &Value, schema: &Value) -> Option<&'static str> {
    let integer = value.as_number().and_then(whole);
    let (fits, expected) = match schema["type"].as_str() {
        _ if schema[INT_OR_STRING] == true => {
            (integer.is_some() || value.is_string(), "a whole number or a string")
        }
        Some("object") => (value.is_object(), "an object"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        Some("number") => (value.is_number(), "a number"),
        Some("integer") if schema["format"] == "int32" => {
            (integer.is_some_and(|it| i32::try_from(it).is_ok()), "a whole number that fits in 32 bits")
        }
        Some("integer") => (integer.is_some(), "a whole number"),
        _ => return None,
    };
    (!fits).then_some(expected)
}

fn check_object(
    value: &Value,
    fields: &Map<String, Value>,
    schema: &Value,
    unknown: UnknownFields,
    report: &mut Report,
) {
    let required = items(&schema["required"]);
    if !report.budget.try_spend((fields.len() + required.len()) as u64) {
        return;
    }
    check_size(value, fields.len(), schema, ["minProperties", "maxProperties"], "number of fields", report);
    for name in required.iter().filter_map(Value::as_str).filter(|name| !fields.contains_key(*name)) {
        report.at_field(name, |report| {
            report.reject(RefusalReason::FieldValueRequired, &Value::Null, "is required: set it");
        });
    }
    let is_closed = unknown == UnknownFields::Refused && schema[PRESERVE_UNKNOWN] != true;
    for (name, field) in fields {
        report.at_member(schema, name, |report| match field_schema(schema, name) {
            Some(schema) => check(field, schema, unknown, report),
            None if is_closed => {
                report.invalid(
                    &Value::Null,
                    "is not a known field: correct its name or its place, or remove it",
                );
            }
            None => {}
        });
    }
}

fn check_list(value: &Value, list: &[Value], schema: &Value, unknown: UnknownFields, report: &mut Report) {
    check_size(value, list.len(), schema, ["minItems", "maxItems"], "number of items", report);
    // As in the API server, a list that preserves unknown fields also does so for the objects in it.
    let unknown = if schema[PRESERVE_UNKNOWN] == true { UnknownFields::Ignored } else { unknown };
    let must_differ = schema["uniqueItems"] == true && report.budget.try_spend(budget::of_value(value));
    let mut seen = HashSet::new();
    for (index, item) in list.iter().enumerate() {
        if report.budget.is_spent() {
            return;
        }
        report.at_key(index, |report| {
            check(item, &schema["items"], unknown, report);
            if must_differ && !seen.insert(canonical(item)) {
                report.reject(
                    RefusalReason::FieldValueDuplicate,
                    item,
                    "repeats an earlier item: remove one",
                );
            }
        });
    }
}

fn check_text(value: &Value, text: &str, schema: &Value, report: &mut Report) {
    if !report.budget.try_spend(budget::of_bytes(text.len())) {
        return;
    }
    check_size(value, text.chars().count(), schema, ["minLength", "maxLength"], "length", report);
    if let Some(source) = schema["pattern"].as_str() {
        match report.patterns.compile(source, &report.budget) {
            Ok(regex) if !report.budget.try_spend(pattern::steps_to_search(&regex, text.len())) => return,
            Ok(regex) if regex.is_match(text) => {}
            Ok(_) => report.invalid(value, format!("must match {source}")),
            Err(_) => report.invalid(value, "has a pattern that does not compile: correct the class"),
        }
    }
    if let Some(format) = schema["format"].as_str().filter(|format| !formats::allows(format, text)) {
        report.invalid(value, format!("must have the format {format}"));
    }
}

fn check_size(
    value: &Value,
    size: usize,
    schema: &Value,
    bounds: [&str; 2],
    measure: &str,
    report: &mut Report,
) {
    let size = i64::try_from(size).unwrap_or(i64::MAX);
    match bounds.map(|keyword| schema[keyword].as_i64()) {
        [Some(min), _] if size < min => report.invalid(value, format!("the {measure} must be {min} or more")),
        [_, Some(max)] if size > max => report.invalid(value, format!("the {measure} must be {max} or less")),
        _ => {}
    }
}

fn check_number(value: &Value, number: &Number, schema: &Value, report: &mut Report) {
    for (keyword, exclusive, beyond, side) in [
        ("minimum", "exclusiveMinimum", Ordering::Less, "more"),
        ("maximum", "exclusiveMaximum", Ordering::Greater, "less"),
    ] {
        let Some(bound) = schema[keyword].as_i64() else { continue };
        let order = match whole(number) {
            Some(integer) => integer.cmp(&bound),
            None => number.as_f64().unwrap_or_default().total_cmp(&(bound as f64)),
        };
        if schema[exclusive] == true && order != beyond.reverse() {
            report.invalid(value, format!("must be {side} than {bound}"));
        } else if order == beyond {
            report.invalid(value, format!("must be {bound} or {side}"));
        }
    }
}

fn check_choices(value: &Value, choices: &[Value], report: &mut Report) {
    if choices.is_empty()
        || !report.budget.try_spend(choices.iter().chain([value]).map(budget::of_value).sum())
    {
        return;
    }
    let given = canonical(value);
    if !choices.iter().any(|choice| canonical(choice) == given) {
        let listed: Vec<String> = choices.iter().map(Value::to_string).collect();
        report.invalid(value, format!("must be one of {}", listed.join(", ")));
    }
}

fn check_combinations(value: &Value, schema: &Value, report: &mut Report) {
    for part in items(&schema["allOf"]) {
        check(value, part, UnknownFields::Ignored, report);
    }
    let fits = |report: &mut Report, part: &Value| {
        report.would_pass(|report| check(value, part, UnknownFields::Ignored, report))
    };
    let (any, one) = (items(&schema["anyOf"]), items(&schema["oneOf"]));
    if !any.is_empty() && !any.iter().any(|part| fits(report, part)) {
        report.invalid(value, "must fit at least one of the schemas under anyOf");
    }
    let count = one.iter().filter(|part| fits(report, part)).count();
    if !one.is_empty() && count != 1 {
        report.invalid(value, format!("must fit exactly one of the schemas under oneOf, and fits {count}"));
    }
    if schema["not"].is_object() && fits(report, &schema["not"]) {
        report.invalid(value, "must not fit the schema under not");
    }
}

/// Rewrites whole numbers as integers, so that values that are equal as JSON also compare equal in Rust.
fn canonical(value: &Value) -> Value {
    match value {
        Value::Number(number) => whole(number).map_or_else(|| value.clone(), Value::from),
        Value::Array(list) => list.iter().map(canonical).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| (name.clone(), canonical(field))).collect()
        }
        _ => value.clone(),
    }
}
