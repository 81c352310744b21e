//! What a provider's CRD says: the contract that a kind follows, and the API version to read it at.

use std::cmp::Reverse;

use crate::names::label;
use crate::{CustomResourceDefinition, Kind, MetaExt};

/// A version of Cluster API's provider contract.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contract {
    V1Beta1,
    V1Beta2,
}

impl Contract {
    /// Guesses the contract from an object, for a user who is not allowed to read the CRD.
    ///
    /// Only v1beta2 has `status.initialization`. A v1beta2 object that lacks it is taken for v1beta1. That is harmless,
    /// because the object is not provisioned yet, and reading v1beta1's absent fields gives the same answer.
    pub fn guess(object: &serde_json::Value) -> Self {
        if object["status"]["initialization"].is_object() { Self::V1Beta2 } else { Self::V1Beta1 }
    }
}

const NOT_NAMESPACED: &str = "is not namespaced";

/// The established CRD among `definitions`, which must be namespaced.
fn established_crd<'a>(
    group: &str,
    kind: &str,
    mut definitions: impl Iterator<Item = &'a CustomResourceDefinition>,
) -> Result<&'a CustomResourceDefinition, LookupError> {
    match definitions.find(|definition| definition.is_established()) {
        Some(definition) if definition.is_namespaced() => Ok(definition),
        Some(definition) => Err(unsupported(definition, NOT_NAMESPACED)),
        None => Err(LookupError::not_installed(group, kind)),
    }
}

/// A label with which a CRD declares a contract.
struct ContractLabel<'a> {
    contract: Contract,
    key: &'static str,
    /// The API versions that follow the contract, separated by `_`.
    versions: &'a str,
}

/// The CRD's contract labels that have a value, newest contract first.
fn contract_labels(definition: &CustomResourceDefinition) -> impl Iterator<Item = ContractLabel<'_>> {
    let labels = [(Contract::V1Beta2, label::CONTRACT_V1BETA2), (Contract::V1Beta1, label::CONTRACT_V1BETA1)];
    labels.into_iter().filter_map(|(contract, key)| {
        let versions = definition.metadata.label(key).filter(|versions| !versions.is_empty())?;
        Some(ContractLabel { contract, key, versions })
    })
}

fn unsupported(definition: &CustomResourceDefinition, problem: &str) -> LookupError {
    LookupError {
        reason: "ContractNotSupported",
        message: format!("CRD {} {problem}", definition.metadata.name()),
    }
}

/// Why an external object or its kind could not be looked up. This never means that the object is gone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LookupError {
    /// A condition reason.
    pub reason: &'static str,
    pub message: String,
}

impl LookupError {
    pub const UNREADABLE: &str = "ObjectUnreadable";

    pub fn unreadable(message: String) -> Self {
        Self { reason: Self::UNREADABLE, message }
    }

    pub fn is_cluster_scoped(&self) -> bool {
        self.message.ends_with(NOT_NAMESPACED)
    }

    pub fn not_installed(group: &str, kind: &str) -> Self {
        let message = format!("No CRD defines {kind}.{group}: install its provider");
        Self { reason: "ProviderNotInstalled", message }
    }
}

/// A provider's kind at the API version to read it at, and the contract that this version follows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProviderKind {
    pub kind: Kind,
    pub contract: Contract,
}

impl ProviderKind {
    /// Picks the newest contract that the CRD declares, and the highest served version in that contract's label.
    /// `definitions` are the CRDs that have this group and kind. At most one of them is established.
    pub fn resolve<'a>(
        group: &str,
        kind: &str,
        definitions: impl Iterator<Item = &'a CustomResourceDefinition>,
    ) -> Result<Self, LookupError> {
        let definition = established_crd(group, kind, definitions)?;
        let Some(ContractLabel { contract, key, versions }) = contract_labels(definition).next() else {
            let (new, old) = (label::CONTRACT_V1BETA2, label::CONTRACT_V1BETA1);
            return Err(unsupported(definition, &format!("has neither label {new} nor {old}")));
        };
        let served = versions.split('_').filter(|name| definition.serves(name));
        let Some(version) = served.max_by_key(|name| precedence(name)) else {
            return Err(unsupported(definition, &format!("serves none of the versions in its label {key}")));
        };
        Ok(Self { kind: definition.kind_at(version), contract })
    }

    /// Like [`Self::resolve`], for a reference that names the version. The contract is the one whose label lists that
    /// version, or else the newest that the CRD declares, or else v1beta2.
    pub fn resolve_at<'a>(
        group: &str,
        version: &str,
        kind: &str,
        definitions: impl Iterator<Item = &'a CustomResourceDefinition>,
    ) -> Result<Self, LookupError> {
        let definition = established_crd(group, kind, definitions)?;
        if !definition.serves(version) {
            return Err(unsupported(definition, &format!("does not serve {version}")));
        }
        let listing =
            contract_labels(definition).find(|label| label.versions.split('_').any(|name| name == version));
        let newest = contract_labels(definition).next();
        let contract = listing.or(newest).map_or(Contract::V1Beta2, |label| label.contract);
        Ok(Self { kind: definition.kind_at(version), contract })
    }
}

/// A sort key for API versions, in Kubernetes' order: stable above beta above alpha, then by number. Other names rank
/// below those, in alphabetical order.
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

    fn definition(labels: Value, established: &str) -> CustomResourceDefinition {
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
