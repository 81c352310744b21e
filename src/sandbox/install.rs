//! Installs what the Helm chart would install for a manager: a ServiceAccount with the chart's RBAC rules, and the
//! webhook configurations.

use std::net::SocketAddr;

use anyhow::Result;
use capstan_webhooks::admission::{HOOKS, Hook};
use capstan_webhooks::guard;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::client::{Client, text, with_retries};

const NAMESPACE: &str = "capi-system";
const ACCOUNT: &str = "capi-manager";
const SERVICE: &str = "capi-webhook-service";
const RBAC: &str = "rbac.authorization.k8s.io";
const TOKEN_SECONDS: u32 = 10 * 365 * 24 * 60 * 60;

/// The groups of the chart's RBAC rules that a manager needs without leader election or authenticated metrics.
#[derive(Deserialize)]
struct Rules {
    fleet: Value,
    definitions: Value,
    injection: Value,
    migration: Value,
    certificate: Value,
}

/// Creates the manager's ServiceAccount and RBAC, and returns its kubeconfig. `server` is the `cluster` entry for that
/// kubeconfig.
pub(super) async fn authorize_manager(client: &Client, server: Value) -> Result<Value> {
    let core = format!("/api/v1/namespaces/{NAMESPACE}");
    apply_named(client, &core, json!({"apiVersion": "v1", "kind": "Namespace"})).await?;
    let account = format!("{core}/serviceaccounts/{ACCOUNT}");
    apply_named(client, &account, json!({"apiVersion": "v1", "kind": "ServiceAccount"})).await?;

    let rules: Rules = serde_saphyr::from_str(include_str!("embedded/rules.yaml"))?;
    let providers =
        json!({"clusterRoleSelectors": [{"matchLabels": {"cluster.x-k8s.io/aggregate-to-manager": "true"}}]});
    let (own, everywhere) =
        ((format!("namespaces/{NAMESPACE}/role"), "Role"), ("clusterrole".to_owned(), "ClusterRole"));
    for (name, (collection, kind), field, content) in [
        ("certificate", &own, "rules", rules.certificate),
        ("providers", &everywhere, "aggregationRule", providers),
        ("definitions", &everywhere, "rules", rules.definitions),
        ("injection", &everywhere, "rules", rules.injection),
        ("migration", &everywhere, "rules", rules.migration),
        ("fleet", &everywhere, "rules", rules.fleet),
    ] {
        let (name, version) = (format!("capstan-sandbox-{name}"), format!("{RBAC}/v1"));
        let role = json!({"apiVersion": version, "kind": kind, field: content});
        apply_named(client, &format!("/apis/{version}/{collection}s/{name}"), role).await?;
        let binding = json!({
            "apiVersion": version,
            "kind": format!("{kind}Binding"),
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE}],
        });
        apply_named(client, &format!("/apis/{version}/{collection}bindings/{name}"), binding).await?;
    }

    let request = json!({"spec": {"expirationSeconds": TOKEN_SECONDS}});
    let granted = client.create(&format!("{account}/token"), &request).await?;
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "sandbox", "cluster": server}],
        "users": [{"name": ACCOUNT, "user": {"token": text(&granted["status"]["token"])}}],
        "contexts": [{"name": ACCOUNT, "context": {"cluster": "sandbox", "user": ACCOUNT, "namespace": NAMESPACE}}],
        "current-context": ACCOUNT,
    }))
}

/// Capstan's CRDs, with their conversion webhooks pointed at the manager's port.
pub(super) fn crds(manager: SocketAddr) -> Vec<Value> {
    let mut crds = capstan_api::crds();
    let ports = crds
        .iter_mut()
        .filter_map(|crd| crd.pointer_mut("/spec/conversion/webhook/clientConfig/service/port"));
    ports.for_each(|port| *port = manager.port().into());
    crds
}

