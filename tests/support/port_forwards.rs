//! Port-forwards to a control plane's Pods, which end in a scripted etcd or in a real one that the test runs.

use std::sync::Arc;

use capstan_api::pki::KeyPair;
use futures::{SinkExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};

use super::etcd::{self, Etcd};
use super::{acceptor, http2_acceptor, spdy};

#[derive(Clone)]
pub struct PortForwards {
    pub etcd: Arc<Mutex<Etcd>>,
    api_server_tls: TlsAcceptor,
    etcd_tls: TlsAcceptor,
}

impl PortForwards {
    pub fn new(cluster_ca: &KeyPair, etcd_ca: &KeyPair) -> Self {
        Self {
            etcd: Arc::new(Mutex::new(Etcd { leader: 1, ..Etcd::default() })),
            api_server_tls: acceptor(cluster_ca, &["localhost"]),
            etcd_tls: http2_acceptor(etcd_ca, &["localhost"]),
        }
    }

    /// The request may be one to a kubelet or to an API server.
    pub async fn serve(self, client: TlsStream<TcpStream>) -> anyhow::Result<()> {
        if self.etcd.lock().is_imitation {
            return spdy::forward(client, move |path, _, far| self.serve_pod(path, far)).await;
        }
        let mut asked = http::Uri::default();
        let greet = |request: &Request, mut response: Response| {
            asked = request.uri().clone();
            response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
            Ok(response)
        };
        let (mut to_client, mut from_client) =
            tokio_tungstenite::accept_hdr_async(client, greet).await?.split();
        let port: u16 = asked.query().unwrap().rsplit('=').next().unwrap().parse()?;
        let message = |channel: u8, content: &[u8]| Message::binary([&[channel], content].concat());
        for channel in [0, 1] {
            to_client.send(message(channel, &port.to_le_bytes())).await?;
        }

        let (near, far) = tokio::io::duplex(1 << 16);
        let node = etcd_node(asked.path());
        let is_stopped = || node.is_some_and(|node| self.etcd.lock().stopped.contains(node));
        self.serve_pod(asked.path(), far);
        let (mut from_server, mut to_server) = tokio::io::split(near);
        let mut buffer = vec![0; 1 << 16];
        loop {
            tokio::select! {
                received = from_client.try_next() => match received? {
                    _ if is_stopped() => return Ok(()),
                    Some(Message::Binary(bytes)) => to_server.write_all(&bytes[1..]).await?,
                    Some(Message::Close(_)) | None => return Ok(()),
                    Some(_) => {}
                },
                count = from_server.read(&mut buffer) => match count? {
                    0 => return Ok(()),
                    count => to_client.send(message(0, &buffer[..count])).await?,
                },
            }
        }
    }

    /// The API server's Pod only shows its certificate.
    fn serve_pod(&self, path: &str, stream: DuplexStream) {
        let Self { etcd, api_server_tls, etcd_tls } = self.clone();
        match etcd_node(path) {
            Some(node) => drop(tokio::spawn(etcd::serve(stream, etcd_tls, etcd, node.to_owned()))),
            None => drop(tokio::spawn(async move { api_server_tls.accept(stream).await?.read_u8().await })),
        }
    }
}

/// If the path is that of an etcd Pod, its Node.
fn etcd_node(path: &str) -> Option<&str> {
    path.split('/').find_map(|step| step.strip_prefix("etcd-"))
}
