//! What a provider's CRD says: the contract that a kind follows, and the API version to read it at.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::api::names::label;
use crate::api::{Kind, MetaExt, ObjectMeta, Resource};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contract {
    V1Beta1,
    V1Beta2,
}

impl Contract {
    /// For a reader who may not see the CRD. Only v1beta2 has `status.initialization`, and an object that lacks it
    /// under v1beta2 has not come up, which is what v1beta1's missing fields say too.
    pub fn guess(object: &serde_json::Value) -> Self {
        if object["status"]["initialization"].is_object() { Self::V1Beta2 } else { Self::V1Beta1 }
    }
}

/// A CustomResourceDefinition without its schemas.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Definition {
    metadata: ObjectMeta,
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
    conversion: serde_json::Value,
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
    subresources: serde_json::Value,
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

impl Resource for Definition {
    const KIND: Kind =
        Kind::new("apiextensions.k8s.io", "v1", "CustomResourceDefinition", "customresourcedefinitions");

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl Definition {
    /// Null if it has none.
    pub fn conversion_webhook(&self) -> &serde_json::Value {
        &self.spec.conversion["webhook"]
    }

    pub fn storage_version(&self) -> Option<&str> {
        self.spec.versions.iter().find(|version| version.storage).map(|version| version.name.as_str())
    }

    /// The versions in which etcd may hold objects.
    pub fn stored_versions(&self) -> &[String] {
        self.status.stored_versions.as_deref().unwrap_or_default()
    }

    pub fn storing_only(&self, version: &str) -> Self {
        let status = Status { stored_versions: Some(vec![version.to_owned()]), ..self.status.clone() };
        Self { status, ..self.clone() }
    }

    pub fn has_status(&self, name: &str) -> bool {
        self.spec.versions.iter().any(|it| it.name == name && it.subresources["status"].is_object())
    }

    /// Those of `api_versions` that it no longer has, and if `with_unserved`, those that it has and does not serve.
    pub fn obsolete(&self, api_versions: &[String], with_unserved: bool) -> Vec<String> {
        let is_obsolete = |api_version: &&String| {
            let name = api_version.strip_prefix(&self.spec.group).and_then(|rest| rest.strip_prefix('/'));
            let stands =
                |version: &Version| name == Some(&version.name) && (version.served || !with_unserved);
            !self.spec.versions.iter().any(stands)
        };
        BTreeSet::from_iter(api_versions.iter().filter(is_obsolete).cloned()).into_iter().collect()
    }

    fn in_force<'a>(
        group: &str,
        kind: &str,
        mut definitions: impl Iterator<Item = &'a Self>,
    ) -> Result<&'a Self, Unusable> {
        match definitions.find(|definition| definition.is_established()) {
            Some(definition) if definition.spec.scope == "Namespaced" => Ok(definition),
            Some(definition) => Err(definition.unsupported("is not namespaced")),
            None => Err(Unusable::not_installed(group, kind)),
        }
    }

    /// Newest first, each with the label that declares it and that label's value.
    fn contracts(&self) -> impl Iterator<Item = (Contract, &'static str, &str)> {
        let labels =
            [(Contract::V1Beta2, label::CONTRACT_V1BETA2), (Contract::V1Beta1, label::CONTRACT_V1BETA1)];
        labels.into_iter().filter_map(|(contract, key)| {
            Some((contract, key, self.metadata.label(key).filter(|versions| !versions.is_empty())?))
        })
    }

    fn serves(&self, name: &str) -> bool {
        self.spec.versions.iter().any(|version| version.served && version.name == name)
    }

    fn kind_at(&self, version: &str) -> Kind {
        let Spec { group, names, .. } = self.spec.clone();
        Kind {
            group: group.into(),
            version: version.to_owned().into(),
            name: names.kind.into(),
            plural: names.plural.into(),
        }
    }

    fn unsupported(&self, problem: &str) -> Unusable {
        Unusable {
            reason: "ContractNotSupported",
            message: format!("CRD {} {problem}", self.metadata.name()),
        }
    }

    pub fn is_established(&self) -> bool {
        let mut conditions = self.status.conditions.iter().flatten();
        conditions.any(|condition| condition.r#type == "Established" && condition.status == "True")
    }
}

/// Why nothing is known about a provider's object. This never means that the object is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unusable {
    /// A condition reason.
    pub reason: &'static str,
    pub message: String,
}

impl Unusable {
    pub const UNREADABLE: &str = "ObjectUnreadable";

    pub fn unreadable(message: String) -> Self {
        Self { reason: Self::UNREADABLE, message }
    }

