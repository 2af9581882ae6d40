//! The API's client, for the commands of both tools.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Method, Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::net::{TcpStream, ToSocketAddrs};

use super::Token;
use super::view::{self, Order};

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
        let mut request = Request::builder()
            .method(method)
            .uri(format!("/api/v1/{path}"))
            .header(header::HOST, self.admin.to_string());
        if let Some(token) = token {
            let token = token.reveal();
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let exchange = exchange(
            self.admin,
            request.body(body.into())?,
            super::CONNECTION_TIME,
            MAX_ANSWER,
        );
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
    let exchange = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(TcpStream::connect(server).await?))
                .await?;
        let answer = async move {
            let (head, body) = sender.send_request(request).await?.into_parts();
            let body = Limited::new(body, limit)
                .collect()
                .await
                .map_err(anyhow::Error::from_boxed)?;
            Ok((head.status, body.to_bytes()))
        };
        tokio::join!(answer, connection).0
    };
    tokio::time::timeout(time, exchange)
        .await
        .context("it did not answer in time")?
}
