//! Checks the definitions of a class's variables.

use std::collections::HashSet;
use std::sync::LazyLock;

use capstan_api::variable::{RefusalReason, ValidationRule, ValueSchema, VariableDefinition};
use serde::Deserialize;
use serde_json::{Value, json};

use super::keywords::{self, INT_OR_STRING, PRESERVE_UNKNOWN, UnknownFields};
use super::report::{Report, VariableFinding};
use super::{MAX_DEPTH, cel, check_value, defaults, field_schema, items, rules};

const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

/// The schema that a variable's schema must follow. The API server enforces it only at the top level, so this file
/// enforces it at every level.
static SCHEMA_OF_SCHEMAS: LazyLock<Value> = LazyLock::new(capstan_api::schema::of::<ValueSchema>);

/// Where a nested schema is within the variable's whole schema.
#[derive(Clone, Copy, Default)]
struct SchemaPosition {
    depth: usize,
    is_in_list: bool,
    /// Whether it is under `allOf`, `anyOf`, `oneOf` or `not`, where a schema may only add constraints.
    is_in_combination: bool,
    is_int_or_string: bool,
    /// Whether it is under one of [`cel::RESOURCE_FIELDS`], where Cluster API takes other types than the schema's.
    is_in_resource_field: bool,
}

/// Returns the faults and the warnings. A finding with no `reason` is a warning.
pub fn check_definitions(definitions: &[VariableDefinition]) -> Vec<VariableFinding> {
    let schemas: Vec<Value> = definitions.iter().map(|it| json!(it.terms.schema.open_api)).collect();
    rules::with_large_stack(schemas.iter().any(rules::has_cel_rules), || {
        let (mut report, mut seen) = (Report::default(), HashSet::new());
        report.charge_for_copies(&schemas);
        for (VariableDefinition { name, .. }, schema) in definitions.iter().zip(&schemas) {
            report.at("spec.variables", |report| {
                report.at_key(name, |report| {
                    report.at(".name", |report| check_name(name, seen.insert(name), report));
                    report.at(".schema.openAPIV3Schema", |report| {
                        check_schema(schema, SchemaPosition::default(), report);
                        report.report_spent_budget(schema);
                    });
                });
            });
        }
        report.finish()
    })
}

fn check_name(name: &str, is_new: bool, report: &mut Report) {
    if !is_new {
        report.reject(RefusalReason::FieldValueDuplicate, &Value::Null, "is defined twice: keep one");
    } else if name == "builtin" {
        report.invalid(&Value::Null, "is reserved for the built-in variables: choose another name");
    } else if name.contains('.') {
        report.invalid(&Value::Null, "must have no dot, which patches read as the start of a field");
    }
}

fn check_schema(schema: &Value, position: SchemaPosition, report: &mut Report) {
    if position.depth > MAX_DEPTH {
        return report
            .invalid(&Value::Null, format!("is nested more than {MAX_DEPTH} levels deep: flatten it"));
    }
    if !report.passes(|report| check_keyword_types(schema, report)) || report.budget.is_spent() {
        return;
    }
    let is_valid = report.passes(|report| {
        if position.is_in_combination {
            check_only_constrains(schema, position, report);
        } else {
            check_structure(schema, report);
        }
        let pattern =
            schema["pattern"].as_str().map(|source| report.patterns.compile(source, &report.budget));
        if let Some(Err(problem)) = pattern {
            let message = format!("is not a regular expression: {problem}");
            report.at(".pattern", |report| report.invalid(&schema["pattern"], message));
        }
        check_inner_schemas(schema, position, report);
        if !position.is_in_combination {
            for (index, rule) in items(&schema[rules::KEYWORD]).iter().enumerate() {
                report.at(&format!(".{}[{index}]", rules::KEYWORD), |report| {
                    check_rule(rule, schema, position, report)
                });
            }
        }
    });
    if is_valid {
        check_samples(schema, report);
    }
}

/// Checks that each keyword is known and has a value of the right type.
fn check_keyword_types(schema: &Value, report: &mut Report) {
    let Some(given) = schema.as_object() else { return report.invalid(schema, "must be a schema") };
    for (keyword, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        let form = &SCHEMA_OF_SCHEMAS["properties"][keyword];
        report.at_field(keyword, |report| match keyword.as_str() {
            _ if form.is_null() => {
                report.warn("is not a keyword that a variable can have, so it has no effect")
            }
            "properties" if !value.is_object() => report.invalid(value, "must be a map of schemas"),
            name if COMBINATIONS.contains(&name) && !value.is_array() => {
                report.invalid(value, "must be a list of schemas");
            }
            // Below the top level, Cluster API treats an empty keyword as unset.
            _ if value == "" || *value == json!([]) || *value == json!({}) => {}
            // Cluster API also puts no length limits on these keywords there.
            "description" | "pattern" if value.is_string() => {}
            "enum" if value.is_array() => {}
            _ => keywords::check(value, form, UnknownFields::Ignored, report),
        });
    }
}

/// Checks that the schema is structural. A value must have one type, or it could not be defaulted.
fn check_structure(schema: &Value, report: &mut Report) {
    let has = |keyword: &str| !schema[keyword].is_null();
    let mut refuse =
        |keyword: &str, message: &str| report.at_field(keyword, |it| it.invalid(&Value::Null, message));
    let is_int_or_string = schema[INT_OR_STRING] == true;
    let preserves_unknown = schema[PRESERVE_UNKNOWN] == true;
    if is_int_or_string && preserves_unknown {
        refuse(PRESERVE_UNKNOWN, &format!("cannot go with {INT_OR_STRING}: remove one"));
    } else if !is_int_or_string && !preserves_unknown && !has("type") {
        refuse("type", &format!("is required, unless {INT_OR_STRING} or {PRESERVE_UNKNOWN} is true"));
    }
    if schema["type"] == "array" && !has("items") {
        refuse("items", "is required for an array: set it");
    }
    if has("additionalProperties") && schema["properties"].as_object().is_some_and(|all| !all.is_empty()) {
        refuse("additionalProperties", "cannot go with properties: remove one");
    }
}

