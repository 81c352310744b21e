//! Builds a Cluster's own objects from the templates of its ClusterClass.

use capstan_api::bootstrap::{KubeadmConfig, KubeadmConfigTemplate};
use capstan_api::conversion::drop_refused_empties;
use capstan_api::names::{annotation, label};
use capstan_api::{Cluster, Kind, MetaExt, OwnerReference, Resource, TemplateMeta, TemplateRef};
use serde_json::{Value, json};

use crate::unit::{ClusterBlueprint, DesiredObject, UnitRole};

/// Builds the objects of one unit from its patched templates.
pub(super) struct ObjectBuilder<'a> {
    pub blueprint: &'a ClusterBlueprint<'a>,
    pub role: UnitRole<'a>,
}

impl ObjectBuilder<'_> {
    /// Builds the object that a template describes, such as a DockerCluster from a DockerClusterTemplate. `document` is
    /// the patched template.
    pub(super) fn instance(
        &self,
        reference: &TemplateRef,
        name: &str,
        mut document: Value,
    ) -> Result<DesiredObject, String> {
        let template = self.blueprint.template(reference)?;
        let kind = template
            .instance
            .as_ref()
            .ok_or_else(|| format!("{} is not a template", template.object.title()))?;
        let mut body = document.pointer_mut("/spec/template").map(Value::take).unwrap_or_default();
        let metadata =
            merged(&fixed_metadata(self.blueprint, self.role, reference), &metadata_at(&body["metadata"])?);
        let mut spec = body.get_mut("spec").map(Value::take).unwrap_or_default();
        leave_endpoint_to_provider(&mut spec);
        let is_controlled = self.role.workers().is_none();
        let mut desired = empty_object(self.blueprint.cluster, &kind.kind, name, &metadata, is_controlled);
        // A KubeadmConfig may have no spec, but not an empty one.
        if !spec.is_null() && (spec != json!({}) || kind.kind.name != KubeadmConfig::KIND.name) {
            desired.intent["spec"] = spec;
        }
        drop_refused_empties(&desired.kind, &mut desired.intent);
        Ok(desired)
    }

    /// Builds the Cluster's own copy of a template. Patches can change only the spec, labels and annotations under
    /// `spec.template`.
    pub(super) fn copy(
        &self,
        reference: &TemplateRef,
        name: &str,
        mut document: Value,
    ) -> Result<DesiredObject, String> {
        let template = &self.blueprint.template(reference)?.object;
        let mut spec = template.fields.0["spec"].clone();
        for path in [
            &["template", "spec"][..],
            &["template", "metadata", "labels"],
            &["template", "metadata", "annotations"],
        ] {
            if let Some(patched) = document.pointer_mut(&format!("/spec/{}", path.join("/"))) {
                set(&mut spec, path, patched.take());
            }
        }
        let mut metadata = merged(
            &fixed_metadata(self.blueprint, self.role, reference),
            &metadata_at(&document["metadata"])?,
        );
        // A template that was read at an old API version has conversion data, which describes that template and not the
        // copy.
        metadata.annotations.remove(annotation::CONVERSION_DATA);
        let mut desired = empty_object(self.blueprint.cluster, &template.kind, name, &metadata, false);
        if !spec.is_null() {
            desired.intent["spec"] = spec;
        }
        drop_refused_empties(&desired.kind, &mut desired.intent);
        // The schema of KubeadmConfigTemplate requires `template` in a spec, but refuses an empty `template`.
        if template.kind == KubeadmConfigTemplate::KIND
            && desired.intent["spec"] == json!({"template": {}})
            && let Some(fields) = desired.intent.as_object_mut()
        {
            fields.remove("spec");
        }
        Ok(desired)
    }
}

/// The metadata that [`ObjectBuilder::instance`] starts from, before the patches. `extra` takes precedence over
/// the template's.
pub(super) fn instance_metadata(
    blueprint: &ClusterBlueprint<'_>,
    role: UnitRole<'_>,
    reference: &TemplateRef,
    extra: &TemplateMeta,
) -> Result<TemplateMeta, String> {
    let own = metadata_at(&blueprint.template(reference)?.object.fields.0["spec"]["template"]["metadata"])?;
    Ok(merged(&fixed_metadata(blueprint, role, reference), &merged(extra, &own)))
}

