//! Accepts connections, and gives each a task and time limits of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use capstan_runtime::telemetry::critical;
use http::StatusCode;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{ServerCertificate, TlsVersion};

const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// The time from the end of a request's headers to the start of the reply. It equals the API server's default timeout
/// for a webhook.
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// The time from one request's headers to the next's. It also ends headers that arrive too slowly, and a reply that
/// nobody reads. The API server drops an idle connection after 90 s. It must be the side that closes first, because it
/// does not retry a POST that was sent while this side was closing.
const IDLE_LIMIT: Duration = Duration::from_secs(120);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// By default an API server has at most 600 requests in flight. Beyond this limit the oldest connection is closed,
/// because refusing new connections would let idle clients lock the API server out.
const MAX_CONNECTIONS: usize = 1024;

/// A listener, which runs until it is stopped.
pub struct Https {
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Https {
    pub fn serve(
        listener: TcpListener,
        identity: Arc<ServerCertificate>,
        min_version: TlsVersion,
        routes: Router,
    ) -> anyhow::Result<Self> {
        let (stopping, tasks) = (CancellationToken::new(), TaskTracker::new());
        let accepting =
            accept(listener, identity.acceptor(min_version)?, routes, stopping.clone(), tasks.clone());
        tasks.spawn(critical("HTTPS listener", accepting));
        Ok(Self { stopping, tasks })
    }

    /// Closes the port, and waits for the requests in flight.
    pub async fn stop(self) {
        self.stopping.cancel();
        self.tasks.close();
        _ = timeout(REQUEST_LIMIT, self.tasks.wait()).await;
    }
}

async fn accept(
    mut listener: TcpListener,
    tls: TlsAcceptor,
    routes: Router,
    stopping: CancellationToken,
    tasks: TaskTracker,
) {
    let mut connections = Connections::default();
    // axum's `accept` waits out errors, such as a lack of file descriptors.
    while let Some((stream, _)) =
        stopping.run_until_cancelled(axum::serve::Listener::accept(&mut listener)).await
    {
        _ = stream.set_nodelay(true);
        let task = tasks.spawn(serve_tls(stream, tls.clone(), routes.clone(), stopping.clone()));
        connections.add(task.abort_handle());
    }
}

/// The tasks of the open connections, oldest first.
#[derive(Default)]
struct Connections(VecDeque<AbortHandle>);

impl Connections {
    fn add(&mut self, task: AbortHandle) {
        self.0.retain(|task| !task.is_finished());
        self.0.push_back(task);
        if self.0.len() > MAX_CONNECTIONS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
    }
}

async fn serve_tls(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    tls: TlsAcceptor,
    routes: Router,
    stopping: CancellationToken,
) {
    match timeout(HANDSHAKE_LIMIT, tls.accept(stream)).await {
        Ok(Ok(stream)) => serve_http(stream, routes, stopping).await,
        Ok(Err(error)) => tracing::debug!(%error, "a TLS handshake failed"),
        Err(_) => tracing::debug!("a TLS handshake timed out"),
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    stopping: CancellationToken,
) {
    let (routes, requested) = (TowerToHyperService::new(routes), Notify::new());
    let service = service_fn(|request| {
        requested.notify_one();
        let reply = timeout(REQUEST_LIMIT, routes.call(request));
        async { reply.await.unwrap_or_else(|_| Ok(StatusCode::REQUEST_TIMEOUT.into_response())) }
    });
    let connection =
        http1::Builder::new().max_buf_size(MAX_HEAD_BYTES).serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = async { while timeout(IDLE_LIMIT, requested.notified()).await.is_ok() {} } => {}
        () = stopping.cancelled() => {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::post;
    use capstan_api::pki::{Algorithm, Authority, Subject};
    use capstan_api::{SignedDuration, Timestamp};
    use rustls::crypto::aws_lc_rs::default_provider;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::Instant;
    use tokio_rustls::TlsConnector;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_stalled_handshake_is_dropped() {
        let ((_client, server), start) = (duplex(1024), Instant::now());
        let tls = Arc::new(ServerCertificate::default()).acceptor(TlsVersion::Tls12).unwrap();
        serve_tls(server, tls, Router::new(), CancellationToken::new()).await;
        assert_eq!(start.elapsed(), HANDSHAKE_LIMIT);
    }

    #[tokio::test]
    async fn the_oldest_tls_version_is_enforced() {
        let (now, day) = (Timestamp::now(), SignedDuration::from_hours(24));
        let identity = Arc::new(ServerCertificate::default());
        let ca = Authority::generate("ca", Algorithm::EcdsaP256, day, now).unwrap();
        let subject = Subject::Server { name: "a", hosts: &["a"] };
        identity
            .set(&Authority::load(&ca).unwrap().issue(subject, Algorithm::EcdsaP256, day, now).unwrap())
            .unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(pem::parse(&ca.certificate).unwrap().into_contents().into()).unwrap();
        let config = rustls::ClientConfig::builder_with_provider(default_provider().into());
        let config = config.with_protocol_versions(&[&rustls::version::TLS12]).unwrap();
        let old_client =
            TlsConnector::from(Arc::new(config.with_root_certificates(roots).with_no_client_auth()));
        for (oldest, is_accepted) in [(TlsVersion::Tls12, true), (TlsVersion::Tls13, false)] {
            let (client, server) = duplex(1 << 16);
            let accept = identity.clone().acceptor(oldest).unwrap().accept(server);
            let (connected, _) = tokio::join!(old_client.connect("a".try_into().unwrap(), client), accept);
            assert_eq!(connected.is_ok(), is_accepted, "{oldest:?}");
        }
    }

    #[tokio::test]
    async fn the_oldest_connection_makes_room_for_one_past_the_limit() {
        let mut connections = Connections::default();
        let mut tasks =
            Vec::from_iter((0..=MAX_CONNECTIONS).map(|_| tokio::spawn(std::future::pending::<()>())));
        tasks.iter().for_each(|task| connections.add(task.abort_handle()));
        assert!(tasks.remove(0).await.unwrap_err().is_cancelled());
        assert!(!tasks.iter().any(|task| task.is_finished()));
    }

    #[tokio::test]
    async fn a_long_head_is_refused() {
        let (mut client, server) = duplex(2 * MAX_HEAD_BYTES);
        client
            .write_all(format!("POST / HTTP/1.1\r\na: {}", "a".repeat(MAX_HEAD_BYTES)).as_bytes())
            .await
            .unwrap();
        serve_http(server, Router::new(), CancellationToken::new()).await;
        let mut received = String::new();
        client.read_to_string(&mut received).await.unwrap();
        assert!(received.starts_with("HTTP/1.1 431"), "{received}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_at_any_point_is_dropped() {
        for (sent, limit, reply) in [
            ("", IDLE_LIMIT, ""),
            ("POST / HTTP/1.1\r\ncontent-", IDLE_LIMIT, ""),
            ("POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\na", REQUEST_LIMIT, "HTTP/1.1 408"),
            ("POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\na", IDLE_LIMIT, "HTTP/1.1 200"),
        ] {
            let ((mut client, server), start) = (duplex(1024), Instant::now());
            client.write_all(sent.as_bytes()).await.unwrap();
            let too_long_to_buffer = post(|body: String| async move { body.repeat(4096) });
            serve_http(server, Router::new().route("/", too_long_to_buffer), CancellationToken::new()).await;
            let mut received = String::new();
            client.read_to_string(&mut received).await.unwrap();
            assert_eq!((start.elapsed(), &received[..received.len().min(12)]), (limit, reply), "{sent:?}");
        }
    }
}
