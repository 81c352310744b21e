//! Generates keys, and reads keys and certificates in PEM form.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use rcgen::{PublicKeyData, RsaKeySize};
use serde::{Deserialize, Serialize};
use x509_parser::certificate::X509Certificate;
use x509_parser::prelude::FromDer;
use x509_parser::x509::SubjectPublicKeyInfo;

use super::Error;
use crate::Timestamp;

/// The values of kubeadm's `encryptionAlgorithm`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Algorithm {
    EcdsaP256,
    EcdsaP384,
    #[default]
    Rsa2048,
    Rsa3072,
    Rsa4096,
}

impl Algorithm {
    pub(super) fn generate(self) -> Result<rcgen::KeyPair, Error> {
        let rsa = |size| rcgen::KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, size);
        Ok(match self {
            Self::EcdsaP256 => rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
            Self::EcdsaP384 => rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
            Self::Rsa2048 => rsa(RsaKeySize::_2048),
            Self::Rsa3072 => rsa(RsaKeySize::_3072),
            Self::Rsa4096 => rsa(RsaKeySize::_4096),
        }?)
    }
}

/// A certificate or chain with its private key, both in PEM form. For service accounts, `certificate` is a bare
/// public key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyPair {
    pub certificate: String,
    pub key: String,
}

impl KeyPair {
    /// Takes the bytes of two files, which may have been saved on Windows.
    pub fn from_pem(certificate: &[u8], key: &[u8]) -> Self {
        Self { certificate: normalize_pem(certificate), key: normalize_pem(key) }
    }

    /// A new pair for signing service-account tokens.
    pub fn for_service_accounts(algorithm: Algorithm) -> Result<Self, Error> {
        let key = algorithm.generate()?;
        Ok(Self { certificate: key.public_key_pem(), key: key.serialize_pem() })
    }

    /// Moves the certificate that matches the key to the front, because kubeadm assumes that it is the first in the
    /// file. The others keep their order.
    pub(super) fn with_own_certificate_first(mut self) -> Self {
        let mut certificates = pem_blocks(&self.certificate, &["CERTIFICATE"]);
        if certificates.len() < 2 {
            return self;
        }
        let Some(own) = self.key_fingerprint() else { return self };
        let position =
            certificates.iter().position(|der| certificate_fingerprint(der).as_ref() == Some(&own));
        if let Some(position @ 1..) = position {
            certificates[..=position].rotate_right(1);
            self.certificate = certificates.into_iter().map(certificate_pem).collect();
        }
        self
    }

    /// The first certificate alone, if there are several.
    pub fn first_of_bundle(&self) -> Option<String> {
        let mut certificates = pem_blocks(&self.certificate, &["CERTIFICATE"]);
        (certificates.len() > 1).then(|| certificate_pem(certificates.swap_remove(0)))
    }

    /// This key, with the certificates or public keys of both pairs. Its own come first.
    pub fn also_trusting(&self, other: &Self) -> Self {
        let mut blocks: Vec<pem::Pem> = Vec::new();
        for block in
            [self, other].iter().flat_map(|pair| pem::parse_many(&pair.certificate).unwrap_or_default())
        {
            // A file may have its private key after its certificate, and a bundle is published.
            if !blocks.contains(&block) && !block.tag().contains("PRIVATE") {
                blocks.push(block);
            }
        }
        Self { certificate: blocks.iter().map(encode_pem).collect(), key: self.key.clone() }
    }

    /// Each certificate or public key of the bundle, in PEM form.
    pub fn split_bundle(&self) -> Vec<String> {
        let public = self.also_trusting(self).certificate;
        pem::parse_many(public).unwrap_or_default().iter().map(encode_pem).collect()
    }

    /// A short digest of the private key's public half.
    pub fn key_fingerprint(&self) -> Option<String> {
        Some(fingerprint(self.signing_key().ok()?.der_bytes()))
    }

