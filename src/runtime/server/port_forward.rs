//! Connections to a Pod's port: over WebSocket, or over SPDY if that is refused, as kubectl does.

use std::sync::Arc;

use http::header::{CONNECTION, UPGRADE};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::client::UpgradeConnectionError;
use tokio::io::DuplexStream;
use tokio::task::JoinHandle;

use super::dialer::{Client, Dialer};
use super::{ApiError, Server, escape, object_path, send, spdy};
use crate::api::{Key, Kind};
use crate::runtime::worker;

const POD: Kind = Kind::new("", "v1", "Pod", "pods");
const BUFFER_BYTES: usize = 32 << 10;

/// Ends a port-forward when it is dropped, which neither handle does.
pub enum Forwarding {
    WebSocket(kube::api::Portforwarder),
    Spdy(JoinHandle<std::io::Result<()>>),
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        match self {
            Self::WebSocket(forwarder) => forwarder.abort(),
            Self::Spdy(task) => task.abort(),
        }
    }
}

type Forwarded = Result<(DuplexStream, Forwarding), ApiError>;

impl Server {
    /// The stream works for as long as the second value lives.
    pub async fn port_forward(&self, pod: &Key, port: u16) -> Forwarded {
        let _waiting = worker::wait_for_workload();
        let dial = Dialer::client_for_upgrade;
        match self.signed_in(dial, |client| over_websocket(client, pod, port)).await {
            // If SPDY fails too, the cause is seldom the protocol, so the first error is the one to report.
            Err(refusal) if refusal.code().is_some_and(|code| code != 401) => {
                self.signed_in(dial, |client| over_spdy(client, pod, port)).await.map_err(|_| refusal)
            }
            result => result,
        }
    }
}

async fn over_websocket(client: Client, pod: &Key, port: u16) -> Forwarded {
    let client = kube::Client::new(Arc::unwrap_or_clone(client), &pod.namespace);
    let opened = kube::Api::<Pod>::default_namespaced(client).portforward(&escape(&pod.name), &[port]).await;
    let mut forwarder = opened.map_err(|error| match error {
        kube::Error::Api(status) => {
            ApiError::refusal(status.code, &serde_json::json!({"message": status.message}))
        }
        kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(code)) => {
            ApiError::refusal(code.as_u16(), &serde_json::Value::Null)
        }
        other => ApiError::transport(&other),
    })?;
    let stream = forwarder.take_stream(port);
    let forwarding = Forwarding::WebSocket(forwarder);
    Ok((stream.ok_or_else(|| ApiError::Transport("no stream".to_owned()))?, forwarding))
}

async fn over_spdy(client: Client, pod: &Key, port: u16) -> Forwarded {
    let request = http::Request::post(format!("{}/portforward", object_path(&POD, pod)?))
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "SPDY/3.1")
        .header("X-Stream-Protocol-Version", "portforward.k8s.io")
        .body(Vec::new())?;
    let upgraded = hyper::upgrade::on(send(&client, request).await?).await;
    let mut connection = TokioIo::new(upgraded.map_err(|error| ApiError::transport(&error))?);
    spdy::open(&mut connection, port).await.map_err(|error| ApiError::transport(&error))?;
    let (stream, relayed) = tokio::io::duplex(BUFFER_BYTES);
    Ok((stream, Forwarding::Spdy(tokio::spawn(spdy::relay(connection, relayed)))))
}
