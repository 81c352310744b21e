//! A Cluster's `spec.topology`.
//!
//! The class is consulted only by a write that changes the topology. So no other write, such as the manager's to
//! references and finalizers, costs a read or depends on what has become of the class.

pub(super) mod fit;
mod replicas;
mod upgrade;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::contract::Template;
use capstan_api::names::annotation::{SKIP_CLASS_NAME_CHECK, SKIP_VERSION_CHECK, UPGRADE_CONCURRENCY};
use capstan_api::topology::Topology;
use capstan_api::{Key, ObjectRef, version};
use capstan_topology::variables;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster_class::compatibility;
use super::defaults::Defaults;
use super::facts::{Class, Facts, Needs, class_key};
use super::field::Field;
use super::findings::Findings;
use super::{machine, metadata, parts};

const TOPOLOGY: &str = "spec.topology";

/// What can be judged without the class.
pub(super) fn validate(cluster: &Field, found: &mut Findings) {
    let topology = cluster.at(TOPOLOGY);
    machine::validate_version(&topology.at("version"), found);
    parts::validate(&topology, "name", found);
    replicas::validate(cluster, found);
    for group in parts::WORKER_LISTS.iter().flat_map(|list| topology.at(list).items()) {
        metadata::validate_name(&group.at("name"), "worker group", found);
    }
    for group in topology.at("workers.machineDeployments").items() {
        if group.at("replicas").is_set() && fit::is_autoscaled(&group.at("metadata")) {
            let message = "would undo the autoscaler's work: remove it, or the autoscaler's annotations";
            found.forbidden(&group.at("replicas"), message);
        }
    }
    let concurrency = annotation(cluster, UPGRADE_CONCURRENCY);
    if concurrency.text().is_some_and(|text| !text.parse::<i64>().is_ok_and(|count| count > 0)) {
        found.invalid(&concurrency, "must be a whole number, 1 or more");
    }
}

pub(super) fn validate_addition(cluster: &Field, stored: &Field, found: &mut Findings) {
    let topology = cluster.at(TOPOLOGY);
    if topology.is_set()
        && !stored.at(TOPOLOGY).is_set()
        && !annotation(cluster, SKIP_CLASS_NAME_CHECK).is_set()
    {
        let remedy =
            format!("if its objects are labelled for it, set the annotation {SKIP_CLASS_NAME_CHECK}");
        found.forbidden(&topology, format!("cannot be added to an existing Cluster: {remedy}"));
    }
}

pub(super) fn needs_for_defaults(cluster: &Field, stored: &Field) -> Needs {
    Needs { classes: class_to_consult(cluster, stored).into_iter().collect(), ..Needs::default() }
}

pub(super) fn needs(cluster: &Field, stored: &Field) -> Needs {
    let Some(class) = class_to_consult(cluster, stored) else { return Needs::default() };
    let former = class_of(stored).filter(|former| *former != class);
    let reference = ObjectRef::deserialize(stored.at("spec.controlPlaneRef").value).ok();
    let reference = reference.filter(|_| upgrade::is_judged(cluster, stored));
    let needs_template =
        is_count_new(cluster, stored) && replicas::depends_on_template(&cluster.at(replicas::CONTROL_PLANE));
    Needs {
        control_plane_template_of: needs_template.then(|| class.clone()),
        classes: [class].into_iter().chain(former).collect(),
        control_plane: reference.map(|reference| (namespace(cluster).to_owned(), reference)),
        ..Needs::default()
    }
}

/// Faults are left to validation, which gives them together with all others.
pub(super) fn default_variables(cluster: &Field, stored: &Field, facts: &Facts, defaults: &mut Defaults) {
    let topology = cluster.at(TOPOLOGY);
    let class = class_to_consult(cluster, stored).and_then(|key| facts.classes.get(&key));
    // A paused class's defaults may be half edited. The topology controller stores them after the pause.
    let (Some(Class::Found(class)), Ok(given)) = (class, Topology::deserialize(topology.value)) else {
        return;
    };
    let (before, after) = (json!(given), json!(variables::with_defaults(class, &given)));
    let (before, after) = (Field::root(&before), Field::root(&after));
    for list in ["variables", "controlPlane.variables.overrides"] {
        if before.at(list).value != after.at(list).value {
            defaults.set(&topology.at(list), after.at(list).value.clone());
        }
    }
    for list in parts::WORKER_LISTS.into_iter().filter(|list| before.at(list).value != after.at(list).value) {
        // The rest of each group stays as it was written.
        let mut groups = topology.at(list).value.clone();
        for (group, resolved) in groups.as_array_mut().into_iter().flatten().zip(after.at(list).items()) {
            if let Some(overrides) = group.get_mut("variables").filter(|_| resolved.at("variables").is_set())
            {
                overrides.clone_from(resolved.at("variables").value);
            }
        }
        defaults.set(&topology.at(list), groups);
    }
}

