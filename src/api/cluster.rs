//! Cluster.

use super::conditions::Conditions;
use super::names::{TAKEN_UP, annotation, condition, finalizer, group, provider};
use super::schema::{Crd, choice, object};
use super::topology::Topology;
use super::{
    ApiEndpoint, Deprecated, FailureDomain, Gate, Key, MetaExt, ObjectMeta, ObjectRef, VersionCount,
};
use crate::resource;

object! {
    /// A Kubernetes cluster. It ties together infrastructure, a control plane and workers, and deleting it deletes
    /// them all.
    pub struct Cluster {
        metadata: ObjectMeta,
        required spec: ClusterSpec,
        status: ClusterStatus,
    }

    /// The cluster as it should be.
    pub struct ClusterSpec [non_empty] {
        /// Stops all work on the Cluster and on the objects that belong to it.
        paused: Option<bool>,
        cluster_network: ClusterNetwork,
        /// Where the API server is reached. If unset, it is copied from the infrastructure or the control plane.
        control_plane_endpoint: ApiEndpoint,
        /// The object that runs the control plane.
        control_plane_ref: Option<ObjectRef>,
        /// The object that provides what all Machines share, such as a network and a load balancer.
        infrastructure_ref: Option<ObjectRef>,
        topology: Option<Topology>,
        /// Further conditions of this Cluster that count towards Available.
        availability_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
    }

    /// Addresses and names inside the cluster.
    pub struct ClusterNetwork [non_empty] {
        /// The port that each API server listens on. The default is 6443.
        api_server_port: Option<i32> [range(1, 65_535)],
        /// Where Services get their addresses.
        services: NetworkRanges,
        /// Where Pods get their addresses.
        pods: NetworkRanges,
        /// The DNS suffix of Services, such as cluster.local.
        service_domain: Option<String> [len(1, 253)],
    }

    pub struct NetworkRanges {
        /// Address ranges in CIDR notation.
        required cidr_blocks: Vec<String> [items(1, 100), each(|block| block.len(1, 43))],
    }

    /// The cluster as it was last seen.
    pub struct ClusterStatus [non_empty] {
        conditions: Conditions,
        initialization: ClusterInitialization,
        /// Counts of control-plane Machines.
        control_plane: ReplicaSummary,
        /// Counts of workers, over all pools, deployments and lone Machines.
        workers: ReplicaSummary,
        /// The failure domains that the infrastructure offers.
        failure_domains: Vec<FailureDomain> [items(1, 100), keyed(&["name"])],
        phase: Option<ClusterPhase>,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deprecated: Deprecated,
    }

    /// Milestones of the cluster's creation. Once true, each stays true.
    pub struct ClusterInitialization [non_empty] {
        /// The shared infrastructure exists.
        infrastructure_provisioned: Option<bool>,
        /// The API server has begun to take requests.
        control_plane_initialized: Option<bool>,
    }

    pub struct ReplicaSummary {
        /// How many there should be.
        desired_replicas: Option<i32>,
        /// How many there are.
        replicas: Option<i32>,
        /// How many match their current template.
        up_to_date_replicas: Option<i32>,
        /// How many are Ready.
        ready_replicas: Option<i32>,
        /// How many are Available.
        available_replicas: Option<i32>,
        /// The Kubernetes versions in use.
        versions: Vec<VersionCount> [items(1, 32)],
        /// The versions that an upgrade has yet to pass through, in order.
        upgrade_plan: Vec<UpgradeStep> [items(1, 32)],
    }

    pub struct UpgradeStep {
        /// The Kubernetes version of this step.
        required version: String [len(1, 256)],
    }
}

choice! {
    /// Where the cluster is in its life, in one word. Programs should read the conditions.
    pub enum ClusterPhase { Pending, Provisioning, Provisioned, Deleting, Failed, Unknown }
}

resource!(Cluster, group::CORE, "v1beta2", "clusters");

impl Cluster {
    /// The ClusterClass that it is built from.
    pub fn class_key(&self) -> Option<Key> {
        let reference = &self.spec.topology.as_ref()?.class_ref;
        Some(Key::new(reference.namespace.as_ref().or(self.metadata.namespace.as_ref())?, &reference.name))
    }

    pub fn is_taken_up(&self) -> bool {
        self.status.conditions.get(condition::DELETING).is_some_and(|deleting| deleting.message == TAKEN_UP)
    }

    /// Another manager has had it, or it has been restored, and it has yet to pass Capstan's check.
    pub fn is_inherited(&self) -> bool {
        (self.metadata.has_finalizer(finalizer::CLUSTER) || self.status.phase.is_some())
            && !self.is_taken_up()
    }

    /// Whether its Machines and its topology must be left as they are. No write is needed to make this true, so it
    /// holds from a manager's first pass.
    pub fn is_held(&self) -> bool {
        self.is_inherited()
            && !self.metadata.is_deleting()
            && self.metadata.annotation(annotation::RELEASE_HOLD) != Some("true")
    }
}

pub(super) fn crd() -> serde_json::Value {
    let counts = |crd: Crd, title: &str, field: &str| {
        let count = |crd: Crd, name: &str, counter: &str| {
            crd.column(&format!("{title} {name}"), "integer", &format!(".status.{field}.{counter}"))
        };
        let crd = count(crd, "Desired", "desiredReplicas");
        let crd = count(crd, "Current", "replicas").wide();
        let crd = count(crd, "Ready", "readyReplicas").wide();
        let crd = count(crd, "Available", "availableReplicas");
        count(crd, "Up-to-date", "upToDateReplicas")
    };
    let crd = Crd::of::<Cluster>(provider::CORE)
        .short_name("cl")
        .column("ClusterClass", "string", ".spec.topology.classRef.name")
        .condition_column("Available", condition::AVAILABLE);
    counts(counts(crd, "CP", "controlPlane"), "W", "workers")
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.topology.version")
        .build()
}
