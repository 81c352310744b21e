//! Detects a certificate Secret whose key has been replaced by a key that the cluster's hosts do not trust.
//!
//! An annotation on the control plane lists the public keys that each Secret had when all the Secrets were last usable.
//! A Secret's private key must match one of them. So a CA can be rotated by first adding the new certificate to the
//! bundle.

use capstan_api::pki::KeyPair;
use capstan_api::{MetaExt, ObjectMeta};
use capstan_runtime::{Wait, WaitingFor};

/// Entries of the form `SECRET:FINGERPRINT`, with commas between them.
const ANNOTATION: &str = "capstan.cluster.x-k8s.io/trusted-keys";
/// A bundle can be as large as a Secret, which is more than an annotation can store.
const MAX_PER_SECRET: usize = 32;

pub(crate) fn check(control_plane: &ObjectMeta, secret: &str, pair: &KeyPair) -> Result<(), Wait> {
    let entries = control_plane.annotation(ANNOTATION).unwrap_or_default().split(',');
    let trusted: Vec<&str> =
        entries.filter_map(|entry| entry.strip_prefix(secret)?.strip_prefix(':')).collect();
    if trusted.is_empty() || pair.key_fingerprint().is_none_or(|own| trusted.contains(&own.as_str())) {
        return Ok(());
    }
    let message = format!(
        "Secret {secret} holds a key that the cluster does not trust. Restore the previous one or, if every host \
         has been given the new one, remove the annotation {ANNOTATION}"
    );
    Err(Wait::new(WaitingFor::Secret, message))
}

/// `pairs` have passed [`check`]. Each comes with the name of its Secret.
pub(crate) fn record<'a>(control_plane: &mut ObjectMeta, pairs: impl Iterator<Item = (String, &'a KeyPair)>) {
    let mut entries = Vec::new();
    for (secret, pair) in pairs {
        let mut fingerprints = Vec::from_iter(pair.key_fingerprint());
        fingerprints.extend(pair.public_fingerprints().into_iter().take(MAX_PER_SECRET));
        entries.extend(fingerprints.iter().map(|fingerprint| format!("{secret}:{fingerprint}")));
    }
    entries.sort();
    entries.dedup();
    control_plane.set_annotation(ANNOTATION, &entries.join(","));
}
