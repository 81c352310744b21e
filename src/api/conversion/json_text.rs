//! Converts an object from JSON text to JSON text, even if its variables are too large or too deep to parse.
//!
//! One failed conversion would break a list or a watch for every namespace. So in such an object, the free-form values
//! and schemas of variables and patches are replaced by placeholders, and are put back as text after the conversion.

use std::collections::BTreeMap;

use capstan_limits::weight;
use serde_json::value::RawValue;
use serde_json::{Map, Value, from_str};

use super::{ProviderVersions, conversion_data, convert};
use crate::raw_json;

/// The fields within `variables` and `patches` that the schema does not describe.
const FREE_FORM: [&str; 11] = [
    "value",
    "default",
    "example",
    "enum",
    "properties",
    "additionalProperties",
    "items",
    "allOf",
    "anyOf",
    "oneOf",
    "not",
];
/// Deeper than any field that a schema describes.
const MAX_DEPTH: usize = 32;
/// The memory to reserve, in multiples of the object: the object itself, and the copies made for `conversion-data`.
const COPIES: usize = 3;
/// Used in place of serde's message, which could quote the object.
const MALFORMED: &str = "the input is not an object of a known shape";

/// Converts the object in `json` to `api_version`. The result has no `managedFields`, because the API server takes only
/// the labels and annotations from the metadata of a reply.
pub fn convert_json(json: &str, api_version: &str, versions: ProviderVersions) -> Result<String, String> {
    let weight = weight::of_json(json);
    capstan_limits::require((COPIES * weight).min(capstan_limits::MAX_BYTES))?;
    let is_parsable = weight <= weight::MAX_OBJECT_BYTES;
    let whole = if is_parsable { raw_json::without_managed_fields(json).ok() } else { None };
    let mut unparsed = Unparsed::default();
    let object = match whole {
        Some(object) => object,
        None => {
            unparsed.prefix = prefix_absent_from(json);
            unparsed.read(json, false, 0).ok_or(MALFORMED)?
        }
    };
    if !object.is_object() {
        return Err(MALFORMED.to_owned());
    }
    let mut converted = convert(object, api_version, versions)?;
    capstan_limits::check()?;
    if unparsed.texts.is_empty() {
        return Ok(converted.to_string());
    }
    // The saved copy would contain the placeholders.
    conversion_data::remove(&mut converted);
    unparsed.put_back(&converted.to_string()).ok_or_else(|| MALFORMED.to_owned())
}

/// A placeholder prefix that `json` cannot contain: its own SHA-256.
fn prefix_absent_from(json: &str) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, json.as_bytes());
    data_encoding::HEXLOWER.encode(digest.as_ref())
}

/// The free-form JSON texts that were not parsed. Each has a placeholder in the parsed object: a string made of
/// `prefix` and the text's index.
#[derive(Default)]
struct Unparsed<'a> {
    prefix: String,
    texts: Vec<&'a str>,
}

impl<'a> Unparsed<'a> {
    /// Parses `json`, with placeholders for its free-form parts. `may_be_free_form` is true below `variables` and
    /// `patches`.
    fn read(&mut self, json: &'a str, may_be_free_form: bool, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        if json.starts_with('[') {
            let items: Vec<&RawValue> = from_str(json).ok()?;
            return items
                .into_iter()
                .map(|item| self.read(item.get(), may_be_free_form, depth + 1))
                .collect();
        }
        if !json.starts_with('{') {
            return from_str(json).ok();
        }
        let mut object = Map::new();
        for (name, field) in from_str::<BTreeMap<String, &RawValue>>(json).ok()? {
            let (text, name) = (field.get(), name.as_str());
            let value = if name == "managedFields" && depth == 1 {
                continue;
            } else if may_be_free_form && FREE_FORM.contains(&name) && text.starts_with(['{', '[']) {
                self.texts.push(text);
                format!("{}{}", self.prefix, self.texts.len() - 1).into()
            } else {
                self.read(text, may_be_free_form || name == "variables" || name == "patches", depth + 1)?
            };
            object.insert(name.to_owned(), value);
        }
        Some(object.into())
    }

    /// Replaces each placeholder in `json` with its text.
    fn put_back(&self, json: &str) -> Option<String> {
        let start = format!("\"{}", self.prefix);
        let mut parts = json.split(&start);
        let mut whole = parts.next()?.to_owned();
        for part in parts {
            let (position, rest) = part.split_once('"')?;
            whole += self.texts.get(position.parse::<usize>().ok()?)?;
            whole += rest;
        }
        Some(whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_that_is_too_large_or_too_deep_to_parse_is_kept_in_both_directions() {
        let large = format!("[{}1]", r#"{"a":1},"#.repeat(30_000));
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        for value in [large, deep] {
            let topology =
                format!(r#"{{"classRef":{{"name":"c"}},"variables":[{{"name":"a","value":{value}}}]}}"#);
            let current = format!(
                r#"{{"apiVersion":"cluster.x-k8s.io/v1beta2","kind":"Cluster","metadata":{{"name":"a"}},"spec":{{"topology":{topology}}}}}"#
            );
            let convert = |json: &str, version: &str| {
                convert_json(json, &format!("cluster.x-k8s.io/{version}"), &|_, _| "v1".to_owned()).unwrap()
            };
            let old = convert(&current, "v1beta1");
            assert_eq!(raw_json::field(&old, &["spec", "topology", "class"]), Some(r#""c""#));
            assert!(old.contains(&value) && !old.contains("conversion-data"));
            assert!(raw_json::field(&convert(&old, "v1beta2"), &["spec", "topology"]) == Some(&topology));
        }
    }
}
