//! Port-forwarding over SPDY/3.1, for servers and proxies that refuse a WebSocket.
//!
//! The client crates are under the GPL, and one connection needs very little of the protocol: two streams, and no flow
//! control, which Kubernetes does not implement. The server's headers say nothing that we need, so they are skipped.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::Mutex;

/// The first word of a control frame, without its type. The first word of a data frame is the ID of its stream.
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const RST_STREAM: u32 = CONTROL | 3;
const PING: u32 = CONTROL | 6;
const GOAWAY: u32 = CONTROL | 7;
const FLAG_FIN: u8 = 1;

const ERROR_STREAM: u32 = 1;
const DATA_STREAM: u32 = 3;
/// Says that the deflate format follows, with no preset dictionary.
const ZLIB_HEADER: [u8; 2] = [0x78, 0x01];
const BUFFER_BYTES: usize = 4 << 10;

struct FrameHeader {
    first_word: u32,
    is_last: bool,
    length: u64,
}

/// Opens the pair of streams that make one connection to `port`.
pub(crate) async fn open(
    connection: &mut (impl AsyncRead + AsyncWrite + Unpin),
    port: u16,
) -> io::Result<()> {
    for (id, stream_type, prefix) in [(ERROR_STREAM, "error", &ZLIB_HEADER[..]), (DATA_STREAM, "data", &[])] {
        let headers = [("streamtype", stream_type), ("port", &port.to_string()), ("requestid", "0")];
        // After the ID come an associated stream, a priority and a slot, which are all zero.
        let payload = [&id.to_be_bytes(), &[0; 6][..], prefix, &header_block(&headers)].concat();
        write_frame(connection, SYN_STREAM, &payload).await?;
        // The server drops data that comes before its reply.
        loop {
            let header = read_header(connection).await?;
            copy_payload(connection, &header, &mut tokio::io::sink()).await?;
            match header.first_word {
                SYN_REPLY => break,
                RST_STREAM | GOAWAY => return Err(io::Error::other("the server refused the stream")),
                _ => {}
            }
        }
    }
    Ok(())
}

/// Carries bytes between `local` and the data stream, until either ends.
pub(crate) async fn relay(connection: impl AsyncRead + AsyncWrite, local: DuplexStream) -> io::Result<()> {
    let (mut from_server, to_server) = tokio::io::split(connection);
    let (mut from_local, mut to_local) = tokio::io::split(local);
    let to_server = Mutex::new(to_server);
    let outward = async {
        let mut buffer = Vec::with_capacity(BUFFER_BYTES);
        while from_local.read_buf(&mut buffer).await? > 0 {
            write_frame(&mut *to_server.lock().await, DATA_STREAM, &buffer).await?;
            buffer.clear();
        }
        Ok(())
    };
    let inward = async {
        loop {
            let header = read_header(&mut from_server).await?;
            match header.first_word {
                DATA_STREAM => {
                    copy_payload(&mut from_server, &header, &mut to_local).await?;
                    if header.is_last {
                        return Ok(());
                    }
                }
                PING if header.length == 4 => {
                    let id = from_server.read_u32().await?;
                    write_frame(&mut *to_server.lock().await, PING, &id.to_be_bytes()).await?;
                }
                // The server writes to the error stream only when it has given up.
                ERROR_STREAM if header.length > 0 => return Ok(()),
                RST_STREAM | GOAWAY => return Ok(()),
                _ => copy_payload(&mut from_server, &header, &mut tokio::io::sink()).await?,
            }
        }
    };
    tokio::select! {
        result = outward => result,
        result = inward => result,
    }
}

/// Headers must be in the deflate format, which allows uncompressed blocks. The empty block at the end flushes the
/// reader.
fn header_block(headers: &[(&str, &str)]) -> Vec<u8> {
    let mut plain = (headers.len() as u32).to_be_bytes().to_vec();
    for text in headers.iter().flat_map(|(name, value)| [name, value]) {
        plain.extend((text.len() as u32).to_be_bytes());
        plain.extend(text.as_bytes());
    }
    let uncompressed = |content: &[u8]| {
        let length = content.len() as u16;
        [&[0][..], &length.to_le_bytes(), &(!length).to_le_bytes(), content].concat()
    };
    [uncompressed(&plain), uncompressed(&[])].concat()
}

async fn write_frame(to: &mut (impl AsyncWrite + Unpin), first_word: u32, payload: &[u8]) -> io::Result<()> {
    // The flags are the first byte of the length, and so are zero.
    let length = payload.len() as u32;
    to.write_all(&[&first_word.to_be_bytes(), &length.to_be_bytes(), payload].concat()).await?;
    to.flush().await
}

async fn read_header(from: &mut (impl AsyncRead + Unpin)) -> io::Result<FrameHeader> {
    let first_word = from.read_u32().await?;
    let [flags, length @ ..] = from.read_u32().await?.to_be_bytes();
    let length = u32::from_be_bytes([0, length[0], length[1], length[2]]).into();
    Ok(FrameHeader { first_word, is_last: flags & FLAG_FIN != 0, length })
}

/// Copies in pieces, since a frame may have 16 MiB.
async fn copy_payload(
    from: &mut (impl AsyncRead + Unpin),
    header: &FrameHeader,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    tokio::io::copy(&mut from.take(header.length), to).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use spdystream_rs::{Connection, Stream};

    use super::*;

    /// An independent implementation of the server. It echoes what it receives, and ends the stream after a zero byte.
    async fn connect_to_echo_server() -> (DuplexStream, Arc<Connection>) {
        let (mut near, far) = tokio::io::duplex(1 << 16);
        let server = Connection::serve(far, |stream: Arc<Stream>| {
            Box::pin(async move {
                assert_eq!(
                    (&stream.headers["port"], &stream.headers["requestid"]),
                    (&2379.into(), &0.into())
                );
                stream.send_reply(http::HeaderMap::new(), false).await.unwrap();
                while let Ok(Some(data)) = stream.read_data().await {
                    assert_eq!(stream.headers["streamtype"], "data");
                    let is_last = data.ends_with(&[0]);
                    stream.write_data(data, is_last).await.unwrap();
                }
            })
        });
        let server = server.await.unwrap();
        open(&mut near, 2379).await.unwrap();
        let (local, relayed) = tokio::io::duplex(1 << 10);
        tokio::spawn(relay(near, relayed));
        (local, server)
    }

    #[tokio::test]
    async fn data_goes_both_ways_until_the_server_ends_the_stream() {
        let (local, server) = connect_to_echo_server().await;
        server.ping().await.unwrap();
        let sent: Vec<u8> = (1..=255).cycle().take(200_000).chain([0]).collect();
        let ((mut reader, mut writer), mut received) = (tokio::io::split(local), Vec::new());
        tokio::try_join!(writer.write_all(&sent), reader.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }

    #[tokio::test]
    async fn a_refused_stream_is_an_error() {
        let (mut near, mut far) = tokio::io::duplex(1 << 16);
        write_frame(&mut far, RST_STREAM, &[0, 0, 0, 1, 0, 0, 0, 3]).await.unwrap();
        assert_eq!(open(&mut near, 2379).await.unwrap_err().to_string(), "the server refused the stream");
    }
}
