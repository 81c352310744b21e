//! Reads the other objects that admission rules depend on. It asks the API server each time: a replica that is not the
//! leader has no cache, and a cached class could be older than one that was applied a moment ago.

use std::time::Duration;

use anyhow::Context;
use capstan_api::{Cluster, ClusterClass, IPAddressClaim, Key, ObjectRef, Resource, raw_json};
use capstan_limits::weight;
use capstan_runtime::{ApiClient, Filter, JSON, Pages};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::admission::{self, ClassLookup, ClusterOfClass, ObjectsToRead, RelatedObjects};

/// The API server waits 10 s for a hook, and the rules need some of that.
const TIME_LIMIT: Duration = Duration::from_secs(6);
const PAGE_SIZE: u32 = 250;

#[derive(Clone)]
pub(super) struct FactsReader {
    pub client: ApiClient,
    /// The only namespace that the manager may read, or empty for all.
    pub namespace: String,
}

impl FactsReader {
    pub(super) async fn fetch(&self, objects_to_read: &ObjectsToRead) -> anyhow::Result<RelatedObjects> {
        let reads = async {
            let mut related = RelatedObjects::default();
            for key in &objects_to_read.classes {
                let class = self.class(key).await.with_context(|| format!("reading ClusterClass {key}"))?;
                related.classes.insert(key.clone(), class);
            }
            if let Some(key) = &objects_to_read.control_plane_template_of
                && let Some((kind, name)) =
                    related.classes.get(key).and_then(ClassLookup::own_control_plane_template)
            {
                let template = self.client.get(&kind, &key.sibling(name)).await;
                let template = template.with_context(|| format!("reading {} {name}", kind.name))?;
                related.control_plane_template = decode_object(template).await?;
            }
            if let Some(class) = &objects_to_read.clusters_of_class {
                related.clusters = self.clusters(class).await.context("listing Clusters")?;
            }
            if let Some((namespace, reference)) =
                objects_to_read.control_plane.as_ref().filter(|it| self.may_read(&it.0))
            {
                let object = self.external(namespace, reference).await;
                related.control_plane =
                    object.with_context(|| format!("reading {} {}", reference.kind, reference.name))?;
            }
            if let Some(key) = objects_to_read.claim.as_ref().filter(|key| self.may_read(&key.namespace)) {
                let claim = self.client.get(&IPAddressClaim::KIND, key).await;
                let claim = claim.with_context(|| format!("reading IPAddressClaim {key}"))?;
                related.claim = decode_object(claim).await?;
            }
            Ok(related)
        };
        let late = || format!("the API server gave no answer within {} s", TIME_LIMIT.as_secs());
        tokio::time::timeout(TIME_LIMIT, reads).await.ok().with_context(late)?
    }

    fn may_read(&self, namespace: &str) -> bool {
        self.namespace.is_empty() || self.namespace == namespace
    }

    async fn class(&self, key: &Key) -> anyhow::Result<ClassLookup> {
        if !self.may_read(&key.namespace) {
            return Ok(ClassLookup::NotWatched);
        }
        let Some(mut body) = self.client.get(&ClusterClass::KIND, key).await? else {
            return Ok(ClassLookup::Missing);
        };
        body = raw_json::with_field(&body, &["metadata", "managedFields"], None).unwrap_or(body);
        // The status repeats the variables' schemas, and is needed only if an extension defines some of them.
        if !body.contains("discoverVariablesExtension") {
            body = raw_json::with_field(&body, &["status"], None).unwrap_or(body);
        }
        let weight = weight::of_json(&body);
        if weight > weight::MAX_OBJECT_BYTES {
            return Ok(ClassLookup::Undecodable);
        }
        // Twice the size, because the rules copy the class's schemas.
        capstan_limits::reserve(2 * weight).await?;
        Ok(ClassLookup::read(&body))
    }

    /// Lists the Clusters of a class. The API server cannot select by class, so this filters each page of all Clusters.
    async fn clusters(&self, class: &Key) -> anyhow::Result<Vec<ClusterOfClass>> {
        let (kind, filter) = (Cluster::KIND, Filter::namespace(&self.namespace));
        let (mut clusters, mut pages) =
            (Vec::new(), Pages::new(&self.client, &kind, &filter, JSON, PAGE_SIZE));
        while let Some(body) = pages.next().await? {
            let page: Page = serde_json::from_str(&body).ok().context("the reply cannot be read")?;
            for cluster in page.items.iter().filter_map(|cluster| cluster.if_of_class(class)) {
                capstan_limits::reserve(weight::of_text(&cluster.topology)).await?;
                clusters.push(cluster);
            }
        }
        Ok(clusters)
    }

    /// Reads an external object at the version that discovery gives. The fields that the rules read are the same in
    /// every version.
    async fn external(&self, namespace: &str, reference: &ObjectRef) -> anyhow::Result<Option<Value>> {
        let Some(kind) = self.client.discover(&reference.api_group, &reference.kind).await? else {
            return Ok(None);
        };
        decode_object(self.client.get(&kind, &Key::new(namespace, &reference.name)).await?).await
    }
}

async fn decode_object(body: Option<String>) -> anyhow::Result<Option<Value>> {
    let Some(body) = body else { return Ok(None) };
    capstan_limits::reserve(weight::of_json(&body)).await?;
    raw_json::without_managed_fields(&body).ok().map(Some).context("the reply cannot be read")
}

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    items: Vec<ListedCluster<'a>>,
}

/// A Cluster in a list. The list has the Clusters of every tenant, so as little as possible is parsed.
#[derive(Deserialize)]
struct ListedCluster<'a> {
    metadata: ListedMeta,
    #[serde(default, borrow)]
    spec: ListedSpec<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListedMeta {
    namespace: String,
    name: String,
    deletion_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
struct ListedSpec<'a> {
    #[serde(borrow)]
    topology: Option<&'a RawValue>,
}

impl ListedCluster<'_> {
    /// `None` if the Cluster does not use this class, or is being deleted and so no longer needs it.
    fn if_of_class(&self, class: &Key) -> Option<ClusterOfClass> {
        let topology = self.spec.topology.filter(|_| self.metadata.deletion_timestamp.is_none())?.get();
        let reference: Value = serde_json::from_str(raw_json::field(topology, &["classRef"])?).ok()?;
        let key = Key::new(&self.metadata.namespace, &self.metadata.name);
        let mut kept = json!({"classRef": reference});
        if admission::class_key(&key.namespace, &kept).as_ref() != Some(class) {
            return None;
        }
        // A topology that is too large or does not parse is reduced to its `classRef`. Nothing is built from it, so no
        // edit of the class can break it.
        if weight::of_json(topology) <= weight::MAX_SPEC_BYTES
            && let Ok(whole) = serde_json::from_str(topology)
        {
            kept = whole;
            remove_variables(&mut kept);
        }
        Some(ClusterOfClass { key, topology: kept.to_string() })
    }
}

/// Removes the variables and their overrides, because no rule checks a class against its Clusters' values.
fn remove_variables(part: &mut Value) {
    match part {
        Value::Object(fields) => {
            fields.remove("variables");
            fields.values_mut().for_each(remove_variables);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_variables),
        _ => {}
    }
}
