//! Reads the name and the version of an object without decoding the rest of it.

use capstan_meta::Key;
use serde::Deserialize;

/// The few metadata fields that can be read from any reply of an API server, even if the rest does not decode.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObjectHeader {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub deletion_timestamp: Option<String>,
    deletion_grace_period_seconds: Option<i64>,
    finalizers: Vec<String>,
}

impl ObjectHeader {
    pub(crate) fn of(json: &str) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        struct Object {
            #[serde(default)]
            metadata: ObjectHeader,
        }
        Ok(serde_json::from_str::<Object>(json)?.metadata)
    }

    pub(crate) fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// The resource versions of one kind are integers that grow with every write.
    pub(crate) fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }

    /// Whether a finalizer or a grace period keeps the object after a delete request.
    pub(crate) fn survives_delete(&self) -> bool {
        !self.finalizers.is_empty() || self.deletion_grace_period_seconds.is_some_and(|seconds| seconds > 0)
    }
}
