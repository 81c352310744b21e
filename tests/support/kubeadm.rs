//! What kubeadm and the kubelets would show of a control plane, for tests that cannot afford real hosts: Nodes, mirror
//! Pods, and a port-forward that ends in a scripted etcd, or in a real one that the test runs.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::KeyPair;
use futures::{SinkExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::{Request, Response};

use super::etcd::{self, Etcd};
use super::provider::reported;
use super::{Test, spdy};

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
            self.remove_pods(node);
            self.delete(&format!("Node/{node}"));
        }
    }

    pub fn remove_pods(&self, node: &str) {
        let selected = format!("{PODS}?fieldSelector=spec.nodeName%3D{node}");
        let at_once = json!({"gracePeriodSeconds": 0});
        self.management.request("DELETE", &selected, "application/json", &at_once).unwrap();
    }
}

/// The kubelet's port of all of one cluster's hosts.
pub struct Kubelets {
    address: SocketAddr,
    etcd: Arc<Mutex<Etcd>>,
    _runtime: Runtime,
}

/// The first is for the kubelet and the API server, and the second for etcd.
#[derive(Clone)]
struct Certificates([TlsAcceptor; 2]);

impl Kubelets {
    /// Needs the cluster's CA Secrets.
    pub fn start(test: &Test, cluster: &str) -> Self {
        let [ca, etcd_ca] = ["ca", "etcd"].map(|ca| test.get(&format!("Secret/{cluster}-{ca}")));
        let certificates =
            Certificates([acceptor(&ca, super::acceptor), acceptor(&etcd_ca, super::http2_acceptor)]);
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

    /// From now on the kubelets speak only SPDY, and etcd is as small as that of Cluster API's Dev provider.
    pub fn imitate_dev_provider(&self) {
        self.etcd.lock().is_imitation = true;
    }

    /// `member` is the address at which a real member serves clients over TLS.
    pub fn forward_to(&self, node: &str, member: SocketAddr) {
        self.etcd.lock().real.insert(node.to_owned(), member);
    }

    pub fn stop(&self, node: &str) {
        self.etcd.lock().stopped.insert(node.to_owned());
    }

    /// The next host that joins is the leader of a new etcd.
    pub fn lose_members(&self) {
        self.etcd.lock().members.clear();
    }

    pub fn members(&self) -> Vec<String> {
        self.etcd.lock().members.iter().flatten().cloned().collect()
    }
}

fn acceptor(ca: &Value, accept: fn(&KeyPair, &[&str]) -> TlsAcceptor) -> TlsAcceptor {
    let [certificate, key] = ["tls.crt", "tls.key"].map(|name| {
        String::from_utf8(BASE64_STANDARD.decode(ca["data"][name].as_str().unwrap()).unwrap()).unwrap()
    });
    accept(&KeyPair { certificate, key }, &["localhost"])
}

async fn forward(client: TcpStream, tls: Certificates, etcd: Arc<Mutex<Etcd>>) -> anyhow::Result<()> {
    client.set_nodelay(true)?;
    let client = tls.0[0].accept(client).await?;
    if etcd.lock().is_imitation {
        return spdy::forward(client, move |path, _, far| serve_pod(path, far, &tls, &etcd)).await;
    }
    let mut asked = http::Uri::default();
    let greet = |request: &Request, mut response: Response| {
        asked = request.uri().clone();
        response.headers_mut().insert("sec-websocket-protocol", "v4.channel.k8s.io".parse().unwrap());
        Ok(response)
    };
    let (mut to_client, mut from_client) = tokio_tungstenite::accept_hdr_async(client, greet).await?.split();
    let port: u16 = asked.query().unwrap().trim_start_matches("port=").parse()?;
    let message = |channel: u8, content: &[u8]| Message::binary([&[channel], content].concat());
    for channel in [0, 1] {
        to_client.send(message(channel, &port.to_le_bytes())).await?;
    }

    let (near, far) = tokio::io::duplex(1 << 16);
    let node = asked.path().split_once("/etcd-").map(|(_, node)| node);
    let is_stopped = || node.is_some_and(|node| etcd.lock().stopped.contains(node));
    serve_pod(asked.path(), far, &tls, &etcd);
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

/// The API server's Pod only shows its certificate.
fn serve_pod(path: &str, stream: DuplexStream, tls: &Certificates, etcd: &Arc<Mutex<Etcd>>) {
    let Certificates([cluster_tls, etcd_tls]) = tls.clone();
    match path.split_once("/etcd-") {
        Some((_, node)) => drop(tokio::spawn(etcd::serve(stream, etcd_tls, etcd.clone(), node.to_owned()))),
        None => drop(tokio::spawn(async move { cluster_tls.accept(stream).await?.read_u8().await })),
    }
}
