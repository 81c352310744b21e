//! KubeadmControlPlane and its template. They differ from ControlPlane in having `kubeadmConfigSpec` for `bootstrap`.

use serde_json::{Value, json};

use super::bootstrap::KubeadmConfigSpec;
use super::names::{condition, group, provider};
use super::schema::{Crd, object};
use super::{
    ControlPlane, ControlPlaneMachineTemplate, ControlPlaneRemediation, ControlPlaneRollout,
    ControlPlaneSpec, ControlPlaneStatus, InlineBootstrap, MachineNaming, ObjectMeta, PartialMachineTemplate,
    TemplateMeta,
};
use crate::resource;

object! {
    /// A control plane that kubeadm sets up on Machines.
    pub struct KubeadmControlPlane {
        metadata: ObjectMeta,
        required spec: KubeadmControlPlaneSpec,
        status: ControlPlaneStatus [lacking("certificatesExpiry")],
    }

    /// The control plane as it should be.
    pub struct KubeadmControlPlaneSpec {
        /// How many Machines there should be. With etcd on these Machines, choose an odd number.
        replicas: Option<i32>,
        /// The Kubernetes version to run, such as v1.34.3.
        required version: String [len(1, 256)],
        required machine_template: ControlPlaneMachineTemplate [
            within("spec", |spec| spec.within("readinessGates", |gates| gates.max_items(32))),
        ],
        ..settings: KubeadmControlPlaneSettings,
    }

    /// What a control plane and its template have in common.
    pub struct KubeadmControlPlaneSettings {
        kubeadm_config_spec: KubeadmConfigSpec,
        rollout: ControlPlaneRollout,
        remediation: ControlPlaneRemediation,
        machine_naming: MachineNaming,
    }

    /// What a ClusterClass makes KubeadmControlPlanes from.
    pub struct KubeadmControlPlaneTemplate {
        metadata: ObjectMeta,
        spec: KubeadmControlPlaneTemplateSpec,
    }

    /// Holds the template.
    pub struct KubeadmControlPlaneTemplateSpec {
        required template: KubeadmControlPlaneTemplateBody,
    }

    /// The KubeadmControlPlane to make.
    pub struct KubeadmControlPlaneTemplateBody [non_empty] {
        metadata: TemplateMeta,
        spec: PartialKubeadmControlPlaneSpec,
    }

    /// A spec without the count, version and infrastructure, which come from the Cluster and its class.
    pub struct PartialKubeadmControlPlaneSpec [non_empty] {
        machine_template: PartialMachineTemplate,
        ..settings: KubeadmControlPlaneSettings,
    }
}

resource!(KubeadmControlPlane, group::CONTROL_PLANE, "v1beta2", "kubeadmcontrolplanes");
resource!(KubeadmControlPlaneTemplate, group::CONTROL_PLANE, "v1beta2", "kubeadmcontrolplanetemplates");

/// The form that the planner works on. It is never stored.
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
