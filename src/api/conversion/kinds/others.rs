//! The old versions of ClusterResourceSet and its binding, the IPAM kinds, and ExtensionConfig.

use serde_json::{Map, Value, json};

use super::{AGE, CONDITIONS, column, v1beta1};
use crate::conversion::difference::Difference::{
    *, {self},
};
use crate::conversion::{Column, OldVersion, json_path};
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

const POOL_NAME: Column = column("Pool Name", "string", ".spec.poolRef.name");
const POOL_KIND: Column = column("Pool Kind", "string", ".spec.poolRef.kind");

/// The old versions use Kubernetes' own reference types, which are atomic and do not validate their fields.
const ATOMIC: Difference = WithKeywords("", || json!({"x-kubernetes-map-type": "atomic"}));
const UNCHECKED: &[&str] = &["minLength", "maxLength", "pattern"];
const NAME_REF: &[Difference] = &[
    ATOMIC,
    Optional("name"),
    WithoutKeywords("name", UNCHECKED),
    WithKeywords("name", || json!({"default": ""})),
];
const POOL_REF: Difference = Within(
    "spec.poolRef",
    &[
        ATOMIC,
        Optional("apiGroup"),
        WithoutKeywords("apiGroup", UNCHECKED),
        WithoutKeywords("kind", UNCHECKED),
        WithoutKeywords("name", UNCHECKED),
    ],
);

pub(super) const ADDRESS: OldVersion = v1beta1(
    IPAddress::KIND,
    &[column("Address", "string", ".spec.address"), POOL_NAME, POOL_KIND, AGE],
    &[
        Optional("spec"),
        POOL_REF,
        Within("spec.claimRef", NAME_REF),
        WithoutKeywords("spec.prefix", &["format"]),
    ],
);

pub(super) const ALPHA_ADDRESS: OldVersion = ADDRESS.alpha();

const CLAIM_DIFFERENCES: &[Difference] =
    &[Optional("spec"), POOL_REF, Within("status.addressRef", NAME_REF), CONDITIONS];

const CLAIM_COLUMNS: &[Column] = &[POOL_NAME, POOL_KIND, AGE];

pub(super) const CLAIM: OldVersion = v1beta1(IPAddressClaim::KIND, CLAIM_COLUMNS, CLAIM_DIFFERENCES);

pub(super) const ALPHA_CLAIM: OldVersion = v1beta1(
    IPAddressClaim::KIND,
    CLAIM_COLUMNS,
    &[
        Within("", CLAIM_DIFFERENCES),
        OnlyCurrent("status.v1beta2"),
        Custom { to_old: label_with_cluster, to_current: read_cluster_from_label },
        OnlyCurrent("spec.clusterName"),
    ],
)
.alpha()
.with_conversion_data();

/// An annotation that is "false" if the conversion to v1alpha1 added the cluster-name label, so that the conversion
/// back removes the label again.
const HAD_LABEL: &str = "conversion.cluster.x-k8s.io/cluster-name-label-set";

/// v1alpha1 has no `spec.clusterName`, so the name goes into the cluster-name label, unless that is already set.
fn label_with_cluster(claim: &mut Value) {
    let name = claim["spec"]["clusterName"].clone();
    if name.is_string() && claim["metadata"]["labels"][CLUSTER_NAME].is_null() {
        let metadata = json!({"labels": {CLUSTER_NAME: name}, "annotations": {HAD_LABEL: "false"}});
        json_patch::merge(claim, &json!({"metadata": metadata}));
    }
}

fn read_cluster_from_label(claim: &mut Value) {
    let name = claim["metadata"]["labels"][CLUSTER_NAME].clone();
    json_path::insert(claim, "spec.clusterName", name);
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
