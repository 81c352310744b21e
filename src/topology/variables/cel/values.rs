//! Converts a JSON value to CEL, with the types that its schema implies.

use std::collections::HashMap;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube_cel::cel::{Value as Cel, functions};
use serde_json::Value;

use crate::variables::{field_schema, formats, keywords};

pub(super) fn convert(value: &Value, schema: &Value) -> Cel {
    match value {
        Value::Null => Cel::Null,
        Value::Bool(flag) => Cel::Bool(*flag),
        Value::Number(number) => match keywords::whole(number) {
            Some(integer) if schema["type"] != "number" => Cel::Int(integer),
            _ => Cel::Float(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => formatted(text, schema).unwrap_or_else(|| text.as_str().into()),
        Value::Array(items) => {
            Cel::List(Arc::new(items.iter().map(|it| convert(it, &schema["items"])).collect()))
        }
        Value::Object(fields) => {
            let typed = fields.iter().map(|(name, field)| {
                (name.clone(), convert(field, field_schema(schema, name).unwrap_or(&Value::Null)))
            });
            typed.collect::<HashMap<String, Cel>>().into()
        }
    }
}

/// Converts a string to bytes, a timestamp or a duration, if its `format` calls for that and it can be parsed.
fn formatted(text: &str, schema: &Value) -> Option<Cel> {
    match schema["format"].as_str()? {
        "byte" => Some(Cel::Bytes(BASE64_STANDARD.decode(text).ok()?.into())),
        "date" => functions::timestamp(format!("{text}T00:00:00Z").into()).ok(),
        "date-time" => functions::timestamp(text.to_owned().into()).ok(),
        "duration" => functions::duration(format!("{:.9}s", formats::duration_seconds(text)?).into()).ok(),
        _ => None,
    }
}
