//! The arguments that name a Cluster, as kubectl would take them, and the requests that commands about one share.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use capstan_api::names::label;
use capstan_api::{Cluster, Key, Machine, MetaExt, ObjectMeta, Resource};
use capstan_runtime::{
    ApiClient, Cache, Filter, JSON, LeaseFence, METADATA_LIST, MetadataOnly, Pages, Write, writer,
};

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The Cluster's name. As in kubectl, it may be written cluster/NAME or cluster NAME.
    cluster: String,
    /// The Cluster's name, if the first argument is the resource type.
    #[arg(hide = true)]
    name: Option<String>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub struct ConnectionArgs {
    /// The namespace [default: the context's].
    #[arg(short, long)]
    namespace: Option<String>,
    /// The management cluster's kubeconfig [default: KUBECONFIG, or ~/.kube/config].
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context of that kubeconfig to use.
    #[arg(long)]
    context: Option<String>,
}

impl ClusterArgs {
    /// Returns a client for the management cluster, and the Cluster's key.
    pub async fn locate(&self) -> anyhow::Result<(ApiClient, Key)> {
        let name = self.name()?;
        let (client, namespace) = self.connection.locate().await?;
        Ok((client, Key::new(namespace, name)))
    }

    fn name(&self) -> anyhow::Result<&str> {
        let (resource, name) = match &self.name {
            Some(name) => (self.cluster.as_str(), name.as_str()),
            None => self.cluster.split_once('/').unwrap_or(("cluster", &self.cluster)),
        };
        let short = resource.strip_suffix(".cluster.x-k8s.io").unwrap_or(resource).to_lowercase();
        ensure!(
            ["cluster", "clusters", "cl"].contains(&short.as_str()),
            "expected NAME or cluster/NAME, and {resource:?} is not the resource type cluster: pass a namespace with -n"
        );
        ensure!(!name.is_empty() && !name.contains('/'), "{name:?} is not the name of a Cluster");
        Ok(name)
    }
}

impl ConnectionArgs {
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|name| !name.is_empty())
    }

    /// Returns a client for the management cluster, and the namespace to work in.
    pub async fn locate(&self) -> anyhow::Result<(ApiClient, String)> {
        let (client, default) =
            ApiClient::locate(self.kubeconfig.as_deref(), self.context.as_deref()).await?;
        Ok((client, self.namespace().map_or(default, str::to_owned)))
    }
}

/// The Cluster's metadata.
pub async fn read_cluster(client: &ApiClient, key: &Key) -> anyhow::Result<ObjectMeta> {
    match client.get(&Cluster::KIND, key).await.with_context(|| format!("reading Cluster {key}"))? {
        Some(found) => Ok(serde_json::from_str::<MetadataOnly>(&found)?.metadata),
        None => Err(no_such_cluster(client, key).await),
    }
}

pub async fn read<K: Resource>(client: &ApiClient, key: &Key) -> anyhow::Result<Option<K>> {
    let found = client.get(&K::KIND, key).await.with_context(|| format!("reading {} {key}", K::KIND.name))?;
    Ok(found.as_deref().map(serde_json::from_str).transpose()?)
}

pub async fn list<K: Resource>(client: &ApiClient, filter: &Filter) -> anyhow::Result<Vec<K>> {
    let listed = Pages::new(client, &K::KIND, filter, JSON, 500).collect().await;
    listed.with_context(|| format!("listing {}", K::KIND.plural))
}

pub async fn list_machines(client: &ApiClient, cluster: &Key) -> anyhow::Result<Vec<Machine>> {
    let labels = format!("{}={}", label::CLUSTER_NAME, cluster.name);
    list(client, &Filter { labels, ..Filter::namespace(&cluster.namespace) }).await
}

pub async fn send(client: &ApiClient, write: &Write) -> anyhow::Result<()> {
    let cache = Cache::new(client.clone(), &write.key.namespace);
    writer::send(&cache, &LeaseFence::always_open(), write)
        .await
        .map(drop)
        .map_err(|error| anyhow!("{write}: {error}"))
}

/// Applies `change` to the object as it is now. A status can change all the time, so a lost race is retried.
pub async fn edit<K: Resource, T>(
    client: &ApiClient,
    key: &Key,
    change: impl Fn(&mut K) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    const ATTEMPTS: usize = 5;
    let (cache, kind, mut attempt) = (Cache::new(client.clone(), &key.namespace), K::KIND.name, 0);
    loop {
        attempt += 1;
        let live: K = read(client, key).await?.with_context(|| format!("{kind} {key} has been deleted"))?;
        let mut edited = live.clone();
        let result = change(&mut edited)?;
        let Some(write) = Write::edit(&live, &edited) else { return Ok(result) };
        match writer::send(&cache, &LeaseFence::always_open(), &write).await {
            Ok(_) => return Ok(result),
            Err(writer::WriteError::Api(error)) if error.code() == Some(409) && attempt < ATTEMPTS => {}
            Err(writer::WriteError::Stale(_)) if attempt < ATTEMPTS => {}
            Err(error) => bail!("editing {kind} {key}: {error}"),
        }
    }
}

/// The error for a Cluster that does not exist. It suggests those with similar names, in any namespace.
pub async fn no_such_cluster(client: &ApiClient, key: &Key) -> anyhow::Error {
    let missing = format!("there is no Cluster {} in namespace {}", key.name, key.namespace);
    let clusters = match list_clusters(client, "").await {
        Ok(clusters) => clusters,
        // The user may have rights in one namespace only.
        Err(_) => list_clusters(client, &key.namespace).await.unwrap_or_default(),
    };
    match suggestions(key, clusters).join(", ") {
        names if names.is_empty() => anyhow!(missing),
        names => anyhow!("{missing}. Did you mean {names}?"),
    }
}

async fn list_clusters(client: &ApiClient, namespace: &str) -> anyhow::Result<Vec<Key>> {
    let clusters: Vec<MetadataOnly> =
        Pages::new(client, &Cluster::KIND, &Filter::namespace(namespace), METADATA_LIST, 500)
            .collect()
            .await?;
    Ok(clusters.iter().map(|it| it.metadata.key()).collect())
}

/// The nearest names, as the user would type them.
fn suggestions(wanted: &Key, mut clusters: Vec<Key>) -> Vec<String> {
    const MAX_SUGGESTIONS: usize = 5;
    let distance = |key: &Key| strsim::damerau_levenshtein(&wanted.name, &key.name);
    clusters.retain(|key| distance(key) <= (wanted.name.len() / 3).max(1) || key.name.contains(&wanted.name));
    clusters.sort_by_cached_key(|key| (distance(key), key.namespace != wanted.namespace, key.clone()));
    let arguments = |key: Key| {
        if key.namespace == wanted.namespace {
            key.name
        } else {
            format!("{} -n {}", key.name, key.namespace)
        }
    };
    clusters.into_iter().take(MAX_SUGGESTIONS).map(arguments).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_names_are_suggested_nearest_first_with_their_namespace() {
        let clusters = [("a", "prod-eu-1"), ("a", "staging"), ("a", "pord"), ("b", "prod")];
        let clusters = clusters.map(|(namespace, name)| Key::new(namespace, name)).to_vec();
        assert_eq!(suggestions(&Key::new("a", "prod"), clusters), ["prod -n b", "pord", "prod-eu-1"]);
    }
}
