//! What a deployment declares about each of its MachineSets.

use capstan_api::names::{annotation, label};
use capstan_api::{MachineDeployment, MachineSet, MachineSpec, MetaExt, ObjectMeta, Owner, generated_name};

use super::Observed;
use crate::machine_set;
use crate::shared::Controller;

pub(super) const FIELD_MANAGER: &str = "capi-machinedeployment";

/// A set's own record. The deployment's annotations of these names are not passed down.
const RECORDS: [&str; 3] =
    [annotation::REVISION, annotation::ROLLOUT_AFTER, "machinedeployment.clusters.x-k8s.io/revision-history"];

/// An empty set for the deployment's template. Its name only looks random: it follows from the revision, so two
/// leaders ask for the same set, and the server makes it once.
pub(super) fn successor(observed: &Observed, revision: u64) -> MachineSet {
    const MAX_STEM_BYTES: usize = 57;
    let deployment = &*observed.deployment;
    let name = deployment.metadata.name();
    let stem = name[..name.floor_char_boundary(MAX_STEM_BYTES)].trim_end_matches('.');
    let sets = || observed.sets.iter().map(|held| &held.set).chain(&observed.other_sets);
    let mut candidates = (0_u32..).map(|attempt| {
        let (hash, suffix) = attempted(deployment, revision, attempt);
        (format!("{stem}-{suffix}"), hash)
    });
    let is_free = |(name, _): &(String, String)| sets().all(|set| set.metadata.name() != name);
    let (name, hash) = candidates.find(is_free).unwrap_or_default();

    let mut set = MachineSet { spec: deployment.spec.set.clone(), ..MachineSet::default() };
    (set.metadata.name, set.metadata.namespace) = (Some(name), deployment.metadata.namespace.clone());
    set.spec.replicas = Some(0);
    set.metadata.set_label(label::TEMPLATE_HASH, &hash);
    if let Some(after) = deployment.rollout_due(observed.now) {
        set.metadata.set_annotation(annotation::ROLLOUT_AFTER, &after.to_string());
    }
    set
}

/// Whether the deployment made the set in this life of its own. A set is born with its finalizer, so nothing else tells
/// a new one from one that was restored.
pub fn has_made(deployment: &MachineDeployment, set: &MachineSet) -> bool {
    const MAX_NAME_CLASHES: u32 = 16;
    let hash = set.metadata.label(label::TEMPLATE_HASH);
    (0..MAX_NAME_CLASHES).any(|attempt| hash == Some(&attempted(deployment, set.revision(), attempt).0))
}

fn attempted(deployment: &MachineDeployment, revision: u64, attempt: u32) -> (String, String) {
    fingerprint(&format!("{}/{revision}/{attempt}", deployment.metadata.uid()))
}

/// A value for the hash label, and the five characters that end it.
fn fingerprint(source: &str) -> (String, String) {
    let seed = generated_name::seed(source);
    let suffix = generated_name::suffix(seed);
    (format!("{}-{suffix}", seed >> 32), suffix)
}

/// The set with all that the deployment passes down in place. What would take new Machines stays as it is.
pub(super) fn declared(deployment: &MachineDeployment, set: &MachineSet, replicas: usize) -> MachineSet {
    let mut spec = deployment.spec.set.clone();
    spec.replicas = replicas.try_into().ok();
    let own = set.spec.template.spec.clone();
    spec.template.spec = MachineSpec {
        version: own.version,
        bootstrap: own.bootstrap,
        infrastructure_ref: own.infrastructure_ref,
        failure_domain: own.failure_domain,
        ..spec.template.spec
    };
    let hash = (set.metadata.label(label::TEMPLATE_HASH))
        .map_or_else(|| fingerprint(set.metadata.uid()).0, str::to_owned);
    for labels in [&mut spec.selector.match_labels, &mut spec.template.metadata.labels] {
        labels.insert(label::TEMPLATE_HASH.to_owned(), hash.clone());
    }

    let mut annotations = deployment.metadata.annotations.clone().unwrap_or_default();
    let conflicts = annotation::conflicts_of(super::Deployments::NAME);
    let private =
        [annotation::CONVERSION_DATA, annotation::KEPT_TEMPLATES, annotation::RELEASE_HOLD, &conflicts];
    annotations.retain(|key, _| !RECORDS.contains(&key.as_str()) && !private.contains(&key.as_str()));
    for key in RECORDS {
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
