//! The kinds of the Local provider, whose machines are processes on the sandbox's computer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::Conditions;
use crate::crd::Crd;
use crate::names::{condition, group};
use crate::schema::{self, is_default};
use crate::{ApiEndpoint, FailureDomain, MachineAddress, ObjectMeta, Resource, TemplateMeta, resource};

/// The provider's name for clusterctl.
const PROVIDER: &str = "infrastructure-local";

/// A workload cluster's load balancer, on a loopback address of the sandbox's computer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalCluster {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: LocalClusterSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: LocalClusterStatus,
}

/// The load balancer as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalClusterSpec {
    /// Where the load balancer listens. Leave it out to get a free loopback address and port.
    #[serde(skip_serializing_if = "is_default")]
    pub control_plane_endpoint: ApiEndpoint,
    /// The failure domains to offer. They are only names: each Node gets the name of its domain as its zone label.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["name"]))]
    pub failure_domains: Vec<FailureDomain>,
}

/// The load balancer as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct LocalClusterStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: LocalInitialization,
    /// The failure domains on offer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["name"]))]
    pub failure_domains: Vec<FailureDomain>,
}

/// Milestones of creation. Once true, each stays true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct LocalInitialization {
    /// Whether the object has been ready for use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provisioned: Option<bool>,
}

/// A machine made of processes: a simulated kubelet and, in a control plane, a real etcd member, API server and
/// controller manager.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachine {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: LocalMachineSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: LocalMachineStatus,
}

/// The machine as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachineSpec {
    /// The ID that the machine's Node has too. The provider sets it.
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub provider_id: Option<String>,
}

/// The machine as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct LocalMachineStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: LocalInitialization,
    /// The machine's loopback address.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub addresses: Vec<MachineAddress>,
    /// The failure domain that the machine is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub failure_domain: Option<String>,
}

/// A group of LocalMachines that follows a MachinePool's replicas, version and failure domains.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachinePool {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: LocalMachinePoolSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: LocalMachinePoolStatus,
}

/// The group as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachinePoolSpec {
    /// The IDs of the machines that have booted. The provider sets them.
    #[serde(rename = "providerIDList", skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10_000), inner(length(min = 1, max = 512)))]
    pub provider_id_list: Vec<String>,
}

/// The group as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct LocalMachinePoolStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: LocalInitialization,
    /// Whether the group can start machines. For a pool, the contract reads this and not `initialization`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready: Option<bool>,
    /// How many machines have booted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The kind of the group's machines. Each of them gets a Machine.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::kind_name)]
    pub infrastructure_machine_kind: Option<String>,
}

/// A template for LocalClusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalClusterTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: TemplateSpec<LocalClusterSpec>,
}

/// A template for LocalMachines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachineTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: TemplateSpec<LocalMachineSpec>,
}

/// A template for LocalMachinePools.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LocalMachinePoolTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: TemplateSpec<LocalMachinePoolSpec>,
}

/// Holds the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateSpec<Spec: Default + PartialEq> {
    pub template: TemplateBody<Spec>,
}

/// What each object made from the template starts with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TemplateBody<Spec: Default + PartialEq> {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: Spec,
}

resource!(LocalCluster, group::INFRASTRUCTURE, "v1alpha1", "localclusters");
resource!(LocalMachine, group::INFRASTRUCTURE, "v1alpha1", "localmachines");
resource!(LocalMachinePool, group::INFRASTRUCTURE, "v1alpha1", "localmachinepools");
resource!(LocalClusterTemplate, group::INFRASTRUCTURE, "v1alpha1", "localclustertemplates");
resource!(LocalMachineTemplate, group::INFRASTRUCTURE, "v1alpha1", "localmachinetemplates");
resource!(LocalMachinePoolTemplate, group::INFRASTRUCTURE, "v1alpha1", "localmachinepooltemplates");

pub const KINDS: [crate::Kind; 6] = {
    use crate::Resource;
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
    fn with_status_columns<K: Resource + JsonSchema>() -> Crd {
        Crd::of::<K>(PROVIDER).cluster_column().condition_column("Ready", condition::READY).paused_column()
    }
    [
        with_status_columns::<LocalCluster>()
            .column("Host", "string", ".spec.controlPlaneEndpoint.host")
            .column("Port", "integer", ".spec.controlPlaneEndpoint.port"),
        with_status_columns::<LocalMachine>().column("Address", "string", ".status.addresses[0].address"),
        with_status_columns::<LocalMachinePool>().column("Replicas", "integer", ".status.replicas"),
        Crd::of::<LocalClusterTemplate>(PROVIDER).class_column(),
        Crd::of::<LocalMachineTemplate>(PROVIDER).class_column(),
        Crd::of::<LocalMachinePoolTemplate>(PROVIDER).class_column(),
    ]
    .map(|crd| crd.age_column().build())
    .into()
}
