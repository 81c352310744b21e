//! ClusterResourceSet and ClusterResourceSetBinding.

use std::fmt;

use serde_json::Value;

use super::conditions::Conditions;
use super::health_check::ConditionsDeprecated;
use super::names::{condition, group, provider};
use super::schema::{Crd, choice, object};
use super::{LabelSelector, ObjectMeta, Time};
use crate::resource;

object! {
    /// Installs the manifests that some Secrets and ConfigMaps hold in each Cluster that it selects.
    pub struct ClusterResourceSet {
        metadata: ObjectMeta,
        required spec: ClusterResourceSetSpec,
        status: ClusterResourceSetStatus,
    }

    /// What is installed, and where.
    pub struct ClusterResourceSetSpec {
        /// Picks Clusters of this namespace by their labels. It must not be empty, and cannot be changed.
        required cluster_selector: LabelSelector,
        /// The Secrets and ConfigMaps of this namespace that hold the manifests, in the order of their application.
        required resources: Vec<PayloadRef> [items(1, 100)],
        strategy: Option<ResourceSetStrategy>,
    }

    pub struct PayloadRef {
        required kind: PayloadKind,
        /// The name of the Secret or ConfigMap.
        required name: String [len(1, 253)],
    }

    /// The set as it was last seen.
    pub struct ClusterResourceSetStatus [non_empty] {
        conditions: Conditions,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: ConditionsDeprecated,
    }

    /// The manager's record of what ClusterResourceSets have installed in one Cluster, whose name it has.
    pub struct ClusterResourceSetBinding {
        metadata: ObjectMeta,
        required spec: ClusterResourceSetBindingSpec,
    }

    /// The record.
    pub struct ClusterResourceSetBindingSpec {
        /// The Cluster, in the same namespace. It cannot be changed.
        required cluster_name: String [len(1, 63)],
        /// An entry for each set that has selected the Cluster.
        bindings: Vec<BoundSet> [max_items(100)],
    }

    pub struct BoundSet {
        /// The set, in the same namespace.
        required cluster_resource_set_name: String [len(1, 253)],
        /// An entry for each of its Secrets and ConfigMaps that has been tried.
        resources: Vec<BoundPayload> [max_items(100)],
    }

    pub struct BoundPayload {
        ..payload: PayloadRef,
        /// Whether all of its objects reached the cluster.
        required applied: bool,
        /// A digest of the contents that were tried.
        hash: Option<String> [len(1, 256)],
        /// When they were tried.
        last_applied_time: Option<Time>,
    }
}

choice! {
    /// ApplyOnce, the default, creates each object once and leaves alone one that exists. Reconcile also overwrites
    /// the objects whenever their Secret or ConfigMap changes. It cannot be changed.
    pub enum ResourceSetStrategy { ApplyOnce, Reconcile }

    /// What holds the manifests. A Secret must have the type addons.cluster.x-k8s.io/resource-set.
    pub enum PayloadKind { Secret, ConfigMap }
}

resource!(ClusterResourceSet, group::ADDONS, "v1beta2", "clusterresourcesets");
resource!(ClusterResourceSetBinding, group::ADDONS, "v1beta2", "clusterresourcesetbindings");

impl fmt::Display for PayloadRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.as_str(), self.name)
    }
}

pub(super) fn crds() -> Vec<Value> {
    vec![
        Crd::of::<ClusterResourceSet>(provider::CORE)
            .condition_column("Applied", condition::RESOURCES_APPLIED)
            .paused_column()
            .age_column()
            .build(),
        Crd::of::<ClusterResourceSetBinding>(provider::CORE)
            .column("Cluster", "string", ".spec.clusterName")
            .age_column()
            .build(),
    ]
}