/// The labels by which the topology controller finds a unit's objects.
pub(super) fn ownership_labels(blueprint: &ClusterBlueprint<'_>, role: UnitRole<'_>) -> TemplateMeta {
    let group = match role {
        UnitRole::Deployment(entry, _) => Some((label::TOPOLOGY_DEPLOYMENT, entry.group.name.as_str())),
        UnitRole::Pool(entry, _) => Some((label::TOPOLOGY_POOL, entry.group.name.as_str())),
        _ => None,
    };
    let labels = [(label::CLUSTER_NAME, blueprint.cluster.metadata.name()), (label::TOPOLOGY_OWNED, "")];
    let labels = labels.into_iter().chain(group).map(|(key, value)| (key.to_owned(), value.to_owned()));
    TemplateMeta { labels: labels.collect(), ..TemplateMeta::default() }
}

/// The ownership labels and the cloned-from annotations. No patch can change them.
fn fixed_metadata(
    blueprint: &ClusterBlueprint<'_>,
    role: UnitRole<'_>,
    reference: &TemplateRef,
) -> TemplateMeta {
    let origin = [
        (annotation::CLONED_FROM_NAME.to_owned(), reference.name.clone()),
        (annotation::CLONED_FROM_GROUP_KIND.to_owned(), format!("{}.{}", reference.kind, reference.group())),
    ];
    TemplateMeta { annotations: origin.into(), ..ownership_labels(blueprint, role) }
}

/// A desired object with no spec yet. It has an owner reference to the Cluster from the moment it is created.
pub(super) fn empty_object(
    cluster: &Cluster,
    kind: &Kind,
    name: &str,
    metadata: &TemplateMeta,
    is_controlled: bool,
) -> DesiredObject {
    let owner = OwnerReference {
        api_version: Cluster::KIND.api_version(),
        kind: Cluster::KIND.name.to_string(),
        name: cluster.metadata.name().to_owned(),
        uid: cluster.metadata.uid().to_owned(),
        controller: is_controlled.then_some(true),
        block_owner_deletion: is_controlled.then_some(true),
    };
    let mut metadata = json!(metadata);
    metadata["name"] = name.into();
    metadata["namespace"] = json!(cluster.metadata.namespace);
    metadata["ownerReferences"] = json!([owner]);
    DesiredObject { kind: kind.clone(), intent: json!({"metadata": metadata}) }
}

/// The labels and annotations of both. `first` takes precedence.
pub(super) fn merged(first: &TemplateMeta, second: &TemplateMeta) -> TemplateMeta {
    let mut both = second.clone();
    both.labels.extend(first.labels.clone());
    both.annotations.extend(first.annotations.clone());
    both
}

/// Reads the labels and annotations from an object's `metadata`.
pub(super) fn metadata_at(metadata: &Value) -> Result<TemplateMeta, String> {
    let maps = ["labels", "annotations"].into_iter().filter(|name| !metadata[name].is_null());
    serde_json::from_value(maps.map(|name| (name, metadata[name].clone())).collect())
        .map_err(|_| "A label or an annotation in a template, or from a patch, is not text".to_owned())
}

/// Sets the field at `path`. A parent that is missing or is not an object becomes an empty object first.
pub(super) fn set(document: &mut Value, path: &[&str], value: Value) {
    let place = path.iter().fold(document, |parent, name| {
        if !parent.is_object() {
            *parent = json!({});
        }
        &mut parent[name]
    });
    *place = value;
}

/// Removes the empty `controlPlaneEndpoint` that older providers' templates have, because the provider fills that field
/// in.
fn leave_endpoint_to_provider(spec: &mut Value) {
    const ENDPOINT: &str = "controlPlaneEndpoint";
    if let Some(Value::Object(endpoint)) = spec.get_mut(ENDPOINT) {
        endpoint.retain(|_, value| *value != "" && *value != 0);
        if endpoint.is_empty()
            && let Some(fields) = spec.as_object_mut()
        {
            fields.remove(ENDPOINT);
        }
    }
}
