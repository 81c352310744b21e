//! Bootstrap tokens, and their Secrets in the workload cluster.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use rand::RngExt;

use crate::api::bootstrap::Sensitive;
use crate::api::{Key, ObjectMeta, SignedDuration, Timestamp};
use crate::runtime::Write;

const EXPIRATION: &str = "expiration";
const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyz0123456789";

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    /// Public: it is part of the Secret's name and of the user's.
    id: String,
    secret: Sensitive,
}

impl Token {
    pub fn random() -> Self {
        // The thread's generator is a cryptographic one, seeded by the system.
        let mut rng = rand::rng();
        let mut text =
            |length| (0..length).map(|_| char::from(ALPHABET[rng.random_range(0..ALPHABET.len())])).collect();
        Self { id: text(6), secret: Sensitive(text(16)) }
    }

    pub fn parse(text: &Sensitive) -> Option<Self> {
        let (id, secret) = text.0.split_once('.')?;
        let fits =
            |part: &str, length| part.len() == length && part.bytes().all(|byte| ALPHABET.contains(&byte));
        (fits(id, 6) && fits(secret, 16))
            .then(|| Self { id: id.to_owned(), secret: Sensitive(secret.to_owned()) })
    }

    pub fn text(&self) -> Sensitive {
        Sensitive(format!("{}.{}", self.id, self.secret.0))
    }

    pub fn key(&self) -> Key {
        Key::new("kube-system", format!("bootstrap-token-{}", self.id))
    }

    pub fn secret(&self, expiry: Timestamp) -> Secret {
        let Key { namespace, name } = self.key();
        let entries = [
            ("token-id", self.id.as_str()),
            ("token-secret", &self.secret.0),
            ("usage-bootstrap-authentication", "true"),
            ("usage-bootstrap-signing", "true"),
            ("auth-extra-groups", "system:bootstrappers:kubeadm:default-node-token"),
            ("description", "Created by Capstan, for machines to join with"),
        ];
        let secret = Secret {
            metadata: ObjectMeta { namespace: Some(namespace), name: Some(name), ..Default::default() },
            type_: Some("bootstrap.kubernetes.io/token".to_owned()),
            data: Some(entries.map(|(key, value)| (key.to_owned(), ByteString(value.into()))).into()),
            ..Default::default()
        };
        expiring(secret, expiry)
    }
}

/// `None` for a token that lasts for ever. Kubernetes takes an expiry that it cannot read as past.
pub fn expiry(secret: &Secret) -> Option<Timestamp> {
    let text = secret.data.as_ref()?.get(EXPIRATION).filter(|text| !text.0.is_empty())?;
    Some(String::from_utf8_lossy(&text.0).parse().unwrap_or(Timestamp::UNIX_EPOCH).max(Timestamp::UNIX_EPOCH))
}

pub fn extend(live: &Secret, expiry: Timestamp) -> Option<Write> {
    Write::edit(live, &expiring(live.clone(), expiry)).map(Write::in_workload)
}

fn expiring(mut secret: Secret, expiry: Timestamp) -> Secret {
    secret
        .data
        .get_or_insert_default()
        .insert(EXPIRATION.to_owned(), ByteString(format!("{expiry:.0}").into()));
    secret
}

/// How long tokens last, and so when they are renewed.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime(pub SignedDuration);

impl Lifetime {
    pub fn expiry(self, now: Timestamp) -> Timestamp {
        now + self.0
    }

    /// Early, so that a token outlasts a manager that is down for most of a lifetime.
    pub fn extend_at(self, expiry: Timestamp) -> Timestamp {
        expiry - self.0 * 2 / 3
    }

    /// A host that starts with the old token just before this still has half a lifetime to join.
    pub fn replace_at(self, expiry: Timestamp) -> Timestamp {
        expiry - self.0 / 2
    }
}
