//! Copies a ClusterClass and its templates into a ClassRevision, and reads them back.
//!
//! A revision has the templates' contents, because Git prunes old templates and some are edited in place.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::contract::{ExternalLookup, WholeObject};
use capstan_api::fleet::{ClassRevision, ClassRevisionSpec};
use capstan_api::names::{annotation, condition};
use capstan_api::{ClusterClass, Key, MetaExt, Owner, TemplateRef, Timestamp};
use capstan_runtime::{View, Wait, WaitingFor};
use serde_json::{Value, json};

use super::digest::digest_of;
use super::{ClusterApiView, external};

const DIGEST_LENGTH: usize = 10;
const MAX_PREFIX_BYTES: usize = 253 - 1 - DIGEST_LENGTH;

/// The revision that the class and its templates would be stored as now. Equal contents give equal names.
pub async fn of_class(view: &View, key: &Key) -> Result<ClassRevision, Wait> {
    let unusable = |problem: &str| Wait::new(WaitingFor::ValidSpec, format!("ClusterClass {key} {problem}"));
    let class = view.get::<ClusterClass>(key).await?.ok_or_else(|| unusable("does not exist"))?;
    if class.metadata.annotation(annotation::PAUSED).is_some() {
        return Err(unusable("is paused"));
    }
    let mut spec = ClassRevisionSpec { class: class.spec.clone(), ..ClassRevisionSpec::default() };
    if class.spec.external_patches().next().is_some() {
        if class.status.observed_generation != class.metadata.generation {
            return Err(unusable("is waiting for its variables to be discovered"));
        }
        class.variable_definitions().map_err(|problem| unusable(&problem))?;
        spec.variables.clone_from(&class.status.variables);
    }
    for (_, reference) in class.spec.templates() {
        if template(&spec, reference).is_none() {
            spec.templates.push(read_template(view, key, reference).await?);
        }
    }
    let prefix = name_prefix(key).name;
    let mut revision = ClassRevision::default();
    revision.metadata.name = Some(format!("{prefix}-{}", &digest_of(json!(spec))[..DIGEST_LENGTH]));
    revision.metadata.namespace = Some(key.namespace.clone());
    Owner::of(&*class).add_to(&mut revision.metadata);
    Ok(ClassRevision { spec, ..revision })
}

/// The name of each of a class's revisions is this, a hyphen and a digest.
pub(crate) fn name_prefix(class: &Key) -> Key {
    class.sibling(class.name[..class.name.floor_char_boundary(MAX_PREFIX_BYTES)].trim_end_matches('.'))
}

/// Leaves out all that the API server, a controller or Velero adds, so that a move or a restore changes no digest.
async fn read_template(view: &View, class: &Key, reference: &TemplateRef) -> Result<Value, Wait> {
    let TemplateRef { api_version, kind, name } = reference;
    let unreadable = |message: String| Wait::new(WaitingFor::ReadableObject, message);
    let provider = external::kind_at(view, api_version, kind).await?.map_err(|it| unreadable(it.message))?;
    let mut found = match view.external_of_kind::<WholeObject>(provider, class.sibling(name)).await {
        ExternalLookup::Found(found) => found,
        ExternalLookup::Absent(..) => {
            return Err(Wait::new(
                WaitingFor::ValidSpec,
                format!("{kind} {name}, which the class names, does not exist"),
            ));
        }
        ExternalLookup::Unusable(cause) => return Err(unreadable(cause.message)),
    };
    found.metadata.remove_annotation(annotation::CONVERSION_DATA);
    found.metadata.labels.iter_mut().for_each(|all| all.retain(|key, _| !key.starts_with("velero.io/")));
    let mut template = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    for (field, map) in [("labels", &found.metadata.labels), ("annotations", &found.metadata.annotations)] {
        if let Some(map) = map.as_ref().filter(|map| !map.is_empty()) {
            template["metadata"][field] = json!(map);
        }
    }
    if let Some(spec) = found.fields.0.get_mut("spec") {
        template["spec"] = spec.take();
    }
    Ok(template)
}

/// The revision's copy of a template. It has no namespace.
pub fn template<'a>(revision: &'a ClassRevisionSpec, reference: &TemplateRef) -> Option<&'a Value> {
    revision.templates.iter().find(|it| {
        it["apiVersion"] == reference.api_version
            && it["kind"] == reference.kind
            && it["metadata"]["name"] == reference.name
    })
}

/// The class as it was when the revision was made.
pub fn class(revision: &ClassRevision, key: &Key) -> ClusterClass {
    let mut class = ClusterClass { spec: revision.spec.class.clone(), ..ClusterClass::default() };
    (class.metadata.name, class.metadata.namespace) = (Some(key.name.clone()), Some(key.namespace.clone()));
    class.status.variables.clone_from(&revision.spec.variables);
    let observed_at = ObservedAt::new(&class.metadata, Timestamp::UNIX_EPOCH);
    let ready = ConditionState::yes(condition::VARIABLES_READY);
    class.status.conditions.set(condition::VARIABLES_READY, ready, observed_at);
    class
}

/// A line of TopologyReconciled's message once a topology is fully built from an admission. The Cluster's
/// generation does not change with an admission, so this is how the Cluster controller knows which one is meant.
pub(crate) fn built_from(revision: &str, version: &str) -> String {
    format!("Built from ClassRevision {revision} at {version}")
}
