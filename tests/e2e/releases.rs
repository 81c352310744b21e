//! Stands in for the Go module proxy and GitHub. While the suite starts it looks up older releases, even if no spec that
//! will run installs one.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use capstan_api::pki::{Algorithm, Authority};
use capstan_api::{SignedDuration, Timestamp};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use crate::support::acceptor;

pub struct Releases {
    address: SocketAddr,
    authority: PathBuf,
}

impl Releases {
    pub fn serve(runtime: &Runtime, scratch: &Path) -> Self {
        let day = SignedDuration::from_hours(24);
        let pair = Authority::generate("releases", Algorithm::EcdsaP256, day, Timestamp::now()).unwrap();
        let (tls, authority) = (acceptor(&pair, &["github.com"]), scratch.join("releases.crt"));
        std::fs::write(&authority, pair.certificate).unwrap();
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        let address = listener.local_addr().unwrap();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(answer(client, tls.clone()));
            }
        });
        Self { address, authority }
    }

    /// Go sends nothing for a loopback address through a proxy.
    pub fn point_at(&self, suite: &mut Command) {
        let url = format!("http://{}", self.address);
        suite.env("GOPROXY", &url).env("HTTPS_PROXY", &url).env("SSL_CERT_FILE", &self.authority);
    }
}

async fn answer(mut client: TcpStream, tls: TlsAcceptor) -> std::io::Result<()> {
    match read_request(&mut client).await?.split(' ').nth(1) {
        Some("/sigs.k8s.io/cluster-api/@v/list") => {
            reply(client, "200 OK", "v1.11.0\nv1.12.0\nv1.13.0\n").await
        }
        Some("github.com:443") => {
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
            let mut client = tls.accept(client).await?;
            read_request(&mut client).await?;
            reply(client, "200 OK", "").await
        }
        _ => reply(client, "404 Not Found", "").await,
    }
}

/// Returns the first line. No request has a body.
async fn read_request(client: impl AsyncRead + Unpin) -> std::io::Result<String> {
    let mut lines = BufReader::new(client).lines();
    let first = lines.next_line().await?.unwrap_or_default();
    while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    Ok(first)
}

async fn reply(mut client: impl AsyncWrite + Unpin, status: &str, body: &str) -> std::io::Result<()> {
    let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    client.write_all((head + body).as_bytes()).await?;
    client.shutdown().await
}
