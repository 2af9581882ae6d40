//! The API's client, for the commands of both tools.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::{TcpStream, ToSocketAddrs};

use super::Token;
use super::view::{self, Order};
pub use crate::journal::Contents;
use crate::journal::{Backup, Replace};

/// The longest answer: a full list, in hexadecimal.
const MAX_ANSWER: usize = 513 << 20;

/// How to reach a proxy.
#[derive(Clone, Debug, clap::Args)]
pub struct Client {
    /// Where the proxy's administration listens
    #[arg(long, value_name = "IP:PORT", env = "BARTIZAN_ADMIN", default_value_t = super::ADDRESS)]
    pub admin: SocketAddr,
    /// The file of its token
    #[arg(long, value_name = "FILE", env = "BARTIZAN_TOKEN_FILE", default_value = super::TOKEN)]
    pub token_file: PathBuf,
}

impl Client {
    /// Reads `path` under `/api/v1/`. The token is used only if the proxy asks for it.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let answer = match self.ask(Method::GET, path, None, Bytes::new())? {
            (StatusCode::UNAUTHORIZED, _) => {
                self.ask(Method::GET, path, Some(self.token()?), Bytes::new())?
            }
            answer => answer,
        };
        decode(answer)
    }

    /// Gives `order` to `path` under `/api/v1/`.
    pub fn post<T: DeserializeOwned>(&self, path: &str, order: &Order) -> Result<T> {
        decode(self.ask(
            Method::POST,
            path,
            Some(self.token()?),
            serde_json::to_vec(order)?.into(),
        )?)
    }

    /// Writes the proxy's whole state to `file`, as a database. That replaces only an earlier backup,
    /// or with `force` any file but a database that is in use.
    pub fn backup(&self, file: &Path, force: bool) -> Result<Contents> {
        let request = self.request(Method::POST, "backup", Some(self.token()?), Bytes::new())?;
        let unwritten = || format!("cannot write the backup {}", file.display());
        let replace = if force {
            Replace::AnyFile
        } else {
            Replace::BackupIfWhole
        };
        let mut backup = Backup::new(file, replace).with_context(unwritten)?;
        // The outer error is the connection's, and the inner one the proxy's or the file's.
        let download = async |answer: Response<Incoming>| {
            if !answer.status().is_success() {
                return Ok(decode(collect(answer, MAX_ANSWER).await?));
            }
            let add = |line: &[u8]| {
                backup.add(serde_json::from_slice(line).context("the answer is not a proxy's")?)
            };
            Ok(for_each_line(answer.into_body(), add)
                .await
                .with_context(unwritten))
        };
        self.wait_for(converse(
            self.admin,
            request,
            super::CONNECTION_TIME,
            download,
        ))??;
        backup.finish().with_context(unwritten)
    }

    fn token(&self) -> Result<Token> {
        Token::load(&self.token_file).map_err(|error| {
            anyhow!(
                "{error:#}\nThe proxy takes its token. Run this as a user who can read that file, \
                 such as root, or name another with --token-file or BARTIZAN_TOKEN_FILE."
            )
        })
    }

    fn ask(
        &self,
        method: Method,
        path: &str,
        token: Option<Token>,
        body: Bytes,
    ) -> Result<(StatusCode, Bytes)> {
        let request = self.request(method, path, token, body)?;
        self.wait_for(exchange(
            self.admin,
            request,
            super::CONNECTION_TIME,
            MAX_ANSWER,
        ))
    }

    fn request(
        &self,
        method: Method,
        path: &str,
        token: Option<Token>,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{path}"))
            .header(header::HOST, self.admin.to_string());
        if let Some(token) = token {
            let token = token.reveal();
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        Ok(request.body(body.into())?)
    }

    fn wait_for<T>(&self, exchange: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(exchange);
        answer.with_context(|| format!("cannot reach a proxy at {}", self.admin))
    }
}

/// A name as part of a path or a query.
pub fn encoded(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

fn decode<T: DeserializeOwned>((status, body): (StatusCode, Bytes)) -> Result<T> {
    match serde_json::from_slice::<view::Error>(&body) {
        _ if status.is_success() => {
            serde_json::from_slice(&body).context("the answer is not a proxy's")
        }
        Ok(refusal) => Err(anyhow!(
            Vec::from_iter(refusal.error.lines().map(view::one_line)).join("\n")
        )),
        Err(_) => Err(anyhow!("the answer is {status}")),
    }
}

/// One request on a connection of its own, within a `time` and with an answer of at most `limit` bytes.
pub(crate) async fn exchange(
    server: impl ToSocketAddrs,
    request: Request<Full<Bytes>>,
    time: Duration,
    limit: usize,
) -> Result<(StatusCode, Bytes)> {
    converse(server, request, time, |answer| collect(answer, limit)).await
}

async fn collect(answer: Response<Incoming>, limit: usize) -> Result<(StatusCode, Bytes)> {
    let (head, body) = answer.into_parts();
    let body = Limited::new(body, limit).collect().await;
    Ok((
        head.status,
        body.map_err(anyhow::Error::from_boxed)?.to_bytes(),
    ))
}

/// Holds one line in memory at a time.
async fn for_each_line(
    mut body: Incoming,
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
            ensure!(line.len() <= MAX_ANSWER, "the answer is not a proxy's");
            if line.ends_with(b"\n") {
                take(&line)?;
                line.clear();
            }
        }
    }
    Ok(())
}

/// One request on a connection of its own, whose answer is `read` within a `time`.
async fn converse<T, F: Future<Output = Result<T>>>(
    server: impl ToSocketAddrs,
    request: Request<Full<Bytes>>,
    time: Duration,
    read: impl FnOnce(Response<Incoming>) -> F,
) -> Result<T> {
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(server).await?))
                .await?;
        let answer = async move { read(sender.send_request(request).await?).await };
        tokio::join!(answer, connection).0
    };
    tokio::time::timeout(time, exchange)
        .await
        .context("it did not answer in time")?
}
