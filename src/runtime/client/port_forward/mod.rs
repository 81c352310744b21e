//! Connections to a Pod's port: over WebSocket, or over SPDY if that is refused, as kubectl does.

mod spdy;
mod websocket;

use capstan_meta::{Key, Kind};
use http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE};
use http::request::Builder;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::DuplexStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_util::task::AbortOnDropHandle;

use super::dialer::{Client, Dialer};
use super::{ApiClient, ApiError, object_path, send};
use crate::permits;

const POD: Kind = Kind::new("", "v1", "Pod", "pods");
const BUFFER_BYTES: usize = 32 << 10;
/// This is small because the refusal of a port-forward quotes no object, and all etcd members are dialled at once.
const MAX_REFUSAL_BYTES: usize = 64 << 10;

/// Ends a port-forward when it is dropped.
pub type Forwarding = AbortOnDropHandle<()>;

impl ApiClient {
    /// Connects to a Pod's port. The stream works until the [`Forwarding`] is dropped.
    pub async fn port_forward(&self, pod: &Key, port: u16) -> Result<(DuplexStream, Forwarding), ApiError> {
        let _waiting = permits::wait_for_workload();
        let path = format!("{}/portforward", object_path(&POD, pod)?);
        let (stream, relayed) = tokio::io::duplex(BUFFER_BYTES);
        let request = http::Request::get(format!("{path}?ports={port}"))
            .header(UPGRADE, "websocket")
            .header(SEC_WEBSOCKET_VERSION, "13")
            .header(SEC_WEBSOCKET_KEY, generate_key())
            .header(SEC_WEBSOCKET_PROTOCOL, websocket::PROTOCOL);
        // A relay's error is dropped, because the reader of the stream sees the stream end in any case.
        let task = match self.upgrade(request).await {
            Ok(connection) => tokio::spawn(async { _ = websocket::relay(connection, relayed).await }),
            Err(refusal) if refusal.code().is_some_and(|code| code != 401) => {
                let connection =
                    self.open_spdy(&path, port).await.map_err(|error| combine_errors(refusal, &error))?;
                tokio::spawn(async { _ = spdy::relay(connection, relayed).await })
            }
            Err(error) => return Err(error),
        };
        Ok((stream, AbortOnDropHandle::new(task)))
    }

    async fn open_spdy(&self, path: &str, port: u16) -> Result<TokioIo<Upgraded>, ApiError> {
        let request = http::Request::post(path)
            .header(UPGRADE, "SPDY/3.1")
            .header("X-Stream-Protocol-Version", "portforward.k8s.io");
        let mut connection = self.upgrade(request).await?;
        spdy::open(&mut connection, port).await.map_err(|error| ApiError::transport(&error))?;
        Ok(connection)
    }

    async fn upgrade(&self, request: Builder) -> Result<TokioIo<Upgraded>, ApiError> {
        let request = request.header(CONNECTION, "Upgrade").body(Vec::new())?;
        let attempt = |client: Client| {
            let request = request.clone();
            async move { send(&client, request, MAX_REFUSAL_BYTES).await }
        };
        let reply = self.with_credential_retry(Dialer::client_for_upgrade, attempt).await?;
        hyper::upgrade::on(reply).await.map(TokioIo::new).map_err(|error| ApiError::transport(&error))
    }
}

/// Combines the errors of both protocols, because either may name the real cause.
fn combine_errors(over_websocket: ApiError, over_spdy: &ApiError) -> ApiError {
    if over_websocket.to_string() == over_spdy.to_string() {
        return over_websocket;
    }
    ApiError::Transport(format!("{over_websocket}, and over SPDY: {over_spdy}"))
}
