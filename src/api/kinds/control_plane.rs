//! Capstan's own ControlPlane kind, and its template. Fields have the same names as in KubeadmControlPlane.

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::conditions::{Conditions, LegacyConditions};
use crate::crd::Crd;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{
    Gate, IntOrString, MachineDeletion, MachineTaint, ObjectMeta, ObjectRef, TemplateMeta, Time,
    VersionCount, resource,
};

/// A control plane that runs on Machines, with any bootstrap provider.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlane {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ControlPlaneSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: ControlPlaneStatus,
}

/// The control plane as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = scaling_rules()))]
pub struct ControlPlaneSpec {
    /// How many Machines there should be. With etcd on these Machines, choose an odd number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1), extend("default" = 1))]
    pub replicas: Option<i32>,
    /// The Kubernetes version to run, such as v1.34.3.
    #[schemars(length(min = 1, max = 256))]
    #[schemars(transform = schema::cel_rule(
            r"self.matches(r'^v(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?$')",
            "must be a semantic version that starts with v, such as v1.34.3",
        ))]
    pub version: String,
    pub machine_template: ControlPlaneMachineTemplate,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(extend("default" = {}))]
    pub bootstrap: InlineBootstrap,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: ControlPlaneRollout,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: ControlPlaneRemediation,
    #[serde(skip_serializing_if = "is_default")]
    pub machine_naming: MachineNaming,
}

/// What the Machines are made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneMachineTemplate {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    pub spec: ControlPlaneMachineSpec,
}

/// Settings for each Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneMachineSpec {
    /// The template that each Machine's infrastructure object is made from.
    pub infrastructure_ref: ObjectRef,
    /// Further conditions of each Machine that count towards Ready. The control plane adds its own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 27), transform = schema::list_map_keys(&["conditionType"]))]
    pub readiness_gates: Vec<Gate>,
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
    /// Taints for the Nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), transform = schema::list_map_keys(&["key", "effect"]))]
    pub taints: Vec<MachineTaint>,
}

/// What each Machine's bootstrap object is made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InlineBootstrap {
    /// The API group of the bootstrap object.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::dns_subdomain, extend("default" = group::BOOTSTRAP))]
    pub api_group: Option<String>,
    /// The kind of the bootstrap object.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::kind_name, extend("default" = DEFAULT_BOOTSTRAP_KIND))]
    pub kind: Option<String>,
    /// The spec of the bootstrap object, as its kind defines it.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(transform = declare_external_etcd)]
    pub spec: Map<String, Value>,
}

/// When and how Machines are replaced.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneRollout {
    #[serde(skip_serializing_if = "is_default")]
    pub before: RolloutBefore,
    /// Once this time has passed, Machines older than it are replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub after: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<ControlPlaneStrategy>,
}

/// Replaces Machines ahead of a deadline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct RolloutBefore {
    /// Replaces a Machine whose certificates expire within this many days.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 7))]
    pub certificates_expiry_days: Option<i32>,
}

/// The strategy for replacing outdated Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneStrategy {
    pub r#type: ControlPlaneStrategyType,
    #[serde(skip_serializing_if = "is_default")]
    pub rolling_update: ControlPlaneRollingUpdate,
}

/// The pace of a rolling update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneRollingUpdate {
    /// 1, the default, adds a Machine before removing one. 0 removes first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub max_surge: Option<IntOrString>,
}

/// Limits on replacing unhealthy Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneRemediation {
    /// How many times to retry when the replacement Machine is unhealthy too. Unset means no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_retry: Option<i32>,
    /// How long to wait before such a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub retry_period_seconds: Option<i32>,
    /// How long a replacement must last for its failure to count as new. The default is an hour.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub min_healthy_period_seconds: Option<i32>,
}

/// How Machines are named.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineNaming {
    /// A Go template for the name. It must use `.random`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub template: Option<String>,
}

