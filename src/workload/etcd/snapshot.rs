//! Streams a snapshot from one etcd member, and checks it against the hash with which etcd ends it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::digest::{self, SHA256};
use capstan_api::pki::KeyPair;
use capstan_runtime::{ApiClient, JSON, METADATA_LIST};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tonic::Streaming;

use super::Timeouts;
use super::messages::{SnapshotResponse, StatusResponse};
use super::probe::{self, MAX_MEMBERS};
use super::report::CORRUPT;
use super::session::{self, Session};
use crate::SYSTEM_NAMESPACE;

const TIMEOUTS: Timeouts = Timeouts { dial: Duration::from_secs(10), call: Duration::from_secs(15) };
/// How much may be in flight. The window of a probe would limit a distant cluster to about a megabyte a second.
const WINDOW_BYTES: u32 = 2 << 20;
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// etcd advises against a database of more than 8 GiB.
const MAX_DATABASE_BYTES: u64 = 32 << 30;
const HASH_BYTES: u64 = 32;
const MAX_VERSION_BYTES: usize = 64;

/// What a snapshot is of.
#[derive(Clone, Debug, Default)]
pub struct SnapshotSource {
    /// The UID of the namespace kube-system. It survives a restore, a move and a new CA, and differs in a cluster that
    /// was created again under the same name.
    pub cluster_id: String,
    pub kubernetes_version: String,
    pub etcd_version: String,
    /// The snapshot has every write up to this revision, and perhaps a few more.
    pub revision: i64,
    /// The size of the file, with its hash.
    pub size: u64,
    /// Whether etcd refuses writes because its database is full. A restore would bring that alarm back.
    pub is_full: bool,
    /// The Cluster's `controlPlaneEndpoint`, which the caller fills in.
    pub endpoint: Option<String>,
}

pub struct EtcdSnapshot {
    pub source: SnapshotSource,
    first: Option<SnapshotResponse>,
    messages: Streaming<SnapshotResponse>,
    checker: Checker,
    _session: Session,
}

impl EtcdSnapshot {
    /// `client` is for the workload cluster, and `authority` is its etcd's CA.
    pub async fn start(client: &ApiClient, authority: &KeyPair) -> Result<Self> {
        let system = format!("/api/v1/namespaces/{SYSTEM_NAMESPACE}");
        let namespace: Named = read(client, &system, JSON).await?;
        let version: Version = read(client, "/version", JSON).await?;
        let pods: Pods =
            read(client, &format!("{system}/pods?labelSelector=tier%3Dcontrol-plane"), METADATA_LIST).await?;
        let names = pods.items.iter().flatten().filter_map(|pod| pod.metadata.name.strip_prefix("etcd-"));
        let nodes = Vec::from_iter(names.take(MAX_MEMBERS));

        let (session, status) = choose_member(client, authority, &nodes).await?;
        let mut messages = session.snapshot().await?;
        let first = next_message(&mut messages).await?.context("etcd sent an empty snapshot")?;
        let database = first.remaining_bytes.saturating_add(first.blob.len() as u64);
        ensure!(
            database <= MAX_DATABASE_BYTES,
            "etcd's database is larger than {} GiB",
            MAX_DATABASE_BYTES >> 30
        );
        let clip = |text: &str| text[..text.floor_char_boundary(MAX_VERSION_BYTES)].to_owned();
        let source = SnapshotSource {
            cluster_id: clip(&namespace.metadata.uid),
            kubernetes_version: clip(&version.git_version),
            etcd_version: clip(&status.version),
            revision: status.header.map_or(0, |header| header.revision),
            size: database + HASH_BYTES,
            endpoint: None,
            is_full: status
                .errors
                .iter()
                .filter_map(|it| probe::parse_alarm(it))
                .any(|(name, _)| name == "NOSPACE"),
        };
        Ok(Self { source, first: Some(first), messages, checker: Checker::new(database), _session: session })
    }

    /// The next bytes of the file. `None` means that the file is complete and matches its hash.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let message = match self.first.take() {
            Some(first) => Some(first),
            None => next_message(&mut self.messages).await?,
        };
        match &message {
            Some(message) => self.checker.add(&message.blob)?,
            None => self.checker.finish()?,
        }
        Ok(message.map(|it| it.blob))
    }
}

