//! Plans the first bootstrap data of a Machine, and each renewal of a pool's.
//!
//! Nothing is added to the plan until the data has rendered, so a faulty spec takes no lock and makes no token.

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::bootstrap::{Discovery, KubeadmConfig, KubeadmConfigSpec};
use capstan_api::pki::{self, Certificates, KeyPair, Purpose, SecretError, Settings};
use capstan_api::{MetaExt, Owner};
use capstan_bootstrap::{self, Role};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::plan::{Obstacle, Snapshot};
use super::{data, lock};

pub fn init(snapshot: &Snapshot, plan: &mut Plan<KubeadmConfig>) -> Result<(), Obstacle> {
    let take_lock = lock::acquire(snapshot)?;
    let certificates = certificates(snapshot)?;
    if snapshot.cluster.spec.control_plane_ref.is_none() {
        for mut secret in certificates.generate_missing(snapshot.now)? {
            // Were the config their owner, the cluster's keys would be deleted with its first Machine.
            Owner::of(&*snapshot.cluster).add_to(&mut secret.metadata);
            plan.write(Write::create(&secret));
        }
    }
    // New keys are used in the next pass, once it is certain whose were stored.
    let store = store(snapshot, &snapshot.config.spec, Role::Init, &certificates.all()?)?;
    plan.write_all(take_lock);
    plan.write(store);
    plan.status_depends_on_writes = true;
    Ok(())
}

/// The token is created first, then the data, and last the spec that names the token. Until then every pass starts
/// again with a new token, and one that was left behind is in no published data and expires by itself.
pub fn join(snapshot: &Snapshot, needs_token: bool, plan: &mut Plan<KubeadmConfig>) -> Result<(), Obstacle> {
    let ca_name = Purpose::ClusterCa.secret_name(snapshot.cluster.metadata.name());
    let ca = snapshot.sources.secrets.get(&ca_name).ok_or_else(|| SecretError::Missing(ca_name.clone()))?;
    let trusted = Purpose::ClusterCa.read(ca)?.certificate;
    let hashes = pki::public_key_hashes(&trusted).map_err(|cause| SecretError::Unusable(ca_name, cause))?;

    let mut spec = snapshot.config.spec.clone();
    let discovery = &mut spec.join_configuration.discovery;
    complete(discovery, snapshot, &trusted, hashes)?;
    if needs_token {
        discovery.bootstrap_token.token = Some(snapshot.spare_token.text());
    }
    let store = if snapshot.consumer.is_control_plane {
        store(snapshot, &spec, Role::JoinControlPlane, &certificates(snapshot)?.all()?)?
    } else {
        store(snapshot, &spec, Role::JoinWorker, &[])?
    };

    let expiry = snapshot.lifetime.expiry(snapshot.now);
    if needs_token {
        snapshot.token_secret.as_ref().map_err(|outage| Obstacle::Held(outage.clone()))?;
        plan.write(Write::create(&snapshot.spare_token.secret(expiry)).in_workload());
    }
    plan.write(store);
    plan.status_depends_on_writes = true;
    plan.object.spec = spec;
    plan.requeue_at(snapshot.lifetime.extend_at(expiry));
    Ok(())
}

/// Fills in where the cluster is and what to trust, where the user has not.
fn complete(
    discovery: &mut Discovery,
    snapshot: &Snapshot,
    trusted: &str,
    hashes: Vec<String>,
) -> Result<(), Obstacle> {
    let endpoint = || {
        let message = "Waiting for the Cluster's spec.controlPlaneEndpoint";
        let address = snapshot.cluster.spec.control_plane_endpoint.address();
        address.ok_or_else(|| Obstacle::Held(Wait::new(WaitingFor::Cluster, message)))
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
            // Clients refuse a kubeconfig that has both.
            if cluster.insecure_skip_tls_verify != Some(true) {
                cluster.certificate_authority_data.get_or_insert_with(|| BASE64_STANDARD.encode(trusted));
            }
        }
    }
    Ok(())
}

fn certificates(snapshot: &Snapshot) -> Result<Certificates, SecretError> {
    let settings = Settings::from(&snapshot.config.spec.cluster_configuration);
    let secrets = snapshot.sources.secrets.values().map(AsRef::as_ref);
    Certificates::read(&snapshot.cluster.metadata.key(), settings, secrets)
}

fn store(
    snapshot: &Snapshot,
    spec: &KubeadmConfigSpec,
    role: Role,
    certificates: &[(Purpose, &KeyPair)],
) -> Result<Option<Write>, Obstacle> {
    let control_plane_version =
        snapshot.sources.control_plane_version.clone().transpose().map_err(Obstacle::Held)?;
    let text = capstan_bootstrap::data(&capstan_bootstrap::Input {
        spec,
        role,
        cluster: &snapshot.cluster,
        version: snapshot.consumer.version.as_deref(),
        control_plane_version: control_plane_version.as_deref(),
        secrets: &snapshot.sources.secrets,
        certificates,
    })?;
    data::store(snapshot, &text, &capstan_bootstrap::format(spec))
}
