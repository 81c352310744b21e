//! The Secrets that hold a cluster's certificate authorities and service-account keys.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use serde::{Deserialize, Serialize};

use super::keys::{chain, parse, pem_blocks};
use super::{Algorithm, Authority, Error, KeyPair};
use crate::bootstrap::{ClusterConfiguration, EncryptionAlgorithm};
use crate::names::{label, secret};
use crate::{Key, MetaExt, ObjectMeta, SignedDuration, Timestamp};

const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";

/// What one of a cluster's certificate Secrets is for. This decides the Secret's name. A rotation stores the
/// variants' names, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SecretPurpose {
    ClusterCa,
    EtcdCa,
    FrontProxyCa,
    ServiceAccount,
    /// The API server's client certificate for an external etcd.
    EtcdClient,
}

impl SecretPurpose {
    pub fn secret_name(self, cluster: &str) -> String {
        let suffix = match self {
            Self::ClusterCa => "ca",
            Self::EtcdCa => "etcd",
            Self::FrontProxyCa => "proxy",
            Self::ServiceAccount => "sa",
            Self::EtcdClient => "apiserver-etcd-client",
        };
        format!("{cluster}-{suffix}")
    }

    /// Reads and checks the Secret's content. In a bundle, the certificate that matches the key is moved to the front.
    /// The key may be empty.
    pub fn read(self, secret: &Secret) -> Result<KeyPair, SecretError> {
        let entry =
            |name| secret.data.as_ref().and_then(|data| data.get(name)).map_or(&[][..], |bytes| &bytes.0);
        let pair = KeyPair::from_pem(entry(CERTIFICATE), entry(KEY));
        let checked = if self == Self::ServiceAccount {
            // The API server also takes the public key from a certificate.
            let keys = pem_blocks(&pair.certificate, &["PUBLIC KEY", "RSA PUBLIC KEY", "CERTIFICATE"]);
            if keys.is_empty() { Err(Error::NoPublicKey) } else { Ok(()) }
        } else {
            chain(&pair.certificate).and_then(|chain| chain.iter().try_for_each(|der| parse(der).map(drop)))
        };
        checked
            .map(|()| pair.with_own_certificate_first())
            .map_err(|cause| SecretError::Unusable(secret.metadata.name().to_owned(), cause))
    }

    /// A new CA, or a new pair for service accounts.
    pub fn generate(self, settings: CertificateSettings, now: Timestamp) -> Result<KeyPair, Error> {
        let CertificateSettings { algorithm, ca_validity_days, .. } = settings;
        let lifetime = SignedDuration::from_hours(24 * i64::from(ca_validity_days.unwrap_or(3650)));
        match self {
            Self::ServiceAccount => KeyPair::for_service_accounts(algorithm),
            Self::EtcdCa => Authority::generate("etcd-ca", algorithm, lifetime, now),
            Self::FrontProxyCa => Authority::generate("front-proxy-ca", algorithm, lifetime, now),
            _ => Authority::generate("kubernetes", algorithm, lifetime, now),
        }
    }
}

impl KeyPair {
    /// Any other entries of the Secret are kept.
    pub fn store_in(&self, secret: &mut Secret) {
        let entries = [(CERTIFICATE, &self.certificate), (KEY, &self.key)];
        let entries = entries.map(|(name, pem)| (name.to_owned(), ByteString(pem.clone().into_bytes())));
        secret.data.get_or_insert_default().extend(entries);
    }
}

/// What kubeadm's ClusterConfiguration says about certificates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CertificateSettings {
    pub algorithm: Algorithm,
    /// Ten years if not given.
    pub ca_validity_days: Option<i32>,
    pub has_external_etcd: bool,
}

impl From<&ClusterConfiguration> for CertificateSettings {
    fn from(configuration: &ClusterConfiguration) -> Self {
        let algorithm = match configuration.encryption_algorithm {
            Some(EncryptionAlgorithm::EcdsaP256) => Algorithm::EcdsaP256,
            Some(EncryptionAlgorithm::EcdsaP384) => Algorithm::EcdsaP384,
            Some(EncryptionAlgorithm::Rsa3072) => Algorithm::Rsa3072,
            Some(EncryptionAlgorithm::Rsa4096) => Algorithm::Rsa4096,
            Some(EncryptionAlgorithm::Rsa2048 | EncryptionAlgorithm::Other(_)) | None => Algorithm::Rsa2048,
        };
        Self {
            algorithm,
            ca_validity_days: configuration.ca_certificate_validity_period_days,
            has_external_etcd: configuration.etcd.external.is_some(),
        }
    }
}

