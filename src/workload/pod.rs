//! The fields that Capstan uses of a Pod, and of the other kinds that a drain reads.

use capstan_api::conditions::ConditionStatus;
use capstan_api::{Key, LabelSelector, MetaExt, ObjectMeta, resource};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    volumes: Vec<Volume>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<EphemeralSource>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct EphemeralSource {}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    conditions: Vec<PodCondition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ContainerState {
    waiting: Option<Waiting>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct PodCondition {
    r#type: String,
    status: ConditionStatus,
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        self.status
            .conditions
            .iter()
            .any(|found| found.r#type == "Ready" && found.status == ConditionStatus::True)
    }

    /// Why the first waiting container is waiting, such as CrashLoopBackOff.
    pub fn waiting_reason(&self) -> Option<&str> {
        self.status
            .container_statuses
            .iter()
            .find_map(|found| Some(found.state.waiting.as_ref()?.reason.as_str()))
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// The PersistentVolumeClaims that the Pod mounts. Kubernetes names an ephemeral claim after the Pod and the
    /// volume.
    pub fn claims(&self) -> impl Iterator<Item = Key> {
        self.spec.volumes.iter().filter_map(|volume| {
            let ephemeral =
                volume.ephemeral.as_ref().map(|_| format!("{}-{}", self.metadata.name(), volume.name));
            let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
            Some(self.metadata.key().sibling(named.or(ephemeral)?))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDisruptionBudget {
    pub metadata: ObjectMeta,
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetSpec {
    /// An empty selector matches every Pod in the namespace, and a missing selector matches none.
    pub selector: Option<LabelSelector>,
    pub unhealthy_pod_eviction_policy: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    pub disruptions_allowed: i32,
    pub current_healthy: i32,
    pub desired_healthy: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: ObjectMeta,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Namespace {
    pub metadata: ObjectMeta,
}

resource!(Pod, "", "v1", "pods");
resource!(PodDisruptionBudget, "policy", "v1", "poddisruptionbudgets");
resource!(DaemonSet, "apps", "v1", "daemonsets");
resource!(Namespace, "", "v1", "namespaces", scope = ClusterResourceScope);
