//! A kubelet's side of port-forwarding over SPDY.

use std::sync::Arc;

use spdystream_rs::server::{parse_upgrade_request, send_upgrade_response_with_protocol};
use spdystream_rs::{Connection, Stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};

/// Serves one client, and refuses a WebSocket. `connect` gets the request's path, the port, and the Pod's end of a
/// connection.
pub async fn forward(
    mut client: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    connect: impl Fn(&str, u16, DuplexStream) + Send + Sync + 'static,
) -> anyhow::Result<()> {
    let Ok(request) = parse_upgrade_request(&mut client).await else {
        client.write_all(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n").await?;
        return Ok(client.shutdown().await?);
    };
    send_upgrade_response_with_protocol(&mut client, Some("portforward.k8s.io")).await?;
    let connection = Connection::serve(client, move |stream: Arc<Stream>| {
        let near = (stream.headers["streamtype"] == "data").then(|| {
            let (near, far) = tokio::io::duplex(1 << 16);
            connect(&request.path, stream.headers["port"].to_str().unwrap().parse().unwrap(), far);
            near
        });
        Box::pin(async move { drop(relay(&stream, near).await) })
    });
    connection.await?.wait_closed().await;
    Ok(())
}

async fn relay(stream: &Stream, pod: Option<DuplexStream>) -> anyhow::Result<()> {
    stream.send_reply(http::HeaderMap::new(), false).await?;
    let Some(pod) = pod else { return Ok(()) };
    let (mut from_pod, mut to_pod) = tokio::io::split(pod);
    let inward = async {
        while let Some(data) = stream.read_data().await? {
            to_pod.write_all(&data).await?;
        }
        Ok(())
    };
    let outward = async {
        loop {
            let mut data = Vec::with_capacity(1 << 15);
            let is_last = from_pod.read_buf(&mut data).await? == 0;
            stream.write_data(data.into(), is_last).await?;
            if is_last {
                return Ok(());
            }
        }
    };
    tokio::select! {
        result = inward => result,
        result = outward => result,
    }
}
