//! Previews changes: dry runs of writes, and an overlay of their results on a cache that no controller reads.

use std::sync::atomic::{AtomicU64, Ordering};

use capstan_meta::names::field_manager;
use capstan_meta::{Key, Kind};
use kube::api::{PatchParams, PostParams};
use serde_json::Value;

use super::Cache;
use crate::client::{ApiClient, ApiError, Mutation, dry_run};
use crate::fence::LeaseFence;
use crate::fields::{self, AppliedAnnotation, Tolerance};

impl Cache {
    /// From now on the cache returns `object` instead of the API server's version. Its kind must have been read
    /// already.
    pub fn overlay(&self, kind: &Kind, object: &Value) -> Result<(), ApiError> {
        static VERSION: AtomicU64 = AtomicU64::new(u64::MAX / 2);
        let mut object = object.clone();
        object["metadata"]["resourceVersion"] = VERSION.fetch_add(1, Ordering::Relaxed).to_string().into();
        self.record_response(kind, &object.to_string())
    }
}

impl ApiClient {
    /// Returns what creating the object would store.
    pub async fn try_create(&self, kind: &Kind, key: &Key, object: &Value) -> Result<Value, ApiError> {
        let params = PostParams { dry_run: true, field_manager: None };
        self.send_dry_run(Mutation::create(kind, &key.namespace, &params, object)?).await
    }

    /// Returns what the object would be after the topology controller has applied `intent`. As in the writer, a
    /// provider's defaults are no reason for a write, and a list that the provider has taken over can still be removed.
    pub async fn try_as_topology(&self, kind: &Kind, key: &Key, intent: Value) -> Result<Value, ApiError> {
        let manager = field_manager::TOPOLOGY;
        let mut result = dry_run(self, manager, kind, key, intent.clone()).await?;
        let Some(new) = AppliedAnnotation::for_applying(manager, kind, &intent) else { return Ok(result) };
        let Some(live) = self.get(kind, key).await? else { return Ok(result) };
        let live: Value = serde_json::from_str(&live)?;
        let Some(old) = AppliedAnnotation::read_from(&live) else { return Ok(result) };
        if let Some(removal_patch) = old.removal_patch(manager, &live, &intent, &[]) {
            json_patch::merge(&mut result, &removal_patch);
            return Ok(result);
        }
        let (current, desired) =
            (fields::without_writer_annotations(&live), fields::without_writer_annotations(&result));
        let is_skipped = old.digest == new.digest
            && fields::differences(&current, &desired, manager, Tolerance::EmptyValuesAndDefaults).is_empty();
        Ok(if is_skipped { live } else { result })
    }

    /// Returns what a merge patch would store.
    pub async fn try_patch(&self, kind: &Kind, key: &Key, patch: &Value) -> Result<Value, ApiError> {
        self.send_dry_run(Mutation::merge_patch(kind, key, &PatchParams::default().dry_run(), patch)?).await
    }

    async fn send_dry_run(&self, dry_run: Mutation<'_>) -> Result<Value, ApiError> {
        let reply = self.write(&LeaseFence::always_open(), dry_run.with_strict_validation()?).await?;
        Ok(serde_json::from_str(&reply)?)
    }
}
