//! An EKS cluster's endpoint: a real API server, behind a proxy that takes the provider's tokens until they expire.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use http::header::{AUTHORIZATION, USER_AGENT};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::interop::{items, text};
use crate::simulator::connect;
use crate::support::provider::reported;
use crate::support::{Management, http2_acceptor};

/// EKS gives 15 minutes.
const TOKEN_LIFE: SignedDuration = SignedDuration::from_secs(75);
const NODES: &str = "/api/v1/nodes";

pub struct Endpoint {
    pub url: String,
    pub authority: String,
    usage: Arc<Mutex<Usage>>,
    registered: Mutex<BTreeSet<String>>,
    _runtime: Runtime,
    server: Management,
}

/// What Capstan has done here.
#[derive(Clone, Default)]
pub struct Usage {
    pub tokens: BTreeSet<String>,
    /// Those that are open, by the client's address.
    pub connections: BTreeSet<SocketAddr>,
    pub node_lists: usize,
    pub refusals: usize,
}

impl Endpoint {
    pub fn start() -> Self {
        let (server, runtime) = (Management::bare(), Runtime::new().unwrap());
        let day = SignedDuration::from_hours(24);
        let ca = Authority::generate("eks", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        let (tls, usage) = (http2_acceptor(&ca, &["127.0.0.1"]), Arc::<Mutex<Usage>>::default());
        // The provider takes the URL for a host, and the port for 443.
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 443))).unwrap();
        let (client, shared) = (runtime.block_on(connect(&server.kubeconfig)), usage.clone());
        runtime.spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                let (tls, client, usage) = (tls.clone(), client.clone(), shared.clone());
                tokio::spawn(async move {
                    stream.set_nodelay(true)?;
                    let stream = TokioIo::new(tls.accept(stream).await?);
                    let serve = |request| forward(request, peer, client.clone(), usage.clone());
                    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
                    let end = server.serve_connection(stream, hyper::service::service_fn(serve)).await;
                    usage.lock().connections.remove(&peer);
                    anyhow::Ok(end?)
                });
            }
        });
        let (url, registered) = ("https://127.0.0.1".to_owned(), Mutex::default());
        Self { url, authority: ca.certificate, usage, registered, _runtime: runtime, server }
    }

    pub fn usage(&self) -> Usage {
        self.usage.lock().clone()
    }

    /// Adds a Ready Node for a new instance. Like a kubelet, it does not bring back one that was deleted.
    pub fn register(&self, provider_id: &str) {
        if !self.registered.lock().insert(provider_id.to_owned()) {
            return;
        }
        let pressures = ["MemoryPressure", "DiskPressure", "PIDPressure"];
        let mut conditions = Vec::from(pressures.map(|it| reported(it, "False", "NoPressure", "")));
        conditions.push(reported("Ready", "True", "KubeletReady", ""));
        let node = json!({
            "metadata": {"name": provider_id.rsplit('/').next()},
            "spec": {"providerID": provider_id},
            "status": {"nodeInfo": {"kubeletVersion": "v1.34.3-eks-0000000"}, "conditions": conditions},
        });
        self.server.request("POST", NODES, "application/json", &node).unwrap();
    }

    /// Of its Nodes.
    pub fn provider_ids(&self) -> BTreeSet<String> {
        let nodes = self.server.get(NODES).unwrap();
        items(&nodes["items"]).iter().map(|it| text(&it["spec"]["providerID"]).to_owned()).collect()
    }
}

/// A token is a signed URL of STS, which has the time of its signature.
pub fn has_expired(token: &str) -> bool {
    let url = BASE64_URL_SAFE_NO_PAD.decode(token.strip_prefix("k8s-aws-v1.").unwrap()).unwrap();
    let (_, date) = form_urlencoded::parse(&url).find(|(name, _)| name == "X-Amz-Date").unwrap();
    date.parse::<Timestamp>().unwrap() + TOKEN_LIFE < Timestamp::now()
}

async fn forward(
    request: http::Request<Incoming>,
    peer: SocketAddr,
    client: kube::Client,
    usage: Arc<Mutex<Usage>>,
) -> anyhow::Result<http::Response<Body>> {
    let (mut head, body) = request.into_parts();
    let credentials = head.headers.remove(AUTHORIZATION).unwrap();
    let token = credentials.to_str()?.trim_start_matches("Bearer ");
    let is_refused = has_expired(token);
    if head.headers[USER_AGENT].to_str()?.starts_with("capstan") {
        let query = head.uri.query().unwrap_or_default();
        let is_list = !query.contains("watch=") && !query.split('&').any(|it| it == "limit=1");
        let mut usage = usage.lock();
        usage.tokens.insert(token.to_owned());
        usage.connections.insert(peer);
        usage.node_lists += usize::from(head.uri.path() == NODES && is_list);
        usage.refusals += usize::from(is_refused);
    }
    if is_refused {
        let status = json!({"apiVersion": "v1", "kind": "Status", "code": 401, "reason": "Unauthorized"});
        return Ok(http::Response::builder().status(401).body(status.to_string().into_bytes().into())?);
    }
    (head.uri, head.version) = (head.uri.path_and_query().unwrap().as_str().parse()?, http::Version::HTTP_11);
    Ok(client.send(http::Request::from_parts(head, body.collect().await?.to_bytes().into())).await?)
}
