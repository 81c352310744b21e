//! Port-forwarding over WebSocket, in the protocol `v4.channel.k8s.io`.
//!
//! kube's own port-forward buffers an error reply of any size, and messages of up to 64 MiB. That is too much to accept
//! from a server that a tenant may control.

use anyhow::Result;
use futures::{SinkExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

pub(crate) const PROTOCOL: &str = "v4.channel.k8s.io";
/// Each message starts with its channel. The first one on each channel only names the port.
const DATA_CHANNEL: u8 = 0;
const ERROR_CHANNEL: u8 = 1;
/// Container runtimes send 32 KiB at most.
const MAX_MESSAGE_BYTES: usize = 128 << 10;
const BUFFER_BYTES: usize = 4 << 10;

/// Carries bytes between `local` and the data channel, until either ends.
pub(crate) async fn relay(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    local: DuplexStream,
) -> Result<()> {
    let config = WebSocketConfig::default()
        .read_buffer_size(BUFFER_BYTES)
        .max_frame_size(Some(MAX_MESSAGE_BYTES))
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        // Answers to pings pile up here if the server does not read them.
        .write_buffer_size(0)
        .max_write_buffer_size(MAX_MESSAGE_BYTES);
    let (mut to_server, mut from_server) =
        WebSocketStream::from_raw_socket(connection, Role::Client, Some(config)).await.split();
    let (mut from_local, mut to_local) = tokio::io::split(local);
    let outward = async {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while from_local.read_buf(&mut buffer).await? > 0 {
            to_server.send(Message::binary([&[DATA_CHANNEL], &buffer[..]].concat())).await?;
            buffer.clear();
        }
        Ok(())
    };
    let inward = async {
        let (mut is_data_open, mut is_error_open) = (false, false);
        while let Some(message) = from_server.try_next().await? {
            let Message::Binary(bytes) = message else { continue };
            match bytes.split_first() {
                Some((&DATA_CHANNEL, data)) if is_data_open => to_local.write_all(data).await?,
                Some((&DATA_CHANNEL, _)) => is_data_open = true,
                // The server writes to the error channel only when it has given up.
                Some((&ERROR_CHANNEL, [_, ..])) if is_error_open => break,
                Some((&ERROR_CHANNEL, _)) => is_error_open = true,
                _ => {}
            }
        }
        Ok(())
    };
    tokio::select! {
        result = outward => result,
        result = inward => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What arrives locally when a server sends these messages, and whether the relay ends without an error.
    async fn relayed(messages: &[&[u8]]) -> (Vec<u8>, bool) {
        let ((near, far), (mut local, inner)) = (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
        let mut server = WebSocketStream::from_raw_socket(far, Role::Server, None).await;
        for message in [&[0, 75, 9][..], &[1, 75, 9]].iter().chain(messages) {
            server.send(Message::binary(message.to_vec())).await.unwrap();
        }
        let (is_ok, mut received) = (relay(near, inner).await.is_ok(), Vec::new());
        local.read_to_end(&mut received).await.unwrap();
        (received, is_ok)
    }

    #[tokio::test]
    async fn data_arrives_until_the_server_reports_an_error() {
        assert_eq!(relayed(&[b"\0ab", b"\0c", b"\x01refused", b"\0d"]).await, (b"abc".to_vec(), true));
    }

    #[tokio::test]
    async fn a_message_that_is_too_large_ends_the_connection() {
        assert_eq!(relayed(&[b"\0a", &[0; MAX_MESSAGE_BYTES + 1]]).await, (b"a".to_vec(), false));
    }
}
