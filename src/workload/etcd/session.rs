//! One connection to one member, and the calls of etcd's JSON gateway.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::header::{CONTENT_TYPE, HOST};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::Timeouts;
use crate::runtime::{Forwarding, Server};
use crate::workload::Component;
use crate::workload::tunnel::Trust;

const PORT: u16 = 2379;
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_REFUSAL_BYTES: usize = 300;

pub(super) struct Session {
    sender: SendRequest<String>,
    time_limit: Duration,
    _upkeep: (AbortOnDropHandle<hyper::Result<()>>, Forwarding),
}

/// The gateway leaves out what is zero or empty, and writes 64-bit numbers as text.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    pub header: Header,
    #[serde(deserialize_with = "id")]
    pub leader: u64,
    pub is_learner: bool,
    pub errors: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Header {
    #[serde(deserialize_with = "id")]
    pub cluster_id: u64,
    #[serde(deserialize_with = "id")]
    pub member_id: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Listed {
    #[serde(rename = "ID", deserialize_with = "id")]
    pub id: u64,
    pub name: String,
    pub is_learner: bool,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
}

fn id<'de, D: Deserializer<'de>>(text: D) -> Result<u64, D::Error> {
    String::deserialize(text)?.parse().map_err(serde::de::Error::custom)
}

impl Session {
    pub(super) async fn open(server: &Server, trust: &Trust, node: &str, timeouts: Timeouts) -> Result<Self> {
        let (stream, forwarding) =
            trust.connect(server, &Component::Etcd.pod(node), PORT, timeouts.dial).await?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        let upkeep = (AbortOnDropHandle::new(tokio::spawn(connection)), forwarding);
        Ok(Self { sender, time_limit: timeouts.call, _upkeep: upkeep })
    }

    pub(super) async fn status(&mut self) -> Result<Status> {
        self.call("maintenance/status", json!({})).await
    }

    /// A linearizable read, of a key that does not exist.
    pub(super) async fn read(&mut self) -> Result<()> {
        self.call::<Value>("kv/range", json!({"key": "aGVhbHRo"})).await.map(drop)
    }

    /// The list is the member's own, so it is current only after [`Self::read`].
    pub(super) async fn members(&mut self) -> Result<Vec<Listed>> {
        let mut reply: Value = self.call("cluster/member/list", json!({})).await?;
        Ok(serde_json::from_value(reply["members"].take())?)
    }

    /// Only the leader takes this.
    pub(super) async fn move_leader(&mut self, to: u64) -> Result<()> {
        self.call::<Value>("maintenance/transfer-leadership", json!({"targetID": to.to_string()}))
            .await
            .map(drop)
    }

    pub(super) async fn remove(&mut self, id: u64) -> Result<()> {
        self.call::<Value>("cluster/member/remove", json!({"ID": id.to_string()})).await.map(drop)
    }

    pub(super) async fn add_learner(&mut self, peer_url: &str) -> Result<()> {
        self.call::<Value>("cluster/member/add", json!({"peerURLs": [peer_url], "isLearner": true}))
            .await
            .map(drop)
    }

    pub(super) async fn disarm(&mut self, id: u64, alarm: &str) -> Result<()> {
        let request = json!({"action": "DEACTIVATE", "memberID": id.to_string(), "alarm": alarm});
        self.call::<Value>("maintenance/alarm", request).await.map(drop)
    }

    async fn call<T: DeserializeOwned>(&mut self, path: &str, body: Value) -> Result<T> {
        let request = http::Request::post(format!("/v3/{path}")).header(HOST, "localhost");
        let request = request.header(CONTENT_TYPE, "application/json").body(body.to_string())?;
        let exchange = async {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request).await?.into_parts();
            let body =
                Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?;
            let body = body.to_bytes();
            if !head.status.is_success() {
                let refusal: Value = serde_json::from_slice(&body).unwrap_or_default();
                let message = refusal["message"].as_str().unwrap_or(head.status.as_str());
                bail!("{}", &message[..message.floor_char_boundary(MAX_REFUSAL_BYTES)]);
            }
            serde_json::from_slice(&body).context("the reply is not etcd's")
        };
        tokio::time::timeout(self.time_limit, exchange).await.ok().context("no reply in time")?
    }
}
