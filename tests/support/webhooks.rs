//! Puts a test's manager behind the admission webhooks.

use std::net::Ipv4Addr;

use capstan_webhooks::admission::{HOOKS, Hook};
use serde_json::{Value, json};

use super::provider::reference;
use super::{Test, eventually, management};

const PORT: u16 = 9443;

/// Leaves it to [`enforce`] to send anything to the manager's webhooks.
pub fn prepare(controllers: &str) -> Test {
    let mut test = Test::prepare(controllers, &[]);
    let address = Ipv4Addr::new(127, rand::random_range(128..255), rand::random(), rand::random());
    let spec = json!({"type": "ExternalName", "externalName": address});
    test.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "hooks"}, "spec": spec}));
    test.manager.flags.retain(|flag| !flag.starts_with("--webhook-port"));
    test.manager.flags.extend([
        format!("--webhook-host={address}"),
        format!("--webhook-port={PORT}"),
        format!("--webhook-configurations={0},{0}", test.namespace),
        "--webhook-service=hooks".to_owned(),
    ]);
    test
}

/// Puts every hook in force, for the test's namespace alone, and starts the manager.
pub fn enforce(test: &mut Test) {
    let entry = |hook: &Hook| {
        let service = json!({"namespace": "$NAMESPACE", "name": "hooks", "port": PORT, "path": hook.path()});
        json!({
            "name": hook.name(),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "$NAMESPACE"}},
            "clientConfig": {"service": service},
            "rules": [{
                "apiGroups": [hook.kind.group], "apiVersions": [hook.kind.version],
                "resources": hook.resources(), "operations": hook.operations(),
                // The selector would let through every test's ExtensionConfigs.
                "scope": "Namespaced",
            }],
        })
    };
    for (kind, is_mutating) in [("Mutating", true), ("Validating", false)] {
        let webhooks: Value =
            HOOKS.iter().filter(|hook| hook.is_mutating() == is_mutating).map(entry).collect();
        test.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": format!("{kind}WebhookConfiguration"),
            "metadata": {"name": "$NAMESPACE"},
            "webhooks": webhooks,
        }));
    }
    test.manager.start();
    // The schema refuses this version unless it is defaulted, and only a validating hook refuses the count.
    let template = json!({"spec": {"infrastructureRef": reference("InfraMachineTemplate/small")}});
    let probe = json!({
        "apiVersion": "controlplane.cluster.x-k8s.io/v1alpha1", "kind": "ControlPlane", "metadata": {"name": "probe"},
        "spec": {"version": "1.34.3", "replicas": 2, "machineTemplate": template},
    });
    let path = format!("{}?dryRun=All", test.path("ControlPlane/").trim_end_matches('/'));
    eventually(|| match management().request("POST", &path, "application/json", &probe) {
        Err((422, message)) if message.contains("denied the request") => Ok(()),
        other => Err(format!("the API server to call the hooks, after {other:?}")),
    });
}
