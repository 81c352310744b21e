//! HTTP/2 to a real API server, through a relay that sees only TCP. The other tests' proxy speaks HTTP/1.1.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use capstan_runtime::Filter;
use capstan_workload::{Connection, Pod};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::reader::Reader;
use crate::support::{Test, eventually};

#[derive(Default)]
struct Connections {
    /// For each, what silences it.
    open: Mutex<Vec<CancellationToken>>,
    accepted: AtomicUsize,
}

/// Cluster `demo` behind the relay.
struct Relayed {
    test: Test,
    kubeconfig: Value,
    connections: Arc<Connections>,
    reader: Reader,
    _relay: Runtime,
}

impl Relayed {
    /// With `as_proxy`, the kubeconfig names the relay as its `proxy-url`, and else as its server.
    fn start(as_proxy: bool) -> Self {
        let (test, runtime, connections) =
            (Test::prepare("cluster", &[]), Runtime::new().unwrap(), Arc::default());
        let mut kubeconfig: Value = serde_json::from_str(&test.kubeconfig("workload")).unwrap();
        let endpoint = &mut kubeconfig["clusters"][0]["cluster"];
        let real: SocketAddr =
            endpoint["server"].as_str().unwrap().trim_start_matches("https://").parse().unwrap();
        // The server's certificate is not for this address.
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::new(127, 63, 0, 1), 0))).unwrap();
        let own = listener.local_addr().unwrap();
        if as_proxy {
            endpoint["proxy-url"] = format!("http://{own}").into();
        } else {
            endpoint["server"] = format!("https://{own}").into();
            endpoint["tls-server-name"] = real.ip().to_string().into();
        }
        runtime.spawn(accept(listener, real, as_proxy, Arc::clone(&connections)));
        let reader = Reader::start(&test, &kubeconfig.to_string());
        Self { test, kubeconfig, connections, reader, _relay: runtime }
    }

    /// They last as long as `connection`.
    fn watch_pods(&self, connection: &Connection, nodes: usize) {
        for node in 0..nodes {
            let filter =
                Filter { fields: format!("spec.nodeName={node}"), ..Filter::namespace(&self.test.namespace) };
            self.reader.runtime.block_on(connection.view().select::<Pod>(&filter)).unwrap();
        }
    }

    fn await_open(&self, count: usize) {
        eventually(|| {
            (self.connections.open.lock().len() == count).then_some(()).ok_or(format!("{count} connections"))
        });
    }

    fn silence(&self) {
        self.connections.open.lock().iter().for_each(CancellationToken::cancel);
    }

    fn await_end_of_the_silenced(&self) {
        eventually(|| {
            let is_closed = !self.connections.open.lock().iter().any(CancellationToken::is_cancelled);
            is_closed.then_some(()).ok_or("the dead connections to close".to_owned())
        });
    }

    fn finish(self) {
        self.test.delete("Cluster/demo");
        self.await_open(0);
        self.test.finish();
    }
}

async fn accept(listener: TcpListener, real: SocketAddr, as_proxy: bool, connections: Arc<Connections>) {
    while let Ok((near, _)) = listener.accept().await {
        let (connections, silence) = (connections.clone(), CancellationToken::new());
        connections.accepted.fetch_add(1, Ordering::Relaxed);
        connections.open.lock().push(silence.clone());
        tokio::spawn(async move {
            _ = relay(near, real, as_proxy, &silence).await;
            connections.open.lock().retain(|other| *other != silence);
        });
    }
}

async fn relay(
    mut near: TcpStream,
    real: SocketAddr,
    as_proxy: bool,
    silence: &CancellationToken,
) -> std::io::Result<()> {
    if as_proxy {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(near.read_u8().await?);
        }
        assert!(head.starts_with(format!("CONNECT {real} ").as_bytes()));
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let mut far = TcpStream::connect(real).await?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    if silence.run_until_cancelled(tokio::io::copy_bidirectional(&mut near, &mut far)).await.is_none() {
        tokio::io::copy(&mut near, &mut tokio::io::sink()).await?;
    }
    Ok(())
}

#[test]
fn watches_share_a_connection_and_take_another_before_the_server_would_refuse_more() {
    let relayed = Relayed::start(false);
    let connection = relayed.reader.await_connection();
    relayed.watch_pods(&connection, 40);
    relayed.await_open(1);
    relayed.watch_pods(&connection, 110);
    relayed.await_open(2);
    assert_eq!(relayed.reader.connect().unwrap().since(), connection.since());
    drop(connection);
    relayed.finish();
}

#[test]
fn a_dead_connection_is_closed_and_what_it_missed_arrives_on_the_next() {
    let relayed = Relayed::start(false);
    let first = relayed.reader.await_connection();
    relayed.silence();
    relayed.test.add_node("a");
    let second = eventually(|| {
        relayed.reader.connect().ok().filter(|it| it.since() != first.since()).ok_or("another".to_owned())
    });
    assert!(relayed.reader.runtime.block_on(second.node(&relayed.test.node_name("a"))).unwrap().is_some());
    relayed.await_end_of_the_silenced();
    drop((first, second));
    relayed.finish();
}

/// A connection that died during an outage would otherwise outlast it.
#[test]
fn each_probe_of_a_cluster_that_is_down_takes_a_new_connection() {
    let mut relayed = Relayed::start(false);
    drop(relayed.reader.await_connection());
    relayed.kubeconfig["users"][0]["user"]["token"] = "refused".into();
    relayed.test.write_kubeconfig("demo", &relayed.kubeconfig.to_string());
    eventually(|| relayed.reader.connect().err().ok_or("an outage".to_owned()));
    let accepted = || relayed.connections.accepted.load(Ordering::Relaxed);
    let wanted = accepted() + 4;
    eventually(|| (accepted() >= wanted).then_some(()).ok_or("four more connections".to_owned()));
    relayed.finish();
}

#[test]
fn a_kubeconfigs_proxy_carries_the_connection() {
    let relayed = Relayed::start(true);
    drop(relayed.reader.await_connection());
    assert!(!relayed.connections.open.lock().is_empty());
    relayed.finish();
}
