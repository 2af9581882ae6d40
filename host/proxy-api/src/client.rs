//! The API's client, for the commands of both tools.
//!
//! It sends the token only where the proxy needs it, and makes an error's text safe for a terminal.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::{Method, Request, Response, StatusCode, Uri, header};
use serde::de::DeserializeOwned;

use crate::http::{Server, collect, for_each_line};
use crate::{CONNECTION_TIME, DEFAULT_TOKEN_FILE, ErrorBody, RequestBody, Token, one_line};

/// The longest response: a full list, in hexadecimal.
const MAX_RESPONSE: usize = 513 << 20;

const DEFAULT_ADMIN: &str = "127.0.0.1:7467";

fn address(text: &str) -> Result<Uri> {
    let text = text.trim();
    let scheme = if text.contains("://") { "" } else { "http://" };
    let uri = format!("{scheme}{text}").parse().ok();
    let uri = uri
        .filter(|uri| Server::is_address(uri) && uri.path_and_query().is_none_or(|it| it == "/"));
    uri.context("write it like 127.0.0.1:7467 or https://gate.example.com:7443")
}

/// How to reach a proxy.
#[derive(Clone, Debug, clap::Args)]
pub struct Client {
    /// Where the proxy's administration listens: IP:PORT on this host, or https://HOST:PORT
    #[arg(long, value_name = "ADDRESS", env = "BARTIZAN_ADMIN", value_parser = address)]
    #[arg(default_value = DEFAULT_ADMIN)]
    pub admin: Uri,
    /// The certificates to trust for https://, or the proxy's own [default: this host's]
    #[arg(long, value_name = "FILE", env = "BARTIZAN_CA_FILE")]
    pub ca_file: Option<PathBuf>,
    /// The file of its token
    #[arg(long, value_name = "FILE", env = "BARTIZAN_TOKEN_FILE", default_value = DEFAULT_TOKEN_FILE)]
    pub token_file: PathBuf,
}

impl Client {
    /// Reads `path` under `/api/v1/`. The token is used only if the proxy asks for it.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let response = match self.ask(Method::GET, path, None, Bytes::new())? {
            (StatusCode::UNAUTHORIZED, _) => {
                self.ask(Method::GET, path, Some(self.token()?), Bytes::new())?
            }
            response => response,
        };
        decode(response)
    }

    /// Posts `body` to `path` under `/api/v1/`.
    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &RequestBody) -> Result<T> {
        decode(self.ask(
            Method::POST,
            path,
            Some(self.token()?),
            serde_json::to_vec(body)?.into(),
        )?)
    }

    /// Prepares a post to `path` under `/api/v1/`, whose response is too long to hold at once.
    pub fn download(&self, path: &str) -> Result<Download<'_>> {
        let request = self.request(Method::POST, path, Some(self.token()?), Bytes::new())?;
        Ok(Download {
            client: self,
            request,
        })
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
        self.converse(request, |response| collect(response, MAX_RESPONSE))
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
            .header(
                header::HOST,
                self.admin.authority().map_or("", |it| it.as_str()),
            );
        if let Some(token) = token {
            let token = token.reveal();
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        Ok(request.body(body.into())?)
    }

    /// Sends `request` on a connection of its own, and has its response `read` within a time.
    fn converse<T, F: Future<Output = Result<T>>>(
        &self,
        request: Request<Full<Bytes>>,
        read: impl FnOnce(Response<Incoming>) -> F,
    ) -> Result<T> {
        let server = Server::new(&self.admin, self.ca_file.as_deref())?;
        let exchange = async {
            // Only on loopback does a proxy answer without a token.
            let mut connection = server.connect(true).await?;
            read(connection.send_request(request).await?).await
        };
        let response = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(async { tokio::time::timeout(CONNECTION_TIME, exchange).await });
        let response = response.context("it did not answer in time").flatten();
        response.map_err(|error| {
            let is_distrusted = format!("{error:#}").contains("invalid peer certificate");
            let advice = if is_distrusted {
                "; name its certificate or its authority's with --ca-file"
            } else {
                ""
            };
            anyhow!(
                "cannot reach a proxy at {}: {error:#}{advice}",
                server.authority
            )
        })
    }
}

/// A request whose response is read a line at a time.
pub struct Download<'a> {
    client: &'a Client,
    request: Request<Full<Bytes>>,
}

impl Download<'_> {
    /// Sends the request, and gives each line to `take`. The outer error means that the proxy could
    /// not be reached or refused. The inner one means that the response broke off or `take` failed.
    pub fn for_each_line(self, take: impl FnMut(&[u8]) -> Result<()>) -> Result<Result<()>> {
        let Self { client, request } = self;
        let read = async |response: Response<Incoming>| {
            if !response.status().is_success() {
                return Ok(decode(collect(response, MAX_RESPONSE).await?).map(Ok));
            }
            Ok(Ok(
                for_each_line(response.into_body(), MAX_RESPONSE, take).await
            ))
        };
        client.converse(request, read)?
    }
}

/// A name as part of a path or a query.
pub fn encoded(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect()
}

/// `pairs` as a query.
pub fn query(pairs: &[(&str, String)]) -> String {
    form_urlencoded::Serializer::new(String::new())
        .extend_pairs(pairs)
        .finish()
}

fn decode<T: DeserializeOwned>((status, body): (StatusCode, Bytes)) -> Result<T> {
    match serde_json::from_slice::<ErrorBody>(&body) {
        _ if status.is_success() => {
            serde_json::from_slice(&body).context("the answer is not a proxy's")
        }
        Ok(body) => Err(anyhow!(
            Vec::from_iter(body.error.lines().map(one_line)).join("\n")
        )),
        Err(_) => Err(anyhow!("the answer is {status}")),
    }
}
