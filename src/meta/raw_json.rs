//! Reads and edits an object's JSON without parsing what is not needed, such as `managedFields`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Result, Value, from_str};

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// The text of a nested field. Nothing but the keys on the way to it is parsed.
pub fn field<'a>(json: &'a str, path: &[&str]) -> Option<&'a str> {
    path.iter().try_fold(json, |json, name| Some(from_str::<Fields>(json).ok()?.remove(*name)?.get()))
}

/// The text with a nested field set or removed. `None` if the field's parent is not an object.
pub fn with_field(json: &str, path: &[&str], value: Option<&str>) -> Option<String> {
    let (name, rest) = path.split_first()?;
    let inner;
    let mut fields: Fields = from_str(json).ok()?;
    let value = if rest.is_empty() {
        value
    } else {
        inner = with_field(fields.get(*name)?.get(), rest, value)?;
        Some(inner.as_str())
    };
    match value {
        Some(value) => fields.insert((*name).to_owned(), from_str(value).ok()?),
        None => fields.remove(*name),
    };
    serde_json::to_string(&fields).ok()
}

/// Parses an object, except for `metadata.managedFields`.
pub fn without_managed_fields(json: &str) -> Result<Value> {
    read(json, |_| Ok(None))
}

/// Parses an object. In `managedFields`, only the entries of Apply operations keep their `fieldsV1`.
pub fn with_applied_fields(json: &str) -> Result<Value> {
    #[derive(Deserialize)]
    struct Record {
        operation: Option<String>,
    }
    let record = |json: &RawValue| match from_str::<Record>(json.get())?.operation.as_deref() {
        Some("Apply") => from_str(json.get()),
        _ => map_fields(json.get(), |name, field| (name != "fieldsV1").then(|| from_str(field)).transpose()),
    };
    read(json, |records| {
        from_str::<Vec<&RawValue>>(records)?.into_iter().map(record).collect::<Result<_>>().map(Some)
    })
}

/// Parses an object, and lets `managed_fields` parse or drop that field.
fn read(json: &str, managed_fields: impl Fn(&str) -> Result<Option<Value>>) -> Result<Value> {
    let of_metadata = |name: &str, field: &str| match name {
        "managedFields" if field.starts_with('[') => managed_fields(field),
        _ => from_str(field).map(Some),
    };
    map_fields(json, |name, field| match name {
        "metadata" => map_fields(field, of_metadata).map(Some),
        _ => from_str(field).map(Some),
    })
}

/// Parses each field of a JSON object with `read`, which is given the name and the text. `None` drops the field.
fn map_fields(json: &str, read: impl Fn(&str, &str) -> Result<Option<Value>>) -> Result<Value> {
    if !json.trim_start().starts_with('{') {
        return from_str(json);
    }
    let fields: Fields = from_str(json)?;
    let mut kept = serde_json::Map::new();
    for (name, field) in fields {
        if let Some(value) = read(&name, field.get())? {
            kept.insert(name, value);
        }
    }
    Ok(Value::Object(kept))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_but_managed_fields_is_left_out() {
        let records = ["Apply", "Update"]
            .map(|it| json!({"manager": "a", "operation": it, "fieldsV1": {"f:spec": {}}}));
        let object =
            |metadata| json!({"metadata": metadata, "spec": {"managedFields": [1], "metadata": null}});
        let json = format!("{:#}", object(json!({"name": "a", "managedFields": records})));
        assert_eq!(without_managed_fields(&json).unwrap(), object(json!({"name": "a"})));
        let kept = json!([records[0], {"manager": "a", "operation": "Update"}]);
        assert_eq!(with_applied_fields(&json).unwrap(), object(json!({"name": "a", "managedFields": kept})));
    }
}
