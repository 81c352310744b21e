//! Resource sets, addresses and extensions.

use serde_json::{Map, Value, json};

use super::{AGE, CONDITIONS, v1beta1};
use crate::conversion::step::Step::{self, *};
use crate::conversion::{OldVersion, tree};
use crate::names::label::CLUSTER_NAME;
use crate::{
    ClusterResourceSet, ClusterResourceSetBinding, ExtensionConfig, IPAddress, IPAddressClaim, Resource,
};

pub(super) const RESOURCE_SET: OldVersion =
    v1beta1(ClusterResourceSet::KIND, &[AGE], &[Optional("spec"), Optional("spec.resources"), CONDITIONS]);

pub(super) const BINDING: OldVersion =
    v1beta1(ClusterResourceSetBinding::KIND, &[AGE], &[Optional("spec"), Optional("spec.clusterName")]);

pub(super) const EXTENSION: OldVersion =
    v1beta1(ExtensionConfig::KIND, &[AGE], &[Optional("spec"), CONDITIONS]).alpha();

const POOL_NAME: [&str; 3] = ["Pool Name", "string", ".spec.poolRef.name"];
const POOL_KIND: [&str; 3] = ["Pool Kind", "string", ".spec.poolRef.kind"];

/// The old versions have Kubernetes' own references.
const ATOMIC: Step = With("", || json!({"x-kubernetes-map-type": "atomic"}));
const UNCHECKED: &[&str] = &["minLength", "maxLength", "pattern"];
const NAME_REF: &[Step] =
    &[ATOMIC, Optional("name"), Without("name", UNCHECKED), With("name", || json!({"default": ""}))];
const POOL_REF: Step = Within(
    "spec.poolRef",
    &[
        ATOMIC,
        Optional("apiGroup"),
        Without("apiGroup", UNCHECKED),
        Without("kind", UNCHECKED),
        Without("name", UNCHECKED),
    ],
);

pub(super) const ADDRESS: OldVersion = v1beta1(
    IPAddress::KIND,
    &[["Address", "string", ".spec.address"], POOL_NAME, POOL_KIND, AGE],
    &[Optional("spec"), POOL_REF, Within("spec.claimRef", NAME_REF), Without("spec.prefix", &["format"])],
);

pub(super) const ALPHA_ADDRESS: OldVersion = ADDRESS.alpha();

const CLAIM_STEPS: &[Step] = &[Optional("spec"), POOL_REF, Within("status.addressRef", NAME_REF), CONDITIONS];

const CLAIM_COLUMNS: &[[&str; 3]] = &[POOL_NAME, POOL_KIND, AGE];

pub(super) const CLAIM: OldVersion = v1beta1(IPAddressClaim::KIND, CLAIM_COLUMNS, CLAIM_STEPS);

pub(super) const ALPHA_CLAIM: OldVersion = v1beta1(
    IPAddressClaim::KIND,
    CLAIM_COLUMNS,
    &[
        Within("", CLAIM_STEPS),
        OnlyCurrent("status.v1beta2"),
        Special { down: label_with_cluster, up: read_cluster_from_label },
        OnlyCurrent("spec.clusterName"),
    ],
)
.alpha()
.stashing();

/// "false" if the object has its cluster-name label only in v1alpha1.
const HAD_LABEL: &str = "conversion.cluster.x-k8s.io/cluster-name-label-set";

fn label_with_cluster(claim: &mut Value) {
    let name = claim["spec"]["clusterName"].clone();
    if name.is_string() && claim["metadata"]["labels"][CLUSTER_NAME].is_null() {
        let metadata = json!({"labels": {CLUSTER_NAME: name}, "annotations": {HAD_LABEL: "false"}});
        json_patch::merge(claim, &json!({"metadata": metadata}));
    }
}

fn read_cluster_from_label(claim: &mut Value) {
    let name = claim["metadata"]["labels"][CLUSTER_NAME].clone();
    tree::insert(claim, "spec.clusterName", name);
    let mut remove = |map: &str, key: &str| {
        let metadata = claim.get_mut("metadata")?.as_object_mut()?;
        let removed = metadata.get_mut(map)?.as_object_mut()?.remove(key);
        metadata.retain(|name, value| name != map || !value.as_object().is_some_and(Map::is_empty));
        removed
    };
    if remove("annotations", HAD_LABEL).is_some_and(|had_label| had_label == "false") {
        remove("labels", CLUSTER_NAME);
    }
}
