//! Reads and edits the CA bundles in a mutating or validating webhook configuration, or in a CRD's conversion webhook.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use capstan_api::{CustomResourceDefinition, Key, Kind, ObjectMeta, Resource};
use capstan_runtime::Write;
use serde::Deserialize;
use serde_json::{Value, json};

use super::issued::{Certificate, decode, encode};

const GROUP: &str = "admissionregistration.k8s.io";
pub(super) const KINDS: [Kind; 2] = [
    Kind::new(GROUP, "v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations"),
    Kind::new(GROUP, "v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations"),
];

/// An object that tells the API server to call webhooks. A CRD is treated as a configuration with one webhook.
pub(super) struct WebhookConfiguration {
    kind: Kind,
    object: Object,
}

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    /// Kept as raw JSON. A patch replaces the whole list, so it must keep fields that Capstan does not know.
    #[serde(default)]
    webhooks: Vec<Value>,
}

impl WebhookConfiguration {
    pub(super) fn parse(kind: Kind, json: &str) -> serde_json::Result<Self> {
        Ok(Self { kind, object: serde_json::from_str(json)? })
    }

    pub(super) fn of_conversion(crd: &CustomResourceDefinition) -> Self {
        let object =
            Object { metadata: crd.metadata.clone(), webhooks: vec![crd.conversion_webhook().clone()] };
        Self { kind: CustomResourceDefinition::KIND, object }
    }

    /// The bundle of each webhook that calls `service`.
    pub(super) fn bundles(&self, service: &Key) -> impl Iterator<Item = Vec<Certificate>> {
        self.object.webhooks.iter().filter_map(|webhook| bundle(webhook, service))
    }

    /// The write that replaces each CA bundle for `service` for which `change` returns a new one. `None` if nothing
    /// changes.
    pub(super) fn edit(
        &self,
        service: &Key,
        change: impl Fn(&[Certificate]) -> Option<Vec<Certificate>>,
    ) -> Option<Write> {
        let mut webhooks = self.object.webhooks.clone();
        for webhook in &mut webhooks {
            if let Some(desired) = bundle(webhook, service).and_then(|bundle| change(&bundle)) {
                webhook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(encode(&desired)).into();
            }
        }
        let [live, desired] = [&self.object.webhooks, &webhooks].map(|webhooks| {
            if self.kind == CustomResourceDefinition::KIND {
                json!({"spec": {"conversion": {"webhook": webhooks.first()}}})
            } else {
                json!({"webhooks": webhooks})
            }
        });
        Write::edit_fields(&self.kind, &self.object.metadata, &live, &desired)
    }
}

/// The webhook's CA bundle. `None` if the webhook calls anything but `service`: it then belongs to another
/// installation, which Capstan's CA would break.
fn bundle(webhook: &Value, service: &Key) -> Option<Vec<Certificate>> {
    let client = &webhook["clientConfig"];
    let called = Key::new(client["service"]["namespace"].as_str()?, client["service"]["name"].as_str()?);
    let pem = BASE64_STANDARD.decode(client["caBundle"].as_str().unwrap_or_default()).unwrap_or_default();
    (called == *service).then(|| decode(&pem))
}
