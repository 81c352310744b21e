//! Turns a type that derives `JsonSchema` into the schema of a CustomResourceDefinition.
//!
//! The schemas must equal Cluster API's keyword for keyword, which `make conformance` checks. These rules apply:
//!
//! - A field is required unless it has `skip_serializing_if`.
//! - A doc comment is what `kubectl explain` shows. A field that has none gets that of its type.
//! - An optional struct is a plain value if its schema refuses `{}`, and an `Option` if it has required fields.
//! - Lists are atomic, unless a transform such as [`list_map_keys`] says otherwise.
//!
//! After changing a type, run `make crds`.

mod constraints;
mod kubernetes;

use schemars::generate::SchemaSettings;
use schemars::transform::transform_subschemas;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value, json};

pub use self::constraints::*;
pub use self::kubernetes::*;

/// The structural schema of `T`, as a CRD has it under `openAPIV3Schema`.
pub fn of<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::draft07().for_serialize();
    settings.inline_subschemas = true;
    let mut schema = settings.into_generator().subschema_for::<T>();
    make_structural(&mut schema);
    schema.to_value()
}

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn make_structural(schema: &mut Schema) {
    let keywords = schema.ensure_object();
    unwrap_only_alternative(keywords);
    remove_null(keywords);
    flatten_enum(keywords);
    remove_defaults_of_required_fields(keywords);
    if let Some(Value::String(description)) = keywords.get_mut("description") {
        *description = Vec::from_iter(description.split_whitespace()).join(" ");
    }
    if keywords.contains_key("x-kubernetes-int-or-string") {
        return;
    }
    let is_any_object = keywords.get("additionalProperties") == Some(&json!(true));
    if is_any_object {
        keywords.remove("additionalProperties");
    }
    if is_any_object || !keywords.contains_key("type") {
        keywords.insert("x-kubernetes-preserve-unknown-fields".to_owned(), json!(true));
    }
    if keywords.get("type") == Some(&json!("array")) && keywords.remove(NO_LIST_TYPE).is_none() {
        keywords.entry("x-kubernetes-list-type").or_insert(json!("atomic"));
    }
    transform_subschemas(&mut make_structural, schema);
}

/// schemars wraps an `Option`, and an enum that has an untagged variant, in `anyOf`. Only one alternative is real.
fn unwrap_only_alternative(keywords: &mut Map<String, Value>) {
    while let Some(Value::Array(alternatives)) = keywords.get("anyOf") {
        let real = Vec::from_iter(alternatives.iter().filter(|alternative| alternative["type"] != "null"));
        let [Value::Object(only)] = real[..] else { return };
        let only = only.clone();
        keywords.remove("anyOf");
        for (keyword, value) in only {
            keywords.entry(keyword).or_insert(value);
        }
    }
}

/// schemars lets an `Option` be null. In Kubernetes, the field is left out instead.
fn remove_null(keywords: &mut Map<String, Value>) {
    if let Some(Value::Array(types)) = keywords.get("type") {
        let only = types.iter().find(|name| *name != "null").cloned().unwrap_or_default();
        keywords.insert("type".to_owned(), only);
    }
    if let Some(Value::Array(values)) = keywords.get_mut("enum") {
        values.retain(|value| !value.is_null());
    }
}

/// schemars describes an enum whose variants have doc comments with `oneOf`, which a CRD may not use for that.
fn flatten_enum(keywords: &mut Map<String, Value>) {
    let Some(Value::Array(variants)) = keywords.remove("oneOf") else { return };
    let mut values: Vec<Value> = Vec::new();
    for variant in variants {
        values.extend(variant.get("const").cloned());
        values.extend(variant["enum"].as_array().into_iter().flatten().cloned());
    }
    keywords.insert("type".to_owned(), json!("string"));
    keywords.insert("enum".to_owned(), values.into());
}

/// `#[serde(default)]` lets Capstan read an incomplete object. The API server must still refuse one.
fn remove_defaults_of_required_fields(keywords: &mut Map<String, Value>) {
    let Some(Value::Array(mut required)) = keywords.remove("required") else { return };
    required.sort_by(|a, b| a.as_str().cmp(&b.as_str()));
    for name in required.iter().filter_map(Value::as_str) {
        if let Some(Value::Object(field)) = keywords.get_mut("properties").and_then(|all| all.get_mut(name)) {
            field.remove("default");
        }
    }
    keywords.insert("required".to_owned(), required.into());
}
