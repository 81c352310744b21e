//! Validates a ClusterClass.

pub(super) mod compatibility;
pub(super) mod fit;
mod in_use;
mod patches;
mod references;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::version::{self, Version};
use capstan_gotemplate::{Dialect, Template};
use capstan_topology::variables;
use serde::Deserialize;
use serde_json::{Value, json};

pub(super) use self::in_use::{objects_to_read, validate_with_clusters};
use super::{machine, topology_settings};
use crate::admission::field::{Field, clipped, quoted};
use crate::admission::findings::Findings;
use crate::admission::metadata;

pub(super) fn validate(class: &Field, findings: &mut Findings) {
    let spec = class.at("spec");
    references::validate(&spec, findings);
    topology_settings::validate(&spec, "class", findings);
    let control_plane = spec.at("controlPlane");
    if topology_settings::defines_health_check(&control_plane)
        && !control_plane.at("machineInfrastructure").is_set()
    {
        let message = "has no Machines to check: set machineInfrastructure, or remove it";
        findings.forbidden(&control_plane.at("healthCheck"), message);
    }
    validate_naming(&spec, findings);
    validate_versions(&spec.at("kubernetesVersions"), findings);
    for variable in spec.at("variables").items() {
        metadata::validate(&variable.at("deprecatedV1Beta1Metadata"), findings);
        validate_schema_metadata(&variable.at("schema.openAPIV3Schema"), findings);
    }
    match ClusterClassSpec::deserialize(spec.value) {
        Ok(typed) => {
            findings.add_variable_findings(variables::check_definitions(&typed.variables));
            patches::validate(&spec.at("patches"), &typed, findings);
        }
        Err(_) => findings.forbidden(&spec, "holds a number that is out of range: use a smaller one"),
    }
}

pub(super) fn validate_change(class: &Field, stored: &Field, findings: &mut Findings) {
    for (field, problem) in compatibility::changed_kinds(&class.at("spec"), &stored.at("spec")) {
        findings.forbidden(
            &field,
            format!("{problem}, as a Cluster's objects cannot change their kinds: create another class"),
        );
    }
}

fn validate_naming(spec: &Field, findings: &mut Findings) {
    let mut check = |settings: Field, group: Option<&str>| {
        let field = settings.at("naming.template");
        let Some(text) = field.text() else { return };
        let mut data = json!({"cluster": {"name": "cluster"}, "random": "bcdfg"});
        if let Some(group) = group {
            data[group] = json!({"topologyName": "workers"});
        }
        match Template::parse(text, Dialect::Name).and_then(|template| template.render(&data)) {
            Ok(name) if is_name(&name) => {}
            Ok(name) => findings
                .invalid(&field, format!("gives {}: it must give a lower-case DNS name", quoted(&name))),
            Err(problem) => {
                findings.invalid(&field, format!("is not a naming template: {}", clipped(&problem)))
            }
        }
    };
    check(spec.at("infrastructure"), None);
    check(spec.at("controlPlane"), None);
    for (list, group) in topology_settings::WORKER_LISTS.into_iter().zip(["machineDeployment", "machinePool"])
    {
        for class in spec.at(list).items() {
            check(class, Some(group));
        }
    }
}

/// Whether a rendered name gives a valid object name. A long name is first cut short and given a random suffix.
fn is_name(name: &str) -> bool {
    match name.len() {
        0..=63 => metadata::is_dns_subdomain(name),
        _ => metadata::is_dns_subdomain(&format!("{}b", &name[..name.floor_char_boundary(58)])),
    }
}

fn validate_versions(list: &Field, findings: &mut Findings) {
    let mut previous: Option<Version> = None;
    for field in list.items() {
        // Cluster API accepts a version without its `v` here.
        let Some(version) = field.text().and_then(version::parse) else {
            machine::validate_version(&field, findings);
            continue;
        };
        match previous.replace(version.clone()) {
            // Versions that differ only in build metadata may be in any order.
            Some(before) if version == before || version.cmp_precedence(&before).is_lt() => {
                findings.invalid(
                    &field,
                    format!("must be later than v{before}: list the oldest first, each once"),
                );
            }
            Some(before) if version.major != before.major || version.minor - before.minor > 1 => {
                let next = format!("v{}.{}", before.major, before.minor.saturating_add(1));
                findings
                    .invalid(&field, format!("skips a minor version: list a version of {next} before it"));
            }
            _ => {}
        }
    }
}

fn validate_schema_metadata(schema: &Field, findings: &mut Findings) {
    if let Value::Object(_) = schema.value {
        metadata::validate(&schema.at("x-metadata"), findings);
        let properties = schema.at("properties");
        let inner = properties.names().map(|name| properties.key(name));
        for inner in inner.chain([schema.at("items"), schema.at("additionalProperties")]) {
            validate_schema_metadata(&inner, findings);
        }
    }
}
