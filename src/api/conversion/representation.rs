//! Values that an old version represents differently, such as durations and references.

use serde_json::{Map, Value, json};

use super::difference::Context;
use crate::{SignedDuration, schema};

/// How the old version represents a value.
#[derive(Clone, Copy)]
pub(super) enum Representation {
    /// A number of seconds is a duration string in the old version, such as `1m30s`.
    Duration,
    /// A group, kind and name are a Kubernetes `ObjectReference` in the old version, which includes an API version.
    ProviderRef,
    /// An API version, kind and name are an `ObjectReference` in the old version.
    TemplateRef,
    /// A Node's name is an `ObjectReference` in the old version.
    NodeRef,
    /// A list of objects with a `name` is a map from the name to the other fields in the old version.
    ByName,
    /// A list of `name` and `value` pairs is a map in the old version.
    Arguments,
}

impl Representation {
    pub(super) fn convert_to_old(self, current: Value, context: &Context) -> Value {
        let text = |name: &str| current[name].as_str().unwrap_or_default();
        let in_namespace = |mut reference: Value| {
            if !context.namespace.is_empty() {
                reference["namespace"] = context.namespace.into();
            }
            reference
        };
        match self {
            Self::Duration => {
                current.as_i64().map_or(current.clone(), |seconds| format_duration(seconds).into())
            }
            Self::ProviderRef | Self::TemplateRef | Self::NodeRef if text("name").is_empty() => json!({}),
            Self::ProviderRef => {
                let version = (context.versions)(text("apiGroup"), text("kind"));
                let api_version = format!("{}/{version}", text("apiGroup"));
                let api_version = api_version.trim_start_matches('/');
                in_namespace(json!({"apiVersion": api_version, "kind": text("kind"), "name": text("name")}))
            }
            Self::TemplateRef => in_namespace(current.clone()),
            Self::NodeRef => json!({"apiVersion": "v1", "kind": "Node", "name": text("name")}),
            Self::ByName => named(&current).map(|(name, rest)| (name, Value::from(rest))).collect(),
            Self::Arguments => named(&current)
                .map(|(name, mut rest)| (name, rest.remove("value").unwrap_or_else(|| "".into())))
                .collect(),
        }
    }

    pub(super) fn convert_to_current(self, old: Value) -> Result<Value, String> {
        let keep = |names: &[&str]| -> Value {
            names.iter().filter_map(|name| Some((*name, old.get(name)?.clone()))).collect()
        };
        let mut entries: Vec<(&String, &Value)> = old.as_object().into_iter().flatten().collect();
        entries.sort_by_key(|(name, _)| *name);
        Ok(match self {
            Self::Duration => parse_duration(old.as_str().unwrap_or_default())?.into(),
            Self::ProviderRef => {
                let mut reference = keep(&["kind", "name"]);
                match old["apiVersion"].as_str().unwrap_or_default().split('/').collect::<Vec<_>>()[..] {
                    [_] => {}
                    [group, _] => reference["apiGroup"] = group.into(),
                    _ => return Err(format!("{} is not GROUP/VERSION", old["apiVersion"])),
                }
                reference
            }
            Self::TemplateRef => keep(&["apiVersion", "kind", "name"]),
            Self::NodeRef => keep(&["name"]),
            Self::ByName => {
                let item = |(name, rest): (&String, &Value)| {
                    let mut fields = rest.as_object().cloned().unwrap_or_default();
                    fields.insert("name".to_owned(), name.as_str().into());
                    Value::from(fields)
                };
                entries.into_iter().map(item).collect()
            }
            Self::Arguments => {
                entries.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
            }
        })
    }

    pub(super) fn old_schema(self, current: &Value) -> Value {
        let map_of = |value: Value| json!({"type": "object", "additionalProperties": value});
        match self {
            Self::Duration => schema::of::<String>(),
            Self::ProviderRef | Self::TemplateRef | Self::NodeRef => schema::of::<schema::ObjectReference>(),
            Self::ByName => {
                let mut fields = current["items"]["properties"].as_object().cloned().unwrap_or_default();
                fields.remove("name");
                map_of(json!({"type": "object", "properties": fields}))
            }
            Self::Arguments => map_of(schema::of::<String>()),
        }
    }
}

/// The name and the other fields of each item of a list.
fn named(list: &Value) -> impl Iterator<Item = (String, Map<String, Value>)> {
    list.as_array().into_iter().flatten().filter_map(|item| {
        let mut rest = item.as_object()?.clone();
        Some((rest.remove("name")?.as_str()?.to_owned(), rest))
    })
}

/// Formats a duration as Go does, so that a GitOps tool sees no difference from what Cluster API served.
fn format_duration(seconds: i64) -> String {
    let (sign, total) = (if seconds < 0 { "-" } else { "" }, seconds.unsigned_abs());
    match (total / 3600, total / 60 % 60, total % 60) {
        (0, 0, seconds) => format!("{sign}{seconds}s"),
        (0, minutes, seconds) => format!("{sign}{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{sign}{hours}h{minutes}m{seconds}s"),
    }
}

/// Parses a Go duration into whole seconds. Go allows a fraction on every unit, and the units in any order, so each
/// term is parsed separately.
fn parse_duration(text: &str) -> Result<i64, String> {
    let invalid = || format!("{text:?} is not a duration such as 1m30s");
    let (mut rest, mut total) = (text.strip_prefix(['-', '+']).unwrap_or(text), SignedDuration::ZERO);
    let is_numeric = |letter: char| letter.is_ascii_digit() || letter == '.';
    if rest == "0" {
        return Ok(0);
    }
    loop {
        let unit = rest.find(|letter: char| !is_numeric(letter)).filter(|at| *at > 0).ok_or_else(invalid)?;
        let (term, later) = rest.split_at(rest[unit..].find(is_numeric).map_or(rest.len(), |at| unit + at));
        total = total.saturating_add(format!("0{term}").parse().map_err(|_| invalid())?);
        rest = later;
        if rest.is_empty() {
            let seconds = total.as_secs().min(i32::MAX.into());
            return Ok(if text.starts_with('-') { -seconds } else { seconds });
        }
    }
}