#[derive(Deserialize)]
struct Pods {
    items: Option<Vec<Named>>,
}

#[derive(Deserialize)]
struct Named {
    metadata: Identity,
}

#[derive(Deserialize)]
struct Identity {
    name: String,
    uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    git_version: String,
}

/// The types have only required fields, so a reply takes no more memory when decoded than a few times its size.
async fn read<T: DeserializeOwned>(client: &ApiClient, path: &str, accept: &'static str) -> Result<T> {
    let text = client.read(path, accept).await.context("the cluster's API server cannot be read")?;
    serde_json::from_str(&text)
        .ok()
        .with_context(|| format!("the cluster's reply for {path} is not as expected"))
}

async fn next_message(messages: &mut Streaming<SnapshotResponse>) -> Result<Option<SnapshotResponse>> {
    let message = tokio::time::timeout(MAX_SILENCE, messages.message()).await;
    message
        .ok()
        .context("etcd has stopped sending")?
        .map_err(session::describe)
        .context("the snapshot broke off")
}

/// Prefers a follower, so that the leader is not slowed down.
async fn choose_member(
    client: &ApiClient,
    authority: &KeyPair,
    nodes: &[&str],
) -> Result<(Session, StatusResponse)> {
    let tls = probe::client_tls(authority)?;
    let mut fallback = Err(anyhow!("the cluster has no etcd Pod in {SYSTEM_NAMESPACE}"));
    for node in nodes {
        let check = async {
            let session = Session::open_with_window(client, &tls, node, TIMEOUTS, WINDOW_BYTES).await?;
            // A member sends its own copy without asking the others, so it must be known to have caught up.
            session.check_quorum().await?;
            let status = session.status().await?;
            let own = status.header.as_ref().map_or(0, |header| header.member_id);
            if status.errors.iter().any(|error| probe::parse_alarm(error) == Some((CORRUPT, own))) {
                bail!("it has the alarm {CORRUPT}");
            }
            Ok((status.leader != own, (session, status)))
        };
        match check.await.with_context(|| format!("the etcd member on Node {node} cannot be used")) {
            Ok((true, follower)) => return Ok(follower),
            Ok((false, leader)) => fallback = Ok(leader),
            Err(error) => fallback = fallback.or(Err(error)),
        }
    }
    fallback
}

/// A snapshot is the database followed by its SHA-256.
struct Checker {
    remaining: u64,
    digest: digest::Context,
    hash: Vec<u8>,
}

impl Checker {
    fn new(database_bytes: u64) -> Self {
        Self { remaining: database_bytes, digest: digest::Context::new(&SHA256), hash: Vec::new() }
    }

    fn add(&mut self, bytes: &[u8]) -> Result<()> {
        let (data, hash) = bytes.split_at(bytes.len().min(self.remaining.try_into().unwrap_or(usize::MAX)));
        self.digest.update(data);
        self.remaining -= data.len() as u64;
        self.hash.extend(hash);
        ensure!(self.hash.len() as u64 <= HASH_BYTES, "etcd sent more than it had announced");
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        ensure!(self.hash.len() as u64 == HASH_BYTES, "the snapshot ended before its hash");
        ensure!(self.digest.clone().finish().as_ref() == self.hash, "the snapshot does not match its hash");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_snapshot_that_matches_its_hash_passes() {
        let database = vec![7_u8; 100];
        let whole = [&database, digest::digest(&SHA256, &database).as_ref()].concat();
        let check = |file: &[u8]| {
            let mut checker = Checker::new(100);
            let checked =
                file.chunks(30).try_for_each(|chunk| checker.add(chunk)).and_then(|()| checker.finish());
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        let mut flipped = whole.clone();
        flipped[50] ^= 1;
        assert_eq!(check(&whole), "");
        assert_eq!(check(&flipped), "the snapshot does not match its hash");
        assert_eq!(check(&whole[..100]), "the snapshot ended before its hash");
        assert_eq!(check(&[&whole[..], &[0]].concat()), "etcd sent more than it had announced");
    }
}
