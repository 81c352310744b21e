//! Validates the patches of a ClusterClass.

use capstan_api::cluster_class::{ClassNames, ClusterClassSpec, PatchSelector, PatchUses};
use capstan_gotemplate::{Dialect, Template};

use crate::admission::field::{Field, clipped, quoted};
use crate::admission::findings::Findings;
use crate::admission::rules::topology_settings;

// The built-in variables, by what they describe.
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
const OF_CONTROL_PLANE_AND_WORKERS: [&str; 5] =
    ["name", "version", "replicas", "metadata.labels", "metadata.annotations"];
const OF_CONTROL_PLANE: [&str; 1] = ["machineTemplate.infrastructureRef.name"];
const OF_WORKERS: [&str; 4] = ["topologyName", "class", "bootstrap.configRef.name", "infrastructureRef.name"];

pub(super) fn validate(patches: &Field, class: &ClusterClassSpec, findings: &mut Findings) {
    topology_settings::validate_unique(patches, "name", findings);
    for (patch, typed) in patches.items().zip(&class.patches) {
        if typed.name == "inline" {
            findings
                .invalid(&patch.at("name"), "is reserved for the class's own variables: choose another name");
        }
        if !patch.at("definitions").is_set() && typed.external.is_none() {
            findings
                .required(&patch.at("definitions"), "is required: set it or external, or remove the patch");
        }
        if let Some(external) = &typed.external {
            if patch.at("definitions").is_set() {
                findings.forbidden(&patch, "has both definitions and external: split it into two patches");
            }
            if external.generate_patches_extension.is_none() && external.validate_topology_extension.is_none()
            {
                findings.required(
                    &patch.at("external"),
                    "set generatePatchesExtension or validateTopologyExtension",
                );
            }
        }
        validate_template(&patch.at("enabledIf"), findings);
        for (definition, typed) in patch.at("definitions").items().zip(&typed.definitions) {
            validate_selector(&definition.at("selector.matchResources"), &typed.selector, class, findings);
            for operation in definition.at("jsonPatches").items() {
                validate_path(&operation, findings);
                validate_value(&operation, class, findings);
            }
        }
    }
}

/// Each entry of `matchResources` must match a template by itself. Otherwise a mistyped name would go unnoticed next to
/// a correct one.
fn validate_selector(
    uses: &Field,
    selector: &PatchSelector,
    class: &ClusterClassSpec,
    findings: &mut Findings,
) {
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
        findings.required(uses, "selects nothing: set a field to true, or name a worker class");
    }
    let (templates, PatchSelector { api_version, kind, .. }) = (class.templates(), selector);
    for (field, match_resources) in asked {
        let alone = PatchSelector { api_version: api_version.clone(), kind: kind.clone(), match_resources };
        if !templates.iter().any(|(purpose, template)| alone.selects(*purpose, template)) {
            let remedy = "correct it, or the selector's apiVersion and kind";
            findings.invalid(
                &field,
                format!("matches no {} of {} in this class: {remedy}", clipped(kind), clipped(api_version)),
            );
        }
    }
}

fn validate_path(operation: &Field, findings: &mut Findings) {
    let field = operation.at("path");
    let Some(path) = field.text() else { return };
    if path != "/spec" && !path.starts_with("/spec/") {
        findings.invalid(&field, "must start with /spec/");
    }
    // A list index would point to another item once the template's list changes.
    let mut positions = path.split('/').filter_map(|step| step.parse::<i64>().ok());
    if operation.at("op").value == "add" {
        if positions.any(|position| position != 0) {
            findings.invalid(&field, "can add to a list only at its start or its end: use 0 or -");
        }
    } else if positions.next().is_some() {
        findings.invalid(&field, "cannot replace or remove by position in a list: replace the whole list");
    }
}

fn validate_value(operation: &Field, class: &ClusterClassSpec, findings: &mut Findings) {
    if operation.at("op").value == "remove" {
        return;
    }
    let [value, variable, template] =
        ["value", "valueFrom.variable", "valueFrom.template"].map(|it| operation.at(it));
    if [&value, &variable, &template].iter().filter(|source| source.is_set()).count() != 1 {
        findings.required(operation, "needs exactly one of value, valueFrom.variable and valueFrom.template");
    }
    validate_template(&template, findings);
    let Some(path) = variable.text() else { return };
    match path.split(['.', '[']).next().unwrap_or_default() {
        "builtin" if is_builtin(path) => {}
        "builtin" => {
            findings.invalid(&variable, format!("{} is not a built-in variable: correct it", quoted(path)))
        }
        name if class.variables.iter().any(|it| it.name == name) => {}
        name => findings.invalid(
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
        ["builtin", "controlPlane", rest @ ..] => {
            ([&OF_CONTROL_PLANE_AND_WORKERS[..], &OF_CONTROL_PLANE].concat(), rest)
        }
        ["builtin", "machineDeployment" | "machinePool", rest @ ..] => {
            ([&OF_CONTROL_PLANE_AND_WORKERS[..], &OF_WORKERS].concat(), rest)
        }
        _ => return false,
    };
    leaves.iter().any(|leaf| leaf.split('.').collect::<Vec<_>>().starts_with(rest))
}

fn validate_template(field: &Field, findings: &mut Findings) {
    if let Some(Err(problem)) = field.text().map(|text| Template::parse(text, Dialect::Patch)) {
        findings.invalid(field, format!("is not a template that Capstan can render: {}", clipped(&problem)));
    }
}
