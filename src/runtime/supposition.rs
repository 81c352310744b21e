//! What-ifs, for a cache that no controller reads.

use std::sync::atomic::{AtomicU64, Ordering};

use http::Method;
use serde_json::Value;

use super::cache::Cache;
use super::server::{ApiError, JSON, Server, collection_path, object_path};
use crate::api::{Key, Kind};

impl Cache {
    /// Holds `object` in place of the server's from now on. Its kind must have been read already.
    pub fn suppose(&self, kind: &Kind, object: &Value) -> Result<(), ApiError> {
        static VERSION: AtomicU64 = AtomicU64::new(u64::MAX / 2);
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = VERSION.fetch_add(1, Ordering::Relaxed).to_string().into();
        self.learn(kind, &object.to_string())
    }
}

impl Server {
    /// What creating the object would store.
    pub async fn try_create(&self, kind: &Kind, key: &Key, object: &Value) -> Result<Value, ApiError> {
        let path = format!("{}?{TRIAL}", collection_path(kind, &key.namespace));
        Ok(serde_json::from_str(&self.write(Method::POST, &path, JSON, object).await?)?)
    }

    /// What a merge patch would store.
    pub async fn try_patch(&self, kind: &Kind, key: &Key, patch: &Value) -> Result<Value, ApiError> {
        let path = format!("{}?{TRIAL}", object_path(kind, key)?);
        Ok(serde_json::from_str(
            &self.write(Method::PATCH, &path, "application/merge-patch+json", patch).await?,
        )?)
    }
}

/// As with kubectl, a misspelt field is refused.
const TRIAL: &str = "dryRun=All&fieldValidation=Strict";
