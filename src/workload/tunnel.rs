//! TLS connections to a Pod's port, through the workload cluster's API server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use capstan_api::Key;
use capstan_api::pki::KeyPair;
use capstan_runtime::{ApiClient, Forwarding};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio::io::DuplexStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// The CAs to trust for a connection to a Pod and, optionally, a client certificate.
#[derive(Clone)]
pub(super) struct TlsSettings {
    config: Arc<ClientConfig>,
}

impl TlsSettings {
    /// `authorities` is PEM. The parser's errors are dropped, because they can quote the input.
    pub(super) fn new(authorities: &str, identity: Option<&KeyPair>) -> Result<Self> {
        let chain = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(chain(authorities));
        let provider = default_provider();
        let verifier = AnyNameVerifier { roots, algorithms: provider.signature_verification_algorithms };
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let config = match identity {
            Some(pair) => {
                let key =
                    PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).ok().context("the key is not PEM")?;
                config.with_client_auth_cert(chain(&pair.certificate), key)?
            }
            None => config.with_no_client_auth(),
        };
        Ok(Self { config: Arc::new(config) })
    }

    pub(super) fn requiring_http2(mut self) -> Self {
        Arc::make_mut(&mut self.config).alpn_protocols = vec![b"h2".to_vec()];
        self
    }

    /// Opens a port-forward and makes the TLS handshake. `name` is only sent as SNI, and is not verified. The stream
    /// works until the returned [`Forwarding`] is dropped.
    pub(super) async fn connect(
        &self,
        client: &ApiClient,
        pod: &Key,
        port: u16,
        name: ServerName<'static>,
        time_limit: Duration,
    ) -> Result<(TlsStream<DuplexStream>, Forwarding)> {
        let connect = async {
            let (stream, forwarding) = client.port_forward(pod, port).await.context("port-forward failed")?;
            let handshake = TlsConnector::from(self.config.clone()).connect(name, stream);
            Ok((handshake.await.context("the TLS handshake failed")?, forwarding))
        };
        tokio::time::timeout(time_limit, connect).await.ok().context("no connection in time")?
    }
}

/// Accepts any server certificate that the cluster's CA has signed, whatever its names. The port-forward already
/// selects the Pod, and no single name is in the certificates of every distribution.
#[derive(Debug)]
struct AnyNameVerifier {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyNameVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        verify_server_cert_signed_by_trust_anchor(
            &certificate.try_into()?,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use capstan_api::pki::{Algorithm, Authority, Subject};
    use capstan_api::{SignedDuration, Timestamp};

    use super::*;

    #[test]
    fn a_certificate_needs_the_clusters_signature_and_no_particular_name() {
        let (algorithm, day, now) = (Algorithm::EcdsaP256, SignedDuration::from_hours(24), Timestamp::now());
        let [ours, theirs] = ["a", "b"].map(|name| Authority::generate(name, algorithm, day, now).unwrap());
        let der = |pair: &KeyPair| CertificateDer::from_pem_slice(pair.certificate.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(der(&ours)).unwrap();
        let verifier =
            AnyNameVerifier { roots, algorithms: default_provider().signature_verification_algorithms };
        let accepts = |authority: &KeyPair, subject| {
            let pair = Authority::load(authority).unwrap().issue(subject, algorithm, day, now).unwrap();
            let name = ServerName::try_from("etcd-a").unwrap();
            verifier.verify_server_cert(&der(&pair), &[], &name, &[], UnixTime::now()).is_ok()
        };
        assert!(accepts(&ours, Subject::Server { name: "other", hosts: &["other"] }));
        assert!(!accepts(&theirs, Subject::Server { name: "etcd-a", hosts: &["etcd-a"] }));
        assert!(!accepts(&ours, Subject::Client { name: "etcd-a", groups: &[] }));
    }
}
