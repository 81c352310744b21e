//! The control plane's endpoint: a TCP proxy to the API servers that say they are ready. Like many load balancers,
//! it cannot be reached from the cluster's own Pods.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::seq::IteratorRandom;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

const PORT: u16 = 6443;
const POD_RANGE: [u8; 2] = [10, 244];
const PERIOD: Duration = Duration::from_millis(500);
const PROBE_LIMIT: Duration = Duration::from_secs(3);

/// Whether each is ready.
type Servers = Arc<Mutex<BTreeMap<Ipv4Addr, bool>>>;

pub struct Balancer {
    servers: Servers,
    runtime: Runtime,
}

impl Balancer {
    pub fn start(endpoint: Ipv4Addr) -> Self {
        let (servers, runtime) = (Servers::default(), Runtime::new().unwrap());
        let listener = runtime.block_on(TcpListener::bind((endpoint, PORT))).unwrap();
        let shared = servers.clone();
        runtime.spawn(async move {
            while let Ok((client, peer)) = listener.accept().await {
                if !matches!(peer.ip(), IpAddr::V4(address) if address.octets().starts_with(&POD_RANGE)) {
                    tokio::spawn(forward(client, shared.clone()));
                }
            }
        });
        Self { servers, runtime }
    }

    pub fn add(&self, address: Ipv4Addr) {
        self.servers.lock().insert(address, false);
        self.runtime.spawn(probe(address, self.servers.clone()));
    }

    pub fn remove(&self, address: Ipv4Addr) {
        self.servers.lock().remove(&address);
    }
}

async fn probe(address: Ipv4Addr, servers: Servers) {
    let mut config = kube::Config::new(format!("https://{address}:{PORT}").parse().unwrap());
    config.accept_invalid_certs = true;
    let client = kube::Client::try_from(config).unwrap();
    loop {
        let request = http::Request::get("/readyz").body(Vec::new()).unwrap();
        let is_ready = matches!(timeout(PROBE_LIMIT, client.request_text(request)).await, Ok(Ok(_)));
        match servers.lock().get_mut(&address) {
            Some(state) => *state = is_ready,
            None => return,
        }
        sleep(PERIOD).await;
    }
}

async fn forward(mut client: TcpStream, servers: Servers) -> std::io::Result<()> {
    let chosen =
        servers.lock().iter().filter(|(_, is_ready)| **is_ready).map(|(it, _)| *it).choose(&mut rand::rng());
    let Some(address) = chosen else { return Ok(()) };
    let relay = async {
        let mut server = TcpStream::connect((address, PORT)).await?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
    };
    let failure = async {
        while servers.lock().get(&address) == Some(&true) {
            sleep(PERIOD / 5).await;
        }
    };
    tokio::select! {
        result = relay => result,
        () = failure => Ok(()),
    }
}
