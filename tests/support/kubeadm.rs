//! What kubeadm and the kubelets would show of a control plane, for tests that cannot afford real hosts: Nodes, mirror
//! Pods, and a port-forward that ends in a scripted etcd, or in a real one that the test runs.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan::pki::KeyPair;
use futures::{SinkExt, StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};

use super::Test;
use super::provider::reported;

const ROLE: &str = "node-role.kubernetes.io/control-plane";
const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const PODS: &str = "/api/v1/namespaces/kube-system/pods";

impl Test {
    /// Registers a Ready Node with its static Pods, and returns its provider ID.
    pub fn add_control_plane_node(&self, host: &str, version: &str, kubelet: Option<SocketAddr>) -> String {
        let send = |method, path: &str, r#type, body: Value| {
            self.management.request(method, path, r#type, &body).unwrap()
        };
        let node = self.node_name(host);
        for component in COMPONENTS {
            let name = format!("{component}-{node}");
            let metadata = json!({
                "name": name,
                "labels": {"tier": "control-plane", "component": component},
                "annotations": {"kubernetes.io/config.mirror": "a"},
            });
            let spec = json!({"nodeName": node, "containers": [{"name": component, "image": "a"}]});
            send("POST", PODS, "application/json", json!({"metadata": metadata, "spec": spec}));
            let status = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            send(
                "PATCH",
                &format!("{PODS}/{name}/status"),
                "application/merge-patch+json",
                json!({"status": status}),
            );
        }
        let calm = ["MemoryPressure", "DiskPressure", "PIDPressure"]
            .map(|it| reported(it, "False", "NoPressure", ""));
        let conditions = [&calm[..], &[reported("Ready", "True", "KubeletReady", "")]].concat();
        let mut status = json!({"nodeInfo": {"kubeletVersion": version}, "conditions": conditions});
        if let Some(kubelet) = kubelet {
            status["addresses"] = json!([{"type": "InternalIP", "address": kubelet.ip()}]);
            status["daemonEndpoints"] = json!({"kubeletEndpoint": {"Port": kubelet.port()}});
        }
        let spec =
            json!({"providerID": self.provider_id(host), "taints": [{"key": ROLE, "effect": "NoSchedule"}]});
        let metadata = json!({"name": node, "labels": {ROLE: ""}});
        send(
            "POST",
            "/api/v1/nodes",
            "application/json",
            json!({"metadata": metadata, "spec": spec, "status": status}),
        );
        self.provider_id(host)
    }

    /// Every later manager would watch them.
    pub fn remove_nodes(&self) {
        let prefix = self.node_name("");
        for node in self.names("Node").iter().filter(|node| node.starts_with(&prefix)) {
            let selected = format!("{PODS}?fieldSelector=spec.nodeName%3D{node}");
            let at_once = json!({"gracePeriodSeconds": 0});
            self.management.request("DELETE", &selected, "application/json", &at_once).unwrap();
            self.delete(&format!("Node/{node}"));
        }
    }
}

/// The kubelet's port of all of one cluster's hosts.
pub struct Kubelets {
    address: SocketAddr,
    etcd: Arc<Mutex<Etcd>>,
    _runtime: Runtime,
}

#[derive(Default)]
struct Etcd {
    /// A member's ID is its position, from 1.
    members: Vec<Option<String>>,
    leader: usize,
    /// The client addresses of real members, by Node. These take the place of the scripted ones.
    real: BTreeMap<String, SocketAddr>,
    /// The Nodes whose kubelet forwards no port to etcd.
    stopped: BTreeSet<String>,
}

/// The first is for the kubelet and the API server, and the second for etcd.
#[derive(Clone)]
struct Certificates([TlsAcceptor; 2]);

