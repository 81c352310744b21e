//! Parses one Secret or ConfigMap into its digest, and its objects in the order in which they are to be created. No
//! I/O.

use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use capstan_api::names::secret::RESOURCE_SET_TYPE;
use capstan_api::{ClusterResourceSet, Key, Kind, ObjectMeta, Resource};
use capstan_gotemplate::yaml::manifests;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::Value;

const MAX_OBJECTS: usize = 2_000;
/// The limit on the size of a resource's objects as JSON. A Secret or a ConfigMap has at most 1 MiB, but YAML aliases
/// can multiply that.
const MAX_BYTES: usize = 8 << 20;

pub(super) const CRD_KIND: &str = "CustomResourceDefinition";
/// The kinds that other objects depend on, in the order of creation. All other objects follow in the order in which
/// they are written.
const CREATED_FIRST: [&str; 10] = [
    "Namespace",
    CRD_KIND,
    "PriorityClass",
    "StorageClass",
    "PersistentVolume",
    "PersistentVolumeClaim",
    // Kubernetes deletes a token's Secret if its ServiceAccount is missing.
    "ServiceAccount",
    "Secret",
    "ConfigMap",
    "LimitRange",
];
/// The fields that `kubectl get -o yaml` adds. They are removed, because some of them make the API server refuse the
/// object.
const SERVER_FIELDS: [&str; 6] =
    ["resourceVersion", "uid", "creationTimestamp", "generation", "managedFields", "selfLink"];

/// A ClusterResourceSet, with one payload for each entry of its `spec.resources`, in the same order.
#[derive(Clone)]
pub(super) struct SetWithPayloads {
    pub set: Arc<ClusterResourceSet>,
    pub payloads: Vec<Arc<Payload>>,
}

/// A summary of one resource of a set. It leaves out the objects, which are in memory only while they are being
/// installed.
pub(super) struct Payload {
    /// The Secret or ConfigMap. `None` if it is missing, or is a Secret of a type that a set may not use.
    pub source: Option<(Kind, ObjectMeta)>,
    pub hash: Option<String>,
    /// The size of the objects' JSON in bytes, or why the objects cannot be read.
    pub size: Result<usize, PayloadError>,
}

/// The parsed contents of a Secret or a ConfigMap.
pub(super) struct Contents {
    /// `None` for a Secret of a type that a set may not use.
    pub hash: Option<String>,
    pub manifests: Result<Vec<Manifest>, PayloadError>,
}

/// No message quotes the contents, which may be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum PayloadError {
    #[error("does not exist")]
    Missing,
    #[error("does not have the type {RESOURCE_SET_TYPE}")]
    WrongType,
    #[error("cannot be read: {0}")]
    Unreadable(String),
}

pub(super) struct Manifest {
    pub api_version: String,
    pub kind: String,
    /// The name is empty if the object has a `generateName`.
    pub key: Key,
    /// The object is kept as text, which is several times smaller than a parsed tree.
    pub json: Box<str>,
    /// How messages refer to the object.
    pub title: String,
    /// Whether the object may contain a secret. If so, the API server's errors about it are not quoted.
    pub is_secret: bool,
}

impl Payload {
    pub(super) fn missing() -> Self {
        Self { source: None, hash: None, size: Err(PayloadError::Missing) }
    }

    pub(super) fn new(
        source: (Kind, ObjectMeta),
        hash: Option<String>,
        size: Result<usize, PayloadError>,
    ) -> Self {
        Self { source: hash.is_some().then_some(source), hash, size }
    }
}

impl Contents {
    pub(super) fn size(&self) -> Result<usize, PayloadError> {
        let manifests = self.manifests.as_ref().map_err(PayloadError::clone)?;
        Ok(manifests.iter().map(|manifest| manifest.json.len()).sum())
    }

    pub(super) fn in_secret(secret: &Secret) -> Self {
        if secret.type_.as_deref() != Some(RESOURCE_SET_TYPE) {
            return Self { hash: None, manifests: Err(PayloadError::WrongType) };
        }
        Self::new::<Secret>(secret.data.iter().flatten().map(|(key, value)| (&**key, &*value.0)).collect())
    }

