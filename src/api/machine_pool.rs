//! MachinePool.

use k8s_openapi::api::core::v1::ObjectReference;

use super::conditions::Conditions;
use super::names::{group, provider};
use super::schema::{Crd, choice, object};
use super::{LegacyStatus, MachineInitialization, MachineTemplate, ObjectMeta, VersionCount};
use crate::resource;

object! {
    /// A group of like workers that the provider creates and replaces itself, such as a cloud's scaling group.
    pub struct MachinePool {
        metadata: ObjectMeta,
        required spec: MachinePoolSpec,
        status: MachinePoolStatus,
    }

    /// The pool as it should be.
    pub struct MachinePoolSpec {
        /// The Cluster, in the same namespace, that the pool belongs to.
        required cluster_name: String [len(1, 63)],
        /// How many hosts there should be. The default is 1.
        replicas: Option<i32>,
        /// Describes the hosts. Its references name one bootstrap object and one infrastructure object for all.
        required template: MachineTemplate,
        /// The provider's IDs for the pool's hosts, copied from the infrastructure.
        provider_id_list as "providerIDList": Vec<String> [max_items(10_000), each(|id| id.len(1, 512))],
        /// The failure domains to spread the hosts over.
        failure_domains: Vec<String> [max_items(100), each(|name| name.len(1, 256))],
    }

    /// The pool as it was last seen.
    pub struct MachinePoolStatus [non_empty] {
        conditions: Conditions,
        initialization: MachineInitialization,
        /// The pool's Nodes in the workload cluster.
        node_refs: Vec<ObjectReference> [max_items(10_000)],
        /// How many hosts the provider reports.
        replicas: Option<i32>,
        /// How many hosts are Ready.
        ready_replicas: Option<i32>,
        /// How many hosts have been Ready for minReadySeconds.
        available_replicas: Option<i32>,
        /// How many hosts match the template.
        up_to_date_replicas: Option<i32>,
        /// The Kubernetes versions in use.
        versions: Vec<VersionCount> [items(1, 100), keyed(&["version"])],
        phase: Option<MachinePoolPhase>,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: MachinePoolDeprecated,
    }

    /// Status that is kept for clients of older API versions.
    pub struct MachinePoolDeprecated {
        v1beta1: MachinePoolLegacyStatus,
    }

    /// Status that only v1beta1 has.
    pub struct MachinePoolLegacyStatus {
        ..common: LegacyStatus,
        /// How many Nodes are Ready.
        ready_replicas: Option<i32>,
        /// How many Nodes are available.
        available_replicas: Option<i32>,
        /// How many hosts lack an available Node.
        unavailable_replicas: Option<i32>,
    }
}

choice! {
    /// Where the pool is in its life, in one word. Programs should read the conditions.
    pub enum MachinePoolPhase {
        Pending, Provisioning, Provisioned, Running, ScalingUp, ScalingDown, Scaling, Deleting, Failed, Unknown,
    }
}

resource!(MachinePool, group::CORE, "v1beta2", "machinepools");

impl MachinePool {
    pub fn desired_replicas(&self) -> i32 {
        self.spec.replicas.unwrap_or(1)
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachinePool>(provider::CORE)
        .short_name("mp")
        .scalable()
        .column("Cluster", "string", ".spec.clusterName")
        .replica_columns()
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.template.spec.version")
        .build()
}
