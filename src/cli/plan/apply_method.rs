//! What `kubectl apply` sends, and what that makes of a stored object before any webhook sees it.

use capstan_api::Kind;
use serde_json::{Value, json};

use super::diff::{self, LAST_APPLIED};
use super::server_side;

/// Which kind of `kubectl apply` is previewed.
#[derive(Clone)]
pub(super) enum ApplyMethod {
    ClientSide,
    /// With the name of the field manager.
    ServerSide(String),
}

impl ApplyMethod {
    /// What kubectl sends to update `stored`. A client-side apply sends null for each field that the manifest has lost.
    pub(super) fn request(&self, stored: &Value, mut manifest: Value) -> Value {
        if let Self::ClientSide = self {
            let last = stored["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
            let mut last: Value = serde_json::from_str(last).unwrap_or_default();
            // kubectl always sends annotations, since it adds its last-applied annotation.
            if manifest["metadata"]["annotations"].is_null() {
                manifest["metadata"]["annotations"] = json!({});
            }
            if let Some(fields) = last.as_object_mut() {
                fields.remove("status");
            }
            diff::mark_removals(&last, &mut manifest);
        }
        manifest
    }

    /// The object that the API server passes to its webhooks, for a [`request`](Self::request).
    pub(super) fn result(&self, kind: &Kind, mut stored: Value, request: &Value) -> Value {
        match self {
            Self::ServerSide(manager) => {
                server_side::applied(&stored, request, manager, server_side::schema_of(kind))
            }
            Self::ClientSide => {
                json_patch::merge(&mut stored, request);
                stored
            }
        }
    }
}
