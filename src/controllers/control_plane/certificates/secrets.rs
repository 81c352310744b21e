//! Generates, checks and adopts the Secrets of the cluster's certificate authorities, service-account keys and
//! kubeconfig.

use std::sync::Arc;

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::conditions::ConditionState;
use capstan_api::names::{annotation, condition, secret};
use capstan_api::pki::{self, CertificateSettings, Certificates, KeyPair, SecretError, SecretPurpose};
use capstan_api::{
    Cluster, ControlPlane, Key, MetaExt, ObjectMeta, Owner, OwnerReference, Resource, Timestamp,
};
use capstan_runtime::{Plan, View, Wait, WaitingFor, Write};
use k8s_openapi::api::core::v1::Secret;

use super::{expiry, trusted_keys};
use crate::control_plane::bootstrap;
use crate::control_plane::observed::{Observed, machines};
use crate::shared::kubeconfig;

const HAS_MACHINES: &str = "the cluster has control-plane Machines";

/// The names of all the Secrets that a control plane may need.
pub(crate) fn names(cluster: &str) -> Vec<String> {
    let purposes =
        CertificateSettings { has_external_etcd: true, ..CertificateSettings::default() }.purposes();
    purposes.map(|purpose| purpose.secret_name(cluster)).chain([secret::kubeconfig(cluster)]).collect()
}

/// Every certificate that exists is usable, and it is safe to generate any that are missing.
pub(crate) struct CheckedCertificates {
    certificates: Certificates,
    settings: CertificateSettings,
    /// Whether none is missing.
    is_complete: bool,
}

pub(crate) fn inspect(observed: &Observed) -> Result<CheckedCertificates, Wait> {
    let settings = bootstrap::certificate_settings(&observed.control_plane.spec.bootstrap)?;
    let cluster = observed.cluster.as_ref();
    let cluster =
        cluster.ok_or_else(|| Wait::new(WaitingFor::Cluster, "There is no Cluster"))?.metadata.key();
    check_secrets(&observed.control_plane, &cluster, settings, &observed.secrets, observed.now, |purpose| {
        why_not_generate(observed, purpose, &cluster.name)
    })
}

/// The problem with the certificates, if any, that would keep a control plane that has Machines from creating another.
pub(crate) async fn find_problem(
    view: &View,
    cluster: &Cluster,
    control_plane: &ControlPlane,
) -> Result<Option<String>, Wait> {
    let (key, mut secrets) = (cluster.metadata.key(), Vec::new());
    for name in names(&key.name) {
        let found = view.contents(&key.sibling(name)).await;
        secrets.extend(found.map_err(|error| wait_for_secret(format!("{error:#}")))?);
    }
    let examined = bootstrap::certificate_settings(&control_plane.spec.bootstrap).and_then(|settings| {
        check_secrets(control_plane, &key, settings, &secrets, view.now(), |_| Some(HAS_MACHINES))
    });
    Ok(examined.err().map(|wait| wait.message))
}

fn check_secrets(
    control_plane: &ControlPlane,
    cluster: &Key,
    settings: CertificateSettings,
    secrets: &[Arc<Secret>],
    now: Timestamp,
    why_not_generate: impl Fn(SecretPurpose) -> Option<&'static str>,
) -> Result<CheckedCertificates, Wait> {
    let certificates =
        Certificates::read(cluster, settings, secrets.iter().map(AsRef::as_ref)).map_err(wait_for_secret)?;
    let mut is_complete = true;
    for purpose in settings.purposes() {
        let name = purpose.secret_name(&cluster.name);
        let is_external = settings.is_external(purpose);
        match certificates.get(purpose) {
            Ok(_) if is_external => {}
            Ok(pair) => {
                if purpose != SecretPurpose::ServiceAccount {
                    certificates.authority(purpose).map_err(wait_for_secret)?;
                    check_expiry(&name, pair, now)?;
                }
                if why_not_generate(purpose).is_some() {
                    trusted_keys::check(&control_plane.metadata, &name, pair)?;
                }
            }
            Err(missing) if is_external => {
                return Err(wait_for_secret(format!(
                    "{missing}. With an external etcd, you have to supply it"
                )));
            }
            Err(missing) => match why_not_generate(purpose) {
                Some(why) => {
                    return Err(wait_for_secret(format!(
                        "{missing}. Restore it: none is generated once {why}"
                    )));
                }
                None => is_complete = false,
            },
        }
    }
    Ok(CheckedCertificates { certificates, settings, is_complete })
}

