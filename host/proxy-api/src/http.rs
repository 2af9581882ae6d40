//! HTTP requests, in clear or over TLS. The caller bounds the time, and gives a limit for the response.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::http::uri::Authority;
use hyper::{Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::tls::{self, ClientConfig};

/// A connection, which ends when this is dropped.
pub type Connection = SendRequest<Full<Bytes>>;

/// Where requests go.
pub struct Server {
    /// Its host and its port.
    pub authority: Authority,
    tls: Option<Arc<ClientConfig>>,
}

impl Server {
    /// Whether `uri` starts with http:// or https://, and has a host, no password and no broken port.
    pub fn is_address(uri: &Uri) -> bool {
        let is_plain = |it: &Authority| {
            !it.as_str().contains('@') && (it.port().is_some() || it.host() == it.as_str())
        };
        matches!(uri.scheme_str(), Some("http" | "https")) && uri.authority().is_some_and(is_plain)
    }

    /// That of such an address. Its certificate has to lead to one in the file `roots`, or else to one
    /// that this host trusts.
    pub fn new(uri: &Uri, roots: Option<&Path>) -> Result<Self> {
        let has_tls = uri.scheme_str() == Some("https");
        Ok(Self {
            authority: uri.authority().context("it has no host")?.clone(),
            tls: has_tls.then(|| tls::client(roots)).transpose()?,
        })
    }

    /// Connects. With `is_secret`, it refuses to do so in clear anywhere but on loopback.
    pub async fn connect(&self, is_secret: bool) -> Result<Connection> {
        let host = self.authority.host().trim_matches(['[', ']']);
        let usual = if self.tls.is_some() { 443 } else { 80 };
        let port = self.authority.port_u16().unwrap_or(usual);
        let addresses = Vec::from_iter(tokio::net::lookup_host((host, port)).await?);
        ensure!(
            !is_secret || self.tls.is_some() || addresses.iter().all(|it| it.ip().is_loopback()),
            "a token is never sent in clear to another host; give the https:// address of its [https]"
        );
        let stream = TcpStream::connect(&addresses[..]).await?;
        stream.set_nodelay(true)?;
        match &self.tls {
            None => start(stream).await,
            Some(tls) => {
                let secured =
                    TlsConnector::from(tls.clone()).connect(host.to_owned().try_into()?, stream);
                start(secured.await.context("TLS has failed")?).await
            }
        }
    }
}

async fn start(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Connection> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    // Its error reaches whichever request is open.
    tokio::spawn(connection);
    Ok(sender)
}

/// The status, and a body of at most `limit` bytes.
pub async fn collect(response: Response<Incoming>, limit: usize) -> Result<(StatusCode, Bytes)> {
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
