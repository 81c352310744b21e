//! The old versions' part of a CustomResourceDefinition.

use serde_json::{Map, Value, json};

use super::step::Step;
use super::{OLD_VERSIONS, OldVersion, PATH};
use crate::names::label;
use crate::{ClusterResourceSetBinding, IPAddress, Resource};

/// Marks a schema for [`loosen`], which removes the mark.
const STRICT: &str = "strict";

/// Adds them after the current version, with the webhook that converts them.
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
    fn entry(&self, current: &Value) -> Value {
        let mut schema = current["schema"]["openAPIV3Schema"].clone();
        self.steps.iter().for_each(|step| step.reshape(&mut schema));
        loosen(&mut schema, false);
        let column = |[name, r#type, path]: &[&str; 3]| match name.strip_prefix('+') {
            Some(name) => json!({"name": name, "type": r#type, "jsonPath": path, "priority": 10}),
            None => json!({"name": name, "type": r#type, "jsonPath": path}),
        };
        let mut entry = json!({
            "name": self.name,
            "served": true,
            "storage": false,
            "additionalPrinterColumns": self.columns.iter().map(column).collect::<Value>(),
            "subresources": current["subresources"],
            "schema": {"openAPIV3Schema": schema},
        });
        // Two oddities of upstream's.
        if !(self.kind.group == IPAddress::KIND.group && self.name == "v1alpha1") {
            entry["deprecated"] = true.into();
        }
        if self.kind == ClusterResourceSetBinding::KIND {
            entry["subresources"]["status"] = json!({});
        }
        entry
    }
}

impl Step {
    /// Takes the step on a schema. It ends where the schema does, as that of a recursive type has to.
    fn reshape(&self, schema: &mut Value) {
        match self {
            Self::Within(path, steps) => {
                if let Some(part) = field(schema, path) {
                    steps.iter().for_each(|step| step.reshape(part));
                }
            }
            Self::Each(path, steps) => {
                let parts = field(schema, path).and_then(Value::as_object_mut).into_iter().flatten();
                for (_, part) in
                    parts.filter(|(key, _)| matches!(key.as_str(), "items" | "additionalProperties"))
                {
                    steps.iter().for_each(|step| step.reshape(part));
                }
            }
            Self::Moved(from, to) => {
                if let Some((moved, is_required)) = remove(schema, from) {
                    insert(schema, to, moved);
                    set_required(schema, to, is_required);
                }
            }
            Self::Recast(path, form) => edit(schema, path, |field| *field = form.old_schema(field)),
            Self::OnlyCurrent(path) => _ = remove(schema, path),
            Self::OnlyOld(path, old) => insert(schema, path, old()),
            Self::Strict(path) => edit(schema, path, |field| field[STRICT] = true.into()),
            Self::Without(path, keywords) => edit(schema, path, |field| without(field, keywords)),
            Self::With(path, keywords) => edit(schema, path, |field| json_patch::merge(field, &keywords())),
            Self::Required(path) => set_required(schema, path, true),
            Self::Optional(path) => set_required(schema, path, false),
            Self::ZeroIsUnset(_) | Self::Always(..) | Self::Special { .. } => {}
        }
    }
}

/// Most bounds came with v1beta2. Descriptions go too: they name today's fields, and a Helm release has little room.
fn loosen(schema: &mut Value, is_strict: bool) {
    let is_strict = is_strict || schema[STRICT] == true;
    without(schema, &[STRICT, "description"]);
    if !is_strict {
        without(schema, &["minProperties", "minItems", "minimum", "maximum"]);
        if schema["x-kubernetes-list-type"] == "atomic" {
            without(schema, &["x-kubernetes-list-type"]);
        }
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("items" | "additionalProperties", inner) => loosen(inner, is_strict),
            ("properties", Value::Object(fields)) => {
                // A label selector is Kubernetes' own type.
                fields
                    .iter_mut()
                    .for_each(|(name, field)| loosen(field, is_strict || name == "matchExpressions"));
            }
            _ => {}
        }
    }
}

fn without(schema: &mut Value, keywords: &[&str]) {
    if let Some(present) = schema.as_object_mut() {
        present.retain(|keyword, _| !keywords.contains(&keyword.as_str()));
    }
}

fn field<'a>(schema: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    let mut names = path.split('.').filter(|name| !name.is_empty());
    names.try_fold(schema, |parent, name| parent.get_mut("properties")?.get_mut(name))
}

fn edit(schema: &mut Value, path: &str, change: impl FnOnce(&mut Value)) {
    field(schema, path).map(change);
}

/// Also removes the parents that this leaves with no field. Says whether the field was required.
fn remove(schema: &mut Value, path: &str) -> Option<(Value, bool)> {
    let (parent_path, name) = path.rsplit_once('.').unwrap_or(("", path));
    let parent = field(schema, parent_path)?;
    let removed = parent.get_mut("properties")?.as_object_mut()?.remove(name)?;
    let is_required = parent["required"].as_array().is_some_and(|names| names.contains(&name.into()));
    set_required(parent, name, false);
    if parent["properties"].as_object().is_some_and(Map::is_empty) {
        remove(schema, parent_path);
    }
    Some((removed, is_required))
}

fn insert(schema: &mut Value, path: &str, new: Value) {
    let place = path.split('.').fold(schema, |parent, name| {
        parent["type"] = "object".into();
        &mut parent["properties"][name]
    });
    *place = new;
}

fn set_required(schema: &mut Value, path: &str, is_required: bool) {
    let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
    edit(schema, parent, |parent| {
        let others = parent["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut names: Vec<&str> = others.filter(|other| *other != name).collect();
        names.extend(is_required.then_some(name));
        names.sort_unstable();
        let names: Option<Vec<&str>> = Some(names).filter(|names| !names.is_empty());
        let patch = json!({"required": names});
        json_patch::merge(parent, &patch);
    });
}
