//! A TLS proxy on loopback in front of the real API server. It records requests, and fails in the ways that networks
//! and overloaded servers do.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::sync::CancellationToken;

use crate::support::{Test, acceptor, eventually};

const PORT: u16 = 6443;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Closes its connections and stops listening.
    Refuse,
    /// Closes its connections, and accepts new ones without a word.
    HangInHandshake,
    /// Passes nothing on, in either direction, and closes nothing. A connection never recovers from it.
    Drop,
    /// Answers requests with this status. Open watches carry on.
    Answer(u16),
    /// Answers requests with 429, and a `Retry-After` of this many seconds.
    Throttle(u32),
    /// Answers requests with success and this body.
    Pretend(&'static str),
}

pub struct Proxy {
    address: SocketAddr,
    authority: String,
    shared: Arc<Shared>,
    listener: Mutex<Option<JoinHandle<()>>>,
    runtime: Runtime,
}

struct Shared {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
    upstream: SocketAddr,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With the words that a request's head must have for it to apply.
    fault: Option<(Fault, Vec<String>)>,
    /// The same, for one request alone.
    single_fault: Option<(Fault, Vec<String>)>,
    /// The head of each request so far.
    requests: Vec<String>,
    connections: Vec<Arc<Connection>>,
}

#[derive(Default)]
struct Connection {
    latest_request: Mutex<String>,
    is_silent: Mutex<bool>,
    close: CancellationToken,
}

impl Connection {
    /// The client may renew a watch on another connection and leave this one idle, so tests must not take it for an
    /// open watch. A reply ends with a chunk of length zero.
    fn note_end_of_watch(&self, reply: &[u8]) {
        if reply == b"0\r\n\r\n" || reply.ends_with(b"\r\n0\r\n\r\n") {
            let mut request = self.latest_request.lock();
            *request = request.replacen("watch=true&", "", 1);
        }
    }
}

fn has_all(head: &str, words: &[impl AsRef<str>]) -> bool {
    words.iter().all(|word| head.contains(word.as_ref()))
}

impl Proxy {
    pub fn start(test: &Test) -> Self {
        let kubeconfig: Value =
            serde_json::from_slice(&std::fs::read(&test.manager.kubeconfig).unwrap()).unwrap();
        let real = &kubeconfig["clusters"][0]["cluster"];
        // An address of its own keeps the port free while it refuses.
        let host =
            Ipv4Addr::new(127, rand::random_range(64..128), rand::random(), rand::random_range(1..255));
        let day = SignedDuration::from_hours(24);
        let ca = Authority::generate("proxy", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        let shared = Shared {
            acceptor: acceptor(&ca, &[&host.to_string()]),
            connector: connector(
                &BASE64_STANDARD.decode(real["certificate-authority-data"].as_str().unwrap()).unwrap(),
            ),
            upstream: real["server"].as_str().unwrap().trim_start_matches("https://").parse().unwrap(),
            state: Mutex::default(),
        };
        let proxy = Self {
            address: (host, PORT).into(),
            authority: ca.certificate,
            shared: Arc::new(shared),
            listener: Mutex::default(),
            runtime: tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()
                .unwrap(),
        };
        proxy.heal();
        proxy
    }

    /// The same credentials, for the way through this proxy. It passes on tokens, but not client certificates.
    pub fn route(&self, kubeconfig: &str) -> String {
        let mut kubeconfig: Value = serde_json::from_str(kubeconfig).unwrap();
        kubeconfig["clusters"][0]["cluster"] = json!({
            "server": format!("https://{}", self.address),
            "certificate-authority-data": BASE64_STANDARD.encode(&self.authority),
        });
        kubeconfig.to_string()
    }

    /// Puts a new proxy between the management cluster and a manager that has not started yet.
    pub fn for_manager(test: &Test) -> Self {
        let (proxy, path) = (Self::start(test), &test.manager.kubeconfig);
        std::fs::write(path, proxy.route(&std::fs::read_to_string(path).unwrap())).unwrap();
        proxy
    }

    pub fn fail(&self, fault: Fault) {
        self.fail_requests(fault, &[]);
        match fault {
            Fault::Refuse => {
                let listener = self.listener.lock().take().unwrap();
                listener.abort();
                self.runtime.block_on(listener).unwrap_err();
                self.close(|_| true);
            }
            Fault::HangInHandshake => self.close(|_| true),
            Fault::Drop => _ = self.silence(&[]),
            Fault::Answer(_) | Fault::Throttle(_) | Fault::Pretend(_) => {}
        }
    }

    /// From now on, the requests whose head has all of `words` meet `fault`.
    pub fn fail_requests(&self, fault: Fault, words: &[&str]) {
        self.shared.state.lock().fault = Some((fault, words.iter().map(ToString::to_string).collect()));
    }

    /// The next request whose head has all of `words` meets `fault`.
    pub fn fail_one_request(&self, fault: Fault, words: &[&str]) {
        self.shared.state.lock().single_fault =
            Some((fault, words.iter().map(ToString::to_string).collect()));
    }

    /// [`Fault::Drop`], for those connections alone that are open now and whose latest request has all of `words`.
    /// Returns how many they are.
    pub fn silence(&self, words: &[&str]) -> usize {
        let state = self.shared.state.lock();
        let chosen = state.connections.iter().filter(|open| has_all(&open.latest_request.lock(), words));
        chosen.inspect(|open| *open.is_silent.lock() = true).count()
    }

    /// Closes the connections whose latest request is chosen.
    pub fn close(&self, is_chosen: impl Fn(&str) -> bool) {
        let state = self.shared.state.lock();
        let chosen = state.connections.iter().filter(|open| is_chosen(&open.latest_request.lock()));
        chosen.for_each(|open| open.close.cancel());
    }

    pub fn heal(&self) {
        if let Some((Fault::HangInHandshake, _)) = { self.shared.state.lock().fault.take() } {
            self.close(str::is_empty);
        }
        self.listener.lock().get_or_insert_with(|| {
            let listener = self.runtime.block_on(TcpListener::bind(self.address)).unwrap();
            self.runtime.spawn(self.shared.clone().accept(listener))
        });
    }

    /// How many requests so far have all of `words` in their head.
    pub fn requests(&self, words: &[&str]) -> usize {
        self.shared.state.lock().requests.iter().filter(|head| has_all(head, words)).count()
    }

    /// Waits for `count` more of them.
    #[track_caller]
    pub fn await_requests(&self, count: usize, words: &[&str]) {
        let goal = self.requests(words) + count;
        eventually(|| (self.requests(words) >= goal).then_some(()).ok_or(format!("{count} more requests")));
    }

    /// How many connections are open whose latest request has all of `words`.
    pub fn connections(&self, words: &[&str]) -> usize {
        let state = self.shared.state.lock();
        state.connections.iter().filter(|open| has_all(&open.latest_request.lock(), words)).count()
    }
}

impl Shared {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((socket, _)) = listener.accept().await {
            let (shared, connection) = (self.clone(), Arc::new(Connection::default()));
            self.state.lock().connections.push(connection.clone());
            tokio::spawn(async move {
                connection.close.run_until_cancelled(shared.relay(socket, &connection)).await;
                shared.state.lock().connections.retain(|open| !Arc::ptr_eq(open, &connection));
            });
        }
    }

