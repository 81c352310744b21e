//! Checks that a cluster can be rotated, and gets the new keys.

use std::collections::BTreeMap;

use capstan_api::fleet::RotationStage;
use capstan_api::names::secret;
use capstan_api::pki::{self, Authority, CertificateSettings, KeyPair, SecretError, SecretPurpose};
use capstan_api::{MetaExt, is_own_kind};
use capstan_runtime::{Wait, WaitingFor};
use k8s_openapi::api::core::v1::Secret;

use super::state::{OldAndNew, State};
use super::{Observed, Subject};
use crate::shared::disruption;

pub(super) fn wait_for_secret(problem: impl ToString) -> Wait {
    Wait::new(WaitingFor::Secret, problem.to_string())
}

impl Subject {
    pub(super) fn secret(&self, name: &str) -> Result<&Secret, Wait> {
        self.secrets
            .get(name)
            .map(AsRef::as_ref)
            .ok_or_else(|| wait_for_secret(SecretError::Missing(name.to_owned())))
    }

    pub(super) fn settings(&self) -> CertificateSettings {
        CertificateSettings::from(&self.control_plane.spec.cluster_configuration)
    }
}

pub(super) fn first_state(observed: &Observed, subject: &Subject) -> Result<State, Wait> {
    let mut state = State {
        // If the Secret is lost, the request starts again with other keys. The Machines so far must not count for those.
        id: format!("{:08x}", rand::random::<u32>()),
        stage: RotationStage::Trust,
        began_at: [(RotationStage::Trust, observed.now)].into(),
        is_second_pass: false,
        workers_since: None,
        keys: BTreeMap::new(),
    };
    if observed.request.spec.revert {
        return Ok(state.at(RotationStage::Reverted, observed.now));
    }
    check_cluster(subject)?;
    let settings = subject.settings();
    for purpose in settings.purposes().filter(|purpose| !settings.is_external(*purpose)) {
        let live = subject.secret(&purpose.secret_name(subject.cluster.metadata.name()))?;
        check_writable(live)?;
        let old = usable_pair(observed, purpose, live)?;
        let new = match observed.request.spec.new_secret_names.get(purpose) {
            Some(name) => supplied_pair(observed, purpose, subject.secret(name)?, &old)?,
            None => purpose.generate(settings, observed.now).map_err(wait_for_secret)?,
        };
        state.keys.insert(purpose, OldAndNew { old, new });
    }
    Ok(state)
}

fn check_cluster(subject: &Subject) -> Result<(), Wait> {
    disruption::check_take_over_hold(Some(&subject.cluster))?;
    let flags = &subject.control_plane.spec.cluster_configuration.controller_manager.process.extra_args;
    if flags.iter().any(|flag| flag.name.starts_with("cluster-signing-") && flag.name.ends_with("-cert-file"))
    {
        let message = "The controller manager has a signing certificate from the spec, which a rotation cannot change: remove that flag";
        return Err(Wait::new(WaitingFor::ValidSpec, message));
    }
    let kubeconfig = subject.secret(&secret::kubeconfig(subject.cluster.metadata.name()))?;
    check_writable(kubeconfig)?;
    if kubeconfig.type_.as_deref() != Some(secret::TYPE) || kubeconfig.metadata.owners().is_empty() {
        let name = kubeconfig.metadata.name();
        return Err(wait_for_secret(format!(
            "You supplied Secret {name}, which would stop working: delete it, and Capstan generates one"
        )));
    }
    subject.workload.as_ref().map_err(Wait::clone)?;
    // A host that is joining would read the new stage's kubeadm settings, without having its files.
    if !subject.control_plane.is_whole() {
        let message = format!(
            "Waiting for every control-plane Machine to be Available{}",
            subject.control_plane.progress()
        );
        return Err(Wait::new(WaitingFor::ControlPlane, message));
    }
    Ok(())
}

/// A Secret that something puts back in mid-rotation would lock hosts out.
fn check_writable(live: &Secret) -> Result<(), Wait> {
    let name = live.metadata.name();
    if live.immutable == Some(true) {
        return Err(wait_for_secret(format!("Secret {name} is immutable")));
    }
    match live.metadata.controller().filter(|owner| !is_own_kind(owner)) {
        Some(owner) => Err(wait_for_secret(format!(
            "Secret {name} is controlled by {} {}, which would undo the rotation",
            owner.kind, owner.name
        ))),
        None => Ok(()),
    }
}

fn supplied_pair(
    observed: &Observed,
    purpose: SecretPurpose,
    secret: &Secret,
    old: &KeyPair,
) -> Result<KeyPair, Wait> {
    let mut new = usable_pair(observed, purpose, secret)?;
    if new.key_fingerprint() == old.key_fingerprint() {
        return Err(wait_for_secret(format!(
            "Secret {} has the key that is in use, so it would replace nothing",
            secret.metadata.name()
        )));
    }
    // Hosts trust every certificate of the bundle. A root that the old CA shares would keep the old CA's clients in.
    if let Some(own) = new.first_of_bundle().filter(|_| purpose != SecretPurpose::ServiceAccount) {
        new.certificate = own;
    }
    Ok(new)
}

fn usable_pair(observed: &Observed, purpose: SecretPurpose, secret: &Secret) -> Result<KeyPair, Wait> {
    let (name, pair) = (secret.metadata.name(), purpose.read(secret).map_err(wait_for_secret)?);
    let unusable = |cause: pki::Error| wait_for_secret(SecretError::Unusable(name.to_owned(), cause));
    if purpose == SecretPurpose::ServiceAccount {
        let own = pair.key_fingerprint().ok_or_else(|| unusable(pki::Error::NoPrivateKey))?;
        if !pair.public_fingerprints().contains(&own) {
            return Err(unusable(pki::Error::KeyMismatch));
        }
    } else {
        Authority::load(&pair).map_err(unusable)?;
        let expiry = pki::validity(&pair.certificate).map_err(unusable)?.not_after;
        if expiry <= observed.now {
            return Err(wait_for_secret(format!("The CA in Secret {name} expired at {expiry}")));
        }
    }
    // This leaves only the public parts in the certificate's entry.
    Ok(pair.also_trusting(&pair))
}
