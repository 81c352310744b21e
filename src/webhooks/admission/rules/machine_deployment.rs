//! Defaults and validates a MachineDeployment and a MachineSet.

use capstan_api::MachineDeploymentSpec;
use capstan_api::names::annotation::SKIP_PREFLIGHT_CHECKS;
use capstan_api::names::label;
use capstan_api::topology::DeploymentStrategyType;
use capstan_topology::machine_names;
use serde::Deserialize;
use serde_json::json;

use super::{machine, replicas};
use crate::admission::defaults::Defaults;
use crate::admission::field::{Field, clipped, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

const CHECKS: [&str; 5] =
    ["All", "ControlPlaneIsStable", "ControlPlaneVersionSkew", "KubeadmVersionSkew", "KubernetesVersionSkew"];

pub(super) fn default_set(set: &Field, stored: &Field, defaults: &mut Defaults) {
    default_common(set, stored, label::SET_NAME, defaults);
}

pub(super) fn default_deployment(deployment: &Field, stored: &Field, defaults: &mut Defaults) {
    let spec = deployment.at("spec");
    if !spec.is_set() {
        return;
    }
    default_common(deployment, stored, label::DEPLOYMENT_NAME, defaults);
    // On its own, this label would select all of the cluster's Machines.
    let can_narrow = has_selector(deployment) || name(deployment).is_some();
    if let Some(cluster) = machine::cluster_label(deployment).filter(|_| can_narrow) {
        select(deployment, label::CLUSTER_NAME, cluster, defaults);
    }
    let (strategy, rolling) = (spec.at("rollout.strategy"), DeploymentStrategyType::RollingUpdate);
    if !strategy.at("type").is_set() || strategy.at("type").value == rolling.as_str() {
        defaults.set(&strategy.at("type"), rolling.as_str());
        for (path, count) in [("rollingUpdate.maxSurge", 1), ("rollingUpdate.maxUnavailable", 0)] {
            if !strategy.at(path).is_set() {
                defaults.set(&strategy.at(path), count);
            }
        }
    }
}

/// Unlike a MachinePool's template, this template gets no default deletion timeout. Cluster API sets none either, and
/// each Machine gets its own default.
fn default_common(group: &Field, stored: &Field, name_label: &str, defaults: &mut Defaults) {
    machine::default_cluster_label(group, defaults);
    defaults.prefix_version(&group.at("spec.template.spec.version"));
    let running = stored.at("status.replicas").integer().filter(|count| *count > 0);
    replicas::default(group, stored.at("spec.replicas").integer().or(running), defaults);
    if let Some(name) = name(group).filter(|_| group.at("spec").is_set() && !has_selector(group)) {
        select(group, name_label, &label::value_for(name), defaults);
    }
}

/// The object's name. An object with `generateName` has no name yet when it is defaulted.
fn name<'a>(group: &Field<'a>) -> Option<&'a str> {
    group.at("metadata.name").text().filter(|name| !name.is_empty())
}

fn has_selector(group: &Field) -> bool {
    let selector = group.at("spec.selector");
    selector.at("matchLabels").names().next().is_some()
        || selector.at("matchExpressions").items().next().is_some()
}

/// Adds a label to both the selector and the Machine template.
fn select(group: &Field, key: &str, value: &str, defaults: &mut Defaults) {
    for labels in ["spec.selector.matchLabels", "spec.template.metadata.labels"] {
        defaults.set(&group.at(labels).key(key), value);
    }
}

pub(super) fn validate_deployment(deployment: &Field, findings: &mut Findings) {
    metadata::validate_name(&deployment.at("metadata.name"), "MachineDeployment", findings);
    validate_set(deployment, findings);
    validate_together(deployment, &["spec.rollout"], findings);
    validate_together(deployment, &["spec.remediation"], findings);
}

pub(super) fn validate_set(group: &Field, findings: &mut Findings) {
    metadata::validate_cluster_name(&group.at("spec.clusterName"), findings);
    validate_together(group, &["spec.clusterName", "spec.template.spec.clusterName"], findings);
    validate_count(group, findings);
    replicas::validate(group, findings);
    if !has_selector(group) {
        let message = "has no default without metadata.name: give the object a name, or a selector";
        findings.required(&group.at("spec.selector"), message);
    }
    metadata::validate_selector(&group.at("spec.selector"), findings);
    validate_together(group, &["spec.selector", "spec.template.metadata.labels"], findings);
    machine::validate_worker_template(&group.at("spec.template"), findings);
    machine::validate_naming(&group.at("spec"), &machine_names::MACHINE_SET, findings);
    validate_skipped_checks(&group.at("metadata.annotations").key(SKIP_PREFLIGHT_CHECKS), findings);
}

/// Also validates a Scale, which has `spec.replicas` too.
pub(super) fn validate_count(object: &Field, findings: &mut Findings) {
    validate_together(object, &["spec.replicas"], findings);
}

/// Checks these fields with `MachineDeploymentSpec::problem`, which the controllers use too. That returns only the
/// first problem, so it is given a spec with no other fields. A stored fault elsewhere then cannot hide a new one.
fn validate_together(object: &Field, paths: &[&'static str], findings: &mut Findings) {
    let mut partial = Defaults::new(&Field::root(&json!({"spec": {}})));
    for field in paths.iter().map(|path| object.at(path)).filter(Field::is_set) {
        partial.put(&field.path_names(), field.value.clone());
    }
    let (path, problem) = match MachineDeploymentSpec::deserialize(&partial.into_object()["spec"]) {
        Ok(spec) => match spec.problem() {
            Some(problem) => problem,
            None => return,
        },
        // The schema puts no bounds on times, or on a number that may also be a percentage.
        Err(_) => (paths[0], "holds a number or a time that is out of range: use a smaller one".to_owned()),
    };
    match path {
        // With `forbidden`, an object that is stored with this fault can still change its other labels.
        "spec.template.metadata.labels" => findings.forbidden(&object.at(path), clipped(&problem)),
        _ => findings.invalid(&object.at(path), clipped(&problem)),
    }
}

fn validate_skipped_checks(annotation: &Field, findings: &mut Findings) {
    let names =
        annotation.text().filter(|list| !list.is_empty()).into_iter().flat_map(|list| list.split(','));
    if let Some(unknown) = names.map(str::trim).find(|name| !CHECKS.contains(name)) {
        let message = format!("{} is not a check: list any of {}", quoted(unknown), CHECKS.join(", "));
        findings.invalid(annotation, message);
    }
}