/// The control plane as it was last seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    #[serde(skip_serializing_if = "is_default")]
    pub initialization: ControlPlaneInitialization,
    /// The label selector of the Machines, as text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub selector: Option<String>,
    /// How many Machines there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// How many Machines are Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Machines are Available.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub available_replicas: Option<i32>,
    /// How many Machines match the spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub up_to_date_replicas: Option<i32>,
    /// The lowest Kubernetes version in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 256))]
    pub version: Option<String>,
    /// The Kubernetes versions in use.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100), transform = schema::list_map_keys(&["version"]))]
    pub versions: Vec<VersionCount>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_remediation: Option<LastRemediation>,
    #[serde(skip_serializing_if = "is_default")]
    pub certificates_expiry: CertificateExpiries,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ControlPlaneDeprecated,
}

/// Milestones of the control plane's creation. Once true, each stays true.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct ControlPlaneInitialization {
    /// The API server has begun to take requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_initialized: Option<bool>,
}

/// When certificates expire.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct CertificateExpiries {
    /// The earliest expiry among the certificate authorities.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub authorities: Option<Time>,
    /// The expiry of the client certificate in the kubeconfig Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub kubeconfig: Option<Time>,
    /// The earliest expiry among the Machines' certificates.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::Time")]
    pub machines: Option<Time>,
}

/// The latest replacement of an unhealthy Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LastRemediation {
    /// The Machine that was replaced.
    #[schemars(length(min = 1, max = 253))]
    pub machine: String,
    /// When that happened.
    #[schemars(with = "schema::Time")]
    pub time: Option<Time>,
    /// How many replacements in a row had failed before it.
    #[schemars(range(min = 0))]
    pub retry_count: i32,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: ControlPlaneLegacyStatus,
}

/// Status that only contract v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneLegacyStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: LegacyConditions,
    /// A provider's code for a failure that it cannot recover from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure_reason: Option<String>,
    /// A provider's description of that failure.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 10_240))]
    pub failure_message: Option<String>,
    /// How many Machines match the spec.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_replicas: Option<i32>,
    /// How many Machines have a Ready Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// How many Machines lack a Ready Node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unavailable_replicas: Option<i32>,
}

/// What a ClusterClass makes ControlPlanes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: ControlPlaneTemplateSpec,
}

/// Holds the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneTemplateSpec {
    pub template: ControlPlaneTemplateBody,
}

/// The ControlPlane to make.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneTemplateBody {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: ControlPlaneTemplateSettings,
}

/// A ControlPlane's spec, less the count, version and infrastructure, which come from the Cluster and its class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ControlPlaneTemplateSettings {
    #[serde(skip_serializing_if = "is_default")]
    pub machine_template: PartialMachineTemplate,
    #[serde(skip_serializing_if = "is_default")]
    pub bootstrap: InlineBootstrap,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: ControlPlaneRollout,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: ControlPlaneRemediation,
    #[serde(skip_serializing_if = "is_default")]
    pub machine_naming: MachineNaming,
}

/// What the Machines are made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct PartialMachineTemplate {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: PartialMachineSpec,
}

/// Settings for each Machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct PartialMachineSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub deletion: MachineDeletion,
    /// Taints for the Nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 64), transform = schema::list_map_keys(&["key", "effect"]))]
    pub taints: Vec<MachineTaint>,
}

/// RollingUpdate replaces one Machine at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ControlPlaneStrategyType {
    #[default]
    RollingUpdate,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl ControlPlaneStrategyType {
    pub fn as_str(&self) -> &str {
        match self {
            Self::RollingUpdate => "RollingUpdate",
            Self::Other(name) => name,
        }
    }
}

resource!(ControlPlane, group::CONTROL_PLANE, "v1alpha1", "controlplanes");
resource!(ControlPlaneTemplate, group::CONTROL_PLANE, "v1alpha1", "controlplanetemplates");

const DEFAULT_BOOTSTRAP_KIND: &str = "KubeadmConfig";

