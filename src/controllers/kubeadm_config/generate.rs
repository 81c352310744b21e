//! Plans the first bootstrap data of a Machine, and each renewal of a MachinePool's data.
//!
//! The init lock and the token are added to the plan only after the data has rendered, so an invalid spec takes no lock
//! and creates no token.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::bootstrap::{Discovery, KubeadmConfig, KubeadmConfigSpec};
use capstan_api::pki::{self, CertificateSettings, Certificates, KeyPair, SecretError, SecretPurpose};
use capstan_api::{MetaExt, Owner};
use capstan_bootstrap::restore::Restore;
use capstan_bootstrap::{self, BootstrapRole};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::error::BootstrapDataError;
use super::observed::Observed;
use super::{data, lock};

/// Plans the data for `kubeadm init`. If the Cluster has no control plane provider, this first creates the cluster's
/// certificates.
pub fn init(observed: &Observed, plan: &mut Plan<KubeadmConfig>) -> Result<(), BootstrapDataError> {
    let take_lock = lock::acquire(observed)?;
    let certificates = certificates(observed)?;
    if observed.cluster.spec.control_plane_ref.is_none() {
        for mut secret in certificates.generate_missing(observed.now)? {
            // The Cluster owns the keys. If the KubeadmConfig did, they would be deleted with the first Machine.
            Owner::of(&*observed.cluster).add_to(&mut secret.metadata);
            plan.write(Write::create(&secret));
        }
    }
    // Keys that were generated above are not used until the next reconcile reads them back, because another reconcile
    // may have stored its own keys first.
    let store = render_and_store(observed, &observed.config.spec, BootstrapRole::Init, &certificates.all()?)?;
    plan.write_all(take_lock);
    plan.write(store);
    plan.status_depends_on_writes = true;
    Ok(())
}

/// Plans the data of the host that an EtcdRestore boots. Without its snapshot it gets none, as it would start an empty cluster.
pub fn restore(
    observed: &Observed,
    request: &str,
    plan: &mut Plan<KubeadmConfig>,
) -> Result<(), BootstrapDataError> {
    if observed.sources.snapshot.is_none() {
        return Err(BootstrapDataError::ControlPlane(format!(
            "EtcdRestore {request} has no snapshot for this Machine"
        )));
    }
    plan.write(render_and_store(
        observed,
        &observed.config.spec,
        BootstrapRole::Init,
        &certificates(observed)?.all()?,
    )?);
    plan.status_depends_on_writes = true;
    Ok(())
}

/// The hashes of the cluster's present CAs, for a MachinePool that pins any. Its spec keeps the hashes that it first got, but
/// its hosts must go on joining when the CA is rotated.
pub fn pool_ca_hashes(observed: &Observed) -> Vec<String> {
    let name = SecretPurpose::ClusterCa.secret_name(observed.cluster.metadata.name());
    let is_pinned =
        observed.config_owner.is_pool && !observed.discovery().bootstrap_token.ca_cert_hashes.is_empty();
    let pair = observed.sources.secrets.get(&name).and_then(|it| SecretPurpose::ClusterCa.read(it).ok());
    pair.filter(|_| is_pinned).and_then(|it| pki::public_key_hashes(&it.certificate).ok()).unwrap_or_default()
}

