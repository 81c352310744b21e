//! The server's side of TLS.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority, KeyPair, Subject};
use capstan_api::{SignedDuration, Timestamp};
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::Value;
use tokio_rustls::TlsAcceptor;

/// With a new certificate for these hosts, which lasts a year.
pub fn acceptor(authority: &KeyPair, hosts: &[&str]) -> TlsAcceptor {
    let (subject, year) = (Subject::Server { name: hosts[0], hosts }, SignedDuration::from_hours(365 * 24));
    let own = Authority::load(authority)
        .unwrap()
        .issue(subject, Algorithm::EcdsaP256, year, Timestamp::now())
        .unwrap();
    let chain = vec![CertificateDer::from_pem_slice(own.certificate.as_bytes()).unwrap()];
    let config = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(own.key.as_bytes()).unwrap());
    Arc::new(config.unwrap()).into()
}

pub fn http2_acceptor(authority: &KeyPair, hosts: &[&str]) -> TlsAcceptor {
    let mut config = ServerConfig::clone(acceptor(authority, hosts).config());
    config.alpn_protocols = vec![b"h2".to_vec()];
    Arc::new(config).into()
}

pub fn key_pair_in(secret: &Value) -> KeyPair {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| {
        String::from_utf8(BASE64_STANDARD.decode(secret["data"][name].as_str().unwrap()).unwrap()).unwrap()
    });
    KeyPair { certificate, key }
}
