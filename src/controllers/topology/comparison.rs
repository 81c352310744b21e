//! Whether a template would really change. Its provider may default it, so both sides go through a dry run.

use capstan_api::MetaExt;
use capstan_api::contract::{ExternalObject, Whole};
use capstan_api::names::{annotation, field_manager};
use capstan_runtime::{View, Wait, WaitingFor, dry_run};
use capstan_topology::{Comparison, Wanted};
use serde_json::{Value, json};

/// With no `live` template there is nothing to replace.
pub async fn compare(
    view: &View,
    wanted: Wanted,
    live: Option<&ExternalObject<Whole>>,
) -> Result<Comparison, Wait> {
    let is_known = |live: &&ExternalObject<Whole>| {
        view.declared(&live.kind, &live.metadata, field_manager::TOPOLOGY).equals(&wanted.intent)
    };
    let Some(live) = live.filter(|live| !is_known(live)) else {
        return Ok(Comparison { wanted, is_same: true });
    };
    let outcome = async |spec: &Value| {
        let mut intent = json!({"metadata": wanted.intent["metadata"], "spec": spec});
        intent["metadata"]["uid"] = live.metadata.uid().into();
        intent["metadata"]["annotations"][annotation::DRY_RUN] = "".into();
        let reply =
            dry_run(view.client(), field_manager::TOPOLOGY, &live.kind, &live.metadata.key(), intent).await;
        reply.map(|mut object| without_empties(object["spec"].take()))
    };
    let failed =
        |error| Wait::new(WaitingFor::FreshCache, format!("The dry run of {} failed: {error}", live.title()));
    let current = outcome(&live.fields.0["spec"]).await.map_err(failed)?;
    let is_same = match outcome(&wanted.intent["spec"]).await {
        Ok(changed) => changed == current,
        // The template as it is has passed, so this is about the difference. Some CRDs forbid any.
        Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => false,
        Err(error) => return Err(failed(error)),
    };
    Ok(Comparison { wanted, is_same })
}

/// A provider that writes an object back may drop its empty lists. An empty object can be a switch, and counts.
fn without_empties(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([]));
            kept.map(|(name, value)| (name, without_empties(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_empties).collect(),
        other => other,
    }
}
