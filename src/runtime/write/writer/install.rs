//! Puts a user's manifest into a cluster. It may come from a Secret, so nothing here logs or counts any part of it.

use capstan_meta::{Key, Kind};
use serde_json::Value;

use super::post_params;
use crate::client::{ApiClient, ApiError, Mutation};
use crate::fence::LeaseFence;

/// An object's own controller may write to it between the read and the replacement.
const TRIES: usize = 3;

/// Creates the object, unless one has its name.
pub async fn create_if_absent(
    client: &ApiClient,
    fence: &LeaseFence,
    kind: &Kind,
    key: &Key,
    body: &Value,
) -> Result<(), ApiError> {
    match create(client, fence, kind, key, body).await {
        Err(error) if error.code() == Some(409) && !key.name.is_empty() => Ok(()),
        result => result,
    }
}

/// Creates the object, or replaces the one that has its name.
pub async fn overwrite(
    client: &ApiClient,
    fence: &LeaseFence,
    kind: &Kind,
    key: &Key,
    body: &Value,
) -> Result<(), ApiError> {
    for _ in 1..TRIES {
        match overwrite_once(client, fence, kind, key, body).await {
            Err(error) if error.code() == Some(409) => {}
            result => return result,
        }
    }
    overwrite_once(client, fence, kind, key, body).await
}

async fn overwrite_once(
    client: &ApiClient,
    fence: &LeaseFence,
    kind: &Kind,
    key: &Key,
    body: &Value,
) -> Result<(), ApiError> {
    let live = if key.name.is_empty() { None } else { client.get(kind, key).await? };
    let Some(live) = live else { return create(client, fence, kind, key, body).await };
    let (live, mut body): (Value, Value) = (serde_json::from_str(&live)?, body.clone());
    if let Some(Value::Object(metadata)) = body.get_mut("metadata") {
        // Without its finalizers and owners, the object would no longer be cleaned up.
        for name in ["resourceVersion", "finalizers", "ownerReferences"] {
            metadata.entry(name).or_insert_with(|| live["metadata"][name].clone());
        }
    }
    client.write(fence, Mutation::replace(kind, key, &post_params(), &body)?).await.map(drop)
}

async fn create(
    client: &ApiClient,
    fence: &LeaseFence,
    kind: &Kind,
    key: &Key,
    body: &Value,
) -> Result<(), ApiError> {
    client.write(fence, Mutation::create(kind, &key.namespace, &post_params(), body)?).await.map(drop)
}
