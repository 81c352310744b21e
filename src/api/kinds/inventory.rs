//! clusterctl's list of the providers that are installed.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::names::label;
use crate::{ObjectMeta, Resource, resource};

/// One installed provider. The object's name is the value of the provider label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Provider {
    pub metadata: ObjectMeta,
    pub provider_name: String,
    pub r#type: String,
    pub version: String,
}

resource!(Provider, "clusterctl.cluster.x-k8s.io", "v1alpha3", "providers");

/// The CRD of [`Provider`]. The kind belongs to clusterctl, which installs the CRD on first use, and accepts any
/// existing CRD that serves this version.
pub fn crd() -> Value {
    let (kind, text) = (Provider::KIND, json!({"type": "string"}));
    let fields = json!({"providerName": text, "type": text, "version": text, "watchedNamespace": text});
    json!({
        "metadata": {"name": format!("{}.{}", kind.plural, kind.group), "labels": {label::CLUSTERCTL_CORE: "inventory"}},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {"kind": kind.name, "plural": kind.plural, "categories": ["cluster-api"]},
            "versions": [{
                "name": kind.version,
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "properties": fields}},
                "additionalPrinterColumns": [
                    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
                    {"name": "Type", "type": "string", "jsonPath": ".type"},
                    {"name": "Provider", "type": "string", "jsonPath": ".providerName"},
                    {"name": "Version", "type": "string", "jsonPath": ".version"},
                ],
            }],
        },
    })
}
