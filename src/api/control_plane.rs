//! ControlPlane and its template. Fields are named as KubeadmControlPlane's are.

use serde_json::{Map, Value, json};

use super::conditions::{Conditions, LegacyConditions};
use super::names::{condition, group, provider};
use super::schema::{Crd, HasSchema, Schema, choice, object};
use super::{
    Gate, IntOrString, MachineDeletion, MachineTaint, ObjectMeta, ObjectRef, TemplateMeta, Time, VersionCount,
};
use crate::resource;

object! {
    /// A control plane that runs on Machines, with any bootstrap provider.
    pub struct ControlPlane {
        metadata: ObjectMeta,
        required spec: ControlPlaneSpec,
        status: ControlPlaneStatus,
    }

    /// The control plane as it should be.
    pub struct ControlPlaneSpec [with("x-kubernetes-validations", scaling_rules())] {
        /// How many Machines there should be. With etcd on these Machines, choose an odd number.
        replicas: Option<i32> [min(1), defaults_to(1)],
        /// The Kubernetes version to run, such as v1.34.3.
        required version: String [
            len(1, 256),
            rule(
                r"self.matches(r'^v(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}(-[0-9A-Za-z.-]+)?(\+[0-9A-Za-z.-]+)?$')",
                "must be a semantic version that starts with v, such as v1.34.3",
            ),
        ],
        required machine_template: ControlPlaneMachineTemplate,
        bootstrap: InlineBootstrap [defaults_to(json!({}))],
        rollout: ControlPlaneRollout,
        remediation: ControlPlaneRemediation,
        machine_naming: MachineNaming,
    }

    /// What the Machines are made from.
    pub struct ControlPlaneMachineTemplate {
        metadata: TemplateMeta,
        required spec: ControlPlaneMachineSpec,
    }

    /// Settings for each Machine.
    pub struct ControlPlaneMachineSpec {
        /// The template that each Machine's infrastructure object is made from.
        required infrastructure_ref: ObjectRef,
        /// Further conditions of each Machine that count towards Ready. The control plane adds its own.
        readiness_gates: Vec<Gate> [items(1, 27), keyed(&["conditionType"])],
        deletion: MachineDeletion,
        /// Taints for the Nodes.
        taints: Vec<MachineTaint> [items(1, 64), keyed(&["key", "effect"])],
    }

    /// What each Machine's bootstrap object is made from.
    pub struct InlineBootstrap {
        /// The API group of the bootstrap object.
        api_group: Option<String> [dns_subdomain, defaults_to(group::BOOTSTRAP)],
        /// The kind of the bootstrap object.
        kind: Option<String> [kind_name, defaults_to(DEFAULT_BOOTSTRAP_KIND)],
        /// The spec of the bootstrap object, as its kind defines it.
        spec: Map<String, Value> [optional("clusterConfiguration", way_to_external_etcd())],
    }

    /// When and how Machines are replaced.
    pub struct ControlPlaneRollout [non_empty] {
        before: RolloutBefore,
        /// Once this time has passed, Machines older than it are replaced.
        after: Option<Time>,
        strategy: Option<ControlPlaneStrategy>,
    }

    /// Replaces Machines ahead of a deadline.
    pub struct RolloutBefore [non_empty] {
        /// Replaces a Machine whose certificates expire within this many days.
        certificates_expiry_days: Option<i32> [min(7)],
    }

    /// How old Machines give way to new ones.
    pub struct ControlPlaneStrategy [non_empty] {
        required r#type: ControlPlaneStrategyType,
        rolling_update: ControlPlaneRollingUpdate,
    }

    /// The pace of a rolling update.
    pub struct ControlPlaneRollingUpdate [non_empty] {
        /// 1, the default, adds a Machine before removing one. 0 removes first.
        max_surge: Option<IntOrString>,
    }

    /// Limits on replacing unhealthy Machines.
    pub struct ControlPlaneRemediation [non_empty] {
        /// How many times a replacement that fails in turn is replaced. Unset means no limit.
        max_retry: Option<i32>,
        /// How long to wait before such a retry.
        retry_period_seconds: Option<i32> [min(0)],
        /// How long a replacement must last for its failure to count as new. The default is an hour.
        min_healthy_period_seconds: Option<i32> [min(0)],
    }

    /// How Machines are named.
    pub struct MachineNaming [non_empty] {
        /// A Go template for the name. It must use `.random`.
        template: Option<String> [len(1, 256)],
    }

