//! Reads what the rules need to know. It asks the API server each time: a replica that does not lead has no cache, and
//! a cached class could be older than the one that was applied a moment ago.

use std::time::Duration;

use anyhow::Context;
use capstan_api::{Cluster, ClusterClass, IPAddressClaim, Key, ObjectRef, Resource, raw_json};
use capstan_limits::weight;
use capstan_runtime::{ApiClient, Filter, JSON, Pages};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::admission::{self, Class, Facts, Needs, User};

/// The API server waits 10 s for a hook, and the rules need some of that.
const TIME_LIMIT: Duration = Duration::from_secs(6);
const PAGE_SIZE: u32 = 250;

#[derive(Clone)]
pub(super) struct Reader {
    pub server: ApiClient,
    /// The only one that the manager may read, or empty for all.
    pub namespace: String,
}

impl Reader {
    pub(super) async fn fetch(&self, needs: &Needs) -> anyhow::Result<Facts> {
        let reads = async {
            let mut facts = Facts::default();
            for key in &needs.classes {
                let class = self.class(key).await.with_context(|| format!("reading ClusterClass {key}"))?;
                facts.classes.insert(key.clone(), class);
            }
            if let Some(key) = &needs.control_plane_template_of
                && let Some((kind, name)) = facts.classes.get(key).and_then(Class::own_control_plane_template)
            {
                let template = self.server.get(&kind, &key.sibling(name)).await;
                let template = template.with_context(|| format!("reading {} {name}", kind.name))?;
                facts.control_plane_template = decode_object(template).await?;
            }
            if let Some(class) = &needs.users_of {
                facts.users = self.users(class).await.context("listing Clusters")?;
            }
            if let Some((namespace, reference)) = needs.control_plane.as_ref().filter(|it| self.sees(&it.0)) {
                let object = self.external(namespace, reference).await;
                facts.control_plane =
                    object.with_context(|| format!("reading {} {}", reference.kind, reference.name))?;
            }
            if let Some(key) = needs.claim.as_ref().filter(|key| self.sees(&key.namespace)) {
                let claim = self.server.get(&IPAddressClaim::KIND, key).await;
                let claim = claim.with_context(|| format!("reading IPAddressClaim {key}"))?;
                facts.claim = decode_object(claim).await?;
            }
            Ok(facts)
        };
        let late = || format!("the API server gave no answer within {} s", TIME_LIMIT.as_secs());
        tokio::time::timeout(TIME_LIMIT, reads).await.ok().with_context(late)?
    }

    fn sees(&self, namespace: &str) -> bool {
        self.namespace.is_empty() || self.namespace == namespace
    }

    async fn class(&self, key: &Key) -> anyhow::Result<Class> {
        if !self.sees(&key.namespace) {
            return Ok(Class::OutOfSight);
        }
        let Some(mut body) = self.server.get(&ClusterClass::KIND, key).await? else {
            return Ok(Class::Missing);
        };
        for unused in [&["metadata", "managedFields"][..], &["status"]] {
            body = raw_json::with_field(&body, unused, None).unwrap_or(body);
        }
        let weight = weight::of_json(&body);
        if weight > weight::MAX_OBJECT_BYTES {
            return Ok(Class::Undecodable);
        }
        // The rules copy its schemas.
        capstan_limits::reserve(2 * weight).await?;
        Ok(Class::read(&body))
    }

    /// The API server cannot select by class, so this keeps the few that matter from each page.
    async fn users(&self, class: &Key) -> anyhow::Result<Vec<User>> {
        let (kind, filter) = (Cluster::KIND, Filter::namespace(&self.namespace));
        let (mut users, mut pages) = (Vec::new(), Pages::new(&self.server, &kind, &filter, JSON, PAGE_SIZE));
        while let Some(body) = pages.next().await? {
            let page: Page = serde_json::from_str(&body).ok().context("the reply cannot be read")?;
            for user in page.items.iter().filter_map(|cluster| cluster.as_user_of(class)) {
                capstan_limits::reserve(weight::of_text(&user.topology)).await?;
                users.push(user);
            }
        }
        Ok(users)
    }

    /// Discovery gives the kind's URL. The fields that the rules read are in the same place at every version.
    async fn external(&self, namespace: &str, reference: &ObjectRef) -> anyhow::Result<Option<Value>> {
        let Some(kind) = self.server.discover(&reference.api_group, &reference.kind).await? else {
            return Ok(None);
        };
        decode_object(self.server.get(&kind, &Key::new(namespace, &reference.name)).await?).await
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
    items: Vec<Listed<'a>>,
}

/// Any tenant's Cluster is in the list, so no more of it is parsed than is needed.
#[derive(Deserialize)]
struct Listed<'a> {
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

impl Listed<'_> {
    /// A Cluster that is being deleted needs nothing more of its class.
    fn as_user_of(&self, class: &Key) -> Option<User> {
        let topology = self.spec.topology.filter(|_| self.metadata.deletion_timestamp.is_none())?.get();
        let reference: Value = serde_json::from_str(raw_json::field(topology, &["classRef"])?).ok()?;
        let key = Key::new(&self.metadata.namespace, &self.metadata.name);
        let mut kept = json!({"classRef": reference});
        if admission::class_key(&key.namespace, &kept).as_ref() != Some(class) {
            return None;
        }
        // Nothing is built from a topology that is too large or does not parse, so no edit of the class can break it.
        if weight::of_json(topology) <= weight::MAX_SPEC_BYTES
            && let Ok(whole) = serde_json::from_str(topology)
        {
            kept = whole;
            remove_variables(&mut kept);
        }
        Some(User { key, topology: kept.to_string() })
    }
}

/// No rule judges a class by its Clusters' values, or by their overrides.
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
