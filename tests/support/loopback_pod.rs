//! Plays the kubelet of a Pod whose program really runs on this computer.

use std::net::{Ipv4Addr, SocketAddr};

use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::{Test, acceptor, spdy};

impl Test {
    /// Makes the Pod `manager`. A port-forward to it reaches the same port on loopback, for as long as `runtime` lives.
    pub fn add_loopback_pod(&self, runtime: &Runtime, labels: &Value) {
        let day = SignedDuration::from_hours(24);
        let authority = Authority::generate("kubelet", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        let tls = acceptor(&authority, &["localhost"]);
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let kubelet: SocketAddr = listener.local_addr().unwrap();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                client.set_nodelay(true).unwrap();
                let handshake = tls.accept(client);
                tokio::spawn(async move {
                    spdy::forward(handshake.await?, |_, port, mut near| {
                        tokio::spawn(async move {
                            let mut far = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                            tokio::io::copy_bidirectional(&mut near, &mut far).await
                        });
                    })
                    .await
                });
            }
        });

        let node = self.node_name("management");
        self.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}}));
        let addresses = json!([{"type": "InternalIP", "address": kubelet.ip()}]);
        let status =
            json!({"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port()}}});
        self.patch_status(&format!("Node/{node}"), status);
        self.wait("ServiceAccount/default", |_| true);
        self.apply(json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "manager", "labels": labels},
            "spec": {"nodeName": node, "containers": [{"name": "manager", "image": "none"}]},
        }));
    }
}
