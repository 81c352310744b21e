//! Defaults and validates a Machine. Kinds that have a Machine template use these rules too.

use capstan_api::names::{label, taint};
use capstan_api::{MachineDeletion, MachinePool, Resource, version};
use capstan_topology::machine_names::Scheme;

use crate::admission::defaults::Defaults;
use crate::admission::field::{Field, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NodeRole {
    ControlPlane,
    Worker,
}

pub(super) fn default(machine: &Field, _stored: &Field, defaults: &mut Defaults) {
    default_cluster_label(machine, defaults);
    default_spec(&machine.at("spec"), defaults);
}

pub(super) fn default_cluster_label(object: &Field, defaults: &mut Defaults) {
    if let Some(name) = cluster_label(object) {
        defaults.set(&object.at("metadata.labels").key(label::CLUSTER_NAME), name);
    }
}

/// The Cluster's name, if it is a valid label value. If an object is stored with an invalid name, defaulting the label
/// would make the API server refuse every write to that object.
pub(super) fn cluster_label<'a>(object: &Field<'a>) -> Option<&'a str> {
    object.at("spec.clusterName").text().filter(|name| metadata::is_label_value(name))
}

pub(super) fn default_spec(spec: &Field, defaults: &mut Defaults) {
    defaults.prefix_version(&spec.at("version"));
    let timeout = spec.at("deletion.nodeDeletionTimeoutSeconds");
    if spec.is_set() && !timeout.is_set() {
        defaults.set(&timeout, MachineDeletion::DEFAULT_NODE_DELETION_SECONDS);
    }
}

pub(super) fn validate(machine: &Field, findings: &mut Findings) {
    let (spec, labels) = (machine.at("spec"), machine.at("metadata.labels"));
    let mut owners = machine.at("metadata.ownerReferences").items();
    let is_in_pool = labels.key(label::POOL_NAME).is_set()
        || owners.any(|owner| owner.at("kind").text() == Some(&MachinePool::KIND.name));
    // A MachinePool's Machine gets its bootstrap data through the pool.
    if !is_in_pool {
        validate_bootstrap(&spec.at("bootstrap"), findings);
    }
    metadata::validate_cluster_name(&spec.at("clusterName"), findings);
    validate_version(&spec.at("version"), findings);
    let role =
        if labels.key(label::CONTROL_PLANE).is_set() { NodeRole::ControlPlane } else { NodeRole::Worker };
    validate_taints(&spec.at("taints"), role, findings);
}

pub(super) fn validate_worker_template(template: &Field, findings: &mut Findings) {
    metadata::validate(&template.at("metadata"), findings);
    validate_bootstrap(&template.at("spec.bootstrap"), findings);
    validate_version(&template.at("spec.version"), findings);
    validate_taints(&template.at("spec.taints"), NodeRole::Worker, findings);
}

/// Refuses a change to `spec.clusterName`. It is used for other kinds with that field too.
pub(super) fn forbid_cluster_name_change(object: &Field, stored: &Field, findings: &mut Findings) {
    let name = object.at("spec.clusterName");
    if let Some(before) = stored.at("spec.clusterName").text().filter(|before| name.value != before) {
        let remedy = format!("keep {}, and create a new object for the other Cluster", quoted(before));
        findings.forbidden(&name, format!("cannot be changed: {remedy}"));
    }
}

fn validate_bootstrap(bootstrap: &Field, findings: &mut Findings) {
    if !bootstrap.at("configRef").is_set() && !bootstrap.at("dataSecretName").is_set() {
        findings.required(bootstrap, "set configRef, or dataSecretName if you supply the data yourself");
    }
}

pub(super) fn validate_version(field: &Field, findings: &mut Findings) {
    let is_valid = |text: &str| text.starts_with('v') && version::parse(text).is_some();
    if let Some(text) = field.text().filter(|text| !is_valid(text)) {
        let remedy = "write v and three numbers, such as v1.34.3";
        findings.invalid(field, format!("{} is not a Kubernetes version: {remedy}", quoted(text)));
    }
}

pub(super) fn validate_taints(taints: &Field, role: NodeRole, findings: &mut Findings) {
    for field in taints.items().map(|taint| taint.at("key")) {
        let Some(key) = field.text() else { continue };
        metadata::validate_key(&field, key, findings);
        let problem = match (key, key.split_once('/').map(|(prefix, _)| prefix)) {
            ("node.kubernetes.io/out-of-service", _) => continue,
            (taint::UNINITIALIZED | taint::OUTDATED_REVISION, _) => "is Cluster API's own",
            (_, Some("node.kubernetes.io" | "node.cloudprovider.kubernetes.io")) => "is Kubernetes' own",
            ("node-role.kubernetes.io/master", _) => "went out of use in Kubernetes 1.24",
            ("node-role.kubernetes.io/control-plane", _) if role == NodeRole::Worker => "is not for workers",
            _ => continue,
        };
        findings
            .invalid(&field, format!("{} {problem}: remove the taint, or choose another key", quoted(key)));
    }
}

/// `spec` is the spec of a control plane, a MachineDeployment or a MachineSet.
pub(super) fn validate_naming(spec: &Field, scheme: &Scheme, findings: &mut Findings) {
    let template = spec.at("machineNaming.template");
    if let Err(problem) = scheme.render(template.text(), "cluster", "parent", 0) {
        findings.invalid(&template, format!("{problem}: write one like \"{}\"", scheme.default_template));
    }
}
