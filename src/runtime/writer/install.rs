//! Puts a user's manifest into a cluster. It may come from a Secret, so nothing here logs or counts any part of it.

use http::Method;
use serde_json::Value;

use super::UPDATE_MANAGER;
use crate::api::{Key, Kind};
use crate::runtime::server::{ApiError, JSON, Server, collection_path, object_path};

/// An object's own controller may write to it between the read and the replacement.
const TRIES: usize = 3;

/// Creates the object, unless one has its name.
pub async fn create_if_absent(server: &Server, kind: &Kind, key: &Key, body: &Value) -> Result<(), ApiError> {
    match create(server, kind, key, body).await {
        Err(error) if error.code() == Some(409) && !key.name.is_empty() => Ok(()),
        result => result,
    }
}

/// Creates the object, or replaces the one that has its name.
pub async fn overwrite(server: &Server, kind: &Kind, key: &Key, body: &Value) -> Result<(), ApiError> {
    for _ in 1..TRIES {
        match overwrite_once(server, kind, key, body).await {
            Err(error) if error.code() == Some(409) => {}
            result => return result,
        }
    }
    overwrite_once(server, kind, key, body).await
}

async fn overwrite_once(server: &Server, kind: &Kind, key: &Key, body: &Value) -> Result<(), ApiError> {
    let live = if key.name.is_empty() { None } else { server.get(kind, key).await? };
    let Some(live) = live else { return create(server, kind, key, body).await };
    let (live, mut body): (Value, Value) = (serde_json::from_str(&live)?, body.clone());
    if let Some(Value::Object(metadata)) = body.get_mut("metadata") {
        // Without its finalizers and owners, the object would no longer be cleaned up.
        for name in ["resourceVersion", "finalizers", "ownerReferences"] {
            metadata.entry(name).or_insert_with(|| live["metadata"][name].clone());
        }
    }
    let path = format!("{}?fieldManager={UPDATE_MANAGER}", object_path(kind, key)?);
    server.write(Method::PUT, &path, JSON, &body).await.map(drop)
}

async fn create(server: &Server, kind: &Kind, key: &Key, body: &Value) -> Result<(), ApiError> {
    let path = format!("{}?fieldManager={UPDATE_MANAGER}", collection_path(kind, &key.namespace));
    server.write(Method::POST, &path, JSON, body).await.map(drop)
}
