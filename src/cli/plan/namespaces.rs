//! The Namespaces that the files given to `capstan plan` would create or change.
//!
//! The API server refuses even a dry run in a namespace that does not exist, so its objects are tried in one that does.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use capstan_api::{Key, Kind};
use capstan_runtime::{ApiClient, ApiError};
use serde_json::Value;

use super::apply_method::ApplyMethod;
use super::input::Document;
use super::report::{Action, Change};

pub(super) const NAMESPACE: Kind = Kind::new("", "v1", "Namespace", "namespaces");

pub(super) struct Namespaces {
    /// What the files change in Namespace objects.
    pub changes: Vec<Change>,
    new: BTreeSet<String>,
    stand_in: String,
}

pub(super) fn is_namespace(object: &Value) -> bool {
    object["apiVersion"] == "v1" && object["kind"] == "Namespace"
}

impl Namespaces {
    /// `own` is the namespace that the user works in.
    pub(super) async fn read(
        client: &ApiClient,
        documents: &[Document],
        method: &ApplyMethod,
        own: &str,
    ) -> Result<Self> {
        let (mut changes, mut new) = (Vec::new(), BTreeSet::new());
        for Document { object, .. } in documents.iter().filter(|document| is_namespace(&document.object)) {
            let key = Key::cluster_scoped(object["metadata"]["name"].as_str().unwrap_or_default());
            let found = match client.get(&NAMESPACE, &key).await {
                // A user with rights in a namespace often may not read the Namespace itself. If it does not exist
                // after all, the dry runs in it say so.
                Err(error) if error.code() == Some(403) => continue,
                other => other.with_context(|| format!("reading Namespace {}", key.name))?,
            };
            if let Some(found) = found {
                let before: Value = serde_json::from_str(&found)?;
                let mut after =
                    method.result(&NAMESPACE, before.clone(), &method.request(&before, object.clone()));
                // The API server keeps these, whatever the manifest says.
                after["metadata"]["labels"]["kubernetes.io/metadata.name"] = key.name.as_str().into();
                after["spec"] = before["spec"].clone();
                changes.extend(Change::update(&NAMESPACE, &key, &before, &after));
            } else {
                changes.push(Change::new(Action::Create, &NAMESPACE, &key));
                new.insert(key.name);
            }
        }
        let stand_in = if new.contains(own) { "default" } else { own }.to_owned();
        Ok(Self { changes, new, stand_in })
    }

    /// Where to try the objects of `namespace`, if that does not exist yet.
    pub(super) fn stand_in_for(&self, namespace: &str) -> Option<String> {
        self.new.contains(namespace).then(|| self.stand_in.clone())
    }
}

/// Returns what creating the object would store, from a dry run in the namespace `stand_in`.
pub(super) async fn try_create_in(
    client: &ApiClient,
    stand_in: &str,
    kind: &Kind,
    key: &Key,
    object: &Value,
) -> Result<Value, ApiError> {
    let mut moved = object.clone();
    (moved["apiVersion"], moved["kind"]) = (kind.api_version().into(), kind.name.as_ref().into());
    moved["metadata"]["namespace"] = stand_in.into();
    // Otherwise a Cluster would be checked against a ClusterClass of the stand-in namespace.
    let mut added_field: Option<(&str, &str)> = None;
    for (parent, marker, field) in
        [("/spec/topology/classRef", "name", "namespace"), ("/spec/topology", "class", "classNamespace")]
    {
        if let Some(fields) =
            moved.pointer_mut(parent).filter(|it| it[marker].is_string() && it[field].is_null())
        {
            fields[field] = key.namespace.as_str().into();
            added_field = Some((parent, field));
        }
    }
    let mut created = match client.try_create(kind, &Key::new(stand_in, &key.name), &moved).await {
        // The stand-in namespace has an object of this name. The API server reports that only after admission and
        // validation, so the object is valid. It is returned without defaults, and with a UID for owner references.
        Err(error) if error.code() == Some(409) => {
            moved["metadata"]["uid"] = format!("new-{}-{}", key.namespace, key.name).into();
            moved
        }
        other => other?,
    };
    created["metadata"]["namespace"] = key.namespace.as_str().into();
    if let Some((parent, field)) = added_field
        && let Some(Value::Object(fields)) = created.pointer_mut(parent)
    {
        fields.remove(field);
    }
    Ok(created)
}