impl ControlPlane {
    /// Parses a `maxSurge` that is given as a string.
    ///
    /// Cluster API treats any string that is not a number as 0, and the ClusterClass of its own tests relies on that
    /// for the value `0"`. Capstan allows trailing characters only after a single zero, so `25%` does not mean 0.
    pub fn parse_max_surge(text: &str) -> Option<i64> {
        let is_zero = text.strip_prefix('0').is_some_and(|rest| !rest.contains(char::is_numeric));
        if is_zero { Some(0) } else { text.parse().ok() }
    }

    pub const EVEN_REPLICAS: &str = "an even number of etcd members adds risk and no tolerance: choose an odd number, or an external etcd";
    pub const TOO_FEW_TO_REMOVE_FIRST: &str =
        "a maxSurge of 0 removes a Machine before it adds one: have 3 replicas or more, or a maxSurge of 1";

    pub fn desired_replicas(&self) -> i32 {
        self.spec.replicas.unwrap_or(1)
    }
}

impl InlineBootstrap {
    /// A reference to the bootstrap object of this name.
    pub fn reference(&self, name: &str) -> ObjectRef {
        ObjectRef {
            api_group: self.api_group.as_deref().unwrap_or(group::BOOTSTRAP).to_owned(),
            kind: self.kind.as_deref().unwrap_or(DEFAULT_BOOTSTRAP_KIND).to_owned(),
            name: name.to_owned(),
        }
    }
}

/// The CEL rules for a change of `replicas`. A webhook on the scale subresource would see only the count, whereas these
/// rules see the whole object, in the same transaction. They apply only when the count changes, so an object that
/// already breaks them can still be edited.
fn scaling_rules() -> Value {
    let rule = |allowed: &str, message: &str| {
        let rule = format!("self.replicas == oldSelf.replicas || {allowed}");
        json!({"rule": rule, "message": message, "fieldPath": ".replicas"})
    };
    let keeps_etcd_odd = format!(
        "self.replicas % 2 == 1 || self.bootstrap.apiGroup != '{}' || self.bootstrap.kind != '{DEFAULT_BOOTSTRAP_KIND}' \
         || self.bootstrap.?spec.?clusterConfiguration.?etcd.?external.hasValue()",
        group::BOOTSTRAP
    );
    let can_roll = "self.replicas >= 3 \
        || !(self.?rollout.?strategy.?rollingUpdate.?maxSurge.orValue(1) in [dyn(0), dyn('0')])";
    json!([
        rule(&keeps_etcd_odd, ControlPlane::EVEN_REPLICAS),
        rule(can_roll, ControlPlane::TOO_FEW_TO_REMOVE_FIRST),
    ])
}

/// Declares `clusterConfiguration.etcd.external` in the free-form bootstrap spec, because [`scaling_rules`] reads it
/// and a CEL rule can read only the fields that the schema names.
fn declare_external_etcd(spec: &mut Schema) {
    let open_object = |description: &str| json!({"type": "object", "description": description, "additionalProperties": true});
    let mut etcd = open_object("Where the cluster's state is kept.");
    etcd["properties"]["external"] =
        open_object("An etcd that you run yourself. It allows an even number of replicas.");
    let mut configuration = open_object("For a KubeadmConfig, the control plane's settings.");
    configuration["properties"]["etcd"] = etcd;
    spec.insert("properties".to_owned(), json!({"clusterConfiguration": configuration}));
}

pub(super) fn crds() -> Vec<Value> {
    let control_plane = Crd::of::<ControlPlane>(provider::CONTROL_PLANE)
        .scalable()
        .cluster_column()
        .condition_column("Available", condition::AVAILABLE)
        .condition_column("Finished", condition::READY)
        .replica_columns()
        .paused_column()
        .column("Initialized", "boolean", ".status.initialization.controlPlaneInitialized")
        .age_column()
        .column("Version", "string", ".spec.version");
    let template = Crd::of::<ControlPlaneTemplate>(provider::CONTROL_PLANE).class_column().age_column();
    vec![control_plane.build(), template.build()]
}
