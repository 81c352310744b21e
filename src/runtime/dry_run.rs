//! Asks the server what an apply would leave, after its defaults and its webhooks. Nothing is stored.

use http::Method;
use serde_json::Value;

use super::server::{ApiError, Server, object_path};
use crate::api::{Key, Kind};
use crate::telemetry::METRICS;

/// If there is no such object, the answer is what a new one would be.
pub async fn dry_run(
    server: &Server,
    manager: &str,
    kind: &Kind,
    key: &Key,
    mut intent: Value,
) -> Result<Value, ApiError> {
    intent["apiVersion"] = kind.api_version().into();
    intent["kind"] = kind.name.as_ref().into();
    intent["metadata"]["name"] = key.name.as_str().into();
    let path = format!("{}?dryRun=All&force=true&fieldManager={manager}", object_path(kind, key)?);
    let reply = server.write(Method::PATCH, &path, "application/apply-patch+yaml", &intent).await;
    METRICS.count_write("dry-run", &kind.name, if reply.is_ok() { "sent" } else { "failed" });
    Ok(serde_json::from_str(&reply?)?)
}
