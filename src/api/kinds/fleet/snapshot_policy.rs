//! The EtcdSnapshotPolicy kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::crd::Crd;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::{LabelSelector, ObjectMeta, caching, resource};

/// Has Capstan take encrypted snapshots of some Clusters' etcd, at an interval and before each upgrade, and keep them in an
/// S3 bucket. It covers only its own namespace. If several policies select a Cluster, the oldest applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdSnapshotPolicy {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: EtcdSnapshotPolicySpec,
}

/// The policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EtcdSnapshotPolicySpec {
    /// Must match the labels of a Cluster. If unset, every Cluster in the namespace matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cluster_selector: LabelSelector,
    /// The time from one snapshot to the next, such as 6h. It must be 5m or more.
    #[schemars(length(min = 1, max = 32))]
    pub interval: String,
    /// How long a snapshot is kept, such as 336h. The newest three are kept however old they are.
    #[schemars(length(min = 1, max = 32))]
    pub retention: String,
    pub store: SnapshotStore,
    /// The Secret whose entry "key" encrypts the snapshots. Its other entries are tried for reading older ones.
    #[schemars(length(min = 1, max = 253))]
    pub encryption_secret_name: String,
}

/// An S3-compatible bucket.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStore {
    /// The server's URL, without the bucket, such as https://s3.eu-central-1.amazonaws.com.
    #[schemars(length(min = 1, max = 512))]
    pub endpoint: String,
    /// The region for which requests are signed. The default is us-east-1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub region: Option<String>,
    /// The bucket, which must exist.
    #[schemars(length(min = 1, max = 63))]
    pub bucket: String,
    /// The snapshots are stored under PREFIX/NAMESPACE/CLUSTER.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 256))]
    pub prefix: String,
    /// The Secret with the entries accessKeyID and secretAccessKey, and optionally sessionToken and ca.crt.
    #[schemars(length(min = 1, max = 253))]
    pub credentials_secret_name: String,
}

resource!(
    EtcdSnapshotPolicy,
    group::CAPSTAN,
    "v1alpha1",
    "etcdsnapshotpolicies",
    caching = caching::BY_NAMESPACE
);

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<EtcdSnapshotPolicy>(provider::CORE)
        .moved_by_clusterctl()
        .column("Interval", "string", ".spec.interval")
        .column("Retention", "string", ".spec.retention")
        .column("Bucket", "string", ".spec.store.bucket")
        .age_column()
        .build()
}
