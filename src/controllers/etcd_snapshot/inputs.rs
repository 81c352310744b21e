//! Checks a policy and the Secrets that a snapshot needs.

use std::sync::Arc;

use capstan_api::fleet::EtcdSnapshotPolicy;
use capstan_api::names::label;
use capstan_api::pki::{CertificateSettings, KeyPair, SecretPurpose};
use capstan_api::{Cluster, Key, MetaExt, ObjectMeta};
use capstan_fleet::snapshots::{self, Schedule};
use capstan_snapshots::{Bucket, Failure, Reason};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use crate::control_plane;
use crate::shared::digest::digest_of;

pub(super) struct Inputs {
    pub cluster: Key,
    pub endpoint: Option<String>,
    pub schedule: Schedule,
    pub bucket: Bucket,
    pub location: String,
    pub etcd_authority: KeyPair,
    /// The cluster's CAs and its ServiceAccount key, as they would be applied to a new management cluster.
    pub keys: Vec<Secret>,
    /// One of those that the cluster should have and does not. Older snapshots may then hold its only copy.
    pub missing_key: Option<String>,
}

/// The Secrets to read, all of which are in the Cluster's namespace.
pub(super) fn secret_names(policy: &EtcdSnapshotPolicy, cluster: &Key) -> Vec<String> {
    let own = [&policy.spec.store.credentials_secret_name, &policy.spec.encryption_secret_name];
    own.into_iter().cloned().chain(key_names(cluster)).collect()
}

fn key_names(cluster: &Key) -> impl Iterator<Item = String> {
    CertificateSettings::default().purposes().map(|purpose| purpose.secret_name(&cluster.name))
}

impl Inputs {
    /// `secrets` are those of [`secret_names`] that exist.
    pub(super) fn new(
        policy: &EtcdSnapshotPolicy,
        cluster: &Cluster,
        secrets: &[Arc<Secret>],
    ) -> Result<Self, Failure> {
        let has_every_key =
            cluster.spec.control_plane_ref.as_ref().is_some_and(control_plane::is_built_in_kind);
        let (endpoint, cluster) = (cluster.spec.control_plane_endpoint.address(), &cluster.metadata.key());
        let (spec, find) = (&policy.spec, |name: &str| secrets.iter().find(|it| it.metadata.name() == name));
        let invalid = |problem: String| {
            Failure::new(
                Reason::InvalidPolicy,
                format!("EtcdSnapshotPolicy {}: {problem}", policy.metadata.name()),
            )
        };
        let etcd_secret = SecretPurpose::EtcdCa.secret_name(&cluster.name);
        let etcd_authority = find(&etcd_secret).and_then(|it| SecretPurpose::EtcdCa.read(it).ok());
        let Some(etcd_authority) = etcd_authority.filter(|it| !it.key.is_empty()) else {
            let message =
                format!("Capstan cannot reach etcd without its CA and that CA's key in Secret {etcd_secret}");
            return Err(Failure::new(Reason::NotSupported, message));
        };
        let schedule = snapshots::parse(spec)
            .map_err(|problems| invalid(problems.first().map(ToString::to_string).unwrap_or_default()))?;
        let require = |name: &str| find(name).ok_or_else(|| invalid(format!("Secret {name} does not exist")));
        let (credentials, key) =
            (require(&spec.store.credentials_secret_name)?, require(&spec.encryption_secret_name)?);
        Ok(Self {
            cluster: cluster.clone(),
            endpoint,
            schedule,
            bucket: Bucket::open(&spec.store, cluster, credentials, key)?,
            location: Bucket::location(&spec.store, cluster),
            etcd_authority,
            missing_key: key_names(cluster).find(|name| has_every_key && find(name).is_none()),
            keys: key_names(cluster)
                .filter_map(|name| Some(without_history(find(&name)?, cluster)))
                .collect(),
        })
    }

    pub(super) fn keys_digest(&self) -> String {
        digest_of(json!(Vec::from_iter(self.keys.iter().map(|secret| &secret.data))))
    }
}

/// Leaves out the owners and all that the API server has added.
fn without_history(secret: &Secret, cluster: &Key) -> Secret {
    let mut metadata = ObjectMeta {
        name: secret.metadata.name.clone(),
        namespace: Some(cluster.namespace.clone()),
        ..ObjectMeta::default()
    };
    metadata.set_label(label::CLUSTER_NAME, &cluster.name);
    Secret { metadata, data: secret.data.clone(), type_: secret.type_.clone(), ..Secret::default() }
}
