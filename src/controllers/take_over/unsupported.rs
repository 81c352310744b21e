//! Finds the features that a Cluster uses and Capstan does not support.

use std::collections::BTreeMap;

use capstan_api::bootstrap::{ContentFormat, KubeadmConfig, KubeadmConfigSpec, KubeadmConfigTemplate};
use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::{ClusterClass, MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_gotemplate::{Dialect, Template};
use capstan_runtime::{View, Wait};
use serde::Deserialize;

use super::finding::{Finding, Reason};
use super::objects::ClusterObjects;
use crate::shared::ClusterApiView;

/// A patch that `enabledIf` turns off is checked too, because a change to any variable may turn it on.
pub(super) fn in_class(class: &ClusterClass) -> Vec<Finding> {
    let (title, spec) = (format!("ClusterClass {}", class.metadata.key()), &class.spec);
    let mut found = Vec::new();
    for patch in &spec.patches {
        let steps = patch.definitions.iter().flat_map(|definition| &definition.json_patches);
        let texts = steps.filter_map(|step| step.value_from.as_ref()?.template.as_ref());
        let place = format!("{title}, patch {:?}", patch.name);
        found.extend(
            texts.chain(&patch.enabled_if).filter_map(|text| check_template(&place, text, Dialect::Patch)),
        );
    }
    let deployments = spec.workers.machine_deployments.iter().map(|it| &it.worker);
    let workers = deployments.chain(spec.workers.machine_pools.iter().map(|it| &it.worker));
    let namings = workers
        .map(|it| &it.part.naming)
        .chain([&spec.infrastructure.naming, &spec.control_plane.part.naming]);
    let place = format!("{title}, a naming template");
    found.extend(
        namings.filter_map(|naming| check_template(&place, naming.template.as_ref()?, Dialect::Name)),
    );
    found
}

fn check_template(place: &str, text: &str, dialect: Dialect) -> Option<Finding> {
    let problem = Template::parse(text, dialect).err()?;
    Some(Finding::new(Reason::UnsupportedTemplate, format!("{place}: {problem}")))
}

pub(super) fn in_objects(objects: &ClusterObjects) -> Vec<Finding> {
    let mut found = Vec::new();
    let deployments =
        objects.deployments.iter().map(|it| (MachineDeployment::KIND, &it.metadata, &it.spec.set));
    for (kind, metadata, spec) in
        deployments.chain(objects.sets.iter().map(|it| (MachineSet::KIND, &it.metadata, &it.spec)))
    {
        let place = format!("{} {}, spec.machineNaming", kind.name, metadata.name());
        found.extend(
            spec.machine_naming.template.iter().filter_map(|it| check_template(&place, it, Dialect::Name)),
        );
    }
    found
}

/// Checks the KubeadmConfigs and their templates. A Machine's own KubeadmConfig has been used already, but is checked
/// because its control plane would give the next Machine a similar one.
pub(super) async fn in_bootstrap(view: &View, objects: &ClusterObjects) -> Result<Vec<Finding>, Wait> {
    let specs = (objects.deployments.iter().map(|it| &it.spec.set.template.spec))
        .chain(objects.sets.iter().map(|it| &it.spec.template.spec))
        .chain(objects.pools.iter().map(|it| &it.spec.template.spec))
        .chain(objects.active_machines().map(|it| &it.spec));
    let references: Vec<_> = specs.filter_map(|spec| spec.bootstrap.config_ref.as_ref()).collect();
    let namespace = objects.cluster.metadata.key().namespace;
    // Each problem is reported once, with the first object that has it.
    let mut problems: BTreeMap<String, String> = BTreeMap::new();
    for reference in references.into_iter().filter(|it| it.api_group == KubeadmConfig::KIND.group) {
        let pointer = match &reference.kind {
            kind if *kind == KubeadmConfig::KIND.name => "/spec",
            kind if *kind == KubeadmConfigTemplate::KIND.name => "/spec/template/spec",
            _ => continue,
        };
        let found = match view.external::<WholeObject>(&namespace, reference).await? {
            ExternalLookup::Found(found) => found,
            ExternalLookup::Absent(..) => continue,
            ExternalLookup::Unusable(cause) => {
                return Ok(vec![Finding::new(Reason::NotChecked, cause.message)]);
            }
        };
        let problem =
            found.fields.0.pointer(pointer).and_then(|spec| match KubeadmConfigSpec::deserialize(spec) {
                Ok(spec) => why_unrenderable(&spec),
                // serde's message could quote a secret.
                Err(_) => Some("it does not decode".to_owned()),
            });
        if let Some(problem) = problem {
            problems.entry(problem).or_insert_with(|| found.title());
        }
    }
    let finding =
        |(problem, title)| Finding::new(Reason::UnsupportedBootstrap, format!("{title}: {problem}"));
    Ok(problems.into_iter().map(finding).collect())
}

pub(super) fn why_unrenderable(spec: &KubeadmConfigSpec) -> Option<String> {
    let templates = spec.files.iter().filter(|file| file.content_format == Some(ContentFormat::Template));
    let mut refused = templates.filter(|file| {
        let text = file.content.as_ref().filter(|_| file.encoding.is_none());
        text.is_some_and(|text| Template::parse(text, Dialect::File).is_err())
    });
    // The parser's message could quote the file.
    let of_file = refused.next().map(|file| format!("the template in file {} is refused", file.path));
    capstan_bootstrap::check_format(spec).err().map(|error| error.to_string()).or(of_file)
}
