//! Reads objects for the guard. The reads go to the API server, because a replica that is not the leader has no cache.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Context;
use capstan_api::names::label;
use capstan_api::{
    Cluster, Key, Kind, Machine, MetaExt, ObjectMeta, OwnerReference, Resource, Time, raw_json,
};
use capstan_runtime::{ApiClient, Filter, JSON, METADATA_LIST, Pages, list_request};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use tokio::time::Instant;

use super::Object;

/// How long to remember that a namespace has no Cluster. The namespace controller causes a request for each object, and
/// a namespace that is being deleted cannot gain a Cluster. That controller starts 5 s after a namespace is deleted, so
/// an answer of this age cannot be about an earlier namespace of the same name.
const EMPTY_NAMESPACE_LIFETIME: Duration = Duration::from_secs(2);

const MACHINES_PER_PAGE: u32 = 20;

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
}

pub(super) struct Lookup {
    client: ApiClient,
    /// When each namespace was found to have no Cluster.
    empty_namespaces: Mutex<HashMap<String, Instant>>,
}

impl Lookup {
    pub(super) fn new(client: ApiClient) -> Self {
        Self { client, empty_namespaces: Mutex::default() }
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, kind: &Kind, key: &Key) -> anyhow::Result<Option<T>> {
        let read = async { self.client.get(kind, key).await?.as_deref().map(decode).transpose() };
        read.await.with_context(|| format!("reading {} {key}", kind.name))
    }

    pub(super) async fn metadata(&self, kind: &Kind, key: &Key) -> anyhow::Result<Option<ObjectMeta>> {
        Ok(self.get::<Object>(kind, key).await?.map(|object| object.metadata))
    }

    /// Reads a Cluster without its topology, which can be large.
    pub(super) async fn cluster(&self, key: &Key) -> anyhow::Result<Option<Cluster>> {
        let json =
            self.client.get(&Cluster::KIND, key).await.with_context(|| format!("reading Cluster {key}"))?;
        let Some(mut json) = json else { return Ok(None) };
        for unused in [["metadata", "managedFields"], ["spec", "topology"]] {
            json = raw_json::with_field(&json, &unused, None).unwrap_or(json);
        }
        decode(&json).map(Some)
    }

    /// The name of any Cluster in a namespace that is being deleted.
    pub(super) async fn any_cluster(&self, namespace: &str) -> anyhow::Result<Option<String>> {
        {
            let mut empty = self.empty_namespaces.lock();
            empty.retain(|_, found_at| found_at.elapsed() < EMPTY_NAMESPACE_LIFETIME);
            if empty.contains_key(namespace) {
                return Ok(None);
            }
        }
        let asked_at = Instant::now();
        let path = list_request(&Cluster::KIND, &Filter::namespace(namespace), 1, "")?;
        let first = match self.client.read(&path, METADATA_LIST).await {
            // Without the CRD there is no Cluster.
            Err(error) if error.code() == Some(404) => None,
            reply => {
                decode::<Page<Object>>(&reply.context("listing Clusters")?)?.items.unwrap_or_default().pop()
            }
        };
        if first.is_none() {
            self.empty_namespaces.lock().insert(namespace.to_owned(), asked_at);
        }
        Ok(first.map(|cluster| cluster.metadata.name().to_owned()))
    }

    /// The first of the pool's Machines for which `matches` is true.
    pub(super) async fn machine_of_pool(
        &self,
        pool: &Key,
        matches: fn(&Machine) -> bool,
    ) -> anyhow::Result<Option<Machine>> {
        let labels = format!("{}={}", label::POOL_NAME, label::value_for(&pool.name));
        let (kind, filter) = (Machine::KIND, Filter { labels, ..Filter::namespace(&pool.namespace) });
        let mut pages = Pages::new(&self.client, &kind, &filter, JSON, MACHINES_PER_PAGE);
        while let Some(page) = pages.next().await.context("listing Machines")? {
            if let Some(found) = decode::<Page<Machine>>(&page)?.items.into_iter().flatten().find(matches) {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The kind that an owner reference names, if it is a namespaced custom resource.
    pub(super) async fn kind_of(&self, owner: &OwnerReference) -> anyhow::Result<Option<Kind>> {
        if !owner.api_version.contains('/') {
            return Ok(None);
        }
        let served = self.client.served_kinds(&owner.api_version).await?;
        let named = served.into_iter().find(|served| served.kind.name == owner.kind);
        Ok(named.filter(|served| served.is_namespaced).map(|served| served.kind))
    }
}

/// Decodes an object's metadata without `managedFields`, which can take many times the object's own size in memory.
pub(super) fn decode_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct PartialMetadata {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        finalizers: Option<Vec<String>>,
        owner_references: Option<Vec<OwnerReference>>,
        deletion_timestamp: Option<Time>,
    }

    let found = PartialMetadata::deserialize(deserializer)?;
    Ok(ObjectMeta {
        name: found.name,
        namespace: found.namespace,
        uid: found.uid,
        labels: found.labels,
        annotations: found.annotations,
        finalizers: found.finalizers,
        owner_references: found.owner_references,
        deletion_timestamp: found.deletion_timestamp,
        ..ObjectMeta::default()
    })
}

/// Replaces serde's error message, which could quote the body.
fn decode<T: DeserializeOwned>(body: &str) -> anyhow::Result<T> {
    serde_json::from_str(body).ok().context("the reply cannot be read")
}
