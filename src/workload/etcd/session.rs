//! A gRPC connection to one etcd member.

use std::time::Duration;

use anyhow::{Result, anyhow};
use capstan_runtime::{ApiClient, Forwarding};
use http::Uri;
use http::uri::PathAndQuery;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use rustls::pki_types::ServerName;
use tokio_util::task::AbortOnDropHandle;
use tonic::client::Grpc;
use tonic::{Code, Status, Streaming};
use tonic_prost::ProstCodec;

use super::Timeouts;
use super::messages::{
    self, AlarmRequest, Member, MemberAddRequest, MemberListResponse, MemberRequest, RangeRequest,
    SnapshotResponse, StatusResponse,
};
use crate::Component;
use crate::tunnel::TlsSettings;

const PORT: u16 = 2379;
/// A real reply has a few hundred bytes for each member. The limit is low, because a reply that consists of empty
/// members grows 32-fold when it is decoded.
const MAX_REPLY_BYTES: usize = 64 << 10;
const MAX_ERROR_BYTES: usize = 300;

pub(super) struct Session {
    sender: SendRequest<tonic::body::Body>,
    origin: Uri,
    time_limit: Duration,
    /// The HTTP/2 task and the port-forward. Both stop when the session is dropped.
    _tasks: (AbortOnDropHandle<hyper::Result<()>>, Forwarding),
}

impl Session {
    pub(super) async fn open(
        client: &ApiClient,
        tls: &TlsSettings,
        node: &str,
        timeouts: Timeouts,
    ) -> Result<Self> {
        Self::open_with_window(client, tls, node, timeouts, MAX_REPLY_BYTES as u32).await
    }

    /// `window` is how many bytes etcd may send before any is read.
    pub(super) async fn open_with_window(
        client: &ApiClient,
        tls: &TlsSettings,
        node: &str,
        timeouts: Timeouts,
        window: u32,
    ) -> Result<Self> {
        let pod = Component::Etcd.pod(node);
        // A server that emulates several members picks its certificate by this name. With a long Node name, the Pod's
        // name is not a valid server name.
        let name = ServerName::try_from(pod.name.clone()).or_else(|_| ServerName::try_from("localhost"))?;
        let (stream, forwarding) = tls.connect(client, &pod, PORT, name, timeouts.dial).await?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(window)
            .handshake(TokioIo::new(stream))
            .await?;
        let tasks = (AbortOnDropHandle::new(tokio::spawn(connection)), forwarding);
        let origin: Uri = format!("https://{}", pod.name).parse()?;
        Ok(Self { sender, origin, time_limit: timeouts.call, _tasks: tasks })
    }

    pub(super) async fn status(&self) -> Result<StatusResponse> {
        self.call(messages::STATUS, ()).await.map_err(describe)
    }

    /// Succeeds if the member has caught up with a quorum. The check is a linearizable read of a key that does not
    /// exist.
    pub(super) async fn check_quorum(&self) -> Result<()> {
        match self.call(messages::RANGE, RangeRequest { key: b"health".to_vec() }).await {
            // etcd checks the user's rights only after it has caught up.
            Err(status) if status.code() == Code::PermissionDenied => Ok(()),
            // An emulator of etcd may have no key-value API. Listing alarms needs a quorum too, but it is only the
            // fallback, because in real etcd it writes to every member's disk.
            Err(status) if status.code() == Code::Unimplemented => {
                self.call(messages::ALARM, AlarmRequest::default()).await.map_err(describe)
            }
            result => result.map_err(describe),
        }
    }

    /// Returns this member's local member list, which is known to be current only after [`Self::check_quorum`].
    pub(super) async fn members(&self) -> Result<Vec<Member>> {
        let reply: MemberListResponse = self.call(messages::MEMBER_LIST, ()).await.map_err(describe)?;
        Ok(reply.members)
    }

    /// Only the leader accepts this call.
    pub(super) async fn move_leader(&self, id: u64) -> Result<()> {
        self.call(messages::MOVE_LEADER, MemberRequest { id }).await.map_err(describe)
    }

    pub(super) async fn remove(&self, id: u64) -> Result<()> {
        self.call(messages::MEMBER_REMOVE, MemberRequest { id }).await.map_err(describe)
    }

    pub(super) async fn add_learner(&self, peer_url: &str) -> Result<()> {
        let request = MemberAddRequest { peer_urls: vec![peer_url.to_owned()], is_learner: true };
        self.call(messages::MEMBER_ADD, request).await.map_err(describe)
    }

    pub(super) async fn disarm_corrupt_alarm(&self, member_id: u64) -> Result<()> {
        let (action, alarm) = (messages::ALARM_ACTION_DEACTIVATE, messages::ALARM_TYPE_CORRUPT);
        self.call(messages::ALARM, AlarmRequest { action, member_id, alarm }).await.map_err(describe)
    }

    /// etcd sends the database in messages of 32 KiB.
    pub(super) async fn snapshot(&self) -> Result<Streaming<SnapshotResponse>> {
        let mut sender = self.sender.clone();
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut client =
            Grpc::with_origin(service, self.origin.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
        let path = PathAndQuery::from_static(messages::SNAPSHOT);
        let reply = client.server_streaming(tonic::Request::new(()), path, ProstCodec::default());
        let reply =
            tokio::time::timeout(self.time_limit, reply).await.map_err(|_| anyhow!("no reply in time"))?;
        Ok(reply.map_err(describe)?.into_inner())
    }

    async fn call<Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        request: impl Message + 'static,
    ) -> Result<Reply, Status> {
        let mut sender = self.sender.clone();
        let service = tower::service_fn(move |request| sender.send_request(request));
        let mut client =
            Grpc::with_origin(service, self.origin.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
        let path = PathAndQuery::from_static(method);
        let exchange = client.unary(tonic::Request::new(request), path, ProstCodec::default());
        match tokio::time::timeout(self.time_limit, exchange).await {
            Ok(reply) => Ok(reply?.into_inner()),
            Err(_) => Err(Status::deadline_exceeded("no reply in time")),
        }
    }
}

pub(super) fn describe(status: Status) -> anyhow::Error {
    let message = if status.message().is_empty() { status.code().description() } else { status.message() };
    anyhow!("{}", &message[..message.floor_char_boundary(MAX_ERROR_BYTES)])
}
