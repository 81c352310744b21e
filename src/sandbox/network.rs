//! Allocates and validates the loopback addresses on which a sandbox listens.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};

/// Picks a random address from 127.64.0.0 to 127.254.255.254, and returns `N` free ports on it.
///
/// Every server has an address to itself, so that its ports stay free until it binds them, and while it restarts.
/// On 127.0.0.1 any outgoing connection could take one.
pub(super) fn reserve<const N: usize>() -> Result<[SocketAddr; N]> {
    let address = Ipv4Addr::new(127, rand::random_range(64..255), rand::random(), rand::random_range(1..255));
    let mut sockets = [SocketAddr::from((address, 0)); N];
    let mut listeners = Vec::new();
    for socket in &mut sockets {
        let listener = TcpListener::bind(*socket)
            .with_context(|| format!("cannot listen on {address}: the sandbox needs all of 127.0.0.0/8"))?;
        *socket = listener.local_addr()?;
        listeners.push(listener);
    }
    Ok(sockets)
}

/// Reads `ADDRESS:PORT`. The sandbox neither dials nor listens anywhere but on loopback.
pub(super) fn loopback(endpoint: &str) -> Result<SocketAddr> {
    let socket = endpoint.parse().ok().filter(|socket: &SocketAddr| socket.ip().is_loopback());
    socket.with_context(|| format!("the endpoint must be a loopback address and a port, unlike {endpoint:?}"))
}

/// Succeeds if something listens there.
pub(super) async fn check_listening(socket: SocketAddr) -> Result<()> {
    tokio::net::TcpStream::connect(socket).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_endpoints_are_accepted() {
        assert!(loopback("127.3.2.1:6443").is_ok());
        for endpoint in ["192.0.2.1:6443", "0.0.0.0:6443", "example.com:6443", "127.0.0.1", ""] {
            assert!(loopback(endpoint).is_err(), "{endpoint}");
        }
    }
}
