//! Validates the replica counts in a topology, by the rules for the objects that will be built from it.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::names::group;
use capstan_api::{
    ControlPlane, ControlPlaneTemplate, KubeadmControlPlaneTemplate, MachineDeploymentSpec, Resource,
};
use serde_json::{Value, json};

use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::rules::control_plane::{self, ControlPlaneSpec};

pub(super) const CONTROL_PLANE: &str = "spec.topology.controlPlane.replicas";

/// The checks that do not need the class.
pub(super) fn validate(cluster: &Field, findings: &mut Findings) {
    let pools = cluster.at("spec.topology.workers.machinePools").items().map(|pool| pool.at("replicas"));
    for replicas in pools.chain([cluster.at(CONTROL_PLANE)]) {
        if replicas.integer().is_some_and(|count| count < 0) {
            findings.invalid(&replicas, "must not be negative");
        }
    }
    for deployment in cluster.at("spec.topology.workers.machineDeployments").items() {
        let replicas = deployment.at("replicas");
        let spec = serde_json::from_value::<MachineDeploymentSpec>(json!({"replicas": replicas.value}));
        if let Some((_, problem)) = spec.ok().and_then(|spec| spec.problem()) {
            findings.invalid(&replicas, problem);
        }
    }
}

/// Whether the control plane's template must be read. An odd count of 3 or more suits any control plane.
pub(super) fn depends_on_template(replicas: &Field) -> bool {
    replicas.integer().is_some_and(|count| count == 1 || (count > 0 && count % 2 == 0))
}

/// `template` is the class's control plane template, if it exists and is of one of Capstan's kinds.
pub(super) fn validate_control_plane(
    replicas: &Field,
    class: &ClusterClassSpec,
    template: Option<&Value>,
    findings: &mut Findings,
) {
    let reference = &class.control_plane.template_ref;
    let is_own = reference.group() == group::CONTROL_PLANE
        && [ControlPlaneTemplate::KIND, KubeadmControlPlaneTemplate::KIND]
            .iter()
            .any(|it| it.name == reference.kind);
    let Some(count) = replicas.integer() else { return };
    if count == 0 && is_own {
        return findings.invalid(replicas, control_plane::NO_REPLICAS);
    }
    if !depends_on_template(replicas) {
        return;
    }
    let template = template.map(|template| ControlPlaneSpec::of(&Field::root(template)));
    let has_external_etcd = template.as_ref().is_some_and(control_plane::has_external_etcd);
    if count % 2 == 0 && class.control_plane.machine_infrastructure.is_some() && !has_external_etcd {
        if template.as_ref().is_some_and(control_plane::is_kubeadm) && !may_patch(class, "external") {
            findings.invalid(replicas, ControlPlane::EVEN_REPLICAS);
        } else {
            findings.warn(replicas, control_plane::MAYBE_EVEN_MEMBERS);
        }
    }
    let removes_first = template.is_some_and(|spec| control_plane::max_surge(&spec).1 == Some(0));
    if count < 3 && removes_first {
        let message = "must be 3 or more, as the class's control plane has maxSurge 0";
        if may_patch(class, "maxSurge") {
            findings.warn(replicas, message);
        } else {
            findings.invalid(replicas, message);
        }
    }
}

/// Whether a patch of the control plane's template might set a field of this name. A patch might if it names the field
/// in its path or its value, or if it sets one of the field's parents from a variable or a Go template.
fn may_patch(class: &ClusterClassSpec, field: &str) -> bool {
    const PARENTS: [&str; 8] = [
        "spec",
        "bootstrap",
        "kubeadmConfigSpec",
        "clusterConfiguration",
        "etcd",
        "rollout",
        "strategy",
        "rollingUpdate",
    ];
    let patches = json!(class.patches);
    let definitions = Field::root(&patches).items().flat_map(|patch| patch.at("definitions").items());
    let mut steps = definitions
        .filter(|it| it.at("selector.kind").value == class.control_plane.template_ref.kind.as_str())
        .flat_map(|it| it.at("jsonPatches").items());
    steps.any(|step| {
        let mut names = step.at("path").text().unwrap_or_default().rsplit('/');
        names.clone().any(|name| name == field || name == "rolloutStrategy")
            || (names.next().is_some_and(|last| PARENTS.contains(&last))
                && (step.at("valueFrom").is_set() || step.at("value").value.to_string().contains(field)))
    })
}
