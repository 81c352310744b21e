//! The certificate that a listener presents, and the protocol versions that it speaks.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use capstan_api::pki::KeyPair;
use parking_lot::RwLock;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::version::{TLS12, TLS13};
use tokio_rustls::TlsAcceptor;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum TlsVersion {
    #[value(name = "VersionTLS12")]
    Tls12,
    #[value(name = "VersionTLS13")]
    Tls13,
}

/// A certificate that can be replaced while it is served. Open connections carry on.
#[derive(Debug, Default)]
pub struct ServerCertificate(RwLock<Option<Arc<CertifiedKey>>>);

impl ServerCertificate {
    /// If `pair` is incomplete or inconsistent, this fails, and the previous certificate stays in use.
    pub fn set(&self, pair: &KeyPair) -> anyhow::Result<()> {
        *self.0.write() = Some(Arc::new(certified(pair)?));
        Ok(())
    }

    pub fn accepts(pair: &KeyPair) -> bool {
        certified(pair).is_ok()
    }

    pub(super) fn acceptor(self: Arc<Self>, min_version: TlsVersion) -> Result<TlsAcceptor, rustls::Error> {
        let versions: &[_] = match min_version {
            TlsVersion::Tls12 => &[&TLS13, &TLS12],
            TlsVersion::Tls13 => &[&TLS13],
        };
        let config = rustls::ServerConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(versions)?
            .with_no_client_auth()
            .with_cert_resolver(self);
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for ServerCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

/// The PEM parser's errors are dropped, because they can quote the input.
fn certified(pair: &KeyPair) -> anyhow::Result<CertifiedKey> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pair.certificate.as_bytes()).collect();
    let chain =
        chain.ok().filter(|chain| !chain.is_empty()).context("the certificate is not complete, valid PEM")?;
    let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes())
        .ok()
        .context("the key is not complete, valid PEM")?;
    CertifiedKey::from_der(chain, key, &default_provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => anyhow!("the key does not belong to the certificate"),
        _ => error.into(),
    })
}
