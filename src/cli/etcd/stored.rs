//! Lists and downloads the snapshots in a Cluster's bucket. This needs only a policy and its two Secrets, so it also works
//! in a new management cluster that has neither the Cluster nor a running manager.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use capstan_api::fleet::EtcdSnapshotPolicy;
use capstan_api::{Cluster, Key, MetaExt, Resource, Timestamp};
use capstan_fleet::snapshots;
use capstan_runtime::{ApiClient, Filter, JSON, Pages};
use capstan_snapshots::{Bucket, Details, Reason, SnapshotName};
use indicatif::HumanBytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::private_file::PrivateFile;
use crate::cli::output::Format;
use crate::cli::table;
use crate::cli::target::{self, ClusterArgs};
use crate::cli::text::{age, sanitize, sanitize_json};

#[derive(clap::Args)]
struct BucketArgs {
    #[command(flatten)]
    target: ClusterArgs,
    /// The EtcdSnapshotPolicy [default: the one that selects the Cluster, or else the namespace's only one].
    #[arg(long, value_name = "NAME")]
    policy: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct List {
    #[command(flatten)]
    bucket: BucketArgs,
    /// The output format.
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(clap::Args)]
pub(super) struct Download {
    #[command(flatten)]
    bucket: BucketArgs,
    /// The snapshot, as `capstan etcd snapshots` lists it.
    #[arg(long, value_name = "NAME")]
    snapshot: SnapshotName,
    /// The file to create. It is not encrypted, and holds every Secret of the cluster, so only you can read it.
    #[arg(long, value_name = "FILE")]
    file: PathBuf,
    /// Also create this file, with the Secrets of the cluster's CAs and ServiceAccount key, for `kubectl create -f`.
    #[arg(long, value_name = "FILE")]
    keys_file: Option<PathBuf>,
}

/// `-o json` prints these, so their field names are a public interface.
#[derive(Serialize)]
#[serde(untagged)]
enum Listed {
    Readable(Details),
    Unreadable { name: String, problem: String },
}

impl List {
    pub(super) async fn run(self) -> Result<()> {
        let (bucket, location) = self.bucket.open().await?;
        let mut listed: Vec<Listed> = Vec::new();
        for name in bucket.names().await? {
            listed.push(match bucket.manifest(name).await {
                Ok(manifest) => Listed::Readable(manifest.details),
                Err(it) if it.reason == Reason::Unreadable => {
                    Listed::Unreadable { name: name.to_string(), problem: it.message }
                }
                Err(failure) => return Err(failure.into()),
            });
        }
        let text = match self.output {
            Format::Json => sanitize_json(&serde_json::to_string_pretty(&json!({"snapshots": listed}))?),
            Format::Text if listed.is_empty() => format!("There is no snapshot in {location}."),
            Format::Text => {
                let headings = ["NAME", "AGE", "KUBERNETES", "ETCD", "REVISION", "SIZE", "STORED", "PROBLEM"];
                table::lines(headings, &Vec::from_iter(listed.iter().map(cells))).join("\n")
            }
        };
        Ok(writeln!(io::stdout(), "{text}")?)
    }
}

fn cells(listed: &Listed) -> [String; 8] {
    match listed {
        Listed::Readable(it) => [
            sanitize(&it.name),
            age(it.taken_at.0, Timestamp::now()),
            sanitize(&it.kubernetes_version),
            sanitize(&it.etcd_version),
            it.revision.to_string(),
            HumanBytes(it.size).to_string(),
            HumanBytes(it.stored_size).to_string(),
            String::new(),
        ],
        Listed::Unreadable { name, problem } => [name, "", "", "", "", "", "", problem].map(sanitize),
    }
}

impl Download {
    pub(super) async fn run(self) -> Result<()> {
        let (mut file, keys_file) = (
            PrivateFile::create(&self.file)?,
            self.keys_file.as_deref().map(PrivateFile::create).transpose()?,
        );
        let (bucket, _) = self.bucket.open().await?;
        let manifest = bucket.manifest(self.snapshot).await?;
        file.show_progress(manifest.details.size);
        bucket.download(&manifest, &mut file).await?;
        file.finish()?;
        if let Some(mut keys_file) = keys_file {
            serde_json::to_writer_pretty(
                &mut keys_file,
                &json!({"apiVersion": "v1", "kind": "List", "items": manifest.secrets()}),
            )?;
            keys_file.finish()?;
        }
        let Details { size, revision, .. } = manifest.details;
        eprintln!("Saved {} at revision {revision} in {}.", HumanBytes(size), self.file.display());
        Ok(())
    }
}

impl BucketArgs {
    /// Also returns the bucket's location.
    async fn open(&self) -> Result<(Bucket, String)> {
        let (client, cluster) = self.target.locate().await?;
        let policy = self.choose_policy(&client, &cluster).await?;
        let (name, spec) = (policy.metadata.name(), &policy.spec);
        if let Some(problem) = snapshots::parse(spec).err().iter().flatten().next() {
            bail!("EtcdSnapshotPolicy {name} is invalid: {problem}");
        }
        let read = async |name: &str| {
            let key = cluster.sibling(name);
            target::read_secret(&client, &key).await?.with_context(|| format!("Secret {key} does not exist"))
        };
        let (credentials, key) =
            (read(&spec.store.credentials_secret_name).await?, read(&spec.encryption_secret_name).await?);
        Ok((
            Bucket::open(&spec.store, &cluster, &credentials, &key)?,
            Bucket::location(&spec.store, &cluster),
        ))
    }

    async fn choose_policy(&self, client: &ApiClient, cluster: &Key) -> Result<EtcdSnapshotPolicy> {
        let (policies, namespace) = (list_policies(client, &cluster.namespace).await?, &cluster.namespace);
        if let Some(name) = &self.policy {
            let named = policies.into_iter().find(|it| it.metadata.name() == name);
            return named
                .with_context(|| format!("there is no EtcdSnapshotPolicy {name} in namespace {namespace}"));
        }
        let found = client
            .get(&Cluster::KIND, cluster)
            .await
            .with_context(|| format!("reading Cluster {cluster}"))?;
        let found: Option<Cluster> = found.as_deref().map(serde_json::from_str).transpose()?;
        match (found.and_then(|it| snapshots::policy_of(&policies, &it.metadata)), &policies[..]) {
            (Some(policy), _) | (None, [policy]) => Ok(policy.clone()),
            (None, []) => bail!("there is no EtcdSnapshotPolicy in namespace {namespace}"),
            (None, _) => bail!("no EtcdSnapshotPolicy selects Cluster {cluster}: name one with --policy"),
        }
    }
}

async fn list_policies(client: &ApiClient, namespace: &str) -> Result<Vec<EtcdSnapshotPolicy>> {
    #[derive(Deserialize)]
    struct Page {
        items: Vec<EtcdSnapshotPolicy>,
    }
    let (kind, filter) = (EtcdSnapshotPolicy::KIND, Filter::namespace(namespace));
    let (mut pages, mut policies) = (Pages::new(client, &kind, &filter, JSON, 500), Vec::new());
    while let Some(page) = pages.next().await.context("listing EtcdSnapshotPolicies")? {
        policies.extend(serde_json::from_str::<Page>(&page)?.items);
    }
    Ok(policies)
}