pub(super) fn validate_with_class(cluster: &Field, stored: &Field, facts: &Facts, found: &mut Findings) {
    let Some(key) = class_to_consult(cluster, stored) else { return };
    let reference = cluster.at(TOPOLOGY).at("classRef");
    let class = facts.class(&key);
    let is_rebased = stored.is_set() && class_of(stored).as_ref() != Some(&key);
    match class {
        Ok(class) => {
            if let Some(field) = class.extension_field() {
                let message = format!(
                    "ClusterClass {key} needs a Runtime Extension for {field}, so Capstan cannot use it"
                );
                found.warn(&reference, message);
            }
            let mut faults = faults_under(class, cluster, stored);
            if !faults.is_empty() && stored.is_set() && !is_rebased {
                faults.forgive(&faults_under(class, stored, stored));
            }
            found.append(faults);
            if is_count_new(cluster, stored) {
                let template = facts.control_plane_template.as_ref();
                replicas::validate_control_plane(
                    &cluster.at(replicas::CONTROL_PLANE),
                    class,
                    template,
                    found,
                );
            }
            if is_rebased {
                validate_rebase(&reference, class, stored, facts, found);
            }
        }
        Err(problem) if is_rebased && is_built(stored) => {
            let message = format!(
                "ClusterClass {key} {problem}, so it is not known to suit this Cluster: correct that first"
            );
            found.forbidden(&reference, message);
        }
        Err(problem) => {
            found.warn(
                &reference,
                format!("ClusterClass {key} {problem}, so the topology is not checked against it"),
            );
        }
    }
    upgrade::validate(cluster, stored, class.ok(), facts, found);
}

fn faults_under(class: &ClusterClassSpec, cluster: &Field, stored: &Field) -> Findings {
    let (topology, mut found) = (cluster.at(TOPOLOGY), Findings::default());
    if !annotation(cluster, SKIP_VERSION_CHECK).is_set() {
        fit::validate_version(&topology, class, &mut found);
    }
    fit::validate_parts(&topology, class, &mut found);
    match Topology::deserialize(topology.value) {
        // The extension may define more variables.
        Ok(_) if class.extension_field().is_some() => {}
        Ok(given) => {
            let previous = Topology::deserialize(stored.at(TOPOLOGY).value).ok();
            found.adopt(variables::judge(class, &given, previous.as_ref()).1);
        }
        Err(_) => {
            found.forbidden(&topology, "holds a number or a time that is out of range: use a smaller one")
        }
    }
    found
}

/// The Cluster's objects cannot change their kinds.
fn validate_rebase(
    reference: &Field,
    class: &ClusterClassSpec,
    stored: &Field,
    facts: &Facts,
    found: &mut Findings,
) {
    if let Some(former) = class_of(stored).and_then(|key| facts.class(&key).ok()) {
        let (spec, former) = (json!({"spec": class}), json!(former));
        for (field, problem) in compatibility::breaches(&Field::root(&spec).at("spec"), &Field::root(&former))
        {
            found.forbidden(
                reference,
                format!("the new class does not suit this Cluster: its {} {problem}", field.path()),
            );
        }
        return;
    }
    for (path, template) in [
        ("spec.infrastructureRef", &class.infrastructure.template_ref),
        ("spec.controlPlaneRef", &class.control_plane.template_ref),
    ] {
        let made = (compatibility::group(&template.api_version), Template::instance_kind(&template.kind));
        let present = stored.at(path).at("apiGroup").text().zip(stored.at(path).at("kind").text());
        if present.is_some_and(|present| present != made) {
            let (group, kind) = made;
            found.forbidden(
                reference,
                format!("the new class does not suit this Cluster: {path} is no {kind}.{group}"),
            );
        }
    }
}

/// Whether the control plane's count is yet to be judged against this class.
fn is_count_new(cluster: &Field, stored: &Field) -> bool {
    cluster.at(replicas::CONTROL_PLANE).value != stored.at(replicas::CONTROL_PLANE).value
        || class_of(cluster) != class_of(stored)
}

fn is_built(cluster: &Field) -> bool {
    cluster.at("spec.infrastructureRef").is_set() || cluster.at("spec.controlPlaneRef").is_set()
}

fn annotation<'a>(cluster: &Field<'a>, key: &'a str) -> Field<'a> {
    cluster.at("metadata.annotations").key(key)
}

fn namespace<'a>(cluster: &Field<'a>) -> &'a str {
    cluster.at("metadata.namespace").text().unwrap_or_default()
}

fn class_of(cluster: &Field) -> Option<Key> {
    class_key(namespace(cluster), cluster.at(TOPOLOGY).value)
}

/// `None` unless the write changes the topology. Gaining its `v` is no change to a version.
fn class_to_consult(cluster: &Field, stored: &Field) -> Option<Key> {
    let (topology, before) = (cluster.at(TOPOLOGY), stored.at(TOPOLOGY));
    let spelled = |value: &Value| value.as_str().and_then(version::normalized);
    let differs = |name| {
        let (now, then) = (topology.child(name).value, before.child(name).value);
        now != then && (name != "version" || spelled(now) != spelled(then))
    };
    class_of(cluster).filter(|_| topology.names().chain(before.names()).any(differs))
}
