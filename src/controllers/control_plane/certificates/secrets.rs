//! The cluster's certificate authorities, service-account keys and kubeconfig.

use std::sync::Arc;

use capstan_api::bootstrap::KubeadmConfig;
use capstan_api::conditions::ConditionState;
use capstan_api::names::{annotation, condition, secret};
use capstan_api::pki::{self, Certificates, KeyPair, Purpose, SecretError, Settings};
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

/// Every Secret that a control plane may need.
pub(crate) fn names(cluster: &str) -> Vec<String> {
    let purposes = Settings { has_external_etcd: true, ..Settings::default() }.purposes();
    purposes.map(|purpose| purpose.secret_name(cluster)).chain([secret::kubeconfig(cluster)]).collect()
}

/// Certificates that are all usable. Any that are missing may be generated.
pub(crate) struct Stock {
    certificates: Certificates,
    settings: Settings,
    is_complete: bool,
}

pub(crate) fn inspect(observed: &Observed) -> Result<Stock, Wait> {
    let settings = bootstrap::certificate_settings(&observed.control_plane.spec.bootstrap)?;
    let cluster = observed.cluster.as_ref();
    let cluster =
        cluster.ok_or_else(|| Wait::new(WaitingFor::Cluster, "There is no Cluster"))?.metadata.key();
    examine(&observed.control_plane, &cluster, settings, &observed.secrets, observed.now, |purpose| {
        why_not_generate(observed, purpose, &cluster.name)
    })
}

/// Why a control plane that has Machines could make no more.
pub(crate) async fn flaw(
    view: &View,
    cluster: &Cluster,
    control_plane: &ControlPlane,
) -> Result<Option<String>, Wait> {
    let (key, mut secrets) = (cluster.metadata.key(), Vec::new());
    for name in names(&key.name) {
        let found = view.contents(&key.sibling(name)).await;
        secrets.extend(found.map_err(|error| held(format!("{error:#}")))?);
    }
    let examined = bootstrap::certificate_settings(&control_plane.spec.bootstrap).and_then(|settings| {
        examine(control_plane, &key, settings, &secrets, view.now(), |_| Some(HAS_MACHINES))
    });
    Ok(examined.err().map(|wait| wait.message))
}

fn examine(
    control_plane: &ControlPlane,
    cluster: &Key,
    settings: Settings,
    secrets: &[Arc<Secret>],
    now: Timestamp,
    why_not_generate: impl Fn(Purpose) -> Option<&'static str>,
) -> Result<Stock, Wait> {
    let certificates =
        Certificates::read(cluster, settings, secrets.iter().map(AsRef::as_ref)).map_err(held)?;
    let mut is_complete = true;
    for purpose in settings.purposes() {
        let name = purpose.secret_name(&cluster.name);
        let is_external = settings.is_external(purpose);
        match certificates.get(purpose) {
            Ok(_) if is_external => {}
            Ok(pair) => {
                if purpose != Purpose::ServiceAccount {
                    certificates.authority(purpose).map_err(held)?;
                    check_expiry(&name, pair, now)?;
                }
                if why_not_generate(purpose).is_some() {
                    trusted_keys::check(&control_plane.metadata, &name, pair)?;
                }
            }
            Err(missing) if is_external => {
                return Err(held(format!("{missing}. With an external etcd, you have to supply it")));
            }
            Err(missing) => match why_not_generate(purpose) {
                Some(why) => {
                    return Err(held(format!("{missing}. Restore it: none is generated once {why}")));
                }
                None => is_complete = false,
            },
        }
    }
    Ok(Stock { certificates, settings, is_complete })
}

fn check_expiry(secret: &str, pair: &KeyPair, now: Timestamp) -> Result<(), Wait> {
    match pki::validity(&pair.certificate) {
        Ok(validity) if validity.not_after <= now => {
            Err(held(format!("The CA in Secret {secret} expired at {}", validity.not_after)))
        }
        _ => Ok(()),
    }
}

