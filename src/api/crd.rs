//! Builds a CustomResourceDefinition from a kind's Rust type: its schema, names, labels, subresources and columns.

use schemars::JsonSchema;
use serde_json::{Value, json};

use crate::names::{label, provider};
use crate::{Kind, Resource, schema};

/// The priority of a column that only `kubectl get -o wide` shows.
const WIDE: u8 = 10;

/// A builder for the CRD of one kind, with the current API version only.
pub struct Crd {
    kind: Kind,
    schema: Value,
    labels: Value,
    names: Value,
    scope: &'static str,
    subresources: Value,
    columns: Vec<Value>,
}

impl Crd {
    /// `provider` is clusterctl's name for the kind's provider. Unless that is the core provider, the CRD gets the
    /// label that declares contract v1beta2.
    pub fn of<K: Resource + JsonSchema>(provider: &str) -> Self {
        let kind = K::KIND;
        let mut schema = schema::of::<K>();
        schema["properties"]["apiVersion"] =
            json!({"type": "string", "description": "The group and version of this object."});
        schema["properties"]["kind"] = json!({"type": "string", "description": "The kind of this object."});
        let mut labels = json!({ label::PROVIDER: provider, label::CLUSTERCTL: "" });
        if provider != provider::CORE {
            labels[label::CONTRACT_V1BETA2] = json!(kind.version);
        }
        let names = json!({
            "kind": kind.name,
            "listKind": format!("{}List", kind.name),
            "singular": kind.name.to_lowercase(),
            "plural": kind.plural,
            "categories": ["cluster-api"],
        });
        let subresources =
            if schema["properties"]["status"].is_object() { json!({ "status": {} }) } else { json!({}) };
        let scope = if K::is_namespaced() { "Namespaced" } else { "Cluster" };
        Self { kind, schema, labels, names, scope, subresources, columns: Vec::new() }
    }

    pub fn short_name(mut self, name: &str) -> Self {
        match self.names["shortNames"].as_array_mut() {
            Some(names) => names.push(name.into()),
            None => self.names["shortNames"] = json!([name]),
        }
        self
    }

    /// Has `clusterctl move` take the kind's objects along, although they belong to no Cluster or ClusterClass.
    pub fn moved_by_clusterctl(mut self) -> Self {
        self.labels[label::CLUSTERCTL_MOVE] = json!("");
        self
    }

    /// For Capstan's own state, which `kubectl get cluster-api` need not show and `kubectl delete` must not sweep up.
    pub fn without_category(mut self) -> Self {
        if let Some(names) = self.names.as_object_mut() {
            names.remove("categories");
        }
        self
    }

    /// Serves the scale subresource from `replicas`, and from `status.selector` if the kind has one.
    pub fn scalable(mut self) -> Self {
        let mut scale =
            json!({ "specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas" });
        if self.schema.pointer("/properties/status/properties/selector").is_some() {
            scale["labelSelectorPath"] = json!(".status.selector");
        }
        self.subresources["scale"] = scale;
        self
    }

    /// Adds a column to `kubectl get`. `type` is `string`, `integer`, `boolean` or `date`.
    pub fn column(mut self, name: &str, r#type: &str, path: &str) -> Self {
        self.columns.push(json!({ "name": name, "type": r#type, "jsonPath": path }));
        self
    }

    /// Shows the column added last only with `-o wide`.
    pub fn wide(mut self) -> Self {
        if let Some(column) = self.columns.last_mut() {
            column["priority"] = json!(WIDE);
        }
        self
    }

    pub fn condition_column(self, name: &str, condition: &str) -> Self {
        self.column(name, "string", &format!(r#".status.conditions[?(@.type=="{condition}")].status"#))
    }

    /// Adds a column with the value of the cluster-name label.
    pub fn cluster_column(self) -> Self {
        self.column("Cluster", "string", r".metadata.labels['cluster\.x-k8s\.io/cluster-name']")
    }

    /// Adds a column with the ClusterClass that owns the object. It is for templates.
    pub fn class_column(self) -> Self {
        self.column("ClusterClass", "string", r#".metadata.ownerReferences[?(@.kind=="ClusterClass")].name"#)
    }

    pub fn replica_columns(self) -> Self {
        self.column("Desired", "integer", ".spec.replicas")
            .column("Current", "integer", ".status.replicas")
            .column("Ready", "integer", ".status.readyReplicas")
            .column("Available", "integer", ".status.availableReplicas")
            .column("Up-to-date", "integer", ".status.upToDateReplicas")
    }

    pub fn paused_column(self) -> Self {
        self.condition_column("Paused", "Paused").wide()
    }

    pub fn age_column(self) -> Self {
        self.column("Age", "date", ".metadata.creationTimestamp")
    }

    pub fn build(self) -> Value {
        json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {
                "name": format!("{}.{}", self.kind.plural, self.kind.group),
                "labels": self.labels,
                // Deleting a CRD deletes clusters, so no installer may prune one.
                "annotations": {
                    "helm.sh/resource-policy": "keep",
                    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
                    "kustomize.toolkit.fluxcd.io/prune": "disabled",
                },
            },
            "spec": {
                "group": self.kind.group,
                "names": self.names,
                "scope": self.scope,
                "versions": [{
                    "name": self.kind.version,
                    "served": true,
                    "storage": true,
                    "additionalPrinterColumns": self.columns,
                    "subresources": self.subresources,
                    "schema": { "openAPIV3Schema": self.schema },
                }],
            },
        })
    }
}