/// Creates the webhook Service and configurations. They have no CA bundle, because the manager injects that when it
/// starts.
pub(super) async fn register_webhooks(client: &Client, manager: SocketAddr) -> Result<()> {
    let spec = json!({"type": "ExternalName", "externalName": manager.ip()});
    let service = json!({"apiVersion": "v1", "kind": "Service", "spec": spec});
    apply_named(client, &format!("/api/v1/namespaces/{NAMESPACE}/services/{SERVICE}"), service).await?;

    let service = json!({"name": SERVICE, "namespace": NAMESPACE, "port": manager.port()});
    for (r#type, is_mutating) in [("Mutating", true), ("Validating", false)] {
        let mut hooks = admission_webhooks(is_mutating, &service)?;
        if !is_mutating {
            hooks.extend(guard_webhooks(&service)?);
        }
        let (version, lower) = ("admissionregistration.k8s.io/v1", r#type.to_lowercase());
        let path = format!("/apis/{version}/{lower}webhookconfigurations/capi-{lower}-webhook-configuration");
        let kind = format!("{type}WebhookConfiguration");
        apply_named(client, &path, json!({"apiVersion": version, "kind": kind, "webhooks": hooks})).await?;
    }
    Ok(())
}

/// Installs the admission policies behind a FleetPolicy's `deletionProtection`. They need no manager.
pub(super) async fn protect_from_deletion(client: &Client) -> Result<()> {
    const VERSION: &str = "admissionregistration.k8s.io/v1";
    let entries: Vec<Value> = serde_saphyr::from_str(include_str!("embedded/protection.yaml"))?;
    for entry in entries {
        // The name is not the chart's, so that Helm can still install that here.
        let name = format!("capstan-sandbox-protected-{}", text(&entry["name"]));
        let policy =
            json!({"apiVersion": VERSION, "kind": "ValidatingAdmissionPolicy", "spec": entry["spec"]});
        apply_named(client, &format!("/apis/{VERSION}/validatingadmissionpolicies/{name}"), policy).await?;
        let parameters = json!({"parameterNotFoundAction": "Allow", "selector": entry["selector"]});
        let spec = json!({"policyName": name, "validationActions": ["Deny"], "paramRef": parameters});
        let binding =
            json!({"apiVersion": VERSION, "kind": "ValidatingAdmissionPolicyBinding", "spec": spec});
        apply_named(client, &format!("/apis/{VERSION}/validatingadmissionpolicybindings/{name}"), binding)
            .await?;
    }
    Ok(())
}

/// Waits until a dry run gets through the webhooks, because the API server takes a moment to notice the injected CA.
pub(super) async fn wait_for_webhooks(client: &Client) -> Result<()> {
    let trial = json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Cluster",
        "metadata": {"generateName": "trial-"},
        "spec": {"infrastructureRef": {"apiGroup": "example.com", "kind": "Trial", "name": "trial"}},
    });
    let path = format!("/apis/cluster.x-k8s.io/v1beta2/namespaces/{NAMESPACE}/clusters?dryRun=All");
    with_retries(async || client.create(&path, &trial).await.map(drop)).await
}

/// Applies an object, under the name that ends its path.
async fn apply_named(client: &Client, path: &str, mut object: Value) -> Result<()> {
    object["metadata"]["name"] = path.rsplit('/').next().into();
    client.apply(path, &object).await.map(drop)
}

/// The entries of the mutating or of the validating admission webhooks, which reach the manager through `service`.
pub fn admission_webhooks(is_mutating: bool, service: &Value) -> anyhow::Result<Vec<Value>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct RoutineUpdates {
        kinds: Vec<String>,
        match_conditions: Value,
    }
    let namespace = service["namespace"].as_str().unwrap_or_default();
    let routine = include_str!("embedded/routine-updates.yaml").replace("$NAMESPACE", namespace);
    let routine: RoutineUpdates = serde_saphyr::from_str(&routine)?;
    let entry = |hook: &Hook| {
        let mut entry = json!({
            "name": hook.name(),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"service": service},
            "rules": [{
                "apiGroups": [hook.kind.group],
                "apiVersions": [hook.kind.version],
                "resources": hook.resources(),
                "operations": hook.operations(),
            }],
        });
        entry["clientConfig"]["service"]["path"] = hook.path().into();
        if routine.kinds.contains(&hook.kind.name.to_lowercase()) {
            entry["matchConditions"] = routine.match_conditions.clone();
        }
        entry
    };
    Ok(HOOKS.iter().filter(|hook| hook.is_mutating() == is_mutating).map(entry).collect())
}

/// The deletion guard's entries for a ValidatingWebhookConfiguration, which reach the manager through `service`.
pub fn guard_webhooks(service: &Value) -> anyhow::Result<Vec<Value>> {
    let mut entries: Vec<Value> = serde_saphyr::from_str(include_str!("embedded/guard.yaml"))?;
    for entry in &mut entries {
        entry["admissionReviewVersions"] = json!(["v1"]);
        entry["sideEffects"] = "None".into();
        entry["clientConfig"]["service"] = service.clone();
        entry["clientConfig"]["service"]["path"] = guard::PATH.into();
    }
    Ok(entries)
}