/// Whatever trusts the old certificate would be cut off by a new one. After a restore no status says so.
fn why_not_generate(observed: &Observed, purpose: Purpose, cluster: &str) -> Option<&'static str> {
    if observed.is_initialized() {
        Some("the cluster is initialized")
    } else if !observed.members.is_empty() || !machines::strangers(observed).is_empty() {
        Some(HAS_MACHINES)
    } else if purpose == Purpose::ClusterCa && observed.secret(&secret::kubeconfig(cluster)).is_some() {
        Some("the cluster has a kubeconfig Secret")
    } else {
        None
    }
}

/// Makes what is missing. Succeeds once the writes so far give a Machine all that it needs.
pub(crate) fn provide(
    observed: &Observed,
    cluster: &Cluster,
    stock: Result<Stock, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let Stock { certificates, settings, is_complete } = match stock {
        Ok(stock) => stock,
        // The manager must not lose its way into a running cluster because of some other Secret.
        Err(flaw) if observed.is_initialized() => {
            _ = keep_kubeconfig(observed, cluster, plan);
            return Err(flaw);
        }
        Err(flaw) => return Err(flaw),
    };
    if !is_complete {
        let generated = certificates.generate_missing(observed.now).map_err(held)?;
        let creates = generated.into_iter().map(|secret| create(observed, secret));
        plan.write_all(Write::all_requiring([machines::confirm_no_more(observed)], creates));
        // Someone else's create may win, so the keys are used only once they are read back.
        return Err(held("Generating the cluster's certificates"));
    }
    if !cluster.is_take_over_held() {
        let own = certificates
            .all()
            .map_err(held)?
            .into_iter()
            .filter(|(purpose, _)| !settings.is_external(*purpose));
        let named = own.map(|(purpose, pair)| (purpose.secret_name(cluster.metadata.name()), pair));
        trusted_keys::record(&mut plan.object.metadata, named);
    }
    keep_kubeconfig(observed, cluster, plan)
}

/// Makes the kubeconfig or renews it, for which only the cluster's CA is needed.
pub(crate) fn keep_kubeconfig(
    observed: &Observed,
    cluster: &Cluster,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let (control_plane, now) = (&observed.control_plane, observed.now);
    let name = Purpose::ClusterCa.secret_name(cluster.metadata.name());
    let signer = observed.secret(&name).ok_or_else(|| held(SecretError::Missing(name.clone())))?;
    let pair = Purpose::ClusterCa.read(signer).map_err(held)?;
    check_expiry(&name, &pair, now)?;
    if why_not_generate(observed, Purpose::ClusterCa, cluster.metadata.name()).is_some() {
        trusted_keys::check(&control_plane.metadata, &name, &pair)?;
    }
    let algorithm =
        bootstrap::certificate_settings(&control_plane.spec.bootstrap).unwrap_or_default().algorithm;
    let failed = |error: anyhow::Error| held(format!("No kubeconfig can be made: {error:#}"));
    match observed.kubeconfig_secret() {
        None if control_plane.metadata.is_deleting() => {
            let made = kubeconfig::secret(cluster, signer, algorithm, &Owner::of(cluster), now);
            plan.write(made.map_err(failed)?.as_ref().map(Write::create));
        }
        None => {
            let made = kubeconfig::secret(cluster, signer, algorithm, &observed.face.owner, now);
            plan.write(made.map_err(failed)?.map(|secret| create(observed, secret)));
        }
        Some(live) if is_ours(observed, live) => {
            kubeconfig::renew(live, cluster, signer, algorithm, now, plan).map_err(failed)?;
        }
        Some(_) => {}
    }
    Ok(())
}

fn create(observed: &Observed, mut secret: Secret) -> Write {
    claim(observed, &mut secret.metadata);
    Write::create(&secret)
}

fn claim(observed: &Observed, secret: &mut ObjectMeta) {
    if !observed.face.is_upstreams() {
        secret.set_annotation(annotation::GENERATED_BY, observed.control_plane.metadata.name());
    }
    observed.face.owner.add_to(secret);
}

