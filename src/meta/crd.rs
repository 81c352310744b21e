//! The parts of a CustomResourceDefinition that Capstan reads.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::caching::Caching;
use crate::{Index, Key, Kind, ObjectMeta, resource};

/// A CustomResourceDefinition without its schemas.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CustomResourceDefinition {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Spec {
    group: String,
    names: Names,
    scope: String,
    versions: Vec<Version>,
    conversion: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Names {
    kind: String,
    plural: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Version {
    name: String,
    served: bool,
    #[serde(default)]
    storage: bool,
    #[serde(default)]
    subresources: Value,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    conditions: Option<Vec<Condition>>,
    stored_versions: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

resource!(
    CustomResourceDefinition,
    "apiextensions.k8s.io",
    "v1",
    "customresourcedefinitions",
    scope = ClusterResourceScope,
    // One CRD can be a megabyte, so the pages are small.
    caching = Caching { page_size: 10, indexes, ..Caching::KNOWN_FIELDS }
);

fn indexes(_: &Key, object: &Value) -> Vec<Index> {
    let defined = Index::text(&object["spec"]["group"]).zip(Index::text(&object["spec"]["names"]["kind"]));
    Vec::from_iter(defined.map(|(group, kind)| CustomResourceDefinition::of_kind(group, kind)))
}

impl CustomResourceDefinition {
    /// The index of the CRDs that define a kind. At most one of them is established.
    pub fn of_kind(group: &str, kind: &str) -> Index {
        Index::new("kind", Key::new(group, kind))
    }

    /// `spec.conversion.webhook`, or null if the CRD has none.
    pub fn conversion_webhook(&self) -> &Value {
        &self.spec.conversion["webhook"]
    }

    pub fn storage_version(&self) -> Option<&str> {
        self.spec.versions.iter().find(|version| version.storage).map(|version| version.name.as_str())
    }

    /// The kind at a version that is served, by preference the storage version. `None` if it has no namespace.
    pub fn namespaced_kind(&self) -> Option<Kind> {
        let version = self.spec.versions.iter().filter(|it| it.served).max_by_key(|it| it.storage)?;
        self.is_namespaced().then(|| self.kind_at(&version.name))
    }

    /// The versions in which etcd may hold objects.
    pub fn stored_versions(&self) -> &[String] {
        self.status.stored_versions.as_deref().unwrap_or_default()
    }

    /// A copy whose `status.storedVersions` lists only `version`.
    pub fn storing_only(&self, version: &str) -> Self {
        let status = Status { stored_versions: Some(vec![version.to_owned()]), ..self.status.clone() };
        Self { status, ..self.clone() }
    }

    /// Whether the version with this name has the status subresource.
    pub fn has_status(&self, name: &str) -> bool {
        self.spec.versions.iter().any(|it| it.name == name && it.subresources["status"].is_object())
    }

    /// Returns those of `api_versions` that the CRD does not list. If `with_unserved` is true, it also returns those
    /// that the CRD lists but does not serve.
    pub fn obsolete(&self, api_versions: &[String], with_unserved: bool) -> Vec<String> {
        let is_obsolete = |api_version: &&String| {
            let name = api_version.strip_prefix(&self.spec.group).and_then(|rest| rest.strip_prefix('/'));
            let is_usable =
                |version: &Version| name == Some(&version.name) && (version.served || !with_unserved);
            !self.spec.versions.iter().any(is_usable)
        };
        BTreeSet::from_iter(api_versions.iter().filter(is_obsolete).cloned()).into_iter().collect()
    }

    pub fn is_namespaced(&self) -> bool {
        self.spec.scope == "Namespaced"
    }

    pub fn serves(&self, name: &str) -> bool {
        self.spec.versions.iter().any(|version| version.served && version.name == name)
    }

    pub fn kind_at(&self, version: &str) -> Kind {
        let Spec { group, names, .. } = self.spec.clone();
        Kind {
            group: group.into(),
            version: version.to_owned().into(),
            name: names.kind.into(),
            plural: names.plural.into(),
        }
    }

    pub fn is_established(&self) -> bool {
        let mut conditions = self.status.conditions.iter().flatten();
        conditions.any(|condition| condition.r#type == "Established" && condition.status == "True")
    }
}
