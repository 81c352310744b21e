//! Asks the server what an apply would store, after its defaults and its webhooks. Nothing is stored.

use capstan_meta::{Key, Kind};
use kube::api::PatchParams;
use serde_json::Value;

use super::{ApiClient, ApiError, Mutation};
use crate::fence::LeaseFence;
use crate::telemetry::METRICS;

/// If there is no such object, the result is the object that would be created.
pub async fn dry_run(
    client: &ApiClient,
    manager: &str,
    kind: &Kind,
    key: &Key,
    mut intent: Value,
) -> Result<Value, ApiError> {
    intent["apiVersion"] = kind.api_version().into();
    intent["kind"] = kind.name.as_ref().into();
    intent["metadata"]["name"] = key.name.as_str().into();
    let apply = Mutation::apply(kind, key, &PatchParams::apply(manager).force().dry_run(), &intent)?;
    let reply = client.write(&LeaseFence::always_open(), apply).await;
    METRICS.count_write("dry-run", &kind.name, if reply.is_ok() { "sent" } else { "failed" });
    Ok(serde_json::from_str(&reply?)?)
}
