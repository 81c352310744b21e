//! What kubeadm and the kubelets would show of a control plane, for tests that cannot afford real hosts: Nodes, mirror
//! Pods, and a port-forward that ends in a scripted etcd, or in a real one that the test runs.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use super::provider::reported;
use super::tls::{acceptor, key_pair_in};
use super::{Etcd, PortForwards, Test, eventually};

pub const ROLE: &str = "node-role.kubernetes.io/control-plane";
pub const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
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

impl Kubelets {
    /// Needs the cluster's CA Secrets.
    pub fn start(test: &Test, cluster: &str) -> Self {
        let [ca, etcd_ca] =
            ["ca", "etcd"].map(|ca| key_pair_in(&test.get(&format!("Secret/{cluster}-{ca}"))));
        let (tls, forwards) = (acceptor(&ca, &["localhost"]), PortForwards::new(&ca, &etcd_ca));
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let (address, etcd) = (listener.local_addr().unwrap(), forwards.etcd.clone());
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (tls, forwards) = (tls.clone(), forwards.clone());
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    forwards.serve(tls.accept(client).await?).await
                });
            }
        });
        Self { address, etcd, _runtime: runtime }
    }

    /// Like kubeadm, this tries again while etcd has another learner. Returns the host's provider ID.
    pub fn join(&self, test: &Test, host: &str, version: &str) -> String {
        let node = test.node_name(host);
        eventually(|| self.etcd.lock().join(&node).then_some(()).ok_or("etcd's learner to leave".to_owned()));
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
