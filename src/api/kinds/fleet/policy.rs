//! The FleetPolicy kind. Durations and times stay text here, so that a bad one is reported with its field and affects
//! only the Clusters that the policy selects.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::crd::Crd;
use crate::names::{group, provider};
use crate::schema::{self, is_default};
use crate::{IntOrString, LabelSelector, ObjectMeta, resource};

/// Says when and how fast the Machines of some Clusters may be replaced, and protects those Clusters from deletion. If
/// several policies select a Cluster, the strictest setting of each kind applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FleetPolicy {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: FleetPolicySpec,
}

/// The policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct FleetPolicySpec {
    /// Must match the labels of a Cluster's namespace. If unset, every namespace matches.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace_selector: LabelSelector,
    /// Must match the labels of a Cluster. If unset, every Cluster matches.
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_selector: LabelSelector,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Maintenance>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget: Option<DisruptionBudget>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine_age: Option<MachineAge>,
    /// How long a rollout, a drain or a deletion may make no progress before the Cluster is Stalled, such as 45m. It takes
    /// the place of the manager's --stall-timeout.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub progress_deadline: Option<String>,
    /// Refuses to delete a Cluster, its control plane, its infrastructure cluster, its CA Secrets and its namespace until
    /// that is confirmed. It also protects Cluster API's CRDs, and this policy.
    #[serde(skip_serializing_if = "is_default")]
    pub deletion_protection: bool,
}

/// When rollouts may run. Scaling and remediation are never restricted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Maintenance {
    /// The IANA time zone of the windows, such as Europe/Berlin or UTC.
    #[schemars(length(min = 1, max = 64))]
    pub time_zone: String,
    /// The weekly times at which rollouts may run. With none, they may run at any time outside a freeze.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub windows: Vec<MaintenanceWindow>,
    /// The periods in which no rollout runs, even in a window.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), transform = schema::list_map_keys(&["name"]))]
    pub freezes: Vec<Freeze>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MaintenanceWindow {
    /// The days on which the window starts. If unset, it starts every day.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 7))]
    pub days: Vec<Day>,
    /// The local time at which it starts, such as "22:00".
    #[schemars(length(min = 1, max = 32))]
    pub start: String,
    /// How long it lasts, from 30m to 168h. Nothing starts in its last 15 minutes.
    #[schemars(length(min = 1, max = 32))]
    pub duration: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Freeze {
    /// The name by which conditions refer to the freeze.
    #[schemars(transform = schema::dns_label)]
    pub name: String,
    /// When it starts.
    #[schemars(with = "schema::Time")]
    pub from: String,
    /// When it ends.
    #[schemars(with = "schema::Time")]
    pub until: String,
}

/// How many of a Cluster's workers may be disrupted at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DisruptionBudget {
    /// A number, or a percentage of the desired workers, rounded up. It covers all groups of workers together. 0 stops
    /// every rollout.
    #[schemars(with = "schema::IntOrString")]
    pub max_disrupted: IntOrString,
}

/// Replaces Machines that have become old, one at a time in each group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineAge {
    /// The age of a Machine's Node by which the Machine is due to be replaced, such as 720h.
    #[schemars(length(min = 1, max = 32))]
    pub max: String,
    /// Each Machine is due up to this much earlier, so that those created together do not expire together. The default is
    /// a tenth of max.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32))]
    pub jitter: Option<String>,
}

resource!(FleetPolicy, group::CAPSTAN, "v1alpha1", "fleetpolicies", scope = ClusterResourceScope);

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<FleetPolicy>(provider::CORE)
        .moved_by_clusterctl()
        .column("Zone", "string", ".spec.maintenance.timeZone")
        .column("Budget", "string", ".spec.budget.maxDisrupted")
        .column("Max Age", "string", ".spec.machineAge.max")
        .column("Protected", "boolean", ".spec.deletionProtection")
        .age_column()
        .build()
}
