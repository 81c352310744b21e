//! Machine.

use k8s_openapi::api::core::v1::NodeSystemInfo;

use super::conditions::Conditions;
use super::names::{condition, group, provider};
use super::schema::{Crd, choice, object};
use super::{Deprecated, Gate, ObjectMeta, ObjectRef, SignedDuration, TemplateMeta, Time, Timestamp};
use crate::resource;

object! {
    /// One host that becomes a Node of a Cluster. Deleting the Machine deletes the host and the Node.
    pub struct Machine {
        metadata: ObjectMeta,
        required spec: MachineSpec,
        status: MachineStatus,
    }

    /// What Machines are made from.
    pub struct MachineTemplate {
        metadata: TemplateMeta,
        required spec: MachineSpec,
    }

    /// The Machine as it should be.
    pub struct MachineSpec {
        /// The Cluster, in the same namespace, that the Machine belongs to.
        required cluster_name: String [len(1, 63)],
        required bootstrap: Bootstrap,
        /// The object that provides the host.
        required infrastructure_ref: ObjectRef,
        /// The Kubernetes version to run.
        version: Option<String> [len(1, 256)],
        /// The provider's ID for the host, copied from the infrastructure. The Node with the same ID is this Machine's.
        provider_id as "providerID": Option<String> [len(1, 512)],
        /// The failure domain to place the host in.
        failure_domain: Option<String> [len(1, 256)],
        /// How long the Machine must be Ready to count as Available.
        min_ready_seconds: Option<i32> [min(0)],
        /// Further conditions of the Machine that count towards Ready.
        readiness_gates: Vec<Gate> [items(1, 32), keyed(&["conditionType"])],
        deletion: MachineDeletion,
        /// Taints for the Node. Taints that others put there are left alone.
        taints: Vec<MachineTaint> [items(1, 64), keyed(&["key", "effect"])],
    }

    /// Where the data that turns a host into a Node comes from.
    pub struct Bootstrap {
        /// The object that generates the data.
        config_ref: Option<ObjectRef>,
        /// The Secret that holds the data. It is filled in from configRef; set it yourself to do without one.
        data_secret_name: Option<String> [len(0, 253)],
    }

    /// Time limits for the stages of a Machine's deletion.
    pub struct MachineDeletion [non_empty] {
        /// How long draining the Node may take. Unset or 0 means no limit.
        node_drain_timeout_seconds: Option<i32> [min(0)],
        /// How long to wait for the Node's volumes to detach. Unset or 0 means no limit.
        node_volume_detach_timeout_seconds: Option<i32> [min(0)],
        /// How long to keep trying to delete the Node. The default is 10, and 0 means no limit.
        node_deletion_timeout_seconds: Option<i32> [min(0)],
    }

    pub struct MachineTaint {
        /// The taint's key.
        required key: String [label_key],
        /// The taint's value.
        value: Option<String> [label_value],
        required effect: TaintEffect,
        required propagation: TaintPropagation,
    }

    /// The Machine as it was last seen.
    pub struct MachineStatus [non_empty] {
        conditions: Conditions,
        initialization: MachineInitialization,
        node_ref: Option<NodeRef>,
        /// What the Node reports about its host.
        node_info: Option<NodeSystemInfo>,
        /// When the phase last changed.
        last_updated: Option<Time>,
        /// The host's addresses, copied from the infrastructure.
        addresses: Vec<MachineAddress> [max_items(256)],
        /// The failure domain that the host is in.
        failure_domain: Option<String> [len(1, 256)],
        phase: Option<MachinePhase>,
        /// When the certificates of a control-plane Machine expire.
        certificates_expiry_date: Option<Time>,
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        deletion: MachineDeletionStatus,
        deprecated: Deprecated,
    }

    /// Milestones of creation.
    pub struct MachineInitialization [non_empty] {
        /// The provider has created the infrastructure. For a pool, this is false whenever the provider says
        /// that it is not ready.
        infrastructure_provisioned: Option<bool>,
        /// The bootstrap data is in its Secret.
        bootstrap_data_secret_created: Option<bool>,
    }

    /// The Machine's Node in the workload cluster.
    pub struct NodeRef {
        /// The Node's name.
        required name: String [dns_subdomain],
    }

    pub struct MachineAddress {
        required r#type: AddressType,
        /// An IP address or a name, as the type says.
        required address: String [len(1, 256)],
    }

    /// When each stage of the deletion began.
    pub struct MachineDeletionStatus {
        /// When the wait for pre-drain hooks began.
        wait_for_pre_drain_hook_start_time: Option<Time>,
        /// When the drain began.
        node_drain_start_time: Option<Time>,
        /// When the wait for volumes to detach began.
        wait_for_node_volume_detach_start_time: Option<Time>,
        /// When the wait for pre-terminate hooks began.
        wait_for_pre_terminate_hook_start_time: Option<Time>,
    }
}

choice! {
    /// What happens to Pods that do not tolerate the taint.
    pub enum TaintEffect { NoSchedule, PreferNoSchedule, NoExecute }

    /// Always keeps the taint on the Node. OnInitialization sets it once, for someone else to remove.
    pub enum TaintPropagation { Always, OnInitialization }

    /// What sort of address this is.
    pub enum AddressType {
        Hostname,
        ExternalIp = "ExternalIP",
        InternalIp = "InternalIP",
        ExternalDns = "ExternalDNS",
        InternalDns = "InternalDNS",
    }

    /// Where the Machine is in its life, in one word. Programs should read the conditions.
    pub enum MachinePhase {
        Pending, Provisioning, Provisioned, Running, Updating, Deleting, Deleted, Failed, Unknown,
    }
}

resource!(Machine, group::CORE, "v1beta2", "machines");

impl MachineDeletion {
    pub const DEFAULT_NODE_DELETION_SECONDS: i32 = 10;

    /// When to give up on deleting the Node, if ever.
    pub fn node_deletion_deadline(&self, began: Timestamp) -> Option<Timestamp> {
        let seconds = Some(self.node_deletion_timeout_seconds.unwrap_or(Self::DEFAULT_NODE_DELETION_SECONDS))
            .filter(|seconds| *seconds > 0)?;
        began.checked_add(SignedDuration::from_secs(seconds.into())).ok()
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<Machine>(provider::CORE)
        .short_name("ma")
        .column("Cluster", "string", ".spec.clusterName")
        .column("Node Name", "string", ".status.nodeRef.name")
        .column("Provider ID", "string", ".spec.providerID")
        .wide()
        .column("Failure domain", "string", ".status.failureDomain")
        .condition_column("Ready", condition::READY)
        .condition_column("Available", condition::AVAILABLE)
        .condition_column("Up-to-date", condition::UP_TO_DATE)
        .column("Internal-IP", "string", r#".status.addresses[?(@.type=="InternalIP")].address"#)
        .wide()
        .column("External-IP", "string", r#".status.addresses[?(@.type=="ExternalIP")].address"#)
        .wide()
        .column("OS-Image", "string", ".status.nodeInfo.osImage")
        .wide()
        .paused_column()
        .column("Phase", "string", ".status.phase")
        .age_column()
        .column("Version", "string", ".spec.version")
        .build()
}
