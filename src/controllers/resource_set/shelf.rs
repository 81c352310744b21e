//! Checks each version of a Secret or ConfigMap once, however many Clusters and passes need it.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_api::{ClusterResourceSet, Key, Kind, MetaExt, ObjectMeta, PayloadKind, Resource};
use capstan_runtime::{ApiClient, ReconcileError, View, Wait, WaitingFor};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;

use super::Stocked;
use super::payload::{Contents, Flaw, Payload};

/// Each takes a few hundred bytes. Those of deleted objects stay until the map is full.
const MAX_VERDICTS: usize = 20_000;

/// By the UID of the Secret or ConfigMap.
#[derive(Default)]
pub(super) struct Shelf(Mutex<HashMap<String, Checked>>);

#[derive(Clone)]
struct Checked {
    resource_version: Option<String>,
    hash: Option<String>,
    size: Result<usize, Flaw>,
}

impl Shelf {
    pub(super) async fn stock(
        &self,
        view: &View,
        set: &Arc<ClusterResourceSet>,
    ) -> Result<Stocked, ReconcileError> {
        let mut payloads = Vec::new();
        for resource in &set.spec.resources {
            let key = set.metadata.key().sibling(&resource.name);
            let holder = match &resource.kind {
                PayloadKind::Secret => view.metadata::<Secret>(&key).await?.map(|it| (Secret::KIND, it)),
                PayloadKind::ConfigMap => {
                    view.metadata::<ConfigMap>(&key).await?.map(|it| (ConfigMap::KIND, it))
                }
                PayloadKind::Other(_) => None,
            };
            payloads.push(Arc::new(match holder {
                Some((kind, metadata)) => self.check(view.client(), kind, metadata).await?,
                None => Payload::missing(),
            }));
        }
        Ok(Stocked { set: set.clone(), payloads })
    }

    async fn check(
        &self,
        server: &ApiClient,
        kind: Kind,
        metadata: ObjectMeta,
    ) -> Result<Payload, ReconcileError> {
        let known = self.0.lock().get(metadata.uid()).cloned();
        if let Some(known) = known.filter(|known| known.resource_version == metadata.resource_version) {
            return Ok(Payload::new((kind, metadata), known.hash, known.size));
        }
        // If the contents are newer than the metadata, the watch brings their version and this runs again.
        let Some(contents) = fetch(server, &kind, &metadata.key()).await? else {
            return Ok(Payload::missing());
        };
        let verdict = Checked {
            resource_version: metadata.resource_version.clone(),
            size: contents.size(),
            hash: contents.hash,
        };
        let mut verdicts = self.0.lock();
        if verdicts.len() >= MAX_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(metadata.uid().to_owned(), verdict.clone());
        Ok(Payload::new((kind, metadata), verdict.hash, verdict.size))
    }
}

/// Reads a Secret or ConfigMap from the management cluster, and parses its manifests.
pub(super) async fn fetch(
    server: &ApiClient,
    kind: &Kind,
    key: &Key,
) -> Result<Option<Contents>, ReconcileError> {
    let reading = || format!("reading {} {key}", kind.name);
    let Some(json) =
        server.get(kind, key).await.map_err(|error| ReconcileError::Api { request: reading(), error })?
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
