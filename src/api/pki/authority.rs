//! Certificate authorities, and the certificates that they issue.

use std::fmt;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyIdMethod, KeyUsagePurpose, PublicKeyData, SigningKey,
};
use time::OffsetDateTime;
use x509_parser::extensions::ParsedExtension;

use super::keys::{certificate_pem, chain, parse};
use super::{Algorithm, Error, KeyPair};
use crate::{SignedDuration, Timestamp};
use x509_parser::oid_registry::OID_X509_ORGANIZATION_NAME;

/// Certificates are valid from this long before they are issued, for machines whose clocks are behind.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);

// DER tags.
const BIT_STRING: u8 = 0x03;
const OBJECT_IDENTIFIER: u8 = 0x06;
const UTF8_STRING: u8 = 0x0c;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;

/// Who a certificate is for.
#[derive(Clone, Copy, Debug)]
pub enum Subject<'a> {
    /// Kubernetes reads `name` as the user and `groups` as the user's groups.
    Client { name: &'a str, groups: &'a [&'a str] },
    /// `hosts` are DNS names or IP addresses.
    Server { name: &'a str, hosts: &'a [&'a str] },
}

/// A certificate authority that can sign.
pub struct Authority {
    bundle: String,
    /// The DER of the certificate in `bundle` that belongs to `key`.
    certificate: Vec<u8>,
    key: rcgen::KeyPair,
}

impl Authority {
    /// A new self-signed authority, for [`Authority::load`].
    pub fn generate(
        name: &str,
        algorithm: Algorithm,
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<KeyPair, Error> {
        let key = algorithm.generate()?;
        let mut params = params(name, lifetime, now)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        Ok(KeyPair { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// `pair.certificate` may be a bundle, in any order. The certificate that matches the key is the one that signs.
    pub fn load(pair: &KeyPair) -> Result<Self, Error> {
        let chain = chain(&pair.certificate)?;
        let key = pair.signing_key()?;
        for certificate in chain {
            let parsed = parse(&certificate)?;
            if *parsed.public_key().subject_public_key.data != *key.der_bytes() {
                continue;
            }
            // Version 1 certificates have no extensions with which to say what they are.
            if !parsed.is_ca() && !parsed.extensions().is_empty() {
                return Err(Error::NotAnAuthority);
            }
            return Ok(Self { bundle: pair.certificate.clone(), certificate, key });
        }
        Err(Error::KeyMismatch)
    }

    /// The PEM certificates that a peer must trust.
    pub fn bundle(&self) -> &str {
        &self.bundle
    }

    /// Whether the first of these PEM certificates names this authority as its issuer. This checks no signature.
    pub fn is_issuer_of(&self, certificates: &str) -> Result<bool, Error> {
        let chain = chain(certificates)?;
        let first = parse(chain.first().ok_or(Error::NoCertificate)?)?;
        Ok(first.issuer().as_raw() == parse(&self.certificate)?.subject().as_raw())
    }

    /// Generates a key, and issues a certificate for it.
    pub fn issue(
        &self,
        subject: Subject<'_>,
        algorithm: Algorithm,
        lifetime: SignedDuration,
        now: Timestamp,
    ) -> Result<KeyPair, Error> {
        let (Subject::Client { name, .. } | Subject::Server { name, .. }) = subject;
        let mut params = params(name, lifetime, now)?;
        let mut organizations: &[&str] = &[];
        match subject {
            Subject::Client { groups, .. } => {
                params.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
                organizations = groups;
            }
            Subject::Server { hosts, .. } => {
                params.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
                let hosts: Vec<String> = hosts.iter().map(|&host| host.to_owned()).collect();
                params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
            }
        }
        let key = algorithm.generate()?;
        let certificate = certificate_pem(self.sign(params, organizations, &key)?);
        Ok(KeyPair { certificate, key: key.serialize_pem() })
    }

    /// Signs a certificate for `key`, and returns its DER.
    ///
    /// Verifiers compare a certificate's issuer with the authority's subject byte for byte. But rcgen cannot write a
    /// name that repeats an attribute, as a company's `DC=com, DC=example` does. So rcgen makes a draft, and this
    /// function puts the authority's exact name into the draft and signs it again. The subject's `organizations` are
    /// added in the same way, because they also repeat an attribute.
    fn sign(
        &self,
        mut params: CertificateParams,
        organizations: &[&str],
        key: &rcgen::KeyPair,
    ) -> Result<Vec<u8>, Error> {
        let own = parse(&self.certificate)?;
        let mut issuer = CertificateParams::default();
        for extension in own.extensions() {
            if let ParsedExtension::SubjectKeyIdentifier(id) = extension.parsed_extension() {
                issuer.key_identifier_method = KeyIdMethod::PreSpecified(id.0.to_vec());
                params.use_authority_key_identifier_extension = true;
            }
        }
        let draft = params.signed_by(key, &Issuer::new(issuer, &self.key))?;

        let [body, algorithm, _signature] = der_fields(draft.der())?[..] else {
            return Err(Error::NoCertificate);
        };
        let mut body = der_fields(body)?;
        // The issuer is the fourth field, after the version, the serial number and the algorithm.
        *body.get_mut(3).ok_or(Error::NoCertificate)? = own.subject().as_raw();
        // The subject is the sixth, after the validity.
        let subject = with_organizations(body.get(5).ok_or(Error::NoCertificate)?, organizations)?;
        body[5] = &subject;
        let body = der_encode(SEQUENCE, &body);
        let signature = der_encode(BIT_STRING, &[&[0], &self.key.sign(&body)?]);
        Ok(der_encode(SEQUENCE, &[&body, algorithm, &signature]))
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}

fn params(name: &str, lifetime: SignedDuration, now: Timestamp) -> Result<CertificateParams, Error> {
    let after = |offset| {
        let time = now.checked_add(offset).map_err(|_| Error::ValidityOutOfRange)?;
        OffsetDateTime::from_unix_timestamp(time.as_second()).map_err(|_| Error::ValidityOutOfRange)
    };
    let mut params = CertificateParams::default();
    params.not_before = after(-CLOCK_SKEW)?;
    params.not_after = after(lifetime)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
    Ok(params)
}

/// Appends organizations to an encoded name.
fn with_organizations(name: &[u8], organizations: &[&str]) -> Result<Vec<u8>, Error> {
    let attribute_type = der_encode(OBJECT_IDENTIFIER, &[OID_X509_ORGANIZATION_NAME.as_bytes()]);
    let mut content = der_fields(name)?.concat();
    for organization in organizations {
        let value = der_encode(UTF8_STRING, &[organization.as_bytes()]);
        content.extend(der_encode(SET, &[&der_encode(SEQUENCE, &[&attribute_type, &value])]));
    }
    Ok(der_encode(SEQUENCE, &[&content]))
}

/// The encoded members of a DER sequence.
fn der_fields(sequence: &[u8]) -> Result<Vec<&[u8]>, Error> {
    use x509_parser::asn1_rs::{Any, FromDer};
    let read = |der| Any::from_der(der).map_err(|_| Error::NoCertificate);
    let mut unread = read(sequence)?.1.data;
    let mut der_fields = Vec::new();
    while !unread.is_empty() {
        let (rest, _) = read(unread)?;
        der_fields.push(&unread[..unread.len() - rest.len()]);
        unread = rest;
    }
    Ok(der_fields)
}

/// Encodes one DER value, whose content is `parts` joined together.
fn der_encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|&byte| byte == 0).collect();
    match length[..] {
        [short @ ..0x80] => [&[tag, short], &content[..]].concat(),
        _ => [&[tag, 0x80 | length.len() as u8], &length[..], &content[..]].concat(),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    use super::*;
    use crate::pki::{CertificateSettings, public_key_hashes, validity};

    const DAY: SignedDuration = SignedDuration::from_hours(24);
    const ADMIN: Subject = Subject::Client { name: "admin", groups: &["system:masters"] };

    fn openssl(dir: &Path, arguments: &str) -> String {
        let output = Command::new("openssl").args(arguments.split(' ')).current_dir(dir).output().unwrap();
        assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn assert_issues_what_openssl_accepts(ca: &KeyPair) {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("ca"), &ca.certificate).unwrap();
        let server = Subject::Server { name: "server", hosts: &["localhost", "127.0.0.1"] };
        for (subject, checks) in [
            (ADMIN, "-purpose sslclient"),
            (server, "-purpose sslserver -verify_hostname localhost -verify_ip 127.0.0.1"),
        ] {
            let authority = Authority::load(ca).unwrap();
            let issued = authority.issue(subject, Algorithm::EcdsaP256, DAY, Timestamp::now()).unwrap();
            fs::write(dir.path().join("leaf"), issued.certificate).unwrap();
            openssl(dir.path(), &format!("verify -CAfile ca {checks} leaf"));
        }
    }

    fn quick_ca() -> KeyPair {
        Authority::generate("test", Algorithm::EcdsaP256, DAY, Timestamp::now()).unwrap()
    }

    #[test]
    fn generated_authorities_have_the_named_algorithm_and_can_sign() {
        for (name, bits) in [
            ("ECDSA-P256", 256),
            ("ECDSA-P384", 384),
            ("RSA-2048", 2048),
            ("RSA-3072", 3072),
            ("RSA-4096", 4096),
        ] {
            let configuration =
                serde_json::from_value(serde_json::json!({"encryptionAlgorithm": name})).unwrap();
            let algorithm = CertificateSettings::from(&configuration).algorithm;
            let ca = Authority::generate("kubernetes", algorithm, DAY, Timestamp::now()).unwrap();
            let der = chain(&ca.certificate).unwrap().remove(0);
            assert_eq!(parse(&der).unwrap().public_key().parsed().unwrap().key_size(), bits);
            assert_issues_what_openssl_accepts(&ca);
        }
    }

    #[test]
    fn a_companys_authority_loads_in_every_key_format_also_from_windows_and_in_a_chain() {
        for (make_key, tag) in [
            ("genrsa -traditional 2048", "BEGIN RSA PRIVATE KEY"),
            ("genpkey -algorithm RSA", "BEGIN PRIVATE KEY"),
            ("ecparam -name prime256v1 -genkey", "BEGIN EC PRIVATE KEY"),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let key = openssl(dir.path(), make_key);
            assert!(key.contains(tag));
            fs::write(dir.path().join("key"), &key).unwrap();
            let own = openssl(dir.path(), "req -x509 -key key -subj /DC=com/DC=example/OU=a+OU=b/CN=ca");
            let bundle = quick_ca().certificate + &own;
            let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes();
            let pair = KeyPair::from_pem(&windows(&bundle), &windows(&key));
            assert_eq!(pair, KeyPair { certificate: bundle, key });
            assert_issues_what_openssl_accepts(&pair);
        }
    }

    #[test]
    fn unusable_authorities_are_refused_without_quoting_them() {
        let (ca, other) = (quick_ca(), quick_ca());
        let leaf = Authority::load(&ca).unwrap().issue(ADMIN, Algorithm::EcdsaP256, DAY, Timestamp::now());
        let damaged = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n";
        for (pair, error) in [
            (KeyPair { certificate: ca.key.clone(), ..ca.clone() }, Error::NoCertificate),
            (KeyPair { key: "hunter2".into(), ..ca.clone() }, Error::NoPrivateKey),
            (KeyPair { key: damaged.into(), ..ca.clone() }, Error::UnsupportedKey),
            (KeyPair { key: other.key, ..ca.clone() }, Error::KeyMismatch),
            (leaf.unwrap(), Error::NotAnAuthority),
        ] {
            assert_eq!(Authority::load(&pair).unwrap_err(), error);
        }
        assert_eq!(format!("{ca:?} {:?}", Authority::load(&ca).unwrap()), "KeyPair { .. } Authority { .. }");
    }

    #[test]
    fn validity_allows_for_clock_skew() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let ca = Authority::generate("test", Algorithm::EcdsaP256, DAY, now).unwrap();
        let read = validity(&ca.certificate).unwrap();
        assert_eq!((read.not_before, read.not_after), (now - CLOCK_SKEW, now + DAY));
        assert_eq!(read.half_life(), now + (DAY - CLOCK_SKEW) / 2);
    }

    #[test]
    fn discovery_hashes_are_those_that_openssl_computes() {
        let (dir, ca) = (tempfile::tempdir().unwrap(), quick_ca());
        fs::write(dir.path().join("key"), &ca.key).unwrap();
        openssl(dir.path(), "pkey -in key -pubout -outform der -out public");
        let expected = format!("sha256:{}", &openssl(dir.path(), "dgst -sha256 -r public")[..64]);
        let hashes = public_key_hashes(&(quick_ca().certificate + &ca.certificate)).unwrap();
        assert_eq!(hashes[1..], [expected]);
    }
}
