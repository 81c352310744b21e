//! Runs Capstan's Cluster webhooks locally. This is needed when the files also change the Cluster's ClusterClass,
//! because in a dry run the real webhooks see the stored class and not the changed one.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::contract::WholeObject;
use capstan_api::{Cluster, ClusterClass, ObjectRef, Resource};
use capstan_controllers::shared::ClusterApiView;
use capstan_runtime::{ApiError, View};
use capstan_webhooks::admission::{self, ClassLookup, HOOKS, Hook, ObjectsToRead, RelatedObjects};
use serde_json::{Value, json};

fn hooks() -> impl Iterator<Item = &'static Hook> {
    HOOKS.iter().filter(|hook| hook.kind == Cluster::KIND)
}

/// Whether the request was denied by one of these webhooks, and not by a schema or another admission policy.
pub(super) fn is_denial(error: &ApiError) -> bool {
    hooks().any(|hook| error.to_string().contains(&format!("{:?} denied the request", hook.name())))
}

/// Returns the Cluster with its defaults, or fails if a webhook denies it. `view` must show the ClusterClasses as they
/// will be after the files are applied.
pub(super) async fn admit(view: &View, mut cluster: Value, stored: Option<&Value>) -> Result<Value> {
    let (mutating, validating): (Vec<&Hook>, Vec<&Hook>) = hooks().partition(|hook| hook.is_mutating());
    for hook in mutating.into_iter().chain(validating) {
        let operation = if stored.is_some() { "UPDATE" } else { "CREATE" };
        let request =
            json!({"request": {"uid": "", "operation": operation, "object": cluster, "oldObject": stored}});
        let (path, body) = (hook.path(), request.to_string().into_bytes());
        let related = read_related(view, admission::objects_to_read(&path, &body)).await?;
        let review = admission::review(&path, &body, &Ok(related)).context("there is no such webhook")?;
        let response = &review["response"];
        ensure!(
            response["allowed"] == true,
            "{}",
            response["status"]["message"].as_str().unwrap_or_default()
        );
        if let Some(patch) = response["patch"].as_str() {
            let patch: json_patch::Patch = serde_json::from_slice(&BASE64_STANDARD.decode(patch)?)?;
            json_patch::patch(&mut cluster, &patch)?;
        }
    }
    Ok(cluster)
}

/// Reads the other objects that a webhook needs for its decision.
async fn read_related(view: &View, objects_to_read: ObjectsToRead) -> Result<RelatedObjects> {
    let read = async |namespace: &str, reference: &ObjectRef| -> Result<Option<Value>> {
        Ok(view
            .external::<WholeObject>(namespace, reference)
            .await?
            .found()
            .map(|found| found.fields.0.clone()))
    };
    let mut related = RelatedObjects::default();
    for key in objects_to_read.classes {
        let class = view.get::<ClusterClass>(&key).await?;
        related.classes.insert(
            key,
            class.map_or(ClassLookup::Missing, |class| ClassLookup::read(&json!(*class).to_string())),
        );
    }
    if let Some((namespace, reference)) = &objects_to_read.control_plane {
        related.control_plane = read(namespace, reference).await?;
    }
    if let Some(key) = &objects_to_read.control_plane_template_of
        && let Some((kind, name)) = related.classes.get(key).and_then(ClassLookup::own_control_plane_template)
    {
        let reference =
            ObjectRef { api_group: kind.group.into(), kind: kind.name.into(), name: name.to_owned() };
        related.control_plane_template = read(&key.namespace, &reference).await?;
    }
    Ok(related)
}
