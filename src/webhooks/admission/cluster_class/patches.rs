//! A class's patches.

use capstan_api::cluster_class::{ClassNames, ClusterClassSpec, PatchSelector, PatchUses};
use capstan_gotemplate::{Dialect, Template};

use crate::admission::field::{Field, clipped, quoted};
use crate::admission::findings::Findings;
use crate::admission::parts;

const OF_CLUSTER: [&str; 13] = [
    "name",
    "namespace",
    "uid",
    "metadata.labels",
    "metadata.annotations",
    "topology.version",
    "topology.classRef.name",
    "topology.classRef.namespace",
    "topology.class",
    "topology.classNamespace",
    "network.serviceDomain",
    "network.services",
    "network.pods",
];
const OF_EVERY_PART: [&str; 5] = ["name", "version", "replicas", "metadata.labels", "metadata.annotations"];
const OF_CONTROL_PLANE: [&str; 1] = ["machineTemplate.infrastructureRef.name"];
const OF_WORKERS: [&str; 4] = ["topologyName", "class", "bootstrap.configRef.name", "infrastructureRef.name"];

pub(super) fn validate(patches: &Field, class: &ClusterClassSpec, found: &mut Findings) {
    parts::validate_unique(patches, "name", found);
    for (patch, typed) in patches.items().zip(&class.patches) {
        if typed.name == "inline" {
            found.invalid(&patch.at("name"), "is kept for the class's own variables: choose another name");
        }
        if !patch.at("definitions").is_set() && typed.external.is_none() {
            found.required(&patch.at("definitions"), "is required: set it, or remove the patch");
        }
        validate_template(&patch.at("enabledIf"), found);
        for (definition, typed) in patch.at("definitions").items().zip(&typed.definitions) {
            validate_selector(&definition.at("selector.matchResources"), &typed.selector, class, found);
            for operation in definition.at("jsonPatches").items() {
                validate_path(&operation, found);
                validate_value(&operation, class, found);
            }
        }
    }
}

/// Each thing that it asks for must match by itself, or a mistyped name would go unnoticed beside a right one.
fn validate_selector(uses: &Field, selector: &PatchSelector, class: &ClusterClassSpec, found: &mut Findings) {
    let (given, none) = (&selector.match_resources, PatchUses::default);
    let mut asked: Vec<(Field, PatchUses)> = Vec::new();
    if given.infrastructure_cluster == Some(true) {
        asked.push((
            uses.at("infrastructureCluster"),
            PatchUses { infrastructure_cluster: Some(true), ..none() },
        ));
    }
    if given.control_plane == Some(true) {
        asked.push((uses.at("controlPlane"), PatchUses { control_plane: Some(true), ..none() }));
    }
    let only = |name: &Field| name.text().map(|name| ClassNames { names: vec![name.to_owned()] });
    for name in uses.at("machineDeploymentClass.names").items() {
        asked.push((name.clone(), PatchUses { machine_deployment_class: only(&name), ..none() }));
    }
    for name in uses.at("machinePoolClass.names").items() {
        asked.push((name.clone(), PatchUses { machine_pool_class: only(&name), ..none() }));
    }
    if asked.is_empty() {
        found.required(uses, "selects nothing: set a field to true, or name a worker class");
    }
    let (templates, PatchSelector { api_version, kind, .. }) = (class.templates(), selector);
    for (field, match_resources) in asked {
        let alone = PatchSelector { api_version: api_version.clone(), kind: kind.clone(), match_resources };
        if !templates.iter().any(|(purpose, template)| alone.selects(*purpose, template)) {
            let remedy = "correct it, or the selector's apiVersion and kind";
            found.invalid(
                &field,
                format!("matches no {} of {} in this class: {remedy}", clipped(kind), clipped(api_version)),
            );
        }
    }
}

fn validate_path(operation: &Field, found: &mut Findings) {
    let field = operation.at("path");
    let Some(path) = field.text() else { return };
    if path != "/spec" && !path.starts_with("/spec/") {
        found.invalid(&field, "must start with /spec/");
    }
    // A position would hit something else once the template's list changes.
    let mut positions = path.split('/').filter_map(|step| step.parse::<i64>().ok());
    if operation.at("op").value == "add" {
        if positions.any(|position| position != 0) {
            found.invalid(&field, "can add to a list only at its start or its end: use 0 or -");
        }
    } else if positions.next().is_some() {
        found.invalid(&field, "cannot replace or remove by position in a list: replace the whole list");
    }
}

fn validate_value(operation: &Field, class: &ClusterClassSpec, found: &mut Findings) {
    if operation.at("op").value == "remove" {
        return;
    }
    let [value, variable, template] =
        ["value", "valueFrom.variable", "valueFrom.template"].map(|it| operation.at(it));
    if [&value, &variable, &template].iter().filter(|source| source.is_set()).count() != 1 {
        found.required(operation, "needs exactly one of value, valueFrom.variable and valueFrom.template");
    }
    validate_template(&template, found);
    let Some(path) = variable.text() else { return };
    match path.split(['.', '[']).next().unwrap_or_default() {
        "builtin" if is_builtin(path) => {}
        "builtin" => {
            found.invalid(&variable, format!("{} is not a built-in variable: correct it", quoted(path)))
        }
        // An extension may define it, and is refused by itself.
        name if class.variables.iter().any(|it| it.name == name) || class.extension_field().is_some() => {}
        name => found.invalid(
            &variable,
            format!("{} is not in spec.variables: define it, or correct it", quoted(name)),
        ),
    }
}

fn is_builtin(path: &str) -> bool {
    let steps: Vec<&str> = path.split('.').collect();
    let (leaves, rest): (Vec<&str>, &[&str]) = match &steps[..] {
        ["builtin"] => return true,
        ["builtin", "cluster", rest @ ..] => (OF_CLUSTER.to_vec(), rest),
        ["builtin", "controlPlane", rest @ ..] => ([&OF_EVERY_PART[..], &OF_CONTROL_PLANE].concat(), rest),
        ["builtin", "machineDeployment" | "machinePool", rest @ ..] => {
            ([&OF_EVERY_PART[..], &OF_WORKERS].concat(), rest)
        }
        _ => return false,
    };
    leaves.iter().any(|leaf| leaf.split('.').collect::<Vec<_>>().starts_with(rest))
}

fn validate_template(field: &Field, found: &mut Findings) {
    if let Some(Err(problem)) = field.text().map(|text| Template::parse(text, Dialect::Patch)) {
        found.invalid(field, format!("is not a template that Capstan can render: {}", clipped(&problem)));
    }
}
