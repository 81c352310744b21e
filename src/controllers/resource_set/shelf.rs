//! Checks each version of a Secret or ConfigMap once, however many Clusters and passes need it.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use parking_lot::Mutex;

use super::Stocked;
use super::payload::{Contents, Flaw, Payload};
use crate::api::{ClusterResourceSet, Key, Kind, MetaExt, ObjectMeta, PayloadKind, Resource};
use crate::limits;
use crate::runtime::{Hold, Server, View, WaitingFor};

/// Each takes a few hundred bytes. Those of deleted objects stay until the map is full.
const MAX_VERDICTS: usize = 20_000;

/// By the UID of the Secret or ConfigMap.
#[derive(Default)]
pub(super) struct Shelf(Mutex<HashMap<String, Verdict>>);

#[derive(Clone)]
struct Verdict {
    resource_version: Option<String>,
    hash: Option<String>,
    size: Result<usize, Flaw>,
}

impl Shelf {
    pub(super) async fn stock(&self, view: &View, set: &Arc<ClusterResourceSet>) -> anyhow::Result<Stocked> {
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
                Some((kind, metadata)) => self.check(view.server(), kind, metadata).await?,
                None => Payload::missing(),
            }));
        }
        Ok(Stocked { set: set.clone(), payloads })
    }

    async fn check(&self, server: &Server, kind: Kind, metadata: ObjectMeta) -> anyhow::Result<Payload> {
        let known = self.0.lock().get(metadata.uid()).cloned();
        if let Some(known) = known.filter(|known| known.resource_version == metadata.resource_version) {
            return Ok(Payload::new((kind, metadata), known.hash, known.size));
        }
        // If the contents are newer than the metadata, the watch brings their version and this runs again.
        let Some(contents) = fetch(server, &kind, &metadata.key()).await? else {
            return Ok(Payload::missing());
        };
        let verdict = Verdict {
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
pub(super) async fn fetch(server: &Server, kind: &Kind, key: &Key) -> anyhow::Result<Option<Contents>> {
    let reading = || format!("reading {} {key}", kind.name);
    let Some(json) = server.get(kind, key).await.with_context(reading)? else { return Ok(None) };
    let parse = || {
        if *kind == Secret::KIND {
            serde_json::from_str(&json).map(|secret| Contents::in_secret(&secret))
        } else {
            serde_json::from_str(&json).map(|map| Contents::in_config_map(&map))
        }
    };
    let parsed = limits::separately(parse)
        .map_err(|exceeded| Hold::new(WaitingFor::FreshCache, exceeded))
        .with_context(reading)?;
    // serde's message would quote the object.
    parsed.ok().map(Some).context("it does not decode").with_context(reading)
}
