//! Defaults and validates a Cluster's `spec.topology`.
//!
//! The ClusterClass is read only for a write that changes the topology. Other writes, such as the manager's to
//! references and finalizers, therefore cost no read and succeed whatever has happened to the class.

mod replicas;
mod upgrade;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::contract::Template;
use capstan_api::names::annotation::{SKIP_CLASS_NAME_CHECK, SKIP_VERSION_CHECK, UPGRADE_CONCURRENCY};
use capstan_api::names::condition::ROLLOUT_WAITING;
use capstan_api::topology::Topology;
use capstan_api::{Key, ObjectRef, version};
use capstan_topology::variables;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster_class::{compatibility, fit};
use super::{machine, topology_settings};
use crate::admission::defaults::Defaults;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::metadata;
use crate::admission::related::{ClassLookup, ObjectsToRead, RelatedObjects, class_key};

const TOPOLOGY: &str = "spec.topology";

/// The checks that do not need the class.
pub(super) fn validate(cluster: &Field, findings: &mut Findings) {
    let topology = cluster.at(TOPOLOGY);
    machine::validate_version(&topology.at("version"), findings);
    topology_settings::validate(&topology, "name", findings);
    replicas::validate(cluster, findings);
    for group in topology_settings::WORKER_LISTS.iter().flat_map(|list| topology.at(list).items()) {
        metadata::validate_name(&group.at("name"), "worker group", findings);
    }
    for group in topology.at("workers.machineDeployments").items() {
        if group.at("replicas").is_set() && fit::is_autoscaled(&group.at("metadata")) {
            let message = "would undo the autoscaler's work: remove it, or the autoscaler's annotations";
            findings.forbidden(&group.at("replicas"), message);
        }
    }
    let concurrency = annotation(cluster, UPGRADE_CONCURRENCY);
    if concurrency.text().is_some_and(|text| !text.parse::<i64>().is_ok_and(|count| count > 0)) {
        findings.invalid(&concurrency, "must be a whole number, 1 or more");
    }
}

pub(super) fn validate_addition(cluster: &Field, stored: &Field, findings: &mut Findings) {
    let topology = cluster.at(TOPOLOGY);
    if topology.is_set()
        && !stored.at(TOPOLOGY).is_set()
        && !annotation(cluster, SKIP_CLASS_NAME_CHECK).is_set()
    {
        let remedy =
            format!("if its objects are labelled for it, set the annotation {SKIP_CLASS_NAME_CHECK}");
        findings.forbidden(&topology, format!("cannot be added to an existing Cluster: {remedy}"));
    }
}

pub(super) fn objects_to_read_for_defaults(cluster: &Field, stored: &Field) -> ObjectsToRead {
    ObjectsToRead {
        classes: class_to_read(cluster, stored).into_iter().collect(),
        ..ObjectsToRead::default()
    }
}

pub(super) fn objects_to_read(cluster: &Field, stored: &Field) -> ObjectsToRead {
    let Some(class) = class_to_read(cluster, stored) else { return ObjectsToRead::default() };
    let former = class_of(stored).filter(|former| *former != class);
    let reference = ObjectRef::deserialize(stored.at("spec.controlPlaneRef").value).ok();
    let reference = reference.filter(|_| upgrade::is_checked(cluster, stored));
    let needs_template =
        is_count_new(cluster, stored) && replicas::depends_on_template(&cluster.at(replicas::CONTROL_PLANE));
    ObjectsToRead {
        control_plane_template_of: needs_template.then(|| class.clone()),
        classes: [class].into_iter().chain(former).collect(),
        control_plane: reference.map(|reference| (namespace(cluster).to_owned(), reference)),
        ..ObjectsToRead::default()
    }
}

