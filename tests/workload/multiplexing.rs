//! HTTP/2 to a real API server, through a relay that sees only TCP. The other tests' proxy speaks HTTP/1.1.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use capstan::api::Cluster;
use capstan::runtime::{Cache, Filter, Rate, Server, View};
use capstan::workload::{Connection, Outage, Pod, Workloads};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use crate::cluster::apply_cluster;
use crate::support::{Test, eventually};

/// For each open connection, what silences it.
type Open = Mutex<Vec<CancellationToken>>;

/// Cluster `demo` behind the relay, with no manager.
struct Relayed {
    test: Test,
    open: Arc<Open>,
    cluster: Cluster,
    cache: Cache,
    workloads: Workloads,
    runtime: Runtime,
}

impl Relayed {
    /// With `as_proxy`, the kubeconfig names the relay as its `proxy-url`, and else as its server.
    fn start(as_proxy: bool) -> Self {
        let (test, runtime, open) = (Test::prepare("cluster", &[]), Runtime::new().unwrap(), Arc::default());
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
        runtime.spawn(accept(listener, real, as_proxy, Arc::clone(&open)));
        test.write_kubeconfig("demo", &kubeconfig.to_string());
        apply_cluster(&test, "demo", json!({"paused": false}));

        let cluster = serde_json::from_value(test.get("Cluster/demo")).unwrap();
        let (server, _) = runtime.block_on(Server::locate(Some(&test.manager.kubeconfig), None)).unwrap();
        let (cache, rate) = (Cache::new(server, &test.namespace), Rate { per_second: 200.0, burst: 200 });
        let workloads = Workloads::new(&cache, Duration::from_millis(200), rate);
        Self { test, open, cluster, cache, workloads, runtime }
    }

    fn connect(&self) -> Result<Connection, Outage> {
        let _context = self.runtime.enter();
        self.workloads.connect(&View::new(&self.cache, Arc::new(|| {})), &self.cluster)
    }

    fn await_connection(&self) -> Connection {
        eventually(|| self.connect().map_err(|outage| outage.message))
    }

    /// They last as long as `connection`.
    fn watch_pods(&self, connection: &Connection, nodes: usize) {
        for node in 0..nodes {
            let filter =
                Filter { fields: format!("spec.nodeName={node}"), ..Filter::namespace(&self.test.namespace) };
            self.runtime.block_on(connection.view().select::<Pod>(&filter)).unwrap();
        }
    }

    fn await_open(&self, count: usize) {
        eventually(|| (self.open.lock().len() == count).then_some(()).ok_or(format!("{count} connections")));
    }

    fn finish(self) {
        self.test.delete("Cluster/demo");
        self.await_open(0);
        self.test.finish();
    }
}

async fn accept(listener: TcpListener, real: SocketAddr, as_proxy: bool, open: Arc<Open>) {
    while let Ok((near, _)) = listener.accept().await {
        let (open, silence) = (open.clone(), CancellationToken::new());
        open.lock().push(silence.clone());
        tokio::spawn(async move {
            _ = relay(near, real, as_proxy, &silence).await;
            open.lock().retain(|other| *other != silence);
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
    let connection = relayed.await_connection();
    relayed.watch_pods(&connection, 40);
    relayed.await_open(1);
    relayed.watch_pods(&connection, 110);
    relayed.await_open(2);
    assert_eq!(relayed.connect().unwrap().since(), connection.since());
    drop(connection);
    relayed.finish();
}

#[test]
fn a_dead_connection_is_closed_and_what_it_missed_arrives_on_the_next() {
    let relayed = Relayed::start(false);
    let first = relayed.await_connection();
    relayed.open.lock().iter().for_each(CancellationToken::cancel);
    relayed.test.add_node("a");
    let second = eventually(|| {
        relayed.connect().ok().filter(|it| it.since() != first.since()).ok_or("another".to_owned())
    });
    assert!(relayed.runtime.block_on(second.node(&relayed.test.node_name("a"))).unwrap().is_some());
    eventually(|| {
        let is_closed = !relayed.open.lock().iter().any(CancellationToken::is_cancelled);
        is_closed.then_some(()).ok_or("the dead connection to close".to_owned())
    });
    drop((first, second));
    relayed.finish();
}

#[test]
fn a_kubeconfigs_proxy_carries_the_connection() {
    let relayed = Relayed::start(true);
    drop(relayed.await_connection());
    assert!(!relayed.open.lock().is_empty());
    relayed.finish();
}