impl Kubelets {
    /// Needs the cluster's CA Secrets.
    pub fn start(test: &Test, cluster: &str) -> Self {
        let certificates =
            Certificates(["ca", "etcd"].map(|ca| acceptor(&test.get(&format!("Secret/{cluster}-{ca}")))));
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let (address, etcd) =
            (listener.local_addr().unwrap(), Arc::new(Mutex::new(Etcd { leader: 1, ..Etcd::default() })));
        let shared = etcd.clone();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, certificates.clone(), shared.clone()));
            }
        });
        Self { address, etcd, _runtime: runtime }
    }

    /// Returns the host's provider ID.
    pub fn join(&self, test: &Test, host: &str, version: &str) -> String {
        self.etcd.lock().members.push(Some(test.node_name(host)));
        test.add_control_plane_node(host, version, Some(self.address))
    }

    /// `member` is the address at which a real member serves clients, without TLS.
    pub fn forward_to(&self, node: &str, member: SocketAddr) {
        self.etcd.lock().real.insert(node.to_owned(), member);
    }

    pub fn stop(&self, node: &str) {
        self.etcd.lock().stopped.insert(node.to_owned());
    }

    pub fn members(&self) -> Vec<String> {
        self.etcd.lock().members.iter().flatten().cloned().collect()
    }
}

fn acceptor(ca: &Value) -> TlsAcceptor {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| {
        String::from_utf8(BASE64_STANDARD.decode(ca["data"][name].as_str().unwrap()).unwrap()).unwrap()
    });
    super::acceptor(&KeyPair { certificate, key }, &["localhost", "kubernetes"])
}

async fn forward(client: TcpStream, tls: Certificates, etcd: Arc<Mutex<Etcd>>) -> anyhow::Result<()> {
    let (Certificates([cluster_tls, etcd_tls]), mut asked) = (tls, http::Uri::default());
    client.set_nodelay(true)?;
    let greet = |request: &Request, mut response: Response| {
        asked = request.uri().clone();
        response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let (mut to_client, mut from_client) =
        tokio_tungstenite::accept_hdr_async(cluster_tls.accept(client).await?, greet).await?.split();
    let port: u16 = asked.query().unwrap().trim_start_matches("port=").parse()?;
    let message = |channel: u8, content: &[u8]| Message::binary([&[channel], content].concat());
    for channel in [0, 1] {
        to_client.send(message(channel, &port.to_le_bytes())).await?;
    }

    let (near, far) = tokio::io::duplex(1 << 16);
    let node = asked.path().split_once("/etcd-").map(|(_, node)| node);
    let is_stopped = || node.is_some_and(|node| etcd.lock().stopped.contains(node));
    match node {
        Some(node) => drop(tokio::spawn(serve_member(far, etcd_tls, etcd.clone(), node.to_owned()))),
        None => drop(tokio::spawn(async move { cluster_tls.accept(far).await?.read_u8().await })),
    }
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

async fn serve_member(
    stream: DuplexStream,
    tls: TlsAcceptor,
    etcd: Arc<Mutex<Etcd>>,
    node: String,
) -> anyhow::Result<()> {
    let real = etcd.lock().real.get(&node).copied();
    if let Some(member) = real {
        tokio::io::copy_bidirectional(&mut tls.accept(stream).await?, &mut TcpStream::connect(member).await?)
            .await?;
        return Ok(());
    }
    let answer = async |request: http::Request<hyper::body::Incoming>| {
        let (head, body) = request.into_parts();
        let body: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        let reply = etcd.lock().answer(&node, head.uri.path(), &body);
        let status = if reply.is_some() { 200 } else { 503 };
        Ok::<_, Infallible>(http::Response::builder().status(status).body(json!(reply).to_string()).unwrap())
    };
    let (stream, service) = (TokioIo::new(tls.accept(stream).await?), hyper::service::service_fn(answer));
    Ok(hyper::server::conn::http1::Builder::new().serve_connection(stream, service).await?)
}

impl Etcd {
    /// `None` from a member that has been removed.
    fn answer(&mut self, node: &str, path: &str, body: &Value) -> Option<Value> {
        let own = self.members.iter().position(|member| member.as_deref() == Some(node))? + 1;
        let id = |field: &str| body[field].as_str().unwrap().parse::<usize>().unwrap();
        match path {
            "/v3/cluster/member/remove" => self.members[id("ID") - 1] = None,
            "/v3/maintenance/transfer-leadership" => self.leader = id("targetID"),
            _ => {}
        }
        let listed = |(name, id): (&Option<String>, usize)| {
            Some(json!({"ID": id.to_string(), "name": name.as_ref()?}))
        };
        let members: Value = self.members.iter().zip(1..).filter_map(listed).collect();
        let header = json!({"cluster_id": "1", "member_id": own.to_string()});
        Some(json!({"header": header, "leader": self.leader.to_string(), "members": members}))
    }
}
