//! What answers on etcd's port behind the scripted kubelets: a script, or a real member that the test runs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use capstan_workload::etcd::messages::{
    self, Member, MemberAddRequest, MemberListResponse, MemberRequest, ResponseHeader, StatusResponse,
};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use prost::Message;
use tokio::io::DuplexStream;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tonic::Code;

/// It is above the ID of any voter.
const LEARNER_ID: u64 = u64::MAX;

#[derive(Default)]
pub struct Etcd {
    /// A member's ID is its position, from 1.
    pub members: Vec<Option<String>>,
    pub leader: u64,
    /// etcd admits one at a time. A host's own is promoted at once, so only one that a client has added stays here.
    pub learner: Option<Member>,
    /// The client addresses of real members, by Node. These take the place of the scripted ones.
    pub real: BTreeMap<String, SocketAddr>,
    /// The Nodes whose kubelet forwards no port to etcd.
    pub stopped: BTreeSet<String>,
    /// Like that of Cluster API's Dev provider, it keeps no keys, and its status has no header or version.
    pub is_imitation: bool,
    /// Whether half of the members or more have ever been stopped at once.
    pub has_lost_quorum: bool,
}

pub(super) async fn serve(
    stream: DuplexStream,
    tls: TlsAcceptor,
    etcd: Arc<Mutex<Etcd>>,
    node: String,
) -> anyhow::Result<()> {
    let (real, mut stream) = (etcd.lock().real.get(&node).copied(), stream);
    if let Some(member) = real {
        tokio::io::copy_bidirectional(&mut stream, &mut TcpStream::connect(member).await?).await?;
        return Ok(());
    }
    let answer = move |request: http::Request<hyper::body::Incoming>| {
        let (etcd, node) = (etcd.clone(), node.clone());
        async move {
            let (head, body) = request.into_parts();
            // A message comes after a flag and its length.
            let message = body.collect().await?.to_bytes().slice(5..);
            let reply = etcd.lock().answer(&node, head.uri.path(), message);
            let code = *reply.as_ref().err().unwrap_or(&Code::Ok) as i32;
            let framed = reply.map(|reply| [&[0][..], &(reply.len() as u32).to_be_bytes(), &reply].concat());
            let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
            let body =
                Full::<Bytes>::from(framed.unwrap_or_default()).with_trailers(async { Some(Ok(trailers)) });
            Ok::<_, hyper::Error>(
                http::Response::builder().header("content-type", "application/grpc").body(body).unwrap(),
            )
        }
    };
    let (stream, service) = (TokioIo::new(tls.accept(stream).await?), hyper::service::service_fn(answer));
    Ok(hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .serve_connection(stream, service)
        .await?)
}

impl Etcd {
    /// Returns whether the host has joined. kubeadm joins as a learner, so another learner keeps it out.
    pub fn join(&mut self, node: &str) -> bool {
        if self.learner.is_none() {
            self.members.push(Some(node.to_owned()));
        }
        self.learner.is_none()
    }

    /// If it is the leader, another member takes over.
    pub fn stop(&mut self, node: &str) {
        self.stopped.insert(node.to_owned());
        self.check_quorum();
        if !self.running().any(|id| id == self.leader) {
            let successor = self.running().next();
            self.leader = successor.unwrap_or_default();
        }
    }

    /// The IDs of the members that are not stopped.
    pub fn running(&self) -> impl Iterator<Item = u64> {
        let is_running =
            |name: &Option<String>| name.as_ref().is_some_and(|name| !self.stopped.contains(name));
        self.members.iter().zip(1..).filter(move |(name, _)| is_running(name)).map(|(_, id)| id)
    }

    fn check_quorum(&mut self) {
        self.has_lost_quorum |= self.running().count() * 2 <= self.members.iter().flatten().count();
    }

    fn answer(&mut self, node: &str, method: &str, request: Bytes) -> Result<Vec<u8>, Code> {
        let own = self
            .members
            .iter()
            .position(|member| member.as_deref() == Some(node))
            .ok_or(Code::Unavailable)?;
        let id = || MemberRequest::decode(request.clone()).unwrap().id;
        match method {
            messages::STATUS => {
                let mut status = StatusResponse { leader: self.leader, ..StatusResponse::default() };
                if !self.is_imitation {
                    status.header =
                        Some(ResponseHeader { cluster_id: 1, member_id: own as u64 + 1, revision: 1 });
                    status.version = "3.6.5".to_owned();
                }
                return Ok(status.encode_to_vec());
            }
            messages::MEMBER_LIST => {
                let listed = |(name, id): (&Option<String>, u64)| {
                    Some(Member { id, name: name.clone()?, ..Member::default() })
                };
                let members = self.members.iter().zip(1..).filter_map(listed).chain(self.learner.clone());
                return Ok(MemberListResponse { members: members.collect() }.encode_to_vec());
            }
            messages::MEMBER_ADD if !self.is_imitation => {
                let MemberAddRequest { peer_urls, is_learner } = Message::decode(request.clone()).unwrap();
                assert!(is_learner, "a voter that has no host would endanger quorum");
                if self.learner.is_some() {
                    return Err(Code::FailedPrecondition);
                }
                self.learner = Some(Member { id: LEARNER_ID, peer_urls, is_learner, ..Member::default() });
            }
            messages::MEMBER_REMOVE if id() == LEARNER_ID => self.learner = None,
            messages::MEMBER_REMOVE => {
                self.members[id() as usize - 1] = None;
                self.check_quorum();
            }
            messages::MOVE_LEADER => self.leader = id(),
            messages::RANGE if !self.is_imitation => {}
            messages::ALARM => {}
            _ => return Err(Code::Unimplemented),
        }
        Ok(Vec::new())
    }
}
