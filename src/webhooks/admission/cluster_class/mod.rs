//! ClusterClass.

pub(super) mod compatibility;
mod patches;
mod references;
mod users;

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::version::{self, Version};
use capstan_gotemplate::{Dialect, Template};
use capstan_topology::variables;
use serde::Deserialize;
use serde_json::{Value, json};

pub(super) use self::users::{needs, validate_for_users};
use super::field::{Field, clipped, quoted};
use super::findings::Findings;
use super::{machine, metadata, parts};

pub(super) fn validate(class: &Field, found: &mut Findings) {
    let spec = class.at("spec");
    references::validate(&spec, found);
    parts::validate(&spec, "class", found);
    let control_plane = spec.at("controlPlane");
    if parts::defines_health_check(&control_plane) && !control_plane.at("machineInfrastructure").is_set() {
        let message = "has no Machines to check: set machineInfrastructure, or remove it";
        found.forbidden(&control_plane.at("healthCheck"), message);
    }
    validate_naming(&spec, found);
    validate_versions(&spec.at("kubernetesVersions"), found);
    refuse_extensions(&spec, found);
    for variable in spec.at("variables").items() {
        metadata::validate(&variable.at("deprecatedV1Beta1Metadata"), found);
        validate_schema_metadata(&variable.at("schema.openAPIV3Schema"), found);
    }
    match ClusterClassSpec::deserialize(spec.value) {
        Ok(typed) => {
            found.adopt(variables::check_definitions(&typed.variables));
            patches::validate(&spec.at("patches"), &typed, found);
        }
        Err(_) => found.forbidden(&spec, "holds a number that is out of range: use a smaller one"),
    }
}

pub(super) fn validate_change(class: &Field, stored: &Field, found: &mut Findings) {
    for (field, problem) in compatibility::breaches(&class.at("spec"), &stored.at("spec")) {
        found.forbidden(
            &field,
            format!("{problem}, as a Cluster's objects cannot change their kinds: create another class"),
        );
    }
}

fn validate_naming(spec: &Field, found: &mut Findings) {
    let mut check = |part: Field, group: Option<&str>| {
        let field = part.at("naming.template");
        let Some(text) = field.text() else { return };
        let mut data = json!({"cluster": {"name": "cluster"}, "random": "bcdfg"});
        if let Some(group) = group {
            data[group] = json!({"topologyName": "workers"});
        }
        match Template::parse(text, Dialect::Name).and_then(|template| template.render(&data)) {
            Ok(name) if is_name(&name) => {}
            Ok(name) => {
                found.invalid(&field, format!("gives {}: it must give a lower-case DNS name", quoted(&name)))
            }
            Err(problem) => found.invalid(&field, format!("is not a naming template: {}", clipped(&problem))),
        }
    };
    check(spec.at("infrastructure"), None);
    check(spec.at("controlPlane"), None);
    for (list, group) in parts::WORKER_LISTS.into_iter().zip(["machineDeployment", "machinePool"]) {
        spec.at(list).items().for_each(|class| check(class, Some(group)));
    }
}

/// A long one is cut short first, and ends in random letters.
fn is_name(name: &str) -> bool {
    match name.len() {
        0..=63 => metadata::is_dns_subdomain(name),
        _ => metadata::is_dns_subdomain(&format!("{}b", &name[..name.floor_char_boundary(58)])),
    }
}

fn validate_versions(list: &Field, found: &mut Findings) {
    let mut previous: Option<Version> = None;
    for field in list.items() {
        // Cluster API takes one without its `v`.
        let Some(version) = field.text().and_then(version::parse) else {
            machine::validate_version(&field, found);
            continue;
        };
        match previous.replace(version.clone()) {
            // Builds of one release are in whatever order their makers give them.
            Some(before) if version == before || version.cmp_precedence(&before).is_lt() => {
                found.invalid(
                    &field,
                    format!("must be later than v{before}: list the oldest first, each once"),
                );
            }
            Some(before) if version.major != before.major || version.minor - before.minor > 1 => {
                let next = format!("v{}.{}", before.major, before.minor.saturating_add(1));
                found.invalid(&field, format!("skips a minor version: list a version of {next} before it"));
            }
            _ => {}
        }
    }
}

/// Each field by itself, so that a stored class that has one cannot gain another.
fn refuse_extensions(spec: &Field, found: &mut Findings) {
    let patches = spec.at("patches").items().map(|patch| patch.at("external"));
    for field in patches.chain([spec.at("upgrade.external")]).filter(Field::is_set) {
        found.forbidden(&field, "Capstan does not support Runtime Extensions: remove this");
    }
}

fn validate_schema_metadata(schema: &Field, found: &mut Findings) {
    if let Value::Object(_) = schema.value {
        metadata::validate(&schema.at("x-metadata"), found);
        let properties = schema.at("properties");
        let inner = properties.names().map(|name| properties.key(name));
        for inner in inner.chain([schema.at("items"), schema.at("additionalProperties")]) {
            validate_schema_metadata(&inner, found);
        }
    }
}
