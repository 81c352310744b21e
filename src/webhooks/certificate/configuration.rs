//! The CA bundles in a mutating or validating webhook configuration, or in a CRD.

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

pub(super) struct Configuration {
    kind: Kind,
    object: Object,
}

#[derive(Deserialize)]
struct Object {
    metadata: ObjectMeta,
    /// A patch sends the list whole, so it must keep fields that are newer than Capstan.
    #[serde(default)]
    webhooks: Vec<Value>,
}

impl Configuration {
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

    /// Replaces each of those bundles for which `change` gives another.
    pub(super) fn edit(
        &self,
        service: &Key,
        change: impl Fn(&[Certificate]) -> Option<Vec<Certificate>>,
    ) -> Option<Write> {
        let mut webhooks = self.object.webhooks.clone();
        for webhook in &mut webhooks {
            if let Some(wanted) = bundle(webhook, service).and_then(|bundle| change(&bundle)) {
                webhook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(encode(&wanted)).into();
            }
        }
        let [live, wanted] = [&self.object.webhooks, &webhooks].map(|webhooks| {
            if self.kind == CustomResourceDefinition::KIND {
                json!({"spec": {"conversion": {"webhook": webhooks.first()}}})
            } else {
                json!({"webhooks": webhooks})
            }
        });
        Write::edit_fields(&self.kind, &self.object.metadata, &live, &wanted)
    }
}

/// `None` for a webhook that calls anything else: it belongs to another install, which our CA would break.
fn bundle(webhook: &Value, service: &Key) -> Option<Vec<Certificate>> {
    let client = &webhook["clientConfig"];
    let called = Key::new(client["service"]["namespace"].as_str()?, client["service"]["name"].as_str()?);
    let pem = BASE64_STANDARD.decode(client["caBundle"].as_str().unwrap_or_default()).unwrap_or_default();
    (called == *service).then(|| decode(&pem))
}