/// Refuses the keywords that are not allowed under `allOf`, `anyOf`, `oneOf` or `not`.
fn check_only_constrains(schema: &Value, position: SchemaPosition, report: &mut Report) {
    let spells_out_types =
        position.is_int_or_string && (schema["type"] == "integer" || schema["type"] == "string");
    for keyword in [
        "type",
        "default",
        "description",
        "additionalProperties",
        INT_OR_STRING,
        PRESERVE_UNKNOWN,
        rules::KEYWORD,
    ] {
        let is_allowed = keyword == "type" && spells_out_types;
        if !schema[keyword].is_null() && !is_allowed {
            report.at_field(keyword, |report| {
                report.invalid(&Value::Null, "cannot be under allOf, anyOf, oneOf or not: move it outside");
            });
        }
    }
}

fn check_inner_schemas(schema: &Value, position: SchemaPosition, report: &mut Report) {
    let inner = SchemaPosition { depth: position.depth + 1, is_int_or_string: false, ..position };
    let is_int_or_string = position.is_int_or_string || schema[INT_OR_STRING] == true;
    let combined = SchemaPosition { is_in_combination: true, is_int_or_string, ..inner };
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        let is_resource_field = position.depth == 0 && cel::RESOURCE_FIELDS.contains(&name.as_str());
        let inner =
            SchemaPosition { is_in_resource_field: inner.is_in_resource_field || is_resource_field, ..inner };
        report
            .at(".properties", |report| report.at_key(name, |report| check_schema(property, inner, report)));
    }
    for (keyword, position) in [
        ("additionalProperties", inner),
        ("items", SchemaPosition { is_in_list: true, ..inner }),
        ("not", combined),
    ] {
        if !schema[keyword].is_null() {
            report.at_field(keyword, |report| check_schema(&schema[keyword], position, report));
        }
    }
    for keyword in COMBINATIONS {
        for (index, part) in items(&schema[keyword]).iter().enumerate() {
            report.at(&format!(".{keyword}[{index}]"), |report| check_schema(part, combined, report));
        }
    }
}

fn check_rule(given: &Value, schema: &Value, position: SchemaPosition, report: &mut Report) {
    let Ok(rule) = ValidationRule::deserialize(given) else { return report.invalid(given, "must be a rule") };
    let engine = report.engine();
    for (field, source, gives) in [
        ("rule", Some(&rule.rule), "bool"),
        ("messageExpression", rule.message_expression.as_ref(), "string"),
    ] {
        let Some(source) = source else { continue };
        let result = engine.compile(source.trim()).and_then(|program| {
            if program.uses_previous && position.is_in_list {
                return Err(
                    "uses oldSelf within a list, whose items cannot be matched with their previous values"
                        .to_owned(),
                );
            }
            cel::inspect(&engine, &program, schema).map(|()| program)
        });
        report.at_field(field, |report| match result {
            Err(problem) => report.invalid(&given[field], problem),
            Ok(_) if position.is_in_resource_field => {}
            Ok(program) => {
                // A stored class may have a type fault and still be edited, so that fault must not hide others.
                if let Err(problem) = cel::check_types(&engine, &program, schema, position.depth == 0, gives)
                {
                    report.aside(|report| report.invalid(&given[field], problem));
                }
            }
        });
    }
    if rule.message.is_some_and(|message| message.trim().is_empty() || message.trim().contains('\n')) {
        report.at(".message", |report| report.invalid(&given["message"], "must be one line of text"));
    }
    if rule.field_path.is_some_and(|path| schema_at_path(schema, &path).is_none()) {
        let message = "must name a field of this schema, such as .size or ['a.b']";
        report.at(".fieldPath", |report| report.invalid(&given["fieldPath"], message));
    }
}

/// The schema of the field that a rule's `fieldPath` names, if there is such a field.
fn schema_at_path<'a>(schema: &'a Value, path: &str) -> Option<&'a Value> {
    let (name, rest) = match path.strip_prefix('.') {
        Some(rest) => rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len())),
        None if path.is_empty() => return Some(schema),
        None => path.strip_prefix("['")?.split_once("']")?,
    };
    schema_at_path(field_schema(schema, name)?, rest)
}

/// Checks the schema's own `default`, `example` and `enum` values against the schema.
fn check_samples(schema: &Value, report: &mut Report) {
    if !schema["default"].is_null() {
        let mut value = Value::Null;
        defaults::fill(&mut value, schema, &report.budget);
        report.at(".default", |report| check_value(&value, None, schema, report));
    }
    if !schema["example"].is_null() {
        report.at(".example", |report| {
            keywords::check(&schema["example"], schema, UnknownFields::Ignored, report)
        });
    }
    // Each `enum` value is checked without the `enum` keyword, which it satisfies anyway.
    let choices = items(&schema["enum"]);
    if !choices.is_empty() {
        let mut others = schema.clone();
        others["enum"].take();
        for (index, choice) in choices.iter().enumerate() {
            report.at(&format!(".enum[{index}]"), |it| {
                keywords::check(choice, &others, UnknownFields::Ignored, it)
            });
        }
    }
}
