//! One HTTP request on a connection of its own. Both the time and the response's size are bounded.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, ToSocketAddrs};

/// One request on a connection of its own, within a `time` and with a response of at most `limit`
/// bytes.
pub async fn exchange(
    server: impl ToSocketAddrs,
    request: Request<Full<Bytes>>,
    time: Duration,
    limit: usize,
) -> Result<(StatusCode, Bytes)> {
    converse(server, request, time, |response| collect(response, limit)).await
}

pub(crate) async fn collect(
    response: Response<Incoming>,
    limit: usize,
) -> Result<(StatusCode, Bytes)> {
    let (head, body) = response.into_parts();
    let body = Limited::new(body, limit).collect().await;
    Ok((
        head.status,
        body.map_err(anyhow::Error::from_boxed)?.to_bytes(),
    ))
}

/// Holds one line in memory at a time, of at most `limit` bytes.
pub(crate) async fn for_each_line(
    mut body: Incoming,
    limit: usize,
    mut take: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut line = Vec::new();
    while let Some(frame) = body.frame().await {
        let bytes = frame
            .context("the proxy's answer broke off")?
            .into_data()
            .unwrap_or_default();
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(part);
            ensure!(line.len() <= limit, "the answer is not a proxy's");
            if line.ends_with(b"\n") {
                take(&line)?;
                line.clear();
            }
        }
    }
    Ok(())
}

/// One request on a connection of its own, whose response is `read` within a `time`.
pub(crate) async fn converse<T, F: Future<Output = Result<T>>>(
    server: impl ToSocketAddrs,
    request: Request<Full<Bytes>>,
    time: Duration,
    read: impl FnOnce(Response<Incoming>) -> F,
) -> Result<T> {
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(server).await?))
                .await?;
        let response = async move { read(sender.send_request(request).await?).await };
        tokio::join!(response, connection).0
    };
    tokio::time::timeout(time, exchange)
        .await
        .context("it did not answer in time")?
}
