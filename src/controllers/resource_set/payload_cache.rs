//! Parses each version of a Secret or a ConfigMap once to get its digest and size, however many Clusters and reconciles
//! need those.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_api::{ClusterResourceSet, Key, Kind, MetaExt, ObjectMeta, PayloadKind, Resource};
use capstan_runtime::{ApiClient, ReconcileError, View, Wait, WaitingFor};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;

use super::payload::{Contents, Payload, PayloadError, SetWithPayloads};

/// An entry takes a few hundred bytes. The entries of deleted objects stay until the cache is full, and it is then
/// emptied.
const MAX_ENTRIES: usize = 20_000;

/// The key is the UID of the Secret or ConfigMap.
#[derive(Default)]
pub(super) struct PayloadCache(Mutex<HashMap<String, CacheEntry>>);

#[derive(Clone)]
struct CacheEntry {
    resource_version: Option<String>,
    hash: Option<String>,
    size: Result<usize, PayloadError>,
}

impl PayloadCache {
    pub(super) async fn read_payloads(
        &self,
        view: &View,
        set: &Arc<ClusterResourceSet>,
    ) -> Result<SetWithPayloads, ReconcileError> {
        let mut payloads = Vec::new();
        for resource in &set.spec.resources {
            let key = set.metadata.key().sibling(&resource.name);
            let source = match &resource.kind {
                PayloadKind::Secret => view.metadata::<Secret>(&key).await?.map(|it| (Secret::KIND, it)),
                PayloadKind::ConfigMap => {
                    view.metadata::<ConfigMap>(&key).await?.map(|it| (ConfigMap::KIND, it))
                }
                PayloadKind::Other(_) => None,
            };
            payloads.push(Arc::new(match source {
                Some((kind, metadata)) => self.check(view.client(), kind, metadata).await?,
                None => Payload::missing(),
            }));
        }
        Ok(SetWithPayloads { set: set.clone(), payloads })
    }

    async fn check(
        &self,
        client: &ApiClient,
        kind: Kind,
        metadata: ObjectMeta,
    ) -> Result<Payload, ReconcileError> {
        let known = self.0.lock().get(metadata.uid()).cloned();
        if let Some(known) = known.filter(|known| known.resource_version == metadata.resource_version) {
            return Ok(Payload::new((kind, metadata), known.hash, known.size));
        }
        // The contents may be newer than the metadata. If so, the watch delivers the newer version, and this runs
        // again.
        let Some(contents) = fetch(client, &kind, &metadata.key()).await? else {
            return Ok(Payload::missing());
        };
        let entry = CacheEntry {
            resource_version: metadata.resource_version.clone(),
            size: contents.size(),
            hash: contents.hash,
        };
        let mut entries = self.0.lock();
        if entries.len() >= MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(metadata.uid().to_owned(), entry.clone());
        Ok(Payload::new((kind, metadata), entry.hash, entry.size))
    }
}

/// Reads a Secret or ConfigMap from the management cluster, and parses its manifests.
pub(super) async fn fetch(
    client: &ApiClient,
    kind: &Kind,
    key: &Key,
) -> Result<Option<Contents>, ReconcileError> {
    let reading = || format!("reading {} {key}", kind.name);
    let Some(json) =
        client.get(kind, key).await.map_err(|error| ReconcileError::Api { request: reading(), error })?
    else {
        return Ok(None);
    };
    let parse = || {
        if *kind == Secret::KIND {
            serde_json::from_str(&json).map(|secret| Contents::in_secret(&secret))
        } else {
            serde_json::from_str(&json).map(|map| Contents::in_config_map(&map))
        }
    };
    let parsed = capstan_limits::separately(parse)
        .map_err(|exceeded| Wait::new(WaitingFor::FreshCache, format!("{}: {exceeded}", reading())))?;
    // serde's message would quote the object.
    parsed.map(Some).map_err(|_| ReconcileError::Failed(format!("{}: it does not decode", reading())))
}
