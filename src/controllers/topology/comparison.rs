//! Decides whether a template differs from what the topology declares. The provider's webhook may add defaults, so both
//! specs go through a dry run before they are compared.

use capstan_api::MetaExt;
use capstan_api::contract::{ExternalObject, WholeObject};
use capstan_api::names::{annotation, field_manager};
use capstan_runtime::{ApiError, ReconcileError, View, Wait, WaitingFor, dry_run};
use capstan_topology::{Comparison, DesiredObject};
use serde_json::{Value, json};

/// If there is no `live` template, there is nothing to replace, and the result is that the two are the same.
pub async fn compare(
    view: &View,
    desired: DesiredObject,
    live: Option<&ExternalObject<WholeObject>>,
) -> Result<Comparison, Wait> {
    let is_already_applied = |live: &&ExternalObject<WholeObject>| {
        view.declared(&live.kind, &live.metadata, field_manager::TOPOLOGY).equals(&desired.intent)
    };
    let Some(live) = live.filter(|live| !is_already_applied(live)) else {
        return Ok(Comparison { desired, is_same: true });
    };
    let defaulted = async |spec: &Value| {
        let mut intent = json!({"metadata": desired.intent["metadata"], "spec": spec});
        intent["metadata"]["uid"] = live.metadata.uid().into();
        intent["metadata"]["annotations"][annotation::DRY_RUN] = "".into();
        let reply =
            dry_run(view.client(), field_manager::TOPOLOGY, &live.kind, &live.metadata.key(), intent).await;
        reply.map(|mut object| without_empty_values(object["spec"].take()))
    };
    let failed = |error: ApiError| {
        let request = format!("The dry run of {} failed", live.title());
        ReconcileError::Api { request, error }.into_wait(WaitingFor::FreshCache)
    };
    let current = defaulted(&live.fields.0["spec"]).await.map_err(failed)?;
    let is_same = match defaulted(&desired.intent["spec"]).await {
        Ok(changed) => changed == current,
        // The current spec passed its dry run, so the refusal is caused by a difference. Some CRDs forbid any change to
        // a template.
        Err(error) if matches!(error.code(), Some(400 | 403 | 422)) => false,
        Err(error) => return Err(failed(error)),
    };
    Ok(Comparison { desired, is_same })
}

/// Removes nulls and empty lists, because a provider may drop those when it writes an object back. Empty objects are
/// kept, because the mere presence of one can turn a feature on.
fn without_empty_values(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept = fields.into_iter().filter(|(_, value)| !value.is_null() && *value != json!([]));
            kept.map(|(name, value)| (name, without_empty_values(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(without_empty_values).collect(),
        other => other,
    }
}