/// Fills in the variables' defaults. Faults are left to the validating webhook, which reports all of them together.
pub(super) fn default_variables(
    cluster: &Field,
    stored: &Field,
    related: &RelatedObjects,
    defaults: &mut Defaults,
) {
    // A Cluster with this condition may be built from an older revision of the class, whose defaults are the ones that
    // count. The topology controller stores them.
    if stored.at("status.conditions").items().any(|it| it.at("type").text() == Some(ROLLOUT_WAITING)) {
        return;
    }
    let topology = cluster.at(TOPOLOGY);
    let class = class_to_read(cluster, stored).and_then(|key| related.classes.get(&key));
    // A paused class may be in the middle of an edit, so its defaults are not used. The topology controller stores them
    // after the pause.
    let (Some(ClassLookup::Found(class)), Ok(given)) = (class, Topology::deserialize(topology.value)) else {
        return;
    };
    let (before, after) = (json!(given), json!(variables::with_defaults(class, &given)));
    let (before, after) = (Field::root(&before), Field::root(&after));
    for list in ["variables", "controlPlane.variables.overrides"] {
        if before.at(list).value != after.at(list).value {
            defaults.set(&topology.at(list), after.at(list).value.clone());
        }
    }
    for list in topology_settings::WORKER_LISTS
        .into_iter()
        .filter(|list| before.at(list).value != after.at(list).value)
    {
        // Only `variables` is replaced, so the rest of each group stays as the user wrote it.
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

pub(super) fn validate_with_class(
    cluster: &Field,
    stored: &Field,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    let Some(key) = class_to_read(cluster, stored) else { return };
    let reference = cluster.at(TOPOLOGY).at("classRef");
    let class = related.class(&key);
    let is_rebased = stored.is_set() && class_of(stored).as_ref() != Some(&key);
    match class {
        Ok(class) => {
            let has_variables = !matches!(related.classes.get(&key), Some(ClassLookup::Undiscovered(_)));
            if !has_variables {
                findings.warn(&reference, format!("The variables of ClusterClass {key} have not been discovered, so they are not checked"));
            }
            let mut faults = faults_under(class, has_variables, cluster, stored);
            if !faults.is_empty() && stored.is_set() && !is_rebased {
                faults.drop_preexisting(&faults_under(class, has_variables, stored, stored));
            }
            findings.append(faults);
            if is_count_new(cluster, stored) {
                let template = related.control_plane_template.as_ref();
                replicas::validate_control_plane(
                    &cluster.at(replicas::CONTROL_PLANE),
                    class,
                    template,
                    findings,
                );
            }
            if is_rebased {
                validate_rebase(&reference, class, stored, related, findings);
            }
        }
        Err(problem) if is_rebased && is_built(stored) => {
            let message = format!(
                "ClusterClass {key} {problem}, so it is not known to suit this Cluster: correct that first"
            );
            findings.forbidden(&reference, message);
        }
        Err(problem) => {
            findings.warn(
                &reference,
                format!("ClusterClass {key} {problem}, so the topology is not checked against it"),
            );
        }
    }
    upgrade::validate(cluster, stored, class.ok(), related, findings);
}

/// The faults that the Cluster's topology has under this class.
fn faults_under(class: &ClusterClassSpec, has_variables: bool, cluster: &Field, stored: &Field) -> Findings {
    let (topology, mut findings) = (cluster.at(TOPOLOGY), Findings::default());
    if !annotation(cluster, SKIP_VERSION_CHECK).is_set() {
        fit::validate_version(&topology, class, &mut findings);
    }
    fit::validate_settings(&topology, class, &mut findings);
    match Topology::deserialize(topology.value) {
        Ok(_) if !has_variables => {}
        Ok(given) => {
            let previous = Topology::deserialize(stored.at(TOPOLOGY).value).ok();
            findings
                .add_variable_findings(variables::resolve_with_findings(class, &given, previous.as_ref()).1);
        }
        Err(_) => {
            findings.forbidden(&topology, "holds a number or a time that is out of range: use a smaller one")
        }
    }
    findings
}

/// Refuses a change to a class that would change the kinds of the Cluster's objects. If the former class cannot be
/// read, the new class is compared with the Cluster's references instead.
fn validate_rebase(
    reference: &Field,
    class: &ClusterClassSpec,
    stored: &Field,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    if let Some(former) = class_of(stored).and_then(|key| related.class(&key).ok()) {
        let (spec, former) = (json!({"spec": class}), json!(former));
        for (field, problem) in
            compatibility::changed_kinds(&Field::root(&spec).at("spec"), &Field::root(&former))
        {
            findings.forbidden(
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
            findings.forbidden(
                reference,
                format!("the new class does not suit this Cluster: {path} is not of kind {kind}.{group}"),
            );
        }
    }
}

/// Whether the control plane's replica count or the class changes, so that the count must be checked against the class.
fn is_count_new(cluster: &Field, stored: &Field) -> bool {
    cluster.at(replicas::CONTROL_PLANE).value != stored.at(replicas::CONTROL_PLANE).value
        || class_of(cluster) != class_of(stored)
}

/// Whether the Cluster already refers to an infrastructure cluster or a control plane.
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

/// The Cluster's class, or `None` if the write does not change the topology. Adding the `v` to a version does not count
/// as a change.
fn class_to_read(cluster: &Field, stored: &Field) -> Option<Key> {
    let (topology, before) = (cluster.at(TOPOLOGY), stored.at(TOPOLOGY));
    let spelled = |value: &Value| value.as_str().and_then(version::normalized);
    let differs = |name| {
        let (now, then) = (topology.child(name).value, before.child(name).value);
        now != then && (name != "version" || spelled(now) != spelled(then))
    };
    class_of(cluster).filter(|_| topology.names().chain(before.names()).any(differs))
}