impl CertificateSettings {
    /// The Secrets that a control-plane machine needs.
    pub fn purposes(self) -> impl Iterator<Item = SecretPurpose> {
        [
            SecretPurpose::ClusterCa,
            SecretPurpose::EtcdCa,
            SecretPurpose::FrontProxyCa,
            SecretPurpose::ServiceAccount,
        ]
        .into_iter()
        .chain(self.has_external_etcd.then_some(SecretPurpose::EtcdClient))
    }

    /// Whether only the user can supply the Secret.
    pub fn is_external(self, purpose: SecretPurpose) -> bool {
        self.has_external_etcd && matches!(purpose, SecretPurpose::EtcdCa | SecretPurpose::EtcdClient)
    }
}

/// Each variant names the Secret.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SecretError {
    #[error("Secret {0} does not exist")]
    Missing(String),
    #[error("Secret {0} cannot be used: {1}")]
    Unusable(String, Error),
}

/// The certificates that a cluster's control-plane machines share.
#[derive(Clone, Debug)]
pub struct Certificates {
    cluster: Key,
    settings: CertificateSettings,
    found: BTreeMap<SecretPurpose, KeyPair>,
}

impl Certificates {
    /// `secrets` must be all of the cluster's certificate Secrets that exist, for each purpose that `settings` lists.
    /// Secrets that users supply often have no label, so the caller must confirm each cache miss with a live read.
    pub fn read<'a>(
        cluster: &Key,
        settings: CertificateSettings,
        secrets: impl IntoIterator<Item = &'a Secret>,
    ) -> Result<Self, SecretError> {
        let mut found = BTreeMap::new();
        for secret in secrets {
            let name = secret.metadata.name();
            let Some(purpose) =
                settings.purposes().find(|purpose| purpose.secret_name(&cluster.name) == name)
            else {
                continue;
            };
            let pair = purpose.read(secret)?;
            let needs_key = !(settings.has_external_etcd && purpose == SecretPurpose::EtcdCa);
            if needs_key && pair.key.is_empty() {
                return Err(SecretError::Unusable(name.to_owned(), Error::NoPrivateKey));
            }
            found.insert(purpose, pair);
        }
        Ok(Self { cluster: cluster.clone(), settings, found })
    }

    pub fn get(&self, purpose: SecretPurpose) -> Result<&KeyPair, SecretError> {
        self.found.get(&purpose).ok_or_else(|| SecretError::Missing(purpose.secret_name(&self.cluster.name)))
    }

    /// Every key pair. The error names the first Secret that is missing.
    pub fn all(&self) -> Result<Vec<(SecretPurpose, &KeyPair)>, SecretError> {
        self.settings.purposes().map(|purpose| Ok((purpose, self.get(purpose)?))).collect()
    }

    pub fn authority(&self, purpose: SecretPurpose) -> Result<Authority, SecretError> {
        Authority::load(self.get(purpose)?)
            .map_err(|cause| SecretError::Unusable(purpose.secret_name(&self.cluster.name), cause))
    }

    /// Generates the Secrets that are missing, without owner references.
    ///
    /// Never call this for an initialized cluster, whose machines trust the old keys. Use the new keys only after
    /// reading the Secrets back, because another writer may have created them first.
    pub fn generate_missing(&self, now: Timestamp) -> Result<Vec<Secret>, SecretError> {
        let missing = || self.settings.purposes().filter(|purpose| !self.found.contains_key(purpose));
        if let Some(external) = missing().find(|&purpose| self.settings.is_external(purpose)) {
            return Err(SecretError::Missing(external.secret_name(&self.cluster.name)));
        }
        missing().map(|purpose| self.generate(purpose, now)).collect()
    }

    fn generate(&self, purpose: SecretPurpose, now: Timestamp) -> Result<Secret, SecretError> {
        let name = purpose.secret_name(&self.cluster.name);
        let pair = purpose
            .generate(self.settings, now)
            .map_err(|cause| SecretError::Unusable(name.clone(), cause))?;

        let mut metadata = ObjectMeta {
            name: Some(name),
            namespace: Some(self.cluster.namespace.clone()),
            ..Default::default()
        };
        metadata.set_label(label::CLUSTER_NAME, &self.cluster.name);
        let mut secret = Secret { metadata, type_: Some(secret::TYPE.to_owned()), ..Default::default() };
        pair.store_in(&mut secret);
        Ok(secret)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: CertificateSettings = CertificateSettings {
        algorithm: Algorithm::EcdsaP256,
        ca_validity_days: Some(2),
        has_external_etcd: false,
    };

    fn read(settings: CertificateSettings, secrets: &[Secret]) -> Result<Certificates, SecretError> {
        Certificates::read(&Key::new("default", "c"), settings, secrets)
    }

    fn generate(settings: CertificateSettings, secrets: &[Secret]) -> Result<Vec<Secret>, SecretError> {
        read(settings, secrets)?.generate_missing(Timestamp::UNIX_EPOCH)
    }

    fn names(secrets: &[Secret]) -> Vec<&str> {
        secrets.iter().map(|secret| secret.metadata.name()).collect()
    }

    #[test]
    fn only_missing_secrets_are_generated() {
        let all = generate(QUICK, &[]).unwrap();
        assert_eq!(names(&all), ["c-ca", "c-etcd", "c-proxy", "c-sa"]);
        assert_eq!(names(&generate(QUICK, &all[..2]).unwrap()), ["c-proxy", "c-sa"]);
        assert_eq!(read(QUICK, &all[..2]).unwrap().all(), Err(SecretError::Missing("c-proxy".into())));

        let certificates = read(QUICK, &all).unwrap();
        let ca = certificates.authority(SecretPurpose::ClusterCa).unwrap();
        assert_eq!(crate::pki::validity(ca.bundle()).unwrap().not_after.as_second(), 2 * 86_400);
        assert!(
            certificates.get(SecretPurpose::ServiceAccount).unwrap().certificate.contains("BEGIN PUBLIC KEY")
        );
    }

    #[test]
    fn an_external_etcds_secrets_come_from_the_user_and_its_ca_needs_no_key() {
        let external = CertificateSettings { has_external_etcd: true, ..QUICK };
        assert_eq!(generate(external, &[]), Err(SecretError::Missing("c-etcd".into())));

        let mut supplied = generate(QUICK, &[]).unwrap()[..2].to_vec();
        supplied[0].metadata.name = Some("c-apiserver-etcd-client".into());
        supplied[1].data.as_mut().unwrap().remove(KEY);
        assert_eq!(names(&generate(external, &supplied).unwrap()), ["c-ca", "c-proxy", "c-sa"]);
        assert_eq!(
            generate(QUICK, &supplied),
            Err(SecretError::Unusable("c-etcd".into(), Error::NoPrivateKey))
        );
    }

    #[test]
    fn the_keys_certificate_is_read_first_and_the_rest_of_a_bundle_is_kept() {
        let mut secrets = generate(QUICK, &[]).unwrap();
        let [own, second, third] =
            [0, 1, 2].map(|index| SecretPurpose::ClusterCa.read(&secrets[index]).unwrap());
        assert_eq!(own.first_of_bundle(), None);
        let bundle = [&second, &third, &own].map(|pair| pair.certificate.as_str()).concat();
        secrets[0].data.as_mut().unwrap().insert(CERTIFICATE.into(), ByteString(bundle.into()));
        let read = SecretPurpose::ClusterCa.read(&secrets[0]).unwrap();
        assert_eq!(read.certificate, [&own, &second, &third].map(|pair| pair.certificate.as_str()).concat());
        assert_eq!(read.first_of_bundle(), Some(own.certificate));
    }

    #[test]
    fn a_damaged_secret_is_named_and_never_replaced() {
        let mut secrets = generate(QUICK, &[]).unwrap();
        secrets[0].data.as_mut().unwrap().insert(CERTIFICATE.into(), ByteString(b"\xff junk".into()));
        let error = generate(QUICK, &secrets).unwrap_err();
        assert_eq!(error.to_string(), "Secret c-ca cannot be used: it holds no certificate in PEM form");
    }
}
