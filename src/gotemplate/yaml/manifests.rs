//! Reads Kubernetes objects from a file's text, as kubectl does. No error quotes the text.

use capstan_limits::weight;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Result;

/// A group has at most 253 bytes, and a version or a kind 63.
const MAX_NAME_BYTES: usize = 512;

/// Calls `visit` with each JSON or YAML document that is not empty, and stops at the first error. An error from `visit`
/// must complete a sentence that starts with "document 3".
pub fn each_document(text: &str, mut visit: impl FnMut(Value) -> Result<()>) -> Result<()> {
    let mut count = 0;
    let mut visit = |document: Value| {
        if document.is_null() {
            return Ok(());
        }
        count += 1;
        visit(document).map_err(|cause| format!("document {count} {cause}"))
    };
    let text = text.trim_start_matches('\u{feff}');
    let stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    if let Ok(documents) = stream.collect::<serde_json::Result<Vec<&RawValue>>>() {
        return documents.into_iter().try_for_each(|document| visit(read_json(document.get())?));
    }
    // kubectl splits a file at each line that starts with `---`, even where YAML would not see a new document.
    let lines: Vec<&str> = text.lines().flat_map(|line| line.split('\r')).collect();
    let has_text = |line: &&str| {
        line.strip_prefix("---").is_some_and(|rest| !matches!(rest.trim().chars().next(), None | Some('#')))
    };
    if let Some(index) = lines.iter().position(has_text) {
        return Err(format!("line {}: only a comment may follow ---", index + 1));
    }
    let mut lines_before = 0;
    for part in lines.split(|line| line.starts_with("---")) {
        let document = super::read(&(part.join("\n") + "\n"));
        visit(document.map_err(|(line, cause)| format!("line {}: {cause}", lines_before + line))?)?;
        lines_before += part.len() + 1;
    }
    Ok(())
}

fn read_json(json: &str) -> Result<Value> {
    let weight = weight::of_json(json);
    if weight > weight::MAX_OBJECT_BYTES {
        return Err(format!("a document {}", weight::excess(weight, weight::MAX_OBJECT_BYTES)));
    }
    capstan_limits::spend_on_copy(weight)?;
    serde_json::from_str(json)
        .map_err(|_| "a document is nested too deeply, or holds an invalid number or character".to_owned())
}

/// The document itself, or the items of a list. Each has an `apiVersion` and a `kind`.
pub fn objects_in(mut document: Value) -> Result<Vec<Value>> {
    // The kind alone does not decide this, as a custom kind such as AllowList need not be a list.
    let listed = document["kind"].as_str().and_then(|kind| kind.strip_suffix("List")).map(str::to_owned);
    let items = match (document.get_mut("items"), listed) {
        (Some(Value::Null), Some(_)) => Vec::new(),
        (Some(Value::Array(items)), Some(kind)) => {
            let mut items = std::mem::take(items);
            // The list's kind and apiVersion are copied into each item, so their length must be limited.
            if kind.len() > MAX_NAME_BYTES || weight::of_value(&document["apiVersion"]) > MAX_NAME_BYTES {
                return Err("is a list whose apiVersion or kind is too long".to_owned());
            }
            capstan_limits::spend_on_copy(items.len() * weight::MAP)?;
            // The API server leaves the kind and apiVersion out of the items of a typed list, such as a ConfigMapList.
            for item in items.iter_mut().filter_map(Value::as_object_mut).filter(|_| !kind.is_empty()) {
                item.entry("kind").or_insert_with(|| kind.as_str().into());
                item.entry("apiVersion").or_insert_with(|| document["apiVersion"].clone());
            }
            items
        }
        _ => match document {
            Value::Array(items) => items,
            object => {
                let lacking = ["apiVersion", "kind"].into_iter().find(|field| !object[field].is_string());
                return lacking.map_or_else(|| Ok(vec![object]), |field| Err(format!("has no {field}")));
            }
        },
    };
    Ok(items.into_iter().map(objects_in).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}