    /// The digest of [`Self::key_fingerprint`], for each certificate and public key in `certificate`.
    pub fn public_fingerprints(&self) -> Vec<String> {
        let of_key = |der: &[u8]| {
            Some(fingerprint(&SubjectPublicKeyInfo::from_der(der).ok()?.1.subject_public_key.data))
        };
        let mut all = Vec::new();
        all.extend(
            pem_blocks(&self.certificate, &["CERTIFICATE"])
                .iter()
                .filter_map(|der| certificate_fingerprint(der)),
        );
        all.extend(pem_blocks(&self.certificate, &["PUBLIC KEY"]).iter().filter_map(|der| of_key(der)));
        all.extend(pem_blocks(&self.certificate, &["RSA PUBLIC KEY"]).iter().map(|der| fingerprint(der)));
        all
    }

    pub(super) fn signing_key(&self) -> Result<rcgen::KeyPair, Error> {
        let keys = pem_blocks(&self.key, &["PRIVATE KEY", "RSA PRIVATE KEY", "EC PRIVATE KEY"]);
        let key = keys.first().ok_or(Error::NoPrivateKey)?;
        rcgen::KeyPair::try_from(key.as_slice()).map_err(|_| Error::UnsupportedKey)
    }
}

impl fmt::Debug for KeyPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyPair").finish_non_exhaustive()
    }
}

/// When a certificate can be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Validity {
    /// The middle of the validity period.
    pub fn half_life(self) -> Timestamp {
        self.not_before + self.not_after.duration_since(self.not_before) / 2
    }
}

/// The validity of the first certificate in `pem`.
pub fn validity(pem: &str) -> Result<Validity, Error> {
    let chain = chain(pem)?;
    let period = parse(chain.first().ok_or(Error::NoCertificate)?)?.validity().clone();
    // "No expiry" is written as the last second of 9999, which is a day later than the largest `Timestamp`.
    let at = |second| Timestamp::from_second(second).unwrap_or(Timestamp::MAX);
    Ok(Validity {
        not_before: at(period.not_before.timestamp()),
        not_after: at(period.not_after.timestamp()),
    })
}

/// kubeadm's `caCertHashes`: one for each certificate in `pem`.
pub fn public_key_hashes(pem: &str) -> Result<Vec<String>, Error> {
    let hash = |der: &Vec<u8>| {
        let hash = digest(&SHA256, parse(der)?.public_key().raw);
        let hex: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(format!("sha256:{hex}"))
    };
    chain(pem)?.iter().map(hash).collect()
}

fn fingerprint(public_key: &[u8]) -> String {
    digest(&SHA256, public_key).as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn certificate_fingerprint(der: &[u8]) -> Option<String> {
    Some(fingerprint(&parse(der).ok()?.public_key().subject_public_key.data))
}

pub(super) fn certificate_pem(der: Vec<u8>) -> String {
    encode_pem(&pem::Pem::new("CERTIFICATE", der))
}

fn encode_pem(block: &pem::Pem) -> String {
    pem::encode_config(block, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

/// The DER of every certificate in `pem`. It is an error if there is none.
pub(super) fn chain(pem: &str) -> Result<Vec<Vec<u8>>, Error> {
    Some(pem_blocks(pem, &["CERTIFICATE"])).filter(|chain| !chain.is_empty()).ok_or(Error::NoCertificate)
}

pub(super) fn parse(der: &[u8]) -> Result<X509Certificate<'_>, Error> {
    x509_parser::parse_x509_certificate(der).map(|(_, parsed)| parsed).map_err(|_| Error::NoCertificate)
}

/// The content of each PEM block that has one of `tags`. Malformed PEM gives no blocks: the parser's errors are
/// dropped, because they can quote the input.
pub(super) fn pem_blocks(pem: &str, tags: &[&str]) -> Vec<Vec<u8>> {
    let all = pem::parse_many(pem).unwrap_or_default();
    all.into_iter().filter(|block| tags.contains(&block.tag())).map(pem::Pem::into_contents).collect()
}

/// Removes byte-order marks and Windows line endings. Go's PEM reader, which kubeadm uses, misses a block that starts
/// with a byte-order mark.
fn normalize_pem(pem: &[u8]) -> String {
    String::from_utf8_lossy(pem).replace('\u{feff}', "").replace("\r\n", "\n")
}
