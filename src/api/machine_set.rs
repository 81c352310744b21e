//! MachineSet, and what a MachineDeployment has in common with it.

use super::conditions::Conditions;
use super::names::{annotation, group, provider};
use super::schema::{Crd, object};
use super::topology::DeletionOrder;
use super::{LabelSelector, LegacyStatus, MachineNaming, MachineTemplate, MetaExt, ObjectMeta, VersionCount};
use crate::resource;

object! {
    /// Keeps a number of like Machines. It does not replace them when its template changes: a MachineDeployment does.
    pub struct MachineSet {
        metadata: ObjectMeta,
        required spec: MachineSetSpec,
        status: MachineSetStatus,
    }

    /// The set as it should be.
    pub struct MachineSetSpec {
        /// The Cluster, in the same namespace, that the Machines belong to.
        required cluster_name: String [len(1, 63)],
        /// How many Machines there should be. If left out it is 1, or with both of the autoscaler's size
        /// annotations the present count, kept within them.
        replicas: Option<i32>,
        /// Picks the Machines to adopt. It must match the template's labels.
        required selector: LabelSelector,
        /// What new Machines are made from. Its references name templates, which are copied for each Machine.
        required template: MachineTemplate,
        machine_naming: MachineNaming,
        deletion: MachineSetDeletion,
    }

    /// How a scale-down picks Machines.
    pub struct MachineSetDeletion [non_empty] {
        order: Option<DeletionOrder>,
    }

    pub struct WorkerCounts {
        /// The selector as a string, for the scale subresource.
        selector: Option<String> [len(1, 4096)],
        /// How many Machines there are, with those that are being deleted.
        replicas: Option<i32>,
        /// How many Machines are Ready.
        ready_replicas: Option<i32>,
        /// How many Machines have been Ready for minReadySeconds.
        available_replicas: Option<i32>,
        /// How many Machines match their MachineDeployment's template.
        up_to_date_replicas: Option<i32>,
        /// The Kubernetes versions in use.
        versions: Vec<VersionCount> [items(1, 100), keyed(&["version"])],
    }

    /// The set as it was last seen.
    pub struct MachineSetStatus [non_empty] {
        conditions: Conditions,
        ..counts: WorkerCounts,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: MachineSetDeprecated,
    }

    /// Status that is kept for clients of older API versions.
    pub struct MachineSetDeprecated {
        v1beta1: MachineSetLegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct MachineSetLegacyStatus {
        ..common: LegacyStatus,
        /// How many Machines have all of the template's labels.
        fully_labeled_replicas: Option<i32>,
        /// How many Nodes are Ready.
        ready_replicas: Option<i32>,
        /// How many Nodes have been Ready for minReadySeconds.
        available_replicas: Option<i32>,
    }
}

resource!(MachineSet, group::CORE, "v1beta2", "machinesets");

impl MachineSet {
    /// Orders a MachineDeployment's sets. 0 if the set has none.
    pub fn revision(&self) -> u64 {
        revision(&self.metadata)
    }
}

pub(super) fn revision(metadata: &ObjectMeta) -> u64 {
    metadata.annotation(annotation::REVISION).and_then(|text| text.parse().ok()).unwrap_or_default()
}

impl MachineSetSpec {
    /// Twice the most Nodes that Kubernetes supports. A slip of the finger should not fill etcd.
    pub const MAX_REPLICAS: i32 = 10_000;

    pub fn desired_replicas(&self) -> usize {
        self.replicas.unwrap_or(1).clamp(0, Self::MAX_REPLICAS).try_into().unwrap_or_default()
    }

    /// The field that makes the spec impossible, and what is wrong with it. The webhook refuses such a spec, and
    /// a controller that meets one all the same touches no Machine.
    pub fn problem(&self) -> Option<(&'static str, String)> {
        if self.replicas.is_some_and(|replicas| !(0..=Self::MAX_REPLICAS).contains(&replicas)) {
            return Some(("spec.replicas", format!("must be between 0 and {}", Self::MAX_REPLICAS)));
        }
        if let Some(problem) = self.selector.problem() {
            return Some(("spec.selector", format!("is not valid: {problem}")));
        }
        if !self.selector.matches(Some(&self.template.metadata.labels)) {
            let problem =
                format!("must match spec.selector ({}): add the labels that it asks for", self.selector);
            return Some(("spec.template.metadata.labels", problem));
        }
        let cluster = &self.cluster_name;
        (self.template.spec.cluster_name != *cluster)
            .then(|| ("spec.template.spec.clusterName", format!("must equal spec.clusterName, {cluster:?}")))
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineSet>(provider::CORE)
        .short_name("ms")
        .scalable()
        .column("Cluster", "string", ".spec.clusterName")
        .replica_columns()
        .paused_column()
        .age_column()
        .column("Version", "string", ".spec.template.spec.version")
        .build()
}
