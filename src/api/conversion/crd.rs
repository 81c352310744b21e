//! Adds the old API versions to a CustomResourceDefinition, deriving their schemas from the current one.

use serde_json::{Map, Value, json};

use super::difference::Difference;
use super::{Column, OLD_VERSIONS, OldVersion, PATH};
use crate::names::label;
use crate::{ClusterResourceSetBinding, IPAddress, Resource};

/// A temporary keyword that tells [`remove_bounds`] to keep a schema's bounds. That function also removes the keyword.
const KEEP_BOUNDS: &str = "strict";

/// Adds the kind's old versions after the current one, and the webhook that converts between them.
pub(crate) fn with_old_versions(mut crd: Value) -> Value {
    let current = crd["spec"]["versions"][0].clone();
    let old = OLD_VERSIONS.iter().filter(|old| crd["spec"]["names"]["kind"] == *old.kind.name);
    let old: Vec<Value> = old.map(|old| old.entry(&current)).collect();
    if old.is_empty() {
        return crd;
    }
    if crd["metadata"]["labels"].get(label::CONTRACT_V1BETA2).is_some() {
        crd["metadata"]["labels"][label::CONTRACT_V1BETA1] = "v1beta1".into();
    }
    crd["spec"]["versions"] = [current].into_iter().chain(old).collect();
    let service =
        json!({"namespace": "capi-system", "name": "capi-webhook-service", "port": 443, "path": PATH});
    crd["spec"]["conversion"] = json!({
        "strategy": "Webhook",
        "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": {"service": service}},
    });
    crd
}

impl OldVersion {
    /// This version's entry in the CRD's `spec.versions`, given the current version's entry.
    fn entry(&self, current: &Value) -> Value {
        let mut schema = current["schema"]["openAPIV3Schema"].clone();
        for difference in self.differences {
            difference.apply_to_schema(&mut schema);
        }
        remove_bounds(&mut schema, false);
        let column = |column: &Column| {
            let mut json = json!({"name": column.name, "type": column.r#type, "jsonPath": column.path});
            if column.is_wide {
                json["priority"] = 10.into();
            }
            json
        };
        let mut entry = json!({
            "name": self.name,
            "served": true,
            "storage": false,
            "additionalPrinterColumns": self.columns.iter().map(column).collect::<Value>(),
            "subresources": current["subresources"],
            "schema": {"openAPIV3Schema": schema},
        });
        // Both exceptions match upstream's CRDs.
        if !(self.kind.group == IPAddress::KIND.group && self.name == "v1alpha1") {
            entry["deprecated"] = true.into();
        }
        if self.kind == ClusterResourceSetBinding::KIND {
            entry["subresources"]["status"] = json!({});
        }
        entry
    }
}

impl Difference {
    /// Changes a schema towards the old version. A path that the schema lacks is skipped, which ends the recursion for
    /// a recursive type.
    fn apply_to_schema(&self, schema: &mut Value) {
        match self {
            Self::Within(path, differences) => {
                if let Some(part) = field(schema, path) {
                    for difference in *differences {
                        difference.apply_to_schema(part);
                    }
                }
            }
            Self::Each(path, differences) => {
                let parts = field(schema, path).and_then(Value::as_object_mut).into_iter().flatten();
                for (_, part) in
                    parts.filter(|(key, _)| matches!(key.as_str(), "items" | "additionalProperties"))
                {
                    for difference in *differences {
                        difference.apply_to_schema(part);
                    }
                }
            }
            Self::Moved(from, to) => {
                if let Some((moved, is_required)) = remove_field(schema, from) {
                    insert_field(schema, to, moved);
                    set_required(schema, to, is_required);
                }
            }
            Self::OldFormat(path, representation) => {
                edit_field(schema, path, |field| *field = representation.old_schema(field))
            }
            Self::OnlyCurrent(path) => _ = remove_field(schema, path),
            Self::OnlyOld(path, old) => insert_field(schema, path, old()),
            Self::OldSchemaKeepsBounds(path) => {
                edit_field(schema, path, |field| field[KEEP_BOUNDS] = true.into())
            }
            Self::WithoutKeywords(path, keywords) => {
                edit_field(schema, path, |field| remove_keywords(field, keywords))
            }
            Self::WithKeywords(path, keywords) => {
                edit_field(schema, path, |field| json_patch::merge(field, &keywords()))
            }
            Self::Required(path) => set_required(schema, path, true),
            Self::Optional(path) => set_required(schema, path, false),
            Self::ZeroIsUnset(_) | Self::AlwaysSet(..) | Self::Custom { .. } => {}
        }
    }
}

/// Removes the bounds that the old versions lack, as most came with v1beta2. Also removes descriptions, because they
/// name the current fields, and because the size of a Helm release is limited.
fn remove_bounds(schema: &mut Value, keeps_bounds: bool) {
    let keeps_bounds = keeps_bounds || schema[KEEP_BOUNDS] == true;
    remove_keywords(schema, &[KEEP_BOUNDS, "description"]);
    if !keeps_bounds {
        remove_keywords(schema, &["minProperties", "minItems", "minimum", "maximum"]);
        if schema["x-kubernetes-list-type"] == "atomic" {
            remove_keywords(schema, &["x-kubernetes-list-type"]);
        }
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("items" | "additionalProperties", inner) => remove_bounds(inner, keeps_bounds),
            ("properties", Value::Object(fields)) => {
                // A label selector is Kubernetes' own type, so its schema is the same in every version.
                for (name, field) in fields {
                    remove_bounds(field, keeps_bounds || name == "matchExpressions");
                }
            }
            _ => {}
        }
    }
}

fn remove_keywords(schema: &mut Value, keywords: &[&str]) {
    if let Some(present) = schema.as_object_mut() {
        present.retain(|keyword, _| !keywords.contains(&keyword.as_str()));
    }
}

/// The schema of the field at a dotted path.
fn field<'a>(schema: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    let mut names = path.split('.').filter(|name| !name.is_empty());
    names.try_fold(schema, |parent, name| parent.get_mut("properties")?.get_mut(name))
}

fn edit_field(schema: &mut Value, path: &str, change: impl FnOnce(&mut Value)) {
    if let Some(field) = field(schema, path) {
        change(field);
    }
}

/// Removes a field, and any parent that then has no fields. Returns the field's schema, and whether it was required.
fn remove_field(schema: &mut Value, path: &str) -> Option<(Value, bool)> {
    let (parent_path, name) = path.rsplit_once('.').unwrap_or(("", path));
    let parent = field(schema, parent_path)?;
    let removed = parent.get_mut("properties")?.as_object_mut()?.remove(name)?;
    let is_required = parent["required"].as_array().is_some_and(|names| names.contains(&name.into()));
    set_required(parent, name, false);
    if parent["properties"].as_object().is_some_and(Map::is_empty) {
        remove_field(schema, parent_path);
    }
    Some((removed, is_required))
}

fn insert_field(schema: &mut Value, path: &str, new: Value) {
    let place = path.split('.').fold(schema, |parent, name| {
        parent["type"] = "object".into();
        &mut parent["properties"][name]
    });
    *place = new;
}

fn set_required(schema: &mut Value, path: &str, is_required: bool) {
    let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
    edit_field(schema, parent, |parent| {
        let others = parent["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut names: Vec<&str> = others.filter(|other| *other != name).collect();
        names.extend(is_required.then_some(name));
        names.sort_unstable();
        let names: Option<Vec<&str>> = Some(names).filter(|names| !names.is_empty());
        let patch = json!({"required": names});
        json_patch::merge(parent, &patch);
    });
}
