//! The Cluster's TopologyReconciled condition, and its report on an upgrade.

use capstan_api::conditions::{ConditionState, ObservedAt, Severity};
use capstan_api::hooks::Hook;
use capstan_api::names::annotation;
use capstan_api::names::condition::TOPOLOGY_RECONCILED;
use capstan_api::{Cluster, MetaExt, UpgradeStep};
use capstan_topology::upgrade::UpgradePlan;

// These are reasons of the condition.
pub(super) const FAILED: &str = "ReconcileFailed";
pub(super) const CLASS_MISSING: &str = "ClusterClassNotReconciled";
pub(super) const CLASS_PAUSED: &str = "ClusterClassPaused";
pub(super) const TEMPLATE_MISSING: &str = "TemplateMissing";
pub(super) const UNREADABLE: &str = "ObjectUnreadable";
pub(super) const AWAITING_EXTENSION: &str = "WaitingForExtension";
/// The topology is fully built from its admission, and a newer change waits for its wave.
pub(crate) const AWAITING_PLAN: &str = "WaitingForRolloutPlan";
pub(super) const NOT_ADMITTED: &str = "NotAdmitted";
pub(super) const REVISION_MISSING: &str = "ClassRevisionMissing";
pub(super) const SUCCEEDED: &str = "ReconcileSucceeded";
pub(super) const CREATING: &str = "ClusterCreating";
pub(super) const CREATED: &str = "ClusterCreated";

const MAX_UPGRADE_STEPS: usize = 32;

/// Whether the topology is creating the Cluster's infrastructure and control plane for the first time. A restored
/// Cluster has no status, so this tells objects that have yet to be created from those that have yet to be restored.
pub(super) fn is_creating(cluster: &Cluster) -> bool {
    cluster.status.conditions.state(TOPOLOGY_RECONCILED).reason == CREATING
}

/// `is_version_waiting` says that the Cluster has yet to be admitted to its declared version. The step's annotation then
/// tells the preflight checks that workers may join at the running one.
pub(super) fn report_upgrade(upgrade_plan: &UpgradePlan, is_version_waiting: bool, cluster: &mut Cluster) {
    let steps = |versions: &[String]| {
        versions.iter().take(MAX_UPGRADE_STEPS).map(|it| UpgradeStep { version: it.clone() }).collect()
    };
    cluster.status.control_plane.upgrade_plan = steps(&upgrade_plan.control_plane_plan);
    cluster.status.workers.upgrade_plan = steps(&upgrade_plan.workers_plan);
    let is_under_way = is_version_waiting
        || !upgrade_plan.control_plane_plan.is_empty()
        || !upgrade_plan.workers_plan.is_empty()
        || Hook::AfterClusterUpgrade.is_pending_on(&cluster.metadata);
    match &upgrade_plan.step {
        Some(version) if is_under_way => cluster.metadata.set_annotation(annotation::UPGRADE_STEP, version),
        _ => cluster.metadata.remove_annotation(annotation::UPGRADE_STEP),
    }
}

/// While the Cluster is being created, a failure keeps the reason ClusterCreating, because [`is_creating`] depends on
/// it.
pub(super) fn report_failure(cluster: &mut Cluster, reason: &str, message: &str, observed_at: ObservedAt) {
    let reason = if is_creating(cluster) { CREATING } else { reason };
    report(cluster, ConditionState::no(reason).with_message(message), observed_at);
}

pub(super) fn report(cluster: &mut Cluster, condition: ConditionState, observed_at: ObservedAt) {
    let (severity, reason) = match condition.reason.as_str() {
        FAILED => (Severity::Error, "TopologyReconcileFailed".to_owned()),
        TEMPLATE_MISSING => (Severity::Warning, condition.reason.clone()),
        other => (Severity::Info, other.to_owned()),
    };
    let legacy = &mut cluster.status.deprecated.v1beta1.conditions;
    legacy.set(TOPOLOGY_RECONCILED, ConditionState { reason, ..condition.clone() }, severity, observed_at);
    cluster.status.conditions.set(TOPOLOGY_RECONCILED, condition, observed_at);
}

/// Whether this reason says that an annotation defers a group's upgrade.
pub(crate) fn is_deferral(reason: &str) -> bool {
    reason.ends_with("UpgradeDeferred")
}
