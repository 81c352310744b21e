//! Checks the definitions of a class's variables.

use std::collections::HashSet;
use std::sync::LazyLock;

use capstan_api::variable::{RefusalReason, ValidationRule, ValueSchema, VariableDefinition};
use serde::Deserialize;
use serde_json::{Value, json};

use super::keywords::{self, INT_OR_STRING, PRESERVE_UNKNOWN, UnknownFields};
use super::report::{Objection, Report};
use super::{MAX_DEPTH, cel, check_value, defaults, field_schema, items, rules};

const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

/// The API server holds only the top level of a variable's schema to this.
static SCHEMA_OF_SCHEMAS: LazyLock<Value> = LazyLock::new(capstan_api::schema::of::<ValueSchema>);

/// Where a schema is, within the variable's.
#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    is_in_list: bool,
    /// Under `allOf`, `anyOf`, `oneOf` or `not`, where a schema can only narrow what is described outside.
    is_in_combination: bool,
    is_int_or_string: bool,
}

/// The objections that have no reason are warnings.
pub fn check_definitions(definitions: &[VariableDefinition]) -> Vec<Objection> {
    let schemas: Vec<Value> = definitions.iter().map(|it| json!(it.terms.schema.open_api)).collect();
    rules::with_room(schemas.iter().any(rules::are_in), || {
        let (mut report, mut seen) = (Report::default(), HashSet::new());
        report.pay_for_copies(&schemas);
        for (VariableDefinition { name, .. }, schema) in definitions.iter().zip(&schemas) {
            report.at("spec.variables", |report| {
                report.at_key(name, |report| {
                    report.at(".name", |report| check_name(name, seen.insert(name), report));
                    report.at(".schema.openAPIV3Schema", |report| {
                        check_schema(schema, Place::default(), report);
                        report.mind_budget(schema);
                    });
                });
            });
        }
        report.finish()
    })
}

fn check_name(name: &str, is_new: bool, report: &mut Report) {
    if !is_new {
        report.object(RefusalReason::FieldValueDuplicate, &Value::Null, "is defined twice: keep one");
    } else if name == "builtin" {
        report.invalid(&Value::Null, "is kept for the built-in variables: choose another name");
    } else if name.contains('.') {
        report.invalid(&Value::Null, "must have no dot, which patches read as the start of a field");
    }
}

fn check_schema(schema: &Value, place: Place, report: &mut Report) {
    if place.depth > MAX_DEPTH {
        return report
            .invalid(&Value::Null, format!("is nested more than {MAX_DEPTH} levels deep: flatten it"));
    }
    if !report.passes(|report| check_form(schema, report)) || report.budget.is_spent() {
        return;
    }
    let is_sound = report.passes(|report| {
        if place.is_in_combination {
            check_narrows_only(schema, place, report);
        } else {
            check_structure(schema, report);
        }
        let pattern =
            schema["pattern"].as_str().map(|source| report.patterns.compile(source, &report.budget));
        if let Some(Err(problem)) = pattern {
            let message = format!("is not a regular expression: {problem}");
            report.at(".pattern", |report| report.invalid(&schema["pattern"], message));
        }
        check_inner_schemas(schema, place, report);
        for (index, rule) in
            items(&schema[rules::KEYWORD]).iter().enumerate().filter(|_| !place.is_in_combination)
        {
            report.at(&format!(".{}[{index}]", rules::KEYWORD), |report| {
                check_rule(rule, schema, place, report)
            });
        }
    });
    if is_sound {
        check_samples(schema, report);
    }
}

/// That each keyword has a value of the right type.
fn check_form(schema: &Value, report: &mut Report) {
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
            // Below the top level, Cluster API takes an empty keyword for one that is not set.
            _ if value == "" || *value == json!([]) || *value == json!({}) => {}
            // And it puts no bounds on these.
            "description" | "pattern" if value.is_string() => {}
            "enum" if value.is_array() => {}
            _ => keywords::check(value, form, UnknownFields::Ignored, report),
        });
    }
}

