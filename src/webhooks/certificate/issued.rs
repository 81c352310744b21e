//! A serving certificate with its key and its CA, as they are stored in the Secret.

use std::sync::Arc;
use std::time::Duration;

use capstan_api::pki::{self, Algorithm, Authority, KeyPair, Subject, validity};
use capstan_api::{Key, ObjectMeta, SignedDuration, Timestamp};
use capstan_runtime::Write;
use capstan_serving::ServerCertificate;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};

pub(super) const LIFETIME: SignedDuration = SignedDuration::from_hours(365 * 24);
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const AUTHORITIES: &str = "ca.crt";

pub(super) type Certificate = CertificateDer<'static>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct IssuedCertificate {
    pub pair: KeyPair,
    pub authorities: Vec<Certificate>,
}

impl IssuedCertificate {
    /// The CA signs this one certificate, and its key is not kept.
    pub(super) fn generate(service: &Key, now: Timestamp) -> Result<Self, pki::Error> {
        // Verifiers look a CA up by name, so the two in a bundle should not share one.
        let name = format!("capstan-webhook-ca-{:08x}", rand::random::<u32>());
        let ca = Authority::generate(&name, Algorithm::EcdsaP256, LIFETIME, now)?;
        let subject = Subject::Server { name: "capstan-webhook", hosts: &[&host(service)] };
        let pair = Authority::load(&ca)?.issue(subject, Algorithm::EcdsaP256, LIFETIME, now)?;
        Ok(Self { pair, authorities: decode(ca.certificate.as_bytes()) })
    }

    /// `None` unless the Secret has a certificate with its matching key, and the Secret's own CA verifies it for
    /// `service`.
    pub(super) fn read(secret: &Secret, service: &Key, now: Timestamp) -> Option<Self> {
        let field = |name: &str| Some(secret.data.as_ref()?.get(name)?.0.as_slice());
        let pair = KeyPair::from_pem(field(CERTIFICATE)?, field(KEY)?);
        let issued = Self { pair, authorities: decode(field(AUTHORITIES)?) };
        let has_matching_key = ServerCertificate::accepts(&issued.pair);
        (has_matching_key && issued.is_trusted_by(&issued.authorities, service, now)).then_some(issued)
    }

    /// The write that stores this certificate in the Secret. It fails if another replica has written since `live` was
    /// read.
    pub(super) fn write(&self, key: &Key, live: Option<&Secret>) -> Option<Write> {
        let (name, namespace) = (Some(key.name.clone()), Some(key.namespace.clone()));
        let mut secret = live.cloned().unwrap_or_else(|| Secret {
            metadata: ObjectMeta { name, namespace, ..ObjectMeta::default() },
            type_: Some("kubernetes.io/tls".to_owned()),
            ..Secret::default()
        });
        let authorities = encode(&self.authorities);
        let fields =
            [(CERTIFICATE, &self.pair.certificate), (KEY, &self.pair.key), (AUTHORITIES, &authorities)];
        let fields = fields.map(|(name, pem)| (name.to_owned(), ByteString(pem.clone().into_bytes())));
        secret.data.get_or_insert_default().extend(fields);
        live.map_or_else(|| Some(Write::create(&secret)), |live| Write::edit(live, &secret))
    }

    /// Whether three quarters of the certificate's lifetime have passed. cert-manager renews after two thirds. So if
    /// cert-manager still manages the Secret, it renews first and the two never compete.
    pub(super) fn needs_renewal(&self, now: Timestamp) -> bool {
        validity(&self.pair.certificate).ok().is_none_or(|period| {
            period.not_after.duration_since(now) <= period.not_after.duration_since(period.not_before) / 4
        })
    }

    /// Whether a client with this bundle would accept the certificate from the Service.
    pub(super) fn is_trusted_by(&self, bundle: &[Certificate], service: &Key, now: Timestamp) -> bool {
        let verify = || {
            let mut roots = RootCertStore::empty();
            // rustls ignores the dates of a root, but the API server does not.
            roots.add_parsable_certificates(bundle.iter().filter(|ca| is_unexpired(ca, now)).cloned());
            let verifier =
                WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::new(default_provider()));
            let chain = decode(self.pair.certificate.as_bytes());
            let (leaf, rest) = chain.split_first()?;
            let name = ServerName::try_from(host(service)).ok()?;
            let now = UnixTime::since_unix_epoch(Duration::from_secs(now.as_second().try_into().ok()?));
            verifier.build().ok()?.verify_server_cert(leaf, rest, &name, &[], now).ok()
        };
        verify().is_some()
    }
}

/// The name that the API server checks.
fn host(service: &Key) -> String {
    format!("{}.{}.svc", service.name, service.namespace)
}

pub(super) fn is_unexpired(certificate: &Certificate, now: Timestamp) -> bool {
    validity(&encode(std::slice::from_ref(certificate))).is_ok_and(|period| now <= period.not_after)
}

/// The certificates up to the first damaged block.
pub(super) fn decode(pem: &[u8]) -> Vec<Certificate> {
    let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem);
    Certificate::pem_slice_iter(pem).map_while(Result::ok).collect()
}

pub(super) fn encode(certificates: &[Certificate]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    certificates
        .iter()
        .map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.to_vec()), unix))
        .collect()
}
