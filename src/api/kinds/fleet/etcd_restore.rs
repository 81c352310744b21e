//! The EtcdRestore kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{Key, MetaExt, ObjectMeta, Time, resource};

/// Asks for a Cluster's control-plane Machines to be destroyed, and for new ones to start from an etcd snapshot. Every write
/// since the snapshot is lost. Create it with `capstan etcd restore`. Deleting it stops the restore where it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EtcdRestore {
    #[serde(default)]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: EtcdRestoreSpec,
    #[serde(default, skip_serializing_if = "is_default")]
    pub status: EtcdRestoreStatus,
}

/// The request. It cannot be changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = schema::cel_rule("self == oldSelf", "cannot be changed"))]
pub struct EtcdRestoreSpec {
    /// The Cluster, in this namespace.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// The EtcdSnapshotPolicy that names the store and the key.
    #[schemars(length(min = 1, max = 253))]
    pub policy_name: String,
    /// The snapshot's name.
    #[schemars(length(min = 1, max = 63))]
    pub snapshot: String,
    /// The control-plane Machines that may be destroyed. The request fails if the Cluster has any other, so it does nothing
    /// if it is applied a second time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(min = 1, max = 253)))]
    pub machines: Vec<String>,
    /// The request fails unless the old Machines are deleted by this time, so a forgotten one destroys nothing later.
    #[schemars(with = "schema::Time")]
    pub start_before: Time,
    /// The store's URL for the new host, if that cannot reach it at the policy's endpoint.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub host_endpoint: Option<String>,
}

/// How far the restore has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdRestoreStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    pub stage: RestoreStage,
    /// The UID of the namespace kube-system in the snapshot.
    #[serde(rename = "clusterID", skip_serializing_if = "is_default")]
    pub cluster_id: String,
    /// When the first new Machine had a Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub booted_at: Option<Time>,
}

/// The stages run from Verifying to Completed. Aborting destroys a new Machine that has come up without the snapshot's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RestoreStage {
    #[default]
    Verifying,
    Fencing,
    Booting,
    CleaningUp,
    Growing,
    Completed,
    Aborting,
    Failed,
}

resource!(EtcdRestore, group::CAPSTAN, "v1alpha1", "etcdrestores");

impl EtcdRestore {
    pub fn is_finished(&self) -> bool {
        matches!(self.status.stage, RestoreStage::Completed | RestoreStage::Failed)
    }

    /// Whether it has passed its checks, and has yet to finish.
    pub fn is_under_way(&self) -> bool {
        self.status.stage != RestoreStage::Verifying && !self.is_finished()
    }

    /// The Secret that tells the new host where the snapshot is.
    pub fn source_key(&self) -> Key {
        self.metadata.key().sibling(format!("etcd-restore-{}", self.metadata.uid()))
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<EtcdRestore>(provider::CORE)
        .column("Cluster", "string", ".spec.clusterName")
        .column("Snapshot", "string", ".spec.snapshot")
        .column("Stage", "string", ".status.stage")
        .condition_column("Completed", condition::COMPLETED)
        .age_column()
        .build()
}