    pub fn not_installed(group: &str, kind: &str) -> Self {
        let message = format!("No CRD defines {kind}.{group}: install its provider");
        Self { reason: "ProviderNotInstalled", message }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderKind {
    pub kind: Kind,
    pub contract: Contract,
}

impl ProviderKind {
    /// `definitions` are the CRDs that claim this kind. At most one of them is established.
    pub fn resolve<'a>(
        group: &str,
        kind: &str,
        definitions: impl Iterator<Item = &'a Definition>,
    ) -> Result<Self, Unusable> {
        let definition = Definition::in_force(group, kind, definitions)?;
        let Some((contract, key, versions)) = definition.contracts().next() else {
            let (new, old) = (label::CONTRACT_V1BETA2, label::CONTRACT_V1BETA1);
            return Err(definition.unsupported(&format!("has neither label {new} nor {old}")));
        };
        let served = versions.split('_').filter(|name| definition.serves(name));
        let Some(version) = served.max_by_key(|name| precedence(name)) else {
            return Err(definition.unsupported(&format!("serves none of the versions in its label {key}")));
        };
        Ok(Self { kind: definition.kind_at(version), contract })
    }

    /// [`Self::resolve`], for a reference that names the version. The CRD then needs no contract label.
    pub fn resolve_at<'a>(
        group: &str,
        version: &str,
        kind: &str,
        definitions: impl Iterator<Item = &'a Definition>,
    ) -> Result<Self, Unusable> {
        let definition = Definition::in_force(group, kind, definitions)?;
        if !definition.serves(version) {
            return Err(definition.unsupported(&format!("does not serve {version}")));
        }
        let own = definition.contracts().find(|(.., versions)| versions.split('_').any(|it| it == version));
        let contract =
            own.or(definition.contracts().next()).map_or(Contract::V1Beta2, |(contract, ..)| contract);
        Ok(Self { kind: definition.kind_at(version), contract })
    }
}

/// Kubernetes' order: stable above beta above alpha, then by number. Other names come last, alphabetically.
fn precedence(version: &str) -> (Option<(u8, u32, u32)>, Reverse<&str>) {
    let rank = version.strip_prefix('v').and_then(|rest| {
        let (stage, (major, minor)) = (rest.split_once("alpha").map(|parts| (0, parts)))
            .or_else(|| rest.split_once("beta").map(|parts| (1, parts)))
            .unwrap_or((2, (rest, "0")));
        Some((stage, major.parse().ok()?, minor.parse().ok()?))
    });
    (rank, Reverse(version))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn definition(labels: Value, established: &str) -> Definition {
        let served = ["v1alpha9", "v1beta1", "v1beta2", "v1beta10", "v1"];
        serde_json::from_value(json!({
            "metadata": {"name": "geese.example.com", "labels": labels},
            "spec": {
                "group": "example.com", "scope": "Namespaced", "names": {"kind": "Goose", "plural": "geese"},
                "versions": served.map(|name| json!({"name": name, "served": true})),
            },
            "status": {"conditions": [{"type": "Established", "status": established}]},
        }))
        .unwrap()
    }

    fn resolve(labels: Value, established: &str) -> Result<(Contract, String), &'static str> {
        let found =
            ProviderKind::resolve("example.com", "Goose", [&definition(labels, established)].into_iter());
        found.map(|found| (found.contract, found.kind.version.to_string())).map_err(|error| error.reason)
    }

    #[test]
    fn the_label_key_gives_the_contract_and_its_value_the_version() {
        let (old, new) = (label::CONTRACT_V1BETA1, label::CONTRACT_V1BETA2);
        for (labels, contract, version) in [
            (json!({old: "v1beta1_v1beta2"}), Contract::V1Beta1, "v1beta2"),
            (json!({old: "v1", new: "v1alpha9"}), Contract::V1Beta2, "v1alpha9"),
            (json!({old: "v1beta1", new: ""}), Contract::V1Beta1, "v1beta1"),
            (json!({new: "v1beta10_v1beta2_v1alpha9"}), Contract::V1Beta2, "v1beta10"),
            (json!({new: "v1_v1beta10_v2"}), Contract::V1Beta2, "v1"),
        ] {
            assert_eq!(resolve(labels, "True"), Ok((contract, version.to_owned())));
        }
    }

    #[test]
    fn a_named_version_has_the_contract_that_lists_it_or_else_the_newest() {
        let both = definition(
            json!({label::CONTRACT_V1BETA1: "v1alpha9_v1beta1", label::CONTRACT_V1BETA2: "v1beta2"}),
            "True",
        );
        let at = |version| {
            ProviderKind::resolve_at("example.com", version, "Goose", [&both].into_iter()).unwrap().contract
        };
        assert_eq!(
            ["v1beta1", "v1beta2", "v1"].map(at),
            [Contract::V1Beta1, Contract::V1Beta2, Contract::V1Beta2]
        );
    }

    #[test]
    fn a_crd_that_cannot_be_used_says_why() {
        let new = label::CONTRACT_V1BETA2;
        assert_eq!(resolve(json!({new: "v1"}), "False"), Err("ProviderNotInstalled"));
        assert_eq!(resolve(json!({}), "True"), Err("ContractNotSupported"));
        assert_eq!(resolve(json!({new: "v7"}), "True"), Err("ContractNotSupported"));
    }
}
