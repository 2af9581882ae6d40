//! Administration over HTTP: who may ask, and how much. `api` has the routes.

mod api;
pub mod client;
mod metrics;
mod page;
pub mod view;
pub(crate) mod webhook;

use std::convert::Infallible;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::AbortHandle;

use self::api::Refusal;
use crate::service::{Service, accept};

/// Where administration listens by default.
pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7467);
/// Where the database is by default.
pub const STATE: &str = "/var/lib/bartizan-proxy/state.db";
/// Where the token then is.
pub const TOKEN: &str = "/var/lib/bartizan-proxy/token";

/// The most connections. A further one displaces the oldest.
const MAX_CONNECTIONS: usize = 64;
/// How long a request's head may take, and a whole connection.
const HEAD_TIME: Duration = Duration::from_secs(10);
const CONNECTION_TIME: Duration = Duration::from_secs(300);
const MAX_HEAD: usize = 16 << 10;
const MIN_TOKEN: usize = 16;

type Response = hyper::Response<Full<Bytes>>;

/// The secret that lets an operator change things.
pub struct Token(String);

impl Token {
    /// Reads its file.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || {
            let bytes = bartizan_evidence::text::read(path, 1 << 20)?;
            let text = bartizan_evidence::text::narrow(&bytes).unwrap_or_default();
            let token = text.trim_ascii();
            ensure!(
                token.len() >= MIN_TOKEN && token.iter().all(u8::is_ascii_graphic),
                "a token is one word of {MIN_TOKEN} characters or more"
            );
            ensure!(
                path.metadata()?.permissions().mode() & 0o006 == 0,
                "it is open to every user; run `chmod 600` on it"
            );
            Ok(Self(String::from_utf8_lossy(token).into_owned()))
        };
        read().with_context(|| format!("cannot use the token in {}", path.display()))
    }

    /// Likewise, but first makes one if there is none.
    pub(crate) fn load_or_create(path: &Path) -> Result<Self> {
        let create = || {
            // It appears whole or not at all.
            let draft = path.with_extension("new");
            let _ = std::fs::remove_file(&draft);
            let mut file = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&draft)?;
            writeln!(file, "{}", hex::encode(crate::random::<32>()?))?;
            file.sync_all()?;
            std::fs::rename(draft, path)
        };
        if path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            create().with_context(|| format!("cannot create {}", path.display()))?;
        }
        Self::load(path)
    }

    /// A browser can give it as a password, but only for reading: it would send that with another
    /// site's requests too.
    fn is_in<B>(&self, request: &Request<B>) -> bool {
        let given = request
            .headers()
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = match given {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => token.trim().into(),
            Some((scheme, pair))
                if scheme.eq_ignore_ascii_case("basic") && request.method() == Method::GET =>
            {
                let pair = BASE64_STANDARD.decode(pair.trim()).unwrap_or_default();
                pair.splitn(2, |&byte| byte == b':')
                    .nth(1)
                    .unwrap_or_default()
                    .to_vec()
            }
            _ => Vec::new(),
        };
        given.ct_eq(self.0.as_bytes()).into()
    }
}

pub(crate) async fn serve(listener: TcpListener, token: Token, service: Arc<Service>) {
    let (token, mut connections) = (Arc::new(token), Vec::<AbortHandle>::new());
    loop {
        let (stream, _) = accept(&listener).await;
        connections.retain(|connection| !connection.is_finished());
        if connections.len() == MAX_CONNECTIONS {
            connections.remove(0).abort();
        }
        let (token, service) = (token.clone(), service.clone());
        let task = tokio::spawn(async move {
            let answer = service_fn(|request| respond(request, &token, &service));
            let mut server = http1::Builder::new();
            server
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_TIME)
                .max_buf_size(MAX_HEAD)
                .keep_alive(false);
            let _ = tokio::time::timeout(
                CONNECTION_TIME,
                server.serve_connection(TokioIo::new(stream), answer),
            )
            .await;
        });
        connections.push(task.abort_handle());
    }
}

/// A site whose name has been pointed at this host must not read through a visitor's browser.
fn is_addressed_plainly<B>(request: &Request<B>) -> bool {
    let host = request.headers().get(header::HOST).and_then(|host| {
        host.to_str()
            .ok()?
            .parse::<hyper::http::uri::Authority>()
            .ok()
    });
    host.is_none_or(|host| {
        host.host() == "localhost"
            || host
                .host()
                .trim_matches(['[', ']'])
                .parse::<IpAddr>()
                .is_ok()
    })
}

async fn respond(
    request: Request<Incoming>,
    token: &Token,
    service: &Arc<Service>,
) -> Result<Response, Infallible> {
    let is_public =
        request.method() == Method::GET && !service.fixed.private && is_addressed_plainly(&request);
    let answer = match is_public || token.is_in(&request) {
        true => api::route(request, service).await,
        false => Err(Refusal(
            StatusCode::UNAUTHORIZED,
            "this takes the proxy's token".into(),
        )),
    };
    let mut response = answer.unwrap_or_else(Refusal::into_response);
    let is_unauthorized = response.status() == StatusCode::UNAUTHORIZED;
    let challenge =
        is_unauthorized.then_some((header::WWW_AUTHENTICATE, "Basic realm=\"bartizan-proxy\""));
    let always = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(
        always
            .into_iter()
            .chain(challenge)
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    Ok(response)
}
