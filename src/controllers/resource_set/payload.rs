//! What one Secret or ConfigMap holds: its digest, and its objects in the order of their creation. No I/O.

use aws_lc_rs::digest::{Context, SHA256};
use capstan_api::names::secret::RESOURCE_SET_TYPE;
use capstan_api::{Key, Kind, ObjectMeta, Resource};
use capstan_gotemplate::yaml::manifests;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::Value;

const MAX_OBJECTS: usize = 2_000;
/// As JSON. The source has 1 MiB at most, but YAML aliases multiply that.
const MAX_BYTES: usize = 8 << 20;

pub(super) const DEFINITION: &str = "CustomResourceDefinition";
/// What other objects need to find when they are created, in order. The rest follows as it is written.
const FIRST: [&str; 10] = [
    "Namespace",
    DEFINITION,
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
/// What `kubectl get -o yaml` adds. Some of it makes the server refuse the object.
const SERVER_FIELDS: [&str; 6] =
    ["resourceVersion", "uid", "creationTimestamp", "generation", "managedFields", "selfLink"];

/// A resource of a set, without its objects. Those are in memory only while they are being installed.
pub(super) struct Payload {
    /// The object that holds it, unless that is missing or is none of a set's business.
    pub holder: Option<(Kind, ObjectMeta)>,
    pub hash: Option<String>,
    /// The bytes of the objects' JSON.
    pub size: Result<usize, Flaw>,
}

pub(super) struct Contents {
    /// `None` if it is none of a set's business.
    pub hash: Option<String>,
    pub manifests: Result<Vec<Manifest>, Flaw>,
}

/// None of these quotes the contents.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Flaw {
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
    /// The name is empty if the server is to make one up.
    pub key: Key,
    /// Text is several times smaller than a parsed tree.
    pub json: Box<str>,
    /// What messages call it.
    pub title: String,
    /// Whether nothing that a server says about it may be repeated.
    pub is_secret: bool,
}

impl Payload {
    pub(super) fn missing() -> Self {
        Self { holder: None, hash: None, size: Err(Flaw::Missing) }
    }

    pub(super) fn new(holder: (Kind, ObjectMeta), hash: Option<String>, size: Result<usize, Flaw>) -> Self {
        Self { holder: hash.is_some().then_some(holder), hash, size }
    }
}

impl Contents {
    pub(super) fn size(&self) -> Result<usize, Flaw> {
        let manifests = self.manifests.as_ref().map_err(Flaw::clone)?;
        Ok(manifests.iter().map(|manifest| manifest.json.len()).sum())
    }

    pub(super) fn in_secret(secret: &Secret) -> Self {
        if secret.type_.as_deref() != Some(RESOURCE_SET_TYPE) {
            return Self { hash: None, manifests: Err(Flaw::WrongType) };
        }
        Self::new::<Secret>(secret.data.iter().flatten().map(|(key, value)| (&**key, &*value.0)).collect())
    }

    pub(super) fn in_config_map(map: &ConfigMap) -> Self {
        let values = map.data.iter().flatten().map(|(key, value)| (&**key, value.as_bytes()));
        let mut payload = Self::new::<ConfigMap>(values.collect());
        // kubectl puts a file there that was saved as UTF-16.
        let is_manifest = |key: &&String| [".yaml", ".yml", ".json"].iter().any(|end| key.ends_with(end));
        if let Some(key) = map.binary_data.iter().flatten().map(|(key, _)| key).find(is_manifest) {
            payload.manifests = Err(Flaw::Unreadable(format!("key {key} is binaryData: save it as UTF-8")));
        }
        payload
    }

    /// `values` are in order of key.
    fn new<K: Resource>(values: Vec<(&str, &[u8])>) -> Self {
        Self {
            hash: Some(hash(&values)),
            manifests: read(&values, K::KIND == Secret::KIND).map_err(Flaw::Unreadable),
        }
    }
}

/// Cluster API compares this with the digest in a Binding, so it has to be the same to the byte.
fn hash(values: &[(&str, &[u8])]) -> String {
    let mut digest = Context::new(&SHA256);
    values.iter().for_each(|(_, value)| digest.update(value));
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
    all.sort_by_key(|manifest| FIRST.iter().position(|kind| *kind == manifest.kind).unwrap_or(FIRST.len()));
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
        if api_version.matches('/').count() > 1 || !api_version.split('/').all(is_plain) {
            return Err("has an apiVersion that is not GROUP/VERSION".to_owned());
        }
        if !key.namespace.is_empty() && !is_plain(&key.namespace) {
            return Err("has a metadata.namespace that is not a DNS name".to_owned());
        }
        if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
            metadata.retain(|name, _| !SERVER_FIELDS.contains(&name.as_str()));
        }
        let title = match is_in_secret || key.name.is_empty() {
            true => place,
            false => format!("{kind} {key}").escape_debug().take(300).collect(),
        };
        let is_secret = is_in_secret || kind == Secret::KIND.name;
        Ok(Self { api_version, kind, key, json: object.to_string().into(), title, is_secret })
    }
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-.".contains(letter))
}
