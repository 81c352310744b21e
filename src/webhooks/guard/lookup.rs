//! The guard's reads. They go to the API server, since a replica that does not lead has no cache.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use tokio::time::Instant;

use super::Object;
use crate::api::names::label;
use crate::api::{Cluster, Key, Kind, Machine, MetaExt, ObjectMeta, OwnerReference, Resource, Time, wire};
use crate::runtime::Server;

const JSON: &str = "application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// The namespace controller asks about each object of a namespace, and one that is being deleted gains no Cluster. It
/// starts 5 s after a deletion, so an answer of this age cannot be about an earlier namespace of the same name.
const EMPTY_NAMESPACE_LIFETIME: Duration = Duration::from_secs(2);

const MACHINES_PER_PAGE: usize = 20;

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    items: Option<Vec<T>>,
}

pub(super) struct Lookup {
    server: Server,
    /// When each of these was found to have no Cluster.
    empty_namespaces: Mutex<HashMap<String, Instant>>,
}

impl Lookup {
    pub(super) fn new(server: Server) -> Self {
        Self { server, empty_namespaces: Mutex::default() }
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, kind: &Kind, key: &Key) -> anyhow::Result<Option<T>> {
        let read = async { self.server.get(kind, key).await?.as_deref().map(decode).transpose() };
        read.await.with_context(|| format!("reading {} {key}", kind.name))
    }

    pub(super) async fn metadata(&self, kind: &Kind, key: &Key) -> anyhow::Result<Option<ObjectMeta>> {
        Ok(self.get::<Object>(kind, key).await?.map(|object| object.metadata))
    }

    /// Without its topology, which can be large.
    pub(super) async fn cluster(&self, key: &Key) -> anyhow::Result<Option<Cluster>> {
        let json =
            self.server.get(&Cluster::KIND, key).await.with_context(|| format!("reading Cluster {key}"))?;
        let Some(mut json) = json else { return Ok(None) };
        for unused in [["metadata", "managedFields"], ["spec", "topology"]] {
            json = wire::with_field(&json, &unused, None).unwrap_or(json);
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
        let (asked_at, api) = (Instant::now(), Cluster::KIND.api_version());
        let path = format!("/apis/{api}/namespaces/{}/clusters?limit=1", escape(namespace));
        let first = match self.server.read(&path, METADATA_LIST).await {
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

    pub(super) async fn machine_of_pool(
        &self,
        pool: &Key,
        is_wanted: fn(&Machine) -> bool,
    ) -> anyhow::Result<Option<Machine>> {
        let selector = format!("{}={}", label::POOL_NAME, label::value_for(&pool.name));
        let path = format!(
            "/apis/{}/namespaces/{}/machines?labelSelector={}&limit={MACHINES_PER_PAGE}",
            Machine::KIND.api_version(),
            escape(&pool.namespace),
            escape(&selector)
        );
        let mut token = String::new();
        loop {
            let reply = self.server.read(&format!("{path}&continue={}", escape(&token)), JSON).await;
            let page: Page<Machine> = decode(&reply.context("listing Machines")?)?;
            let found = page.items.into_iter().flatten().find(is_wanted);
            token = page.metadata.continue_.unwrap_or_default();
            if found.is_some() || token.is_empty() {
                return Ok(found);
            }
        }
    }

    /// The kind that an owner reference names, if it is a namespaced custom resource.
    pub(super) async fn kind_of(&self, owner: &OwnerReference) -> anyhow::Result<Option<Kind>> {
        #[derive(Deserialize)]
        struct Discovery {
            resources: Vec<Served>,
        }
        #[derive(Deserialize)]
        struct Served {
            name: String,
            kind: String,
            namespaced: bool,
        }

        let Some((group, version)) = owner.api_version.split_once('/') else { return Ok(None) };
        let path = format!("/apis/{}/{}", escape(group), escape(version));
        let discovery: Discovery = decode(&self.server.read(&path, JSON).await?)?;
        let is_named = |served: &Served| served.kind == owner.kind && !served.name.contains('/');
        let served = discovery.resources.into_iter().find(is_named).filter(|served| served.namespaced);
        Ok(served.map(|served| Kind {
            group: group.to_owned().into(),
            version: version.to_owned().into(),
            name: served.kind.into(),
            plural: served.name.into(),
        }))
    }
}

/// Decodes an object's metadata without `managedFields`, which can take many times the object's own size in memory.
pub(super) fn identity<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Identity {
        name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
        finalizers: Option<Vec<String>>,
        owner_references: Option<Vec<OwnerReference>>,
        deletion_timestamp: Option<Time>,
    }

    let found = Identity::deserialize(deserializer)?;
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

/// serde's message could quote the body.
fn decode<T: DeserializeOwned>(body: &str) -> anyhow::Result<T> {
    serde_json::from_str(body).ok().context("the reply cannot be read")
}

fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}