/// Each value must have one type, or it could not be defaulted.
fn check_structure(schema: &Value, report: &mut Report) {
    let has = |keyword: &str| !schema[keyword].is_null();
    let mut refuse =
        |keyword: &str, message: &str| report.at_field(keyword, |it| it.invalid(&Value::Null, message));
    let is_open = [INT_OR_STRING, PRESERVE_UNKNOWN].map(|keyword| schema[keyword] == true);
    if is_open == [true, true] {
        refuse(PRESERVE_UNKNOWN, &format!("cannot go with {INT_OR_STRING}: remove one"));
    } else if is_open == [false, false] && !has("type") {
        refuse("type", &format!("is required, unless {INT_OR_STRING} or {PRESERVE_UNKNOWN} is true"));
    }
    if schema["type"] == "array" && !has("items") {
        refuse("items", "is required for an array: set it");
    }
    if has("additionalProperties") && schema["properties"].as_object().is_some_and(|all| !all.is_empty()) {
        refuse("additionalProperties", "cannot go with properties: remove one");
    }
}

fn check_narrows_only(schema: &Value, place: Place, report: &mut Report) {
    let spells_out_types =
        place.is_int_or_string && (schema["type"] == "integer" || schema["type"] == "string");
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

fn check_inner_schemas(schema: &Value, place: Place, report: &mut Report) {
    let inner = Place { depth: place.depth + 1, is_int_or_string: false, ..place };
    let is_int_or_string = place.is_int_or_string || schema[INT_OR_STRING] == true;
    let combined = Place { is_in_combination: true, is_int_or_string, ..inner };
    for (name, property) in schema["properties"].as_object().into_iter().flatten() {
        report
            .at(".properties", |report| report.at_key(name, |report| check_schema(property, inner, report)));
    }
    for (keyword, place) in
        [("additionalProperties", inner), ("items", Place { is_in_list: true, ..inner }), ("not", combined)]
    {
        if !schema[keyword].is_null() {
            report.at_field(keyword, |report| check_schema(&schema[keyword], place, report));
        }
    }
    for keyword in COMBINATIONS {
        for (index, part) in items(&schema[keyword]).iter().enumerate() {
            report.at(&format!(".{keyword}[{index}]"), |report| check_schema(part, combined, report));
        }
    }
}

fn check_rule(given: &Value, schema: &Value, place: Place, report: &mut Report) {
    let Ok(rule) = ValidationRule::deserialize(given) else { return report.invalid(given, "must be a rule") };
    let engine = report.engine();
    for (field, source) in
        [("rule", Some(&rule.rule)), ("messageExpression", rule.message_expression.as_ref())]
    {
        let Some(source) = source else { continue };
        let verdict = engine.compile(source.trim()).and_then(|program| {
            if program.uses_previous && place.is_in_list {
                return Err("uses oldSelf within a list, whose items have no earlier selves".to_owned());
            }
            cel::inspect(&engine, &program, schema)
        });
        if let Err(problem) = verdict {
            report.at_field(field, |report| report.invalid(&given[field], problem));
        }
    }
    if rule.message.is_some_and(|message| message.trim().is_empty() || message.trim().contains('\n')) {
        report.at(".message", |report| report.invalid(&given["message"], "must be one line of text"));
    }
    if rule.field_path.is_some_and(|path| follow(schema, &path).is_none()) {
        let message = "must name a field of this schema, such as .size or ['a.b']";
        report.at(".fieldPath", |report| report.invalid(&given["fieldPath"], message));
    }
}

fn follow<'a>(schema: &'a Value, path: &str) -> Option<&'a Value> {
    let (name, rest) = match path.strip_prefix('.') {
        Some(rest) => rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len())),
        None if path.is_empty() => return Some(schema),
        None => path.strip_prefix("['")?.split_once("']")?,
    };
    follow(field_schema(schema, name)?, rest)
}

/// The values that the schema itself holds.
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
    // Comparing each choice with all the others would prove nothing.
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
