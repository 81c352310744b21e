//! The endpoint of a control plane that has Machines. Its clients sign in with the cluster's own CA, so it has a port of
//! its own.

use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use capstan_api::names::label;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::provider::text;
use super::{Workload, server};
use crate::support::{PortForwards, http2_acceptor, key_pair_in};

pub struct Endpoint {
    port: u16,
    workload: Arc<Workload>,
    /// Until this is set, each connection is closed at once.
    backend: Arc<OnceLock<(TlsAcceptor, PortForwards)>>,
    _listener: AbortOnDropHandle<()>,
}

impl Endpoint {
    pub fn bind(workload: Arc<Workload>) -> Self {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, backend) = (listener.local_addr().unwrap().port(), Arc::<OnceLock<_>>::default());
        let task =
            tokio::spawn(listen(TcpListener::from_std(listener).unwrap(), workload.clone(), backend.clone()));
        Self { port, workload, backend, _listener: AbortOnDropHandle::new(task) }
    }

    pub fn address(&self) -> Value {
        json!({"host": "127.0.0.1", "port": self.port})
    }

    /// Does what `kubeadm init` would do on `host`, unless an earlier host has.
    pub async fn open(&self, client: &kube::Client, host: &Value) -> kube::Result<()> {
        let metadata = &host["metadata"];
        let (namespace, cluster) =
            (text(&metadata["namespace"]), text(&metadata["labels"][label::CLUSTER_NAME]));
        let read = async |purpose: &str| {
            let path = format!("/api/v1/namespaces/{namespace}/secrets/{cluster}-{purpose}");
            super::get(client, &path).await.map(|secret| key_pair_in(&secret))
        };
        if self.backend.get().is_none() {
            let (ca, etcd_ca) = (read("ca").await?, read("etcd").await?);
            let (_, forwards) = self.backend.get_or_init(|| {
                let mut tls = rustls::ServerConfig::clone(http2_acceptor(&ca, &["127.0.0.1"]).config());
                tls.alpn_protocols.push(b"http/1.1".to_vec());
                (Arc::new(tls).into(), PortForwards::new(&ca, &etcd_ca))
            });
            self.workload.etcd.get_or_init(|| forwards.etcd.clone());
        }
        Ok(())
    }
}

async fn listen(
    listener: TcpListener,
    workload: Arc<Workload>,
    backend: Arc<OnceLock<(TlsAcceptor, PortForwards)>>,
) {
    let mut connections = tokio::task::JoinSet::new();
    loop {
        let (client, _) = listener.accept().await.unwrap();
        while connections.try_join_next().is_some() {}
        let Some((tls, forwards)) = backend.get().cloned() else { continue };
        let workload = workload.clone();
        connections.spawn(async move {
            client.set_nodelay(true)?;
            let client = tls.accept(client).await?;
            // Capstan uses HTTP/1.1 only to forward a port.
            if client.get_ref().1.alpn_protocol() == Some(b"h2") {
                return server::serve_connection(client, |_| Some(workload.clone())).await;
            }
            let mut is_cut_off = workload.is_cut_off.subscribe();
            tokio::select! {
                biased;
                _ = is_cut_off.wait_for(|is_cut_off| *is_cut_off) => Ok(()),
                result = forwards.serve(client) => result,
            }
        });
    }
}