    async fn relay(&self, mut socket: TcpStream, connection: &Connection) -> std::io::Result<()> {
        if matches!(self.state.lock().fault, Some((Fault::HangInHandshake, _))) {
            return tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop);
        }
        let upstream = TcpStream::connect(self.upstream).await?;
        socket.set_nodelay(true).and(upstream.set_nodelay(true))?;
        let mut client = self.acceptor.accept(socket).await?;
        let mut server = self.connector.connect(ServerName::from(self.upstream.ip()), upstream).await?;
        let (mut asked, mut answered) = (vec![0; 1 << 14], vec![0; 1 << 14]);
        loop {
            let is_silent = || *connection.is_silent.lock();
            tokio::select! {
                length = client.read(&mut asked) => match &asked[..length?] {
                    [] => return Ok(()),
                    bytes => match self.inspect(bytes, connection) {
                        _ if is_silent() => {}
                        Some(Fault::Drop) => *connection.is_silent.lock() = true,
                        Some(Fault::Answer(code)) => {
                            let reply = format!("HTTP/1.1 {code} Fault\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
                            return client.write_all(reply.as_bytes()).await.and(client.shutdown().await);
                        }
                        Some(Fault::Throttle(seconds)) => {
                            let reply = format!("HTTP/1.1 429 Fault\r\nretry-after: {seconds}\r\ncontent-length: 0\r\n\r\n");
                            client.write_all(reply.as_bytes()).await.and(client.flush().await)?;
                        }
                        Some(Fault::Pretend(body)) => {
                            let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
                            client.write_all(reply.as_bytes()).await.and(client.flush().await)?;
                        }
                        _ => server.write_all(bytes).await.and(server.flush().await)?,
                    },
                },
                length = server.read(&mut answered), if !is_silent() => match length {
                    _ if is_silent() => {}
                    Ok(0) | Err(_) => return Ok(()),
                    Ok(length) => {
                        connection.note_end_of_watch(&answered[..length]);
                        client.write_all(&answered[..length]).await.and(client.flush().await)?;
                    }
                },
            }
        }
    }

    /// The client sends a request's head in one record, and only when the last reply is complete.
    fn inspect(&self, bytes: &[u8], connection: &Connection) -> Option<Fault> {
        let text = String::from_utf8_lossy(bytes);
        let head = text.split_once("\r\n\r\n").filter(|(head, _)| head.contains(" HTTP/1.1\r\n"))?.0;
        // kube starts every query with an empty parameter.
        let mut head = head.replacen("?&", "?", 1);
        // A streaming list ends, and may leave its connection idle, so tests must not take it for an open watch.
        if head.contains("sendInitialEvents=true") {
            head = head.replacen("watch=true&", "", 1);
        }
        let head = head.as_str();
        let mut state = self.state.lock();
        *connection.latest_request.lock() = head.to_owned();
        state.requests.push(head.to_owned());
        if let Some((fault, _)) = state.single_fault.take_if(|(_, words)| has_all(head, words)) {
            return Some(fault);
        }
        state.fault.as_ref().filter(|(_, words)| has_all(head, words)).map(|(fault, _)| *fault)
    }
}

/// Also gives the certificate of its authority.
fn connector(authority: &[u8]) -> TlsConnector {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(authority).unwrap()).unwrap();
    let config =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    Arc::new(config.unwrap().with_root_certificates(roots).with_no_client_auth()).into()
}
