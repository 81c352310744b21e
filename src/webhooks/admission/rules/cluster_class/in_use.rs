//! Refuses the deletion of a ClusterClass that Clusters use, and changes that would break those Clusters.

use capstan_api::cluster_class::ClusterClassSpec;
use capstan_api::conditions::name_some;
use capstan_api::{Key, MetaExt, ObjectMeta};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fit;
use crate::admission::field::Field;
use crate::admission::findings::Findings;
use crate::admission::related::{ClusterOfClass, ObjectsToRead, RelatedObjects};

/// The fields of a class that [`fit`] reads. The Clusters are listed only if one of them changes, or on deletion.
const RELIED_ON: [&str; 3] = ["spec.controlPlane", "spec.workers", "spec.kubernetesVersions"];

/// On deletion, `class` is unset.
pub(in crate::admission::rules) fn objects_to_read(class: &Field, stored: &Field) -> ObjectsToRead {
    let matters =
        !class.is_set() || RELIED_ON.iter().any(|path| class.at(path).value != stored.at(path).value);
    let key: Option<Key> = ObjectMeta::deserialize(stored.at("metadata").value).ok().map(|it| it.key());
    ObjectsToRead { clusters_of_class: key.filter(|_| matters), ..ObjectsToRead::default() }
}

pub(in crate::admission::rules) fn validate_with_clusters(
    class: &Field,
    stored: &Field,
    related: &RelatedObjects,
    findings: &mut Findings,
) {
    if related.clusters.is_empty() {
        return;
    }
    if !class.is_set() {
        let keys: Vec<String> = related.clusters.iter().map(|cluster| cluster.key.to_string()).collect();
        let clusters = name_some("Cluster", &keys.iter().map(String::as_str).collect::<Vec<_>>());
        let message =
            format!("cannot be deleted while it is used by {clusters}: delete or rebase its Clusters first");
        return findings.forbidden(&class.at("metadata.name"), message);
    }
    let read = |class: &Field| ClusterClassSpec::deserialize(class.at("spec").value);
    let Ok(desired) = read(class) else { return };
    let former = read(stored).ok();
    for cluster in &related.clusters {
        let mut faults = faults_under(cluster, &desired);
        if let Some(former) = former.as_ref().filter(|_| !faults.is_empty()) {
            faults.drop_preexisting(&faults_under(cluster, former));
        }
        for line in faults.lines() {
            findings.forbidden(
                &class.at("spec"),
                format!("this would break Cluster {}, so change that first: {line}", cluster.key),
            );
        }
    }
}

/// The faults that the Cluster's topology has under this class.
fn faults_under(cluster: &ClusterOfClass, class: &ClusterClassSpec) -> Findings {
    let topology: Value = serde_json::from_str(&cluster.topology).unwrap_or_default();
    let (cluster, mut findings) = (json!({"spec": {"topology": topology}}), Findings::default());
    let topology = Field::root(&cluster).at("spec.topology");
    fit::validate_version(&topology, class, &mut findings);
    fit::validate_settings(&topology, class, &mut findings);
    findings
}