    /// The control plane as it was last seen.
    pub struct ControlPlaneStatus [non_empty] {
        conditions: Conditions,
        initialization: ControlPlaneInitialization,
        /// The label selector of the Machines, as text.
        selector: Option<String> [len(1, 4096)],
        /// How many Machines there are.
        replicas: Option<i32>,
        /// How many Machines are Ready.
        ready_replicas: Option<i32>,
        /// How many Machines are Available.
        available_replicas: Option<i32>,
        /// How many Machines match the spec.
        up_to_date_replicas: Option<i32>,
        /// The lowest Kubernetes version in use.
        version: Option<String> [len(1, 256)],
        /// The Kubernetes versions in use.
        versions: Vec<VersionCount> [items(1, 100), keyed(&["version"])],
        /// The generation that this status describes.
        observed_generation: Option<i64> [min(1)],
        last_remediation: Option<LastRemediation>,
        certificates_expiry: CertificateExpiries,
        deprecated: ControlPlaneDeprecated,
    }

    /// Milestones of the control plane's creation. Once true, each stays true.
    pub struct ControlPlaneInitialization [non_empty] {
        /// The API server has begun to take requests.
        control_plane_initialized: Option<bool>,
    }

    /// When certificates run out.
    pub struct CertificateExpiries [non_empty] {
        /// The first of the certificate authorities.
        authorities: Option<Time>,
        /// The client certificate in the kubeconfig Secret.
        kubeconfig: Option<Time>,
        /// The first of the Machines' certificates.
        machines: Option<Time>,
    }

    /// The latest replacement of an unhealthy Machine.
    pub struct LastRemediation {
        /// The Machine that was replaced.
        required machine: String [len(1, 253)],
        /// When that happened.
        required time: Option<Time>,
        /// How many replacements in a row had failed before it.
        required retry_count: i32 [min(0)],
    }

    /// Status that is kept for clients of older API versions.
    pub struct ControlPlaneDeprecated {
        v1beta1: ControlPlaneLegacyStatus,
    }

    /// Status that only contract v1beta1 has.
    pub struct ControlPlaneLegacyStatus {
        conditions: LegacyConditions,
        /// A provider's code for a failure that it cannot recover from.
        failure_reason: Option<String>,
        /// A provider's account of that failure.
        failure_message: Option<String> [len(1, 10_240)],
        /// How many Machines match the spec.
        updated_replicas: Option<i32>,
        /// How many Machines have a Ready Node.
        ready_replicas: Option<i32>,
        /// How many Machines lack a Ready Node.
        unavailable_replicas: Option<i32>,
    }

    /// What a ClusterClass makes ControlPlanes from.
    pub struct ControlPlaneTemplate {
        metadata: ObjectMeta,
        required spec: ControlPlaneTemplateSpec,
    }

    /// Holds the template.
    pub struct ControlPlaneTemplateSpec {
        required template: ControlPlaneTemplateBody,
    }

    /// The ControlPlane to make.
    pub struct ControlPlaneTemplateBody {
        metadata: TemplateMeta,
        spec: ControlPlaneTemplateSettings,
    }

    /// A ControlPlane's spec, less the count, version and infrastructure, which come from the Cluster and its class.
    pub struct ControlPlaneTemplateSettings {
        machine_template: PartialMachineTemplate,
        bootstrap: InlineBootstrap,
        rollout: ControlPlaneRollout,
        remediation: ControlPlaneRemediation,
        machine_naming: MachineNaming,
    }

    /// What the Machines are made from.
    pub struct PartialMachineTemplate [non_empty] {
        metadata: TemplateMeta,
        spec: PartialMachineSpec,
    }

    /// Settings for each Machine.
    pub struct PartialMachineSpec [non_empty] {
        deletion: MachineDeletion,
        /// Taints for the Nodes.
        taints: Vec<MachineTaint> [items(1, 64), keyed(&["key", "effect"])],
    }
}

choice! {
    /// RollingUpdate replaces one Machine at a time.
    pub enum ControlPlaneStrategyType { RollingUpdate }
}

resource!(ControlPlane, group::CONTROL_PLANE, "v1alpha1", "controlplanes");
resource!(ControlPlaneTemplate, group::CONTROL_PLANE, "v1alpha1", "controlplanetemplates");

const DEFAULT_BOOTSTRAP_KIND: &str = "KubeadmConfig";

impl ControlPlane {
    /// Reads a `maxSurge` that is given as text. Cluster API takes whatever is not a number for 0, and its own test class
    /// counts on that for `0"`. Here only a lone zero may have other characters after it: `25%` does not mean 0.
    pub fn surge_in(text: &str) -> Option<i64> {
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

/// A webhook on the scale subresource would see only the count. These rules see the whole object, in the same
/// transaction. They judge only a change of count, so an object that breaks them stays editable.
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

/// A CEL rule can read only the fields that the schema names.
fn way_to_external_etcd() -> Schema {
    let open = |description| Map::<String, Value>::schema().describe(&[description]);
    let external = open("An etcd that you run yourself. It allows an even number of replicas.");
    let etcd = open("Where the cluster's state is kept.").optional("external", external);
    open("For a KubeadmConfig, the control plane's settings.").optional("etcd", etcd)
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
