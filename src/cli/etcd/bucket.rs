//! Finds a Cluster's EtcdSnapshotPolicy, and opens its bucket.

use anyhow::{Context, Result, bail};
use capstan_api::fleet::EtcdSnapshotPolicy;
use capstan_api::{Cluster, Key, MetaExt};
use capstan_fleet::snapshots;
use capstan_runtime::{ApiClient, Filter};
use capstan_snapshots::Bucket;
use k8s_openapi::api::core::v1::Secret;

use crate::cli::target::{self, ClusterArgs};

#[derive(clap::Args)]
pub(super) struct BucketArgs {
    #[command(flatten)]
    target: ClusterArgs,
    /// The EtcdSnapshotPolicy [default: the one that selects the Cluster, or else the namespace's only one].
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
}

pub(super) struct OpenBucket {
    pub bucket: Bucket,
    pub location: String,
    pub policy: EtcdSnapshotPolicy,
    /// For the management cluster.
    pub client: ApiClient,
    pub cluster: Key,
}

impl BucketArgs {
    pub(super) async fn open(&self) -> Result<OpenBucket> {
        let (client, cluster) = self.target.locate().await?;
        let policy = self.choose_policy(&client, &cluster).await?;
        let (name, spec) = (policy.metadata.name(), &policy.spec);
        if let Some(problem) = snapshots::parse(spec).err().iter().flatten().next() {
            bail!("EtcdSnapshotPolicy {name} is invalid: {problem}");
        }
        let read = async |name: &str| {
            let key = cluster.sibling(name);
            target::read::<Secret>(&client, &key)
                .await?
                .with_context(|| format!("Secret {key} does not exist"))
        };
        let (credentials, key) =
            (read(&spec.store.credentials_secret_name).await?, read(&spec.encryption_secret_name).await?);
        Ok(OpenBucket {
            bucket: Bucket::open(&spec.store, &cluster, &credentials, &key)?,
            location: Bucket::location(&spec.store, &cluster),
            policy,
            client,
            cluster,
        })
    }

    async fn choose_policy(&self, client: &ApiClient, cluster: &Key) -> Result<EtcdSnapshotPolicy> {
        let namespace = &cluster.namespace;
        let policies: Vec<EtcdSnapshotPolicy> = target::list(client, &Filter::namespace(namespace)).await?;
        if let Some(name) = &self.policy {
            let named = policies.into_iter().find(|it| it.metadata.name() == name);
            return named
                .with_context(|| format!("there is no EtcdSnapshotPolicy {name} in namespace {namespace}"));
        }
        let found = target::read::<Cluster>(client, cluster).await?;
        match (found.and_then(|it| snapshots::policy_of(&policies, &it.metadata)), &policies[..]) {
            (Some(policy), _) | (None, [policy]) => Ok(policy.clone()),
            (None, []) => bail!("there is no EtcdSnapshotPolicy in namespace {namespace}"),
            (None, _) => bail!("no EtcdSnapshotPolicy selects Cluster {cluster}: name one with --policy"),
        }
    }
}
