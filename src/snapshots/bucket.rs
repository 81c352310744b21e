//! The part of a bucket that holds one Cluster's snapshots.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use capstan_api::fleet::SnapshotStore;
use capstan_api::{Key, MetaExt};
use capstan_fleet::snapshots::MAX_SNAPSHOTS;
use capstan_runtime::{HttpsClient, client_config};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Secret;
use kube::config::{AuthInfo, Cluster};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};

use crate::transport::Transport;
use crate::{EncryptionKeys, Failure, Manifest, Reason, SnapshotName, entry};

const MANIFEST_SUFFIX: &str = ".json";
const DATA_SUFFIX: &str = ".db.gz.enc";
const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(10);
/// Each snapshot has two objects, and earlier clusters of the same name may have left theirs.
const MAX_LISTED: usize = 10 * MAX_SNAPSHOTS as usize;

pub struct Bucket {
    pub(crate) objects: Arc<dyn ObjectStore>,
    pub(crate) cluster: Key,
    pub(crate) keys: EncryptionKeys,
    pub(crate) folder: Path,
    /// `None` in tests, whose objects are in memory.
    pub(crate) s3: Option<(AmazonS3, Transport)>,
}

/// The names of the objects of each sort.
#[derive(Default)]
pub(crate) struct Listing {
    pub manifests: BTreeSet<SnapshotName>,
    pub data: BTreeSet<SnapshotName>,
}

impl Bucket {
    /// The only credentials are those in the Secret. The environment and the host's metadata service would give the
    /// manager's own identity to any namespace.
    pub fn open(
        store: &SnapshotStore,
        cluster: &Key,
        credentials: &Secret,
        key: &Secret,
    ) -> Result<Self, Failure> {
        let invalid = |message: String| Failure::new(Reason::InvalidPolicy, message);
        let secret_name = credentials.metadata.name();
        // Each goes into a header, where a line break or the like cannot be sent.
        let credential = |name: &str| match entry(credentials, name) {
            Some(value) if value.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(value),
            Some(_) => Err(invalid(format!(
                "Entry {name} of Secret {secret_name} has a space or an unusual character"
            ))),
            None => Err(invalid(format!("Secret {secret_name} has no entry {name}"))),
        };
        let authorities =
            Self::authorities(credentials).map(|pem| data_encoding::BASE64.encode(pem.as_bytes()));
        let endpoint = store.endpoint.trim_end_matches('/');
        let server = Cluster {
            server: Some(endpoint.to_owned()),
            certificate_authority_data: authorities,
            ..Cluster::default()
        };
        let unusable = || {
            invalid(format!(
                "The store's endpoint, or the entry ca.crt of Secret {secret_name}, is not valid"
            ))
        };
        let mut config = client_config::of(&server, AuthInfo::default()).map_err(|_| unusable())?;
        config.connect_timeout = Some(CONNECT_TIME_LIMIT);
        let transport = Transport::new(HttpsClient::new(config).map_err(|_| unusable())?);

        let mut builder = AmazonS3Builder::new()
            .with_endpoint(endpoint)
            .with_allow_http(true)
            .with_region(store.region.as_deref().unwrap_or("us-east-1"))
            .with_bucket_name(&store.bucket)
            .with_access_key_id(credential("accessKeyID")?)
            .with_secret_access_key(credential("secretAccessKey")?)
            // Not every S3-compatible server has it.
            .with_disable_bulk_delete(true)
            .with_retry(RetryConfig { max_retries: 3, ..RetryConfig::default() })
            .with_http_connector(transport.clone());
        if entry(credentials, "sessionToken").is_some() {
            builder = builder.with_token(credential("sessionToken")?);
        }
        let s3 = builder.build().map_err(|_| unusable())?;
        Ok(Self {
            objects: Arc::new(s3.clone()),
            folder: Path::from(format!("{}/{cluster}", store.prefix)),
            cluster: cluster.clone(),
            keys: EncryptionKeys::read(key)?,
            s3: Some((s3, transport)),
        })
    }

    /// The PEM of the store's CAs, if the Secret with its credentials has any.
    pub fn authorities(credentials: &Secret) -> Option<String> {
        entry(credentials, "ca.crt")
    }

    /// A URL from which anyone can read the snapshot's encrypted data for a while. This sends no request.
    pub async fn presign(&self, name: SnapshotName, lifetime: Duration) -> Result<String, Failure> {
        let failed =
            || Failure::new(Reason::InvalidPolicy, "No URL can be signed with the store's credentials");
        let (s3, _) = self.s3.as_ref().ok_or_else(failed)?;
        let url = s3.signed_url(http::Method::GET, &self.data_path(name), lifetime).await;
        Ok(url.map_err(|_| failed())?.into())
    }

    /// Says where a Cluster's snapshots are, for people.
    pub fn location(store: &SnapshotStore, cluster: &Key) -> String {
        let folder = Path::from(format!("{}/{cluster}", store.prefix));
        format!("{}/{}/{folder}", store.endpoint.trim_end_matches('/'), store.bucket)
    }

    /// The snapshots that were written to their end, oldest first.
    pub async fn names(&self) -> Result<Vec<SnapshotName>, Failure> {
        Ok(self.list().await?.manifests.into_iter().collect())
    }

    /// Fails unless the snapshot was written for this Cluster, under this name, by someone who had the key.
    pub async fn manifest(&self, name: SnapshotName) -> Result<Manifest, Failure> {
        let bytes = match self.objects.get(&self.manifest_path(name)).await {
            Err(object_store::Error::NotFound { .. }) => return Err(unreadable(name, "does not exist")),
            found => self.explain(self.explain(found)?.bytes().await)?,
        };
        let manifest = Manifest::open(&bytes, &self.keys).map_err(|problem| unreadable(name, problem))?;
        let details = &manifest.details;
        if details.cluster != self.cluster.to_string() || details.name != name.to_string() {
            return Err(unreadable(
                name,
                &format!("is a copy of {} of Cluster {}", details.name, details.cluster),
            ));
        }
        Ok(manifest)
    }

    pub(crate) async fn list(&self) -> Result<Listing, Failure> {
        let (mut objects, mut listing) =
            (self.objects.list(Some(&self.folder)).take(MAX_LISTED), Listing::default());
        while let Some(object) = self.explain(objects.try_next().await)? {
            let file = object
                .location
                .as_ref()
                .strip_prefix(self.folder.as_ref())
                .and_then(|it| it.strip_prefix('/'));
            let named = |suffix: &str| file?.strip_suffix(suffix)?.parse::<SnapshotName>().ok();
            listing.manifests.extend(named(MANIFEST_SUFFIX));
            listing.data.extend(named(DATA_SUFFIX));
        }
        Ok(listing)
    }

    pub(crate) fn manifest_path(&self, name: SnapshotName) -> Path {
        Path::from(format!("{}/{name}{MANIFEST_SUFFIX}", self.folder))
    }

    pub(crate) fn data_path(&self, name: SnapshotName) -> Path {
        Path::from(format!("{}/{name}{DATA_SUFFIX}", self.folder))
    }

    pub(crate) fn explain<T>(&self, result: object_store::Result<T>) -> Result<T, Failure> {
        result.map_err(|_| {
            let of_request = self.s3.as_ref().and_then(|(_, transport)| transport.take_failure());
            of_request.unwrap_or_else(|| {
                Failure::new(Reason::StoreRefused, "The store's reply is not that of an S3 server")
            })
        })
    }
}

pub(crate) fn unreadable(name: SnapshotName, problem: &str) -> Failure {
    Failure::new(Reason::Unreadable, format!("Snapshot {name} {problem}"))
}
