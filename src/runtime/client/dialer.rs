//! The connections to one API server.
//!
//! kube's own client speaks only HTTP/1.1, where each watch takes a connection, and lets the buffer of each grow to
//! 400 KiB. It also has a task and a queue of its own. In a fleet those would be most of the manager's memory.

use std::sync::Arc;

use http::HeaderValue;
use http::header::USER_AGENT;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Bytes;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use rustls::client::Resumption;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceBuilder, ServiceExt};

use super::ApiError;

/// The most requests on one HTTP/2 connection. kube-apiserver allows 100. hyper would queue any more behind the
/// watches, and would not open another connection.
const MAX_STREAMS: usize = 64;
const MAX_HTTP1_BUFFER_BYTES: usize = 32 << 10;

pub(crate) type Body = UnsyncBoxBody<Bytes, ApiError>;
type Request = http::Request<kube::client::Body>;
pub(crate) type Service = BoxCloneSyncService<Request, http::Response<Body>, ApiError>;

/// Keep this until the reply has ended, because the number of its clones counts the connection's streams.
pub(crate) type Client = Arc<Service>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Http1,
    /// Used if the server offers it, and there is no proxy. Requests then share a connection, and keep using it even
    /// when it is dead, until [`Dialer::close_connections`].
    Http2,
}

pub(crate) struct Dialer {
    config: kube::Config,
    protocol: Protocol,
    clients: Vec<Client>,
    /// Counts the changes to `config`.
    pub config_generation: u64,
}

impl Dialer {
    pub(crate) fn new(mut config: kube::Config, protocol: Protocol) -> Result<Self, ApiError> {
        // kube would repeat any verb for minutes. Retrying is the reconcile loop's decision.
        config.default_retry = false;
        let agent = HeaderValue::from_static(concat!("capstan/", env!("CARGO_PKG_VERSION")));
        config.headers.push((USER_AGENT, agent));
        Ok(Self { clients: vec![build(&config, protocol)?], config, protocol, config_generation: 0 })
    }

    pub(crate) fn reconfigure(&mut self, config: kube::Config) -> Result<(), ApiError> {
        *self = Self { config_generation: self.config_generation + 1, ..Self::new(config, self.protocol)? };
        Ok(())
    }

    /// Later requests take new connections. Each old one closes when its last request has ended.
    pub(crate) fn close_connections(&mut self) {
        self.clients.clear();
    }

    pub(crate) fn client(&mut self) -> Result<Client, ApiError> {
        let has_room =
            |client: &&Client| self.protocol == Protocol::Http1 || Arc::strong_count(client) <= MAX_STREAMS;
        if let Some(client) = self.clients.iter().find(has_room) {
            return Ok(client.clone());
        }
        let client = build(&self.config, self.protocol)?;
        self.clients.push(client.clone());
        Ok(client)
    }

    /// An HTTP/1.1 client, because HTTP/2 cannot upgrade a connection to another protocol.
    pub(crate) fn client_for_upgrade(&mut self) -> Result<Client, ApiError> {
        build(&self.config, Protocol::Http1)
    }
}

fn build(config: &kube::Config, protocol: Protocol) -> Result<Client, ApiError> {
    let client = match config.proxy_url {
        Some(_) => build_proxied(config),
        None => build_direct(config, protocol),
    };
    client.map(Arc::new).map_err(failure)
}

fn build_proxied(config: &kube::Config) -> Result<Service, BoxError> {
    let client = kube::Client::try_from(config.clone())?;
    Ok(Service::new(tower::service_fn(move |request: Request| {
        let client = client.clone();
        async move { client.send(request).await.map(erase).map_err(failure) }
    })))
}

fn build_direct(config: &kube::Config, protocol: Protocol) -> Result<Service, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let mut tls = config.rustls_client_config()?;
    if protocol == Protocol::Http2 {
        tls.resumption = Resumption::disabled();
    }
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
    }
    let mut connector = TimeoutConnector::new(match protocol {
        Protocol::Http1 => https.enable_http1().wrap_connector(tcp),
        Protocol::Http2 => https.enable_all_versions().wrap_connector(tcp),
    });
    connector.set_connect_timeout(config.connect_timeout);
    let pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .http1_max_buf_size(MAX_HTTP1_BUFFER_BYTES)
        .build::<_, kube::client::Body>(connector);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Service::new(service.map_response(erase).map_err(failure)))
}

fn erase(
    reply: http::Response<impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static>,
) -> http::Response<Body> {
    reply.map(|body| body.map_err(failure).boxed_unsync())
}

fn failure(error: impl Into<BoxError>) -> ApiError {
    ApiError::transport(&*error.into())
}
