//! The checks of the management cluster as a whole: its CRDs, and objects of Capstan's own kinds.

use anyhow::{Context, Result};
use capstan_api::conditions::name_some;
use capstan_api::names::{label, provider};
use capstan_api::{
    self, ControlPlane, ControlPlaneTemplate, CustomResourceDefinition, Key, Kind, MetaExt, ObjectMeta,
    Resource,
};
use capstan_controllers::take_over::{Finding, Reason};
use capstan_runtime::{ApiClient, Filter, METADATA_LIST, MetadataOnly, Pages};
use serde_json::Value;

const MAX_FIELDS_LISTED: usize = 10;

/// Lists the metadata of the objects of a kind, sorted by namespace and name. Returns `None` if the kind is not served.
pub(super) async fn list(
    client: &ApiClient,
    kind: &Kind,
    namespace: &str,
) -> Result<Option<Vec<ObjectMeta>>> {
    anyhow::ensure!(
        namespace.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-'),
        "{namespace:?} cannot be the name of a namespace"
    );
    let filter = Filter::namespace(namespace);
    let items: Vec<MetadataOnly> = match Pages::new(client, kind, &filter, METADATA_LIST, 500).collect().await
    {
        Err(error) if error.code() == Some(404) => return Ok(None),
        other => other.with_context(|| format!("listing {}", kind.plural))?,
    };
    let mut listed: Vec<ObjectMeta> = items.into_iter().map(|item| item.metadata).collect();
    listed.sort_by_key(MetaExt::key);
    Ok(Some(listed))
}

/// Findings for objects of kinds that only Capstan reconciles.
pub(super) async fn hand_back_findings(client: &ApiClient, namespace: &str) -> Result<Vec<Finding>> {
    let mut found = Vec::new();
    for kind in [ControlPlane::KIND, ControlPlaneTemplate::KIND].into_iter().chain(capstan_api::local::KINDS)
    {
        let keys: Vec<String> =
            list(client, &kind, namespace).await?.iter().flatten().map(|it| it.key().to_string()).collect();
        if !keys.is_empty() {
            let objects = name_some(&kind.name, &Vec::from_iter(keys.iter().map(String::as_str)));
            found.push(Finding::new(Reason::CapstanKind, format!("Only Capstan can reconcile {objects}")));
        }
    }
    Ok(found)
}

/// Findings for CRDs that differ from Capstan's. The CRDs of `providers_left` are not compared.
pub(super) async fn take_over_findings(client: &ApiClient, providers_left: &[&str]) -> Result<Vec<Finding>> {
    let mut ours = capstan_api::crds();
    ours.retain(|crd| providers_left.iter().all(|left| crd["metadata"]["labels"][label::PROVIDER] != *left));
    let mut found = Vec::new();
    for installed in list(client, &CustomResourceDefinition::KIND, "").await?.iter().flatten() {
        let name = installed.name();
        if let Some(own) = ours.iter().find(|crd| crd["metadata"]["name"] == name) {
            let key = Key::cluster_scoped(name);
            let body = client
                .get(&CustomResourceDefinition::KIND, &key)
                .await
                .with_context(|| format!("reading CRD {name}"))?;
            let installed: Option<Value> = body.as_deref().map(serde_json::from_str).transpose()?;
            let mismatches = installed.iter().flat_map(|installed| mismatches(installed, own));
            found.extend(
                mismatches.map(|it| Finding::new(Reason::SchemaMismatch, format!("CRD {name} {it}"))),
            );
        } else if installed.label(label::PROVIDER) == Some(provider::CORE) {
            found.push(Finding::new(Reason::SchemaMismatch, format!("CRD {name} is not one of Capstan's")));
        }
    }
    Ok(found)
}

/// The versions that a CRD serves, each with its name.
fn served_versions(crd: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = crd["spec"]["versions"].as_array().into_iter().flatten();
    all.filter(|version| version["served"] == true).filter_map(|it| Some((it["name"].as_str()?, it)))
}

/// What would be lost, or could not be read, if `ours` took the place of `installed`.
fn mismatches(installed: &Value, ours: &Value) -> Vec<String> {
    let own = |name: &str| served_versions(ours).find(|(own, _)| *own == name).map(|(_, version)| version);
    let stored =
        installed["status"]["storedVersions"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut found: Vec<String> = (stored.filter(|name| own(name).is_none()))
        .map(|name| format!("may have objects stored as {name}, which Capstan cannot read: migrate them"))
        .collect();
    for (storage, _) in served_versions(ours).filter(|(_, version)| version["storage"] == true) {
        if served_versions(installed).all(|(name, _)| name != storage) {
            found.push(format!("does not serve {storage}: upgrade Cluster API first"));
        }
    }
    for (name, version) in served_versions(installed) {
        let Some(own) = own(name) else {
            found.push(format!("serves {name}, and Capstan does not"));
            continue;
        };
        let mut fields = Vec::new();
        collect_dropped_fields(
            &version["schema"]["openAPIV3Schema"],
            &own["schema"]["openAPIV3Schema"],
            "",
            &mut fields,
        );
        if !fields.is_empty() {
            let more = if fields.len() > MAX_FIELDS_LISTED { " and more" } else { "" };
            fields.truncate(MAX_FIELDS_LISTED);
            found.push(format!("has fields in {name} that Capstan would drop: {}{more}", fields.join(", ")));
        }
    }
    found
}

/// Adds to `fields` the path of each field that the schema `theirs` has and the schema `ours` would drop.
fn collect_dropped_fields(theirs: &Value, ours: &Value, path: &str, fields: &mut Vec<String>) {
    for (name, schema) in theirs["properties"].as_object().into_iter().flatten() {
        let path = if path.is_empty() { name.clone() } else { format!("{path}.{name}") };
        match ours["properties"].get(name) {
            Some(own) => collect_dropped_fields(schema, own, &path, fields),
            None if ours["x-kubernetes-preserve-unknown-fields"] == true => {}
            None => fields.push(path),
        }
    }
    for members in ["items", "additionalProperties"].into_iter().filter(|it| theirs[it].is_object()) {
        collect_dropped_fields(&theirs[members], &ours[members], &format!("{path}[]"), fields);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_crd_is_told_from_ours_by_its_versions_and_fields() {
        capstan_api::crds().iter().for_each(|crd| assert_eq!(mismatches(crd, crd), [""; 0]));

        let crd = |name: &str, item: Value| {
            let list = json!({"items": {"properties": item}});
            let open = json!({"x-kubernetes-preserve-unknown-fields": true, "properties": item});
            let schema = json!({"properties": {"spec": {"properties": {"list": list, "open": open}}}});
            let version =
                json!({"name": name, "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
            json!({"spec": {"versions": [version]}, "status": {"storedVersions": [name]}})
        };
        let ours = crd("v2", json!({"a": {}}));
        assert_eq!(mismatches(&crd("v2", json!({})), &ours), [""; 0]);
        assert_eq!(
            mismatches(&crd("v2", json!({"a": {}, "b": {"properties": {"c": {}}}})), &ours),
            ["has fields in v2 that Capstan would drop: spec.list[].b"]
        );
        assert_eq!(
            mismatches(&crd("v1", json!({})), &ours),
            [
                "may have objects stored as v1, which Capstan cannot read: migrate them",
                "does not serve v2: upgrade Cluster API first",
                "serves v1, and Capstan does not",
            ]
        );
    }
}
