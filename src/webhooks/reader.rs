//! Reads what the rules need to know. It asks the API server each time: a replica that does not lead has no cache, and
//! a cached class could be older than the one that was applied a moment ago.

use std::time::Duration;

use anyhow::Context;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::admission::{Class, Facts, Needs, User};
use crate::api::{
    Cluster, ClusterClass, IPAddressClaim, Key, Kind, MetaExt, ObjectMeta, ObjectRef, Resource,
};
use crate::runtime::Server;

/// The API server waits 10 s for a hook, and the rules need some of that.
const TIME_LIMIT: Duration = Duration::from_secs(6);
const PAGE_SIZE: usize = 250;

#[derive(Clone)]
pub(super) struct Reader {
    pub server: Server,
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
                facts.control_plane_template = template.as_deref().map(decode).transpose()?;
            }
            if let Some(class) = &needs.users_of {
                facts.users = self.users(class).await.context("listing Clusters")?;
            }
            if let Some((namespace, reference)) = needs.control_plane.as_ref().filter(|it| self.sees(&it.0)) {
                let object = self.referent(namespace, reference).await;
                facts.control_plane =
                    object.with_context(|| format!("reading {} {}", reference.kind, reference.name))?;
            }
            if let Some(key) = needs.claim.as_ref().filter(|key| self.sees(&key.namespace)) {
                let claim = self.server.get(&IPAddressClaim::KIND, key).await;
                let claim = claim.with_context(|| format!("reading IPAddressClaim {key}"))?;
                facts.claim = claim.as_deref().map(decode).transpose()?;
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
        let body = self.server.get(&ClusterClass::KIND, key).await?;
        Ok(body.map_or(Class::Missing, |body| Class::read(&body)))
    }

    /// The API server cannot select by class, so this keeps the few that matter from each page.
    async fn users(&self, class: &Key) -> anyhow::Result<Vec<User>> {
        let scope = if self.namespace.is_empty() {
            String::new()
        } else {
            format!("/namespaces/{}", escape(&self.namespace))
        };
        let path = format!("/apis/{}{scope}/{}", Cluster::KIND.api_version(), Cluster::KIND.plural);
        let (mut users, mut token) = (Vec::new(), String::new());
        loop {
            let page: Page =
                self.read(&format!("{path}?limit={PAGE_SIZE}&continue={}", escape(&token))).await?;
            // A Cluster that is being deleted needs nothing more of its class.
            let staying = page.items.into_iter().filter(|it| !it.metadata.is_deleting());
            let clusters = staying.map(|it| User { key: it.metadata.key(), topology: it.spec.topology });
            users.extend(clusters.filter(|cluster| cluster.class().as_ref() == Some(class)));
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(users);
            }
        }
    }

    /// Discovery gives the kind's URL. The fields that the rules read are in the same place at every version.
    async fn referent(&self, namespace: &str, reference: &ObjectRef) -> anyhow::Result<Option<Value>> {
        let root = format!("/apis/{}", escape(&reference.api_group));
        let group: Value = match self.server.read(&root, JSON).await {
            Err(error) if error.code() == Some(404) => return Ok(None),
            reply => decode(&reply?)?,
        };
        for version in listed(&group["versions"]).filter_map(|it| it["version"].as_str()) {
            let served: Value = self.read(&format!("{root}/{}", escape(version))).await?;
            let names = listed(&served["resources"]).filter(|it| it["kind"] == reference.kind.as_str());
            let Some(plural) = names.filter_map(|it| it["name"].as_str()).find(|name| !name.contains('/'))
            else {
                continue;
            };
            let kind = Kind {
                group: reference.api_group.clone().into(),
                version: version.to_owned().into(),
                name: reference.kind.clone().into(),
                plural: plural.to_owned().into(),
            };
            let body = self.server.get(&kind, &Key::new(namespace, &reference.name)).await?;
            return body.as_deref().map(decode).transpose();
        }
        Ok(None)
    }

    async fn read<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        decode(&self.server.read(path, JSON).await?)
    }
}

const JSON: &str = "application/json";

/// serde's message could quote the body.
fn decode<T: DeserializeOwned>(body: &str) -> anyhow::Result<T> {
    serde_json::from_str(body).ok().context("the reply cannot be read")
}

fn listed(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn escape(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

#[derive(Deserialize)]
struct Page {
    metadata: PageMeta,
    items: Vec<Listed>,
}

#[derive(Deserialize)]
struct PageMeta {
    #[serde(default)]
    r#continue: String,
}

#[derive(Deserialize)]
struct Listed {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: ListedSpec,
}

#[derive(Default, Deserialize)]
struct ListedSpec {
    #[serde(default)]
    topology: Value,
}