/// What makes the Secrets of a cluster that has no control plane object. Its claim passes to one that is added.
fn is_stand_in(owner: &OwnerReference) -> bool {
    owner.controller == Some(true)
        && [Cluster::KIND, KubeadmConfig::KIND].iter().any(|kind| kind.is_kind_of(owner))
}

/// The Secrets that are this control plane's to renew and delete.
pub(crate) fn generated(observed: &Observed) -> impl Iterator<Item = &ObjectMeta> {
    observed.secrets.iter().filter(|secret| is_ours(observed, secret)).map(|secret| &secret.metadata)
}

/// One that it made, unless something else has taken control since, or a kubeconfig that was made for the Cluster.
fn is_ours(observed: &Observed, secret: &Secret) -> bool {
    let metadata = &secret.metadata;
    let is_made_here = match metadata.controller() {
        // Cluster API tells its own Secrets from its users' by their type alone.
        controller if observed.face.is_upstreams() => {
            controller.is_some_and(|it| observed.face.owner.is_named_by(it))
                || (secret.type_.as_deref() == Some(secret::TYPE) && controller.is_none_or(is_stand_in))
        }
        controller => {
            metadata.annotation(annotation::GENERATED_BY) == Some(observed.control_plane.metadata.name())
                && controller.is_none_or(|it| observed.face.owner.is_named_by(it))
        }
    };
    is_made_here || observed.cluster.as_ref().is_some_and(|cluster| kubeconfig::is_made_for(cluster, secret))
}

pub(crate) fn adoptions(observed: &Observed) -> impl Iterator<Item = Write> {
    let ours = observed.secrets.iter().filter(|secret| is_ours(observed, secret));
    ours.filter_map(|secret| adoption(observed, secret))
}

fn adoption(observed: &Observed, secret: &Secret) -> Option<Write> {
    let mut wanted = secret.metadata.clone();
    wanted.owner_references.iter_mut().for_each(|owners| owners.retain(|owner| !is_stand_in(owner)));
    claim(observed, &mut wanted);
    Write::edit_metadata(&Secret::KIND, &secret.metadata, &wanted)
}

/// Makes the Cluster the owner of the Secrets that would otherwise go with the control plane, or never go at all.
///
/// This waits for the control plane's deletion, since Cluster API expects it to be their only owner until then.
pub(crate) fn hand_over(observed: &Observed, cluster: &Cluster) -> Vec<Write> {
    let mut writes = Vec::new();
    for secret in &observed.secrets {
        let (live, mut wanted) = (&secret.metadata, secret.metadata.clone());
        wanted
            .owner_references
            .get_or_insert_default()
            .retain(|owner| !observed.face.owner.is_named_by(owner));
        let was_owned = wanted.owners().len() < live.owners().len();
        if was_owned || (live.owners().is_empty() && is_ours(observed, secret)) {
            Owner::of(cluster).add_to(&mut wanted);
            writes.extend(Write::edit_metadata(&Secret::KIND, live, &wanted));
        }
    }
    writes
}

/// CertificatesAvailable.
pub(crate) fn verdict(
    observed: &Observed,
    stock: &Result<Stock, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> ConditionState {
    match stock {
        Ok(Stock { is_complete: true, .. }) => {
            let warnings = expiry_warning(observed, plan).into_iter().chain(expiry::warning(observed));
            ConditionState::yes(condition::AVAILABLE).with_message(warnings.collect::<Vec<_>>().join(". "))
        }
        Ok(_) => {
            ConditionState::no("NotAvailable").with_message("The certificates have not been generated yet")
        }
        Err(wait) => ConditionState::no("NotAvailable").with_message(&wait.message),
    }
}

fn expiry_warning(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Option<String> {
    let supplied = observed.kubeconfig_secret().filter(|secret| !is_ours(observed, secret))?;
    let expiry = kubeconfig::past_half_life(supplied, observed.now, plan)?;
    let name = supplied.metadata.name();
    Some(format!(
        "The client certificate in Secret {name} is valid until {expiry}. You supplied it, so you have to renew it"
    ))
}

fn held(problem: impl ToString) -> Wait {
    Wait::new(WaitingFor::Secret, problem.to_string())
}
