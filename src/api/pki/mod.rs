//! Certificate authorities, certificates and kubeconfigs. No I/O.
//!
//! Nothing here prints key material: `Debug` leaves it out, and errors never quote their input.

mod authority;
mod certificates;
mod expiry;
mod keys;
mod kubeconfig;
mod stage_mark;

pub use self::authority::{Authority, Subject};
pub use self::certificates::{CertificateSettings, Certificates, SecretError, SecretPurpose};
pub use self::expiry::FirstExpiry;
pub use self::keys::{Algorithm, KeyPair, Validity, public_key_hashes, validity};
pub use self::kubeconfig::{
    admin_kubeconfig, kubeconfig, kubeconfig_authorities, kubeconfig_client_certificate, kubeconfig_server,
    kubeconfig_validity,
};
pub use self::stage_mark::{CERTIFICATES_FIELD, lacks_certificates, stage_mark};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it holds no certificate in PEM form")]
    NoCertificate,
    #[error("it holds no public key in PEM form")]
    NoPublicKey,
    #[error("it holds no private key in PEM form (unencrypted PKCS#1, PKCS#8 or SEC1)")]
    NoPrivateKey,
    #[error("the private key is damaged, or is not RSA of 2048 bits or more, ECDSA or Ed25519")]
    UnsupportedKey,
    #[error("the private key belongs to none of the certificates")]
    KeyMismatch,
    #[error("the certificate is not that of a certificate authority")]
    NotAnAuthority,
    #[error("the validity period is out of range")]
    ValidityOutOfRange,
    #[error("cannot generate a key or certificate: {0}")]
    Generate(rcgen::Error),
}

// This is written by hand because `#[from]` would also make the inner error the `source`, and a printed error chain
// would then show it twice.
impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Self::Generate(error)
    }
}

/// The names of the Secrets with a cluster's certificate authorities, service-account keys and kubeconfig.
pub fn key_secrets(cluster: &str) -> impl Iterator<Item = String> {
    let purposes =
        CertificateSettings { has_external_etcd: true, ..CertificateSettings::default() }.purposes();
    purposes.map(|purpose| purpose.secret_name(cluster)).chain([crate::names::secret::kubeconfig(cluster)])
}
