//! What-ifs, for a cache that no controller reads.

use std::sync::atomic::{AtomicU64, Ordering};

use http::Method;
use serde_json::Value;

use super::cache::Cache;
use super::dry_run;
use super::fields::{self, Leniency, Receipt};
use super::server::{ApiError, JSON, Server, collection_path, object_path};
use crate::api::names::field_manager;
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

    /// What the object would be once the topology controller has declared `intent`. As in the writer, a provider's
    /// defaults are no reason for a write, and a list that the provider has taken over can still be removed.
    pub async fn try_as_topology(&self, kind: &Kind, key: &Key, intent: Value) -> Result<Value, ApiError> {
        let manager = field_manager::TOPOLOGY;
        let mut result = dry_run(self, manager, kind, key, intent.clone()).await?;
        let Some(new) = Receipt::for_applying(manager, kind, &intent) else { return Ok(result) };
        let Some(live) = self.get(kind, key).await? else { return Ok(result) };
        let live: Value = serde_json::from_str(&live)?;
        let Some(old) = Receipt::on(&live) else { return Ok(result) };
        if let Some(removal) = old.removal(manager, &live, &intent, &[]) {
            json_patch::merge(&mut result, &removal);
            return Ok(result);
        }
        let (found, wanted) = (fields::without_notes(&live), fields::without_notes(&result));
        let is_skipped = old.digest == new.digest
            && fields::differences(&found, &wanted, manager, Leniency::EmptiesAndDefaults).is_empty();
        Ok(if is_skipped { live } else { result })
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
