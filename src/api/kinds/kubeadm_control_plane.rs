//! KubeadmControlPlane and its template. They differ from ControlPlane in having `kubeadmConfigSpec` for `bootstrap`.

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bootstrap::KubeadmConfigSpec;
use crate::crd::Crd;
use crate::names::{condition, group, provider};
use crate::schema::{self, is_default};
use crate::{
    ControlPlane, ControlPlaneMachineTemplate, ControlPlaneRemediation, ControlPlaneRollout,
    ControlPlaneSpec, ControlPlaneStatus, InlineBootstrap, MachineNaming, ObjectMeta, PartialMachineTemplate,
    TemplateMeta, resource,
};

/// A control plane that kubeadm sets up on Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmControlPlane {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: KubeadmControlPlaneSpec,
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(transform = without_certificates_expiry)]
    pub status: ControlPlaneStatus,
}

/// The control plane as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmControlPlaneSpec {
    /// How many Machines there should be. With etcd on these Machines, choose an odd number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The Kubernetes version to run, such as v1.34.3.
    #[schemars(length(min = 1, max = 256))]
    pub version: String,
    #[schemars(transform = allow_32_readiness_gates)]
    pub machine_template: ControlPlaneMachineTemplate,
    #[serde(flatten)]
    pub settings: KubeadmControlPlaneSettings,
}

/// What a control plane and its template have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmControlPlaneSettings {
    #[serde(skip_serializing_if = "is_default")]
    pub kubeadm_config_spec: KubeadmConfigSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub rollout: ControlPlaneRollout,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: ControlPlaneRemediation,
    #[serde(skip_serializing_if = "is_default")]
    pub machine_naming: MachineNaming,
}

/// What a ClusterClass makes KubeadmControlPlanes from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmControlPlaneTemplate {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: KubeadmControlPlaneTemplateSpec,
}

/// Holds the template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeadmControlPlaneTemplateSpec {
    pub template: KubeadmControlPlaneTemplateBody,
}

/// The KubeadmControlPlane to make.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct KubeadmControlPlaneTemplateBody {
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: TemplateMeta,
    #[serde(skip_serializing_if = "is_default")]
    pub spec: PartialKubeadmControlPlaneSpec,
}

/// A spec without the count, version and infrastructure, which come from the Cluster and its class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct PartialKubeadmControlPlaneSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub machine_template: PartialMachineTemplate,
    #[serde(flatten)]
    pub settings: KubeadmControlPlaneSettings,
}

resource!(KubeadmControlPlane, group::CONTROL_PLANE, "v1beta2", "kubeadmcontrolplanes");
resource!(KubeadmControlPlaneTemplate, group::CONTROL_PLANE, "v1beta2", "kubeadmcontrolplanetemplates");

/// The planner works on a ControlPlane for both kinds. The converted object is never stored.
impl From<&KubeadmControlPlane> for ControlPlane {
    fn from(given: &KubeadmControlPlane) -> Self {
        let KubeadmControlPlane { metadata, spec, status } = given.clone();
        let KubeadmControlPlaneSpec { replicas, version, machine_template, settings } = spec;
        let KubeadmControlPlaneSettings { kubeadm_config_spec, rollout, remediation, machine_naming } =
            settings;
        let inline = json!(kubeadm_config_spec).as_object().cloned().unwrap_or_default();
        let bootstrap = InlineBootstrap { spec: inline, ..InlineBootstrap::default() };
        let spec = ControlPlaneSpec {
            replicas,
            version,
            machine_template,
            bootstrap,
            rollout,
            remediation,
            machine_naming,
        };
        Self { metadata, spec, status }
    }
}

/// The two control-plane kinds share their status type, but Cluster API's schema lacks `certificatesExpiry`.
fn without_certificates_expiry(status: &mut Schema) {
    if let Some(Value::Object(fields)) = status.get_mut("properties") {
        fields.remove("certificatesExpiry");
    }
}

/// Cluster API's schema allows more gates than that of Capstan's ControlPlane does.
fn allow_32_readiness_gates(template: &mut Schema) {
    if let Some(limit) = template.pointer_mut("/properties/spec/properties/readinessGates/maxItems") {
        *limit = 32.into();
    }
}

pub(super) fn crds() -> Vec<Value> {
    let control_plane = Crd::of::<KubeadmControlPlane>(provider::KUBEADM_CONTROL_PLANE)
        .short_name("kcp")
        .scalable()
        .cluster_column()
        .condition_column("Available", condition::AVAILABLE)
        .replica_columns()
        .paused_column()
        .column("Initialized", "boolean", ".status.initialization.controlPlaneInitialized")
        .age_column()
        .column("Version", "string", ".spec.version");
    let template =
        Crd::of::<KubeadmControlPlaneTemplate>(provider::KUBEADM_CONTROL_PLANE).class_column().age_column();
    vec![control_plane.build(), template.build()]
}
