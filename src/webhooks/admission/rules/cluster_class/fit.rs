//! Checks that a ClusterClass provides what a topology uses. It runs when either of them changes.

use capstan_api::cluster_class::{ClusterClassSpec, DeploymentClass};
use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};
use capstan_api::version;

use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;
use crate::admission::rules::topology_settings::defines_health_check;

const AUTOSCALER: [&str; 2] = [AUTOSCALER_MIN_SIZE, AUTOSCALER_MAX_SIZE];

pub(in crate::admission::rules) fn is_autoscaled(metadata: &Field) -> bool {
    AUTOSCALER.iter().any(|key| metadata.at("annotations").key(key).is_set())
}

pub(in crate::admission::rules) fn validate_version(
    topology: &Field,
    class: &ClusterClassSpec,
    findings: &mut Findings,
) {
    let field = topology.at("version");
    let Some(desired) = field.text().and_then(version::parse) else { return };
    let mut listed = class.kubernetes_versions.iter().map(|text| version::parse(text));
    if !class.kubernetes_versions.is_empty() && !listed.any(|version| version.as_ref() == Some(&desired)) {
        // This is `forbidden`, so that a stored version without its `v` has the same fault after defaulting adds the
        // `v`.
        findings.forbidden(&field, format!("v{desired} is not among the class's kubernetesVersions"));
    }
}

pub(in crate::admission::rules) fn validate_settings(
    topology: &Field,
    class: &ClusterClassSpec,
    findings: &mut Findings,
) {
    let control_plane = topology.at("controlPlane");
    if defines_health_check(&control_plane) && class.control_plane.machine_infrastructure.is_none() {
        let message = "has no Machines to check, as the class's control plane has no machineInfrastructure";
        findings.forbidden(&control_plane.at("healthCheck"), message);
    }
    validate_enabled_check(&control_plane, class.control_plane.health_check != Default::default(), findings);
    for group in topology.at("workers.machineDeployments").items() {
        match class
            .workers
            .machine_deployments
            .iter()
            .find(|it| group.at("class").value == it.worker.class.as_str())
        {
            Some(class) => validate_deployment(&group, class, findings),
            None => refuse_class(&group, "machineDeployments", findings),
        }
    }
    for group in topology.at("workers.machinePools").items() {
        if !class.workers.machine_pools.iter().any(|it| group.at("class").value == it.worker.class.as_str()) {
            refuse_class(&group, "machinePools", findings);
        }
    }
}

fn refuse_class(group: &Field, list: &str, findings: &mut Findings) {
    let name = quoted(group.at("class").text().unwrap_or_default());
    findings.invalid(&group.at("class"), format!("{name} is not among the class's workers.{list}"));
}

fn validate_deployment(group: &Field, class: &DeploymentClass, findings: &mut Findings) {
    validate_enabled_check(group, class.health_check != Default::default(), findings);
    let annotations = &class.worker.part.metadata.annotations;
    if group.at("replicas").is_set() && AUTOSCALER.iter().any(|key| annotations.contains_key(*key)) {
        findings.forbidden(
            &group.at("replicas"),
            "cannot be set while the worker class has the autoscaler's annotations",
        );
    }
}

fn validate_enabled_check(settings: &Field, class_defines_one: bool, findings: &mut Findings) {
    let enabled = settings.at("healthCheck.enabled");
    if enabled.value == true && !class_defines_one && !defines_health_check(settings) {
        findings
            .forbidden(&enabled, "is true, but neither the Cluster nor the class defines the health check");
    }
}