    pub(super) fn in_config_map(map: &ConfigMap) -> Self {
        let values = map.data.iter().flatten().map(|(key, value)| (&**key, value.as_bytes()));
        let mut payload = Self::new::<ConfigMap>(values.collect());
        // kubectl puts a file into `binaryData` if the file was saved as UTF-16.
        let is_manifest = |key: &&String| [".yaml", ".yml", ".json"].iter().any(|end| key.ends_with(end));
        if let Some(key) = map.binary_data.iter().flatten().map(|(key, _)| key).find(is_manifest) {
            payload.manifests =
                Err(PayloadError::Unreadable(format!("key {key} is binaryData: save it as UTF-8")));
        }
        payload
    }

    /// `values` are in order of key.
    fn new<K: Resource>(values: Vec<(&str, &[u8])>) -> Self {
        Self {
            hash: Some(hash(&values)),
            manifests: read(&values, K::KIND == Secret::KIND).map_err(PayloadError::Unreadable),
        }
    }
}

/// Cluster API compares this digest with the one in a Binding, so both have to compute it in exactly the same way.
fn hash(values: &[(&str, &[u8])]) -> String {
    let mut digest = Context::new(&SHA256);
    for (_, value) in values {
        digest.update(value);
    }
    format!("sha256:{}", data_encoding::HEXLOWER.encode(digest.finish().as_ref()))
}

fn read(values: &[(&str, &[u8])], is_in_secret: bool) -> Result<Vec<Manifest>, String> {
    if values.is_empty() {
        return Err("it has no data".to_owned());
    }
    let (mut all, mut bytes) = (Vec::new(), 0);
    for (key, value) in values {
        let text = str::from_utf8(value).map_err(|_| format!("key {key} is not text: save it as UTF-8"))?;
        let before = all.len();
        let read = manifests::each_document(text, |document| {
            for object in manifests::objects_in(document)? {
                if all.len() == MAX_OBJECTS {
                    return Err(format!("passes the limit of {MAX_OBJECTS} objects for one resource"));
                }
                let place = format!("object {} of key {key}", all.len() - before + 1);
                let manifest = Manifest::new(object, place, is_in_secret)?;
                bytes += manifest.json.len();
                if bytes > MAX_BYTES {
                    return Err(format!("passes the limit of {} MiB for one resource", MAX_BYTES >> 20));
                }
                capstan_limits::require(bytes)?;
                all.push(manifest);
            }
            Ok(())
        });
        read.map_err(|cause| format!("key {key}: {cause}"))?;
    }
    all.sort_by_key(|manifest| {
        CREATED_FIRST.iter().position(|kind| *kind == manifest.kind).unwrap_or(CREATED_FIRST.len())
    });
    Ok(all)
}

impl Manifest {
    fn new(mut object: Value, place: String, is_in_secret: bool) -> Result<Self, String> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned();
        let (api_version, kind) = (text("/apiVersion"), text("/kind"));
        let key = Key::new(text("/metadata/namespace"), text("/metadata/name"));
        if key.name.is_empty() && text("/metadata/generateName").is_empty() {
            return Err("has no metadata.name".to_owned());
        }
        // These become parts of a URL.
        if api_version.matches('/').count() > 1 || !api_version.split('/').all(is_url_safe) {
            return Err("has an apiVersion that is not GROUP/VERSION".to_owned());
        }
        if !key.namespace.is_empty() && !is_url_safe(&key.namespace) {
            return Err("has a metadata.namespace that is not a DNS name".to_owned());
        }
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.retain(|name, _| !SERVER_FIELDS.contains(&name.as_str()));
        }
        let title = if is_in_secret || key.name.is_empty() {
            place
        } else {
            format!("{kind} {key}").escape_debug().take(300).collect()
        };
        let is_secret = is_in_secret || kind == Secret::KIND.name;
        Ok(Self { api_version, kind, key, json: object.to_string().into(), title, is_secret })
    }
}

fn is_url_safe(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter))
}
