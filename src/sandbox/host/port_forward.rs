//! The simulated kubelet's port. All that it serves is port-forwarding over WebSocket, to etcd and the API server.
//!
//! Each message starts with a channel byte: 0 for data, 1 for an error. The first message on each channel names the
//! port.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{SinkExt, StreamExt, TryStreamExt};
use http::header::SEC_WEBSOCKET_PROTOCOL;
use http::{HeaderValue, StatusCode, Uri};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};

use super::Sockets;
use super::component::Component;

const PROTOCOL: &str = "v4.channel.k8s.io";
const DATA: u8 = 0;
const ERROR: u8 = 1;
/// etcd's port on a real machine.
const ETCD_PORT: u16 = 2379;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

type Tunnel = WebSocketStream<TlsStream<TcpStream>>;

/// Maps a port of a Pod in `kube-system` to the socket on which its process listens.
#[derive(Clone)]
pub(super) struct Route {
    pod: String,
    port: u16,
    socket: SocketAddr,
}

impl Route {
    pub fn of_control_plane(node: &str, sockets: Sockets) -> Vec<Self> {
        let Sockets { etcd, api_server, .. } = sockets;
        vec![
            Self { pod: Component::Etcd.pod(node), port: ETCD_PORT, socket: etcd },
            Self { pod: Component::ApiServer.pod(node), port: api_server.port(), socket: api_server },
        ]
    }

    fn matches(&self, uri: &Uri) -> bool {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let ports = query.filter(|(name, _)| name == "port").map(|(_, port)| port.parse().ok());
        uri.path().strip_prefix("/portForward/kube-system/") == Some(&self.pod) && ports.eq([Some(self.port)])
    }
}

pub(super) struct PortForward {
    listener: TcpListener,
    tls: TlsAcceptor,
    routes: Arc<[Route]>,
}

impl PortForward {
    /// A client needs a certificate from one of `authorities`. The server's certificate is self-signed, as a kubelet's
    /// is by default.
    pub async fn listen(socket: SocketAddr, authorities: &[u8], routes: Vec<Route>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authorities).flatten());
        let provider = Arc::new(default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let own = rcgen::generate_simple_self_signed([socket.ip().to_string()])?;
        let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_single_cert(vec![own.cert.der().clone()], key)?;
        let listener =
            TcpListener::bind(socket).await.with_context(|| format!("cannot listen on {socket}"))?;
        Ok(Self { listener, tls: Arc::new(config).into(), routes: routes.into() })
    }

    pub async fn run(&self) -> Infallible {
        loop {
            match self.listener.accept().await {
                Ok((client, _)) => {
                    let (tls, routes) = (self.tls.clone(), self.routes.clone());
                    tokio::spawn(async move {
                        match timeout(HANDSHAKE_LIMIT, open(client, tls, &routes)).await {
                            // Either end may close the connection abruptly, so errors are not logged.
                            Ok(Ok((tunnel, route))) => drop(forward(tunnel, route).await),
                            Ok(Err(error)) => tracing::info!("refused a port-forward: {error}"),
                            Err(_) => {}
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

struct Router<'a, 'b> {
    routes: &'a [Route],
    chosen: &'b mut Option<&'a Route>,
}

impl Callback for Router<'_, '_> {
    fn on_request(self, request: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        *self.chosen = self.routes.iter().find(|route| route.matches(request.uri()));
        if self.chosen.is_none() {
            let message = "the sandbox forwards only to the client ports of etcd and kube-apiserver";
            let mut refusal = ErrorResponse::new(Some(message.to_owned()));
            *refusal.status_mut() = StatusCode::NOT_FOUND;
            return Err(refusal);
        }
        response.headers_mut().insert(SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(PROTOCOL));
        Ok(response)
    }
}

async fn open(client: TcpStream, tls: TlsAcceptor, routes: &[Route]) -> Result<(Tunnel, &Route)> {
    client.set_nodelay(true)?;
    let mut chosen = None;
    let router = Router { routes, chosen: &mut chosen };
    let tunnel = tokio_tungstenite::accept_hdr_async(tls.accept(client).await?, router).await?;
    Ok((tunnel, chosen.context("no Pod was named")?))
}

async fn forward(mut tunnel: Tunnel, route: &Route) -> Result<()> {
    for channel in [DATA, ERROR] {
        tunnel.send(message(channel, &route.port.to_le_bytes())).await?;
    }
    if let Err(error) = relay(&mut tunnel, route.socket).await {
        let text = format!("cannot forward to port {} of {}: {error}", route.port, route.pod);
        tunnel.send(message(ERROR, text.as_bytes())).await?;
    }
    Ok(SinkExt::close(&mut tunnel).await?)
}

/// Returns when either end closes.
async fn relay(tunnel: &mut Tunnel, socket: SocketAddr) -> Result<()> {
    let mut server = TcpStream::connect(socket).await?;
    server.set_nodelay(true)?;
    let (mut from_server, mut to_server) = server.split();
    let (mut to_client, mut from_client) = tunnel.split();
    let inward = async {
        while let Some(message) = from_client.try_next().await?.filter(|message| !message.is_close()) {
            if let Message::Binary(bytes) = message
                && let Some((&DATA, data)) = bytes.split_first()
            {
                to_server.write_all(data).await?;
            }
        }
        Ok(())
    };
    let outward = async {
        let mut buffer = Vec::with_capacity(32 * 1024);
        while from_server.read_buf(&mut buffer).await? > 0 {
            to_client.send(message(DATA, &buffer)).await?;
            buffer.clear();
        }
        Ok(())
    };
    tokio::select! {
        result = inward => result,
        result = outward => result,
    }
}

fn message(channel: u8, content: &[u8]) -> Message {
    Message::binary([&[channel], content].concat())
}