fn check_expiry(secret: &str, pair: &KeyPair, now: Timestamp) -> Result<(), Wait> {
    match pki::validity(&pair.certificate) {
        Ok(validity) if validity.not_after <= now => {
            Err(wait_for_secret(format!("The CA in Secret {secret} expired at {}", validity.not_after)))
        }
        _ => Ok(()),
    }
}

/// Returns a reason if something may already trust a certificate for this purpose, and so would be locked out by a new
/// one. The status alone cannot tell, because a restore from backup loses it.
fn why_not_generate(observed: &Observed, purpose: SecretPurpose, cluster: &str) -> Option<&'static str> {
    if observed.is_initialized() {
        Some("the cluster is initialized")
    } else if !observed.owned_machines.is_empty() || !machines::foreign(observed).is_empty() {
        Some(HAS_MACHINES)
    } else if observed.restore.is_some() {
        Some("an EtcdRestore has been created, which brings its own")
    } else if purpose == SecretPurpose::ClusterCa && observed.secret(&secret::kubeconfig(cluster)).is_some() {
        Some("the cluster has a kubeconfig Secret")
    } else {
        None
    }
}

/// Generates the Secrets that are missing. Succeeds if, after the planned writes, a new Machine has all the Secrets
/// that it needs.
pub(crate) fn ensure(
    observed: &Observed,
    cluster: &Cluster,
    checked: Result<CheckedCertificates, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let CheckedCertificates { certificates, settings, is_complete } = match checked {
        Ok(checked) => checked,
        // A problem with some other Secret must not let the kubeconfig of a running cluster expire.
        Err(problem) if observed.is_initialized() => {
            _ = ensure_kubeconfig(observed, cluster, plan);
            return Err(problem);
        }
        Err(problem) => return Err(problem),
    };
    if !is_complete {
        let generated = certificates.generate_missing(observed.now).map_err(wait_for_secret)?;
        let creates = generated.into_iter().map(|secret| create(observed, secret));
        plan.write_all(Write::all_requiring([machines::confirm_no_unseen(observed)], creates));
        // Someone else may create the same Secret first, so the keys are used only after they are read back.
        return Err(wait_for_secret("Generating the cluster's certificates"));
    }
    if !cluster.is_take_over_held() {
        let own = certificates
            .all()
            .map_err(wait_for_secret)?
            .into_iter()
            .filter(|(purpose, _)| !settings.is_external(*purpose));
        let named = own.map(|(purpose, pair)| (purpose.secret_name(cluster.metadata.name()), pair));
        trusted_keys::record(&mut plan.object.metadata, named);
    }
    ensure_kubeconfig(observed, cluster, plan)
}

/// Creates or renews the kubeconfig. That needs only the cluster's CA.
pub(crate) fn ensure_kubeconfig(
    observed: &Observed,
    cluster: &Cluster,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let (control_plane, now) = (&observed.control_plane, observed.now);
    let name = SecretPurpose::ClusterCa.secret_name(cluster.metadata.name());
    let signer = observed.secret(&name).ok_or_else(|| wait_for_secret(SecretError::Missing(name.clone())))?;
    let pair = SecretPurpose::ClusterCa.read(signer).map_err(wait_for_secret)?;
    check_expiry(&name, &pair, now)?;
    if why_not_generate(observed, SecretPurpose::ClusterCa, cluster.metadata.name()).is_some() {
        trusted_keys::check(&control_plane.metadata, &name, &pair)?;
    }
    let algorithm =
        bootstrap::certificate_settings(&control_plane.spec.bootstrap).unwrap_or_default().algorithm;
    let failed = |error: anyhow::Error| wait_for_secret(format!("No kubeconfig can be made: {error:#}"));
    match observed.kubeconfig_secret() {
        None if control_plane.metadata.is_deleting() => {
            let made = kubeconfig::secret(cluster, signer, algorithm, &Owner::of(cluster), now);
            plan.write(made.map_err(failed)?.as_ref().map(Write::create));
        }
        None => {
            let made = kubeconfig::secret(cluster, signer, algorithm, &observed.kind.owner, now);
            plan.write(made.map_err(failed)?.map(|secret| create(observed, secret)));
        }
        Some(live) if is_managed(observed, live) => {
            kubeconfig::renew(live, cluster, signer, algorithm, now, plan).map_err(failed)?;
        }
        Some(_) => {}
    }
    Ok(())
}

fn create(observed: &Observed, mut secret: Secret) -> Write {
    mark_as_owned(observed, &mut secret.metadata);
    Write::create(&secret)
}

fn mark_as_owned(observed: &Observed, secret: &mut ObjectMeta) {
    if !observed.kind.is_kubeadm_control_plane() {
        secret.set_annotation(annotation::GENERATED_BY, observed.control_plane.metadata.name());
    }
    observed.kind.owner.add_to(secret);
}

