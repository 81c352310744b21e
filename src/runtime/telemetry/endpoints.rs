//! `/healthz`, `/readyz` and `/metrics`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use anyhow::Context;
use axum::Router;
use axum::body::Body;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use tokio::net::TcpListener;

use super::{METRICS, critical};

/// `host:port`, `:port` for every interface, or `0` for off.
#[derive(Clone, Debug)]
pub struct ListenAddress(Option<String>);

impl FromStr for ListenAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
            _ if text == "0" => Ok(Self(None)),
            Some(("", Ok(port))) => Ok(Self(Some(format!("[::]:{port}")))),
            Some((_, Ok(_))) => Ok(Self(Some(text.to_owned()))),
            _ => Err("expected host:port, :port, or 0 for off"),
        }
    }
}

impl ListenAddress {
    /// Returns `None` if the address is `0`.
    pub async fn bind(&self) -> anyhow::Result<Option<TcpListener>> {
        let Some(address) = &self.0 else { return Ok(None) };
        listen(address).await.map(Some)
    }

    async fn serve(&self, routes: Router) -> anyhow::Result<()> {
        if let Some(listener) = self.bind().await? {
            tokio::spawn(critical("HTTP listener", async move { axum::serve(listener, routes).await }));
        }
        Ok(())
    }
}

/// `[::]` stands for every interface, also on a host that has no IPv6.
pub async fn listen(address: &str) -> anyhow::Result<TcpListener> {
    let bound = match address.strip_prefix("[::]:").and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => {
            let everywhere =
                [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
            TcpListener::bind(&everywhere[..]).await
        }
        None => TcpListener::bind(address).await,
    };
    bound.with_context(|| format!("listening on {address}"))
}

pub async fn serve_health(
    address: &ListenAddress,
    is_ready: impl Fn() -> bool + Clone + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let ready = move || {
        std::future::ready(if is_ready() {
            (StatusCode::OK, "ok\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "this replica is starting or stopping\n")
        })
    };
    address.serve(Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready))).await
}

pub async fn serve_metrics(address: &ListenAddress) -> anyhow::Result<()> {
    address.serve(metrics_routes()).await
}

pub fn metrics_routes() -> Router {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let metrics = || async {
        let chunks = tokio::task::spawn_blocking(|| METRICS.render()).await;
        let chunks = chunks.ok().and_then(Result::ok).ok_or(StatusCode::INTERNAL_SERVER_ERROR);
        chunks
            .map(|chunks| ([(CONTENT_TYPE, OPEN_METRICS)], Body::from_stream(futures::stream::iter(chunks))))
    };
    Router::new().route("/metrics", get(metrics))
}