/// Plans the data for `kubeadm join`.
///
/// The token is created first, then the data, and last the spec that names the token. Until the spec is written, every
/// reconcile starts again with a new token. A token that is left behind in this way is in no published data, and
/// expires by itself.
pub fn join(
    observed: &Observed,
    needs_token: bool,
    plan: &mut Plan<KubeadmConfig>,
) -> Result<(), BootstrapDataError> {
    let ca_name = SecretPurpose::ClusterCa.secret_name(observed.cluster.metadata.name());
    let ca = observed.sources.secrets.get(&ca_name).ok_or_else(|| SecretError::Missing(ca_name.clone()))?;
    let ca_certificate = SecretPurpose::ClusterCa.read(ca)?.certificate;
    let hashes =
        pki::public_key_hashes(&ca_certificate).map_err(|cause| SecretError::Unusable(ca_name, cause))?;

    let mut spec = observed.config.spec.clone();
    let discovery = &mut spec.join_configuration.discovery;
    complete_discovery(discovery, observed, &ca_certificate, hashes)?;
    if needs_token {
        discovery.bootstrap_token.token = Some(observed.new_token.text());
    }
    let store = if observed.config_owner.is_control_plane {
        render_and_store(observed, &spec, BootstrapRole::JoinControlPlane, &certificates(observed)?.all()?)?
    } else {
        let mut spec = spec.clone();
        let pinned = &mut spec.join_configuration.discovery.bootstrap_token.ca_cert_hashes;
        let missing =
            Vec::from_iter(pool_ca_hashes(observed).into_iter().filter(|hash| !pinned.contains(hash)));
        pinned.extend(missing);
        render_and_store(observed, &spec, BootstrapRole::JoinWorker, &[])?
    };

    let expiry = observed.lifetime.expiry(observed.now);
    if needs_token {
        observed.token_secret.as_ref().map_err(|outage| BootstrapDataError::Waiting(outage.clone()))?;
        plan.write(Write::create(&observed.new_token.secret(expiry)).in_workload());
    }
    plan.write(store);
    plan.status_depends_on_writes = true;
    plan.object.spec = spec;
    plan.requeue_at(observed.lifetime.extend_at(expiry));
    Ok(())
}

/// Fills in the API server's endpoint and the CA to trust, unless the user has set them.
fn complete_discovery(
    discovery: &mut Discovery,
    observed: &Observed,
    ca_certificate: &str,
    hashes: Vec<String>,
) -> Result<(), BootstrapDataError> {
    let endpoint = || {
        let message = "Waiting for the Cluster's spec.controlPlaneEndpoint";
        let address = observed.cluster.spec.control_plane_endpoint.address();
        address.ok_or_else(|| BootstrapDataError::Waiting(Wait::new(WaitingFor::Cluster, message)))
    };
    match &mut discovery.file {
        None => {
            let token = &mut discovery.bootstrap_token;
            if token.api_server_endpoint.is_none() {
                token.api_server_endpoint = Some(endpoint()?);
            }
            if token.ca_cert_hashes.is_empty() {
                token.ca_cert_hashes = hashes;
            }
        }
        Some(file) => {
            let Some(cluster) = file.kube_config.as_mut().map(|kubeconfig| &mut kubeconfig.cluster) else {
                return Ok(());
            };
            if cluster.server.is_none() {
                cluster.server = Some(format!("https://{}", endpoint()?));
            }
            // Clients refuse a kubeconfig that has both a CA and `insecure-skip-tls-verify`.
            if cluster.insecure_skip_tls_verify != Some(true) {
                cluster
                    .certificate_authority_data
                    .get_or_insert_with(|| BASE64_STANDARD.encode(ca_certificate));
            }
        }
    }
    Ok(())
}

fn certificates(observed: &Observed) -> Result<Certificates, SecretError> {
    let settings = CertificateSettings::from(&observed.config.spec.cluster_configuration);
    let secrets = observed.sources.secrets.values().map(AsRef::as_ref);
    Certificates::read(&observed.cluster.metadata.key(), settings, secrets)
}

fn render_and_store(
    observed: &Observed,
    spec: &KubeadmConfigSpec,
    role: BootstrapRole,
    certificates: &[(SecretPurpose, &KeyPair)],
) -> Result<Option<Write>, BootstrapDataError> {
    let control_plane_version =
        observed.sources.control_plane_version.clone().transpose().map_err(BootstrapDataError::Waiting)?;
    let text = capstan_bootstrap::data(&capstan_bootstrap::Input {
        spec,
        role,
        cluster: &observed.cluster,
        version: observed.config_owner.version.as_deref(),
        control_plane_version: control_plane_version.as_deref(),
        secrets: &observed.sources.secrets,
        certificates,
        is_rotating: observed.is_rotating(),
        restore: observed
            .sources
            .snapshot
            .clone()
            .map(|source| Restore { source, now: observed.now })
            .as_ref(),
    })?;
    data::store(observed, &text, &capstan_bootstrap::format(spec))
}
