//! The kinds of the Local provider, whose machines are processes on the sandbox's computer.

use super::conditions::Conditions;
use super::names::{condition, group};
use super::schema::{Crd, HasSchema, object};
use super::{ApiEndpoint, FailureDomain, MachineAddress, ObjectMeta, Resource, TemplateMeta};
use crate::resource;

/// The provider's name for clusterctl.
const PROVIDER: &str = "infrastructure-local";

object! {
    /// A workload cluster's load balancer, on a loopback address of the sandbox's computer.
    pub struct LocalCluster {
        metadata: ObjectMeta,
        spec: LocalClusterSpec,
        status: LocalClusterStatus,
    }

    /// The load balancer as it should be.
    pub struct LocalClusterSpec {
        /// Where the load balancer listens. Leave it out to get a free loopback address and port.
        control_plane_endpoint: ApiEndpoint,
        /// The failure domains to offer. They are only names: a Node gets its own as its zone label.
        failure_domains: Vec<FailureDomain> [items(1, 100), keyed(&["name"])],
    }

    /// The load balancer as it was last seen.
    pub struct LocalClusterStatus [non_empty] {
        conditions: Conditions,
        initialization: LocalInitialization,
        /// The failure domains on offer.
        failure_domains: Vec<FailureDomain> [items(1, 100), keyed(&["name"])],
    }

    /// What has happened once. It is never taken back.
    pub struct LocalInitialization [non_empty] {
        /// Whether the object has been ready for use.
        provisioned: Option<bool>,
    }

    /// A machine made of processes: a simulated kubelet and, in a control plane, a real etcd member, API server and
    /// controller manager.
    pub struct LocalMachine {
        metadata: ObjectMeta,
        spec: LocalMachineSpec,
        status: LocalMachineStatus,
    }

    /// The machine as it should be.
    pub struct LocalMachineSpec {
        /// The ID that the machine's Node has too. The provider sets it.
        provider_id as "providerID": Option<String> [len(1, 512)],
    }

    /// The machine as it was last seen.
    pub struct LocalMachineStatus [non_empty] {
        conditions: Conditions,
        initialization: LocalInitialization,
        /// The machine's loopback address.
        addresses: Vec<MachineAddress> [max_items(256)],
        /// The failure domain that the machine is in.
        failure_domain: Option<String> [len(1, 256)],
    }

    /// A group of LocalMachines that follows a MachinePool's replicas, version and failure domains.
    pub struct LocalMachinePool {
        metadata: ObjectMeta,
        spec: LocalMachinePoolSpec,
        status: LocalMachinePoolStatus,
    }

    /// The group as it should be.
    pub struct LocalMachinePoolSpec {
        /// The IDs of the machines that have booted. The provider sets them.
        provider_id_list as "providerIDList": Vec<String> [max_items(10_000), each(|id| id.len(1, 512))],
    }

    /// The group as it was last seen.
    pub struct LocalMachinePoolStatus [non_empty] {
        conditions: Conditions,
        initialization: LocalInitialization,
        /// Whether the group can start machines. For a pool, the contract reads this and not `initialization`.
        ready: Option<bool>,
        /// How many machines have booted.
        replicas: Option<i32>,
        /// The kind of the group's machines. Each of them gets a Machine.
        infrastructure_machine_kind: Option<String> [kind_name],
    }
}

/// Declares the template kind for a spec.
macro_rules! template {
    ($(#[doc = $doc:literal] $name:ident, $outer:ident, $body:ident, $spec:ident;)*) => {$(
        object! {
            #[doc = $doc]
            pub struct $name {
                metadata: ObjectMeta,
                required spec: $outer,
            }

            /// Holds the template.
            pub struct $outer {
                required template: $body,
            }

            /// What each object made from the template starts with.
            pub struct $body {
                metadata: TemplateMeta,
                spec: $spec,
            }
        }
    )*};
}

template! {
    /// A pattern for LocalClusters.
    LocalClusterTemplate, LocalClusterTemplateSpec, LocalClusterTemplateBody, LocalClusterSpec;
    /// A pattern for LocalMachines.
    LocalMachineTemplate, LocalMachineTemplateSpec, LocalMachineTemplateBody, LocalMachineSpec;
    /// A pattern for LocalMachinePools.
    LocalMachinePoolTemplate, LocalMachinePoolTemplateSpec, LocalMachinePoolTemplateBody, LocalMachinePoolSpec;
}

resource!(LocalCluster, group::INFRASTRUCTURE, "v1alpha1", "localclusters");
resource!(LocalMachine, group::INFRASTRUCTURE, "v1alpha1", "localmachines");
resource!(LocalMachinePool, group::INFRASTRUCTURE, "v1alpha1", "localmachinepools");
resource!(LocalClusterTemplate, group::INFRASTRUCTURE, "v1alpha1", "localclustertemplates");
resource!(LocalMachineTemplate, group::INFRASTRUCTURE, "v1alpha1", "localmachinetemplates");
resource!(LocalMachinePoolTemplate, group::INFRASTRUCTURE, "v1alpha1", "localmachinepooltemplates");

pub const KINDS: [super::Kind; 6] = {
    use super::Resource;
    [
        LocalCluster::KIND,
        LocalMachine::KIND,
        LocalMachinePool::KIND,
        LocalClusterTemplate::KIND,
        LocalMachineTemplate::KIND,
        LocalMachinePoolTemplate::KIND,
    ]
};

pub fn crds() -> Vec<serde_json::Value> {
    fn live<K: Resource + HasSchema>() -> Crd {
        Crd::of::<K>(PROVIDER).cluster_column().condition_column("Ready", condition::READY).paused_column()
    }
    [
        live::<LocalCluster>().column("Host", "string", ".spec.controlPlaneEndpoint.host").column(
            "Port",
            "integer",
            ".spec.controlPlaneEndpoint.port",
        ),
        live::<LocalMachine>().column("Address", "string", ".status.addresses[0].address"),
        live::<LocalMachinePool>().column("Replicas", "integer", ".status.replicas"),
        Crd::of::<LocalClusterTemplate>(PROVIDER).class_column(),
        Crd::of::<LocalMachineTemplate>(PROVIDER).class_column(),
        Crd::of::<LocalMachinePoolTemplate>(PROVIDER).class_column(),
    ]
    .map(|crd| crd.age_column().build())
    .into()
}
