//! Builds the MachineSets that a MachineDeployment applies.

use capstan_api::names::{annotation, label};
use capstan_api::{MachineDeployment, MachineSet, MachineSpec, MetaExt, ObjectMeta, Owner};

use super::{Observed, moves};
use crate::machine_set;
use crate::shared::Controller;
use crate::shared::template_hash::TemplateHash;

pub(super) const FIELD_MANAGER: &str = "capi-machinedeployment";

/// Each set keeps its own values of these annotations. The deployment's values are not propagated.
const PER_SET_ANNOTATIONS: [&str; 4] = [
    annotation::REVISION,
    annotation::ROLLOUT_AFTER,
    annotation::CERTIFICATES,
    "machinedeployment.clusters.x-k8s.io/revision-history",
];

/// The annotations in which a set records the deployment's state when it was last resized.
pub(super) const ROLLOUT_ANNOTATIONS: [&str; 4] = [
    annotation::DESIRED_REPLICAS,
    annotation::MAX_REPLICAS,
    annotation::DISABLE_MACHINE_CREATE,
    annotation::ROLLOUT_WAITING,
];

/// The start of a new set's name. It is cut so that, with a hyphen and five more characters, the name fits in a label.
pub(super) fn name_prefix(deployment: &MachineDeployment) -> &str {
    const MAX_PREFIX_BYTES: usize = 57;
    let name = deployment.metadata.name();
    name[..name.floor_char_boundary(MAX_PREFIX_BYTES)].trim_end_matches('.')
}

/// A set for the deployment's template, with no replicas. Its name looks random but is computed from the revision. So
/// if two leaders overlap, they ask for the same set, and the API server creates it only once.
pub(super) fn new_set(observed: &Observed, revision: u64) -> MachineSet {
    let deployment = &*observed.deployment;
    let prefix = name_prefix(deployment);
    let mut candidates = (0_u32..).map(|attempt| {
        let hash = TemplateHash::for_revision(deployment, revision, attempt);
        (format!("{prefix}-{}", hash.suffix), hash.label_value)
    });
    let is_free = |(name, _): &(String, String)| observed.all_sets().all(|set| set.metadata.name() != name);
    let (name, hash) = candidates.find(is_free).unwrap_or_default();

    let mut set = MachineSet { spec: deployment.spec.set.clone(), ..MachineSet::default() };
    (set.metadata.name, set.metadata.namespace) = (Some(name), deployment.metadata.namespace.clone());
    set.spec.replicas = Some(0);
    set.metadata.set_label(label::TEMPLATE_HASH, &hash);
    if let Some(after) = deployment.rollout_due(observed.now) {
        set.metadata.set_annotation(annotation::ROLLOUT_AFTER, &after.to_string());
    }
    // A later stage of a CertificateRotation sees from this that the set's Machines need replacing.
    if let Some(stage) = deployment.metadata.annotation(annotation::CERTIFICATES) {
        set.metadata.set_annotation(annotation::CERTIFICATES, stage);
    }
    set
}

/// `set` with everything that the deployment propagates. The fields that would need new Machines keep the
/// set's values.
pub(super) fn desired_set(deployment: &MachineDeployment, set: &MachineSet, replicas: usize) -> MachineSet {
    let mut spec = deployment.spec.set.clone();
    spec.replicas = replicas.try_into().ok();
    let existing = set.spec.template.spec.clone();
    spec.template.spec = MachineSpec {
        version: existing.version,
        bootstrap: existing.bootstrap,
        infrastructure_ref: existing.infrastructure_ref,
        failure_domain: existing.failure_domain,
        ..spec.template.spec
    };
    let hash = match set.metadata.label(label::TEMPLATE_HASH) {
        Some(hash) => hash.to_owned(),
        // An adopted set may have no hash yet.
        None => TemplateHash::of(set.metadata.uid()).label_value,
    };
    for labels in [&mut spec.selector.match_labels, &mut spec.template.metadata.labels] {
        labels.insert(label::TEMPLATE_HASH.to_owned(), hash.clone());
    }

    let mut annotations = deployment.metadata.annotations.clone().unwrap_or_default();
    let conflicts = annotation::conflicts_of(super::MachineDeployments::NAME);
    let deployment_only =
        [annotation::CONVERSION_DATA, annotation::KEPT_TEMPLATES, annotation::RELEASE_HOLD, &conflicts];
    annotations.retain(|key, _| {
        PER_SET_ANNOTATIONS
            .iter()
            .chain(&deployment_only)
            .chain(&moves::ANNOTATIONS)
            .all(|excluded| excluded != key)
    });
    for key in PER_SET_ANNOTATIONS {
        annotations.extend(set.metadata.annotation(key).map(|value| (key.to_owned(), value.to_owned())));
    }
    let mut metadata = ObjectMeta {
        name: set.metadata.name.clone(),
        namespace: set.metadata.namespace.clone(),
        labels: Some(spec.template.metadata.labels.clone()),
        annotations: Some(annotations),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, &spec.cluster_name);
    metadata.set_label(label::DEPLOYMENT_NAME, deployment.metadata.name());
    machine_set::add_finalizers(&mut metadata);
    Owner::of(deployment).controlling().add_to(&mut metadata);
    MachineSet { metadata, spec, ..MachineSet::default() }
}