/// In a cluster with no control plane object, the Cluster or a KubeadmConfig controls the Secrets. A control plane that
/// is added later takes them over.
fn is_interim_controller(owner: &OwnerReference) -> bool {
    owner.controller == Some(true)
        && [Cluster::KIND, KubeadmConfig::KIND].iter().any(|kind| kind.is_kind_of(owner))
}

/// The Secrets that this control plane renews and deletes.
pub(crate) fn managed(observed: &Observed) -> impl Iterator<Item = &ObjectMeta> {
    observed.secrets.iter().filter(|secret| is_managed(observed, secret)).map(|secret| &secret.metadata)
}

/// True of a Secret that this control plane generated, unless something else has taken control of it since, and of a
/// kubeconfig that was generated for the Cluster.
fn is_managed(observed: &Observed, secret: &Secret) -> bool {
    let metadata = &secret.metadata;
    let is_made_here = match metadata.controller() {
        // Cluster API distinguishes the Secrets that it generated from those of users only by their type.
        controller if observed.kind.is_kubeadm_control_plane() => {
            controller.is_some_and(|it| observed.kind.owner.is_named_by(it))
                || (secret.type_.as_deref() == Some(secret::TYPE)
                    && controller.is_none_or(is_interim_controller))
        }
        controller => {
            metadata.annotation(annotation::GENERATED_BY) == Some(observed.control_plane.metadata.name())
                && controller.is_none_or(|it| observed.kind.owner.is_named_by(it))
        }
    };
    is_made_here || observed.cluster.as_ref().is_some_and(|cluster| kubeconfig::is_made_for(cluster, secret))
}

pub(crate) fn adoptions(observed: &Observed) -> impl Iterator<Item = Write> {
    let managed = observed.secrets.iter().filter(|secret| is_managed(observed, secret));
    managed.filter_map(|secret| adoption(observed, secret))
}

fn adoption(observed: &Observed, secret: &Secret) -> Option<Write> {
    let mut desired = secret.metadata.clone();
    if let Some(owners) = &mut desired.owner_references {
        owners.retain(|owner| !is_interim_controller(owner));
    }
    mark_as_owned(observed, &mut desired);
    Write::edit_metadata(&Secret::KIND, &secret.metadata, &desired)
}

/// Makes the Cluster the owner of the Secrets that would otherwise be deleted with the control plane, or never be
/// deleted.
///
/// This is done only when the control plane is deleted, because Cluster API expects the control plane to be their only
/// owner until then.
pub(crate) fn transfer_to_cluster(observed: &Observed, cluster: &Cluster) -> Vec<Write> {
    let mut writes = Vec::new();
    for secret in &observed.secrets {
        let (live, mut desired) = (&secret.metadata, secret.metadata.clone());
        desired
            .owner_references
            .get_or_insert_default()
            .retain(|owner| !observed.kind.owner.is_named_by(owner));
        let was_owned = desired.owners().len() < live.owners().len();
        if was_owned || (live.owners().is_empty() && is_managed(observed, secret)) {
            Owner::of(cluster).add_to(&mut desired);
            writes.extend(Write::edit_metadata(&Secret::KIND, live, &desired));
        }
    }
    writes
}

/// The CertificatesAvailable condition.
pub(crate) fn available_condition(
    observed: &Observed,
    checked: &Result<CheckedCertificates, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> ConditionState {
    match checked {
        Ok(CheckedCertificates { is_complete: true, .. }) => {
            let warnings = expiry_warning(observed, plan).into_iter().chain(expiry::warning(observed));
            ConditionState::yes(condition::AVAILABLE).with_message(warnings.collect::<Vec<_>>().join(". "))
        }
        Ok(_) => {
            ConditionState::no("NotAvailable").with_message("The certificates have not been generated yet")
        }
        Err(wait) => ConditionState::no("NotAvailable").with_message(&wait.message),
    }
}

/// Warns if a kubeconfig that the user supplied is past half of its lifetime.
fn expiry_warning(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Option<String> {
    let supplied = observed.kubeconfig_secret().filter(|secret| !is_managed(observed, secret))?;
    let expiry = kubeconfig::past_half_life(supplied, observed.now, plan)?;
    let name = supplied.metadata.name();
    Some(format!(
        "The client certificate in Secret {name} is valid until {expiry}. You supplied it, so you have to renew it"
    ))
}

fn wait_for_secret(problem: impl ToString) -> Wait {
    Wait::new(WaitingFor::Secret, problem.to_string())
}
