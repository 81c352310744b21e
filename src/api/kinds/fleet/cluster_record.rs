//! The ClusterRecord kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::crd::Crd;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::topology::Topology;
use crate::{ObjectMeta, Time, Timestamp, caching, resource};

/// What Capstan has to remember about a Cluster that is under a FleetPolicy, a RolloutPlan or an EtcdSnapshotPolicy. It has
/// the Cluster's name. All of it is in the spec, because a move or a restore loses the status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterRecord {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ClusterRecordSpec,
}

/// The record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterRecordSpec {
    /// The FleetPolicies that select the Cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policies: Vec<String>,
    /// The objects whose deletion is refused, each as GROUP/KIND/NAME.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protected_objects: Vec<String>,
    /// The Machines that may be disrupted now, and those whose replacement is not Available yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Grant>,
    /// The MachineDeployment that last got a share of the budget. The next by name goes first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_granted: Option<String>,
    /// How many Machines are past their maximum age.
    #[serde(skip_serializing_if = "is_default")]
    pub expired_machines: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admission: Option<Admission>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_snapshots: Option<EtcdSnapshots>,
}

/// How the Cluster stands with its EtcdSnapshotPolicy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct EtcdSnapshots {
    /// The policy's interval.
    pub interval_seconds: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub newest: Option<StoredSnapshot>,
}

/// The newest snapshot that has been stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct StoredSnapshot {
    /// Its name.
    pub name: String,
    /// The URL of its folder.
    pub location: String,
    /// When it was begun. It has every write from before then.
    #[schemars(with = "schema::Time")]
    pub taken_at: Time,
    /// When it was complete.
    #[schemars(with = "schema::Time")]
    pub stored_at: Time,
    /// The version of the upgrade that was waiting for it, if one was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub before_upgrade_to: Option<String>,
    /// A digest of the CAs and the ServiceAccount key that are stored with it. When they change, another snapshot is taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keys_digest: Option<String>,
    /// Why the snapshots that were past their retention could not be deleted afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pruning_failure: Option<String>,
}

impl StoredSnapshot {
    const TAKEN_AT: &str = " is the newest snapshot, and was taken at ";

    /// The last line of the Cluster's EtcdSnapshotReady condition.
    pub fn summary(&self) -> String {
        format!("{}{}{}", self.name, Self::TAKEN_AT, self.taken_at.0)
    }

    /// Reads the time back from that condition, so that `capstan status` needs only the Clusters.
    pub fn time_in(message: &str) -> Option<Timestamp> {
        message.rsplit_once(Self::TAKEN_AT)?.1.parse().ok()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    /// The Machine's name.
    pub machine: String,
    /// Its MachineDeployment. This is unset for a Machine of the control plane.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<String>,
    pub reason: GrantReason,
}

/// Rollout is for an outdated Machine, and Expiry for an old one. Unavailable is for an outdated Machine that serves
/// nothing, so that replacing it takes no more of the budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GrantReason {
    Rollout,
    Expiry,
    Unavailable,
}

/// What a RolloutPlan has admitted the Cluster to, and how that has gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Admission {
    /// The ClassRevision that the topology is built from.
    pub revision: String,
    /// The class, version and variables that the topology is built with while a newer change is waiting.
    #[schemars(with = "schema::AnyObject")]
    pub topology: Topology,
    /// The revision, the version or both, if this admission changed them. It is empty for a Cluster's first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<String>,
    /// When an edit of the variables was first seen. It applies after the plan's settle time, unless a change waits by then.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub variables_edited_at: Option<Time>,
    /// When the Cluster was admitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub admitted_at: Option<Time>,
    /// When the change had reached every Machine. It moves later by the time for which the soak has stood still.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub succeeded_at: Option<Time>,
    /// Since when the soak has stood still, because the Cluster is not known to be Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub soak_stopped_at: Option<Time>,
    /// Whether the Cluster has stayed Available for its wave's soak.
    #[serde(skip_serializing_if = "is_default")]
    pub soaked: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<RolloutFailure>,
}

/// Why the change counts as failed in this Cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutFailure {
    /// The cause.
    pub message: String,
    /// The plan's spec.resume at the time. Once that has changed, the failure is accepted.
    #[serde(skip_serializing_if = "is_default")]
    pub resume: String,
}

resource!(ClusterRecord, group::CAPSTAN, "v1alpha1", "clusterrecords", caching = caching::CLUSTER_RECORD);

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<ClusterRecord>(provider::CORE)
        .without_category()
        .column("Policies", "string", ".spec.policies")
        .column("Revision", "string", ".spec.admission.revision")
        .column("Version", "string", ".spec.admission.topology.version")
        .column("Expired", "integer", ".spec.expiredMachines")
        .age_column()
        .build()
}
