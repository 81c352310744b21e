//! TLS connections to a Pod's port, through the workload cluster's API server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::DuplexStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::api::Key;
use crate::pki::KeyPair;
use crate::runtime::{Forwarding, Server};

/// Whom to trust at the other end, and who we are.
#[derive(Clone)]
pub(super) struct Trust {
    config: Arc<ClientConfig>,
    /// A name that kubeadm puts in every certificate of that component.
    server_name: &'static str,
}

impl Trust {
    /// `authorities` is PEM. The parser's errors are dropped, because they can quote the input.
    pub(super) fn new(
        authorities: &str,
        server_name: &'static str,
        client: Option<&KeyPair>,
    ) -> Result<Self> {
        let chain = |pem: &str| CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect::<Vec<_>>();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(chain(authorities));
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match client {
            Some(pair) => {
                let key =
                    PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).ok().context("the key is not PEM")?;
                config.with_client_auth_cert(chain(&pair.certificate), key)?
            }
            None => config.with_no_client_auth(),
        };
        Ok(Self { config: Arc::new(config), server_name })
    }

    /// The stream works for as long as the second value lives.
    pub(super) async fn connect(
        &self,
        server: &Server,
        pod: &Key,
        port: u16,
        time_limit: Duration,
    ) -> Result<(TlsStream<DuplexStream>, Forwarding)> {
        let connect = async {
            let (stream, forwarding) = server.port_forward(pod, port).await.context("port-forward failed")?;
            let handshake = TlsConnector::from(self.config.clone())
                .connect(ServerName::try_from(self.server_name)?, stream);
            Ok((handshake.await.context("the TLS handshake failed")?, forwarding))
        };
        tokio::time::timeout(time_limit, connect).await.ok().context("no connection in time")?
    }
}
